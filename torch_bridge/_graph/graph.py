"""The captured graph: calls of operators on immutable values.

Equal calls are stored once, so two values are the same object exactly when they are computed in
the same way. That is how capture tells whether two runs of a module did the same thing.
"""

import collections
import enum
import hashlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from torch_bridge._base import CallSite, float32_precision

T = TypeVar("T")
#: An operator's arguments, whose types only its schema knows.
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
CPU = torch.device("cpu")


class Source(enum.IntFlag):
    """What a value is computed from. With none of these it is a constant."""

    ARGUMENT = 1
    STATE = 2
    RANDOM = 4
    COTANGENT = 8
    #: A parameter, by a route that gradients take: torch's `requires_grad`.
    PARAMETER = 16


@dataclass(eq=False, repr=False, slots=True)
class Value:
    shape: tuple[int, ...]
    dtype: torch.dtype
    sources: int = 0
    call: "Call | None" = None
    constant: torch.Tensor | None = None
    #: The path of the weight or attribute that this is.
    name: str = ""
    #: Where torch would have it. JAX decides where the array lives.
    device: torch.device = CPU


@dataclass(eq=False, repr=False, slots=True)
class Call:
    #: A torch operator, or one of the bridge's own JAX functions.
    op: Any
    args: Args
    kwargs: Kwargs
    place: CallSite
    #: The operator that the module called, of whose decomposition this is a part.
    origin: object
    stops_gradient: bool
    strides: tuple[tuple[int, ...], int] | None
    order: int
    #: A value, or a sequence of them.
    results: Any = None
    inputs: list[Value] = field(default_factory=list)
    #: The calls of `torch.utils.checkpoint` that this was made in, by number, outermost first.
    checkpoints: tuple[int, ...] = ()
    #: Whether an equal call in the same run is a call of its own. See `Graph.set_apart`.
    stays_apart: bool = False
    #: Of its float32 products, by torch's settings at the time.
    precision: str = "highest"
    draw: int | None = None
    device: torch.device | None = None
    #: Its original, if it comes from `Graph.repeat` and so is likely to come again.
    repeats: "Call | None" = None


def gradient(outputs: object, inputs: object, cotangents: object) -> None:
    """Marks a call of `torch.autograd.grad`, which is lowered from the calls behind `outputs`."""
    raise NotImplementedError("a gradient that is a constant, or taken in a custom backward pass")


def map_nested(
    kind: type | tuple[type, ...], function: Callable[..., object], nested: object
) -> Any:
    """Applies `function` to each `kind` in an operator's arguments or results."""
    if isinstance(nested, kind):
        return function(nested)
    if isinstance(nested, list):
        return [map_nested(kind, function, item) for item in nested]
    if isinstance(nested, tuple):
        return tuple([map_nested(kind, function, item) for item in nested])
    if isinstance(nested, dict):
        return {name: map_nested(kind, function, item) for name, item in nested.items()}
    return nested


def find_nested(kind: type[T], nested: object) -> Iterator[T]:
    if isinstance(nested, kind):
        yield nested
    elif isinstance(nested, list | tuple | dict):
        for item in nested.values() if isinstance(nested, dict) else nested:
            yield from find_nested(kind, item)


def as_key(nested: object) -> Hashable:
    """A hashable stand-in for arguments, which tells 1 from 1.0 and 0.0 from -0.0."""
    if isinstance(nested, list | tuple):
        return tuple([as_key(item) for item in nested])
    if isinstance(nested, dict):
        return tuple([(name, as_key(item)) for name, item in nested.items()])
    if isinstance(nested, torch.Tensor):
        return nested.shape, nested.stride(), nested.storage_offset(), nested.dtype
    return repr(nested) if isinstance(nested, bool | float | complex) else nested


def digest(tensor: torch.Tensor) -> Hashable:
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
    data = flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
    return tuple(tensor.shape), tensor.dtype, hashlib.blake2b(data.data).digest()


class Graph:
    def __init__(self) -> None:
        self._calls: dict[Hashable, Call] = {}
        self._leaves: dict[Hashable, Value] = {}
        self.checkpoints: tuple[int, ...] = ()
        self._uses: collections.Counter[Call] = collections.Counter()
        #: Whether the latest run has shared a value that it should not have.
        self.must_run_again = False

    def begin_run(self) -> None:
        self._uses.clear()
        self.must_run_again = False

    def set_apart(self, value: Value) -> None:
        """Equal calls share their results, but a gradient is taken by one of them alone."""
        if value.call is not None and self._uses[value.call] > 1:
            value.call.stays_apart = self.must_run_again = True

    def placeholder(
        self, key: Hashable, like: torch.Tensor, source: Source, device: torch.device
    ) -> Value:
        value = Value(tuple(like.shape), like.dtype, source, device=device)
        return self._leaves.setdefault(key, value)

    def constant(self, tensor: torch.Tensor) -> Value:
        key = digest(tensor), tensor.device
        if key not in self._leaves:
            copy = tensor.detach().to("cpu", copy=True)
            self._leaves[key] = Value(
                tuple(tensor.shape), tensor.dtype, constant=copy, device=tensor.device
            )
        return self._leaves[key]

    def call(
        self,
        op: Any,
        args: Args,
        kwargs: Kwargs,
        like: object,
        place: CallSite,
        *,
        origin: object = None,
        stops_gradient: bool = False,
        strides: tuple[tuple[int, ...], int] | None = None,
        draw: int | None = None,
        device: torch.device | None = None,
        repeats: Call | None = None,
    ) -> Any:
        """Adds a call whose results have the shapes and dtypes in `like`, and returns them.

        `draw` numbers the calls that are random, which differ even if their arguments do not.
        Without a `device`, the results are on their inputs' GPU, if any is on one.
        """
        precision = repeats.precision if repeats else float32_precision(op)
        checkpoints = (repeats or self).checkpoints
        settings = stops_gradient, strides, draw, device, checkpoints, precision
        key: Hashable = op, as_key((args, kwargs)), settings
        while (known := self._calls.get(key)) and known.stays_apart and self._uses[known]:
            key = known
        if known is not None:
            self._uses[known] += 1
            return known.results
        call = Call(
            op, args, kwargs, place, origin or op, stops_gradient, strides, len(self._calls)
        )
        call.checkpoints, call.stays_apart = checkpoints, isinstance(key, Call)
        call.draw, call.device, call.repeats = draw, device, repeats
        call.precision, self._uses[call] = precision, 1
        call.inputs = list(find_nested(Value, (args, kwargs)))
        sources = 0 if draw is None else int(Source.RANDOM)
        for value in call.inputs:
            sources |= int(value.sources)
        if stops_gradient:
            sources &= ~int(Source.PARAMETER)
        home = device or next((x.device for x in call.inputs if x.device != CPU), CPU)
        call.results = map_nested(
            (torch.Tensor, Value),
            lambda x: Value(tuple(x.shape), x.dtype, sources, call, device=home),
            like,
        )
        self._calls[key] = call
        return call.results

    def uses(self, values: Iterable[Value]) -> list[int]:
        """How often this run has computed each value."""
        return [self._uses[value.call] for value in values if value.call]

    def repeat(self, calls: list[Call], twins: dict[Value, Value]) -> Callable[[Value], Value]:
        """Adds another graph's calls, on the `twins` of their inputs. Gives each value's twin."""

        def twin_of(x: Value) -> Value:
            return twins[x] if x.constant is None else self.constant(x.constant.to(x.device))

        for call in calls:
            results = self.call(
                call.op,
                map_nested(Value, twin_of, call.args),
                map_nested(Value, twin_of, call.kwargs),
                call.results,
                call.place,
                origin=call.origin,
                stops_gradient=call.stops_gradient,
                strides=call.strides,
                draw=call.draw,
                device=call.device,
                repeats=call,
            )
            old, new = find_nested(Value, call.results), find_nested(Value, results)
            twins.update(zip(old, new, strict=True))
        return twin_of


def calls_behind(
    outputs: Iterable[Value], is_given: Callable[[Value], bool] = lambda _: False
) -> list[Call]:
    """The calls that `outputs` need, in the order in which they were made."""
    found: set[Call] = set()
    pending = list(outputs)
    while pending:
        value = pending.pop()
        if value.call is not None and value.call not in found and not is_given(value):
            found.add(value.call)
            pending += value.call.inputs
    return sorted(found, key=lambda call: call.order)
