"""The Hopper kernels as far as a machine with no GPU can go: compiled, and their plans checked."""

import dataclasses
import itertools

import pytest
import torch

from flashlab.bench import ladder
from flashlab.kernels import runtime
from flashlab.kernels.compile import compile_for
from flashlab.kernels.hopper import plans
from flashlab.options import Options, Saved
from tests.attention.random_calls import KINDS, random_call
from tests.course.helpers import define

FORWARD = {
    f"{head_dim}-{name}": (head_dim, plan, torch.bfloat16)
    for head_dim in (64, 128)
    for name, plan in plans.rungs(head_dim, causal=False).items()
} | {
    f"{head_dim}-float16-{heads}": (head_dim, plan, torch.float16)
    for head_dim, heads in ((64, 1), (64, 1000), (128, 1))
    for plan in [plans.choose(head_dim, torch.float16, heads, 4096, Options(), 132)]
}
SLOW = [pytest.mark.slow]
MARKS = {"128-taking turns": []}


def forward(head_dim, plan, dtype):
    from flashlab.kernels.hopper import passes

    q = torch.zeros(1, 2, 300, head_dim, dtype=dtype)
    passes.forward(q, q, q, Options(right=0), plan)


def backward(head_dim, dtype, with_dlse):
    from flashlab.kernels.hopper import passes

    q, lse = torch.zeros(1, 2, 300, head_dim, dtype=dtype), torch.zeros(1, 2, 300)
    k = q[:, :1]
    passes.backward(q, k, k, Saved(q, lse, None), q, lse if with_dlse else None, Options(right=0))


def both_passes(kind):
    from flashlab.kernels.hopper import passes

    random_call(kind, 0, 200, 1).run(passes.forward, passes.backward)


def holds(kernel):
    """It fits the GPU, and uses TMA and asynchronous products as it was written to."""
    assert kernel.shared_memory <= runtime.SHARED_MEMORY[90]
    assert kernel.registers * kernel.num_warps * 32 <= 65536
    assert all(name in kernel.ptx for name in ("cp.async.bulk.tensor", "wgmma", "setmaxnreg"))
    assert kernel.ptx.count("mbarrier.init") == kernel.ptx.count("mbarrier.inval")  # ring.retire
    # Where the assembler cannot keep products in flight, it quietly waits after each instruction.
    code = "\n".join(kernel.instructions())
    assert 0 < code.count("WARPGROUP.DEPBAR") < code.count("HGMMA") / 3


@pytest.mark.ci
@pytest.mark.triton
@pytest.mark.parametrize("name", [pytest.param(n, marks=MARKS.get(n, SLOW)) for n in FORWARD])
@pytest.mark.back_end
def test_the_forward_kernel_compiles(name):
    (kernel,) = compile_for(90, forward, *FORWARD[name])
    holds(kernel)


@pytest.mark.ci
@pytest.mark.triton
@pytest.mark.parametrize(
    ("head_dim", "dtype", "with_dlse"),
    [
        (128, torch.bfloat16, False),
        pytest.param(128, torch.float16, True, marks=SLOW),
        pytest.param(64, torch.bfloat16, True, marks=SLOW),
        pytest.param(64, torch.float16, False, marks=SLOW),
    ],
)
@pytest.mark.back_end
def test_the_backward_kernels_compile(head_dim, dtype, with_dlse):
    _, kernel, _ = compile_for(90, backward, head_dim, dtype, with_dlse)
    holds(kernel)


@pytest.mark.ci
@pytest.mark.triton
@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=[] if k in ("192/128", "200/256 mask") else SLOW) for k in KINDS]
)
@pytest.mark.back_end
def test_every_variant_compiles(kind):
    kernels = {kernel.name: kernel for kernel in compile_for(90, both_passes, kind)}
    holds(kernels["forward_kernel"])
    holds(kernels["backward_kernel"])


def band(causal):
    return Options(right=0 if causal else None)


@pytest.mark.parametrize("shape", ladder.SHAPES, ids=str)
def test_the_ladder_ends_at_the_plan_in_use(shape):
    batch, heads, length, head_dim, causal = dataclasses.astuple(shape)
    top = list(plans.rungs(head_dim, causal).values())[-1]
    assert top == plans.choose(head_dim, torch.bfloat16, batch * heads, length, band(causal), 132)


@pytest.mark.parametrize(
    ("head_dim", "causal", "rung"),
    [
        (64, False, "four warp groups"),
        (64, True, "overlap"),
        (128, False, "taking turns"),
        (128, True, "taking turns"),
    ],
)
def test_the_rung_in_use_at_length_1024(head_dim, causal, rung):
    in_use = plans.choose(head_dim, torch.bfloat16, 128, 1024, band(causal), 132)
    assert in_use == plans.rungs(head_dim, causal)[rung]


def test_float16_always_keeps_a_running_maximum():
    cases = itertools.product((64, 128), (1, 1000), (1, 4096), (band(False), band(True)))
    assert not any(plans.choose(w, torch.float16, h, n, c, 132).fixed_max for w, h, n, c in cases)


@pytest.mark.parametrize(
    ("group", "tiles", "causal", "copies"),
    [(1, 1, True, 1), (8, 500, True, 1), (4, 128, False, 1), (4, 128, True, 2), (6, 30, False, 6)],
)
def test_grouped_heads_are_split_only_to_fill_the_gpu(group, tiles, causal, copies):
    assert plans.copies(group, tiles, band(causal), 132) == copies


OWN_KERNEL = """
import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

@gluon.jit
def own_kernel(X):
    at = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    gl.store(X + at, 2 * gl.load(X + at))

def launcher():
    own_kernel[(1,)](torch.ones(128))
"""


@pytest.mark.back_end
@pytest.mark.ci
def test_a_gluon_kernel_from_a_notebook_compiles():
    (kernel,) = compile_for(90, define(OWN_KERNEL, {"__name__": "__main__"})["launcher"])
    assert kernel.name == "own_kernel"
