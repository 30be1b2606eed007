"""Finds a compiled program in the cache, as early as it safely can.

Tracing and lowering a training step take nearly as long as compiling it, so a program is looked for
under one of two keys:

1. Before it is traced, under the caller's *description* of the function: for a training step, its
   plan, its optimizer and its options. That takes a description with none of the user's code in it.
2. Otherwise under the text that it is lowered to, which shows all that any code did.

Both keys also cover the operands' types, JAX's settings, the installed libraries and the hardware.
"""

import functools
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from jaxsync._cache.directory import T, read, write
from jaxsync._cache.keys import entry_for
from jaxsync._core import is_transformed
from jaxsync._gpu import with_memory_check

Describe = Callable[[], object]

#: Such a program holds the address of a Python function, which is gone with the process.
_CALLS_PYTHON = re.compile(r"@\w*callback|is_host_transfer = true|@CustomSPMDPartitioning")


def remembered(compute: Callable[[], T], devices: Sequence[jax.Device], describe: Describe) -> T:
    """`compute()`, or its result in an earlier run. The arguments are as for `compile_cached`."""
    entry = entry_for(describe, devices)
    return read(entry) or write(entry, compute(), devices)


def compile_cached(
    function: Callable[..., object],
    operands: Sequence[object],
    devices: Sequence[jax.Device],
    describe: Describe = lambda: None,
    **options: Any,
) -> jax.stages.Compiled:
    """`jax.jit(function, **options).lower(*operands).compile()`, or that of an earlier run.

    Args:
        operands: Arrays or their types. The program takes them all, also those that it ignores.
        devices: Those that it runs on, in order.
        describe: Returns all that `function` depends on besides its operands and the libraries'
            code, or None. With that, a hit does not even trace `function`.
    """
    entry = entry_for(lambda: (it := describe()) and (it, _types(operands), options), devices)
    if compiled := read(entry):
        return compiled
    # A new function, so that JAX's traces of it are freed. And all operands are kept, since the
    # text would not show which were dropped.
    traced = jax.jit(functools.partial(function), keep_unused=True, **options).trace(*operands)
    lowered = traced.lower()
    text = functools.cache(lowered.as_text)
    entry = entry or entry_for(
        lambda: (text(), _types(operands), _types(traced.out_info), options), devices, False
    )
    if entry and _CALLS_PYTHON.search(text()):
        entry = None
    return read(entry) or write(entry, lowered.compile(), devices)


def cached_jit(
    function: Callable[..., object],
    devices: Sequence[jax.Device],
    describe: Describe,
    **options: Any,
) -> Callable[..., Any]:
    """Like `jax.jit`, through `compile_cached`. Under a transformation JAX does the compiling."""
    jitted = with_memory_check(jax.jit(function, **options), devices)
    by_types: dict[Hashable, Any] = {}
    last = None

    def call(*operands: object) -> object:
        nonlocal last
        config: Any = jax.config
        is_debugged = config.jax_debug_nans or config.jax_debug_infs or config.jax_disable_jit
        if is_transformed() or is_debugged or config.jax_enable_pgle:
            return jitted(*operands)
        try:
            if last:
                return last(*operands)
        except (TypeError, ValueError):  # it has checked the operands, and has not started
            if by_types.get(_types(operands)) is last:
                raise
        if (types := _types(operands)) not in by_types:
            compiled = compile_cached(function, operands, devices, describe, **options)
            by_types[types] = with_memory_check(compiled, devices)
        last = by_types[types]
        return last(*operands)

    return call


def _types(tree: object) -> Hashable:
    def type_of(x: Any) -> Hashable:
        sharding = getattr(x, "sharding", None) if getattr(x, "committed", True) else None
        return str(aval := jax.typeof(x)), aval.weak_type, sharding

    leaves, structure = jax.tree.flatten(tree)
    return tuple(map(type_of, leaves)), structure
