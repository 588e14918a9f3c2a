"""What a kernel answers to an unsolved exercise: to a person's notebook, and to a batch tool."""

import subprocess
import sys

import nbformat
import pytest
from jupyter_client.manager import run_kernel

from flashlab.kernels import runtime
from tests.notebook_files import ROOT

pytestmark = pytest.mark.ci

FIRST_CELL = """
import torch, flashlab
flashlab.setup()
flashlab.setup()

def merge(o1, lse1, o2, lse2):
    raise NotImplementedError

class Mine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        raise NotImplementedError

def unsupported():
    raise NotImplementedError("no bfloat16")
"""
KERNEL = """
flashlab.setup(require_triton=True)
import triton

@triton.jit
def my_kernel(x_ptr):
    raise NotImplementedError

my_kernel[(1,)](torch.zeros(1))
"""


@pytest.fixture(scope="module")
def run():
    """Gives a cell's status, and each error that it shows."""

    def run(code, person=True):
        seen = []
        reply = client.execute_interactive(
            code, allow_stdin=person, stop_on_error=False, output_hook=seen.append, timeout=300
        )
        errors = [each["content"]["traceback"] for each in seen if each["msg_type"] == "error"]
        return reply["content"]["status"], ["\n".join(lines) for lines in errors]

    with run_kernel() as client:
        assert run(FIRST_CELL) == ("ok", [])
        yield run


@pytest.mark.parametrize(
    ("code", "start"),
    [
        ("flashlab.check(merge)", "merge: not started"),
        ("flashlab.check(lambda x: x, 'row_shares')", "row_shares: wrong"),
        ("merge(1, 2, 3, 4)", "merge is not written yet"),
        ("Mine.apply(torch.ones(1))", "Mine.forward is not written yet"),
        ("raise NotImplementedError", "This cell is not written yet"),
    ],
)
def test_what_is_unsolved_shows_an_error_and_stops_nothing(run, code, start):
    status, (error,) = run(f"{code}\nreached = True")
    assert status == "ok"
    assert error.startswith(start)
    assert run("assert 'reached' not in globals()") == ("ok", [])


@pytest.mark.slow
@pytest.mark.triton
def test_so_does_a_kernel_that_is_not_written(run):
    if runtime.mode() is runtime.Mode.GPU:
        pytest.skip("on a GPU it is the compiler that refuses a `raise`")
    status, (error,) = run(KERNEL)
    assert status == "ok"
    assert error.startswith("my_kernel is not written yet")


@pytest.mark.parametrize(
    "code",
    [
        "unsupported()",
        "torch.distributions.Distribution(validate_args=False).entropy()",
        "flashlab.verify(torch.sin, torch.cos, inputs=[(torch.ones(1),)])",
        "def stuck(x): raise KeyboardInterrupt\nflashlab.check(stuck, 'row_shares')",
        "try: flashlab.check(merge)\nexcept flashlab.CheckFailed: 1 / 0",
        "def f(:",
    ],
)
def test_any_other_error_stops_the_run(run, code):
    status, (error,) = run(code)
    assert status == "error"
    assert "not written yet" not in error


def test_a_notebook_can_catch_a_failed_check(run):
    code = "try: flashlab.check(merge)\nexcept flashlab.CheckFailed: caught = True\ncaught"
    assert run(code) == ("ok", [])


@pytest.mark.parametrize("code", ["flashlab.check(merge)", "merge(1, 2, 3, 4)"])
def test_a_batch_tool_is_told_that_the_cell_failed(run, code):
    status, errors = run(code, person=False)
    assert (status, len(errors)) == ("error", 1)


@pytest.mark.slow
def test_nbval_fails_each_unsolved_check():
    command = [sys.executable, "-m", "pytest", "-q", "--nbval-lax", "--noconftest"]
    notebook = "exercises/03_online_softmax.ipynb"
    done = subprocess.run([*command, notebook], cwd=ROOT, capture_output=True, text=True)
    code = [cell.source for cell in nbformat.read(ROOT / notebook, 4).cells if "outputs" in cell]
    checks = sum(source.startswith("flashlab.check(") for source in code)
    assert f"{checks} failed, {len(code) - checks} passed" in done.stdout
