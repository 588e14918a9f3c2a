import pytest
import torch

from flashlab.course.catalogue import find
from flashlab.course.lessons.programmable_attention import mask_cases
from tests.course.helpers import edited
from tests.course.kernel_helpers import assert_fails_first_at, assert_misses_the_point, verdict

pytestmark = pytest.mark.triton

CLAMPED = "tl.minimum(i, n_q - 1), tl.minimum(j, n_k - 1)"
STICKS_OUT = "a function that loads, in tiles that stick out"


def test_the_examples_in_the_statements():
    given = edited("classify_tiles").__globals__
    (q, k, v), window, device = given["example"](), given["window"], given["device"]
    kinds = edited("classify_tiles")(window, 99, 40, 40, 16, 16)
    assert kinds.tolist() == [[1, 0, 0], [2, 1, 0], [1, 1, 1]]
    o = edited("walk_tiles")(q, k, v, window, 1, 16, 16)[0]
    assert o[0, 0, :, 0].tolist() == pytest.approx([10, 12.689, 29.820, 31.192], abs=1e-3)
    doc = mask_cases.documents(40, 24).to(device)
    kinds = edited("document_tiles")(doc, 16, 16)
    assert kinds.tolist() == [[1, 0, 0, 0], [2, 1, 0, 0], [1, 1, 1, 0], [0, 0, 1, 1]]
    do, lse = torch.eye(16, device=device)[None, None, :1], torch.tensor([5.185], device=device)
    o, dsinks = edited("add_sinks")(30.145 * do, lse[None, None], do, lse, 16)
    assert [o.max().item(), dsinks.item()] == pytest.approx([15.07, -7.54], abs=5e-3)
    c = -torch.arange(1.0, 5, device=device)[None, None]
    o = edited("ForgettingAttention").apply(q, k, v, c, doc[:4], 16, 16)
    assert o[0, 0, :, 0].tolist() == pytest.approx([10, 15, 29.801, 32.517], abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "edit", "label"),
    [
        ("classify_tiles", (CLAMPED, "i, j"), STICKS_OUT),
        ("classify_tiles", ("(i < n_q) & (j < n_k)", "(i + j >= 0)"), "tiles that stick out"),
        ("walk_tiles", ("tl.load(tiles_ptr + t)", "t"), "a causal mask"),
        ("walk_tiles", ("(cols[None, :] < n_k) & ", ""), STICKS_OUT),
        (
            "walk_tiles",
            ('tl.where(m_new == -float("inf"), 0.0, m_new)', "m_new"),
            "rows that see nothing in their first tile",
        ),
        ("document_tiles", ("last_j) >= tl", "last_j) == tl"), "a boundary inside a block"),
        ("document_tiles", ("(first_i + block_q <= n) & ", ""), "tiles that stick out"),
        ("window_dk_dv", ("first - right", "first"), "equal sides"),
        ("add_sinks", ("head % heads", "head"), "a batch of heads"),
        ("add_sinks", ("lse.new_empty", "o.new_empty"), "blocks whose sums cancel in float16"),
        (
            "add_sinks",
            ("tl.sigmoid(gap)", "(tl.exp(gap) / (1 + tl.exp(gap)))"),
            "a sink 200 below lse",
        ),
        (
            "ForgettingAttention",
            ("mask.by_key", "mask.by_query"),
            "a whole tile below the diagonal",
        ),
        (
            "ForgettingAttention",
            ("do.contiguous()", "do"),
            "a batch of heads, not contiguous",
        ),
    ],
)
def test_each_slip_fails_on_the_rung_that_is_there_for_it(name, edit, label):
    assert_fails_first_at(name, edit, label)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "edits", "words"),
    [
        (
            "window_dk_dv",
            [("first - right", "first - left"), ("n_k) + left", "n_k) + right")],
            "as it would around queries",
        ),
        ("add_sinks", [("-tl.sum(tl.sigmoid", "tl.sum(tl.sigmoid")], "minus sign"),
        ("ForgettingAttention", [("dc -= ", "dc += ")], "subtracted from the score"),
        ("ForgettingAttention", [("mask.by_key", "mask.by_query")], "the queries' lists"),
    ],
)
def test_a_kernels_mistake_is_named(name, edits, words):
    assert words in verdict(name, edited(name, *edits)).message


@pytest.mark.slow
def test_tokens_that_the_order_of_documents_settles_need_not_be_read():
    slip = edited("document_tiles", ("(first_i + block_q <= n) & ", ""))
    message = verdict("document_tiles", slip).message
    assert "stick out" in message
    assert "never read" not in message


@pytest.mark.ci
@pytest.mark.parametrize(
    ("name", "edit", "words"),
    [
        ("walk_tiles", ("if t >= first_partial:", "if t >= 0:"), "called mask_mod 4 times"),
        ("window_dk_dv", ("tl.maximum(first - right, 0)", "0"), "only 7 tiles"),
        ("window_dk_dv", ("tl.minimum(first + block_k, n_k)", "first + block_k"), "only 4 keys"),
        ("window_dk_dv", ("right, 0), stop", "right, 0) // block_q * block_q, stop"), "no query"),
        (
            "ForgettingAttention",
            ("block_mask(same_document, doc,", "block_mask(window, n,"),
            "only 3 tiles",
        ),
    ],
)
def test_right_values_with_needless_work_miss_the_point(name, edit, words):
    assert_misses_the_point(name, edited(name, edit), words)


@pytest.mark.slow
def test_asking_about_every_score_is_over_the_budget():
    classify = edited("classify_tiles")
    mask_mod = edited("ForgettingAttention").forward.__globals__["same_document"]

    def every_score(doc, *blocks):
        return classify(mask_mod, doc, len(doc), len(doc), *blocks)

    assert_misses_the_point("document_tiles", every_score, "the budget is 131,072")


@pytest.mark.slow
def test_the_packages_kernels_are_not_an_answer():
    from flashlab.kernels.basic.block_mask import block_mask
    from flashlab.kernels.basic.programmable import programmable_attention

    def walk(q, k, v, mask_mod, arg, *blocks):
        mask = block_mask(mask_mod, arg, q.shape[2], k.shape[2], *blocks)
        return programmable_attention(q, k, v, mask), q[..., 0]

    assert_misses_the_point("walk_tiles", walk, "programmable_attention")
    assert_misses_the_point("classify_tiles", lambda *x: block_mask(*x).kinds, "block_mask")


def test_the_capstones_reference_is_the_product_of_gates():
    q, k, v, c, do, doc, *_ = mask_cases.gated(3, 4)()
    f = c.diff(prepend=torch.zeros(1, 1, 1)).exp()[0, 0]
    factors = torch.tensor([[f[j + 1 : i + 1].prod() for j in range(7)] for i in range(7)])
    terms = (q @ k.mT / 4).exp() * factors * mask_cases.seen_in(doc)
    o = find("ForgettingAttention").reference(q, k, v, c, do, doc)[0]
    torch.testing.assert_close(o, terms / terms.sum(-1, keepdim=True) @ v)
