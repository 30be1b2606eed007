"""Hugging Face's files often name a model's weights differently from its `state_dict`."""

import functools
import re
import sys
from collections.abc import Callable, Collection
from typing import Any

from flax import nnx

from torch_bridge._state import Node
from torch_bridge._weights.flax_layout import unwrapped


def key_translator(model: nnx.Module, keys: Collection[str]) -> Callable[[str], str | None]:
    """From a file's key to the model's, by the rules of transformers. None for an obsolete key."""
    model = unwrapped(model)
    modeling = sys.modules.get("transformers.modeling_utils")
    source = model._origin.module if isinstance(model, Node) else None
    if modeling is None or not isinstance(source, modeling.PreTrainedModel):
        return lambda key: key
    return functools.partial(_translate, source, keys, _renamer(source))


def _translate(source: Any, keys: Collection[str], rename: Callable, key: str) -> str | None:
    # A file of the base model also serves the model with a head, and the reverse.
    base, renamed = f"{source.base_model_prefix}.", rename(key)
    for candidate in (renamed, base + renamed, renamed.removeprefix(base)):
        if candidate in keys:
            return candidate
    obsolete = [r"(^|\.)position_ids$", *(source._keys_to_ignore_on_load_unexpected or ())]
    return None if any(re.search(pattern, renamed) for pattern in obsolete) else key


def _renamer(source: Any) -> Callable[[str], str]:
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming, rename_source_key
    except ImportError:  # Before version 5, the names were the same.
        return lambda key: key
    rules = get_model_conversion_mapping(source)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters: list[Any] = [rule for rule in rules if not isinstance(rule, WeightRenaming)]

    def rename(key: str) -> str:
        renamed, converter = rename_source_key(key, renamings, converters)
        # A converter changes values as well, so its new name alone would load wrong ones.
        return renamed if converter is None else key

    return rename
