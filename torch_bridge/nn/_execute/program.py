"""A compiled function that, on a CPU, writes its large results over earlier ones that are dead.

Only this file's own buffers are ever donated, and never a user's tensor.
"""

import abc
import contextlib
import functools
import hashlib
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, Var, jaxprs_in_params
from jax.sharding import NamedSharding

from jaxsync.extend import (
    compile_cached,
    cpu_compiler_options,
    remembered,
    spare,
    with_memory_check,
    worth_recycling,
)
from torch_bridge.nn._execute.peers import Peers

Arrays = list[jax.Array]
Spec = jax.ShapeDtypeStruct

_MAX_LOANS = 32

#: Collectives that two threads launch in different orders can deadlock.
_launch_lock = threading.RLock()


class _Loan(NamedTuple):
    buffers: Arrays
    is_over: Callable[[], bool]


class Program(abc.ABC):
    """A compiled `function(*operands) -> (results, others)` that recycles the memory of `results`.

    Args:
        recycled: The positions of the results that are written over earlier ones.
        specs: Those of the buffers that each call is given.
    """

    wiring: str | None = None

    def __init__(self, recycled: list[int], specs: list[Spec]) -> None:
        self._recycled, self._specs = recycled, specs
        self._loans: deque[_Loan] = deque(maxlen=_MAX_LOANS)

    @abc.abstractmethod
    def __call__(self, *operands: object, peers: Peers | None) -> tuple[Arrays, Any, Arrays]:
        """What the function returns, and the buffers for `lend`."""

    def trace(self, jitted: Any, operands: Sequence[object]) -> None:
        """Traces the function of a program that may be from the cache, and checks that it fits."""
        if _wiring(jitted.trace(*operands).jaxpr.jaxpr) != self.wiring:
            raise RuntimeError(
                "A pass of the model was traced otherwise than when it was cached. Please report "
                "that, and set `JAXSYNC_CACHE=off`."
            )

    def lend(self, buffers: Arrays, is_over: Callable[[], bool]) -> None:
        """Lets a later call overwrite the buffers, once `is_over` says that no one reads them."""
        if buffers:
            with _launch_lock:
                self._loans.append(_Loan(buffers, is_over))

    def is_recycled(self, position: int) -> bool:
        return position in self._recycled

    def release(self) -> None:
        with _launch_lock:
            self._loans.clear()

    def _free_buffers(self) -> Arrays:
        with _launch_lock:
            for position, loan in enumerate(self._loans):
                if loan.is_over():
                    del self._loans[position]
                    return loan.buffers
        blanks = [np.empty(spec.shape, spec.dtype) for spec in self._specs]
        return jax.device_put(blanks, [spec.sharding for spec in self._specs], may_alias=False)


class RecyclingProgram(Program):
    """Compiles the function as one program for all of `devices`.

    Args:
        operands: Arrays, or their specs with shardings.
        sharding_of: Where a result lies, from its position and shape. If None, none is recycled.
        spares: Buffers that XLA may use for temporaries. With them, it also gets a second buffer
            for each replicated result: a gradient exists before and after its sum over the devices.
        describe: For the cache of programs. On a hit there, `function` is not traced.
    """

    def __init__(
        self,
        function: Callable[..., tuple[Arrays, Any]],
        operands: Sequence[object],
        sharding_of: Callable[[int, tuple[int, ...]], NamedSharding] | None,
        devices: Sequence[jax.Device],
        spares: Sequence[Spec] | None = None,
        describe: Callable[[], object] = lambda: None,
    ) -> None:
        jitted, self._is_cpu = jax.jit(function), devices[0].platform == "cpu"

        def outline() -> tuple[list[Spec], str]:
            traced = jitted.trace(*operands)
            return [Spec(x.shape, x.dtype) for x in traced.out_info[0]], _wiring(traced.jaxpr.jaxpr)

        def checked(*arrays: object) -> tuple[Arrays, Any]:
            self.trace(jitted, arrays)
            return jitted(*arrays)

        # A backward pass reads residuals by position, so it fits only one wiring of the forward.
        results, self.wiring = remembered(outline, devices, describe)
        results = results if self._is_cpu and sharding_of else []
        recycled = worth_recycling([x.size * x.dtype.itemsize for x in results])
        specs = [
            Spec(results[i].shape, results[i].dtype, sharding=sharding_of(i, results[i].shape))  # type: ignore[misc]
            for i in recycled
        ]
        spares = [] if spares is None or not self._is_cpu else [*filter(_is_summed, specs), *spares]
        super().__init__(recycled, [*specs, *spares])
        compiled = compile_cached(
            functools.partial(_recycling, checked, self._recycled, self._specs),
            [self._specs, *operands],
            devices,
            lambda: (it := describe()) and (it, self.wiring),
            donate_argnums=0,
            compiler_options=cpu_compiler_options() if self._is_cpu else None,
        )
        self._run = with_memory_check(compiled, devices)
        self._lock = _launch_lock if len(devices) > 1 else contextlib.nullcontext()

    def __call__(self, *operands: object, peers: Peers | None) -> tuple[Arrays, Any, Arrays]:
        with self._lock:
            results, others, spares = self._run(self._free_buffers(), *operands)
            if self._is_cpu:  # the operands are torch's memory, which it may write to after this
                jax.block_until_ready((results, others))
        return results, others, [*(results[i] for i in self._recycled), *spares]


def _wiring(jaxpr: Jaxpr) -> str:
    """A digest of which primitive reads which value."""
    numbers: dict[Var, int] = {}

    def named(*atoms: object) -> list[int]:
        return [numbers.setdefault(x, len(numbers)) for x in atoms if isinstance(x, Var)]

    steps = [
        (
            eqn.primitive.name,
            named(*eqn.invars, *eqn.outvars),
            *map(_wiring, jaxprs_in_params(eqn.params)),
        )
        for eqn in jaxpr.eqns
    ]
    return hashlib.sha256(repr((steps, named(*jaxpr.invars, *jaxpr.outvars))).encode()).hexdigest()


def _is_summed(spec: Spec) -> bool:
    return spec.sharding.is_fully_replicated and spec.sharding.num_devices > 1


def _recycling(
    function: Callable[..., tuple[Arrays, Any]],
    recycled: list[int],
    specs: list[Spec],
    donated: Arrays,
    *operands: object,
) -> tuple[Arrays, Any, Arrays]:
    results, others = function(*operands)
    for position, spec in zip(recycled, specs, strict=False):
        results[position] = jax.lax.with_sharding_constraint(results[position], spec.sharding)
    if not specs[len(recycled) :]:
        return results, others, []
    # Filled last, so that XLA can put temporaries there until then.
    last: Any = sum(x.ravel()[0].real for x in results if x.size)
    spares = [
        jax.lax.with_sharding_constraint(spare(spec, last), spec.sharding)
        for spec in specs[len(recycled) :]
    ]
    return results, others, spares
