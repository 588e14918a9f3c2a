"""The interpreter's repairs, held against the same kernels compiled and run."""

import pytest
import torch

from flashlab.kernels import worker
from tests.kernels import probes

pytestmark = [pytest.mark.gpu, pytest.mark.triton]

EVERY_PROBE = probes.PROBES | probes.BLOCK_POINTERS


@pytest.mark.parametrize("name", EVERY_PROBE)
def test_a_probe_gives_the_same_compiled_and_interpreted(name):
    if name in probes.BLOCK_POINTERS and not probes.has_block_pointers():
        pytest.skip("this Triton has no block pointers")
    launch = probes.launcher(EVERY_PROBE[name][0])
    probes.assert_same(launch("cuda"), worker.call("interpret", launch, "cpu"))


def tolerance(name, dtype):
    """CUDA documents a few ulps for most functions, and an absolute error for the rest."""
    if not dtype.is_floating_point or name[-3:] in ("_rn", "_rz", "_rd", "_ru") or "_as_" in name:
        return {"rtol": 0, "atol": 0}
    if name.startswith("fast_") or name in ("rcp64h", "j0", "j1", "jn", "y0", "y1", "yn"):
        return {"rtol": 1e-5, "atol": 1e-5}
    ulp = torch.finfo(dtype).eps
    return {"rtol": 32 * ulp, "atol": 8 * ulp * (name == "lgamma")}


def test_all_of_libdevice_gives_the_same_compiled_and_interpreted():
    differences = []
    for (dtypes, result), names in probes.libdevice_groups().items():
        launch = probes.libdevice_launcher(names, dtypes, result)
        rows = zip(names, launch("cuda"), worker.call("interpret", launch, "cpu"), strict=True)
        for name, compiled, interpreted in rows:
            allowed = tolerance(name, compiled.dtype)
            try:
                torch.testing.assert_close(interpreted, compiled, equal_nan=True, **allowed)
            except AssertionError:
                differences.append(f"{name}{dtypes}: {compiled.tolist()} {interpreted.tolist()}")
    assert not differences, "on the GPU, then interpreted:\n" + "\n".join(differences)
