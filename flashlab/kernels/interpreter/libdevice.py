"""libdevice, NVIDIA's maths library, by the symbols that Triton's own wrappers ask it for.

A function of floats is worked out in float64 and rounded once, so it is at least as accurate as a
GPU's. One that names its rounding mode is exact.
"""

import functools
import math
import operator
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from triton.runtime import interpreter

from flashlab.errors import InterpreterLimit
from flashlab.kernels.interpreter.arithmetic import saturated

Function = Callable[..., Any]


def install() -> None:
    interpreter.InterpreterBuilder.create_extern_elementwise = _extern


def _extern(
    builder: Any, library: str, path: str, symbol: str, args: Any, kind: Any, _: Any
) -> Any:
    dtype = interpreter._get_np_dtype(kind)
    result = call(symbol.removeprefix("__nv_"), dtype, *(x.data for x in args))
    return interpreter.TensorHandle(result, kind.scalar)


def call(name: str, dtype: np.dtype, *args: np.ndarray) -> np.ndarray:
    """The libdevice function `__nv_<name>`, whose result has this dtype."""
    if "_as_" in name:
        return args[0].view(dtype)
    if found := re.fullmatch(r"\w+2(\w+)_r([nzdu])", name):
        return _converted(args[0], found[1], found[2], dtype)
    if found := re.fullmatch(r"[fd]?(add|sub|mul|div|rcp|sqrt|fma)f?_r([nzdu])", name):
        return _rounded(found[1], found[2], dtype, args)
    if name in ("fma", "fmaf"):
        return _rounded("fma", "n", dtype, args)
    if name in _OF_BITS:
        return _OF_BITS[name](*args).astype(dtype)
    if fn := _OF_INTEGERS.get(re.sub(r"^u|^ll|ll$|64", "", name)):
        bits = 8 * args[0].itemsize
        exact = np.frompyfunc(functools.partial(fn, bits), len(args), 1)
        result = exact(*(x.astype(object) for x in args)) % 2 ** (8 * dtype.itemsize)
        return result.astype(f"u{dtype.itemsize}").view(dtype)
    bare = name if name == "fast_powf" else name.removeprefix("fast_")
    if fn := _OF_FLOATS.get(bare) or _OF_FLOATS.get(bare[:-1] if bare[-1] in "fd" else ""):
        result = np.asarray(fn(*(x.astype(np.float64) for x in args)))
        return saturated(result, dtype) if dtype.kind in "iu" else result.astype(dtype)
    raise InterpreterLimit(f"The interpreter has no external function called {name}.")


def _special(name: str) -> Function:
    return lambda x: getattr(torch.special, name)(torch.tensor(x)).numpy()


def _gamma(x: np.ndarray) -> np.ndarray:
    sign = np.where((x < 0) & (np.floor(x) % 2 == 1), -1.0, np.copysign(1, np.where(x == 0, x, 1)))
    return np.where((x < 0) & (x == np.floor(x)), np.nan, sign * np.exp(_special("gammaln")(x)))


def _bessel_j(n: Any, x: np.ndarray) -> np.ndarray:
    """By Bessel's integral. The midpoint rule is exact to rounding once it resolves the waves."""
    points = 64 + int(min(np.nan_to_num(np.abs(x) + np.abs(n), posinf=0).max(), 2**12))
    angles = (np.arange(points) + 0.5) * np.pi / points
    near = np.cos(np.multiply.outer(n, angles) - np.multiply.outer(x, np.sin(angles))).mean(-1)
    far = np.sqrt(2 / (np.pi * np.abs(x))) * np.cos(np.abs(x) - (2 * n + 1) * np.pi / 4)
    far = np.where(np.isinf(x), 0, far * np.sign(x) ** n)
    return np.where(n < 0, np.nan, np.where(np.abs(x) > 2**12, far, near))


def _bessel_y(n: np.ndarray, x: np.ndarray) -> np.ndarray:
    below, here = _special("bessel_y0")(x), _special("bessel_y1")(x)
    result = np.where(n == 0, below, np.nan)
    for order in range(1, int(n.max()) + 1):
        result = np.where(n == order, here, result)
        below, here = here, np.where(np.isinf(here), here, 2 * order / x * here - below)
    return result


def _remainder(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    defined = np.isfinite(x) & (y != 0)
    exact = np.vectorize(math.remainder)(np.where(defined, x, 0), np.where(defined, y, 1))
    return np.where(defined, exact, np.nan)


def _half_away(x: np.ndarray) -> np.ndarray:
    return np.trunc(x) + np.where(np.abs(x - np.trunc(x)) >= 0.5, np.sign(x), 0 * np.sign(x))


def _exponent(x: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(x) & (x != 0), np.frexp(x)[1] - 1, np.log2(np.abs(x)))


def _norm(*sides: np.ndarray) -> np.ndarray:
    return functools.reduce(np.hypot, sides)


def _sinpi(x: np.ndarray) -> np.ndarray:
    return np.sin(np.pi * (x - np.rint(x))) * (1 - 2 * (np.rint(x) % 2))


_IN_NUMPY = (
    "fabs floor ceil trunc rint sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan "
    "sinh cosh tanh hypot fmod copysign signbit isnan isinf isfinite"
)
_OF_FLOATS: dict[str, Function] = {
    **{name: getattr(np, name) for name in _IN_NUMPY.split()},
    **{
        f"a{name}": getattr(np, f"arc{name}")
        for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")
    },
    **{name: _special(name) for name in ("erf", "erfc", "erfcx", "erfinv")},
    **dict.fromkeys(("pow", "powi"), np.power),
    **dict.fromkeys(("nearbyint", "llrint"), np.rint),
    **dict.fromkeys(("round", "llround"), _half_away),
    **dict.fromkeys(("ldexp", "scalbn"), lambda x, n: np.ldexp(x, n.astype(np.int32))),
    **dict.fromkeys(("rsqrt", "frsqrt_rn"), lambda x: 1 / np.sqrt(x)),
    **dict.fromkeys(("norm3d", "norm4d"), _norm),
    **dict.fromkeys(("rhypot", "rnorm3d", "rnorm4d"), lambda *sides: 1 / _norm(*sides)),
    "fast_pow": lambda x, y: np.exp2(y * np.log2(x)),  # and so NaN for any negative x
    "finite": np.isfinite,
    "fdivide": np.divide,
    "rcp64h": np.reciprocal,
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "exp10": lambda x: 10**x,
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "fdim": lambda x, y: np.where(x <= y, 0, x - y),
    "remainder": _remainder,
    "sinpi": _sinpi,
    "cospi": lambda x: _sinpi(np.fmod(x, 2) + 0.5),
    "logb": _exponent,
    "ilogb": lambda x: np.where(np.isnan(x), -np.inf, _exponent(x)),
    "lgamma": _special("gammaln"),
    "tgamma": _gamma,
    "normcdf": lambda x: _special("erfc")(-x / math.sqrt(2)) / 2,
    "normcdfinv": _special("ndtri"),
    "erfcinv": lambda x: -_special("ndtri")(x / 2) / math.sqrt(2),
    "cyl_bessel_i0": _special("i0"),
    "cyl_bessel_i1": _special("i1"),
    "j0": functools.partial(_bessel_j, 0),
    "j1": functools.partial(_bessel_j, 1),
    "jn": _bessel_j,
    "y0": _special("bessel_y0"),
    "y1": _special("bessel_y1"),
    "yn": _bessel_y,
}

# These depend on how their arguments are stored, and so take them as they are.
_OF_BITS: dict[str, Function] = {
    **dict.fromkeys(("nextafter", "nextafterf"), np.nextafter),
    **dict.fromkeys(("mul24", "umul24"), lambda x, y: (x << 8 >> 8) * (y << 8 >> 8)),
    "double2loint": lambda x: x.view(np.int64),
    "double2hiint": lambda x: x.view(np.int64) >> 32,
    "hiloint2double": lambda high, low: (
        high.astype(np.int64) << 32 | low.astype(np.uint32).astype(np.int64)
    ).view(np.float64),
}


def _byte_perm(bits: int, x: int, y: int, selector: int) -> int:
    source = (x % 2**32 + (y % 2**32 << 32)).to_bytes(8, "little")
    return int.from_bytes([source[selector >> 4 * i & 7] for i in range(4)], "little")


# Of the number of bits in the arguments, and then of Python integers. Results wrap round.
_OF_INTEGERS: dict[str, Function] = {
    "abs": lambda bits, x: abs(x),
    "clz": lambda bits, x: bits - (x % 2**bits).bit_length(),
    "popc": lambda bits, x: (x % 2**bits).bit_count(),
    "ffs": lambda bits, x: (x & -x).bit_length(),
    "brev": lambda bits, x: int(f"{x % 2**bits:0{bits}b}"[::-1], 2),
    "mulhi": lambda bits, x, y: x * y >> bits,
    "sad": lambda bits, x, y, z: abs(x - y) + z,
    "hadd": lambda bits, x, y: x + y >> 1,
    "rhadd": lambda bits, x, y: x + y + 1 >> 1,
    "byte_perm": _byte_perm,
}

_TO_WHOLE = {"n": np.rint, "z": np.trunc, "d": np.floor, "u": np.ceil}
_EXACT: dict[str, Function] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "rcp": lambda x: 1 / x,
    "fma": lambda x, y, z: x * y + z,
    "same": lambda x: x,
}


def _converted(x: np.ndarray, target: str, mode: str, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "f":
        return _rounded("same", mode, dtype, [x])
    # Triton calls the unsigned results signed.
    stored = f"{'u' if target.startswith('u') else 'i'}{dtype.itemsize}"
    return saturated(_TO_WHOLE[mode](x), stored).view(dtype)


def _rounded(name: str, mode: str, dtype: np.dtype, args: Any) -> np.ndarray:
    """To the nearest, towards zero, down or up."""
    wide = args if name == "same" else [x.astype(np.float64) for x in args]
    result = (np.sqrt if name == "sqrt" else _EXACT[name])(*wide).astype(dtype)
    if mode == "n" and not (name == "fma" and dtype == np.float64):
        return result
    for at in np.ndindex(result.shape):
        given, near = [x[at].item() for x in args], result[at]
        if np.isnan(near) or not all(map(math.isfinite, given)):
            continue
        if name == "sqrt":
            excess = Fraction(near.item()) ** 2 - Fraction(given[0])
        elif name in ("div", "rcp") and given[-1] == 0:
            continue
        elif np.isinf(near):
            excess = near.item()
        elif mode == "n":
            result[at] = _EXACT[name](*map(Fraction, given))
            continue
        else:
            excess = Fraction(near.item()) - _EXACT[name](*map(Fraction, given))
        down = mode == "d" or (mode == "z" and not np.signbit(near))
        if mode != "n" and (excess > 0 if down else excess < 0):
            result[at] = np.nextafter(near, dtype.type(-np.inf if down else np.inf))
    return result
