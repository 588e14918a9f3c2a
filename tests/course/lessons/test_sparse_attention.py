import copy
import subprocess
import sys

import nbformat
import pytest
import torch
from torch import inf

import flashlab
from flashlab.course.catalogue import find
from flashlab.course.lessons.sparse_attention import formulas
from flashlab.course.lessons.sparse_attention.reader import Reader
from flashlab.course.pretrained import ModelMissing, load_pretrained
from tests.course.helpers import edited, hunted, marked, marks, notebook
from tests.course.kernel_helpers import assert_fails_first_at, assert_misses_the_point, verdict

pytestmark = pytest.mark.triton
slow = pytest.mark.slow

LESSON = "21_sparse_attention"


def test_the_examples_in_the_statements_are_right():
    tokens = edited("top_blocks").__globals__["tokens"]

    def assert_is(found, stated):
        torch.testing.assert_close(found.float(), torch.tensor(stated).float(), atol=1e-3, rtol=0)

    assert_is(formulas.means(tokens(12)[1].cpu(), 32)[0, 0, :, 0], [2.375, 3.5])
    q, k, v = (x.cpu() for x in tokens(16))
    means = torch.zeros(1, 1, 6, 16)
    means[..., 0] = torch.tensor([2, 1, 5, 3, 9, 9])
    importance = formulas.importance(q[:, :, :1], means, torch.tensor([4]))
    assert_is(importance.flatten(), [inf, 0.015, 0.831, inf, inf, -inf])
    assert_is(formulas.top(importance, 7).flatten(), [0, 3, 4, 2, 1, -1, -1])
    chosen = torch.tensor([[[[0, -1], [1, 0], [2, 0], [2, 3]]]])
    assert_is(formulas.attention(q, k, v, chosen, 16, 16)[0, 0, -1, 0], 31.192)
    margins = formulas.margins(q[0, :, :4] / 4, torch.ones(1, 4), k[0, 0, ::16], 16)
    assert_is(margins.flatten(), [0, 0.5, 2.333, 2.25])


def test_the_exercises_ask_for_what_the_lessons_twins_give():
    from flashlab.kernels.basic import choose, sparse

    twins = {
        "summarize_blocks": choose.block_means,
        "score_blocks": choose.block_importance,
        "top_blocks": choose.best_blocks,
        "attend_to_chosen": sparse.masked_forward,
    }
    for name, twin in twins.items():
        for rung in find(name).ladder:
            wide = [
                x.double() if torch.is_tensor(x) and x.is_floating_point() else x
                for x in rung.arguments()
            ]
            torch.testing.assert_close(twin(*wide), find(name).reference(*wide))


def test_each_row_of_the_margins_is_what_decoding_gives():
    q, w, k = torch.randn(4, 20, 16), torch.randn(4, 20), torch.randn(40, 16)
    for i, row in enumerate(formulas.margins(q, w, k, 16)):
        [alone] = formulas.margins(q[:, i : i + 1], w[:, i : i + 1], k[: i + 21], 16)
        torch.testing.assert_close(row[: len(alone)], alone, atol=1e-4, rtol=0)
        assert row[len(alone) :].isneginf().all()


@slow
def test_the_hunted_code_is_named_and_earns_nothing():
    name = "fix_block_margins"
    result, share = marked(name, hunted(name))
    assert (result.climbed, share) == (find(name).head_start, 0)
    assert ["every step" in when for when in result.mistakes] == [True]


@slow
@pytest.mark.parametrize(
    ("name", "edit", "label"),
    [
        ("summarize_blocks", ("k_tile.to(tl.float32)", "k_tile"), "keys near 30,000 in float16"),
        ("score_blocks", ("blocks, step)", "own + 1, step)"), "more blocks than one load holds"),
        ("top_blocks", ("cols == block,", "left == best,"), "three blocks at +inf"),
        ("top_blocks", ('other=-float("inf")', "other=0.0"), "11 blocks, all below 0"),
        ("attend_to_chosen", ("if block >= 0:", "if block >= -1:"), "a list that ends in -1"),
        (
            "attend_to_chosen",
            ('tl.where(m_new == -float("inf"), 0.0, m_new)', "m_new"),
            "a first block that some of its rows cannot see",
        ),
        ("fix_block_margins", ("0) / seen", "0) / n_k"), "eight queries in one block"),
        ("fix_block_margins", ("cols, seen, d", "cols, n_k, d"), "eight queries in one block"),
    ],
)  # fmt: skip
def test_a_usual_miss_fails_where_it_should(name, edit, label):
    assert_fails_first_at(name, edit, label)


@slow
def test_mending_only_the_load_is_named():
    name = "fix_block_margins"
    result = verdict(name, edited(name, ("cols < seen", "cols < n_k")))
    assert ["a later key scores 0" in when for when in result.mistakes] == [True]


@slow
def test_a_result_that_keeps_the_layout_of_a_transposed_input_fails():
    edits = ("q, k, v, chosen = q.c", "given, q, k, v, chosen = q, q.c"), ("like(q)", "like(given)")
    result = verdict("attend_to_chosen", edited("attend_to_chosen", *edits))
    assert "wrong with inputs that are not contiguous" in result.message


@slow
def test_ways_round_the_point_fail():
    attend, margins = edited("attend_to_chosen"), hunted("fix_block_margins")

    def a_list_for_each_query(q, k, v, chosen, block_q, block_k):
        return attend(q, k, v, chosen.repeat_interleave(block_q, 2)[:, :, : q.shape[2]], 1, block_k)

    def a_launch_for_each_query(q, w, k, block_k):
        n_q, rows = q.shape[1], q.new_full((q.shape[1], -(-len(k) // block_k)), -inf)
        for i in range(n_q):
            row = margins(q[:, i : i + 1], w[:, i : i + 1], k[: i + len(k) - n_q + 1], block_k)
            rows[i : i + 1, : row.shape[1]] = row
        return rows

    assert_misses_the_point("attend_to_chosen", a_list_for_each_query, "the budget is")
    assert_misses_the_point("fix_block_margins", a_launch_for_each_query, "3 launches")
    block_0_masked = edited(
        "attend_to_chosen",
        ("if block >= 0:", "if block >= -1:"),
        ("cols = block *", "cols = tl.maximum(block, 0) *"),
        ("n_k, True), scores", "n_k, True) & (block >= 0), scores"),
    )
    assert_misses_the_point("attend_to_chosen", block_0_masked, "A -1 names no block")
    whole_row = edited("score_blocks", ("key_heads, 64,", "key_heads, 256,"))
    assert_misses_the_point("score_blocks", whole_row, "64 at a time")


@slow
def test_the_packages_kernel_is_not_an_answer():
    from flashlab.kernels.basic.sparse import sparse_forward

    assert "misses the point" in verdict("attend_to_chosen", lambda *x: sparse_forward(*x)).message


def test_the_cells_that_need_the_model_come_last_and_show_its_outputs():
    cells = [cell for cell in notebook("notebooks", LESSON).cells if cell.cell_type == "code"]
    first = next(n for n, cell in enumerate(cells) if "load_pretrained" in cell.source)
    skipped = ["nbval-skip" in cell.metadata.get("tags", ()) for cell in cells]
    assert skipped == [n >= first for n in range(len(cells))]
    assert all(cell.outputs for cell in cells[first:])
    assert not any("your kernel" in str(cell.outputs) for cell in cells)  # no one's was there


@slow
def test_the_reader_gives_the_models_own_loss():
    transformers = pytest.importorskip("transformers")
    sizes = {"n_embd": 32, "n_head": 2, "n_layer": 2, "n_positions": 24, "vocab_size": 50}
    config = transformers.GPT2Config(**sizes, initializer_range=0.5)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(50, (25,))
    right = torch.nn.functional.cross_entropy(model(ids[None, :24]).logits[0, 16:], ids[17:])
    reader = Reader(model, ids[:16].tolist())

    def dense(q, k, v):
        return flashlab.naive_attention(q, k, v, causal=True)

    assert reader.loss(ids[16:].tolist(), dense) == pytest.approx(right.item(), abs=1e-4)
    assert reader.loss(ids[16:].tolist(), lambda q, k, v: q) != pytest.approx(right.item())
    with pytest.raises(ValueError, match="25 tokens in all"):
        reader.loss(ids[15:].tolist(), dense)


def run_beside_answers(folder, book, edit):
    """Run the lesson beside its solved exercises, with this edit to `attend_to_chosen`."""
    solved = copy.deepcopy(notebook("solutions", LESSON))
    [cell] = (c for c in solved.cells if marks(c).get("grade_id") == "attend_to_chosen")
    assert edit[0] in cell.source
    cell.source = cell.source.replace(*edit)
    for part, each in ("exercises", solved), ("notebooks", book):
        (folder / part).mkdir()
        nbformat.write(each, folder / part / f"{LESSON}.ipynb")
    command = [sys.executable, "-m", "pytest", "-q", "--nbval", "--nbval-current-env", "notebooks"]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-3000:]


@slow
def test_gpt2_gives_the_stored_losses_through_a_learners_kernel(tmp_path):
    try:
        load_pretrained("distilbert/distilgpt2")
    except ModelMissing as why:
        pytest.skip(str(why))
    book = copy.deepcopy(notebook("notebooks", LESSON))
    for cell in book.cells:
        if "nbval-skip" in cell.metadata.get("tags", ()):
            cell.metadata.tags.remove("nbval-skip")
            for output in (each for each in cell.outputs if "text" in each):
                output.text = output.text.replace("the package's kernel", "your kernel")
    place = next(n for n, cell in enumerate(book.cells) if "load_pretrained" in cell.source)
    book.cells.insert(place, nbformat.v4.new_code_cell("kernel.__globals__['calls'].clear()"))
    book.cells.append(nbformat.v4.new_code_cell("assert len(kernel.__globals__['calls']) == 4 * 6"))
    header = "def attend_to_chosen(q, k, v, chosen, block_q, block_k):\n"
    run_beside_answers(tmp_path, book, (header, f"calls = []\n{header}    calls.append(1)\n"))


@slow
def test_a_wrong_kernel_gives_way_to_the_packages(tmp_path):
    book = copy.deepcopy(notebook("notebooks", LESSON))
    gave_way = "assert kernel is sparse_forward and 'your' not in whose"
    book.cells.append(nbformat.v4.new_code_cell(gave_way))
    run_beside_answers(tmp_path, book, ("alpha * l +", "l +"))
