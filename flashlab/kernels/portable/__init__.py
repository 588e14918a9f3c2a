"""The tuned kernels behind `backend="triton"`, for any NVIDIA GPU from the T4 on.

They are the lessons' kernels with four changes. Tiles move through tensor descriptors, which
Hopper serves with TMA. Exponentials are in base 2. Tiles that need no mask have a loop of their
own. Tile sizes come from a table. One set of kernels serves every option, and an option that is not
used is compiled out. In reading order:

    forward    the loop; `backward` and `decode` have the other kernels
    loops      which tiles are whole, and which are on an edge
    softmax    one step of online softmax
    tile       where a tile lies; `memory` has the tensor descriptors that move it
    table      tile sizes for each GPU

What each option does is in `kernels/variants/`.
"""

from flashlab.kernels import runtime

runtime.require()
