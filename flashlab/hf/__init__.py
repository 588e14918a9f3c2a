"""`flashlab.hf`: run a Hugging Face transformers model on flashlab's attention, or on your own."""

import functools
import importlib.util
import itertools
import re
from collections.abc import Callable
from typing import Any

from torch import Tensor

from flashlab.attention.arguments import BACKENDS, prepare
from flashlab.attention.flash import attend_any_dims
from flashlab.attention.operator import repeatable
from flashlab.errors import PlainError
from flashlab.hf.own import OwnAttention

__all__ = ["register"]

OLDEST = (5, 17)

# transformers treats a name that holds one of these as one of its own implementations.
_RESERVED = re.compile("flash|sdpa|flex_attention|eager|paged")
_registered: dict[str, Callable[..., Any] | None] = {}


class TransformersMissing(PlainError, ImportError):
    """transformers is not installed, or is too old."""


def register(
    attend: Callable[..., Any] | None = None, *, name: str | None = None, backend: str = "auto"
) -> str:
    """Make an attention known to transformers, and return the name to ask for it by.

        model = AutoModel.from_pretrained(..., attn_implementation=flashlab.hf.register())
        model.set_attn_implementation(flashlab.hf.register(my_attention))

    Results are eager attention's, except at a token that sees nothing, such as left padding.
    Packed documents are kept apart, as under flash_attention_2.

    Args:
        attend: None for `flashlab.flash_attention`. Or your own `attend(q, k, v, causal)`, which
            returns `o` or `(o, lse)`, or an autograd Function with that `apply`. It may also take
            `block_q` and `block_k`. It gets contiguous `(batch, heads, length, head_dim)` tensors
            with equal numbers of heads and no padding, scales by `head_dim ** -0.5`, and when
            causal lines the last query up with the last key. A model that needs more raises.
        name: replaces whatever was registered under it, in models that already use it too.
            By default each function and each backend has a name of its own.
        backend: `flash_attention`'s, when `attend` is None.
    """
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, got {backend!r}")
    if attend is not None and backend != "auto":
        raise ValueError(
            f"give attend or backend={backend!r}, not both: attend replaces the backend"
        )
    if name is not None:
        _check_name(name)
    run: Callable[..., Any]
    if attend is None:
        run = functools.partial(_heads_inside, backend=backend)
        name = name or ("tiled" if backend == "auto" else f"tiled_{backend}")
    else:
        run = OwnAttention(attend)
        name = name or _own_name(attend)

    _check_transformers()
    from transformers import AttentionInterface, AttentionMaskInterface

    from flashlab.hf import attention, masks, patches

    AttentionInterface.register(name, functools.partial(attention.forward, run))
    AttentionMaskInterface.register(name, masks.describe)  # without one, padding is dropped
    patches.registered.add(name)
    _registered[name] = attend
    return name


@repeatable
def _heads_inside(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """`flash_attention`, with its results laid out as transformers wants, to save a copy."""
    return attend_any_dims(*prepare(q, k, v, **options, heads_inside=True))[0]


def _own_name(attend: Callable[..., Any]) -> str:
    """The one that it already has, or a free one. Two functions may have the same `__name__`."""
    names = (f"own_{n}" for n in itertools.count(1))
    return next(name for name in names if _registered.get(name, attend) == attend)


def _check_name(name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"name must be a string or None, got {type(name).__name__}")
    if not re.fullmatch(r"[\w.-]+", name):
        raise ValueError(f"name must be made of letters, digits, '_', '-' and '.', got {name!r}")
    if word := _RESERVED.search(name):
        raise ValueError(
            f"name must not contain {word[0]!r}, or transformers takes {name!r} for one of its "
            "own implementations"
        )


def _check_transformers() -> None:
    needed = "transformers>=" + ".".join(map(str, OLDEST))
    advice = f'flashlab.hf needs {needed}, and %s. Run: pip install "{needed}"'
    if importlib.util.find_spec("transformers") is None:
        raise TransformersMissing(advice % "it is not installed")
    from transformers import __version__

    if tuple(map(int, re.findall(r"\d+", __version__)[:2])) < OLDEST:
        raise TransformersMissing(advice % f"this is {__version__}")
