"""What each variant of attention is, written once for the portable kernels and the Hopper kernels.

A variant is a rule for which tiles to visit, a function of the scores with its derivative, or both.

    band      causal masks and windows: the keys that a query sees
    packed    sequences laid end to end: the one that a tile belongs to
    masks     a boolean mask: the tiles that it leaves whole, in part, or empty
    scores    softcap, ALiBi, masks and dropout on one tile
    sinks     one more score in each row

An option that is not used is None. Triton settles `is None` as it compiles, so that option leaves
no instruction behind.
"""

from flashlab.kernels import runtime

runtime.require()
