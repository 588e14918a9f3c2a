"""A pass that is replayed must give what it would have given if worked out again."""

import ctypes
import gc
import threading
import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import flashlab
from flashlab.flash_attn import flash_attn_varlen_func
from flashlab.kernels import replay
from flashlab.options import Options, Saved


class Descriptor:
    def __init__(self, base):
        self.base, self.block_shape = base, [1]


def add(programs, q, k, v, o, lse, scale):
    """A kernel, over addresses."""
    q, k, v, o, lse = ((ctypes.c_float * programs).from_address(x) for x in (q, k, v, o, lse))
    for i in range(programs):
        o[i], lse[i] = q[i] + scale * k[i], v[i] - q[i]


class Launcher:
    """Shaped as Triton's is."""

    def __init__(self, launcher=add):
        def encode(programs, q, k, v, o, lse, scale):
            self.encoded.append(q)
            launcher(programs, q, k.base.data_ptr(), v, o.base.data_ptr(), lse, scale)

        self.launch, self.encoded = encode, []

    def __call__(self, programs, *args):
        self.launch(programs, *args[8:])


class Pass:
    def __init__(self, before=lambda q: q, after=lambda o: o):
        self.before, self.after, self.runs, self.stream = before, after, 0, 0
        self.compiled = SimpleNamespace(run=Launcher(), function=0, packed_metadata=0)

    def forward(self, q, k, v, options):
        self.runs += 1
        q, (o, lse) = self.before(q), (replay.fresh(torch.empty(q.shape)) for _ in range(2))
        add(len(q), *(x.data_ptr() for x in (q, k, v, o, lse)), options.scale)
        if (launches := replay.this_thread.launches) is not None:
            args = q, Descriptor(k), v, Descriptor(o), lse, options.scale
            launches.append(replay.Launch(self.compiled, len(q), args, lambda: self.stream))
        return Saved(self.after(o), lse, None)

    def __call__(self, q, k, v, **options):
        return replay.run(self.forward, Options(**options), q, k, v)


def qkv(n=4):
    return [torch.randn(n) for _ in range(3)]


def test_only_a_new_kind_of_call_is_worked_out():
    attend, kept = Pass(), []
    for n, scale in [(4, 1.0), (4, 1.0), (4, 2.0), (8, 1.0), (4, 2.0), (8, 1.0)]:
        q, k, v = qkv(n)
        kept.append((attend(q, k, v, scale=scale), q + scale * k, v - q))
    assert attend.runs == 3
    for saved, o, lse in kept:  # and no later call wrote over a result
        torch.testing.assert_close(saved[:2], (o, lse))


def test_addresses_that_come_again_are_not_encoded_again(monkeypatch):
    attend, (q, k, v), results = Pass(), qkv(), iter([*qkv()[:2]] * 2)
    monkeypatch.setattr(torch, "empty_strided", lambda *args, **options: next(results))
    for _ in range(3):
        q += 1
        torch.testing.assert_close(attend(q, k, v).o, q + k)
    assert len(attend.compiled.run.encoded) == 1


@pytest.mark.parametrize("where", ["before", "after"])
def test_a_pass_that_does_more_than_launch_is_not_replayed(where):
    attend = Pass(**{where: torch.neg})
    for _ in range(2):
        q, k, v = qkv()
        torch.testing.assert_close(attend(q, k, v).o, k - q if where == "before" else -q - k)


def test_forgetting_drops_a_recording_that_is_being_made_too():
    attend = Pass(after=lambda o: replay.forget() or o)
    attend(*qkv())
    attend(*qkv())
    assert attend.runs == 2


def test_one_tensor_given_twice_is_not_taken_for_both_later():
    attend, (q, k, v) = Pass(), qkv()
    attend(q, q, v)
    torch.testing.assert_close(attend(q, k, v).o, q + k)


def test_a_replay_reads_the_starts_of_its_own_packed_sequences():
    attend = Pass()

    def work(q, options):
        return attend.forward(q, options.starts_q, options.starts_k, options)

    for shared in [True, False, True, False]:
        q, starts_q, starts_k = qkv()
        starts_k = starts_q if shared else starts_k
        saved = replay.run(work, Options(starts_q=starts_q, starts_k=starts_k), q)
        torch.testing.assert_close(saved[:2], (q + starts_q, starts_k - q))
    assert attend.runs == 2


def test_an_observer_a_mask_or_a_negated_view_has_the_pass_run():
    attend, (q, k, v) = Pass(), qkv()
    attend(q, k, v)
    attend(q, k, v, mask=q)
    attend(q, k, v, mask=q)
    attend(torch._neg_view(q), k, v)
    attend.stream = None
    attend(q, k, v)
    assert attend.runs == 5


def test_torchs_setting_for_determinism_makes_another_kind_of_call():
    attend, inputs = Pass(), qkv()
    attend(*inputs)
    torch.use_deterministic_algorithms(True)
    try:
        attend(*inputs)
    finally:
        torch.use_deterministic_algorithms(False)
    assert attend.runs == 2


def test_no_tensor_is_kept_alive_and_few_recordings_are():
    attend, inputs = Pass(), qkv()
    alive = [weakref.ref(x) for _ in range(2) for x in (*inputs, *attend(*inputs)[:2])]
    del inputs
    gc.collect()
    assert [x for x in alive if x() is not None] == []
    for n in range(1, replay.KINDS + 9):
        attend(*qkv(n))
    assert len(replay._recordings) <= replay.KINDS


def test_what_a_longer_call_does_not_return_goes_in_one_allocation(monkeypatch):
    attend, sizes, empty = Pass(), [], torch.empty_strided
    monkeypatch.setattr(
        torch, "empty_strided", lambda *x, **y: sizes.append(x[0]) or empty(*x, **y)
    )

    def twice(q, k, v):
        o, lse, _ = attend(q, k, v)
        return attend(o, lse, v).o

    for _ in range(3):
        _, k, v = given = qkv()
        torch.testing.assert_close(replay.repeat(0, given, partial(twice, *given)), k + v)
    assert attend.runs == 2
    assert sizes == [(4,), (3 * replay.ALIGNMENT,)] * 2


def test_a_pass_is_still_replayed_inside_a_call_that_cannot_be():
    attend = Pass()
    for _ in range(4):
        q, k, _ = given = qkv()
        found = replay.repeat(0, given, lambda given=given: -attend(*given).o)
        torch.testing.assert_close(found, -q - k)
    assert attend.runs == 2


def both_passes(q, k, v, **options):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    o, lse = flashlab.flash_attention(*leaves, return_lse=True, **options)
    dq, dk, dv = torch.autograd.grad(o, leaves, q.flip(0))
    return {"o": o, "lse": lse, "dq": dq, "dk": dk, "dv": dv}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("n_q", "n_k", "d", "options", "replayed"),
    [
        (128, 128, 64, {}, 2),
        (1, 4100, 128, {}, 2),  # split, and merged
        (700, 700, 128, {"causal": True}, 2),
        (700, 700, 128, {"causal": True, "deterministic": True}, 2),
        (100, 100, 63, {}, 0),  # its rows are copied to align them
    ],
)
def test_a_replay_on_a_gpu_gives_the_same_bits(n_q, n_k, d, options, replayed):
    qkv = [torch.randn(2, 4, n, d, device="cuda").bfloat16() for n in (n_q, n_k, n_k)]
    for _ in range(3):
        both_passes(*map(torch.randn_like, qkv), **options)
    again = both_passes(*qkv, **options)
    assert len(list(filter(None, replay._recordings.values()))) == replayed
    replay.forget()
    first = both_passes(*qkv, **options)
    if not options.get("deterministic"):
        torch.testing.assert_close(again.pop("dq"), first.pop("dq"))
    assert [name for name in first if not torch.equal(again[name], first[name])] == []


@pytest.mark.gpu
def test_a_replay_follows_the_stream_the_thread_and_a_graph():
    q, k, v = torch.randn(3, 1, 2, 128, 64, device="cuda").bfloat16()
    found, graph = [flashlab.flash_attention(q, k, v) for _ in range(3)], torch.cuda.CUDAGraph()
    thread = threading.Thread(target=lambda: found.append(flashlab.flash_attention(q, k, v)))
    thread.start()
    thread.join()
    with torch.cuda.graph(graph):  # which sees only launches on its own stream
        captured = flashlab.flash_attention(q, k, v)
    v *= 2
    graph.replay()
    assert len(found) == 4
    assert all(torch.equal(2 * o, captured) for o in found)


@pytest.mark.gpu
def test_a_call_that_is_replayed_whole_still_heeds_what_is_around_it():
    q, k, v = (x.clone() for x in torch.randn(3, 1, 2, 128, 64, device="cuda"))
    attend = partial(flashlab.flash_attention, causal=True)
    first, _ = attend(q, k, v), attend(q, k, v)
    assert torch.equal(attend(q, k, v), first)
    with pytest.raises(TypeError, match="causal"):
        attend(q, k, v, causal=1)
    with pytest.raises(ValueError, match="k is on cpu"):
        attend(q, k.cpu(), v)
    with torch.autocast("cuda"):
        assert attend(q, k, v).dtype == torch.float16
    assert not torch.equal(*(attend(q, k, v, dropout_p=0.5) for _ in range(2)))
    assert attend(q, k.requires_grad_(), v).requires_grad


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize("shared", [True, False])
def test_packed_sequences_are_replayed_with_other_starts(backend, shared):
    def results(ends, backend):
        generator = torch.Generator("cuda").manual_seed(ends[0])
        x = torch.randn(4, 2400, 2, 64, device="cuda", dtype=torch.float16, generator=generator)
        *qkv, do = (each.clone().requires_grad_() for each in x)
        starts = torch.tensor([0, *ends], dtype=torch.int32, device="cuda")
        other = starts if shared else starts - torch.tensor([0, 9, 5, 1]).to(starts)
        o = flash_attn_varlen_func(*qkv, starts, other, 2400, 2400, causal=True, backend=backend)
        return o, *torch.autograd.grad(o, qkv, do)

    for ends in (700, 1500, 2400), (40, 2000, 2400), (1300, 1317, 2100):
        torch.testing.assert_close(
            results(ends, backend), results(ends, "torch"), atol=4e-3, rtol=4e-3
        )
    assert sum(x is not None for x in replay._recordings.values()) == 2
