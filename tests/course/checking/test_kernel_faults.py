"""Each usual Triton fault, made in a real solution, gets a short message with its line."""

import re

import pytest

from flashlab.course.catalogue import find
from flashlab.course.checking.judge import judge
from flashlab.kernels import runtime
from flashlab.workbench.spec import Fault
from flashlab.workbench.verifying import compiling
from flashlab.workbench.verifying.compiling import compiles_for_a_gpu
from tests.course.kernel_helpers import edited

pytestmark = pytest.mark.triton

ADD, COPY, SOFTMAX, MATMUL = "scale_and_add", "strided_copy", "row_softmax", "tiled_matmul"
STORE = "tl.store(out_ptr + offsets, alpha * x + y, mask=inside)"
GRID = "scale_and_add_kernel[(len(x) //"
FLOOR = "triton.cdiv(len(x), block)", "len(x) // block"
FIRST_L, LAST_IN_LOOP = "l = tl.zeros([], tl.float32)", "        m = m_new\n"
BAD_ASSEMBLY = "tl.inline_asm_elementwise('guess $0, $1;', '=r,r', [n], tl.int32, False, 1)"
REFUSED = "not on a GPU"


def first_in_kernel(*lines):
    return "    inside =", "".join(f"    {line}\n" for line in lines) + "    inside ="


def above_kernel(source):
    return "@triton.jit", f"{source}\n@triton.jit"


# The exercise, the edits, words of the message, and how each line that it quotes begins.
FAULTS = {
    "a load with no mask": (
        ADD,
        [("y_ptr + offsets, mask=inside", "y_ptr + offsets")],
        "about to load at y_ptr + 10, past its end",
        ["y = tl.load(y_ptr + offsets)"],
    ),
    "a store with no mask": (
        ADD,
        [("+ y, mask=inside", "+ y")],
        "about to store at out_ptr + 10, past its end",
        ["tl.store(out_ptr + offsets, alpha * x + y)"],
    ),
    "a store far out of range": (
        ADD,
        [("out_ptr + offsets", "out_ptr - 2**30 + offsets")],
        "before its start",
        ["tl.store(out_ptr - 2**30"],
    ),
    "a stride that leaves the tensor": (
        COPY,
        [("None] * stride_row", "None] * stride_head")],
        "past its end",
        ["tile = tl.load("],
    ),
    "a stride that leaves part of it unread": (
        MATMUL,
        [("cols * b_stride_col", "cols * 0")],
        "No program loaded b[0, 1] (240 of 256",
        ["b_offsets ="],
    ),
    "a row stride of nothing": (
        SOFTMAX,
        [("    x_ptr += row * n\n", "")],
        "No program loaded x[1, 0] (14 of 21",
        ["s = tl.load(x_ptr + cols, mask=cols < n, other", "s = tl.load(x_ptr + cols, mask"],
    ),
    "strides that are ignored": (
        MATMUL,
        [("b_stride_inner + cols * b_stride_col", "n_cols + cols")],
        "b has strides (1, 21), and the loads do not follow them",
        ["b = tl.load("],
    ),
    "a load's strides swapped": (
        MATMUL,
        [("*a.stride()", "*a.T.stride()")],
        "rows and columns of a had changed places",
        ["a, b, c, n_rows, n_cols, n_inner, *a.T.stride()"],
    ),
    "a store's strides swapped": (
        MATMUL,
        [("rows * n_cols + cols", "cols * n_rows + rows")],
        "rows and columns of c had changed places",
        ["tl.store(c_ptr + cols * n_rows"],
    ),
    "an output that is partly unwritten": (
        ADD,
        [FLOOR],
        "No program stored to out[8]",
        [STORE, GRID],
    ),
    "the same, in zeros": (
        ADD,
        [FLOOR, ("empty_like", "zeros_like")],
        "No program stored to out[8]",
        [GRID],
    ),
    "the same, and copied": (
        ADD,
        [FLOOR, ("return out", "return out.clone()")],
        "No program stored to out[8]",
        [STORE, GRID],
    ),
    "no store": (ADD, [(STORE, "out_ptr = alpha * x + y")], "No tl.store ran at all", []),
    "no programs": (ADD, [(FLOOR[0], "len(x) // 8")], "is (0,), which has no programs", [GRID]),
    "a store to the wrong tensor": (
        ADD,
        [("store(out_ptr", "store(y_ptr")],
        "went to other tensors",
        ["tl.store(y_ptr"],
    ),
    "two stores that race": (
        ADD,
        [("(0) * block", "(0)")],
        "programs 0 and 1 both store to out_ptr[1]",
        [STORE, "offsets =", STORE],  # for what was never written, and for the race
    ),
    "a load that races a store": (
        ADD,
        [first_in_kernel("first = tl.load(out_ptr)", "tl.debug_barrier()")],
        "program 0 stores to out_ptr[0], which program 1 loads",
        [STORE, "first = tl.load(out_ptr)"],
    ),
    "a range that is no power of two": (
        ADD,
        [("len(x), block)\n", "len(x), len(x))\n")],
        "triton.next_power_of_2",
        ["offsets = tl.program_id(0)"],
    ),
    "a tile that is no power of two": (
        MATMUL,
        [("tl.zeros([block_rows, block_cols]", "tl.zeros([block_rows, 24]")],
        "triton.next_power_of_2",
        ["acc = tl.zeros([block_rows, 24]"],
    ),
    "an error inside tl.sum": (
        SOFTMAX,
        [("m_new), 0)", "m_new), 1)")],
        "It raised",
        ["l = tl.exp(m - m_new)"],
    ),
}

# What the interpreter allows and the compiler refuses.
REFUSALS = {
    "a dtype that a loop changes": (
        SOFTMAX,
        [(FIRST_L, FIRST_L.replace("32", "16"))],
        "give l the shape and dtype",
        ["l = tl.zeros([], tl.float16)", "for j in"],
    ),
    "a shape that a loop changes": (
        MATMUL,
        [("tl.zeros([block_rows, block_cols], tl.float32)", "0.0")],
        "give acc the shape and dtype",
        ["acc = 0.0", "for j in"],
    ),
    "break": (
        SOFTMAX,
        [(LAST_IN_LOOP, f"{LAST_IN_LOOP}        if j >= n:\n            break\n")],
        "cannot jump out of a loop",
        ["break"],
    ),
    "a name from inside a loop": (
        SOFTMAX,
        [("(s - m) / l", "(s - m_new) / l")],
        "Give m_new a value beforehand",
        ["tl.store(p_ptr"],
    ),
    "a global": (
        ADD,
        [above_kernel("ONE = 1"), ("alpha * x", "ONE * alpha * x")],
        "Pass ONE to the kernel",
        ["tl.store(out_ptr"],
    ),
    "a helper with no jit": (
        ADD,
        [above_kernel("def same(x):\n    return x"), ("alpha * x", "alpha * same(x)")],
        "above the def of same",
        ["tl.store(out_ptr"],
    ),
    "Python inside a helper": (
        ADD,
        [
            above_kernel("@triton.jit\ndef same(x):\n    int(tl.program_id(0))\n    return x"),
            ("alpha * x", "alpha * same(x)"),
        ],
        "int()",
        ["int(tl.program_id(0))"],
    ),
    "print": (ADD, [first_in_kernel("print(n)")], "only in the interpreter", ["print(n)"]),
    "three warps": (
        ADD,
        [("len(x), block)\n", "len(x), block, num_warps=3)\n")],
        "num_warps must be a power of 2",
        ["scale_and_add_kernel["],
    ),
    "what only the assembler refuses": (
        ADD,
        [first_in_kernel("if n < 0:", f"    {BAD_ASSEMBLY}")],
        "Not a name of any known instruction",
        ["scale_and_add_kernel["],
    ),
}


@pytest.mark.parametrize(
    "fault", [*FAULTS, *(pytest.param(fault, marks=pytest.mark.slow) for fault in REFUSALS)]
)
def test_a_fault_is_told_briefly_with_its_line(fault, capfd):
    if "assembler" in fault and not runtime.installed():
        pytest.skip("needs Triton's back end")
    name, edits, words, lines = (FAULTS | REFUSALS)[fault]
    verdict = judge(find(name), edited(name, *edits))
    message = verdict.message
    assert (verdict.status, verdict.finished) == ("failed", True), message
    assert words in message
    assert (REFUSED in message) == (fault in REFUSALS)
    quoted = re.findall(r"^    at: (.*)", message, re.MULTILINE)
    quoted = quoted or re.findall(r"^    (.*)", message, re.MULTILINE)[: max(len(lines), 1)]
    assert len(quoted) == len(lines), message
    assert all(map(str.startswith, quoted, lines)), message
    assert message.count("\n") < 14
    assert fault == "print" or capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("chosen_scores", ("keys * q[", "keys + q[")),  # rightly leaves most of k unread
        (MATMUL, ("acc +=", "acc -=")),
    ],
)
def test_wrong_arithmetic_is_not_blamed_on_a_load_or_store(name, edit):
    verdict = judge(find(name), edited(name, edit))
    assert "is off by" in verdict.message
    assert "No program" not in verdict.message
    assert edit[1] in re.search(r"at: (.*)", verdict.message)[1]


def test_a_crash_ends_the_check_and_nothing_else():
    crash = "    out = torch", "    import os; os.abort()\n    out = torch"
    assert "this one is unharmed" in judge(find(ADD), edited(ADD, crash)).message
    assert judge(find(ADD), edited(ADD), compiling=False).status == "passed"


@pytest.mark.slow
def test_a_kernel_must_fit_in_the_gpus_shared_memory(monkeypatch):
    monkeypatch.setattr(compiling, "SHARED_MEMORY", {90: 100})
    with pytest.raises(Fault, match=r"matmul_kernel needs [\d,]+ bytes of shared memory"):
        compiles_for_a_gpu(find(MATMUL).ladder)(edited(MATMUL))
