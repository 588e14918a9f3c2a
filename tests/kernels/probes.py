"""Small kernels whose meaning Triton's own interpreter gets wrong, each with what a GPU gives."""

import inspect
import re
import textwrap
from math import e, exp, inf, nan, tanh

import torch

from flashlab.kernels import runtime
from tests.course.helpers import define

CELL = """
import math
import torch, triton
import triton.language as tl
import triton.language.extra.libdevice
from triton.language import exp as named_exp, range as named_range, sum as named_sum
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.language.extra.cuda.libdevice import rint
from triton.language.extra.libdevice import tanh

THREE, HALF, NOTHING = tl.constexpr(3), tl.constexpr(tl.float16), tl.constexpr(None)
load = tl.load

@triton.constexpr_function
def twice(n):
    return 2 * n

@triton.jit
def larger(a, b):
    if a > b:
        a += 0
    else:
        a = b
    return a

@triton.jit
def if_positive(a):
    if a > 0:
        return a

@triton.jit
def both(a, b, c, d):
    return a + c, max(b, d)

@triton.jit
def plus(a, b):
    return a + b

@tl.core._aggregate
class Scaled:
    x: tl.tensor

    @triton.constexpr_function
    def __init__(self, x):
        self.x = x

    @triton.jit
    def by(self, factor):
        return self.x * factor

@triton.jit(do_not_specialize=["kept"])
def kernel(out, x_ptr, grid, n, one, kept, minus, flag, scale, wide: tl.int64, B: tl.constexpr):
    i = tl.arange(0, B)
    x = tl.load(x_ptr + i)
{body}
    tl.store(out + i, y)

def launch(device, B=4):
    out = torch.zeros(B, dtype=torch.float64, device=device)
    x = torch.tensor([-1.5, 0.0, 0.5, 2.5], device=device)
    grid = torch.arange(32.0, device=device).view(4, 8)
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=device))
    programs = lambda meta: [meta["out"].numel() // meta["B"]]
    kernel[programs](out, x, grid, 7, 1, 1, -2, True, 1000.5, 2**30, B)
    return out.tolist()
"""
X = [-1.5, 0.0, 0.5, 2.5]
DESCRIPTOR = "d = tl.make_tensor_descriptor(grid, [3, 6], [8, 1], [2, 4])\n"

# Each sets y: a number for every lane, or a list.
PROBES = {
    "a loop index rounds towards zero": (
        "y = 0\nfor j in range(-3, -2):\n    y = 10 * (j // 2) + j % 2",
        -11,
    ),
    "a loop index overflows": ("y = 1\nfor j in range(4, 5):\n    y = j * 2**30 // 2**30", 0),
    "a loop index has methods": (
        "y = 0.0\nfor j in tl.range(n, num_stages=2, loop_unroll_factor=2):\n"
        "    y += j.to(tl.float32) * 0.5",
        10.5,
    ),
    "a loop index is as wide as its bounds": (
        "y = wide * 0\nfor j in named_range(wide, wide + 1):\n    y = j * 4",
        2**32,
    ),
    "a loop counts down": ("y = 0\nfor j in range(n, 0, -3):\n    y = 10 * y + j", 741),
    "an index is set again": ("for j in range(n):\n    pass\nj = 5\ny = j", 5),
    "an unrolled index is Python's, and stays": (
        "for j in tl.static_range(-4, -2):\n    pass\ny = j // 2",
        -2,
    ),
    "a helper returns early": ("y = if_positive(n)", 7),
    "while": ("y = 0\nwhile tl.condition(y < n, disable_licm=True):\n    y += 3", 9),
    "unpacked numbers are tensors": ("a, b = -3, 2\ny = a // b + a.to(tl.int64)", -4),
    "an annotated number is a tensor": ("a: tl.int32 = -3\ny = a // 2", -1),
    "a constexpr is Python's": ("a: tl.constexpr = -3\ny = a // 2", -2),
    "an updated constant is a tensor": ("B2: tl.constexpr = B\nB2 -= 7\ny = B2 // 2", -1),
    "a choice at run time is a tensor": ("y = (-3 if n > 0 else 5) // 2", -1),
    "constants on the left": (
        "y = THREE * x + 7 % THREE + (1 << x.shape[0])",
        [12.5, 17, 18.5, 24.5],
    ),
    "constants as objects": (
        "half: tl.constexpr = HALF\n"
        "y = B.value + half.primitive_bitwidth + (NOTHING is None) + float(THREE) + twice(B)",
        32,
    ),
    "and": ("y = (i > 0) and (x < 1)", [0, 1, 1, 0]),
    "or": ("y = (i == 0) or (x > 1) or False", [1, 0, 0, 1]),
    "not": ("y = not (i > 0)", [1, 0, 0, 0]),
    "and runs both sides": (
        "done = n < 0 and tl.atomic_add(grid, 5.0) > 0\ntl.debug_barrier()\ny = tl.load(grid)",
        5,
    ),
    "a constant cuts and short": ("y = 2\nif B > 4 and x.nothing:\n    y = 3", 2),
    "a comparison of scalars joins a mask": ("y = (scale > 0) & ~(n < 0) & (i > 1)", [0, 0, 1, 1]),
    "min and max": ("y = max(x, 0.25) + min(i, 2, n)", [0.25, 1.25, 2.5, 4.5]),
    "min gives a tensor": ("y = min(-3, n) // 2", -1),
    "a maximum drops NaN": ("y = tl.maximum(x / x, -1.0)", [1, -1, 1, 1]),
    "so does clamp": ("y = tl.clamp(x / x, -1.0, 0.5)", [0.5, -1, 0.5, 0.5]),
    "unless it is asked": ("y = tl.maximum(x / x, 0.0, tl.PropagateNan.ALL)", [1, nan, 1, 1]),
    "a bool argument": ("y = tl.where(flag, 2, 3)\nif flag:\n    y += flag.to(tl.int32)", 3),
    "a float argument is float32": (
        "y = scale * (100 * x).to(tl.float16) + scale.to(tl.int32)",
        [100050 * x + 1000 for x in X],
    ),
    "an argument of 1 is a constant": ("y = -3 * one // 2 + tl.sum(tl.arange(0, one))", -2),
    "unless it is asked not to be": ("y = -3 * kept // 2 + kept.to(tl.int64)", 0),
    "an annotated argument": ("y = wide * 4", 2**32),
    "a cast saturates": (
        "y = (x * 1e10).to(tl.int32)",
        [-(2**31), 0, 2**31 - 1, 2**31 - 1],
    ),
    "a cast truncates": ("y = x.to(tl.int32)", [-1, 0, 0, 2]),
    "e5m2 rounds to even": (
        "y = (x * 0.25 + 1.125).to(tl.float8e5).to(tl.float32)",
        [0.75, 1, 1.25, 1.75],
    ),
    "names from before the launch": (
        "y = named_sum(named_exp(load(x_ptr + i)), 0)",
        sum(map(exp, X)),
    ),
    "a method of an aggregate": ("y = Scaled(x).by(2) / 2", X),
    "tl.math": ("y = tl.math.exp2(tl.math.floor(x)) + tl.math.sqrt(4.0)", [2.25, 3, 3, 6]),
    "libdevice by every path": (
        "y = libdevice.tanh(x) + cuda_libdevice.tanh(x) + tanh(x) + tl.extra.libdevice.tanh(x)\n"
        "y += tl.extra.cuda.libdevice.tanh(x)",
        [5 * tanh(x) for x in X],
    ),
    "libdevice on scalars": ("y = rint(x) + libdevice.pow(2.0, n)", [126, 128, 128, 130]),
    "libdevice's tests": ("y = libdevice.isinf(1 / x) | libdevice.isnan(x)", [0, 1, 0, 0]),
    "one instruction of assembly": (
        'y = tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, '
        "True, 1)",
        [2**x for x in X],
    ),
    "a reduction as a method": ("y = x.reduce(0, plus)", 1.5),
    "a reduction of two blocks": (
        "tile = x[:, None] + i[None, :]\na, b = tl.reduce((tile, tile), -1, both)\ny = a + b",
        [5 * x + 9 for x in X],
    ),
    "a scan": ("y = x.associative_scan(-1, plus) + tl.cumsum(i, 0)", [-1.5, -0.5, 2, 7.5]),
    "a map": ("y = tl.map_elementwise(larger, x, i * 0.75)", [0, 0.75, 1.5, 2.5]),
    "sorting": ("y = tl.sort(x, descending=True) + tl.flip(x, 0)", [5, 1, 0, -3]),
    "places": ("y = tl.argmax(x, 0) + tl.argmin(x, 0, tie_break_left=False)", 3),
    "softmax": (
        "y = tl.softmax(tl.where(i < 2, i, -float('inf')), 0) + tl.log(x * 0 + (i < 3))",
        [1 / (1 + e), e / (1 + e), 0, -inf],
    ),
    "true hints": (
        "tl.assume(n > 0)\nstart = tl.multiple_of((n + 1) * 2, 16)\n"
        "y = tl.max_contiguous(tl.multiple_of(start + i, B), B) + tl.max_constancy(i // 2, 2)",
        [16, 17, 19, 20],
    ),
    "a product adds to its accumulator": (
        "a = tl.full([16, 16], 100.0, tl.float16)\n"
        "y = tl.max(tl.dot(a, a, tl.full([16, 16], 0.5, tl.float32)))",
        160000.5,
    ),
    "a product in float16 overflows": (
        "a = tl.full([16, 16], 100.0, tl.float16)\ny = tl.max(tl.dot(a, a, out_dtype=tl.float16))",
        inf,
    ),
    "atomics": (
        "tl.atomic_max(grid + i // 2, x)\ntl.debug_barrier()\n(grid + i // 2).atomic_add(x)\n"
        "tl.debug_barrier()\ny = tl.load(grid + i)",
        [-1.5, 5.5, 2, 3],
    ),
    "an exchange of floats": (
        "y = tl.atomic_xchg(grid + i, x)\ntl.debug_barrier()\ny += tl.load(grid + i)",
        [-1.5, 1, 2.5, 5.5],
    ),
    "the place of the largest NaN": ("y = tl.argmax(x * float('nan'), 0) * 0 + 1", 1),
    "warps, and launches in a chain": (
        "tl.extra.cuda.gdc_wait()\ny = tl.extra.cuda.num_warps()",
        4,
    ),
    "atomics in bfloat16": (
        "p = grid.to(tl.pointer_type(tl.bfloat16))\ntl.atomic_add(p + i // 2, x.to(tl.bfloat16))\n"
        "tl.debug_barrier()\ny = tl.load(p + i // 2)",
        [-1.5, -1.5, 3, 3],
    ),
    "a descriptor pads": (DESCRIPTOR + "y = tl.sum(d.load([2, 4]), 0)", [20, 21, 0, 0]),
    "the target": ("y = tl.target_info.is_cuda() + 0", 1),
}

POINTER = "p = tl.make_block_ptr(grid, (4, 6), (8, one), (n - 6, 0), (1, B), (1, 0))\n"
BLOCK_POINTERS = {  # which Triton 3.9 has dropped
    "a block pointer": (POINTER + "y = tl.sum(tl.load(p), 0)", [8, 9, 10, 11]),
    "advanced and padded": (
        POINTER + "p = tl.advance(p, (1, B))\n"
        "y = tl.load(p, boundary_check=(0, 1), padding_option='nan').reshape(B)",
        [20, 21, nan, nan],
    ),
    "advanced in a loop, and stored to": (
        POINTER + "for j in range(2):\n    tl.store(p, x[None, :], boundary_check=(1,))\n"
        "    p = p.advance((0, B))\ntl.debug_barrier()\ny = tl.load(grid + 12 + i)",
        [-1.5, 0, 14, 15],
    ),
}


def has_block_pointers():
    from triton.runtime import interpreter

    return hasattr(interpreter, "BlockPointerHandle")


def launcher(body):
    runtime.require()  # as a notebook's first cell does
    source = CELL.format(body=textwrap.indent(body, "    "))
    return define(source, {"__name__": "__main__"})["launch"]


def assert_same(got, expected):
    got, expected = (torch.tensor(x, dtype=torch.float64) for x in (got, expected))
    # A GPU's division and exponentials are good to a few ulps. Whole numbers must be the same ones.
    rtol = 1e-6 * (expected != expected.round()).any().item()
    torch.testing.assert_close(
        got, expected.expand(got.shape), rtol=rtol, atol=1e-6, equal_nan=True
    )


def libdevice_overloads():
    """Each function's name, with the dtypes of its arguments and of its result."""
    from triton.language.extra.cuda import libdevice

    for text in inspect.getsource(libdevice).split("@core.extern\ndef ")[1:]:
        text = re.sub(r'core\.dtype\("(\w+)"\)', r"\1", text)
        for given, result in re.findall(r'\(([\w,\s]+)\):\s*\("__nv_\w+",\s*(\w+)\)', text):
            yield text.partition("(")[0], tuple(re.findall(r"\w+", given)), result


_VALUES = {
    "fp": [
        [0.3, 0.7, 0.9, 1.7, 2.5, 11.3, -0.6, -3.5],
        [1.9, 0.2, -2.3, 3.0, 0.7, -1.1, 0.45, 2.0],
        [0.1, -7.3, 1e-3, 2.2, 0.9, 4.0, -0.35, 1.3],
        [1.0, 2.1, 0.3, -0.4, 5.5, 0.6, 1.7, 0.8],
    ],
    "int": [
        [0, 1, 5, 12345, 2**24 + 1, 2**31 - 1, -7, -(2**30) - 1],
        [3, -9, 77, 2**23 + 5, 1000, 2**31 - 3, -4, 6],
        [0x3210, 0x7654, 0x0123, 0x5140, 7, 0x7777, 0x2631, 1],
    ],
    "order": [[0, 1, 2, 3, 1, 2, 0, 3]] * 2,  # an integer beside a float: an exponent, or an order
}
_DTYPES = {"fp32": "float32", "fp64": "float64"}


def libdevice_arguments(dtypes):
    mixed = len({kind[:2] == "fp" for kind in dtypes}) > 1
    return [
        torch.tensor(
            _VALUES["fp" if kind[:2] == "fp" else "order" if mixed else "int"][place],
            dtype=torch.float64 if kind[:2] == "fp" else torch.int64,
        ).to(getattr(torch, _DTYPES.get(kind, kind)))
        for place, kind in enumerate(dtypes)
    ]


def libdevice_launcher(names, dtypes, result):
    """A function of a device, that gives a row of results for each of these functions."""
    xs = [f"x{place}" for place in range(len(dtypes))]
    loads = ", ".join(f"tl.load({x} + i)" for x in xs)
    stores = (f"tl.store(out + {8 * n} + i, libdevice.{f}({loads}))" for n, f in enumerate(names))
    source = (
        "import triton, triton.language as tl\nfrom triton.language.extra.cuda import libdevice\n"
        f"@triton.jit\ndef kernel(out, {', '.join(xs)}):\n    i = tl.arange(0, 8)\n    "
    ) + "\n    ".join(stores)
    kernel = define(source, {"__name__": "__main__"})["kernel"]
    arguments, dtype = libdevice_arguments(dtypes), getattr(torch, _DTYPES.get(result, result))

    def launch(device):
        out = torch.empty(len(names), 8, dtype=dtype, device=device)
        kernel[(1,)](out, *(x.to(device) for x in arguments), num_warps=1)
        return out.cpu()

    return launch


def libdevice_groups():
    """The names of the functions that have each signature."""
    groups = {}
    for name, dtypes, result in libdevice_overloads():
        groups.setdefault((dtypes, result), []).append(name)
    return groups
