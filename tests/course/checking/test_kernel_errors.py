"""A first error in Triton gets one sentence of advice, and only where that is the cause."""

import re

import pytest

from flashlab.course.catalogue import find
from flashlab.course.checking.judge import judge
from tests.course.kernel_helpers import edited

pytestmark = pytest.mark.triton

ADD, COPY, SOFTMAX, MATMUL = "scale_and_add", "strided_copy", "row_softmax", "tiled_matmul"
DESCRIBED = "tuned_forward"
DOT, LOAD_X = 'tl.dot(a, b, input_precision="ieee")', "tl.load(x_ptr + offsets, mask=inside)"
MAXIMUM, MASK = "tl.maximum(m, tl.max(s, 0))", "(rows[:, None] < n) & (cols[None, :] < d)"
OBLONG = "*x.stride(), block_rows, block_cols", "*x.stride(), block_rows, 2 * block_cols"

# The exercise, words of the advice, then the edits.
ADVISED = [
    (MATMUL, "tl.trans(x)", (DOT, "tl.dot(a, b.mT)")),
    (MATMUL, "tl.trans(x)", (DOT, "tl.dot(a, b.transpose(0, 1))")),
    (MATMUL, "tl.trans(x)", (DOT, "tl.dot(a, b.t())")),
    (ADD, "x.to(tl.float32)", ("alpha * x", "alpha * x.float()")),
    (ADD, ".to(tl.float16)", ("alpha * x", "(alpha * x).half()")),
    (ADD, "tl.float32", ("alpha * x", "alpha * x.to(torch.float32)")),
    (ADD, "x[:, None]", ("alpha * x", "x.unsqueeze(1)")),
    (ADD, "tl.where", ("alpha * x", "x.masked_fill(inside, 0)")),
    (ADD, "tl.max(x, axis)", ("alpha * x", "x.amax(0)")),
    (ADD, "keep_dims", ("alpha * x", "tl.sum(x, 0, keepdim=True)")),
    (ADD, "axis", ("alpha * x", "tl.sum(x, dim=0)")),
    (
        ADD,
        "offsets is a (4,) block of int32",
        ("alpha * x", "tl.extra.cuda.libdevice.tanh(offsets)"),
    ),
    (ADD, "x * x", ("alpha * x", "x**2")),
    (ADD, "cannot be indexed or sliced", ("alpha * x", "x[0]")),
    (ADD, "cannot be indexed or sliced", ("alpha * x", "x[:2]")),
    (ADD, "[:, None]", ("alpha * x", "x[..., None]")),
    (MATMUL, "tl.dot(a, b)", (DOT, "a @ b")),
    (SOFTMAX, "tl.maximum", (MAXIMUM, "tl.max(m, tl.max(s, 0))")),
    (ADD, "tl.maximum", ("alpha * x", "tl.max(x, y)")),
    (ADD, "tl.minimum", ("alpha * x", "tl.min(x, y)")),
    (ADD, "tl.maximum", ("alpha * x", "tl.max(x, 0.5)")),
    (ADD, "tl.max(x, axis)", ("alpha * x", "tl.maximum(x)")),
    (ADD, "A pointer only", (LOAD_X, "x_ptr + offsets")),
    (ADD, "A pointer only", ("alpha * x", "alpha * x_ptr")),
    (ADD, "A pointer only", ("alpha * x + y", "x_ptr + y_ptr")),
    (ADD, "A pointer only", ("alpha * x + y", "x_ptr + y")),
    (ADD, "A pointer only", ("alpha * x + y", "tl.exp(x_ptr + offsets)")),
    (ADD, "A pointer only", ("alpha * x + y", "x_ptr + offsets")),
    (ADD, "takes an address first", ("load(x_ptr + offsets", "load(offsets")),
    (ADD, "takes an address first", ("store(out_ptr + offsets, alpha * x + y", "store(x, out_ptr")),
    (COPY, "[:, None]", (MASK, "(rows < n) & (cols < d)"), OBLONG),
    (COPY, "[:, None]", ("rows[:, None] * d + cols[None, :]", "rows * d + cols"), OBLONG),
    (COPY, "[:, None]", (MASK, "rows < n"), OBLONG),
    (MATMUL, "is a (16,) block", (DOT, "tl.dot(a, tl.sum(b, 1))")),
    (MATMUL, ".to(", (DOT, "tl.dot(a.to(tl.float16), b)")),
    (
        MATMUL,
        "a (16, 32) block of fp32; b is a (16, 16)",
        (DOT, "tl.dot(tl.join(a, a).reshape(16, 32), b)"),
    ),
    (MATMUL, "[:, None]", (DOT, "tl.join(a, a).reshape(16, 32) - tl.max(a, 1)")),
    (COPY, "[:, None]", ("tile, mask=inside", "tile, mask=rows < n"), OBLONG),
    (ADD, "offsets / 1 is a (4,) block of fp32", ("x_ptr + offsets", "x_ptr + offsets / 1")),
    (ADD, "tl.maximum", ("alpha * x", "tl.max(x, 0.0)")),
    (ADD, "cannot be changed in part", ("    tl.store", "    x[0] = 1\n    tl.store")),
    (ADD, "read with tl.load", (LOAD_X, "x_ptr[offsets]")),
    (ADD, "calls torch.exp", ("alpha * x", "torch.exp(x)")),
    (ADD, "use //", ("triton.cdiv(len(x), block)", "len(range(len(x) / block))")),
    (ADD, "pointer and offsets added", ("x_ptr + offsets", "x_ptr, offsets")),
    (ADD, "pointer and offsets added", ("out_ptr + offsets", "out_ptr, offsets")),
    (ADD, "pointer and offsets added", ("x_ptr + offsets", "x_ptr")),
    (ADD, "pointer and offsets added", ("out_ptr + offsets", "out_ptr")),
    (ADD, "knows no sizes", ("< n", "< len(x_ptr)")),
    (ADD, "knows no sizes", ("< n", "< x_ptr.shape[0]")),
    (ADD, "knows no sizes", ("< n", "< x_ptr.size(0)")),
    (SOFTMAX, "tl.max(x, axis)", ("tl.max(s, 0)", "max(s)")),
    (SOFTMAX, 'write float("inf")', ('other=-float("inf")', "other=-tl.inf")),
    (MATMUL, "write tl.dot", (DOT, "tl.matmul(a, b)")),
    (MATMUL, "write tl.trans", (DOT, "tl.dot(a, tl.transpose(b))")),
    (ADD, "one list", ("alpha * x", "tl.zeros(block, tl.float32)")),
    (ADD, "one list", ("alpha * x", "tl.full(block, 1, tl.float32)")),
    (ADD, "whole number", ("alpha * x", "x / tl.sqrt(block)")),
    (ADD, "whole number", ("alpha * x", "x / tl.sqrt(n)")),
    (DESCRIBED, "for each axis", ("[1, block_q, d]", "[block_q, d]")),
    (DESCRIBED, "for each axis", ("x.flatten(0, 1), [1, block_q", "x, [1, block_q")),
    (DESCRIBED, "for each axis", ("Q.load([head, i, 0])", "Q.load([i, 0])")),
    (DESCRIBED, "(1, 64, 64): use .reshape", ("(O.dtype).reshape(1, block_q, d)", "(O.dtype)")),
    (DESCRIBED, "(1, 64, 64): use .reshape", ("o.to(O.dtype).reshape(1, block_q, d)", "o")),
]

# These raise too, for reasons that no sentence covers, or that Python's own message gives.
UNADVISED = [
    (ADD, ("arange(0, block)", "arange(block)")),
    (ADD, ("program_id(0)", "program_id()")),
    (ADD, ("alpha * x", "x.no_such_method()")),
    (ADD, ("alpha * x", "math.sqrt(2) * x.no_such_method()")),
    (ADD, ("alpha * x", "block.float()")),
    (ADD, ("alpha * x", "tl.no_such_function(x)")),
    (ADD, ("alpha * x", "x.shape[3]")),
    (ADD, ("alpha * x", "tl.max(x, 1)")),
    (ADD, ("alpha * x", "tl.max(x, 0) + tl.sum(x, 3)")),
    (ADD, ("alpha * x", "alpha * z")),
    (ADD, ("x_ptr + offsets, mask", "x_ptr + offsets, msk")),
    (ADD, ("x_ptr + offsets,", "x_ptr + offsets + 1 // 0,")),
    (ADD, ("alpha * x", "x + tl.arange(0, 2 * block)")),
    (ADD, ("empty_like(x)", "empty_like(x).no_such_method().float()")),
    (MATMUL, (DOT, 'tl.dot(a, b, input_precision="best")')),
    (DESCRIBED, (".reshape(1, block_q, d))", ".reshape(1, block_q, d), mask=rows < n_q)")),
    (DESCRIBED, ("[head, i, 0], o.to(O.dtype).reshape(1, block_q, d)", "o[None, :, :], head")),
]


def message(name, edits):
    return judge(find(name), edited(name, *edits), compiling=False).message


def advice(message):
    """What stands between the line that is quoted and the pointer to the lesson."""
    assert "It raised" in message, message
    said = message.partition("\n    at: ")[2].partition("\nSee lesson")[0]
    return said.partition("\nThose come from:")[0].partition("\n")[2]


@pytest.mark.parametrize("fault", ADVISED, ids=lambda fault: fault[2][1])
def test_a_first_error_gets_advice(fault):
    name, words, *edits = fault
    said = message(name, edits)
    assert words in advice(said), said
    assert "\n" not in advice(said)


@pytest.mark.parametrize("fault", UNADVISED, ids=lambda fault: fault[1][1])
def test_another_error_gets_none(fault):
    name, *edits = fault
    said = message(name, edits)
    assert re.fullmatch(r"(Here [^\n]*(32|\d)\.)?", advice(said)), said  # only its operands


def test_a_tensor_in_an_error_does_not_hide_the_rest_of_it():
    said = message(DESCRIBED, [("[1, block_q, d]", "[block_q, d]")])
    assert "base=tensor(...), shape=torch.Size([1, 128, 64])" in said
    assert "block_shape=[64, 64]" in said


@pytest.mark.parametrize(("divisor", "told"), [("l", True), ("(2 * l[:, None])", False)])
def test_a_vector_spread_the_wrong_way_over_a_square_tile_is_pointed_out(divisor, told):
    said = message("triton_key_loop", [("acc / l[:, None]", f"acc / {divisor}")])
    assert "is off by" in said
    assert ("spreads a vector along the wrong axis" in said) == told, said
