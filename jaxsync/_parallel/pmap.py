"""The one place that calls `jax.pmap`."""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import jax

from jaxsync._cache import cached_jit
from jaxsync._core import AXIS, Devices
from jaxsync._parallel.sharding import continued
from jaxsync._watch import in_no_generation

_Mapped = Callable[..., tuple[object, object]]

_DROPPED_BETWEEN_CLEARINGS = 64
_dropped = itertools.count(1)


def parallelize(
    function: _Mapped,
    devices: Devices,
    is_outermost: bool,
    then: Callable[..., object] | None,
    describe: Callable[[], object],
) -> Callable[..., Any]:
    """Maps `function(donated, (shared, arrays))` over the devices.

    `arrays` have a first axis over the local devices. The other two arguments are replicated, and
    the buffers of the first are given up. Of the two results, the first must be the same on all
    devices, which JAX does not check, and the second gains a first axis over them.
    `then` is that of a `Continued` body, and `describe` is for `compile_cached`.
    """
    options: dict[str, Any] = {"donate_argnums": 0}
    if is_outermost and devices.are_local_cpus:
        # On CPU, temporaries are allocated at every call, and each fresh page faults. So order the
        # program to need few. It also borrows the donated buffers that it does not read.
        options["compiler_options"] = cpu_compiler_options()
    if devices.spans_hosts:  # it takes each host's own arrays, so it cannot stand under `jit`
        mapped = _pmap(function, devices, donates=then is None)
        return continued(mapped, then, devices) if then else mapped
    mapped = _pmap_for_jit(function, devices)
    whole = continued(mapped, then, devices) if then else mapped
    return cached_jit(whole, devices.all, describe, **options)


def _pmap(function: _Mapped, devices: Devices, donates: bool) -> _Mapped:
    return jax.pmap(
        function,
        AXIS,
        # Nested, since JAX mistakes flat axes for one per leaf when their numbers happen to agree.
        in_axes=(None, (None, 0)),
        out_axes=(None, 0),
        devices=devices.all,
        axis_size=len(devices),
        donate_argnums=0 if donates else (),
    )


def _pmap_for_jit(function: _Mapped, devices: Devices) -> _Mapped:
    """`jax.pmap` keeps every function that it has mapped, and its own `jit` keeps their traces.

    So it gets a weak reference, and that `jit` is skipped. The caller's can be freed.
    """
    reference = weakref.ref(function)

    def weakly(donated: object, inputs: object) -> tuple[object, object]:
        with jax.disable_jit(False):
            return reference()(donated, inputs)  # type: ignore[misc]

    mapped = _pmap(weakly, devices, donates=False)

    @functools.wraps(function)  # which also keeps it alive
    def inlined(donated: object, inputs: object) -> tuple[object, object]:
        with jax.disable_jit():
            return mapped(donated, inputs)

    return inlined


def note_dropped_program() -> bool:
    """Now and then clears JAX's caches, and returns whether it did.

    They keep something for each shape, and on several hosts the whole program. Only a run that
    has outgrown the cache of programs gets here, and it is compiling all the time anyway.
    """
    if is_due := next(_dropped) % _DROPPED_BETWEEN_CLEARINGS == 0:
        jax.clear_caches()
    return is_due


@functools.cache
def cpu_compiler_options() -> dict[str, str | bool]:
    """Options for an outermost `jax.jit` on CPU, under which a training step needs less memory."""
    options: dict[str, str | bool] = {
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
        # Else the optimizer's state is copied before it is updated in place.
        "xla_cpu_copy_insertion_use_region_analysis": True,
        # Its time grows with the square of the depth, and the devices meet for each array anyway.
        "xla_disable_hlo_passes": "cpu-all-reduce-combiner",
    }
    try:
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            jax.jit(lambda: 0, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:  # XLA's options come and go
        return {}
    return options


_empty = jax.jit(lambda: None)


def tracing_context() -> object:
    """The same object while JAX would reuse a trace: with the same x64, precision or autocast."""
    with in_no_generation():
        return _empty.trace().jaxpr
