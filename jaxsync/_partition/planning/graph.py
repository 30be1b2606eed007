"""A traced program as a graph, with jitted calls inlined and dead code removed.

Collectives are replaced by what they compute on a single device, where `psum` changes nothing and
`axis_index` is 0. They stay only in code that addresses devices: see `device_code.py`.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive

from jaxsync._core import AXIS, Tracing, is_library_file, trace_parallel_call
from jaxsync._partition.planning.layout import Shape

_CALLS = {"jit", "closed_call", "call"}
#: The primitives whose inner programs are split too, and how to find those among their parameters.
_BODIES = {
    "scan": lambda params: [params["jaxpr"]],
    "while": lambda params: (  # under `vmap` each row has a condition of its own
        []
        if params["cond_jaxpr"].out_avals[0].ndim
        else [params["cond_jaxpr"], params["body_jaxpr"]]
    ),
    "cond": lambda params: params["branches"],
    "remat2": lambda params: [params["jaxpr"]],
    "custom_jvp_call": lambda params: [params["call_jaxpr"]],
    "custom_vjp_call": lambda params: [params["call_jaxpr"]],
    "custom_linear_solve": lambda params: [body for body in params["jaxprs"] if body is not None],
}
CONSTANT = Primitive("constant")
#: Stands for whoever reads the results of a program.
RETURN = Primitive("return")
#: The name that a value has in the graph if a collective gave it.
COLLECTIVE_RESULT = "jaxsync collective result"
_LARGEST_INSPECTED_CONSTANT = 1 << 16
#: What `_constant` makes.
_CONSTANT_FORMS = {"constant", "broadcast_in_dim", "iota", "random_wrap"}


@dataclass(eq=False)
class SymbolicArray:
    """An array of the traced program."""

    aval: Any
    shape: Shape
    ndim: int
    producer: "Op | None" = field(repr=False)
    #: The axes that grow with the batch. A hint, from `scaling`.
    growing_axes: tuple[int, ...] = ()


def _array(aval: Any, producer: "Op | None" = None) -> SymbolicArray:
    shape = getattr(aval, "shape", ())  # a token has none
    return SymbolicArray(aval, shape, len(shape), producer)


@dataclass(eq=False)
class Op:
    """One equation. A constant is one too, with its array as the parameter `value`."""

    primitive: Primitive
    params: dict[str, Any]
    inputs: list[SymbolicArray]
    outputs: list[SymbolicArray] = field(default_factory=list)
    bodies: list["JaxprGraph"] = field(default_factory=list)
    eqn: JaxprEqn | None = None
    #: The jitted calls that it was inlined from, the innermost first.
    calls: tuple[JaxprEqn, ...] = ()
    #: For a constant that reaches the devices as data, its place among the program's numbers.
    number: int | None = None
    #: Whether that is because it changes with the batch size, and whether in proportion to it.
    uses_batch_size: bool = False
    is_proportional: bool = False
    #: The passes of its derivative rule, if they have been traced ahead.
    rules: dict[str, "JaxprGraph"] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.primitive.name

    @property
    def has_effects(self) -> bool:
        # Using a mapped axis counts as an effect in JAX, but does nothing that could be missed.
        return any(not _is_axis_effect(effect) for effect in (self.eqn.effects if self.eqn else ()))

    @property
    def is_collective(self) -> bool:
        names = self.params.get("axis_name", self.params.get("axes"))
        return bool(self.inputs) and AXIS in (names if isinstance(names, tuple) else (names,))

    @property
    def addresses_devices(self) -> bool:
        is_directed = self.name in ("ppermute", "all_to_all", "ragged_all_to_all", "pbroadcast")
        return (is_directed or bool(self.params.get("axis_index_groups"))) and self.is_collective

    def bind(self, args: Sequence[Any], params: Mapping[str, Any] | None = None) -> list[jax.Array]:
        results = self.primitive.bind(*args, **(self.params if params is None else params))
        return list(results) if self.primitive.multiple_results else [results]

    def where(self) -> str:
        """The primitive, and the line of the user's that it came from."""
        tracebacks: list[Any] = [e.source_info.traceback for e in (self.eqn, *self.calls) if e]
        frames = (frame for traceback in tracebacks if traceback for frame in traceback.frames)
        line = next((f for f in frames if not is_library_file(f.file_name)), None)
        return f"`{self.name}`" + (f" ({line.file_name}:{line.line_num})" if line else "")

    def with_nested(self) -> Iterator["Op"]:
        yield self
        for body in (*self.bodies, *self.rules.values()):
            yield from body.all_ops()


@dataclass(eq=False)
class JaxprGraph:
    inputs: list[SymbolicArray]
    ops: list[Op]
    outputs: list[SymbolicArray]

    def all_ops(self) -> Iterator[Op]:
        for op in self.ops:
            yield from op.with_nested()


def trace_graph(tracing: Tracing, function: Callable[..., object], *args: object) -> JaxprGraph:
    return _graph(trace_parallel_call(tracing, function, *args), tracing.as_written)


def inlined(graph: JaxprGraph, call: Primitive) -> JaxprGraph:
    """The graph with each `call` replaced by its `jaxpr`. The two share their constants."""
    ops, results = list[Op](), dict[SymbolicArray, SymbolicArray]()
    for op in graph.ops:
        inputs = [results.get(value, value) for value in op.inputs]
        if op.primitive is call:
            results.update(zip(op.outputs, _inline(op.params["jaxpr"], inputs, ops), strict=True))
        else:
            ops.append(op if inputs == op.inputs else replace(op, inputs=inputs))
            for value in op.outputs:
                value.producer = ops[-1]
    outputs = [results.get(value, value) for value in graph.outputs]
    return JaxprGraph(graph.inputs, _constants_by_use(_live(ops, outputs), outputs), outputs)


def _graph(program: ClosedJaxpr | Jaxpr, keeps_collectives: bool) -> JaxprGraph:
    inputs = [_array(var.aval) for var in getattr(program, "jaxpr", program).invars]
    ops: list[Op] = []
    outputs = _inline(program, inputs, ops, keeps_collectives)
    return JaxprGraph(inputs, _constants_by_use(_live(ops, outputs), outputs), outputs)


def _inline(
    program: Any, arguments: Sequence[SymbolicArray], ops: list[Op], keeps_collectives: bool = True
) -> list[SymbolicArray]:
    """Adds the program's equations to `ops`, and returns its results."""
    jaxpr = getattr(program, "jaxpr", program)
    known = dict(zip(jaxpr.invars, arguments, strict=True))
    for var, array in zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True):
        known[var] = _constant(array, var.aval, ops)

    def read(atom: Any) -> SymbolicArray:
        return _constant(atom.val, atom.aval, ops) if isinstance(atom, Literal) else known[atom]

    for eqn in jaxpr.eqns:
        op = Op(eqn.primitive, eqn.params, list(map(read, eqn.invars)), eqn=eqn)
        bodies = _BODIES[op.name](op.params) if op.name in _BODIES else []
        if op.name in _CALLS:
            called, start = op.params.get("jaxpr") or op.params["call_jaxpr"], len(ops)
            results = _inline(called, op.inputs, ops, keeps_collectives)
            for inner in ops[start:]:
                inner.calls += (eqn,)
        elif not keeps_collectives and _hides_collective(op, eqn, bool(bodies)):
            results = _inline(_on_a_single_device(op), op.inputs, ops)
        else:
            op.bodies = [_graph(body, keeps_collectives) for body in bodies]
            results = _add(op, [var.aval for var in eqn.outvars], ops)
        known.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _is_axis_effect(effect: object) -> bool:
    return type(effect).__name__ == "NamedAxisEffect"


def _hides_collective(op: Op, eqn: JaxprEqn, has_bodies: bool) -> bool:
    """Whether `op` uses our axis, other than in bodies that are sure to be run by their plans."""
    uses_axis = any(_is_axis_effect(e) and e.name == AXIS for e in eqn.effects)  # type: ignore[attr-defined]
    is_opaque = not has_bodies or op.name == "custom_linear_solve"
    return uses_axis and is_opaque and not op.addresses_devices


def _on_a_single_device(op: Op) -> ClosedJaxpr:
    """A `vmap` of length 1 stands for that device, and leaves no collective in the trace."""
    mapped = jax.vmap(op.bind, in_axes=None, axis_name=AXIS, axis_size=1)
    types = [jax.ShapeDtypeStruct(value.shape, value.aval.dtype) for value in op.inputs]
    mark = functools.partial(checkpoint_name, name=COLLECTIVE_RESULT) if types else lambda x: x
    return jax.make_jaxpr(lambda *args: [mark(x.squeeze(0)) for x in mapped(args)])(*types)


def _add(op: Op, avals: Sequence[Any], ops: list[Op]) -> list[SymbolicArray]:
    op.outputs = [_array(aval, op) for aval in avals]
    ops.append(op)
    return op.outputs


def _constant(array: Any, aval: Any, ops: list[Op]) -> SymbolicArray:
    """`np.arange(len(x))` and `np.ones(len(x))` become what `jnp` makes, which fits any batch."""
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key) and not isinstance(
        array, jax.core.Tracer
    ):
        # As its raw data, which can reach the devices like any other number.
        with jax.core.eval_context():
            data, kind = np.asarray(jax.random.key_data(array)), jax.random.key_impl(array)
        program = jax.make_jaxpr(lambda data: jax.random.wrap_key_data(data, impl=kind))(data)
        return _inline(
            program, _add(Op(CONSTANT, {"value": data}, []), program.in_avals, ops), ops
        )[0]
    is_on_host = not isinstance(array, jax.Array) and hasattr(array, "__array__")
    if is_on_host and 1 < aval.size <= _LARGEST_INSPECTED_CONSTANT:
        host, shape, dtype = np.asarray(array), aval.shape, aval.dtype
        first, long_axis = host.reshape(-1)[:1], int(np.argmax(shape))
        if host.tobytes() == first.tobytes() * host.size:
            program = jax.make_jaxpr(lambda: lax.broadcast(first.reshape(()), shape))()
            return _inline(program, [], ops)[0]
        if dtype.kind in "iu" and np.array_equal(host.ravel(), np.arange(shape[long_axis])):
            program = jax.make_jaxpr(lambda: lax.broadcasted_iota(dtype, shape, long_axis))()
            return _inline(program, [], ops)[0]
    return _add(Op(CONSTANT, {"value": array}, []), [aval], ops)[0]


def _live(ops: Sequence[Op], outputs: Sequence[SymbolicArray]) -> list[Op]:
    needed, kept = set(outputs), []
    for op in reversed(ops):
        if op.has_effects or not needed.isdisjoint(op.outputs):
            needed.update(op.inputs)
            kept.append(op)
    return kept[::-1]


def _constants_by_use(ops: Sequence[Op], outputs: Sequence[SymbolicArray]) -> list[Op]:
    """Each constant goes just before its first reader, whichever call it came in through."""
    ordered: dict[Op, None] = {}
    waiting = set[Op | None]()

    def add_constants(values: Sequence[SymbolicArray]) -> None:
        for op in (value.producer for value in values):
            if op and op in waiting:
                add_constants(op.inputs)
                ordered[op] = None

    for op in ops:
        if op.name in _CONSTANT_FORMS and all(value.producer in waiting for value in op.inputs):
            waiting.add(op)
        else:
            add_constants(op.inputs)
            ordered[op] = None
    add_constants(outputs)
    return list(ordered)
