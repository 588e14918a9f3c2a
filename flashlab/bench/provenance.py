"""Where a measurement comes from: device, software and commit. No path, no host name."""

import platform
import re
import subprocess
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import torch

from flashlab.kernels import runtime

_ROOT = Path(__file__).parents[2]


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"model name\s*: (.+)", cpuinfo.read_text("utf-8"))
    name = model[1].strip() if model else platform.processor() or platform.machine()
    threads = torch.get_num_threads()
    return f"{name}, {threads} thread{'s' * (threads > 1)}"


def versions(device: torch.device) -> dict[str, str]:
    found = {"python": platform.python_version(), "torch": str(torch.__version__)}
    if device.type == "cuda":
        found |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
        if runtime.installed():
            import triton

            found["triton"] = triton.__version__
        for name in "flash-attn-4", "transformers":
            with suppress(metadata.PackageNotFoundError):
                found[name] = metadata.version(name)
    return found


def today() -> str:
    return datetime.now(UTC).date().isoformat()


def commit() -> tuple[str | None, bool | None]:
    """The checkout's commit and whether the package differs from it, or None where unknown."""
    if not (_ROOT / ".git").exists():  # an installed copy may lie inside someone else's checkout
        return None, None
    try:
        return _git("rev-parse", "HEAD"), bool(_git("status", "--porcelain", "--", "flashlab"))
    except (OSError, subprocess.SubprocessError):
        return None, None


def _git(*args: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(_ROOT), *args]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30)
    return done.stdout.strip()
