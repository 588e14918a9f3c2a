"""The Hopper kernels' values and barriers, on the simulator."""

from functools import partial

import pytest
import torch

from tests.attention.random_calls import KINDS, random_call
from tests.kernels import simulator

pytestmark = [
    pytest.mark.triton,
    pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the kernels themselves"),
]


def simulated(call, **how):
    passes = "hopper.passes.forward", "hopper.passes.backward"
    return call.run(*(partial(simulator.run, name, **how) for name in passes))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 8))]
)
def test_random_calls(kind, seed):
    call = random_call(kind, seed, longest=500, most_heads=2)
    call.check(simulated(call, seed=seed))
