"""Loads PyTorch weights into an NNX model, all of them or none."""

import contextlib
import os
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx

import jaxsync
from jaxsync.extend import keeps_current_gpu, stored_weights
from torch_bridge._base import jax_dtype, leaves_in, to_numpy, to_torch
from torch_bridge._module import Twin, convert
from torch_bridge._weights.checkpoint_files import CheckpointError, Skipped
from torch_bridge._weights.checkpoint_folders import read_checkpoint
from torch_bridge._weights.checkpoint_keys import (
    MAX_LISTED,
    ExpectedKeys,
    Match,
    find_weights,
    fits,
    list_keys,
    plain_spelling,
    rename_hint,
)
from torch_bridge._weights.checkpoint_transformers import key_translator
from torch_bridge._weights.export import state_dict
from torch_bridge._weights.flax_layout import (
    COUNTER,
    Entry,
    Rename,
    StateEntry,
    TorchEntry,
    find_entries,
    require_model,
    unwrapped,
)


class IncompatibleKeys(NamedTuple):
    """The model's keys that the checkpoint lacks, and the reverse, as PyTorch reports them."""

    missing_keys: list[str]
    unexpected_keys: list[str]


@keeps_current_gpu
def load_state_dict(
    model: nnx.Module | torch.nn.Module,
    source: Mapping[str, Any] | str | os.PathLike[str],
    strict: bool = True,
    *,
    rename: Rename | None = None,
    ema: bool = False,
) -> IncompatibleKeys:
    """Copies PyTorch's weights, or a trainer's, into `model`. No code in a file is ever run.

    A converted module loads as its source would, with its hooks and its extra state.

    Args:
        model: A converted model, a Flax NNX model written by hand, a wrapper around either, or a
            torch module. Its variables keep their dtypes and devices.
        source: A mapping, or the path of a `torch.save` or safetensors file, a shard index or a
            Hugging Face folder. The weights may be nested in it, under prefixes such as `module.`.
            Or a checkpoint of `jaxsync.Trainer`, or a run's directory, whose newest is taken.
        strict: Whether missing and unexpected keys are an error.
        rename: From the model's names to PyTorch's: a mapping of paths, such as
            `{"head": "classifier.1"}`, or a function of each key.
        ema: Whether to take the moving average of a trainer's checkpoint in place of its weights.

    Raises:
        CheckpointError: The file is bad, or does not fit. The model is then left as it was.
    """
    if isinstance(model, torch.nn.Module) and not isinstance(model, nnx.Module):
        if isinstance(source, Mapping):
            raise TypeError(
                "`model` is a torch module, which loads a mapping by its own `load_state_dict`. "
                "Pass a path, or `torch_bridge.convert(model)`."
            )
        with jax.enable_x64(True):  # so that no value is rounded on the way
            keys = load_state_dict(copy := convert(model), source, strict, rename=rename, ema=ema)
            model.load_state_dict(state_dict(copy))
        return keys
    require_model(model)
    stored = _read_run(source, model, ema)
    entries = find_entries(model, rename, is_raw=stored is not None)
    checkpoint, origin = _read(source) if stored is None else (stored, str(source))
    shapes = {key: entry.shape for key, entry in entries.items() if _is_kept(entry)}
    layers = (key.removesuffix("running_mean") for key in entries if key.endswith("running_mean"))
    unkept = {*entries, *(layer + COUNTER for layer in layers)} - shapes.keys()
    wanted = ExpectedKeys(shapes, unkept, key_translator(model, {*shapes, *unkept}))
    match = find_weights(checkpoint, wanted, origin)
    origin += f" at {match.place}" if match.place else ""

    loading = _Loading(entries, match)
    try:
        keys = loading.stage()
    except (ValueError, TypeError, OverflowError, RuntimeError, KeyError) as error:
        raise CheckpointError(f"{origin} cannot be loaded. {error}") from error
    if not match.weights and len(keys.unexpected_keys) == len(match.unexpected):
        raise CheckpointError(
            f"{origin} has no key that matches the model. It has {list_keys(match.unexpected)}; "
            f"the model has {list_keys(shapes)}. {rename_hint(shapes, match.unexpected)}"
        )
    if problems := (_describe_keys(keys) if strict else []) + _describe_shapes(loading.misfits):
        raise CheckpointError("\n  ".join([f"{origin} does not fit the model.", *problems]))
    loading.commit()
    return keys


def _is_kept(entry: Entry) -> bool:
    """Flax's batch norm has no use for a batch counter, and nor has a frozen one in torch."""
    return isinstance(entry, TorchEntry) or entry.variable is not None


class _Loading:
    """All that can fail happens in `stage`, on copies. Only `commit` changes the model."""

    def __init__(self, entries: Mapping[str, Entry], match: Match) -> None:
        self._entries, self._match = entries, match
        self._twins = {id(e.twin): e.twin for e in entries.values() if isinstance(e, TorchEntry)}
        #: The keys that have the wrong shape, with theirs and the model's.
        self.misfits: list[tuple[str, tuple[int, ...], tuple[int, ...]]] = []
        #: The first key that each variable or tensor was given, and its array, by its id.
        self._given: dict[int, tuple[str, Any]] = {}
        self._staged: list[tuple[Any, jax.Array]] = []

    def stage(self) -> IncompatibleKeys:
        unexpected = dict(self._match.unexpected)
        flax = {key: x for key, x in self._entries.items() if isinstance(x, StateEntry)}
        for key in filter(self._match.weights.__contains__, flax):
            entry, old = flax[key], flax[key].value
            value = self._checked(
                key, self._match.weights[key], entry.variable, entry.shape, old.dtype
            )
            if value is not None:
                # An array that JAX is free to move must stay so, or `jax.pmap` would refuse it.
                place = old.sharding if getattr(old, "committed", False) else None
                self._staged.append(
                    (entry.variable, jax.device_put(entry.layout.to_flax(value), place))
                )
        # One key is enough for tied weights. Old checkpoints have no batch counters.
        missing = [
            key
            for key, entry in flax.items()
            if entry.variable is not None and id(entry.variable) not in self._given
        ]
        for twin in self._twins.values():
            missing += self._load_in_torch(twin, unexpected)
        missing = [key for key in missing if key.rpartition(".")[2] != COUNTER]
        return IncompatibleKeys(missing, list(unexpected))

    def commit(self) -> None:
        for twin in self._twins.values():
            twin.push()
        for variable, value in self._staged:
            variable.set_value(value)

    def _load_in_torch(self, twin: Twin, unexpected: dict[str, Any]) -> list[str]:
        """Gives the missing keys. Takes from `unexpected` those that a hook has dealt with."""
        own = {
            k: e for k, e in self._entries.items() if isinstance(e, TorchEntry) and e.twin is twin
        }
        names = {entry.key: key for key, entry in own.items()}  # from the twin's to the file's
        paths = _paths_of_modules(names)
        for key in unexpected:
            path = max((path for path in paths if key.startswith(path)), key=len, default=None)
            if path is not None:
                names.setdefault(paths[path] + key.removeprefix(path), key)
        arrays = unexpected | self._match.weights
        state: Any = OrderedDict(
            (x, _in_torch(k, arrays[k])) for x, k in names.items() if k in arrays
        )
        versions = {ours: self._match.metadata.get(plain_spelling(x)) for x, ours in paths.items()}
        state._metadata = {path[:-1]: dict(found) for path, found in versions.items() if found}

        variables = twin.converted()

        def check(module: torch.nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
            """The last hook of each module, which sees what torch is about to copy."""
            for name, tensor in (module._parameters | module._buffers).items():
                if (
                    tensor is not None
                    and id(tensor) in variables
                    and (key := prefix + name) in state
                ):
                    like = tuple(tensor.shape), jax_dtype(tensor.dtype)
                    if self._checked(names.get(key, key), state[key], tensor, *like) is None:
                        state[key] = tensor

        with contextlib.ExitStack() as hooks:
            for module in twin.root.modules():
                hooks.enter_context(module.register_load_state_dict_pre_hook(check))
            missing, left = twin.root.load_state_dict(state, strict=False) or ((), ())
        for name in state.keys() - set(left):
            unexpected.pop(names[name], None)
        unexpected.update(dict.fromkeys(names.get(name, name) for name in left))
        filled = {entry.key for entry in own.values() if id(entry.value) in self._given}
        return [names.get(name, name) for name in missing if name not in filled]

    def _checked(
        self, key: str, array: Any, holder: object, shape: tuple[int, ...], dtype: np.dtype
    ) -> np.ndarray | None:
        """The value for one variable, or None if it has the wrong shape."""
        first_key, first = self._given.setdefault(id(holder), (key, array))
        if not fits(array, shape):
            self.misfits.append((key, tuple(array.shape), shape))
            return None
        value = _cast(array, dtype, key).reshape(shape)
        if first is not array and _cast(first, dtype, first_key).tobytes() != value.tobytes():
            raise ValueError(
                f"The model ties {first_key!r} to {key!r}, but the checkpoint has different values "
                "for them. Untie them in the model, or drop one of the keys."
            )
        return value


def _paths_of_modules(names: Mapping[str, str]) -> dict[str, str]:
    """From a module's prefix in the file to the twin's, as far as the keys of its weights show.

    Examples:
        >>> _paths_of_modules({"fc.weight": "encoder.head.weight"})
        {'encoder.head.': 'fc.', 'encoder.': ''}
    """
    paths: dict[str, str] = {}
    for ours, theirs in names.items():
        for pair in zip(_prefixes(theirs), _prefixes(ours), strict=False):
            paths.setdefault(*pair)
    return paths


def _prefixes(key: str) -> list[str]:
    return [key[:end] for end in range(len(key), -1, -1) if not end or key[end - 1] == "."]


def _in_torch(key: str, value: object) -> object:
    if any(isinstance(leaf, Skipped) for leaf in leaves_in(value)):
        raise ValueError(
            f"{key!r} holds a NumPy value or another object that is not built when a file is read. "
            "If you trust the file, pass `torch.load(path, weights_only=False)`."
        )
    if key.endswith("_extra_state") or isinstance(value, torch.Tensor):
        return value
    return to_torch(_numeric(value, key))


def _read_run(source: object, model: nnx.Module, ema: bool) -> dict[str, Any] | None:
    """None if `source` is not a trainer's checkpoint."""
    is_path, model = isinstance(source, str | os.PathLike), unwrapped(model)
    try:
        stored = stored_weights(Path(source).expanduser(), model, ema) if is_path else None  # type: ignore[arg-type]
    except jaxsync.CheckpointError as error:
        raise CheckpointError(str(error)) from error
    if stored is None and ema:
        raise ValueError(
            "`ema=True` is for a checkpoint of `jaxsync.Trainer`, and `source` is none."
        )
    return stored


def _read(source: object) -> tuple[object, str]:
    """The checkpoint, and what to call it in errors."""
    if isinstance(source, Mapping):
        return source, "The checkpoint"
    if isinstance(source, str | os.PathLike):
        return read_checkpoint(Path(source).expanduser()), str(source)
    fix = " Pass its `.state_dict()`." if isinstance(source, torch.nn.Module) else ""
    raise TypeError(f"`source` must be a mapping or a path, but is a {type(source).__name__}.{fix}")


def _describe_keys(keys: IncompatibleKeys) -> list[str]:
    missing, unexpected = keys
    lines = [f"Missing keys: {list_keys(missing)}."] if missing else []
    lines += [f"Unexpected keys: {list_keys(unexpected)}."] if unexpected else []
    lines += [rename_hint(missing, unexpected)] if missing and unexpected else []
    return [*lines, "Pass `strict=False` to load the keys that match."] if lines else []


def _describe_shapes(misfits: list[tuple[str, tuple[int, ...], tuple[int, ...]]]) -> list[str]:
    lines = [
        f"Size mismatch: {key!r} has shape {theirs}, but the model needs {ours}."
        for key, theirs, ours in misfits
    ]
    if len(lines) > MAX_LISTED:
        lines[MAX_LISTED:] = [f"{len(lines) - MAX_LISTED} more keys have the wrong shape."]
    fix = "To keep a layer as it is, give it another name with `rename`, and pass `strict=False`."
    return [*lines, fix] if lines else []


def _numeric(array: Any, key: str) -> Any:
    if isinstance(array, np.ndarray | np.generic) and array.dtype.kind in "OSUTmM":
        raise TypeError(f"{key!r} has the dtype {array.dtype}, which is not numeric.")
    return array


def _cast(array: Any, dtype: np.dtype, key: str) -> np.ndarray:
    """A copy in `dtype`. Floats may be rounded; no value may be lost."""
    source = to_numpy(_numeric(array, key), repr(key))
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
