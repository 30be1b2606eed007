"""Runs a captured graph in JAX."""

import copy
import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax

from jaxsync.extend import Checked, call_kept, checkpointed, unwatched
from torch_bridge._base import (
    OpContext,
    UnsupportedOpError,
    current_op,
    find_lowering,
    jax_dtype,
    registry_revision,
    unsupported,
)
from torch_bridge._graph.channels_last import ChannelsLast
from torch_bridge._graph.checks import Range, check, fits_32_bits
from torch_bridge._graph.graph import (
    Call,
    Source,
    Value,
    as_key,
    calls_behind,
    digest,
    find_nested,
    gradient,
    map_nested,
)
from torch_bridge._graph.integers import (
    as_array,
    as_wide_as,
    is_wide,
    narrowed,
    wide_dtype,
    with_widths,
)
from torch_bridge._graph.meshes import with_automatic_sharding

#: The arrays of the values that have been computed, some of them channels-last.
Known = dict[Value, jax.Array]


class LoweredGraph:
    """The JAX function that computes `outputs` from `inputs`, and checks the values in `ranges`."""

    watched_attributes = ()  # it never changes

    def __init__(
        self,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        axis_name: str | None,
        ranges: Iterable[Range] = (),
    ) -> None:
        self.inputs, self.outputs, self.axis_name = list(inputs), list(outputs), axis_name
        self.ranges = list(ranges)
        self._wanted = [*outputs, *(allowed.x for allowed in self.ranges)]
        self._calls = calls_behind(self._wanted, set(inputs).__contains__)
        self._lowerings = {call: _lowering_of(call) for call in self._calls}
        if missing := [call for call in self._calls if self._lowerings[call] is None]:
            raise unsupported((str(call.origin), call.place) for call in missing)
        self._layouts = ChannelsLast(self._calls)
        self.used = {*self._wanted, *(value for call in self._calls for value in call.inputs)}
        self.is_random = any(value.sources & Source.RANDOM for value in self._wanted)
        self._constants = {x: as_array(x.constant) for x in self.used if x.constant is not None}

    def __call__(
        self, arrays: Sequence[jax.Array | None], key: jax.Array | None = None
    ) -> list[jax.Array]:
        """The outputs alone."""
        return self.run(arrays, key)[0]

    def run(
        self,
        arrays: Sequence[jax.Array | None],
        key: jax.Array | None = None,
        updated: tuple[int, ...] = (),
    ) -> tuple[list[jax.Array], Checked | None]:
        """The outputs, and how the checks came out, if there are any.

        `updated` are the positions of the inputs whose new values are the last outputs.
        """
        given = dict(zip(self.inputs, arrays, strict=True))
        return with_automatic_sharding(self._run, given, self.outputs, updated)(arrays, key)

    def _run(
        self, arrays: Sequence[jax.Array | None], key: jax.Array | None
    ) -> tuple[list[jax.Array], Checked | None]:
        with as_wide_as(*self._constants.values()):
            known: Known = {value: jnp.asarray(x) for value, x in self._constants.items()}
        known.update(
            (value, x) for value, x in zip(self.inputs, arrays, strict=True) if x is not None
        )
        _Execution(self, key).run(self._calls, known)
        ranges = self.ranges + [fits_32_bits(x) for x in self.outputs if is_wide(known[x])]
        checks = [check(allowed, known[allowed.x]) for allowed in ranges]
        outputs = [self._layouts.read(value, narrowed(known[value])) for value in self.outputs]
        return outputs, Checked.joined(checks) if checks else None

    def signature(self, sites: bool = True) -> Hashable:
        """Equal for two graphs that compute the same, and with `sites` at the same places."""
        results = (x for call in self._calls for x in find_nested(Value, call.results))
        values = [*self.inputs, *results]
        names: dict[Value, Hashable] = {
            x: (Value, i, x.shape, x.dtype) for i, x in enumerate(values)
        }
        names.update((x, digest(x.constant)) for x in self.used if x.constant is not None)
        steps = [
            (
                call.op,
                call.args,
                call.kwargs,
                call.stops_gradient,
                call.strides,
                call.place if sites else None,
                call.checkpoints,
                call.precision,
            )
            for call in self._calls
        ]
        ranges = [x if sites else x._replace(place=None) for x in self.ranges]
        named = map_nested(Value, names.__getitem__, [steps, values, self.outputs, ranges])
        return as_key(named), self.axis_name, registry_revision()

    @functools.cached_property
    def compiled(self) -> Any:
        return jax.jit(self.run, static_argnums=2)


class _Execution:
    """One pass over the calls of a graph. Some are run again, for a gradient within the graph."""

    def __init__(self, graph: LoweredGraph, key: jax.Array | None) -> None:
        self._lowerings, self._layouts = graph._lowerings, graph._layouts
        self._outputs = graph._wanted
        self._axis_name, self._key = graph.axis_name, key
        #: A number for each key that each call has drawn, so that it draws the same again.
        self._draws: dict[tuple[Call, int], int] = {}

    @functools.cached_property
    def _readers(self) -> dict[Value, list[Call | None]]:
        """The calls that read each value. None stands for a reader that may be anywhere."""
        readers: dict[Value, list[Call | None]] = defaultdict(list)
        takes_gradient = any(call.op is gradient for call in self._lowerings)
        for call in self._lowerings:
            for value in call.inputs:
                readers[value].append(None if takes_gradient else call)
        for value in self._outputs:
            readers[value].append(None)
        return readers

    def run(self, calls: Sequence[Call], known: Known, depth: int = 0) -> None:
        """Adds the results of `calls` to `known`. They lie within `depth` checkpoints."""
        for checkpoint, group in itertools.groupby(
            calls, lambda c: c.checkpoints[depth : depth + 1]
        ):
            if checkpoint:
                self._run_checkpointed(list(group), known, depth + 1)
                continue
            for is_repeated, stretch in itertools.groupby(group, lambda call: bool(call.repeats)):
                (self._run_kept if is_repeated else self._run_calls)(list(stretch), known)

    def _run_calls(self, calls: list[Call], known: Known) -> None:
        for call in calls:
            self._run_call(call, known)

    def _ends(self, calls: list[Call], known: Known) -> tuple[list[Value], list[Value]]:
        """What `calls` read from outside, and what is read of them there."""
        inputs = list({x: None for call in calls for x in call.inputs if x in known})
        made = (x for call in calls for x in find_nested(Value, call.results))
        inside = set(calls)
        return inputs, [x for x in made if not inside.issuperset(self._readers[x])]

    def _run_kept(self, calls: list[Call], known: Known) -> None:
        """A loss that runs at every step traces these only once, and draws the same either way."""
        (inputs, results), drawn = self._ends(calls, known), len(self._draws)
        if any(is_wide(known[value]) for value in inputs):  # a trace would narrow its arguments
            return self._run_calls(calls, known)

        def piece(arrays: list[jax.Array], key: jax.Array | None) -> tuple[Any, Any]:
            own, inner = copy.copy(self), dict(zip(inputs, arrays, strict=True))
            own._key, own._draws = key, dict(self._draws)
            with unwatched():
                own._run_calls(calls, inner)
            draws = [(calls.index(call), i) for call, i in list(own._draws)[drawn:]]
            return [inner[value] for value in results], draws

        layouts = tuple(value in self._layouts.moved_values for value in inputs)
        made = (x for call in calls for x in find_nested(Value, call.results))
        number = {x: i for i, x in enumerate([*inputs, *made])}.__getitem__
        wiring = tuple((call.repeats, *map(number, call.inputs)) for call in calls)
        name = wiring, tuple(map(number, results)), self._axis_name, layouts, drawn
        arrays, draws = call_kept(name, piece, [known[value] for value in inputs], self._key)
        known.update(zip(results, arrays, strict=True))
        self._draws.update({(calls[at], i): drawn + n for n, (at, i) in enumerate(draws)})

    def _run_checkpointed(self, calls: list[Call], known: Known, depth: int) -> None:
        _, results = self._ends(calls, known)

        def piece() -> list[jax.Array]:
            self.run(calls, inner := dict(known), depth)
            return [inner[value] for value in results]

        known.update(zip(results, checkpointed(piece), strict=True))

    def _run_call(self, call: Call, known: Known) -> None:
        layouts, draws = self._layouts, itertools.count()

        def next_key() -> jax.Array:
            if self._key is None:
                raise NotImplementedError("random numbers are not available here")
            number = self._draws.setdefault((call, next(draws)), len(self._draws))
            return jax.random.fold_in(self._key, number)

        def read(value: Value) -> jax.Array:
            with as_wide_as(known[value]):
                return layouts.read(value, known[value], call)

        def abstract(value: Value) -> jax.ShapeDtypeStruct:
            dtype = wide_dtype(value) if is_64_bits else jax_dtype(value.dtype)
            return jax.ShapeDtypeStruct(layouts.shape(value, call), dtype)

        args, kwargs, is_64_bits = with_widths(call, read)
        if call.stops_gradient:
            args, kwargs = map_nested(jax.Array, lax.stop_gradient, (args, kwargs))
        result = map_nested(Value, abstract, call.results)
        result = tuple(result) if isinstance(result, list) else result
        path = call.place.module_path
        token = current_op.set(OpContext(result, next_key, self._axis_name, path, call.strides))
        try:
            with (
                jax.named_scope(path),
                jax.enable_x64(is_64_bits or jax.enable_x64.value),
                _precision_of(call),
            ):
                if call.op is gradient:
                    arrays = self._gradient(call, known, args[2])
                else:
                    arrays = self._lowerings[call](*args, **kwargs)
                _store(call, arrays, result, known, layouts)
        except UnsupportedOpError:
            raise
        except NotImplementedError as error:
            raise unsupported([(str(call.origin), call.place)], f": {error}") from error
        except Exception as error:
            error.add_note(f"While computing {_name(call)} in {call.place}.")
            raise
        finally:
            current_op.reset(token)

    def _gradient(self, call: Call, known: Known, cotangents: list[jax.Array]) -> list[jax.Array]:
        """Runs again what lies between the inputs and the outputs, with a nudge on each input."""
        outputs, inputs, _ = call.args
        between, reached = [], set(inputs)
        for earlier in calls_behind(outputs):
            if not reached.isdisjoint(earlier.inputs):
                between.append(earlier)
                reached.update(find_nested(Value, earlier.results))
        if not all(earlier in self._lowerings for earlier in between):
            gradient(*call.args)
        distinct = list(dict.fromkeys(inputs))

        def nudged(nudges: list[jax.Array]) -> list[jax.Array]:
            by_value = dict(zip(distinct, nudges, strict=True))
            inner = known | {value: known[value] + by_value[value] for value in distinct}
            for earlier in between:
                self._run_call(earlier, inner)
                for value in by_value.keys() & find_nested(Value, earlier.results):
                    inner[value] += by_value[value]
            return [self._layouts.read(value, inner[value]) for value in outputs]

        results, pull_back = jax.vjp(nudged, [jnp.zeros_like(known[value]) for value in distinct])
        pairs = zip(cotangents, results, strict=True)
        (found,) = pull_back([c.astype(y.dtype).reshape(y.shape) for c, y in pairs])
        return [self._layouts.read(value, found[distinct.index(value)]) for value in inputs]


def _precision_of(call: Call) -> AbstractContextManager[None]:
    """A precision that the user has asked of JAX comes first."""
    is_half = any(x.dtype in (torch.float16, torch.bfloat16) for x in call.inputs)
    ours = None if is_half else call.precision
    return jax.default_matmul_precision(jax.default_matmul_precision.value or ours)


def _lowering_of(call: Call) -> Any:
    return find_lowering(call.op) if isinstance(call.op, torch._ops.OpOverload) else call.op


def _name(call: Call) -> str:
    return str(call.op) if isinstance(call.op, torch._ops.OpOverload) else call.op.__name__


def _store(call: Call, arrays: Any, types: Any, known: Known, layouts: ChannelsLast) -> None:
    """Checks a lowering's results against the shapes in `types`, and casts them to its dtypes."""
    if isinstance(call.results, Value):
        arrays = [arrays]
    elif not isinstance(arrays, list | tuple) or len(arrays) != len(call.results):
        raise TypeError(f"The lowering of {_name(call)} must return {len(call.results)} arrays.")
    values = [call.results] if isinstance(call.results, Value) else call.results
    likes = find_nested(jax.ShapeDtypeStruct, types)
    for value, array in zip(values, arrays, strict=True):
        results = array if isinstance(value, list) else [array]
        for one, like, result in zip(find_nested(Value, value), likes, results, strict=False):
            is_array = result is not None and not isinstance(result, list | tuple)
            if not is_array or jnp.shape(result) != like.shape:
                got = f"shape {result.shape}" if hasattr(result, "shape") else type(result).__name__
                raise TypeError(
                    f"The lowering of {_name(call)} returned {got} where torch gives an array of "
                    f"shape {one.shape}."
                )
            known[one] = layouts.hold(one, jnp.asarray(result, like.dtype), call)
