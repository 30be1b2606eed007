"""Spares a loss that runs at every step the tracing of its model.

Take a mixup loss, whose Python must run each time for the sake of one draw:

    lam = np.random.beta(0.4, 0.4)
    logits = model(lam * x + (1 - lam) * x[::-1])

While it runs, the `__call__` of the model's classes goes through `KeptCalls`. The first time,
`model(...)` runs as it is, under a `Watch` of its own. If that finds no reason to run it again,
the second time it is traced by itself. From then on the call is one equation that holds this
trace, until its watch or the types of its arguments say otherwise. If it is the model that draws,
the same happens to the blocks inside it.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax.extend.core import ClosedJaxpr, Primitive, get_opaque_trace_state

from jaxsync._core import LRU, Fixed, Flat, flatten
from jaxsync._model import Outline, Path, outline, put_array
from jaxsync._parallel.checks import collecting_checks, enforce
from jaxsync._parallel.pmap import tracing_context
from jaxsync._watch import (
    STANDS_FOR,
    Watch,
    in_clean_generation,
    is_immutable,
    spoil_generation,
    unwatched,
)

MAX_KEPT_CALLS = 64

#: Never runs: its program is put in its place before a trace is planned.
KEPT_CALL = Primitive("jaxsync_kept_call")
KEPT_CALL.multiple_results = True
KEPT_CALL.def_abstract_eval(lambda *_, jaxpr: jaxpr.out_avals)

#: The calls of the run that is being traced, and that run's trace.
_active: ContextVar[tuple["KeptCalls", object] | None] = ContextVar("kept_calls", default=None)


class _Program(NamedTuple):
    """Takes its constants, the module's arrays and the arguments'. Gives results, then state."""

    jaxpr: ClosedJaxpr
    constants: Sequence[object]
    result: Flat
    changed: list[int]


class _Call(NamedTuple):
    #: Also keeps alive the objects that the call's key names.
    watch: Watch
    #: None until it is traced, and False if it does what a program cannot, such as `sow`.
    program: _Program | bool | None = None


class KeptCalls:
    def __init__(self) -> None:
        self._calls = LRU[Hashable, _Call](MAX_KEPT_CALLS)

    @contextlib.contextmanager
    def intercepting(self, nodes: Mapping[Path, object]) -> Iterator[None]:
        """Other threads, and code under another transformation, pass straight through."""
        above = {path[:end] for path in nodes for end in range(len(path))}
        parents = {type(nodes[path]) for path in above & nodes.keys()}
        owners = {base for kind in parents for base in kind.__mro__ if "__call__" in vars(base)}
        originals = {owner: vars(owner)["__call__"] for owner in owners}
        originals = {owner: f for owner, f in originals.items() if _can_be_replaced(f)}
        token = _active.set((self, get_opaque_trace_state()))
        try:
            for owner, original in originals.items():
                owner.__call__ = _intercepted(original)  # type: ignore[method-assign]
            yield
        finally:
            for owner, original in originals.items():
                owner.__call__ = original  # type: ignore[method-assign]
            _active.reset(token)

    def call(
        self, method: Callable[..., object], module: Any, args: Any, kwargs: Any, name: Hashable
    ) -> object:
        """`name` stands for `method`, and is equal only for methods that compute the same."""
        with unwatched():
            given = flatten((args, kwargs), "arguments")
            if key := _is_plain(given) and _key(name, own := outline(module), given):
                call = self._calls.get(key)
                if call is None or call.watch.reason_to_rerun():
                    # Not as one list, whose size would be judged by its first entry.
                    objects = {f"module[{i}]": value for i, value in enumerate(own.objects)}
                    watched = method if name is method else None
                    call = _Call(Watch({"__call__": watched, **objects}))
                    self._calls[key] = call
                elif call.program is None:
                    call = call._replace(program=_traced(method, module, own, given))
                    self._calls[key] = call if _lasts(call.program) else _Call(call.watch, False)
                if isinstance(call.program, _Program):
                    return _replayed(call.program, own, given)
        try:
            with call.watch if key and call.program is None else contextlib.nullcontext():
                return method(module, *args, **kwargs)
        except BaseException:
            self._calls.pop(key, None)
            raise


def call_kept(name: Hashable, function: Callable[..., Any], *args: object) -> Any:
    """`function(*args)`. In a loss that runs at every step, it is traced once for each `name`.

    Functions of equal names must compute the same, from nothing but their arguments.
    """
    return _call(lambda _, *args: function(*args), (), args, {}, name)


def _call(method: Callable[..., Any], module: Any, args: Any, kwargs: Any, name: Hashable) -> Any:
    calls, trace = _active.get() or (None, None)
    if calls is None or trace != get_opaque_trace_state():
        return method(module, *args, **kwargs)
    return calls.call(method, module, args, kwargs, name)


def _can_be_replaced(method: object) -> bool:
    return type(method) is type(_can_be_replaced) and not hasattr(method, STANDS_FOR)


@functools.lru_cache(256)
def _intercepted(method: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(method)
    def call(module: object, /, *args: object, **kwargs: object) -> object:
        return _call(method, module, args, kwargs, method)

    setattr(call, STANDS_FOR, method)
    return call


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array)


def _is_plain(flat: Flat) -> bool:
    return all(_is_array(leaf) or is_immutable(leaf) for leaf in flat.leaves)


def _key(name: Hashable, own: Outline, given: Flat) -> Hashable:
    leaves = tuple(jax.typeof(leaf) if _is_array(leaf) else Fixed(leaf) for leaf in given.leaves)
    return name, own.key, leaves, given.structure, tracing_context()


def _with_arrays(flat: Flat, arrays: Iterator[object]) -> Any:
    return flat.structure.unflatten(next(arrays) if _is_array(x) else x for x in flat.leaves)


def _traced(
    method: Callable[..., object], module: Any, own: Outline, given: Flat
) -> _Program | bool:
    """The call is known to write nothing outside the module and its arguments, which are copies."""
    found: list[Any] = []

    def run(state: list[jax.Array], arrays: list[jax.Array]) -> list[jax.Array]:
        copy, (args, kwargs) = nnx.clone(module), _with_arrays(given, iter(arrays))
        before, arguments = outline(copy), outline((args, kwargs))
        for holder, array in zip(before.holders, state, strict=True):
            put_array(holder, array)
        with collecting_checks() as checks:
            result = flatten((method(copy, *args, **kwargs), checks))
        now = outline(copy)
        is_as_before = own.key == before.key == now.key
        if not (
            is_as_before and arguments.key == outline((args, kwargs)).key and _is_plain(result)
        ):
            raise NotImplementedError
        found[:] = result, [i for i, array in enumerate(now.arrays) if array is not state[i]]
        return [*filter(_is_array, result.leaves), *(now.arrays[i] for i in found[1])]

    try:
        with in_clean_generation():
            closed = jax.make_jaxpr(run)(own.arrays, list(filter(_is_array, given.leaves)))
    except Exception:  # it may also need the value of an array that it was given
        return False
    finally:  # no watch has seen which transformations it ran under
        spoil_generation()
    if (jaxpr := closed.jaxpr).effects:  # collectives and callbacks must show in the outer trace
        return False
    opened = jaxpr.replace(
        constvars=[],
        invars=[*jaxpr.constvars, *jaxpr.invars],
        debug_info=jaxpr.debug_info._replace(arg_names=None),
    )
    return _Program(ClosedJaxpr(opened, ()), closed.consts, *found)


def _lasts(program: object) -> bool:
    """A call may use a tracer of this very run, such as its key."""
    constants = program.constants if isinstance(program, _Program) else ()
    return not any(isinstance(constant, jax.core.Tracer) for constant in constants)


def _replayed(program: _Program, own: Outline, given: Flat) -> object:
    operands = *program.constants, *own.arrays, *filter(_is_array, given.leaves)
    results = iter(KEPT_CALL.bind(*operands, jaxpr=program.jaxpr))
    result, checks = _with_arrays(program.result, results)
    for checked in checks:
        enforce(checked, ())
    for i, array in zip(program.changed, results, strict=True):
        put_array(own.holders[i], array)
    return result
