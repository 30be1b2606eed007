"""Builds a throwaway torch module in the present state of a converted one."""

import bisect
import random
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from flax import nnx
from jax.typing import DTypeLike

from jaxsync.extend import Flat, in_parallel_call, is_immutable
from torch_bridge._base import (
    autocast_dtype,
    autocast_policy,
    flatten,
    jax_dtype,
    leaves_in,
    reading_no_values,
    to_torch,
    torch_dtype,
)
from torch_bridge._graph import CPU
from torch_bridge._state.copying import DERIVED, Copier, fingerprint
from torch_bridge._state.node import MODULE_INTERNALS, Node, is_editable, join, walk
from torch_bridge._state.sharing import DERIVATION, Derivation
from torch_bridge._state.variables import Frozen

#: The attribute in which a converted module's tensor notes the GPU that its source was on.
GPU = "_converted_from_gpu"
_STREAMS = (Iterator, random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


def device_of(tensor: object) -> torch.device:
    """Where torch had this tensor, or its source. The CPU if this machine lacks that GPU."""
    device = getattr(tensor, GPU, tensor.device) if isinstance(tensor, torch.Tensor) else CPU
    return device if device.type == "cuda" and device.index < torch.cuda.device_count() else CPU


class Weight(NamedTuple):
    """A variable, or an attribute that is a JAX array."""

    holder: nnx.Variable | jax.Array
    path: str
    shape: tuple[int, ...]
    #: Wider than the array's own if the source had 64 bits and x64 is off.
    dtype: torch.dtype

    @property
    def array(self) -> jax.Array:
        return self.holder[...] if isinstance(self.holder, nnx.Variable) else self.holder

    @property
    def is_trained(self) -> bool:
        is_inexact = self.dtype.is_floating_point or self.dtype.is_complex
        return is_inexact and isinstance(self.holder, nnx.Param)


class _WeightIndex(int):
    """Stands for the weight at this position."""


def _holds_jax_arrays(value: object) -> bool:
    return not is_immutable(value) and any(isinstance(x, jax.Array) for x in leaves_in(value))


def _is_plain(value: object) -> bool:
    is_part = isinstance(value, Node | nnx.Variable)
    return not is_part and is_editable(value) and not _holds_jax_arrays(value)


class FlatModel:
    """The nodes and the weights of one or more converted modules, each listed once."""

    @reading_no_values()
    def __init__(self, *roots: Node) -> None:
        walked = list(walk(*roots))
        self.paths = tuple(path for path, _, _ in walked)
        self.nodes = tuple(node for _, node, _ in walked)
        self.contents = tuple(held for _, _, held in walked)
        self.roots = [number for number, path in enumerate(self.paths) if not path]
        origins = [root._origin for root in roots]
        self.axis_name = origins[0].axis_name if origins else "batch"
        self.scratch = frozenset(name for origin in origins for name in origin.scratch)
        self.weights: list[Weight] = []
        #: For each node, the positions in `weights` of those that it holds.
        self.positions: list[dict[str, int]] = []
        #: For each node, its plain values that hold JAX arrays, with a `_WeightIndex` for each.
        self.nested: list[dict[str, Flat]] = []
        tied: dict[int, int] = {}
        for path, node, held in zip(self.paths, self.nodes, self.contents, strict=True):
            self.positions.append({})
            self.nested.append({})
            for name, value in held.items():
                if not isinstance(value, nnx.Variable | jax.Array):
                    if not isinstance(value, Node) and _holds_jax_arrays(value):
                        self.nested[-1][name] = self._add_arrays(value, join(path, name))
                    continue
                if id(value) not in tied or isinstance(value, jax.Array):
                    tied[id(value)] = len(self.weights)
                    array = value[...] if isinstance(value, nnx.Variable) else value
                    dtype = _dtype(node, name, array.dtype)
                    self.weights.append(Weight(value, join(path, name), array.shape, dtype))
                self.positions[-1][name] = tied[id(value)]

    def _add_arrays(self, value: object, path: str) -> Flat:
        flat = flatten(value, path)
        for index, (leaf, leaf_path) in enumerate(zip(flat.leaves, flat.paths, strict=True)):
            if isinstance(leaf, jax.Array):
                flat.leaves[index] = _WeightIndex(len(self.weights))
                self.weights.append(Weight(leaf, leaf_path, leaf.shape, argument_dtype(leaf.dtype)))
        return flat

    def assign(self, values: dict[int, object]) -> None:
        """Puts each value wherever a node has the weight at that position."""
        for node, positions in zip(self.nodes, self.positions, strict=True) if values else ():
            for name in (name for name in positions if positions[name] in values):
                setattr(node, name, values[positions[name]])

    def full_path(self, number: int) -> str:
        """A node's path in the model that was converted, of which its root may be a part."""
        root = self.roots[bisect.bisect(self.roots, number) - 1]
        return join(self.nodes[root]._origin.path, self.paths[number])

    @reading_no_values()
    def device(self, arguments: Iterable[object] = ()) -> torch.device:
        """Where the model's code finds its weights and arguments: on the first GPU among them."""
        sources = (node._origin.module for node in self.nodes)
        tensors = (x for m in sources for x in (*m._parameters.values(), *m._buffers.values()))
        device = next((d for d in map(device_of, (*tensors, *arguments)) if d != CPU), CPU)
        # Torch applies its CPU policy to CPU tensors only.
        return CPU if autocast_dtype() is not None and autocast_policy() == "cpu" else device

    def replicas(self) -> int:
        """The size of the map that the user has put around this call, if any."""
        try:
            return (
                1
                if self.axis_name is None or in_parallel_call()
                else jax.lax.axis_size(self.axis_name)
            )
        except NameError:
            return 1

    def key(self) -> Hashable:
        """All that can set this model's graph apart from another's, short of the inputs."""
        known: dict[int, Hashable] = {}  # many layers may hold one config

        def summarize(value: object) -> Hashable:
            return known.get(id(value)) or known.setdefault(id(value), fingerprint(value))

        numbers = {id(node): number for number, node in enumerate(self.nodes)}
        key: list[Hashable] = [
            (weight.is_trained, weight.shape, weight.dtype) for weight in self.weights
        ]
        for node, held, positions, nested in zip(
            self.nodes, self.contents, self.positions, self.nested, strict=True
        ):
            origin = node._origin
            key += origin.lineage, node.training, *positions.items()
            for name, value in held.items():
                if name in nested:
                    key += name, nested[name].structure, fingerprint(nested[name].leaves)
                elif name not in positions:
                    key += (
                        name,
                        numbers[id(value)] if isinstance(value, Node) else fingerprint(value),
                    )
            key += origin.edits(summarize)
        return (*key, self.replicas())


def _derive(tensor: torch.Tensor, derivation: Derivation) -> torch.Tensor:
    return tensor.clone() if derivation.view is None else derivation.view_of(*derivation.weights)


class Replica:
    """Torch modules of the source's classes, one for each node, around the given tensors."""

    def __init__(
        self,
        flat: FlatModel,
        tensors: list[Any],
        constant: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.clone,
        derive: Callable[[torch.Tensor, Derivation], torch.Tensor] = _derive,
        shares_values: bool = False,
    ) -> None:
        """`constant` copies a plain tensor, and `derive` one that came from the given weights.

        With `shares_values`, lists, configs and generators are the model's own, and not copies.
        """
        self.flat, self.tensors = flat, tensors
        self.modules = [object.__new__(type(node._origin.module)) for node in flat.nodes]

        def rebuild(tensor: torch.Tensor) -> torch.Tensor:
            if (derivation := getattr(tensor, DERIVATION, None)) is not None:
                weights = copier(derivation.weights)
                if all(id(weight) in own for weight in weights):
                    return derive(tensor, derivation._replace(weights=weights))
            return tensor if tensor.is_meta else constant(tensor)

        copier, own = Copier(rebuild), set(map(id, tensors))
        self.copies, copier.shared = copier.memo, _STREAMS if shares_values else ()
        for node, held in zip(flat.nodes, flat.contents, strict=True) if shares_values else ():
            values = vars(node._origin.module) | node._origin.own_attributes | held
            for name in values.keys() - MODULE_INTERNALS - DERIVED - flat.scratch:
                if id(value := values[name]) not in copier.memo and _is_plain(value):
                    copier.memo[id(value)] = value
        with reading_no_values():
            for tensor, weight in zip(tensors, flat.weights, strict=True):
                if weight.is_trained:
                    tensor.requires_grad_()
        for number in range(len(self.modules)):
            self._redirect_references(number, copier)
        by_node = self.by_node = {
            id(node): module for node, module in zip(flat.nodes, self.modules, strict=True)
        }
        for number in range(len(self.modules)):
            self._redirect_references(number, copier)  # again: two nodes may share an origin
            self._fill(number, copier, by_node)

    @property
    def root(self) -> torch.nn.Module:
        return self.modules[0]

    @classmethod
    def with_values(cls, root: Node) -> "Replica":
        flat = FlatModel(root)
        return cls(flat, [to_torch(weight.array).to(weight.dtype) for weight in flat.weights])

    @classmethod
    def without_values(cls, root: Node) -> "Replica":
        flat = FlatModel(root)
        like = [torch.empty(w.shape, dtype=w.dtype, device="meta") for w in flat.weights]
        return cls(flat, like)

    @reading_no_values()
    def flipped(self) -> list[int]:
        """The positions of the parameters that have been frozen or unfrozen."""
        pairs = enumerate(zip(self.flat.weights, self.tensors, strict=True))
        return [
            position
            for position, (weight, tensor) in pairs
            if isinstance(weight.holder, nnx.Param | Frozen)
            and tensor.requires_grad != weight.is_trained
        ]

    def attributes(self) -> list[dict[str, Any]]:
        """For each module, all that it holds but submodules, and torch's own bookkeeping."""
        return [
            {name: value for name, value in vars(module).items() if name not in MODULE_INTERNALS}
            | module._parameters
            | module._buffers
            | {"training": module.training}
            for module in self.modules
        ]

    def _redirect_references(self, number: int, copier: Copier) -> None:
        """Points every reference to the weightless module or its tensors at the replica's."""
        origin = self.flat.nodes[number]._origin
        for source in (*origin.earlier, origin.module):
            copier.memo[id(source)] = self.modules[number]
            for name, position in self.flat.positions[number].items():
                if (placeholder := _placeholder(source, name)) is not None:
                    copier.memo[id(placeholder)] = self.tensors[position]

    def _fill(self, number: int, copier: Copier, by_node: dict[int, torch.nn.Module]) -> None:
        node, module = self.flat.nodes[number], self.modules[number]
        source, positions = node._origin.module, self.flat.positions[number]
        tables: dict[str, dict[str, Any]] = {
            table: {
                name: None
                for name, value in vars(source)[table].items()
                if value is None or name in self.flat.contents[number]
            }
            for table in ("_parameters", "_buffers", "_modules")
        }
        own = vars(source) | node._origin.own_attributes
        plain = {name: copier(value) for name, value in own.items() if name not in tables}
        for name, position in positions.items():
            if (placeholder := _placeholder(source, name)) is not None:
                vars(self.tensors[position]).update(copier(vars(placeholder)))
        for name, value in self.flat.contents[number].items():
            table = next((table for table in tables.values() if name in table), None)
            if isinstance(value, Node):
                plain.pop(name, None)
                tables["_modules"][name] = by_node[id(value)]
            elif (flat := self.flat.nested[number].get(name)) is not None:
                plain[name] = flat.structure.unflatten(
                    self.tensors[x] if type(x) is _WeightIndex else copier(x) for x in flat.leaves
                )
            elif name not in positions:
                (plain if table is None else table)[name] = copier(value)
            else:
                if table is None and isinstance(value, nnx.Variable):
                    plain.pop(name, None)
                    table = tables["_parameters" if isinstance(value, nnx.Param) else "_buffers"]
                (plain if table is None else table)[name] = self.tensors[positions[name]]
        for parameter in tables["_parameters"].values():
            if parameter is not None:
                _mark_as_parameter(parameter)
        vars(module).update(plain, **tables, training=node.training)


#: The replica that torch code is running on, while this thread captures a graph.
captured_replica: ContextVar[Replica | None] = ContextVar("captured_replica", default=None)


def is_being_captured() -> bool:
    return captured_replica.get() is not None


def _mark_as_parameter(tensor: Any) -> None:
    if type(tensor) is torch.Tensor:
        tensor.__class__ = torch.nn.Parameter
    else:
        tensor._is_param = True


def _placeholder(module: torch.nn.Module, name: str) -> torch.Tensor | None:
    return module._parameters.get(name, module._buffers.get(name))


def _dtype(node: Node, name: str, dtype: np.dtype) -> torch.dtype:
    placeholder = _placeholder(node._origin.module, name)
    if placeholder is not None and dtype == jax_dtype(placeholder.dtype):
        return placeholder.dtype
    return argument_dtype(dtype)


def argument_dtype(dtype: DTypeLike) -> torch.dtype:
    """JAX's default integer type becomes torch's, which labels and indices must have."""
    return torch.int64 if dtype == jax_dtype(torch.int64) else torch_dtype(dtype)
