"""`trace` on Triton kernels, against accesses worked out by hand."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from flashlab import trace
from flashlab.tracing.launch import OutOfRange
from tests.course.helpers import define

pytestmark = pytest.mark.triton

CELL = """
import torch, triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

@triton.jit
def kernel(x, y, n):
    pid = tl.program_id(0)
    at = pid * 4 + tl.arange(0, 4)
    {body}

def launch(x, y, n=0, grid=(2,)):
    {before}
    kernel[grid](x, y, n)
    return y
"""
COPY = "tl.store(y + at, tl.load(x + at, mask=at < n), mask=at < n)"


def launcher(body, before="pass"):
    return define(CELL.format(body=body, before=before), {"__name__": "__main__"})["launch"]


def test_a_masked_copy():
    x, y = torch.arange(6.0), torch.zeros(6, dtype=torch.float16)
    run = trace(launcher(COPY), x, y, n=6)
    [launch] = run.launches
    assert (launch.kernel, launch.module, launch.grid) == ("kernel", "__main__", (2,))
    assert (run.loaded, run.stored, run.races, run.ops) == ({"x": 24}, {"y": 12}, [], [])
    assert launch.owners("y").tolist() == [0, 0, 0, 0, 1, 1]
    assert launch.counts("x", "load", 1).tolist() == [0, 0, 0, 0, 1, 1]
    assert [(a.kind, a.runs.tolist(), a.line) for a in launch.select("y", program=1)] == [
        ("store", [[4, 6]], COPY)
    ]
    assert run.result.tolist() == y.tolist() == x.tolist()
    assert "bytes_loaded=24, bytes_stored=12" in repr(run)
    with pytest.raises(ValueError, match="it has x, y"):
        launch.owners("z")


def test_what_comes_before_the_launch_happens_once(capsys):
    x, y = torch.zeros(8), torch.zeros(8)
    torch.manual_seed(0)
    noise = torch.rand(8)
    torch.manual_seed(0)
    run = trace(launcher(COPY, "print('once'); x += torch.rand(8)"), x, y, 8)
    assert x.equal(noise)
    assert y.equal(noise)
    assert (capsys.readouterr().out, run.peak_bytes) == ("once\n", 32)


@settings(derandomize=True, deadline=None, max_examples=15, database=None)
@given(st.lists(st.integers(0, 11), min_size=8, max_size=8))
def test_a_gather_is_recorded_element_for_element(indices):
    gather = launcher("tl.load(x + tl.load(y + at))")
    [launch] = trace(gather, torch.zeros(12), torch.tensor(indices)).launches
    halves = [sorted(set(indices[:4])), sorted(set(indices[4:]))]
    assert [access.offsets.tolist() for access in launch.select("x")] == halves
    assert launch.loaded["x"] == 4 * sum(map(len, halves))


def test_views_of_one_tensor_are_told_apart_and_drawn_in_their_own_shape():
    fused = torch.zeros(4, 4)
    body = "at = tl.arange(0, 4) * 4 + pid; tl.store(y + at, tl.load(x + at) + tl.load(x))"
    run = trace(launcher(body), fused[:, :2].T, fused[:, 2:])
    assert run.launches[0].owners("x").tolist() == [[-2, 0, 0, 0], [1, 1, 1, 1]]
    assert run.launches[0].owners("y").tolist() == [[0, 1]] * 4
    assert run.races == []


def test_descriptors_tuples_and_products():
    body = (
        "tile = x.load([pid * 16, 0]); tl.store(y[1] + pid, tl.sum(tl.dot(tile, tile)));"
        "tl.make_tensor_descriptor(y[0], [20, 16], [16, 1], [16, 16]).store([pid * 16, 0], tile)"
    )
    launch = launcher(body, "x = TensorDescriptor.from_tensor(x, [16, 16])")
    x = torch.randn(20, 16)
    run = trace(launch, x, (torch.empty(20, 16), torch.empty(2)), grid=lambda meta: (2, 1))
    assert run.result[0].equal(x)
    assert (run.loaded, run.stored) == ({"x": 1280}, {"y[0]": 1280, "y[1]": 8})
    assert np.array_equal(run.launches[0].owners("x")[:, 0], np.arange(20) // 16)
    assert (run.flops, run.launches[0].dots[1].program) == (2 * 2 * 16**3, (1, 0))


RACES = {
    "tl.store(y + at, 1.0); tl.store(y + at, tl.load(y + at))": [],
    "tl.atomic_add(y + at % 4, 1.0)": [],
    "tl.store(y + at % 4, 1.0)": ["programs 0 and 1 both store to y[0] (one of 4 such elements)"],
    "tl.store(y + pid, tl.load(y))": ["program 0 stores to y[0], which program 1 loads"],
    "tl.store(y, 0.0, mask=pid == 0); tl.atomic_add(y, 1.0)": [
        "program 0 stores to y[0], which program 1 updates with an atomic"
    ],
    "tl.store(x + 1, 1.0, mask=pid == 0); tl.store(y, 1.0, mask=pid == 1)": [
        "programs 0 and 1 both store to y[0]"
    ],
}


@pytest.mark.parametrize(("body", "races"), RACES.items())
def test_races(body, races):
    x = torch.zeros(9)
    assert list(map(str, trace(launcher(body), x, x[1:]).races)) == races


OTHER_LANE = "one lane of program 0 stores to y[{}], which another lane {}"
TWO_VALUES = "two lanes of program 0 store different values to y[{}]"
TILE = "t = at[:, None] * 2 + tl.arange(0, 2)[None, :]; "
# Each `|` is a place where a barrier mends it.
BETWEEN_LANES = {
    "tl.store(y + at, at); | tl.load(y + 3 - at)": OTHER_LANE.format(3, "loads"),
    "tl.store(y + at, at); | tl.load(y + at + 1)": OTHER_LANE.format(1, "loads"),
    "tl.store(y + at, at); | tl.load(y + at * 0)": OTHER_LANE.format(0, "loads"),
    "tl.store(y + at, tl.sum(at)); tl.sum(at); | tl.load(y + 2)": OTHER_LANE.format(2, "loads"),
    "tl.store(y, 1.0); | tl.load(y + at)": OTHER_LANE.format(0, "loads"),
    "v = tl.load(y + at); | tl.store(y + 3 - at, v)": OTHER_LANE.format(3, "loads"),
    "v = tl.load(y + at // 2); | tl.store(y + at // 2, v + 1)": OTHER_LANE.format(0, "loads"),
    TILE + "tl.store(y + t, t); | tl.load(y + t.T)": OTHER_LANE.format(0, "loads"),
    "tl.store(y + at, at); | tl.store(y + 3 - at, at)": TWO_VALUES.format(3),
    "tl.store(y + at, 0.0); | tl.atomic_add(y + 3 - at, 1.0)": OTHER_LANE.format(3, "updates"),
    "tl.atomic_add(y + at // 2, 1.0); | tl.load(y + at // 2)": "uses an atomic on y[0], which",
    "tl.store(x + 1 + at, at); | tl.load(y + 3 - at)": "stores to y[3], which another lane loads",
    "tl.store(y + at // 2, at)": TWO_VALUES.format(0),
}
IN_ORDER = [
    "tl.store(y + at, at); tl.store(y + at, tl.load(y + at, mask=at > 1, other=0.0) + 1)",
    "tl.store(y + at[None, :], 1.0); tl.load(y + at)",
    "tl.store(y, tl.load(y) + 1); tl.store(y, tl.load(y) + 1)",
    "tl.store(y + at // 2, at // 2); tl.load(y + at // 2)",
    "tl.store(y + at, 1.0); tl.store(y + 3 - at, 1.0)",
    "tl.store(y + at // 2, at, mask=at % 2 == 0)",
    "tl.store(y + at, 1.0); tl.load(y + 7 - at)",
    "tl.atomic_add(y + at // 2, 1.0); tl.atomic_max(y + 3 - at, 1.0)",
    "tl.store(y + at, 0.0); tl.atomic_add(y + at, 1.0); tl.load(y + at)",
    "tl.store(y + 2, tl.sum(tl.load(y + at)))",
]


def races_in_one_program(body):
    x = torch.zeros(9)
    return trace(launcher(body), x, x[1:], grid=(1,)).races


@pytest.mark.parametrize(("body", "words"), BETWEEN_LANES.items())
def test_lanes_race_unless_a_barrier_parts_them(body, words):
    [race] = races_in_one_program(body.replace("|", ""))
    assert race.in_one_program
    assert words in str(race)
    if "|" in body:
        assert races_in_one_program(body.replace("|", "tl.debug_barrier();")) == []
        assert races_in_one_program(f"tl.debug_barrier(); {body.replace('|', '')}")


@pytest.mark.parametrize("body", IN_ORDER)
def test_lanes_that_keep_to_their_own_elements_do_not_race(body):
    assert races_in_one_program(body) == []


TAKE, FREE = "while tl.atomic_cas(x, 0, 1) == 1: pass", "tl.atomic_xchg(x, 0)"
UPDATE, TICKET = "tl.store(y, tl.load(y) + 1)", "ticket = tl.atomic_add(x, 1)"


@pytest.mark.parametrize(
    ("lines", "ordered"),
    [
        ([TAKE, UPDATE, FREE], True),
        ([TAKE, FREE, UPDATE], False),
        (["tl.atomic_cas(x, 0, 1)", UPDATE, FREE], False),
        ([TAKE.replace("(x", "(x + pid"), UPDATE, FREE.replace("(x", "(x + pid")], False),
        (["tl.atomic_add(y, 1.0)", TICKET, "if ticket == 1: tl.load(y)"], True),
        (["tl.atomic_add(y, 1.0)", TICKET, "if pid == 1: tl.load(y)"], False),
        ([TICKET, "tl.store(y + pid, 1.0)", "if ticket == 1: tl.load(y)"], False),
    ],
)
def test_a_lock_or_a_counter_puts_programs_in_order(lines, ordered):
    run = trace(launcher("\n    ".join(lines)), torch.zeros(2, dtype=torch.int32), torch.zeros(2))
    assert (run.races == []) == ordered


STRAYS = {
    "tl.load(x + at)": "program 1 was about to load at x + 6, past its end",
    "tl.load(x + at - 1)": "program 0 was about to load at x - 1, before its start",
    "tl.store(x + 2**40, 1.0)": f"about to store at x + {2**40}",
    "tl.atomic_add(x + 6, 1.0)": "about to use an atomic at x + 6",
    "tl.load(y + at)": "at y + 1, in a gap between its elements: y has shape (3,) and strides (2,)",
    "tl.load((x + 5).to(tl.pointer_type(tl.float64)))": "at x + 6, past its end",
}


@pytest.mark.parametrize(("body", "words"), STRAYS.items())
def test_a_stray_access_is_stopped_even_inside_a_larger_allocation(body, words):
    memory = torch.zeros(32)
    with pytest.raises(OutOfRange) as caught:
        trace(launcher(body), memory[4:10], memory[10:16:2])
    assert words in str(caught.value)
    assert f"at: {body}" in str(caught.value)


@pytest.mark.gpu
def test_the_result_returns_to_the_gpu():
    x = torch.arange(8.0, device="cuda")
    y = torch.zeros_like(x)
    assert trace(launcher(COPY), x, y, 8).result.equal(x)
    assert y.equal(x)


FIRST_USE = """
import torch, flashlab
q = torch.zeros(16, 16)
print(len(flashlab.trace(flashlab.flash_attention, q, q, q, backend="triton").launches))
from triton.runtime import interpreter
print(interpreter.InterpretedFunction.run.__module__)
"""


@pytest.mark.ci
@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU needs no interpreter")
def test_a_trace_that_is_the_first_to_need_triton_sees_its_kernel():
    said = subprocess.check_output([sys.executable, "-c", FIRST_USE], text=True)
    assert said.split() == ["1", "flashlab.kernels.interpreter.launch"]
