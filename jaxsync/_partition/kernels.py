"""Tells the planner that code which it cannot read, such as a fused kernel, keeps rows apart."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxsync._core import in_parallel_call

_row_wise_p = Primitive("jaxsync_row_wise")
_row_wise_p.multiple_results = True


def row_wise(
    function: Callable[..., Any], operands: object, multiplications: int, **options: Hashable
) -> Any:
    """`function(operands, **options)`, which each device then calls on its own rows.

    The first axis of every array holds the rows, or has size 1 in an operand that serves them all.
    The call has no derivative, so make it inside a `jax.custom_vjp`.

    Args:
        function: Defined at the top of a module, since programs are compared by it.
        multiplications: For each row. They count towards the share of repeated work.

    Examples:
        >>> row_wise(jax.numpy.cumsum, jax.numpy.ones((2, 3)), 0, axis=1).tolist()
        [[1.0, 2.0, 3.0], [1.0, 2.0, 3.0]]
    """
    if not in_parallel_call():  # `jit` has to see a kernel to spread it over devices
        return function(operands, **options)
    arrays, tree = jax.tree.flatten(operands)
    results: Any = jax.tree.structure(
        jax.eval_shape(functools.partial(function, **options), operands)
    )
    call = function, tree, tuple(options.items())
    return jax.tree.unflatten(
        results, _row_wise_p.bind(*arrays, call=call, multiplications=multiplications)
    )


def _run(*arrays: jax.Array, call: tuple[Any, ...], multiplications: int) -> list[jax.Array]:
    function, tree, options = call
    return jax.tree.leaves(function(tree.unflatten(arrays), **dict(options)))


@_row_wise_p.def_abstract_eval
def _(*avals: Any, **params: Any) -> list[Any]:
    results = jax.eval_shape(functools.partial(_run, **params), *avals)
    return [avals[0].update(shape=x.shape, dtype=x.dtype) for x in results]


def _batched(arrays: Any, axes: Any, **params: Any) -> tuple[list[jax.Array], list[int]]:
    results = jax.vmap(functools.partial(_run, **params), tuple(axes))(*arrays)
    return results, [0] * len(results)


_row_wise_p.def_impl(_run)
mlir.register_lowering(_row_wise_p, mlir.lower_fun(_run))
batching.primitive_batchers[_row_wise_p] = _batched
