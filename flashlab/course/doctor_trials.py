"""What `flashlab doctor` tries. Each trial says how it went in one line, or raises."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import flashlab
from flashlab.kernels import runtime
from flashlab.kernels.compile import compile_for


class Fault(Exception):
    """A trial ran to its end, and found this."""


def torch_and_numpy() -> str:
    x = torch.eye(3)
    if not np.array_equal((x @ x).numpy(), np.eye(3)):
        raise Fault("a matrix product came out wrong")
    return f"{torch.__version__}, with NumPy {np.__version__}"


def kernel() -> str:
    """Lesson 08's kernel, run as a notebook runs it."""
    on_gpu = runtime.require() is runtime.Mode.GPU
    from flashlab.kernels.basic.forward import triton_forward

    q, k, v = _inputs("cuda" if on_gpu else "cpu")
    _compare(triton_forward(q, k, v)[0], q, k, v)
    return f"ran attention {'on the GPU' if on_gpu else 'in the interpreter'}; it agrees with torch"


def compiler() -> str:
    """The same kernel, taken as a check takes it: traced in one worker, compiled in the other."""
    runtime.require()
    from flashlab.kernels.basic.forward import triton_forward

    q, k, v = _inputs("cpu")
    _compare(flashlab.trace(triton_forward, q, k, v).result[0], q, k, v)
    compile_for(90, triton_forward, q, k, v)
    return "traced a kernel, and compiled it for an H100 (sm_90)"


def jupyter(seconds: str) -> str:
    """The kernel that the notebooks name can import this very flashlab."""
    from jupyter_client.manager import KernelManager

    manager = KernelManager(kernel_name="python3")
    assert manager.kernel_spec
    spec = Path(manager.kernel_spec.resource_dir, "kernel.json")
    ours = Path(flashlab.__file__).resolve().parent
    with tempfile.TemporaryDirectory() as folder:  # where no checkout is there to be imported
        report = Path(folder, "report.json")
        code = (
            "import json, pathlib, flashlab\n"
            f"pathlib.Path({str(report)!r}).write_text(json.dumps(flashlab.__file__))"
        )
        try:
            manager.start_kernel(cwd=folder, stdout=sys.stderr)
            client = manager.blocking_client()
            client.start_channels()
            client.wait_for_ready(float(seconds))
            reply = client.execute(code, reply=True, timeout=float(seconds))["content"]
        except (OSError, RuntimeError) as error:
            raise Fault(f"the kernel in {spec} does not work: {error}") from None
        finally:
            if manager.has_kernel:
                manager.shutdown_kernel(now=True)
        if reply["status"] != "ok":
            python = manager.format_kernel_cmd()[0]
            raise Fault(f"{spec} starts {python}, which cannot import flashlab: {reply['evalue']}")
        theirs = Path(json.loads(report.read_text())).resolve().parent
    if theirs != ours:
        raise Fault(f"the kernel in {spec} imports the flashlab in {theirs}, not {ours}")
    return "python3 starts, and imports this flashlab"


def _inputs(device: str) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(3, 1, 1, 40, 16, generator=generator).half().to(device)


def _compare(o: Tensor, q: Tensor, k: Tensor, v: Tensor) -> None:
    right = flashlab.naive_attention(*(x.cpu().double() for x in (q, k, v)))
    if not (error := (o.cpu() - right).abs().max().item()) < 1e-2:
        raise Fault(f"a kernel ran, and its result is off by {error:.2g}")


def main(trial: str, *arguments: str) -> None:
    try:
        print(globals()[trial](*arguments))
    except Exception as error:
        kind = "" if isinstance(error, Fault) else f"{type(error).__name__}: "
        print(" ".join(f"{kind}{error}".split())[:500])
        sys.exit(1)
