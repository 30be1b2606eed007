"""Finds in a captured graph what torch's autograd would know: which result depends on which input.

One program computes all results, but a single autograd node would not behave like the bare module.
A parameter that only an unused result needs must get no gradient. Results with separate graphs can
each have a `backward()`. And one result may be differentiated with respect to another, as Grad-CAM
and path-length penalties do. So the graph is cut at each result that others are computed from, and
the results are grouped into stages, each of which becomes one node.

Sets of inputs are bit masks.
"""

import dataclasses
import functools
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from torch_bridge._graph import Call, Source, Value, calls_behind, map_nested, overwrite
from torch_bridge.nn._capture import NotCapturable

#: Each stage's backward pass is a program to compile.
MAX_STAGES = 16
_MAX_SIDE_BY_SIDE = 4

_FACTORIES = {"new_zeros", "new_ones", "new_empty", "new_full", "new_empty_strided"}
#: Their backward pass needs none of their float arguments' values.
_SAVE_NOTHING = {"add", "sub", "rsub", "clone", "copy", "cat", "embedding", "index", "index_select"}


class Stage(NamedTuple):
    outputs: tuple[int, ...]
    #: The inputs that its gradients reach. Cuts are numbered after the graph's own inputs.
    sources: int


class Stages(NamedTuple):
    stages: tuple[Stage, ...]
    #: The outputs at which the graph is cut.
    cuts: tuple[int, ...]
    #: For each output, the inputs that its gradients reach, and those whose values they need.
    sources: tuple[int, ...]
    reads: tuple[int, ...]


def bits(mask: int) -> list[int]:
    return [i for i in range(mask.bit_length()) if mask >> i & 1]


def union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


class GradientFlow:
    """For each value behind `outputs`, the inputs that its gradient would reach."""

    def __init__(
        self,
        inputs: Sequence[Value],
        trained: int,
        outputs: Sequence[Value],
        without_gradient: set[Call | None],
    ) -> None:
        self._inputs, self._trained, self._outputs = list(inputs), trained, outputs
        self._without_gradient = without_gradient
        self._detached: set[int] = set()
        self._follow()
        #: What torch would keep for the backward pass without a copy, batch norm aside.
        self.saved = {
            self._origin(value)
            for call in self._carriers
            if _name(call) != "batch_norm"
            for value in _saved(call)
        }

    def _follow(self) -> None:
        self.sources: dict[Value, int] = defaultdict(int)
        self._reads: dict[Value, int] = defaultdict(int)
        #: The value that each one is a view or a cast of.
        self._origins: dict[Value, Value] = {}
        own = {value: 1 << i for i, value in enumerate(self._inputs)}
        self.sources.update((value, bit & self._trained) for value, bit in own.items())
        #: The calls that gradients pass through, with the values that they go on to.
        self._carriers: dict[Call, list[Value]] = {}
        for call in calls_behind(self._outputs, own.__contains__):
            results = _results(call)
            if getattr(call.op, "is_view", False) or _name(call) in ("_to_copy", "cast"):
                self._origins.update(dict.fromkeys(results, self._origin(call.inputs[0])))
            carriers = [value for value in self._differentiated(call) if self.sources[value]]
            results = [value for value in results if _is_inexact(value.dtype)]
            if not (carriers and results):
                continue
            self._carriers[call] = carriers
            sources = union(self.sources[value] for value in carriers)
            reads = union(self._reads[value] for value in carriers)
            reads |= union(own.get(self._origin(value), 0) for value in _saved(call))
            for value in results[:1] if _name(call) == "batch_norm" else results:
                self.sources[value], self._reads[value] = sources, reads

    def _origin(self, value: Value) -> Value:
        return self._origins.get(value, value)

    def _differentiated(self, call: Call) -> list[Value]:
        name = _name(call)
        if call.stops_gradient or name.endswith("_like") or name in _FACTORIES:
            return []
        if call.op is overwrite or name.endswith("_as"):
            return call.inputs[:1]
        if name == "batch_norm" and call in self._without_gradient:
            return []
        return call.inputs

    def detach_output(self, index: int) -> None:
        """Leaves out of all stages an output that autograd is not to see."""
        self._detached.add(index)

    def cut(self) -> tuple[Stages, list[Value]]:
        """Edits the graph. Returns its stages, and a new input for each cut.

        What reads a cut result now has that result's value, and the new input's gradient.
        """
        cuts, handles = [], []
        for index, output in enumerate(self._outputs):
            readers = [call for call, carriers in self._carriers.items() if output in carriers]
            is_activation = output.sources & (Source.ARGUMENT | Source.RANDOM)
            is_first = index not in self._detached and output not in self._outputs[:index]
            if readers and is_activation and output.call and is_first:
                cuts.append(index)
                handles.append(_cut(output, output.call, readers))
        first = len(self._inputs)
        self._trained |= (1 << len(cuts)) - 1 << first
        self._inputs += handles
        self._follow()
        sources = tuple(
            0 if i in self._detached else self.sources[x] for i, x in enumerate(self._outputs)
        )

        @functools.cache
        def depth(index: int) -> int:
            return max((depth(cuts[i]) + 1 for i in bits(sources[index] >> first)), default=0)

        levels = defaultdict(list)
        if len(cuts) <= MAX_STAGES * _MAX_SIDE_BY_SIDE:
            for index in (index for index, mask in enumerate(sources) if mask):
                levels[depth(index)].append(index)
        groups = [group for level in sorted(levels) for group in self._connected(levels[level])]
        if len(groups) > MAX_STAGES or (cuts and not groups):
            raise NotCapturable(f"more than {MAX_STAGES} of its results build on each other")
        stages = (Stage(tuple(group), union(sources[i] for i in group)) for group in groups)
        reads = tuple(self._reads[output] for output in self._outputs)
        return Stages(tuple(stages), tuple(cuts), sources, reads), handles

    def _connected(self, indices: list[int]) -> list[list[int]]:
        """Groups the outputs whose backward passes share a call."""
        users: dict[Value, int] = defaultdict(int)
        for index in indices:
            users[self._outputs[index]] |= 1 << index
        shared = {1 << index for index in indices}
        for call, carriers in reversed(self._carriers.items()):
            shared.add(mask := union(users[value] for value in _results(call)))
            for value in carriers:
                users[value] |= mask
        groups: list[int] = []
        for mask in shared - {0}:
            joined = union([mask, *(group for group in groups if group & mask)])
            groups = [*(group for group in groups if not group & mask), joined]
        return [indices] if len(groups) > _MAX_SIDE_BY_SIDE else sorted(map(bits, groups))


def _cut(value: Value, maker: Call, readers: list[Call]) -> Value:
    handle = Value(value.shape, value.dtype, value.sources)
    operands = handle, value
    call = dataclasses.replace(
        maker, op=overwrite, args=operands, kwargs={}, inputs=list(operands), stops_gradient=False
    )
    call.order += 0.5  # type: ignore[assignment]
    call.results = Value(value.shape, value.dtype, value.sources, call)
    for reader in readers:
        reader.args, reader.kwargs, reader.inputs = map_nested(
            Value,
            lambda x: call.results if x is value else x,
            (reader.args, reader.kwargs, reader.inputs),
        )
    return handle


def _saved(call: Call) -> list[Value]:
    is_operator = isinstance(call.op, torch._ops.OpOverload)
    if is_operator and not (call.op.is_view or _name(call) in _SAVE_NOTHING):
        return call.inputs
    return call.inputs if _name(call) == "batch_norm" else []


def _results(call: Call) -> list[Value]:
    found: list[Value] = []
    map_nested(Value, found.append, call.results)
    return found


def _name(call: Call) -> str:
    return call.op.__name__.partition(".")[0]


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex
