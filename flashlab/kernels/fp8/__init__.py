"""The kernels behind `fp8_attention`: `quantize` rounds the inputs, and `forward` attends, or on an
H100 `hopper`. Both find their `weights` alike.

`algorithms/fp8.py` is their twin in PyTorch, and rounds the same numbers in the same places.
"""

from flashlab.kernels import runtime

runtime.require()
