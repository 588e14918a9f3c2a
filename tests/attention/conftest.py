import pytest
import torch

from tests.attention import harness


@pytest.fixture(autouse=True)
def _half_precision_for_hopper(request, monkeypatch):
    """It takes no float32. Only bfloat16 holds the values' tests' scores; float16 is finer."""
    if request.node.get_closest_marker("hopper"):
        finer = request.path.name == "test_autograd.py"
        monkeypatch.setattr(harness, "DTYPE", torch.float16 if finer else torch.bfloat16)
