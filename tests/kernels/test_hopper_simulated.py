"""The Hopper kernels' values and barriers, on the simulator."""

from functools import partial

import pytest
import torch

from flashlab.kernels.hopper import plans
from flashlab.options import Options
from tests.attention.harness import qkv
from tests.attention.random_calls import KINDS, Call, random_call
from tests.kernels import simulator

pytestmark = [
    pytest.mark.ci,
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
    assert not call.faults(simulated(call, seed=seed))


def long_call(d, n=1700, heads=1, **options):
    q, k, v = qkv(n, n, d, min(d, 128), lead=(1, heads), dtype=torch.bfloat16)
    return Call(q, k, v, v, None, Options(scale=0.1, **options))


@pytest.mark.parametrize("d", [128, 192])
def test_jobs_long_enough_for_the_plain_loops(d):
    call = long_call(d, right=0)
    assert not call.faults(simulated(call))


@pytest.mark.parametrize("options", [{}, {"right": 0}, {"left": 600, "right": 0}], ids=str)
def test_four_warp_groups(options):
    call = long_call(64, n=1100, heads=2, **options)
    assert plans.choose(64, torch.bfloat16, 2, 1100, call.options, 2).groups == 4
    assert not call.faults(simulated(call))


def test_only_ordered_sums_keep_their_bits_whoever_runs_first():
    def outcomes(**options):
        call = long_call(128, n=640, **options)
        each = (simulated(call, seed=seed, sms=5)["dq"] for seed in range(3))
        return {x.view(torch.int16).numpy().tobytes() for x in each}

    assert len(outcomes(deterministic=True)) == 1 < len(outcomes())


@pytest.mark.parametrize(
    ("method", "fault", "message"),
    [
        ("claim", lambda ring, n: None, "changed while|more arrivals|every warp"),
        ("release", lambda ring, n: None, "every warp is waiting"),
    ],
)
def test_the_simulator_finds_a_broken_protocol(monkeypatch, method, fault, message):
    monkeypatch.setattr(simulator.load("flashlab.kernels.hopper.ring").Ring, method, fault)
    with pytest.raises(AssertionError, match=message):
        simulated(long_call(128, n=640))
