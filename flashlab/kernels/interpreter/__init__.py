"""Turn Triton's interpreter on, and make a kernel mean there what it means to the compiler.

    patching      how the other modules replace a part of Triton
    launch        the types of a launch's arguments, and its grid
    rewriting     turns a kernel's Python syntax into calls of `frontend`
    frontend      assignments, loops, `and`, `or` and calls, as the compiler takes them
    language      `triton.language` while a kernel runs, under whatever name it was imported
    hints         `tl.assume`, `tl.multiple_of` and the like, which must be true
    arithmetic    NaN, booleans and casts
    formats       bfloat16 and FP8, which numpy lacks
    memory        block pointers, tensor descriptors and atomics
    libdevice     NVIDIA's maths library
    inline_asm    single PTX instructions
    speed         what need not be worked out twice
    hooks         how `flashlab.tracing` watches a launch

This is the interpreter's side of `triton/compiler/code_generator.py`: read the two together.
"""

import functools
import importlib
import os

import triton
import triton.language as tl
from triton.runtime import interpreter

from flashlab.kernels import autotuning
from flashlab.kernels.interpreter import (
    arithmetic,
    formats,
    hooks,
    inline_asm,
    language,
    launch,
    libdevice,
    memory,
    rewriting,
    speed,
)


@functools.cache
def turn_on() -> None:
    """From here on, `@triton.jit` makes kernels that run on the CPU."""
    os.environ["TRITON_INTERPRET"] = "1"
    triton.knobs.runtime.interpret = True
    if not isinstance(tl.sum, interpreter.InterpretedFunction):
        # Part of the language is itself written with @triton.jit, and was made for the compiler.
        for module in (tl.standard, tl.random, tl):
            importlib.reload(module)
    # `formats` wraps what `arithmetic` puts in place.
    for part in rewriting, language, arithmetic, formats, memory, libdevice, inline_asm, speed:
        part.install()
    with hooks.launching_as_usual():  # a traced function may be the first to need Triton
        launch.install()
        autotuning.install()
