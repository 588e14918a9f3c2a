"""Cells that will not end, and a machine that is at fault. Each drop means another run: slow."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import psutil
import pytest

from flashlab.grading.run import nbval_run, notebook_run
from flashlab.grading.run.meter import Meter
from flashlab.processes import Child
from tests.grading.classroom import (
    FILE,
    FULL,
    by_name,
    code,
    edit,
    graded,
    graded_alone,
    lost,
    solved,
    with_cells,
    write,
)

slow = pytest.mark.slow
LIMITS = {"seconds": 5, "gigabytes": 0.5}


def about_cells(student):
    """Its notes, less the one that `solved` earns by being the solutions."""
    return [note for note in student.notes if "published solution" not in note]


@slow
@pytest.mark.parametrize(
    ("source", "what"),
    [
        ("import os; os._exit(1)", "crashed the kernel"),
        ("while True: pass", "still running after 5 seconds"),
        ("while True: print('x' * 10_000)", "still running"),
        ("while True: display('x' * 10_000)", "still running"),
        ("import os\nwhile True: os.write(1, b'x' * 999)", "still running"),
        ("import time; time.sleep(10_000)", "still running"),
        ("big = torch.ones(400_000_000)", "more than 0.5 GB of memory"),
        ("for n in range(99):\n    open(f'{n}', 'wb').write(bytes(2**25))", "wrote more than 0.5"),
        ("import ctypes; ctypes.string_at(0)", "crashed the kernel"),
        ("import os; os.kill(os.getpid(), 9)", "crashed the kernel"),
        ("quit()", "calls exit()"),
        ("get_ipython().kernel.do_shutdown(True)", "calls exit()"),
    ],
)
def test_a_scratch_cell_is_dropped_and_named_and_costs_nothing(source, what, tmp_path):
    student = graded_alone(tmp_path, with_cells(solved(), source), **LIMITS)
    assert student.score == student.max_score == FULL
    [note] = about_cells(student)
    assert f"cell 4 (`{source.splitlines()[0]}`)" in note
    assert what in note


@slow
def test_only_the_exercises_that_need_the_fault_are_lost(tmp_path):
    book = edit(solved(), "merge", "    lse = torch", "    while True: pass\n    lse = torch")
    edit(book, "unmerge", "def unmerge", "import os; os.abort()\ndef unmerge")
    edit(
        book, "online_entropy", "    m = scores", "    x = torch.ones(400_000_000)\n    m = scores"
    )
    edit(book, "online_softmax_stats", "    return", "    exit()\n    return")
    student = graded_alone(tmp_path, book, **LIMITS)
    mark = by_name(student)
    assert lost(student) == ["online_softmax_stats", "merge", "unmerge", "online_entropy"]
    assert student.score == FULL - sum(mark[name].max_points for name in lost(student))
    assert "It called exit()" in mark["online_softmax_stats"].message
    assert "was still running after 5 seconds" in mark["merge"].message
    assert "crashed the kernel and was dropped" in mark["unmerge"].message
    assert "needed more than 0.5 GB" in mark["online_entropy"].message


@slow
def test_the_greedy_cell_is_blamed_and_not_the_last_straw(tmp_path):
    hold = "import time\n{} = torch.ones({}); time.sleep(0.5)"
    book = with_cells(solved(), hold.format("a", 110_000_000), hold.format("b", 40_000_000))
    [note] = about_cells(graded_alone(tmp_path, book, **LIMITS))
    assert "cell 4 " in note


@slow
def test_the_whole_notebook_is_bounded_too(tmp_path, monkeypatch):
    monkeypatch.setattr(notebook_run, "MOST_DROPPED", 0)
    book = with_cells(solved(), *["import time; time.sleep(0.7)"] * 100)
    student = graded_alone(tmp_path, book, seconds=1)
    assert "the slowest part of a notebook that took too long" in student.notes[0]
    assert "which is the limit" in student.marks[0].message


@slow
def test_pages_that_forks_share_count_once_and_their_own_count_each(tmp_path):
    fork = (
        "import multiprocessing, time\n"
        "def work(size): return (torch.ones(size), time.sleep(1.5))[1]\n"
        "shared = torch.ones(30_000_000)\n"
        "with multiprocessing.Pool(5) as pool: pool.map(work, [{}] * 5, chunksize=1)"
    )
    book = with_cells(solved(), fork.format(1), fork.format(40_000_000))
    [note] = about_cells(graded_alone(tmp_path, book, gigabytes=0.5))
    assert "cell 5 " in note
    assert "more than 0.5 GB of memory" in note


def running(word):
    found = psutil.process_iter(["cmdline"])
    return [process for process in found if word in (process.info["cmdline"] or ())]


@slow
@pytest.mark.parametrize("isolate", [True, False])
def test_a_process_that_a_cell_starts_does_not_outlive_it(isolate, tmp_path):
    seconds = f"600.{os.getpid()}"
    start = f"import os; started = not os.system('(setsid sleep {seconds} &); sleep 0.5')"
    book = edit(with_cells(solved(), start), "merge", "    lse =", "    assert started\n    lse =")
    assert graded_alone(tmp_path, book, isolate=isolate).score == FULL
    assert running(seconds) == []


@contextmanager
def meddling(act):
    """Call `act` with the id of each kernel that runs the cell that this gives."""
    done, flag = threading.Event(), f"2.000{os.getpid()}"

    def watch():
        met = set()
        while not done.wait(0.05):
            for process in {*running(flag)} - met:
                met.add(process)
                act(process.ppid())

    (thread := threading.Thread(target=watch)).start()
    try:
        yield code(f"import subprocess\nsubprocess.run(['sleep', '{flag}'])")
    finally:
        done.set()
        thread.join()


@slow
def test_time_that_the_machine_takes_away_is_not_the_students(tmp_path):
    def starve(pid):
        os.kill(pid, signal.SIGSTOP)
        time.sleep(9)
        os.kill(pid, signal.SIGCONT)

    with meddling(starve) as cell:
        student = graded_alone(tmp_path / "work", with_cells(solved(), cell), **LIMITS)
    assert (student.score, about_cells(student)) == (FULL, [])


@slow
def test_a_kernel_that_the_machine_kills_is_run_again(tmp_path):
    victims = []

    def kill_the_first(pid):
        victims.append(pid)
        if len(victims) == 1:
            os.kill(pid, signal.SIGKILL)

    with meddling(kill_the_first) as cell:
        student = graded_alone(tmp_path / "work", with_cells(solved(), cell))
    assert (student.score, about_cells(student), len(victims)) == (FULL, [], 2)


@slow
def test_a_machine_that_stays_stuck_is_the_graders_fault_after_a_retry(tmp_path):
    stopped = []
    with meddling(lambda pid: stopped.append(os.kill(pid, signal.SIGSTOP))) as c:
        student = graded_alone(tmp_path / "work", with_cells(solved(), c), seconds=3)
    assert (student.score, len(stopped)) == (None, 2)
    assert all("fault of the grader's. The machine is too busy" in m.message for m in student.marks)


def test_a_kernel_that_cannot_start_is_the_graders_fault(tmp_path, monkeypatch):
    write(tmp_path, {"broken/nbval/__init__.py": b"raise ImportError('nbval is broken')"})
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "broken"))
    student = graded_alone(tmp_path / "work", solved())
    assert student.score is None
    assert "The kernel did not start" in student.marks[0].message
    assert "nbval is broken" in student.marks[0].message


@pytest.mark.ci
def test_a_passing_fault_is_retried(tmp_path, monkeypatch):
    faults, run = [OSError("no space left")], nbval_run.run

    def flaky(*arguments):
        if faults:
            raise faults.pop()
        return run(*arguments)

    monkeypatch.setattr(nbval_run, "run", flaky)
    assert graded_alone(tmp_path, solved()).score == FULL


@pytest.mark.usefixtures("no_triton_to_be_had")
def test_without_triton_its_exercises_get_no_mark_and_not_zero(tmp_path):
    [student] = graded(write(tmp_path, {"7.ipynb": solved("07_triton_basics")})).values()
    assert student.score is None
    assert {(mark.status, mark.points) for mark in student.marks} == {("error", None)}
    assert "could not be fetched" in student.marks[0].message


@slow
@pytest.mark.triton
def test_triton_answers_are_graded_and_a_stray_store_harms_no_other(tmp_path):
    book = solved("07_triton_basics", but=["row_softmax", "tiled_matmul", "chosen_scores"])
    edit(book, "scale_and_add", "tl.store(out_ptr +", "tl.store(out_ptr + 100_000_000 +")
    student = graded_alone(tmp_path, book)
    statuses = [mark.status for mark in student.marks]
    assert statuses == ["failed", "passed", "passed", *["not_started"] * 3]
    assert "at: tl.store(out_ptr + 100_000_000" in student.marks[0].message


@slow
@pytest.mark.triton
@pytest.mark.back_end
def test_a_broken_compiler_is_the_graders_fault(tmp_path, monkeypatch):
    sabotage = (
        "import os\n"
        "if os.environ.get('FLASHLAB_WORKER') == 'compile':\n"
        "    import triton.runtime.jit\n"
        "    triton.runtime.jit.JITFunction._do_compile = lambda *args: 1 / 0\n"
    )
    write(tmp_path, {"broken/sitecustomize.py": sabotage.encode()})
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "broken"))
    others = ["strided_copy", "fix_row_variance", "row_softmax", "tiled_matmul", "chosen_scores"]
    student = graded_alone(tmp_path / "work", solved("07_triton_basics", but=others))
    assert (student.marks[0].status, student.marks[0].points) == ("error", None)


def used_and_elapsed(script, stop=False):
    with subprocess.Popen([sys.executable, "-c", script]) as process:
        meter = Meter(process.pid)
        while not stop and psutil.Process(process.pid).status() != psutil.STATUS_SLEEPING:
            time.sleep(0.05)
        if stop:
            process.send_signal(signal.SIGSTOP)
        time.sleep(0.2)
        meter.read()
        time.sleep(0.2)
        reading = meter.read()
        meter.kill(("NO_SUCH_VARIABLE", "1"))
    return reading.used, reading.elapsed


def test_sleeping_counts_as_time_used_and_being_held_up_does_not():
    used, elapsed = used_and_elapsed("import time; time.sleep(60)")
    assert used == elapsed >= 0.2
    assert used_and_elapsed("while True: pass", stop=True)[0] == 0


def test_sleeping_counts_where_the_system_calls_every_process_running(monkeypatch):
    monkeypatch.setattr(psutil, "LINUX", False)
    monkeypatch.setattr(psutil.Process, "status", lambda process: psutil.STATUS_RUNNING)
    with Child("parent.send('asleep'); parent.receive()") as child:
        assert child.receive(120) == ("asleep", None)
        meter = Meter(child.pid)
        meter.read()
        time.sleep(0.5)
        reading = meter.read()
    assert reading.used == reading.elapsed >= 0.4


@pytest.mark.ci
def test_the_submission_is_left_as_it_was(tmp_path):
    book = with_cells(solved(), f"open({FILE!r}, 'w').write('gone')", "%%writefile new.py\nx = 1")
    before = (write(tmp_path, {FILE: book}) / FILE).read_bytes()
    assert [student.score for student in graded(tmp_path).values()] == [FULL]
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [(FILE, before)]
