"""The kernels behind `backend="hopper"`, for the H100 and H200, in Triton's Gluon dialect.

Gluon leaves to the author what Triton decides for itself: which warps do what, what lies where in
shared memory, and who waits for whom. Read the files in this order:

    ring.py       the ring buffer between a loader and its readers, and the barrier protocol
    layouts.py    which thread holds which entry of a tile
    schedule.py   which tiles each program of a persistent grid takes
    softmax.py    online softmax, in a quick form and a careful one
    doubts.py     how the roles agree on the tiles that need the careful one
    forward.py    a loader, and warp groups that each keep 64 queries
    backward.py   a loader, and two warp groups that each keep 64 keys
    around.py     the small kernels before and after the backward one
    plans.py      tile sizes, and the switches that lesson 15's ladder turns on one by one
    passes.py     what the host does: allocate, describe, launch
    compat.py     whatever differs between Triton's releases
"""
