"""Each general mistake is really made, in code that shares nothing with its model, and is named."""

import random
import re

import pytest
import torch

import flashlab
from flashlab.course.catalogue import find
from flashlab.course.checking.judge import judge
from flashlab.workbench.mistakes import backward, forward
from flashlab.workbench.verifying.attempt import runner
from flashlab.workbench.verifying.climb import climb
from flashlab.workbench.verifying.diagnosis import Effort, diagnose
from tests.course.helpers import define, edited, headings

# Both passes, with a window of `back` and `ahead` keys, or with no mask.
LOOPS = """
import torch
from torch.nn.functional import pad

def tiles(a, b, c, top, tall, wide, back, ahead):
    rows, gap = torch.arange(top, min(top + tall, a.shape[-2]))[:, None], b.shape[-2] - a.shape[-2]
    begin, end = 0, b.shape[-2]
    if back is not None:
        begin, end = max(0, top + gap - back), min(end, int(rows[-1]) + gap + ahead + 1)
    for left in range(begin // wide * wide, end, wide):
        keys, values = b[..., left : left + wide, :], c[..., left : left + wide, :]
        cols = left + torch.arange(keys.shape[-2])
        logits = a[..., top : top + tall, :] @ keys.mT * a.shape[-1] ** -0.5
        raw = logits
        if back is not None:
            allowed = (cols <= rows + gap + ahead) & (cols >= rows + gap - back)
            logits = torch.where(allowed, logits, -torch.inf)
        yield slice(left, left + wide), raw, logits, keys, values

def spread(x, a):
    return x.repeat_interleave(a.shape[-3] // x.shape[-3], -3) if x.ndim > 2 else x

def attend(a, b, c, tall, wide, back=None, ahead=0):
    b, c = spread(b, a), spread(c, a)
    out, logs = a.new_zeros(*a.shape[:-1], c.shape[-1]), a.new_zeros(a.shape[:-1])
    for top in range(0, a.shape[-2], tall):
        num = 0 * out[..., top : top + tall, :]; den = 0 * num[..., :1]; peak = den - torch.inf
        for _, raw, logits, _, values in tiles(a, b, c, top, tall, wide, back, ahead):
            higher = torch.maximum(peak, logits.amax(-1, keepdim=True))
            base = higher.nan_to_num(neginf=0)
            e, fade = (logits - base).exp(), (peak - base).exp()
            den = fade * den + e.sum(-1, keepdim=True)
            num = fade * num + e @ values
            peak = higher
        out[..., top : top + tall, :] = num / den.where(den > 0, 1)
        logs[..., top : top + tall] = (peak + den.log())[..., 0]
    return out, logs

def gradients(a, b, c, out, logs, up, up_logs, tall, wide, back=None, ahead=0):
    shapes, b, c, gain = (b.shape, c.shape), spread(b, a), spread(c, a), a.shape[-1] ** -0.5
    da, db, dc = map(torch.zeros_like, (a, b, c))
    for top in range(0, a.shape[-2], tall):
        at = ..., slice(top, top + tall), slice(None)
        total, mean = logs[..., None][at], (up * out).sum(-1, keepdim=True)[at]
        for span, raw, logits, keys, values in tiles(a, b, c, top, tall, wide, back, ahead):
            w, dw = (logits - total.nan_to_num(neginf=0)).exp(), up[at] @ values.mT
            g = w * (dw - mean) + w * up_logs[..., None][at]
            da[at] += g @ keys * gain
            db[..., span, :] += (g.mT @ a[at] * gain)[..., : b.shape[-2] - span.start, :]
            dc[..., span, :] += (w.mT @ up[at])[..., : b.shape[-2] - span.start, :]
    groups = (x.view(*s[:-2], -1, *s[-2:]) for x, s in zip((db, dc), shapes))
    return da, *(x.sum(-3) for x in groups)

def no_dlse(*x, **mask):
    return gradients(*x[:6], x[4].new_zeros(x[4].shape), *x[6:], **mask)

tiled_forward, backward_with_lse = attend, gradients
tiled_backward = grouped_backward = no_dlse
causal_forward = lambda *x: attend(*x, 10**6)
causal_backward = lambda *x: no_dlse(*x, back=10**6)
window_forward = lambda a, b, c, back, ahead, *blocks: attend(a, b, c, *blocks, back, ahead)
attention = lambda *x: attend(*x, 99, 99)[0]
fix_stacked_decode = lambda *x: attend(*x, 99, 99, 10**6)[0]
"""

KERNEL = """
import flashlab, torch
flashlab.setup(require_triton=True)
import triton, triton.language as tl

@triton.jit
def kernel(A, B, C, OUT, LOGS, rows, n, D: tl.constexpr, TALL: tl.constexpr, WIDE: tl.constexpr):
    h, f = tl.program_id(1), tl.arange(0, D)[None, :]
    r = tl.program_id(0) * TALL + tl.arange(0, TALL)
    mine = tl.load(A + (h * rows + r[:, None]) * D + f, r[:, None] < rows, 0.0)
    peak, den = tl.full([TALL], -float("inf"), tl.float32), tl.zeros([TALL], tl.float32)
    num = tl.zeros([TALL, D], tl.float32)
    for t in range(0, n, WIDE):
        c = t + tl.arange(0, WIDE)
        at = (h * n + c[:, None]) * D + f
        keys, values = tl.load(B + at, c[:, None] < n, 0.0), tl.load(C + at, c[:, None] < n, 0.0)
        s = tl.dot(mine, keys.T, input_precision="ieee") * D**-0.5
        s = tl.where(c[None, :] < n, s, -float("inf"))
        higher = tl.maximum(peak, tl.max(s, 1))
        e, fade = tl.exp(s - higher[:, None]), tl.exp(peak - higher)
        den, peak = den * fade + tl.sum(e, 1), higher
        num = num * fade[:, None] + tl.dot(e.to(values.dtype), values, input_precision="ieee")
    tl.store(OUT + (h * rows + r[:, None]) * D + f, num / den[:, None], r[:, None] < rows)
    tl.store(LOGS + h * rows + r, peak + tl.log(den), r < rows)

def launch(a, b, c, tall, wide):
    a, b, c = a.contiguous(), b.contiguous(), c.contiguous()
    out, logs, (rows, d) = torch.empty_like(a), a.new_empty(a.shape[:-1]).float(), a.shape[-2:]
    grid = triton.cdiv(rows, tall), logs.numel() // rows
    kernel[grid](a, b, c, out, logs, rows, b.shape[-2], d, tall, wide)
    return out, logs
"""


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def spoiled(source, name, *edits):
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in source
        source = source.replace(old, new)
    return define(source, {"__name__": "__main__"})[name]


def named(name, fn, seed=0):
    """The diagnosis alone, which is quicker than a whole check."""
    exercise = find(name).seeded(seed)
    (fall,) = climb(exercise, fn, compiling=False).wrong
    found = diagnose(
        exercise, runner(exercise, fn), fall.number, fall.failure.fault.result, Effort()
    )
    return [mistake.when for mistake in found.mistakes] if found else []


SCALE, KEYS = "keys.mT * a.shape[-1] ** -0.5", "range(begin // wide * wide, end, wide)"
ALLOWED = "(cols <= rows + gap + ahead) & (cols >= rows + gap - back)"
NUM, DEN, FADE = "num = fade * num + e @ values", "den = fade * den +", "(peak - base).exp()"
RESULT, LOGS = "num / den.where(den > 0, 1)", "(peak + den.log())"
TOP, E = "torch.maximum(peak, logits.amax(-1, keepdim=True))", "(logits - base).exp()"
W, G, TOTAL = (
    "(logits - total.nan_to_num(neginf=0)).exp()",
    "w * (dw - mean)",
    " logs[..., None][at]",
)
START = "num = 0 * out[..., top : top + tall, :]; den = 0 * num[..., :1]; peak = den - torch.inf"
LOAD = "b[..., left : left + wide, :], c[..., left : left + wide, :]"
PADDED = LOAD, f"(pad(x, (0, 0, 0, wide - x.shape[-2])) for x in ({LOAD}))"


def padding_scored(score):
    return *PADDED, "raw = logits", f"raw = logits; logits = raw.where(cols < end, {score})"


# Words of the mistake, then the edits that make it. These are in the scores, for either pass.
IN_SCORES = {
    "tiled": [
        ("are not scaled", SCALE, "keys.mT"),
        ("their scale twice", SCALE, "keys.mT / a.shape[-1]"),
        ("divided by their scale", SCALE, "keys.mT * a.shape[-1] ** 0.5"),
        ("head dimension of v", SCALE, "keys.mT / c.shape[-1] ** 0.5"),
        ("padded width", SCALE, "keys.mT / max(16, a.shape[-1]) ** 0.5"),
        ("future is hidden", "raw = logits", "raw = logits = logits + (cols <= rows + gap).log()"),
        ("short last block", KEYS, "range(0, end // wide * wide, wide)"),
        (
            "short last block",
            "range(0, a.shape[-2], tall)",
            "range(0, a.shape[-2] - tall + 1, tall)",
        ),
        ("only the first block", KEYS, "[0]"),
        ("at the number of queries", KEYS, "range(0, min(end, a.shape[-2]), wide)"),
        ("at the head dimension", KEYS, "range(0, min(end, a.shape[-1]), wide)"),
        (
            "first block again",
            "c[..., left : left + wide, :]",
            "c[..., : min(wide, end - left), :]",
        ),
        ("first head's keys", "-3) if x.ndim", "-3)[:1, :1].expand_as(x) if x.ndim"),
    ],
    "causal": [
        ("nothing is masked", "torch.where(allowed, logits, -torch.inf)", "logits"),
        ("set to 0", "allowed, logits, -torch.inf", "allowed, logits, 0"),
        ("wrong way round", "where(allowed,", "where(~allowed,"),
        ("hides the last key", "cols <= rows", "cols < rows"),
        ("one key too far ahead", "cols <= rows", "cols <= 1 + rows"),
        ("first query with the first key", "cols <= rows + gap", "cols <= rows"),
        ("with the wrong sign", "cols <= rows + gap", "cols <= rows - gap"),
        ("triangular mask", ALLOWED, "cols - left <= rows - top"),
        ("only diagonal tiles", ALLOWED, f"(x := {ALLOWED}) & ~x.all()"),
        ("start at the same place", ALLOWED, f"{ALLOWED} | (left != top)"),
        ("its first query sees none", "int(rows[-1])", "top"),
        ("but the loop's bounds do not", "int(rows[-1]) + gap", "int(rows[-1])"),
        ("has one visible score", "ahead + 1)", "ahead)"),
        ("shifted by -inf", ".nan_to_num(neginf=0)", ""),
    ],
}
MADE = {
    f"{kind}_{way}": list(rows)
    for kind, rows in IN_SCORES.items()
    for way in ("forward", "backward")
}
MADE["tiled_forward"] += [
    ("but acc is not", NUM, "num = num + e @ values"),
    ("l is not rescaled", DEN, "den = den +"),
    ("l is not rescaled", FADE, "1"),
    ("multiplies the new terms", NUM, "num = num + fade * e @ values"),
    ("paper's misprint", "fade * num", "num / fade.where(fade > 0, 1)"),
    ("upside down", FADE, "(base - peak).exp().nan_to_num(posinf=1)"),
    ("of the latest block", TOP, "logits.amax(-1, keepdim=True)"),
    ("by its own maximum", E, "(logits - logits.amax(-1, keepdim=True)).exp()"),
    ("replaced at each block", NUM, "num = e @ values"),
    ("never divided by l", RESULT, "num"),
    ("and again after it", NUM, "num = (fade * num + e @ values) / den"),
    ("not converted to the new l", NUM, "num = num + e @ values / den", RESULT, "num"),
    ("a softmax of its own", NUM, "num = num + logits.softmax(-1) @ values", RESULT, "num"),
    ("starts at 0 instead", "peak = den - torch.inf", "peak = den"),
    ("one variable serves", "peak = higher", "peak = higher + den.log()", LOGS, "peak"),
    ("phantom key", "peak = den - torch.inf", "peak = den; den = den + 1"),
    ("maximum alone", LOGS, "peak"),
    ("log of l alone", LOGS, "den.log()"),
    ("not from its log", LOGS, "(peak + den)"),
    ("in base 2", LOGS, f"({LOGS} * 1.442695)"),
    ("along the columns", "logits - base", "logits - base.mT"),
    ("are made once", START, f"if not top: {START}"),
    ("count as real keys", *PADDED),
    ("before the mask", *padding_scored("-torch.inf"), "peak, logits.amax", "peak, raw.amax"),
    (
        "from the other length",
        "range(0, a.shape[-2], tall)",
        "range(0, min(a.shape[-2], b.shape[-2]), tall)",
    ),
]
MADE["causal_forward"] += [
    ("0 / 0", RESULT, "num / den"),
    ("large negative number instead", "allowed, logits, -torch.inf", "allowed, logits, -1e9"),
    ("shifted by -inf", ".nan_to_num(neginf=0)", "", RESULT, "num / den"),
    ("get into lse", LOGS, f"{LOGS}.nan_to_num(neginf=0)"),
]
MADE["window_forward"] = [
    ("hides the earliest key", "cols >= rows", "cols > rows"),
    ("one key too far back", "cols >= rows", "cols + 1 >= rows"),
    ("are not masked", ALLOWED, "cols <= rows + gap + ahead"),
    ("a block's last query sees", "max(0, top + gap", "max(0, int(rows[-1]) + gap"),
    ("but acc is not", NUM, "num = num + e @ values"),
]
MADE["attention"] = [
    ("row's maximum subtracted", "higher.nan_to_num(neginf=0)", "0"),
    ("one maximum serves", TOP, "logits.max() + 0 * den"),
    ("after the softmax", SCALE, "keys.mT", RESULT, "num / den / a.shape[-1] ** 0.5"),
    ("over the queries", E, "logits.softmax(-2)", RESULT, "num"),
    ("with no softmax", E, "logits", RESULT, "num"),
]
IN_TURN = (
    "x.repeat_interleave(a.shape[-3] // x.shape[-3], -3)",
    "torch.cat([x] * (a.shape[-3] // x.shape[-3]), -3)",
)
MADE["fix_stacked_decode"] = [("h % kv_heads", *IN_TURN)]
MADE["tiled_backward"] += [
    ("softmax of one tile", W, "logits.softmax(-1)"),
    ("maximum in place of its lse", TOTAL, "(a[at] @ b.mT * gain).amax(-1, keepdim=True)"),
    ("log(l) in place of lse", TOTAL, f"{TOTAL} - (a[at] @ b.mT * gain).amax(-1, keepdim=True)"),
    ("read in the other", W, "(logits * 1.442695 - total).exp2()"),
    ("lined up with a tile's keys", "dw - mean", "dw - mean.mT"),
    ("through exp alone", W, "logits.exp() / total.exp()"),
    ("keep their weights", *PADDED),
    ("never subtracted", G, "w * dw"),
    ("diagonal of the Jacobian", G, "(w - w * w) * dw"),
    ("after the multiplication", G, "w * dw - mean"),
    ("over one tile", G, "w * (dw - (w * dw).sum(-1, True))"),
    ("still a running total", G, "w * (dw - (s := (w * dw).sum(-1, True) + (span.start and s)))"),
    ("scale is left out of dq", "keys * gain", "keys"),
    ("scale is left out of dk", "a[at] * gain", "a[at]"),
    ("dv is multiplied by the scale", "w.mT @ up[at]", "w.mT @ up[at] * gain"),
    ("log2(e)", "keys * gain", "keys * gain * 1.442695"),
    ("for dv lacks a transpose", "w.mT @ up", "w @ up"),
    ("keys overwrites dq", "da[at] +=", "da[at] ="),
    ("queries overwrites dk", "db[..., span, :] +=", "db[..., span, :] ="),
]
MADE["causal_backward"] += [
    ("multiplied by the mask", W, "(raw - total).exp() * logits.isfinite()")
]
MADE["backward_with_lse"] = [
    ("dlse is never used", "+ w * up_logs", "+ 0 * up_logs"),
    ("dlse enters ds with the wrong sign", "+ w * up_logs", "- w * up_logs"),
]
MADE["grouped_backward"] = [
    ("mean of its query heads'", "x.sum(-3)", "x.mean(-3)"),
    ("just one of its query heads", "x.sum(-3)", "x[..., 0, :, :]"),
    ("h % kv_heads", *IN_TURN),
]
ROWS = [(name, words, edits) for name, rows in MADE.items() for words, *edits in rows]


@pytest.mark.parametrize("name", MADE)
def test_the_code_that_is_spoiled_here_is_right(name):
    assert not climb(find(name), spoiled(LOOPS, name), compiling=False)


@pytest.mark.parametrize(
    ("name", "words", "edits"),
    [
        pytest.param(*row, id=f"{row[0]}: {row[1]}", marks=[pytest.mark.ci] * bool(n % 5))
        for n, row in enumerate(ROWS)
    ],
)
def test_a_mistake_is_named_in_any_exercise_that_has_the_idea(name, words, edits):
    assert [words in when for when in named(name, spoiled(LOOPS, name, *edits))] == [True]


def exact(q, k, v, mask=True):
    return (q @ k.mT / q.shape[-1] ** 0.5).where(torch.as_tensor(mask), -torch.inf).softmax(-1) @ v


def triangle(q, k, v):
    return exact(q, k, v, torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril())


def with_a_sink(q, k, v):
    scores = torch.cat([q @ k.mT / q.shape[-1] ** 0.5, torch.ones_like(q[..., :1])], -1)
    return scores.softmax(-1)[..., :-1] @ v


SUNK = "peak = den - torch.inf", "peak = den = den + 1"
# The reference, how far back a query sees, the inputs, and then as above.
VERIFIED = [
    (exact, None, None, "but acc is not", NUM, "num = num + e @ values"),
    (exact, None, None, "count as real keys", *PADDED),
    (with_a_sink, None, [(24, 64)], "but acc is not", *SUNK, NUM, "num = num + e @ values"),
    (triangle, 999, [(24, 40)], "last query with the last key"),
]


@pytest.mark.parametrize("row", VERIFIED, ids=lambda row: row[3])
def test_verify_names_a_mistake_with_no_block_size_given_and_links_to_it(row):
    reference, back, lengths, words, *edits = row
    attend = spoiled(LOOPS, "attend", *edits)
    inputs = lengths and [tuple(torch.randn(n, 8) for n in (a, b, b)) for a, b in lengths]
    with pytest.raises(
        flashlab.CheckFailed, match=rf"(?s)comes out when[^\n]*{words}.*See lesson 0"
    ):
        flashlab.verify(lambda *x: attend(*x, 16, 32, back)[0], reference, inputs=inputs)


def test_one_block_size_is_taken_from_the_arguments_though_the_other_is_not_there():
    attend = spoiled(LOOPS, "attend", DEN, "den = den +")
    with pytest.raises(flashlab.CheckFailed, match="when l is not rescaled"):
        flashlab.verify(
            lambda q, k, v, block_k: attend(q, k, v, 99, block_k)[0],
            lambda q, k, v, block_k: exact(q, k, v),
            inputs=[[*torch.randn(3, 10, 4), 3]],
        )


def test_verify_names_a_mistake_in_the_gradients_whatever_the_layout():
    attend, gradients = (spoiled(LOOPS, x, "a[at] * gain", "a[at]") for x in ("attend", "no_dlse"))

    class Mine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *qkv):
            ctx.save_for_backward(*qkv, *(results := attend(*qkv, 16, 16)))
            return results[0]

        @staticmethod
        def backward(ctx, up):
            return gradients(*ctx.saved_tensors, up, 16, 16)

    def tokens_first(attention):
        return lambda x, y, z: attention(*(t.transpose(1, 2) for t in (x, y, z))).transpose(1, 2)

    with pytest.raises(flashlab.CheckFailed, match="when the scale is left out of dy"):
        flashlab.verify(
            tokens_first(Mine.apply), tokens_first(exact), inputs=[[*torch.randn(3, 2, 20, 3, 8)]]
        )


IN_A_KERNEL = [
    ("count as real keys", "c[None, :] < n, s", "c[None, :] >= 0, s"),
    ("along the columns", "num * fade[:, None]", "num * fade"),
    ("first head's keys", "(h * n + c[:, None])", "c[:, None]"),
    (
        "kept in float16",
        "    tl.store(OUT",
        "        num = num.to(C.dtype.element_ty).to(tl.float32)\n    tl.store(OUT",
    ),
]


@pytest.mark.ci
@pytest.mark.triton
@pytest.mark.parametrize(("words", "old", "new"), IN_A_KERNEL)
def test_a_mistake_is_named_in_a_kernel(words, old, new):
    verdict = judge(find("triton_ragged_heads"), spoiled(KERNEL, "launch", old, new), False)
    assert [words in when for when in verdict.mistakes] == [True], verdict.message


@pytest.mark.ci
@pytest.mark.triton
def test_verify_names_a_mistake_in_a_kernel():
    launch = spoiled(KERNEL, "launch", "den * fade", "den")
    with pytest.raises(flashlab.CheckFailed, match=r"(?s)when l is not rescaled.*See lesson 03"):
        flashlab.verify(lambda *x: launch(*x, 32, 16)[0], exact, inputs=[[*torch.randn(3, 40, 16)]])


NO_FACTOR = "(m - m_new).exp()", "torch.ones_like(m)"
IN_A_PASS = [
    ("online_softmax_stats", "l is not rescaled", NO_FACTOR),
    ("online_weighted_mean", "l is not rescaled", NO_FACTOR),
    ("online_entropy", "l is not rescaled", NO_FACTOR),
    ("tile_step", "l is not rescaled", NO_FACTOR),
    ("fix_online_logsumexp", "starts at a large negative", ("-torch.inf", "-1e9")),
    ("row_softmax", "get a large negative score", ('other=-float("inf")', "other=-1e4")),
]


@pytest.mark.parametrize(
    ("name", "words", "edit"),
    [
        pytest.param(*row, marks=[pytest.mark.ci, pytest.mark.triton] * find(row[0]).triton)
        for row in IN_A_PASS
    ],
)
def test_a_mistake_of_one_pass_is_named_where_there_is_no_whole_attention(name, words, edit):
    verdict = judge(find(name), edited(name, edit), compiling=False)
    assert [words in when for when in verdict.mistakes] == [True], verdict.message


def test_every_mistake_is_made_here():
    made = {words for _, words, _ in ROWS} | {row[3] for row in VERIFIED}
    made |= {words for words, *_ in IN_A_KERNEL} | {words for _, words, _ in IN_A_PASS}
    every = (known.when for known in (*forward.MISTAKES, *backward.MISTAKES))
    spelled = ([when.format(name) for name in ("dq", "dk", "dv")] for when in every)
    assert [x[0] for x in spelled if not any(w in when for w in made for when in x)] == []


def test_a_mistake_completes_its_sentence_and_points_to_a_heading():
    for known in *forward.MISTAKES, *backward.MISTAKES:
        assert re.fullmatch(r"\S.{10,130}[^.]", known.when)
        assert known.where[0] in headings(known.where[1]), known.when


@pytest.mark.parametrize("seed", range(6))
def test_a_fault_that_is_none_of_them_gets_no_name(seed):
    rng = random.Random(seed)
    name = rng.choice(["tiled_forward", "causal_forward", "tiled_backward", "causal_backward"])
    factor = rng.uniform(1.01, 1.3)
    edit = rng.choice(
        [
            (SCALE, f"{SCALE} * {factor}"),
            (LOAD, f"{LOAD} * {factor}"),
            (LOAD, f"{LOAD} * (torch.nan if left else 1)"),
            (LOAD, f"{LOAD}.flip(-2)"),
        ]
    )
    assert named(name, spoiled(LOOPS, name, *edit), seed) == []


@pytest.mark.ci
@pytest.mark.parametrize("seed", range(1, 21))
def test_no_other_mistake_is_named_whatever_the_inputs(seed):
    name, words, edits = random.Random(seed).choice(ROWS)
    found = named(name, spoiled(LOOPS, name, *edits), seed)
    assert not found or any(words in when for when in found)
