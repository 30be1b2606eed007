"""Records the operators that a module calls as a graph without mutation."""

import contextlib
import functools
import itertools
import operator
import traceback
import typing
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from jaxsync.extend import Watch, unwatched
from torch_bridge._base import (
    CallSite,
    CaptureError,
    UnsupportedOpError,
    data_dependent,
    find_lowering,
    has_jax_dtype,
    unsupported,
)
from torch_bridge._graph import (
    CHECKED,
    CPU,
    Args,
    Cell,
    Graph,
    Kwargs,
    Range,
    SameAs,
    ShapeDependsOnData,
    Source,
    Traced,
    Value,
    View,
    bind,
    calls_behind,
    cast,
    evaluate,
    find_nested,
    infer,
    inverse_of,
    map_nested,
    meta_like,
    overwrite,
    pure_variant,
    ranges_of,
    with_defaults_for,
    written_arguments,
)
from torch_bridge._record.mixed_precision import cast_as_on_cuda
from torch_bridge._record.on_cpu import call_unpinned, with_index
from torch_bridge._record.operators import (
    decompositions,
    draw_now,
    is_composite,
    is_fill,
    is_random,
    is_view,
    returns_tensors,
)

aten = torch.ops.aten

#: Operators that capture treats itself. Each takes the recorder and the arguments by name.
SPECIAL_OPS: dict[object, Callable[["Recorder", Kwargs], Any]] = {}

#: Takes the place of a tensor that the code has left outside the model, as a hook does. It is
#: always the same object, so a run that leaves another there has changed nothing.
KEPT = Traced(Cell(Value((), torch.float32, Source.ARGUMENT)), torch.empty((), device="meta"))
KEPT_MESSAGE = (
    "The code uses a tensor that an earlier call has kept, and that has no values. Keep it in a "
    "buffer, or return it."
)


class Recorder(TorchDispatchMode):
    """Keeps an operator whole if it has a lowering, and lets torch decompose it otherwise."""

    #: Whether `torch.rand(1).item()` draws at once. A random *branch* is refused either way, since
    #: it would compile anew for each outcome.
    draws_on_host = True

    def __init__(self) -> None:
        super().__init__()
        #: Raises for a parameter from outside the module, unless it may serve as a constant.
        self.check_outsider: Callable[[torch.Tensor], None] = self.refuse_outsider
        #: The device type whose operators are to be cast by CUDA's policy now, and the dtype.
        self.cuda_autocast: tuple[str, torch.dtype] | None = None
        #: Each is told of the tensors that become constants.
        self.watches = weakref.WeakSet[Watch]()
        self.graph = Graph()
        self._decomposing: list[OpOverload] = []
        self.begin_run(lambda: CallSite("", ""))

    def begin_run(self, locate: Callable[[], CallSite]) -> None:
        """Prepares for another run, which gets the same values if it does the same."""
        self.locate, self.draws = locate, itertools.count()
        #: What torch's kernels would have checked, in order.
        self.ranges: dict[Range, None] = {}
        #: Why this run is void. Kept, since the code being recorded might catch the error.
        self.failure: Exception | None = None
        self.graph.begin_run()

    def refuse(self, error: Exception) -> NoReturn:
        self.failure = self.failure or error
        raise error

    @contextlib.contextmanager
    def keeping_failures(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, CaptureError | UnsupportedOpError) or is_our_fault(error):
                self.failure = self.failure or error
            raise

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise torch imports Dynamo, which takes seconds

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        with unwatched(), self.keeping_failures():  # none of the user's code runs here
            return self._cast_and_dispatch(op, args, kwargs or {})

    def _cast_and_dispatch(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        for name in written_arguments(op):
            self.check_writable(bind(op, args, kwargs)[name], op)
        args, kwargs = map_nested(torch.Tensor, self.adopt, (args, kwargs))
        if (autocast := self.cuda_autocast) is None:
            return self.dispatch(op, args, kwargs)
        self.cuda_autocast = None
        try:
            with self:
                changed = cast_as_on_cuda(op, args, kwargs, *autocast)
            if changed is None and is_composite(op):  # autocast applies to its parts
                self.cuda_autocast = autocast
            return self.dispatch(op, *(changed or (args, kwargs)))
        finally:
            self.cuda_autocast = autocast

    def dispatch(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        if (name := op.overloadpacket.__name__) in CHECKED and op.namespace == "aten":
            self.require(*ranges_of(name, map_nested(Traced, _read, bind(op, args, kwargs))))
        if any(find_nested(torch.Generator, (args, kwargs))):
            return self._draw_on_host(op, args, kwargs)
        if special := SPECIAL_OPS.get(op.overloadpacket):
            return special(self, bind(op, args, kwargs))
        if op in (aten.lift_fresh.default, aten.lift.default):
            return args[0]
        if op is aten._local_scalar_dense.default:
            return self.concrete(args[0], "a Python number or branch").item()
        if op.name().startswith("aten::_foreach_") and not find_lowering(op):
            return self._for_each(op, args, kwargs)
        if op._schema.is_mutable:
            return self._mutate(op, args, kwargs)
        if op is aten.index.Tensor:
            args = args[0], [i for index in args[1] for i in self._positions(index)]
        # `reshape` and `to` return a view or a copy, and only their decompositions tell which.
        if not returns_tensors(op) or (is_view(op) and is_composite(op)) or not find_lowering(op):
            results = self._decompose(op, args, kwargs)
            if results is not NotImplemented:
                return results
        return self._record(op, args, kwargs)

    def require(self, *ranges: Range) -> None:
        placed = (one._replace(place=self.locate()) for one in ranges if one.may_fail())
        self.ranges.update(dict.fromkeys(placed))

    def check_writable(self, tensors: object, writer: object) -> None:
        if not all(isinstance(x, Traced) for x in find_nested(torch.Tensor, tensors)):
            raise CaptureError(
                f"In {self.locate()}, {writer} changes a tensor that does not belong to the "
                "module. Make it a buffer, with `register_buffer`. If it is one, of a module that "
                "is closed over, make that a submodule of the model, or put it in eval mode."
            )

    def refuse_outsider(self, tensor: torch.Tensor) -> None:
        raise CaptureError(
            f"In {self.locate()}, a parameter of shape {tuple(tensor.shape)} is used that does "
            "not belong to the module being called, so it could not be trained. Register it, "
            "or the layer that owns it, as an attribute of that module."
        )

    def adopt(self, tensor: torch.Tensor) -> Traced:
        """Makes a constant of a tensor that has values."""
        if tensor is KEPT:
            raise CaptureError(KEPT_MESSAGE)
        if isinstance(tensor, Traced):
            if tensor.is_trained and not tensor.requires_grad:  # frozen for a part of the call
                return self._record(aten.detach.default, (tensor,), {})
            return tensor
        if tensor.is_meta or tensor.requires_grad:
            self.check_outsider(tensor)
        self.require_plain(tensor)
        for watch in self.watches:
            watch.note_read(tensor)
        value = self.graph.constant(tensor)
        return Traced(Cell(value), meta_like(typing.cast(torch.Tensor, value.constant)))

    def require_plain(self, tensors: object) -> None:
        for x in find_nested(torch.Tensor, tensors):
            if x.layout != torch.strided or x.is_nested or not has_jax_dtype(x.dtype):
                raise CaptureError(
                    f"In {self.locate()}, a tensor is sparse, nested, or has a dtype that JAX "
                    f"lacks ({x.layout}, {x.dtype}). Use a dense tensor of a usual dtype."
                )

    def concrete(self, tensor: torch.Tensor, what: str) -> torch.Tensor:
        """The values of a tensor that is the same on every call."""
        if isinstance(tensor, Traced) and self.draws_on_host and tensor.dtype != torch.bool:
            draw_now(tensor.cell.read())
        known = evaluate(tensor.cell.read()) if isinstance(tensor, Traced) else tensor
        if known is None:
            value = tensor.cell.read()  # type: ignore[attr-defined]
            behind = [value, *(x for call in calls_behind([value]) for x in call.inputs)]
            is_state = not value.sources & (Source.ARGUMENT | Source.RANDOM)
            names = [x.name for x in behind if x.name and is_state]
            raise data_dependent(what, self.locate(), names)
        return known

    def apply(self, function: Any, args: Args, like: object) -> Any:
        """Records one of the bridge's own JAX functions, and returns its values."""
        args = map_nested(Traced, _read, args)
        return self.graph.call(function, args, {}, like, self.locate())

    def write(self, tensor: Traced, value: Value) -> None:
        old = tensor.cell.read()
        if (value.dtype, value.device) != (old.dtype, old.device):
            value = self.graph.call(cast, (value,), {}, old, self.locate(), device=old.device)
        if not torch.is_grad_enabled():
            value = self.apply(overwrite, (old, value), old)
        tensor.cell.write(value)

    def _draw_on_host(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        """A generator of the user's is like NumPy's: the code draws, and runs again next time."""
        blanks = [torch.empty_like(x.meta, device=x.device) for x in args[: is_fill(op)]]
        what = "a draw from a `torch.Generator`"
        result = self._run_on_constants(op, (*blanks, *args[len(blanks) :]), kwargs, what)
        if not op._schema.is_mutable:
            return result
        target = kwargs["out"] if "out" in kwargs else args[0]
        self.write(target, result.cell.read())
        return target

    def _positions(self, index: Traced | None) -> list[Traced | None]:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            return [index]
        mask = self.concrete(index, "the size of a selection by mask")
        return [self.adopt(positions) for positions in mask.nonzero(as_tuple=True)]

    def _for_each(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        single = getattr(aten, op.overloadpacket.__name__.removeprefix("_foreach_"), None)
        if single is None:
            raise unsupported([(str(op), self.locate())])
        # These two take their factor by keyword.
        if single.__name__.startswith(("addcmul", "addcdiv")) and len(args) == 4:
            kwargs = {"value": args[3]}
            args = args[:3]
        results = []
        with self:
            for i in range(len(args[0])):
                pick = functools.partial(map_nested, list, operator.itemgetter(i))
                results.append(single(*pick(args), **pick(kwargs)))
        return results if op._schema.returns else None

    def _decompose(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        rule = op.decompose if is_composite(op) else decompositions().get(op)
        # Some composites, such as `where`, call themselves with other arguments.
        if rule is None or self._decomposing.count(op) > is_composite(op):
            return NotImplemented
        self._decomposing.append(op)
        try:
            with self:
                return rule(*args, **kwargs)
        finally:
            self._decomposing.pop()

    def _record(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        if not op._schema.returns:
            return None  # a check, or a hint to a compiler
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        if not returns_tensors(op):
            return self._run_on_constants(op, args, kwargs, f"the result of {op}")
        try:
            metas = self._infer(op, args, kwargs)
        except ShapeDependsOnData:
            return self._run_on_constants(op, args, kwargs, f"the shape of the result of {op}")
        if isinstance(metas, SameAs):  # such as dropout that is switched off
            if not is_view(op) and is_composite(op):
                return args[metas]
            metas = args[metas].meta
        self.require_plain(metas)
        first = args[0].meta if args and isinstance(args[0], Traced) else None
        device = with_index(kwargs.get("device"))
        kwargs = (
            kwargs | {"device": CPU} if device else kwargs
        )  # for the calls that torch evaluates
        record = functools.partial(
            self.graph.call,
            op,
            like=metas,
            place=self.locate(),
            origin=self._decomposing[0] if self._decomposing else op,
            stops_gradient=not torch.is_grad_enabled() or op is aten.detach.default,
            strides=None if first is None else (first.stride(), int(first.storage_offset())),
            draw=next(self.draws) if is_random(op, args, kwargs) else None,
            device=device,
        )
        values = record(*map_nested(Traced, _read, (args, kwargs)))
        cells = [Cell(value) for value in find_nested(Value, values)]
        if is_view(op):
            for index, cell in enumerate(cells):
                cell.view = self._view(args[0].cell, cell.value, index, record)
        remaining = iter(cells)
        return map_nested(torch.Tensor, lambda meta: Traced(next(remaining), meta), metas)

    def _infer(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        args, kwargs = map_nested(Traced, lambda tensor: tensor.meta, (args, kwargs))
        try:
            return infer(op, args, kwargs)
        except (RuntimeError, ValueError):
            if op not in (aten.view.default, aten._unsafe_view.default):
                raise
        # A meta kernel may order its result's memory differently from the real one.
        return args[0].reshape(args[1])

    def _run_on_constants(self, op: OpOverload, args: Args, kwargs: Kwargs, what: str) -> Any:
        args, kwargs = map_nested(
            Traced, lambda x: self.concrete(x, what).to(x.device), (args, kwargs)
        )
        return map_nested(torch.Tensor, self.adopt, op(*args, **kwargs))

    def _view(self, parent: Cell, value: Value, index: int, record: Callable[..., Any]) -> View:
        call = value.call
        if call is None:
            raise ValueError("A view is always the result of a call.")

        def refresh(parent: Value, old: Value) -> Value:
            new = list(find_nested(Value, record((parent, *call.args[1:]), call.kwargs)))[index]
            return self.apply(overwrite, (old, new), old) if call.stops_gradient else new

        def write_back(parent: Value, new: Value) -> Value:
            if (inverse := inverse_of(call, index)) is None:
                reason = ": its result cannot be changed in place; `.clone()` it first"
                raise unsupported([(str(call.op), self.locate())], reason)
            written = self.apply(inverse[0], (parent, new, *inverse[1]), parent)
            return (
                self.apply(overwrite, (parent, written), parent) if call.stops_gradient else written
            )

        return View(parent, parent.value, refresh, write_back)

    def _mutate(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        pure, names = pure_variant(op), written_arguments(op)
        given = bind(op, args, kwargs)
        is_out = names[0] in kwargs
        if pure is None or not (is_out or names == [op._schema.arguments[0].name]):
            results = self._decompose(op, args, kwargs)
            if results is NotImplemented:
                reason = ": it works in place, so call an operator that returns its result instead"
                raise unsupported([(str(op), self.locate())], reason)
            return results
        targets = list(find_nested(Traced, [given[name] for name in names]))
        kwargs = {name: value for name, value in kwargs.items() if name not in names}
        args, kwargs = with_defaults_for(pure, op, args, kwargs)
        if torch.Tag.inplace_view in op.tags:
            twin = Traced(targets[0].cell, targets[0].meta)
            targets[0].become(self.dispatch(pure, (twin, *args[1:]), kwargs))
            return targets[0]
        results = list(find_nested(Traced, self.dispatch(pure, args, kwargs)))
        for target, result in zip(targets, results, strict=True):
            if is_out and target.shape != result.shape:
                target.become(result)
            elif target.shape != result.shape or not torch.can_cast(result.dtype, target.dtype):
                raise RuntimeError(
                    f"{op} cannot write a {result.dtype} result of shape {tuple(result.shape)} to "
                    f"a {target.dtype} tensor of shape {tuple(target.shape)}."
                )
            elif result is not target:
                self.write(target, result.cell.read())
        returned = len(op._schema.returns)
        return None if returned == 0 else targets[0] if returned == 1 else tuple(targets)


def is_our_fault(error: Exception) -> bool:
    """Whether the bridge's own Python raised this, and not torch or the code being recorded."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_ours = frame.f_globals.get("__name__", "").startswith(("torch_bridge.", "jaxsync."))
    # Torch's C++ has no frames, so its errors seem to come from whoever called it.
    is_torchs = isinstance(error, RuntimeError) or frame.f_code is call_unpinned.__code__
    return is_ours and not is_torchs


def _read(tensor: Traced) -> Value:
    return tensor.cell.read()
