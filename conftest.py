"""Fits the tests and the notebooks alike to this machine."""

import signal
import warnings

import pytest
import torch

from flashlab.errors import NoCompiler, TritonMissing
from flashlab.kernels import replay, runtime
from tests.notebook_files import QUICK, needs_triton


def pytest_configure():
    # A shell's background job starts deaf to Ctrl-C, and some tests wait for one.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        runtime.provide()
    except TritonMissing as error:
        warnings.warn(str(error), stacklevel=1)


@pytest.fixture
def no_triton_to_be_had(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(runtime, "available", lambda: False)
    monkeypatch.setattr(runtime, "installed", lambda: False)
    monkeypatch.setenv("FLASHLAB_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("PIP_NO_INDEX", "1")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Where Triton is not installed, a test cannot go on once it asks for machine code."""
    try:
        return (yield)
    except NoCompiler:
        if runtime.installed():
            raise
        pytest.skip("needs Triton's back end")


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown():
    """The test processes share one GPU, so none may keep what its largest test needed."""
    replay.forget()  # nor launches that it chose with something patched
    torch.cuda.empty_cache()


@pytest.hookimpl(tryfirst=True)  # before -m picks by marker
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.suffix == ".ipynb" and item.path.stem != QUICK:
            item.add_marker(pytest.mark.ci)
        if cell := getattr(item, "cell", None):
            # A lesson that JupyterLab has saved holds each widget's spare, which nbval never gets.
            cell.outputs = [
                o for o in cell.outputs if "flashlab_spare" not in o.get("metadata", ())
            ]
        if needs_triton(item.path):
            item.add_marker(pytest.mark.triton)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
        elif item.get_closest_marker("hopper") and torch.cuda.get_device_capability() != (9, 0):
            item.add_marker(pytest.mark.skip(reason="needs an H100 or an H200"))
        elif item.get_closest_marker("triton") and not runtime.available():
            item.add_marker(pytest.mark.skip(reason="needs Triton, which could not be fetched"))
        elif item.get_closest_marker("back_end") and not runtime.installed():
            item.add_marker(pytest.mark.skip(reason="needs Triton's back end"))
