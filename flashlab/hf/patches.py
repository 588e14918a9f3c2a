"""The two things that transformers' interfaces leave no way to do. Importing this does them.

Neither changes anything for a model that uses another attention.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel, masking_utils

registered: set[str] = set()  # our names

# The functions that make mask functions, of which `masks` can tell the pattern.
_FACTORIES = (
    "and_masks",
    "chunked_causal_mask_function",
    "packed_sequence_mask_function",
    "remap_positions_for_packed_sequence",
    "sliding_window_bidirectional_mask_function",
    "sliding_window_causal_mask_function",
)


def _label_mask_functions() -> None:
    """Have each remember how it was made, since `torch.compile` cannot look into a closure."""
    for name in _FACTORIES:
        if hasattr(masking_utils, name):
            setattr(masking_utils, name, _labelling(name, getattr(masking_utils, name)))


def _labelling(name: str, factory: Callable[..., Any]) -> Callable[..., Any]:
    def make(*args: Any, **kwargs: Any) -> Any:
        function = factory(*args, **kwargs)
        function.made_by = (None, ()) if kwargs else (name, args)
        return function

    return make


def _keep_own_attention() -> None:
    """Under our names, a model that looks its attention class up in a table gets its default.

    SAM and GIT are such models. transformers would let the name through, to a bare KeyError.
    """
    theirs = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(theirs)
    def get_correct_attn_implementation(self: Any, *args: Any, **kwargs: Any) -> str:
        name = theirs(self, *args, **kwargs)
        if name in registered:
            for table in _tables(type(self)):
                table.setdefault(name, table.get("sdpa", table["eager"]))
        return name

    PreTrainedModel.get_correct_attn_implementation = get_correct_attn_implementation


def _tables(model: type) -> list[dict[str, type]]:
    modules = (sys.modules.get(name) for name in {cls.__module__ for cls in model.__mro__})
    values = (x for module in modules if module is not None for x in vars(module).values())
    return [x for x in values if type(x) is dict and isinstance(x.get("eager"), type)]


_label_mask_functions()
_keep_own_attention()
