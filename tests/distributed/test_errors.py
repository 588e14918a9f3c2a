"""Whatever goes wrong on one rank, the others are told, and soon."""

import os
import re
import signal
import time
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from flashlab.distributed import (
    RankLost,
    SpawnError,
    gather,
    head_parallel_attention,
    heads,
    ring,
    ring_attention,
    spawn,
    split,
)
from flashlab.distributed.peers import Peers
from tests.distributed.ranks import Case, attention, faults, outcome, returned, run_all

pytestmark = pytest.mark.ci

BOTH = ("ring", "heads")
SOON = 20  # seconds, on a busy machine. The group's own timeout is 30 minutes.


def ones(heads=2, length=4, d=8, **keywords):
    return torch.ones(1, heads, length, d, **keywords)


def all_three(x):
    return {"q": x, "k": x, "v": x}


def call(attend, everywhere, on_rank_1):
    return attend(**all_three(ones()) | everywhere | (on_rank_1 if dist.get_rank() == 1 else {}))


SAME = "must be the same on every rank, got"
MISFITS = {  # what rank 1 passes, and what all are told
    "head dimension": (
        all_three(ones(d=4)),
        ValueError,
        rf"shape of q {SAME} .*8\) on ranks 0, 2; .*4\) on",
    ),
    "heads": ({"q": ones(heads=4)}, ValueError, f"shape of q {SAME}"),
    "value dimension": ({"v": ones(d=3)}, ValueError, f"shape of v {SAME}"),
    "dtype": (all_three(ones().half()), ValueError, f"dtype {SAME} .*float16 on rank 1"),
    "gradient": ({"k": ones(requires_grad=True)}, ValueError, f"k needs a gradient {SAME}"),
    "causal": ({"causal": True}, ValueError, f"causal {SAME} False on ranks 0, 2; True on rank 1"),
    "scale": ({"scale": 2}, ValueError, f"scale {SAME}"),
    "no tensor": ({"q": None}, TypeError, "on rank 1: q must be"),
    "k and v differ": ({"v": ones(length=5)}, ValueError, "on rank 1: "),
    "bad flag": ({"causal": "yes"}, TypeError, "on rank 1: causal must be"),
    "bad backend": ({"backend": "é\n" * 3000}, ValueError, "on rank 1: backend must be"),
    "unfit backend": ({"backend": "hopper"}, Exception, "on rank 1: .*(hopper|Triton)"),
    "bad timeout": ({"timeout": 0}, ValueError, "on rank 1: timeout must be above 0"),
}
CAUSAL = partial(ring_attention, causal=True)


def different_calls():
    return (head_parallel_attention if dist.get_rank() == 1 else ring_attention)(*[ones()] * 3)


def different_backward_passes(method):
    x = ones(requires_grad=True)
    outputs = [attention(method)(x, x, x) for _ in range(2)]
    outputs[dist.get_rank() == 1].sum().backward()


def changed_before_backward():
    x = ones(requires_grad=True) * 1
    o = ring_attention(x, x, x)
    if dist.get_rank() == 1:
        x += 1
    o.sum().backward()


def second_derivative(method):
    x = ones(requires_grad=True)
    (dx,) = torch.autograd.grad(attention(method)(x, x, x).sum(), x, create_graph=True)
    dx.sum().backward()


REFUSED = {  # each leaves the group fit for use
    f"{method}, {name}": (partial(call, attention(method), {}, given), kind, words)
    for method in BOTH
    for name, (given, kind, words) in MISFITS.items()
} | {
    "zigzag unsaid": (partial(call, CAUSAL, {}, {}), ValueError, "how the sequence was split"),
    "zigzag differs": (
        partial(call, CAUSAL, {"zigzag": True}, {"zigzag": False}),
        ValueError, f"zigzag {SAME}",
    ),
    "no zigzag": (
        partial(call, CAUSAL, {"zigzag": True}, all_three(ones(length=7))),
        ValueError, r"lengths \[4, 7, 4\] are no zigzag",
    ),
    "causal lengths": (
        partial(call, CAUSAL, {"zigzag": False}, {"q": ones(length=3)}),
        ValueError, "rank 1 has 3 queries and 4 keys",
    ),
    "gather's shapes": (
        lambda: gather(ones(d=1 + dist.get_rank())), ValueError, f"shard's shape {SAME}",
    ),
    "gather's dims": (
        lambda: gather(ones(), dim=dist.get_rank()), ValueError, f"shard's shape {SAME}",
    ),
    "different calls": (
        different_calls, RuntimeError, "different calls: .*head_parallel_attention on rank 1",
    ),
    "changed in place": (changed_before_backward, RuntimeError, "on rank 1: .*inplace operation"),
    **{
        f"{method}, backward passes": (
            partial(different_backward_passes, method), RuntimeError, "different calls: the back",
        )
        for method in BOTH
    },
    "second derivative": (partial(second_derivative, "ring"), RuntimeError, "no second deriv"),
}  # fmt: skip


def timed(job, *args, **keywords):
    start = time.monotonic()
    return outcome(job, *args, **keywords), time.monotonic() - start


def step(method, group=None, timeout=None, backward=True):
    x = ones(heads=3, requires_grad=True)
    o = attention(method)(x, x, x, group=group, timeout=timeout)
    if backward:
        o.sum().backward()


def mishap(method, where, happen, group=None, timeout=None):
    """A step in which `happen` is called on rank 1, in the midst of its work."""
    if dist.get_rank() != 1:
        return timed(step, method, group, timeout)
    if (method, where) == ("heads", "backward"):

        def attend(q, k, v, **options):
            o = flash_attention(q, k, v, **options)
            o.register_hook(lambda grad: happen())
            return o

        flash_attention = heads.flash_attention
        patch = mock.patch.object(heads, "flash_attention", attend)
    else:
        name = "flash_attention" if where == "forward" else "_block_backward"
        module = ring if method == "ring" else heads
        patch = mock.patch.object(module, name, side_effect=lambda *args, **options: happen())
    with patch:
        return timed(step, method, group)


def run_out_of_memory():
    raise torch.OutOfMemoryError("no room")


def in_a_new_group(job):
    """Rank 1 lives on, and keeps the group, until the others have their answer."""
    group = dist.new_group()
    dist.barrier()
    result = job(group=group)
    dist.monitored_barrier(timeout=timedelta(seconds=2 * SOON))
    return result


def absent(method, where, group):
    if dist.get_rank() != 1:
        return timed(step, method, group, timeout=1 if where == "forward" else 2)
    return step(method, group, backward=False) if where == "backward" else None


def after_a_loss(group):
    mishap("ring", "forward", run_out_of_memory, group)
    return timed(step, "ring", group)


def outsider():
    group = dist.new_group([0, 2])
    return split(ones(), group=group).shape[-2]


PLACES = [(method, where) for method in BOTH for where in ("forward", "backward")]
UNWATCHED = "heads", "backward"  # autograd runs it, as it does the rest of a model


@pytest.fixture(scope="module")
def results():
    jobs = {name: job for name, (job, _, _) in REFUSED.items()}
    jobs |= {"afterwards": partial(faults, Case("zigzag", True)), "outsider": outsider}
    for place in PLACES:
        timeout = 2 if place == UNWATCHED else None
        raises = partial(mishap, *place, run_out_of_memory, timeout=timeout)
        jobs["raises", *place] = partial(in_a_new_group, raises)
        jobs["absent", *place] = partial(in_a_new_group, partial(absent, *place))
    return run_all(jobs | {"after a loss": partial(in_a_new_group, after_a_loss)}, 3, timeout=120)


@pytest.mark.ci
@pytest.mark.parametrize("name", REFUSED)
def test_every_rank_is_told_the_same(results, name):
    _, kind, words = REFUSED[name]
    for error in results[name]:
        assert isinstance(error, kind)
        assert re.search(words, str(error))
    assert len({str(error) for error in results[name]}) == 1


def test_a_refusal_leaves_the_group_fit_for_use(results):
    assert returned(results["afterwards"]) == [[], [], []]


def test_a_rank_outside_the_group_is_refused(results):
    first, outside, last = results["outsider"]
    assert (first, last) == (2, 2)
    assert "rank 1 is not a member" in str(outside)


def check_lost(others, words):
    """A rank that gives up is itself lost to the rest, so only the first is sure to name rank 1."""
    for error, seconds in others:
        assert isinstance(error, RankLost)
        assert seconds < SOON
    assert any(f"lost rank 1, which {words}" in str(error) for error, _ in others), others


@pytest.mark.parametrize(("method", "where"), PLACES)
def test_a_rank_that_raises_in_the_midst_of_its_work(results, method, where):
    first, (own, _), last = returned(results["raises", method, where])
    assert isinstance(own, torch.OutOfMemoryError)
    words = "did not answer" if (method, where) == UNWATCHED else "has died, or has given up"
    check_lost([first, last], words)


@pytest.mark.parametrize(("method", "where"), PLACES)
def test_a_rank_that_never_calls(results, method, where):
    first, _, last = returned(results["absent", method, where])
    check_lost([first, last], "did not answer in time")


def test_a_group_that_has_lost_a_rank_refuses_further_calls(results):
    for error, seconds in returned(results["after a loss"]):
        assert isinstance(error, RankLost)
        assert seconds < SOON


@pytest.mark.slow
@pytest.mark.parametrize(("method", "where"), PLACES)
def test_a_rank_that_dies(method, where):
    with pytest.raises(SpawnError, match=r"^rank 1 died \(Killed") as caught:
        spawn(mishap, 3, method, where, lambda: os.kill(os.getpid(), signal.SIGKILL))
    check_lost([caught.value.results[rank] for rank in (0, 2)], "has died")


@pytest.mark.slow
def test_a_rank_that_dies_in_mid_message():
    def work():
        peers, x = Peers(), torch.ones(2**26, 1)
        dist.barrier()
        transfer = peers.pass_on([x], len(x))
        if dist.get_rank() == 1:
            time.sleep(0.02)  # for some of the 256 MB to go, but not all
            os.kill(os.getpid(), signal.SIGKILL)
        return timed(transfer.wait)

    with pytest.raises(SpawnError, match=r"^rank 1 died") as caught:
        spawn(work, 2)
    check_lost([caught.value.results[0]], "has died")


def late(method):
    if dist.get_rank() == 1:
        time.sleep(2.5)
    return faults(Case(method, True))


@pytest.mark.slow
def test_a_rank_that_is_only_slow_is_waited_for():
    for outcomes in run_all({method: partial(late, method) for method in BOTH}, 2).values():
        assert returned(outcomes) == [[], []]


def test_forgetting_the_process_group_under_torchrun(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(RuntimeError, match="one of 4 processes, but there is no process group"):
        ring_attention(*[ones()] * 3)
