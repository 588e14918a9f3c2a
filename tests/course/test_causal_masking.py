import itertools
import math

import pytest
import torch
from torch.nn import functional as F

import flashlab
from flashlab.algorithms import causal
from flashlab.algorithms.forward import tiled_forward
from flashlab.course import cases
from flashlab.course.catalogue import find
from flashlab.course.first_run import watch_it_learn
from tests.course.helpers import answer

LESSON = "06_causal_masking"
CAPSTONE = "MyFlashAttention"
WEIGHTS_WITH_A_STAND_IN = (
    "(scores.masked_fill(keys[cols] > last_key[rows, None], -1e4) - lse[..., rows, None]).exp()"
)


def hidden(q, k, rows, cols):
    n_q, n_k = q.shape[-2], k.shape[-2]
    return torch.arange(n_k)[cols] > torch.arange(n_q)[rows, None] + n_k - n_q


def tiles(q, k, block_q, block_k, is_causal=True):
    """Keys outside, and a test of each tile's mask in place of loop bounds."""
    for j, i in itertools.product(range(0, k.shape[-2], block_k), range(0, q.shape[-2], block_q)):
        rows, cols = slice(i, i + block_q), slice(j, j + block_k)
        mask = hidden(q, k, rows, cols) & is_causal
        if not mask.all():
            yield rows, cols, mask


def forward_in_base_two(q, k, v, block_q, block_k, is_causal=True):
    acc = q.new_zeros(*q.shape[:-1], v.shape[-1])
    m, l = torch.full_like(acc[..., 0], -torch.inf), torch.zeros_like(acc[..., 0])
    q = q * (q.shape[-1] ** -0.5 / math.log(2))
    for rows, cols, mask in tiles(q, k, block_q, block_k, is_causal):
        s = torch.einsum("...id,...jd->...ij", q[..., rows, :], k[..., cols, :])
        m_new = torch.maximum(m[..., rows], s.masked_fill_(mask, -torch.inf).amax(-1))
        alpha = (m[..., rows] - m_new).exp2().nan_to_num(0)
        p = (s - m_new[..., None]).exp2().nan_to_num(0)
        l[..., rows] = alpha * l[..., rows] + p.sum(-1)
        acc[..., rows, :] = alpha.diag_embed() @ acc[..., rows, :] + p @ v[..., cols, :]
        m[..., rows] = m_new
    return acc / l.clamp(min=1)[..., None], (m + l.log2()) * math.log(2)


def forward_with_no_matmul(q, k, v, block_q, block_k):
    """It also cuts the last key block short at the diagonal, and loops over heads."""
    if q.ndim > 2:
        heads = [forward_with_no_matmul(*x, block_q, block_k) for x in zip(q, k, v, strict=True)]
        return [torch.stack(column) for column in zip(*heads, strict=True)]
    o, lse = q.new_zeros(len(q), v.shape[-1]), q.new_full((len(q),), -torch.inf)
    for i in range(0, len(q), block_q):
        rows, stop = slice(i, i + block_q), min(i + block_q, len(q)) + len(k) - len(q)
        for j in range(0, stop, block_k):
            cols = slice(j, min(j + block_k, stop))
            s = (q[rows, None] * k[cols]).sum(-1) / math.sqrt(q.shape[-1])
            s[hidden(q, k, rows, cols)] = -torch.inf
            new = torch.logaddexp(lse[rows], s.logsumexp(-1))
            old, p = ((x - new[:, None]).exp().nan_to_num(0) for x in (lse[rows, None], s))
            o[rows], lse[rows] = old * o[rows] + (p[..., None] * v[cols]).sum(1), new
    return o, lse


def backward_in_two_sweeps(q, k, v, o, lse, do, block_q, block_k, is_causal=True):
    dq, dk, dv = map(torch.zeros_like, (q, k, v))
    delta, scale = torch.einsum("...d,...d->...", o, do), q.shape[-1] ** -0.5
    for sweep in ("dq", "dk and dv"):
        for rows, cols, mask in tiles(q, k, block_q, block_k, is_causal):
            s = (scale * q[..., rows, :]) @ k[..., cols, :].mT
            p = torch.where(mask, 0, (s - lse[..., rows, None]).exp())
            ds = scale * p * (do[..., rows, :] @ v[..., cols, :].mT - delta[..., rows, None])
            if sweep == "dq":
                dq[..., rows, :] += ds @ k[..., cols, :]
            else:
                dk[..., cols, :] += ds.mT @ q[..., rows, :]
                dv[..., cols, :] += p.mT @ do[..., rows, :]
    return dq, dk, dv


def function_of(forward, backward):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v, is_causal, block_q, block_k):
            ctx.options = block_q, block_k, is_causal
            o, ctx.lse = forward(q, k, v, *ctx.options)
            ctx.save_for_backward(q, k, v, o)
            return o

        @staticmethod
        def backward(ctx, do):
            return *backward(*ctx.saved_tensors, ctx.lse, do, *ctx.options), None, None, None

    return Function


def maskless_by_rows(q, k, v, block, *, big_tiles=True):
    parts = []
    for i in range(q.shape[-2]):
        keys = slice(i // block * block if big_tiles else 0, i + 1)
        parts.append(tiled_forward(q[..., [i], :], k[..., keys, :], v[..., keys, :], 1, 1000))
    o, lse = torch.cat([p[0] for p in parts], -2), torch.cat([p[1] for p in parts], -1)
    for i in range(block, q.shape[-2] * big_tiles, block):
        rows = slice(i, i + block)
        left = tiled_forward(q[..., rows, :], k[..., :i, :], v[..., :i, :], block, block)
        o[..., rows, :], lse[..., rows] = flashlab.merge(left, (o[..., rows, :], lse[..., rows]))
    return o, lse


def naive(q, k, v, block_q=0, block_k=0, is_causal=True):
    mask = hidden(q, k, slice(None), slice(None)) & is_causal
    s = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(mask, -torch.inf)
    return s.softmax(-1).masked_fill(mask, 0) @ v, s.logsumexp(-1)


def by_torch(q, k, v, block_q, block_k, is_causal=True):
    mask = hidden(q, k, slice(None), slice(None)) & is_causal
    return F.scaled_dot_product_attention(q, k, v, ~mask), naive(q, k, v, 0, 0, is_causal)[1]


def backward_through(forward):
    def backward(q, k, v, o, lse, do, *options):
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        with torch.enable_grad():
            return torch.autograd.grad(forward(*leaves, *options)[0], leaves, do)

    return backward


def by_flashlab(q, k, v, block_q, block_k, is_causal=True):
    return flashlab.flash_attention_forward(q, k, v, causal=is_causal)


slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "fn"),
    [
        ("causal_forward", forward_in_base_two),
        ("causal_forward", forward_with_no_matmul),
        ("causal_backward", backward_in_two_sweeps),
        ("maskless_attention", maskless_by_rows),
        pytest.param(
            CAPSTONE, function_of(forward_in_base_two, backward_in_two_sweeps), marks=slow
        ),
    ],
)
def test_other_right_answers_pass(name, fn, capsys):
    flashlab.check(fn, name)
    assert "passed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "fn", "message"),
    [
        ("causal_forward", naive, "never made a 24 by 80 tile"),
        ("causal_forward", by_torch, "calls torch's"),
        ("causal_forward", causal.causal_forward, "calls flashlab's"),
        ("causal_backward", backward_through(naive), "never made a 24 by 80 tile"),
        ("causal_backward", backward_through(by_torch), "calls torch's"),
        ("causal_backward", causal.causal_backward, "calls flashlab's"),
        ("fix_merged_causal", naive, "never made a 24 by 80 tile"),
        ("fix_merged_causal", by_torch, "calls torch's"),
        ("fix_merged_causal", by_flashlab, "calls flashlab's"),
        ("maskless_attention", naive, "arithmetic for 1,024"),
        ("maskless_attention", lambda *x: by_torch(*x, 0), "calls torch's"),
        ("maskless_attention", lambda *x: by_flashlab(*x, 0), "calls flashlab's"),
        ("maskless_attention", lambda *x: maskless_by_rows(*x, big_tiles=False), "only 0%"),
        (CAPSTONE, function_of(naive, backward_through(naive)), "never made a 24 by 80 tile"),
        (CAPSTONE, function_of(by_torch, backward_through(by_torch)), "calls torch's"),
        (CAPSTONE, function_of(by_flashlab, backward_in_two_sweeps), "calls flashlab's"),
    ],
)
def test_right_values_that_miss_the_point_fail(name, fn, message):
    with pytest.raises(flashlab.CheckFailed, match=f"(?s)misses the point.*{message}"):
        flashlab.check(fn, name)


def backward_with_no_skipping():
    edit = ("else n_k\n", "else n_k\n        stop = n_k if everything else stop\n")
    flag = ('block_k):\n        """', 'block_k, everything=False):\n        """')
    call = ("block_k):\n                p =", "block_k, True):\n                p =")
    return edit, flag, call


@pytest.mark.parametrize(
    ("name", "edits", "message"),
    [
        ("causal_forward", [("0, stop,", "0, n_k,")], "only 15 of the 25 .* it did .* about 25"),
        ("causal_forward", [("0, stop,", "0, min(stop + 1, n_k),")], "about 19"),
        ("causal_forward", [("0, stop,", "0, min(max(stop, i), n_k),")], "With 112 queries"),
        ("causal_backward", [("range(start,", "range(0,")], "about 25"),
        pytest.param(CAPSTONE, [("0, stop,", "0, n_k,")], "but forward did", marks=slow),
        pytest.param(CAPSTONE, backward_with_no_skipping(), "but backward did", marks=slow),
        (CAPSTONE, [("ctx.options = c", "ctx.s = q @ k.mT; ctx.options = c")], "it keeps"),
    ],
)
def test_wasted_work_fails(name, edits, message):
    with pytest.raises(flashlab.CheckFailed, match=message):
        flashlab.check(answer(LESSON, name, *edits))


@pytest.mark.parametrize(
    ("name", "edit", "rung"),
    [
        ("query_starts", ("key - (n_k - n_q)", "key + (n_k - n_q)"), "more keys than queries"),
        ("query_starts", ("n_k) - 1", "n_k)"), "blocks that do not line up"),
        ("query_starts", ("min(j + block_k, n_k)", "j + block_k"), "a short last block"),
        ("query_starts", ("+ block_q - 1)", ")"), "the first keys"),
        ("query_starts", ("max(0, key - (n_k - n_q))", "key - (n_k - n_q)"), "keys that every"),
        ("query_starts", ("min(whole, n_q)", "whole"), "no whole tile"),
        ("causal_forward", ("None], -torch.inf)", "None], 0)"), "one tile"),
        ("causal_forward", ("None], -torch.inf)", "None], -1e4)"), "scores near -30,000"),
        ("causal_forward", ("min(i + block_q, n_q) +", "i + 1 +"), "query blocks longer"),
        ("causal_forward", ("n_q) + n_k - n_q", "n_q)"), "more keys than queries"),
        ("causal_forward", ("m_new.isneginf()", "m_new.isnan()"), "a row that sees nothing"),
        ("causal_forward", ("l == 0", "l < 0"), "a row that sees nothing"),
        ("causal_backward", ("None], 0)", "None] + n_k, 0)"), "one tile"),
        (
            "causal_backward",
            (
                "p.masked_fill(keys[cols] > last_key[rows, None], 0)",
                "p * (keys[cols] <= last_key[rows, None])",
            ),
            "a hidden score 200",
        ),
        (
            "causal_backward",
            ("p.masked_fill(keys[cols] > last_key[rows, None], 0)", WEIGHTS_WITH_A_STAND_IN),
            "scores near -30,000",
        ),
        ("fix_merged_causal", ("1 + i - j + n_k - n_q", "1"), "two blocks a side"),
        ("fix_merged_causal", ("future, -torch.inf", "future, -1e4"), "scores near -30,000"),
        ("fix_merged_causal", ("future, -torch.inf", "future, -1e9"), "a row that sees nothing"),
        ("fix_merged_causal", (".masked_fill(future, 0)", ""), "query blocks longer"),
        ("maskless_attention", ("(q2, k1, v1,", "(q2, k, v,"), "two tokens"),
        (CAPSTONE, ("ctx.options = causal", "ctx.options = False"), r"one tile \(causal\)"),
        (CAPSTONE, ("(), 0)\n        for i", "(), -torch.inf)\n        for i"), "a row that sees"),
        (CAPSTONE, ("offset), -torch.inf)", "offset), -1e4)"), "scores near -30,000"),
        (CAPSTONE, ("delta = (do", "do.view(-1); delta = (do"), "inputs that are not contig"),
    ],
)
def test_usual_mistakes_fail_on_the_rung_that_explains_them(name, edit, rung):
    with pytest.raises(flashlab.CheckFailed, match=f"wrong with {rung}"):
        flashlab.check(answer(LESSON, name, edit))


def test_a_lower_stand_in_fails_even_with_empty_rows_handled():
    def forward(q, k, v, block_q, block_k):
        mask = hidden(q, k, slice(None), slice(None))
        s = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(mask, -1e9)
        lse = s.logsumexp(-1).masked_fill(mask.all(-1), -torch.inf)
        return s.softmax(-1).masked_fill(mask, 0) @ v, lse

    with pytest.raises(flashlab.CheckFailed, match="wrong with scores below -1e38"):
        flashlab.check(forward, "causal_forward")


UNWRITTEN = ("q, k, v, o, lse = ctx.saved_tensors", "raise NotImplementedError")
ZEROS = ("return dq, dk, dv,", "return 0 * dq, 0 * dk, 0 * dv,")
NO_RESCALE = ("alpha[..., None] * acc", "acc")


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ([NO_RESCALE, ZEROS], "wrong with two blocks of keys.*is the forward pass.*raises its max"),
        ([NO_RESCALE, UNWRITTEN], "wrong with two blocks of keys.*is the forward pass"),
        ([("l == 0", "l < 0"), ZEROS], "wrong with a row that sees nothing.*should have o = 0"),
        ([ZEROS], "wrong with one tile.*right on all 28 cases.*five products"),
        ([UNWRITTEN], "backward pass is not written yet.*right on all 28 cases"),
    ],
)
def test_the_capstones_forward_pass_is_judged_first(edits, message):
    with pytest.raises(flashlab.CheckFailed, match=f"(?s){message}"):
        flashlab.check(answer(LESSON, CAPSTONE, *edits))


@slow
@pytest.mark.parametrize(
    ("edits", "message"),
    [
        (
            [("save_for_backward(q,", "kept = (q,"), ("ctx.saved_tensors", "ctx.kept")],
            "changed in place",
        ),
        ([("= causal, block_q, block_k", "= causal, 16, 16")], "its backward pass never made"),
    ],
)
def test_the_capstone_is_held_to_lesson_05s_rules(edits, message):
    with pytest.raises(flashlab.CheckFailed, match=message):
        flashlab.check(answer(LESSON, CAPSTONE, *edits))


def test_the_bug_hunts_own_code_fails():
    faulty = answer(LESSON, "fix_merged_causal").__globals__["merged_causal"]
    with pytest.raises(flashlab.CheckFailed, match="right with one tile, wrong with two blocks"):
        flashlab.check(faulty, "fix_merged_causal")


def test_query_starts_is_right_for_every_small_size():
    solution, reference = answer(LESSON, "query_starts"), find("query_starts").reference
    for sizes in itertools.product((1, 4, 7), (1, 5, 7), (1, 2, 3), (1, 3, 8)):
        for j in range(0, sizes[1], sizes[3]):
            assert solution(j, *sizes) == reference(j, *sizes)


def test_the_statements_examples():
    q, k, v, do = torch.tensor([[1.0] * 4, [2, 1, 5, 3], [10, 20, 30, 40], [0, 1, 0, 0]])[..., None]
    results = *cases.forward(q, k, v, True), *cases.backward(q, k, v, do, True)
    assert [[round(x, 3) for x in result.flatten().tolist()] for result in results] == [
        [10, 12.689, 28.896, 30.145],
        [2, 2.313, 5.066, 5.185],
        [0, -1.966, 0, 0],
        [-1.966, 1.966, 0, 0],
        [0.731, 0.269, 0, 0],
    ]


@pytest.mark.parametrize(
    "make",
    [
        lambda: answer(LESSON, CAPSTONE, stub=True),
        lambda: answer(LESSON, CAPSTONE, ("alpha * l", "l")),
        lambda: answer(LESSON, CAPSTONE, ("return o", "return 1 / 0")),
        lambda: naive,
    ],
    ids=["stub", "wrong", "raises", "not a class"],
)
def test_the_model_waits_for_a_right_capstone(make, capsys):
    function = make()
    capsys.readouterr()  # what the notebook's earlier cells printed
    assert watch_it_learn(function) is None
    out, err = capsys.readouterr()
    assert (out.count("\n"), "waiting" in out, err) == (1, True, "")


@slow
def test_the_model_names_an_error_that_the_check_did_not_meet(capsys):
    edit = ("delta = (do", "assert len(do) != 8 or do.ndim < 4, 'a big batch'; delta = (do")
    assert watch_it_learn(answer(LESSON, CAPSTONE, edit)) is None
    assert capsys.readouterr().out.endswith("raised AssertionError: a big batch\n")


@slow
def test_the_model_learns_with_the_solution():
    picture = watch_it_learn(answer(LESSON, CAPSTONE), steps=20)
    theirs, ours = (line.get_ydata() for line in picture.axes[0].lines)
    assert ours == pytest.approx(theirs, abs=1e-3)
    assert ours[-1] < 0.7 * ours[0]
