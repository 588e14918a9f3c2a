"""Launch a kernel on its tensors' GPU, in as little of the host's time as can be."""

import threading
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from triton import knobs

from flashlab.kernels.portable.table import Tiles

_compiled: dict[Hashable, Any] = {}
_this_thread = threading.local()


def launch(
    kernel: Any,
    programs: int,
    like: Tensor,
    tiles: Tiles,
    variant: Hashable,
    *args: Any,
    **options: Any,
) -> None:
    """Run `kernel[(programs,)](*args, **options)` where `like` lives.

    Triton inspects every argument of every launch to find the code that it compiled for them,
    which is a quarter of a small call's time. Launches that share a `variant` other than None skip
    that. So the variant must settle all that Triton would specialise on, except for the tiles,
    `like`'s dtype and which arguments are None.
    """
    device = like.get_device()
    if device >= 0:
        current = torch.cuda.current_device()
        if device != current:
            with torch.cuda.device(device):
                return launch(kernel, programs, like, tiles, variant, *args, **options)
        if not hasattr(_this_thread, "has_context"):
            # A new thread has no CUDA context until this call, and a descriptor needs one.
            torch.cuda.set_device(current)
            _this_thread.has_context = True
    key = id(kernel), device, like.dtype, tiles, variant, *map(type, args)
    if (compiled := _compiled.get(key)) is not None:
        stream, hook = torch._C._cuda_getCurrentRawStream(device), knobs.runtime.launch_enter_hook
        if getattr(hook, "calls", hook):  # a profiler is listening
            return compiled[programs, 1, 1](*args, stream=stream)
        code = compiled.function, compiled.packed_metadata
        return compiled.run(programs, 1, 1, stream, *code, None, None, None, *args)
    compiled = kernel[(programs,)](
        *args, num_warps=tiles.num_warps, num_stages=tiles.num_stages, **options
    )
    if device >= 0 and variant is not None:
        _compiled[key] = compiled  # None from the interpreter
    return None
