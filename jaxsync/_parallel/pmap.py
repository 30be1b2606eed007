"""The one place that calls `jax.pmap`."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxsync._core import AXIS, Devices
from jaxsync._parallel.sharding import ContinuedCall


def parallelize(
    function: Callable[..., tuple[Any, Any]],
    devices: Devices,
    is_outermost: bool,
    then: Callable[..., object] | None = None,
) -> Callable[..., Any]:
    """Maps `function(donated, (shared, arrays))` over the devices.

    `arrays` have a first axis over the local devices. The other two arguments are replicated, and
    the buffers of the first are given up. Of the two results, the first must be the same on all
    devices, which JAX does not check, and the second gains a first axis over them.
    `then` is that of a `Continued` body.
    """
    mapped = jax.pmap(
        function,
        AXIS,
        # Nested, since JAX mistakes flat axes for one per leaf when their numbers happen to agree.
        in_axes=(None, (None, 0)),
        out_axes=(None, 0),
        devices=devices.all,
        axis_size=len(devices),
        donate_argnums=() if then else 0,
    )
    if not (is_outermost and devices.are_local_cpus):
        jit = functools.partial(jax.jit, donate_argnums=0)
        return ContinuedCall(mapped, then, devices, jit) if then else mapped
    # On CPU, temporaries are allocated at every call, and each fresh page faults. So order the
    # program to need few, and keep donated buffers that it does not read, which XLA can borrow.
    jit = functools.partial(
        jax.jit, donate_argnums=0, keep_unused=True, compiler_options=cpu_compiler_options()
    )
    return ContinuedCall(mapped, then, devices, jit) if then else jit(mapped)


def trace_ahead(mapped: Any, operands: tuple[Any, ...]) -> None:
    """Traces without running. The call that follows finds the trace in JAX's cache."""
    if hasattr(mapped, "trace"):
        mapped.trace(*operands)
    else:
        mapped.lower(*operands)


@functools.cache
def cpu_compiler_options() -> dict[str, str | bool]:
    """Options for an outermost `jax.jit` on CPU, under which a training step needs less memory."""
    options: dict[str, str | bool] = {
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
        # Else the optimizer's state is copied before it is updated in place.
        "xla_cpu_copy_insertion_use_region_analysis": True,
    }
    try:
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            jax.jit(lambda: 0, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:  # XLA's options come and go
        return {}
    return options


@jax.tree_util.register_static
class _Token:
    pass


_token_of_context = jax.jit(lambda: _Token())


def tracing_context() -> object:
    """The same object while JAX would reuse a trace: with the same x64, precision or autocast."""
    return _token_of_context.eval_shape()
