"""The FP8 and tensorized kernels, compiled for each kind of GPU."""

from importlib import import_module
from itertools import product

import pytest
import torch

from flashlab.kernels import runtime
from flashlab.kernels.compile import compile_for
from tests.kernels.matrices import in_ci

pytestmark = pytest.mark.triton


def fp8(q, causal, module="forward"):
    from flashlab.attention.forward_only import matrices
    from flashlab.kernels.fp8.quantize import quantize_all

    x = quantize_all(q, q, q, *matrices(q.shape[3], q.shape[3], True, q.dtype, q.device), True, 1.0)
    import_module(f"flashlab.kernels.fp8.{module}").forward(x, q, q, causal)


def tensorized(q, name):
    from tools.recorders.frontier_runs import with_idea

    with_idea(name, q, q, q, True)


def heads(head_dim):
    return torch.empty(1, 2, 256, head_dim, dtype=torch.bfloat16)


@pytest.mark.ci
@pytest.mark.parametrize("module", ["forward", pytest.param("hopper", marks=pytest.mark.back_end)])
def test_on_hopper_both_products_are_fp8_and_no_weight_changes_threads(module):
    kernel = compile_for(90, fp8, heads(128), False, module)[-1]
    assert kernel.shared_memory <= runtime.SHARED_MEMORY[90]
    loop = kernel.main_loop()
    products = [line for line in loop if "MMA" in line]
    assert products
    assert all("E4M3" in line for line in products)
    assert sum("SHFL" in line for line in loop) <= 8  # two rows' maxima and sums, two steps each
    assert sum("PRMT" in line for line in loop) <= 16  # or the weights go round as single bytes


@pytest.mark.parametrize(
    ("capability", "head_dim"),
    in_ci(product([c for c in runtime.SHARED_MEMORY if c >= 89], [64, 128]), (89, 128)),
)
def test_the_fp8_kernels_fit(capability, head_dim):
    for kernel in compile_for(capability, fp8, heads(head_dim), True):
        assert kernel.shared_memory <= runtime.SHARED_MEMORY[capability]


@pytest.mark.parametrize(
    ("capability", "name"),
    in_ci(
        product([c for c in runtime.SHARED_MEMORY if c >= 80], ["row sum by matmul", "all four"]),
        (86, "all four"),
    ),
)
def test_the_tensorized_kernel_fits(capability, name):
    (kernel,) = compile_for(capability, tensorized, heads(128), name)
    assert kernel.shared_memory <= runtime.SHARED_MEMORY[capability]
