"""The name and layout that each variable of an NNX model has in a PyTorch state dict."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from torch_bridge._module import Twin
from torch_bridge._state import Node, join
from torch_bridge._weights.checkpoint_keys import list_keys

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


class AxisOrder(NamedTuple):
    """Torch's array is Flax's with the `flipped` axes reversed, then its axes in this `order`."""

    order: tuple[int, ...]
    flipped: tuple[int, ...] = ()

    def to_torch(self, array: np.ndarray) -> np.ndarray:
        return (np.flip(array, self.flipped) if self.flipped else array).transpose(self.order)

    def to_flax(self, array: np.ndarray) -> np.ndarray:
        array = array.transpose(np.argsort(self.order))
        return np.flip(array, self.flipped) if self.flipped else array


class StateEntry(NamedTuple):
    """The variable of a Flax layer behind one key of a state dict, and how torch lays it out."""

    #: None for what is not loaded, such as the batch counter that Flax's batch norm lacks.
    variable: nnx.Variable | None
    layout: AxisOrder = AxisOrder(())

    @property
    def value(self) -> Any:
        return np.zeros((), np.int64) if self.variable is None else self.variable.get_value()

    @property
    def shape(self) -> tuple[int, ...]:
        """In torch's layout."""
        return tuple(self.value.shape[axis] for axis in self.layout.order)


class TorchEntry(NamedTuple):
    """One key of what a converted module's own `state_dict` gives, hooks and extra state too."""

    twin: Twin
    key: str
    value: Any

    @property
    def shape(self) -> tuple[int, ...] | None:
        return None if self.key.endswith("_extra_state") else getattr(self.value, "shape", None)


Entry = StateEntry | TorchEntry


def require_model(model: object) -> None:
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"`model` must be a flax.nnx.Module, but is a {type(model).__name__}. A trainer's is "
            "`trainer.model`."
        )


def find_entries(
    model: nnx.Module, rename: Rename | None, is_raw: bool = False
) -> dict[str, Entry]:
    """The model's variables by their PyTorch keys. A shared one has a key for each of its paths.

    With `is_raw`, they have their own paths and layouts, as in a trainer's checkpoint.
    """
    found = list(_walk(model, "", (), is_raw))
    own_keys = [key for key, _ in found]
    entries: dict[str, Entry] = {}
    for key, (own_key, entry) in zip(_renamed(own_keys, rename), found, strict=True):
        if _holder(entries.setdefault(key, entry)) is not _holder(entry):
            raise ValueError(
                f"Two variables get the key {key!r}, one of them from {own_key!r}. "
                "Give each a name of its own."
            )
    return entries


def _holder(entry: Entry) -> object:
    return entry.variable if isinstance(entry, StateEntry) else entry.value


def _walk(
    node: object, path: str, parents: tuple[int, ...], is_raw: bool
) -> Iterator[tuple[str, Entry]]:
    # Flax's own traversals visit a shared variable under only one of its paths.
    if id(node) in parents:
        return
    parents = (*parents, id(node))
    if isinstance(node, Node) and not is_raw:
        for key, value in (twin := Twin(node)).root.state_dict(keep_vars=True).items():
            yield join(path, key), TorchEntry(twin, key, value)
    elif _is_wrapper(node):
        yield from _walk(vars(node)["module"], path, parents, is_raw)
    else:
        for name, child in _children(node):
            child_path = join(path, name if is_raw else _torch_name(node, name))
            if is_raw and isinstance(child, jax.Array | np.ndarray | nnx.Cache | nnx.Intermediate):
                yield child_path, StateEntry(None)
            elif not isinstance(child, nnx.Variable):
                yield from _walk(child, child_path, parents, is_raw)
            elif not isinstance(child, _NOT_WEIGHTS) and hasattr(child.get_value(), "shape"):
                layout = (
                    _kernel_layout(node, child_path) if name == "kernel" and not is_raw else None
                )
                yield child_path, StateEntry(child, layout or AxisOrder(tuple(range(child.ndim))))
        if isinstance(node, nnx.BatchNorm) and COUNTER not in vars(node) and not is_raw:
            yield join(path, COUNTER), StateEntry(None)


def unwrapped(model: nnx.Module) -> nnx.Module:
    """The model inside any number of `jaxsync` wrappers."""
    while _is_wrapper(model):
        model = model.module  # type: ignore[attr-defined]
    return model


def _is_wrapper(model: object) -> bool:
    packages = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    is_ours = "jaxsync" in packages and not isinstance(model, Node)
    return is_ours and isinstance(getattr(model, "module", None), nnx.Module)


def _children(node: object) -> list[tuple[str, Any]]:
    if isinstance(node, nnx.Pytree):
        return list(vars(node).items())
    if isinstance(node, Mapping):
        return [(str(key), child) for key, child in node.items()]
    if isinstance(node, list | tuple):
        return [(str(index), child) for index, child in enumerate(node)]
    return []


def _torch_name(layer: object, name: str) -> str:
    names = next((names for kinds, names in _TORCH_NAMES if isinstance(layer, kinds)), {})
    return names.get(name, name)


def _kernel_layout(layer: object, key: str) -> AxisOrder | None:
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
        return AxisOrder((size, size + 1, *window), flipped=window)
    return AxisOrder((size + 1, size, *window))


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
