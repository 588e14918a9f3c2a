"""The Hopper backend on shapes that fill the GPU, and how "auto" comes to use it or not."""

import subprocess
import sys
import warnings

import pytest
import torch

from flashlab import explain, flash_attention
from flashlab.attention import backends, hopper
from flashlab.attention.verified import Reference
from flashlab.kernels import runtime
from flashlab.kernels.hopper import plans
from flashlab.options import Options
from tests.attention.harness import HOPPER, LAYOUTS, qkv, randn, verify
from tests.attention.random_calls import KINDS, random_call

HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
# Head dimension and heads, for each plan of the forward kernel at 1,100 queries.
PLANS = pytest.mark.parametrize(("head_dim", "heads"), [(128, 40), (64, 40), (64, 100)])


def on_hopper(test):
    return pytest.mark.gpu(pytest.mark.hopper(pytest.mark.triton(test)))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"mask": torch.ones(1)}, "no floating-point mask"),
        ({"dropout_p": 0.1}, "no dropout"),
        ({"mask": torch.ones(1) > 0, "starts_q": torch.ones(1)}, "no mask on packed sequences"),
    ],
)
def test_options_that_it_does_not_take(change, reason):
    x = torch.zeros(1, 1, 4, 128, dtype=torch.float16)
    assert hopper.unfit(x, x, Options(right=3, deterministic=True, heads_inside=True)) is None
    assert reason in hopper.unfit(x, x, Options(**change))


def test_tensors_that_it_does_not_take():
    x = torch.zeros(1, 1, 4, 257, dtype=torch.bfloat16)
    assert "dimension is 257" in hopper.unfit(x[..., :8], x, Options())
    assert "torch.float32" in hopper.unfit(x.float(), x.float(), Options())


@pytest.mark.triton
def test_by_name_on_a_cpu_it_says_why_not():
    x = torch.zeros(4, 64, dtype=torch.float16)
    with pytest.raises(ValueError, match=r'"hopper" cannot serve.*q is on cpu.*no interpreter'):
        flash_attention(x, x, x, backend="hopper")


@pytest.fixture
def broken(monkeypatch):
    """Makes a pass raise, where the other one is the portable kernels'. It needs no GPU."""
    real, errors, calls = hopper._launcher, {}, []

    def launcher(module, name):
        if module == "hopper.passes":
            calls.append(name)
            if name in errors:
                raise errors[name]
        elif "everywhere" in errors:
            raise errors["everywhere"]
        return real(f"portable.{name}", name)

    monkeypatch.setattr(hopper, "_launcher", launcher)
    monkeypatch.setattr(hopper, "_failure", None)
    monkeypatch.setattr(hopper, "obstacle", lambda *args: hopper._failure)
    if runtime.mode() is not runtime.Mode.GPU:
        choice = lambda *args: ("triton" if hopper._failure else "hopper", hopper._failure)  # noqa: E731
        monkeypatch.setattr(backends, "_fastest", choice)
    return errors, calls


def both_passes(**options):
    leaves = [x.requires_grad_() for x in qkv(17, 513, 64, dtype=torch.float16)]
    o = flash_attention(*leaves, **options)
    dq, dk, dv = torch.autograd.grad(o, leaves, o.detach())
    Reference(*leaves, o.detach()).check(o=o, dq=dq, dk=dk, dv=dv)
    return explain(*leaves, **options)


@pytest.mark.triton
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_where_gluon_has_changed_auto_warns_once_and_is_right(broken, direction):
    errors, calls = broken
    errors[direction] = AttributeError("module 'tma' has no attribute 'async_load'")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        said = [both_passes() for _ in range(2)][-1]
    (message,) = (str(w.message) for w in caught if "portable kernels" in str(w.message))
    assert "do not compile with Triton 3." in message
    assert (said.backend, calls.count(direction)) == ("triton", 1)
    assert "async_load" in said.reason


@pytest.mark.triton
def test_where_gluon_has_changed_asking_by_name_is_an_error(broken):
    broken[0]["forward"] = ImportError("no gluon")
    for _ in range(2):
        with pytest.raises(ValueError, match=r'"hopper" cannot serve.*do not compile.*no gluon'):
            both_passes(backend="hopper")


@pytest.mark.triton
@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("full"), RuntimeError("Triton Error [CUDA]: launch failed")]
)
def test_the_gpus_errors_are_not_taken_for_gluons(broken, error):
    broken[0]["forward"] = error
    with pytest.raises(type(error)) as caught:
        both_passes()
    assert caught.value is error
    assert hopper._failure is None


@pytest.mark.triton
def test_a_call_that_no_kernel_can_take_is_not_blamed_on_gluon(broken):
    broken[0]["forward"] = broken[0]["everywhere"] = ValueError("Pointer cannot be accessed")
    with pytest.raises(ValueError, match=r"^Pointer"):
        both_passes()
    assert hopper._failure is None


@pytest.mark.triton
@pytest.mark.parametrize("flag", ["argument", "global", "neither"])
@pytest.mark.parametrize("masked", [False, True])
def test_determinism_takes_turns_or_with_a_mask_the_portable_backward(monkeypatch, flag, masked):
    launched = []
    monkeypatch.setattr(
        hopper, "_launcher", lambda module, name: lambda *args: launched.append((module, args[6]))
    )
    x, mask = torch.zeros(1, 1, 1024, 64), torch.ones(1, 1, 1, 1) > 0 if masked else None
    torch.use_deterministic_algorithms(flag == "global", warn_only=True)
    try:
        options = Options(mask, deterministic=flag == "argument")
        hopper.backward(x, x, x, None, x, None, options, False)
    finally:
        torch.use_deterministic_algorithms(False)
    ((module, given),) = launched
    assert given.deterministic == (flag != "neither")
    assert module == ("portable.backward" if masked and given.deterministic else "hopper.passes")


@on_hopper
def test_what_auto_takes():
    def taken(n_q, n_k, **options):
        return explain(*qkv(n_q, n_k, 64), **options).backend

    assert taken(1000, 1000) == taken(17, 129, causal=True) == "hopper"
    assert taken(1000, 1000, window=(9, 0), softcap=5) == "hopper"
    assert taken(1, 1000) == taken(1000, 128) == taken(1000, 1000, dropout_p=0.1) == "triton"
    everything = torch.ones(1, dtype=torch.bool, device="cuda")
    assert [taken(n, n, mask=everything) for n in (1000, 1024)] == ["triton", "hopper"]


@on_hopper
@HALVES
@PLANS
@pytest.mark.parametrize("causal", [False, True])
def test_more_tiles_than_sms(head_dim, heads, dtype, causal):
    four = (
        plans.choose(head_dim, dtype, heads, 1100, Options(right=0 if causal else None), 132).groups
        == 4
    )
    assert four == (heads == 100)
    q, k, v = qkv(1100, 900, head_dim, lead=(2, heads // 2), lead_k=(2, 10), dtype=dtype)
    verify(HOPPER, *map(LAYOUTS["heads_transposed"], (q, k, v)), causal=causal)


@on_hopper
@HALVES
@PLANS
@pytest.mark.parametrize("lead", [20, 60, 75, 85, 100, 3e4])
def test_a_late_key_that_outweighs_the_first_tile(head_dim, heads, dtype, lead):
    """By a factor that float32 can only just hold, or cannot. Each head is held to its own size."""
    q, k, v = qkv(1100, 700, head_dim, lead=(1, heads), dtype=dtype)
    # In the last column: the tensor cores truncate whatever they add to a huge sum.
    q[..., -1], k[..., -1] = 0, 0
    q[:, ::7, 300:310, -1], k[:, :, 650, -1] = head_dim**0.5, lead
    o, lse = flash_attention(q, k, v, return_lse=True, backend="hopper")
    for h in range(heads):
        Reference(q[0, h], k[0, h], v[0, h]).check(o=o[0, h], lse=lse[0, h])
    assert (o[:, ::7, 300:310] - v[:, ::7, None, 650]).abs().max() < 0.05


@on_hopper
def test_second_attempts_when_a_program_has_more_rounds_than_bits():
    q, k, v = qkv(200, 200, 128, lead=(50, 50))
    k[::3, ::11, 150] *= 300
    o = flash_attention(q, k, v, causal=True, backend="hopper")
    for b in range(50):
        Reference(q[b], k[b], v[b], causal=True).check(o=o[b])


@on_hopper
def test_a_score_that_overflows_only_in_base_2():
    q, k, v = qkv(1, 1, 64)
    q, k = q * 0, k * 0
    q[..., 0], k[..., 0] = 1.6e19, -1.6e19
    assert torch.equal(flash_attention(q, k, v, scale=1, backend="hopper"), v)


@on_hopper
def test_shared_key_heads_keep_their_dtype_and_layout_under_autocast():
    q, k, v = qkv(200, 200, 64, lead=(2, 8), lead_k=(2, 2))
    options = Options(scale=0.125, heads_inside=True, backend="hopper")
    do = randn(*q.shape)
    with torch.autocast("cuda", q.dtype):
        grads = hopper.backward(q, k, v, hopper.forward(q, k, v, options), do, None, options, False)
    Reference(q, k, v, do).check(dq=grads.dq, dk=grads.dk, dv=grads.dv)
    assert all(x.transpose(1, 2).is_contiguous() for x in grads[:3])


BUSY = """
import torch
a = torch.ones(8192, 8192, device="cuda", dtype=torch.float16)
print(flush=True)
while True:
    (a @ a @ a @ a).sum().item()
"""


@on_hopper
def test_while_another_process_shares_the_gpu():
    """Each switch between the two saves and restores shared memory, barriers and all."""
    with subprocess.Popen([sys.executable, "-c", BUSY], stdout=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            for n_q, head_dim, heads in (3, 64, 70_000), (3, 128, 40_000), (130, 64, 20_000):
                q, k, v = qkv(n_q, 5, head_dim, lead=(20, heads // 20))
                first = verify(HOPPER, q, k, v, q, by_batch=True)
                for _ in range(10):
                    again = HOPPER.run(q, k, v, q, None)
                    assert all(torch.equal(first[name], again[name]) for name in first)
        finally:
            other.kill()


@on_hopper
@pytest.mark.parametrize("right", [0, 5, 200, 2**40])
def test_a_window_with_only_a_right_side(right):
    verify(HOPPER, *qkv(300, 500, 64), window=(None, right))


@on_hopper
@pytest.mark.parametrize("layout", ["heads_transposed", "fused_qkv"])
def test_inputs_are_not_copied(layout):
    q, k, v = map(LAYOUTS[layout], qkv(1000, 1000, 128, lead=(4, 8)))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = HOPPER.run(q, k, v, q, None)
    returned = sum(x.nbytes for x in results.values())
    sums = 2 * q.nbytes  # dQ in float32
    assert torch.cuda.max_memory_allocated() - before < returned + sums + q.nbytes / 2


@on_hopper
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_deterministic_gives_the_same_bits(head_dim):
    q, k, v = qkv(2000, 2000, head_dim, lead=(2, 8))
    first, *others = (HOPPER.run(q, k, v, q, None, deterministic=True) for _ in range(5))
    assert all(torch.equal(first[name], other[name]) for other in others for name in first)


@on_hopper
@pytest.mark.parametrize("kind", KINDS)
def test_a_thousand_random_calls(kind):
    """60 of each kind. A wrong barrier shows as a hang, or as bits that vary."""
    beyond_float32 = []
    for seed in range(60):
        call = random_call(kind, seed, longest=1500, most_heads=20)
        found, again = (call.run(hopper.forward, hopper.backward) for _ in range(2))
        varying = {name for name in found if not torch.equal(found[name], again[name])}
        assert varying <= (set() if call.options.deterministic else {"dq"}), seed
        if faults := call.faults(found):
            assert faults.keys() == {"lse"}, (seed, faults)
            in_pytorch = call.run(backends.TORCH.forward, backends.TORCH.backward)
            assert faults.keys() <= call.faults(in_pytorch).keys(), (seed, faults)
            beyond_float32.append((seed, faults))
    if beyond_float32:
        pytest.xfail(f"plain PyTorch breaks the rule in the same results: {beyond_float32}")
