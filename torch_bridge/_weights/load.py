"""Loads PyTorch weights into an NNX model, all of them or none."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx

from torch_bridge._base import to_numpy
from torch_bridge._weights.checkpoint_files import CheckpointError
from torch_bridge._weights.checkpoint_folders import read_checkpoint
from torch_bridge._weights.checkpoint_keys import (
    MAX_LISTED,
    ExpectedKeys,
    find_weights,
    fits,
    list_keys,
    rename_hint,
)
from torch_bridge._weights.checkpoint_transformers import key_translator
from torch_bridge._weights.flax_layout import COUNTER, Rename, StateEntry, find_entries


class IncompatibleKeys(NamedTuple):
    """The model's keys that the checkpoint lacks, and the reverse, as PyTorch reports them."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def load_state_dict(
    model: nnx.Module,
    source: Mapping[str, Any] | str | os.PathLike[str],
    strict: bool = True,
    *,
    rename: Rename | None = None,
) -> IncompatibleKeys:
    """Copies PyTorch weights into `model`, in place. No code in a file is ever run.

    Args:
        model: A converted model, a Flax NNX model written by hand, or a wrapper around either.
            Its variables keep their dtypes and devices.
        source: A mapping, or the path of a `torch.save` or safetensors file, a shard index or a
            Hugging Face folder. The weights may be nested in it, under prefixes such as `module.`.
        strict: Whether missing and unexpected keys are an error.
        rename: From the model's names to PyTorch's: a mapping of paths, such as
            `{"head": "classifier.1"}`, or a function of each key.

    Raises:
        CheckpointError: The file is bad, or does not fit. The model is then left as it was.
    """
    entries = find_entries(model, rename)
    checkpoint, origin = _read(source)
    shapes = {key: entry.shape for key, entry in entries.items() if entry.variable is not None}
    wanted = ExpectedKeys(shapes, _unkept_counters(entries), key_translator(model, shapes))
    match = find_weights(checkpoint, wanted, origin)
    origin += f" at {match.place}" if match.place else ""

    keys = IncompatibleKeys(_missing(entries, match.weights), match.unexpected)
    problems = _describe_keys(keys) if strict else []
    problems += _describe_shapes(match.weights, shapes)
    if problems:
        raise CheckpointError("\n  ".join([f"{origin} does not fit the model.", *problems]))
    try:
        staged = _stage(match.weights, entries)
    except (ValueError, TypeError, OverflowError) as error:
        raise CheckpointError(f"{origin} cannot be loaded. {error}") from error
    for variable, value in staged:
        variable.set_value(value)
    return keys


def _read(source: object) -> tuple[object, str]:
    """The checkpoint, and what to call it in errors."""
    if isinstance(source, Mapping):
        return source, "The checkpoint"
    if isinstance(source, str | os.PathLike):
        return read_checkpoint(Path(source).expanduser()), str(source)
    fix = " Pass its `.state_dict()`." if isinstance(source, torch.nn.Module) else ""
    raise TypeError(f"`source` must be a mapping or a path, but is a {type(source).__name__}.{fix}")


def _unkept_counters(entries: Mapping[str, StateEntry]) -> set[str]:
    """The batch counters of layers that have no use for one: Flax's, and frozen batch norms."""
    layers = (key.removesuffix("running_mean") for key in entries if key.endswith("running_mean"))
    unkept = {key for key, entry in entries.items() if entry.variable is None}
    return unkept | ({layer + COUNTER for layer in layers} - entries.keys())


def _missing(entries: Mapping[str, StateEntry], found: Collection[str]) -> list[str]:
    # One key is enough for tied weights. Old checkpoints have no batch counters.
    filled = {id(entries[key].variable) for key in found}
    return [
        key
        for key, entry in entries.items()
        if id(entry.variable) not in filled and not entry.optional
    ]


def _describe_keys(keys: IncompatibleKeys) -> list[str]:
    missing, unexpected = keys
    lines = [f"Missing keys: {list_keys(missing)}."] if missing else []
    lines += [f"Unexpected keys: {list_keys(unexpected)}."] if unexpected else []
    lines += [rename_hint(missing, unexpected)] if missing and unexpected else []
    return [*lines, "Pass `strict=False` to load the keys that match."] if lines else []


def _describe_shapes(weights: Mapping[str, Any], shapes: Mapping[str, tuple]) -> list[str]:
    lines = [
        f"Size mismatch: {key!r} has shape {tuple(array.shape)}, but the model needs {shapes[key]}."
        for key, array in weights.items()
        if not fits(array, shapes[key])
    ]
    if len(lines) > MAX_LISTED:
        lines[MAX_LISTED:] = [f"{len(lines) - MAX_LISTED} more keys have the wrong shape."]
    fix = "To keep a layer as it is, give it another name with `rename`, and pass `strict=False`."
    return [*lines, fix] if lines else []


def _stage(
    weights: Mapping[str, Any], entries: Mapping[str, StateEntry]
) -> list[tuple[Any, jax.Array]]:
    """Each variable with its new value. All that can fail happens here, before any is set."""
    staged: dict[int, tuple[str, jax.Array]] = {}
    for key, array in weights.items():
        entry = entries[key]
        current = entry.value
        value = entry.layout.to_flax(_cast(array, current.dtype, key).reshape(entry.shape))
        first_key, first = staged.get(id(entry.variable), (None, None))
        if first is None:
            staged[id(entry.variable)] = key, jax.device_put(value, _placement(current))
        elif np.asarray(first).tobytes() != value.tobytes():
            raise ValueError(
                f"The model ties {first_key!r} to {key!r}, but the checkpoint has different values "
                "for them. Untie them in the model, or drop one of the keys."
            )
    return [(entries[key].variable, value) for key, value in staged.values()]


def _cast(array: Any, dtype: np.dtype, key: str) -> np.ndarray:
    """A copy in `dtype`. Floats may be rounded; no value may be lost."""
    if isinstance(array, np.ndarray | np.generic) and array.dtype.kind in "OSUTmM":
        raise TypeError(f"{key!r} has the dtype {array.dtype}, which is not numeric.")
    source = to_numpy(array, repr(key))
    if source.dtype == dtype:
        return source
    if source.dtype.kind == "c" and dtype.kind != "c":
        raise TypeError(f"{key!r} is {source.dtype}, but the model holds {dtype} there.")
    with np.errstate(all="ignore"):
        cast = source.astype(dtype)
    is_rounded = jnp.issubdtype(dtype, jnp.inexact)
    lost = np.isfinite(source) & ~np.isfinite(cast) if is_rounded else cast != source
    if lost.any():
        raise ValueError(
            f"{key!r} holds {source[lost][0]}, which does not fit in the model's {dtype}. "
            "Give the model a wider dtype."
        )
    return cast


def _placement(current: Any) -> jax.sharding.Sharding | None:
    # An array that JAX is free to move must stay so, or `jax.pmap` would refuse it.
    return current.sharding if getattr(current, "committed", False) else None
