"""Finds out why a step was not finite.

The compiled step only numbers the first array that was not. The rest happens on the host, and only
after such a step, by running parts of the loss's trace one operation at a time.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxsync._batch import DeviceArray, RowArray
from jaxsync._core import AXIS, at_least_float32
from jaxsync._model import Slot, dotted, fold_in_all
from jaxsync._parallel import Launch, without_kept_calls
from jaxsync._partition import CONVOLUTIONS, JaxprGraph, Op

#: What `first_not_finite` gives. Any other number is a slot of the model.
NONE, LOSS = -1, -2
_SMALL_ARRAY = 4096
#: Of the distinct indices that are out of range, so many are tried.
_MAX_SUSPECTS = 8


def first_not_finite(arrays: Mapping[int, jax.Array]) -> jax.Array:
    """The key of the first array with a NaN or an infinity, or `NONE`.

    A large array counts by its sum, which is the fastest pass over it, and overflows by itself
    only beyond 3e38. Small ones are joined, since each sum would be compiled as kernels of its own.
    """
    pieces = [
        a.ravel() if a.size <= _SMALL_ARRAY else a.sum(dtype=at_least_float32(a.dtype))[None]
        for a in arrays.values()
    ]
    ends = np.cumsum([piece.size for piece in pieces], dtype=np.int32)
    first = jnp.where(jnp.isfinite(jnp.concatenate(pieces)), ends[-1], jnp.arange(ends[-1])).min()
    return jnp.array([*arrays, NONE], np.int32)[(first >= ends).sum()]


def name_of_slot(slot: Slot) -> str:
    return f"the {'gradient of' if slot.is_a(nnx.Param) else 'statistic'} `{dotted(slot.path)}`"


def index_error(launch: Launch, context: str = "") -> IndexError | None:
    """The error for a label or a token id that is out of range, and makes the loss NaN.

    JAX gives NaN for `logits[row, 255]`. That is no fault if the loss masks the row, as is usual
    for an ignored label. So each such index is tried alone, to see whether its NaN gets through.
    """
    graph = without_kept_calls(launch.trace).graph
    batch = dict(zip(graph.inputs[-2::-1], _whole_batch(launch)[::-1], strict=False))
    known = set(batch)  # all that follows cheaply from the batch alone
    for op in graph.ops:
        if known.issuperset(op.inputs) and not _is_product(op):
            known.update(op.outputs)

    @functools.cache
    def value_of(array: Any) -> jax.Array:
        """Ones stand in for what depends on the weights."""
        if array not in known:
            return jnp.ones(array.shape, array.aval.dtype)
        if (op := array.producer) is None:
            return batch[array]
        return _run(op, list(map(value_of, op.inputs)))[op.outputs.index(array)]

    for op in graph.ops:
        fill = op.params.get("fill_value")
        if op.name != "gather" or fill is None or not np.isnan(fill) or op.inputs[1] not in known:
            continue
        indices, table, cut = (
            np.asarray(value_of(op.inputs[1])),
            op.inputs[0],
            op.params["slice_sizes"],
        )
        axes = op.params["dimension_numbers"].start_index_map
        sizes = np.broadcast_to([table.shape[axis] - cut[axis] + 1 for axis in axes], indices.shape)
        is_outside = (indices < 0) | (indices >= sizes)
        for index in np.unique(indices[is_outside])[:_MAX_SUSPECTS]:
            is_suspect = is_outside & (indices == index)
            shape = [cut[axis] if axis in axes else size for axis, size in enumerate(table.shape)]
            taken = _run(op, [jnp.ones(shape, table.aval.dtype), -is_suspect.astype(np.int32)])
            if _gets_through(graph, dict(zip(op.outputs, taken, strict=True)), value_of):
                size = sizes[is_suspect][0]  # which JAX has added to a negative index
                return IndexError(
                    f"Index {index - size * (index < 0)} is out of bounds for an axis of size "
                    f"{size}, in {op.where()}. Mend the data, or leave such labels out with "
                    f"`jaxsync.Weighted(losses, mask)`.{context}"
                )
    return None


def faulty_operation(
    launch: Launch, model: Sequence[jax.Array], trained: Sequence[int], salt: Sequence[Any]
) -> str | None:
    """The operation in which a NaN or an infinity of the loss, or else of its gradient, began."""
    graph, skeleton = without_kept_calls(launch.trace).graph, launch.trace.forward.skeleton
    numbers = list(map(np.uint32, salt))
    state = skeleton.salted([jnp.asarray(np.asarray(array)) for array in model], numbers)
    others = [*_whole_batch(launch), fold_in_all(jax.random.key(0), numbers)]
    values = dict(zip(graph.inputs, [*state, *others], strict=True))

    # An infinity may be a mask that does no harm, so only those count that lead to an output.
    origins = {x: "the batch" for x in graph.inputs[len(state) :] if _fault(values[x])}
    for op in graph.ops:
        values.update(zip(op.outputs, _run(op, [values[x] for x in op.inputs]), strict=True))
        worst = max(
            (x for x in op.inputs if x in origins), key=lambda x: _fault(values[x]), default=None
        )
        for output in (x for x in op.outputs if op.inputs and _fault(values[x])):
            origins[output] = origins[worst] if worst else op.where()
    if graph.outputs[0] in origins:
        return origins[graph.outputs[0]]

    faults: list[str] = []

    @functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
    def checked(op: Op, operand: jax.Array) -> jax.Array:
        return operand

    def check(op: Op, _: None, cotangent: jax.Array) -> tuple[jax.Array]:
        faults.extend([f"the gradient of {op.where()}"] if _fault(cotangent) else [])
        return (cotangent,)

    def loss(params: list[jax.Array]) -> jax.Array:
        values.update(zip((graph.inputs[slot] for slot in trained), params, strict=True))
        for op in graph.ops:
            operands = (values[x] for x in op.inputs)
            args = [checked(op, x) if isinstance(x, jax.core.Tracer) else x for x in operands]
            values.update(zip(op.outputs, _run(op, args), strict=True))
        return values[graph.outputs[0]].real

    checked.defvjp(lambda op, operand: (operand, None), check)
    if trained:
        jax.grad(loss)([state[slot] for slot in trained])
    return faults[0] if faults else next(filter(None, map(origins.get, graph.outputs)), None)


def _gets_through(graph: JaxprGraph, values: dict[Any, Any], value_of: Callable[..., Any]) -> bool:
    """Whether a NaN in `values` reaches the loss, or a product, which spreads it to gradients."""
    for op in graph.ops:
        if not any(x in values for x in op.inputs):
            continue
        if not _is_product(op):
            args = [values[x] if x in values else value_of(x) for x in op.inputs]
            if op.name == "mul":  # XLA turns `losses * (labels >= 0)` into a `where`
                args = [np.where(b == 0, np.zeros_like(a), a) for a, b in (args, args[::-1])]
            results = zip(op.outputs, _run(op, args), strict=True)
            values |= {x: array for x, array in results if array.dtype == bool or _fault(array) > 1}
        elif any(_fault(values[x]) for x in op.inputs if x in values):
            return True
    return graph.outputs[0] in values


def _whole_batch(launch: Launch) -> list[Any]:
    """Its arrays, as the trace takes them. On several hosts, this host's rows stand for all."""
    batch, rows = launch.batch, np.arange(launch.trace.tracing.rows) % launch.batch.rows
    return [
        value.take(rows, spec.axis)
        if isinstance(spec, RowArray)
        else np.asarray(value[0], spec.dtype)
        for spec, value in zip(batch.signature.specs, batch.values, strict=True)
        if isinstance(spec, RowArray | DeviceArray)
    ]


def _run(op: Op, args: Sequence[Any]) -> list[Any]:
    """As the only device would, for which a `vmap` of length 1 stands."""
    if op.name == "constant":
        return [np.asarray(op.params["value"], op.outputs[0].aval.dtype)]
    if op.addresses_devices:  # one device sends to itself
        return list(args)
    bind = functools.partial(op.bind, args, op.primitive.get_bind_params(op.params))
    dtypes = [str(getattr(x.aval, "dtype", "")) for x in (*op.inputs, *op.outputs)]
    with jax.enable_x64(jax.enable_x64.value or "int64" in dtypes):
        return [x[0] for x in jax.vmap(bind, axis_name=AXIS, axis_size=1)()]


def _is_product(op: Op) -> bool:
    return any(inner.name in ("dot_general", *CONVOLUTIONS) for inner in op.with_nested())


def _fault(array: Any) -> int:
    """2 if it holds a NaN, else 1 if it holds an infinity."""
    if not jnp.issubdtype(array.dtype, jnp.inexact):
        return 0
    return int(np.isnan(array).any()) + int(not np.isfinite(array).all())
