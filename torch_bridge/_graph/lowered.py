"""Runs a captured graph in JAX."""

import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax

from torch_bridge._base import (
    OpContext,
    UnsupportedOpError,
    current_op,
    find_lowering,
    jax_dtype,
    registry_revision,
    to_numpy,
    unsupported,
)
from torch_bridge._graph.channels_last import ChannelsLast
from torch_bridge._graph.graph import (
    Call,
    Source,
    Value,
    as_key,
    calls_behind,
    digest,
    find_nested,
    map_nested,
)


class LoweredGraph:
    """The JAX function that computes `outputs` from `inputs`."""

    def __init__(
        self, inputs: Sequence[Value], outputs: Sequence[Value], axis_name: str | None
    ) -> None:
        self.inputs, self.outputs, self.axis_name = list(inputs), list(outputs), axis_name
        self._calls = calls_behind(outputs, set(inputs).__contains__)
        self._lowerings = [_lowering_of(call) for call in self._calls]
        if None in self._lowerings:
            missing = (call for call in self._calls if _lowering_of(call) is None)
            raise unsupported((str(call.origin), call.place) for call in missing)
        self._layouts = ChannelsLast(self._calls)
        self.used = {*outputs, *(value for call in self._calls for value in call.inputs)}
        self.is_random = any(value.sources & Source.RANDOM for value in self.outputs)
        self._constants = {
            value: to_numpy(value.constant, "A constant in the module")
            for value in self.used
            if value.constant is not None
        }

    def __call__(self, arrays: Sequence[Any], key: jax.Array | None = None) -> list[jax.Array]:
        known: dict[Value, Any] = {value: jnp.asarray(x) for value, x in self._constants.items()}
        known.update(zip(self.inputs, arrays, strict=True))
        draws = itertools.count()

        def next_key() -> jax.Array:
            if key is None:
                raise NotImplementedError("random numbers are not available here")
            return jax.random.fold_in(key, next(draws))

        def read(call: Call | None, value: Value) -> Any:
            return self._layouts.read(value, known[value], call)

        def abstract(call: Call, value: Value) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(self._layouts.shape(value, call), jax_dtype(value.dtype))

        for call, lowering in zip(self._calls, self._lowerings, strict=True):
            args, kwargs = map_nested(
                Value, functools.partial(read, call), (call.args, call.kwargs)
            )
            if call.stops_gradient:
                args, kwargs = map_nested(jax.Array, lax.stop_gradient, (args, kwargs))
            result = map_nested(Value, functools.partial(abstract, call), call.results)
            context = OpContext(
                tuple(result) if isinstance(result, list) else result,
                next_key,
                self.axis_name,
                call.place.module_path,
                call.strides,
            )
            token = current_op.set(context)
            try:
                with jax.named_scope(call.place.module_path):
                    _store(call, lowering(*args, **kwargs), known, self._layouts)
            except UnsupportedOpError:
                raise
            except NotImplementedError as error:
                raise unsupported([(str(call.origin), call.place)], f": {error}") from error
            except Exception as error:
                error.add_note(f"While computing {_name(call)} in {call.place}.")
                raise
            finally:
                current_op.reset(token)
        return [read(None, value) for value in self.outputs]

    def signature(self) -> Hashable:
        """Equal for two graphs that compute the same in the same way."""
        results = (x for call in self._calls for x in find_nested(Value, call.results))
        values = [*self.inputs, *results]
        names: dict[Value, Hashable] = {
            x: (Value, i, x.shape, x.dtype) for i, x in enumerate(values)
        }
        names.update((x, digest(x.constant)) for x in self.used if x.constant is not None)
        steps = [
            (call.op, call.args, call.kwargs, call.stops_gradient, call.strides, call.place)
            for call in self._calls
        ]
        named = map_nested(Value, names.__getitem__, [steps, values, self.outputs])
        return as_key(named), self.axis_name, registry_revision()

    @functools.cached_property
    def compiled(self) -> Any:
        return jax.jit(self.__call__)


def _lowering_of(call: Call) -> Any:
    return find_lowering(call.op) if isinstance(call.op, torch._ops.OpOverload) else call.op


def _name(call: Call) -> str:
    return str(call.op) if isinstance(call.op, torch._ops.OpOverload) else call.op.__name__


def _store(call: Call, arrays: Any, known: dict[Value, Any], layouts: ChannelsLast) -> None:
    """Holds what a lowering returned to torch's shapes, and casts it to torch's dtypes."""
    values = call.results
    if isinstance(values, Value):
        values, arrays = [values], [arrays]
    if not isinstance(arrays, list | tuple) or len(arrays) != len(values):
        raise TypeError(f"The lowering of {_name(call)} must return {len(values)} arrays.")
    for value, array in zip(values, arrays, strict=True):
        for one, result in zip(
            find_nested(Value, value), array if isinstance(value, list) else [array], strict=False
        ):
            shape = layouts.shape(one, call)
            if result is None or isinstance(result, list | tuple) or jnp.shape(result) != shape:
                got = f"shape {result.shape}" if hasattr(result, "shape") else type(result).__name__
                raise TypeError(
                    f"The lowering of {_name(call)} returned {got} where torch gives an array of "
                    f"shape {one.shape}."
                )
            known[one] = layouts.hold(one, jnp.asarray(result, jax_dtype(one.dtype)), call)
