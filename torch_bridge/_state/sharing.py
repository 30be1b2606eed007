"""What ties a module's tensors to each other besides identity: memory, autograd history and hooks.

A converted module has one array for each weight, and nothing else that varies. A plain attribute
that is a view of a weight is therefore made anew from it in each call. Other ties cannot be kept,
and are refused at the moment that they would matter: when a gradient or a write reaches them.
"""

import bisect
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

#: The attribute of a tensor's copy that holds its `Derivation`, or the reason why it cannot train.
DERIVATION, OBSTACLE = "_bridge_derivation", "_bridge_obstacle"


class Derivation(NamedTuple):
    """How a plain attribute came from weights."""

    weights: tuple[Tensor, ...]
    #: The shape, strides and offset of a view of the one weight. None if it was computed.
    view: tuple[tuple[int, ...], tuple[int, ...], int] | None
    has_gradient: bool

    def view_of(self, weight: Tensor) -> Tensor:
        weight = weight if self.has_gradient else weight.detach()
        if self.view is None or self.view == (tuple(weight.shape), weight.stride(), 0):
            return weight.view_as(weight)
        return weight.as_strided(*self.view)


class Obstacle(NamedTuple):
    message: str
    forbids_writes: bool


class Ties:
    """The ties among the tensors of one module. `weights` are its parameters and buffers."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._paths = {id(tensor): path for path, tensor in weights.items()}
        self._dense = sorted(filter(_has_memory, weights.values()), key=Tensor.data_ptr)
        self._sharers: dict[int, Tensor] = {}
        for position, first in enumerate(self._dense):
            stop = bisect.bisect_left(self._dense, _end(first), key=Tensor.data_ptr)
            for second in self._dense[position + 1 : stop]:
                if tie_key(first) != tie_key(second) and _overlap(first, second):
                    self._sharers.update({id(first): second, id(second): first})

    def obstacle(self, weight: Tensor) -> Obstacle | None:
        path = self._paths[id(weight)]
        if (other := self._sharers.get(id(weight))) is not None:
            return Obstacle(
                f"`{path}` shares its memory with `{self._paths[id(other)]}`, but their converted "
                "copies do not, so neither can be trained or changed. Keep one of them, and take "
                "the other from it in `forward`. To part them, give one a `.clone()`.",
                forbids_writes=True,
            )
        if weight._backward_hooks or weight._post_accumulate_grad_hooks:
            return Obstacle(
                f"`{path}` has a hook on its gradient, which JAX would never call. Remove it, and "
                "change the gradient with a `torch.autograd.Function`. `jaxsync.Trainer` runs "
                "those of `register_hook` if it is given a torch optimizer.",
                forbids_writes=False,
            )
        return None

    def derivation(self, tensor: Tensor) -> Derivation | None:
        """For a tensor that is no weight itself."""
        has_gradient = tensor.grad_fn is not None
        for weight in self._dense if _has_memory(tensor) else ():
            if not _overlap(tensor, weight):
                continue
            inside = weight.data_ptr() <= tensor.data_ptr() and _end(tensor) <= _end(weight)
            if tie_key(tensor)[1:] == tie_key(weight)[1:]:
                view = tuple(weight.shape), torch.empty(weight.shape, device="meta").stride(), 0
            elif inside and weight.is_contiguous() and weight.dtype == tensor.dtype:
                offset = (tensor.data_ptr() - weight.data_ptr()) // tensor.element_size()
                view = tuple(tensor.shape), tensor.stride(), offset
            elif tensor.numel() > weight.numel() and not has_gradient:
                return None  # the flat buffer that weights were carved from
            else:
                raise ValueError(
                    f"A tensor of shape {tuple(tensor.shape)} in the module shares memory with "
                    f"`{self._paths[id(weight)]}`. Take it from that weight in `forward`."
                )
            return Derivation((weight,), view, has_gradient)
        weights = tuple(leaf for leaf in _leaves_behind(tensor) if id(leaf) in self._paths)
        return Derivation(weights, None, True) if weights else None


def tie_key(tensor: Tensor) -> tuple[object, ...]:
    """Equal for two weights that become one variable."""
    if not _has_memory(tensor):
        return (id(tensor),)
    kind = isinstance(tensor, torch.nn.Parameter), tensor.requires_grad
    return kind, tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _has_memory(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and tensor.numel() > 0 and not tensor.is_meta and tensor.data_ptr() != 0


def _end(tensor: Tensor) -> int:
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()


def _overlap(a: Tensor, b: Tensor) -> bool:
    if a.data_ptr() >= _end(b) or b.data_ptr() >= _end(a) or a.device != b.device:
        return False
    if (size := a.element_size()) != b.element_size() or (a.is_contiguous() and b.is_contiguous()):
        return True
    # Columns of one matrix lie between each other without touching.
    start = min(a.data_ptr(), b.data_ptr())
    marks = torch.zeros((max(_end(a), _end(b)) - start) // size, dtype=torch.bool)
    first, second = (
        marks.as_strided(x.shape, x.stride(), (x.data_ptr() - start) // size) for x in (a, b)
    )
    first.fill_(True)
    return bool(second.any())


def _leaves_behind(tensor: Tensor) -> Iterator[Tensor]:
    seen, pending = set(), [tensor.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
