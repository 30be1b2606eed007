"""The name and layout that each variable of an NNX model has in a PyTorch state dict."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from flax import nnx

from torch_bridge._base import to_torch
from torch_bridge._state import Node, join
from torch_bridge._weights.checkpoint_keys import list_keys
from torch_bridge._weights.export import is_wrapper, state_entries

Rename = Mapping[str, str] | Callable[[str], str]

COUNTER = "num_batches_tracked"
_NORMS = (nnx.BatchNorm, nnx.GroupNorm, nnx.InstanceNorm, nnx.LayerNorm, nnx.RMSNorm)
_TORCH_NAMES = [
    ((nnx.Linear, nnx.Conv, nnx.ConvTranspose), {"kernel": "weight"}),
    ((nnx.Embed,), {"embedding": "weight"}),
    (_NORMS, {"scale": "weight", "mean": "running_mean", "var": "running_var"}),
    ((nnx.Sequential,), {"layers": ""}),
]
_NOT_WEIGHTS = (nnx.RngState, nnx.Intermediate, nnx.Cache, nnx.Perturbation)


class Layout(NamedTuple):
    """Torch's array is Flax's with the `flipped` axes reversed, then its axes in this `order`."""

    order: tuple[int, ...]
    flipped: tuple[int, ...] = ()

    def to_torch(self, array: np.ndarray) -> np.ndarray:
        return (np.flip(array, self.flipped) if self.flipped else array).transpose(self.order)

    def to_flax(self, array: np.ndarray) -> np.ndarray:
        array = array.transpose(np.argsort(self.order))
        return np.flip(array, self.flipped) if self.flipped else array


class Slot(NamedTuple):
    """What stands behind one key."""

    #: None for the batch counter, which Flax's batch norm does not keep.
    variable: nnx.Variable | None
    layout: Layout = Layout(())
    #: To export with, if not the variable's own.
    dtype: torch.dtype | None = None
    #: Whether a checkpoint may lack it.
    optional: bool = False

    @property
    def value(self) -> Any:
        return np.zeros((), np.int64) if self.variable is None else self.variable.get_value()

    @property
    def shape(self) -> tuple[int, ...]:
        """In torch's layout."""
        return tuple(self.value.shape[axis] for axis in self.layout.order)


def export_state(model: nnx.Module, rename: Rename | None = None) -> dict[str, torch.Tensor]:
    """The state dict of the PyTorch model that has the same layers at the same paths."""
    slots = find_slots(model, rename)
    tensors: dict[Any, torch.Tensor] = {}
    state = OrderedDict()
    for key, slot in slots.items():
        tie = (key if slot.variable is None else id(slot.variable), slot.layout)
        if tie not in tensors:
            tensor = to_torch(slot.layout.to_torch(np.asarray(slot.value)))
            tensors[tie] = tensor.to(slot.dtype or tensor.dtype)
        state[key] = tensors[tie]
    return state


def find_slots(model: nnx.Module, rename: Rename | None = None) -> dict[str, Slot]:
    """The model's variables by their PyTorch keys. A shared one has a key for each of its paths."""
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"`model` must be a flax.nnx.Module, but is a {type(model).__name__}. For a torch "
            "module, pass `torch_bridge.convert(module)`; for a trainer, `trainer.model`."
        )
    found = list(_walk(model, "", ()))
    own_keys = [key for key, _ in found]
    slots: dict[str, Slot] = {}
    for key, (own_key, slot) in zip(_renamed(own_keys, rename), found, strict=True):
        if slots.setdefault(key, slot).variable is not slot.variable:
            raise ValueError(
                f"Two variables get the key {key!r}, one of them from {own_key!r}. "
                "Give each a name of its own."
            )
    return slots


def _walk(node: Any, path: str, parents: tuple[int, ...]) -> Iterator[tuple[str, Slot]]:
    # Flax's own traversals visit a shared variable under only one of its paths.
    if id(node) in parents:
        return
    parents = (*parents, id(node))
    if isinstance(node, Node):
        for key, entry in state_entries(node).items():
            yield _slot(join(path, key), entry.variable, dtype=entry.dtype)
    elif is_wrapper(node):
        yield from _walk(node.module, path, parents)
    else:
        for name, child in _children(node):
            child_path = join(path, _torch_name(node, name))
            if not isinstance(child, nnx.Variable):
                yield from _walk(child, child_path, parents)
            elif not isinstance(child, _NOT_WEIGHTS) and hasattr(child.get_value(), "shape"):
                layout = _kernel_layout(node, child_path) if name == "kernel" else None
                yield _slot(child_path, child, layout)
        if isinstance(node, nnx.BatchNorm) and COUNTER not in vars(node):
            yield join(path, COUNTER), Slot(None, optional=True)


def _slot(
    key: str, variable: nnx.Variable, layout: Layout | None = None, dtype: torch.dtype | None = None
) -> tuple[str, Slot]:
    is_counter = key.rpartition(".")[2] == COUNTER
    layout = layout or Layout(tuple(range(len(variable.shape))))
    return key, Slot(variable, layout, dtype or (torch.int64 if is_counter else None), is_counter)


def _children(node: Any) -> list[tuple[str, Any]]:
    if isinstance(node, nnx.Pytree):
        return list(vars(node).items())
    if isinstance(node, Mapping):
        return [(str(key), child) for key, child in node.items()]
    if isinstance(node, list | tuple):
        return [(str(index), child) for index, child in enumerate(node)]
    return []


def _torch_name(layer: Any, name: str) -> str:
    names = next((names for kinds, names in _TORCH_NAMES if isinstance(layer, kinds)), {})
    return names.get(name, name)


def _kernel_layout(layer: Any, key: str) -> Layout | None:
    if not isinstance(layer, nnx.Linear | nnx.Conv | nnx.ConvTranspose):
        return None
    size = 0 if isinstance(layer, nnx.Linear) else len(layer.kernel_size)
    if len(layer.kernel.shape) != size + 2:
        raise ValueError(
            f"{key!r} has shape {layer.kernel.shape}, a stack of layers as `nnx.vmap` builds, "
            "which PyTorch has no key for. Keep the layers in an `nnx.List`."
        )
    window = tuple(range(size))
    # Torch's transposed convolution is a convolution's gradient; Flax's only with that option.
    if isinstance(layer, nnx.ConvTranspose) and not layer.transpose_kernel:
        return Layout((size, size + 1, *window), flipped=window)
    return Layout((size + 1, size, *window))


def _renamed(keys: list[str], rename: Rename | None) -> list[str]:
    if rename is None:
        return keys
    if isinstance(rename, Mapping):
        return _with_paths_replaced(keys, rename)
    if not callable(rename):
        raise TypeError(f"`rename` must be a mapping or a function, but is {rename!r}.")
    renamed = [rename(key) for key in keys]
    for key, new in zip(keys, renamed, strict=True):
        if not isinstance(new, str):
            raise TypeError(f"`rename` must return a key, but gave {new!r} for {key!r}.")
    return renamed


def _with_paths_replaced(keys: list[str], rename: Mapping[str, str]) -> list[str]:
    if not all(isinstance(path, str) for entry in rename.items() for path in entry):
        raise TypeError(f"`rename` must map strings to strings, but is {rename!r}.")
    paths = {old.strip("."): new.strip(".") for old, new in rename.items()}
    unused = dict.fromkeys(paths)
    renamed = []
    for key in keys:
        parts = key.split(".")
        prefixes = (".".join(parts[:count]) for count in range(len(parts) + 1))
        matching = [prefix for prefix in prefixes if prefix in paths]
        for prefix in matching:
            unused.pop(prefix, None)
        longest = matching[-1] if matching else ""
        renamed.append(join(paths.get(longest, ""), key.removeprefix(longest).removeprefix(".")))
    if unused:
        raise ValueError(
            f"`rename` names {list_keys(unused)}, which the model does not have. It maps the "
            f"model's paths to PyTorch's, and the model has {list_keys(keys)}."
        )
    return renamed
