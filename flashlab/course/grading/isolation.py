"""Whether this machine can isolate a submission."""

import importlib.util
import platform
import sys

from flashlab.course import extras

_OLDEST_ABI = 2  # before it, Landlock forbids moving a file between two of one's own folders


def unavailable() -> str | None:
    """Why this machine cannot isolate a submission, as a sentence. None if it can."""
    if sys.platform != "linux":
        return "Isolation needs Linux, for Landlock and seccomp."
    if platform.machine() not in ("x86_64", "aarch64"):
        return f"Isolation needs an x86-64 or Arm64 processor, and this is {platform.machine()}."
    if missing := [name for name in extras.ISOLATION if importlib.util.find_spec(name) is None]:
        return f"Isolation needs more packages, from `{extras.pip_install(*missing)}`."
    import landlockpy

    if landlockpy.abi_version() < _OLDEST_ABI:
        return "Isolation needs Linux 5.19 or newer with Landlock turned on."
    return None
