"""`launch` finds compiled code by a key of its own, which must tell apart all that Triton does."""

import itertools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import flashlab
from flashlab.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from flashlab.kernels import runtime, worker
from flashlab.options import Options

pytestmark = pytest.mark.triton


def every_kind_of_call():
    from flashlab.kernels import ladder
    from flashlab.kernels.fp8 import forward as fp8
    from flashlab.kernels.fp8.quantize import quantize_all
    from flashlab.kernels.hopper import passes

    for dtype, d, n in itertools.product((torch.float16, torch.bfloat16), (64, 128), (1, 32, 33)):
        q = torch.zeros(1, 2, n, d, dtype=dtype, requires_grad=True)
        for options in (
            {},
            {"causal": True},
            {"scale": -1.0},
            {"window": (1, 16), "softcap": 9.0},
            {"dropout_p": 0.5},
            {"dropout_p": 0.3},
            {"mask": torch.ones(n, n, dtype=torch.bool)},
            {"mask": torch.zeros(n, n, requires_grad=True)},
            {"mask": torch.zeros(n * n + 1)[1:].view(n, n)},
        ):
            for k in (q, q[:, :1]):
                flashlab.flash_attention(q, k, k, **options, backend="triton").sum().backward()
        q, starts = q.detach(), torch.tensor([0, 2])
        flash_attn_varlen_func(q[0], q[0], q[0], starts, starts, 2, 2, backend="triton")
        flash_attn_with_kvcache(q, q, q, num_splits=n, backend="triton")
        flashlab.tensorized_attention(q, q, q, lazy_rescale=n == 1, backend="triton")
        same = torch.eye(d, dtype=dtype)[None, None]
        fp8.forward(quantize_all(q, q, q, same, same, True, 1.0), q, q, n == 1)
        passes.backward(q, q, q, passes.forward(q, q, q, Options()), q, None, Options())
        for rung in ladder.rungs().values():
            ladder.ladder_forward(q, q, q, False, rung)


def odd_arguments():
    """Values on each side of Triton's distinctions, where it specializes and where told not to."""
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    from flashlab.kernels.fp8.long_sum import long_sum_kernel
    from flashlab.kernels.portable.decode import merge_kernel

    x = torch.zeros(64, 64, dtype=torch.float16)
    edges = (sign * 2**power for sign in (1, -1) for power in (0, 4, 31, 32, 62))
    values = [edge + step for edge in edges for step in (-16, -1, 0, 1)]
    values += [2**63, None, True, False, 1.0, 0.0, x, x.float(), x.view(-1)[1:]]
    for rows, swizzle in itertools.product((32, 64), (64, 128)):
        values.append(
            TensorDescriptor.from_tensor(x, [rows, 64], gl.NVMMASharedLayout(swizzle, 16))
        )
    for value in (*values, *((each,) for each in values)):
        long_sum_kernel[(1,)](x, x, x, value, 1.0, 64, 128, True, num_warps=4, num_stages=1)
        merge_kernel[(1,)](x, x, x, x, value, 64, 128, 32, num_warps=4, num_stages=1)


def specializations_by_key(calls):
    """For each key, what Triton would compile the launches that have it for."""
    import triton

    from flashlab.kernels.launch import Tiles, cache_key

    found = {}

    def note(kernel, *args, grid, warmup, num_warps, num_stages, **options):
        *_, binder = kernel.device_caches[90]
        theirs = kernel.fn, binder(*args)[1], num_warps, num_stages, options
        key = cache_key(kernel, Tiles(0, 0, num_warps, num_stages), args, options)
        found.setdefault(key, []).append(repr(theirs))

    with runtime.override_target(90), mock.patch.object(triton.JITFunction, "run", note):
        calls()
    return list(found.values())


@pytest.mark.parametrize("calls", [every_kind_of_call, odd_arguments])
@pytest.mark.back_end
def test_launches_that_triton_would_compile_differently_have_different_keys(calls):
    groups = worker.call("compile", specializations_by_key, calls)
    assert [set(group) for group in groups if len(set(group)) > 1] == []
    assert max(map(len, groups)) > 1  # and a key is found again


def test_only_a_launch_with_a_new_key_or_an_observer_goes_through_triton(monkeypatch):
    runtime.require()
    from flashlab.kernels import launch

    monkeypatch.setattr(launch, "_compiled", {})
    monkeypatch.setattr(launch, "_this_thread", SimpleNamespace(has_context=True))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    stream = SimpleNamespace(get_current_stream=lambda device: "stream")
    monkeypatch.setattr(launch, "driver", SimpleNamespace(active=stream))
    kernel, like = (
        mock.MagicMock(fn=lambda n: None, do_not_specialize=[]),
        SimpleNamespace(get_device=lambda: 0),
    )
    through_triton = kernel[(7,)]
    code = through_triton.return_value

    for n in (3, 5, 16):
        launch.launch(kernel, 7, like, launch.Tiles(16, 16, 4, 1), n)
    with runtime.dry_run():
        launch.launch(kernel, 7, like, launch.Tiles(16, 16, 4, 1), 9)
    assert [call.args for call in through_triton.call_args_list] == [(3,), (16,), (9,)]
    no_hooks = None, None, None
    code.run.assert_called_once_with(
        7, 1, 1, "stream", code.function, code.packed_metadata, *no_hooks, 5
    )
