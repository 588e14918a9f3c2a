"""The kernels behind `backend="hopper"`, for the H100 and H200, in Triton's Gluon dialect.

Gluon leaves to the author what Triton decides for itself: which warps do what, what lies where in
shared memory, and who waits for whom. Read the files in this order:

    ring.py          the ring buffer between a loader and its readers, and the barrier protocol
    layouts.py       which thread holds which entry of a tile
    schedule.py      which tiles each program of a persistent grid takes
    jobs.py          what a tile has to visit under a window, packed sequences or a mask
    order.py         a small kernel that ranks tiles by their cost, where the host cannot
    softmax.py       online softmax, with a fixed, a running or an exact max
    overflow.py      the flags that say which tiles to do again with the exact max
    forward.py       a loader, and warp groups that each keep 64 queries
    backward.py      a loader, two warp groups that keep dK and dV, and their senders
    steps.py         one step of those two, for each size of head
    outbox.py        where they leave results for the senders
    sums.py          dQ's sums in global memory: who clears them, and who may add when
    preprocess.py    the small kernel before the backward one
    postprocess.py   and the one after it
    plans.py         tile sizes, and the switches that lesson 15's ladder turns on one by one
    work.py          how the host shares a call out among programs
    passes.py        what the host does: allocate, describe, launch
    compat.py        whatever differs between Triton's releases

What each option does to the scores is in `kernels/variants/`.
"""
