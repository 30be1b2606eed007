"""Trades time for memory in any model, by recomputing its forward pass piece by piece.

Of 100 layers in 10 pieces, the forward pass keeps only the 10 inputs of the pieces. The backward
pass runs one piece again at a time, and so holds 20 activations in place of 100.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxsync._core import evaluate, variables
from jaxsync._partition import Arrays

Result = TypeVar("Result")

# A layer is some tens of equations. With n layers, about sqrt(n) pieces need the least memory.
_EQUATIONS_PER_LAYER = 16


def rematerialized(function: Callable[[], Result]) -> Result:
    """Calls `function`. Its gradient keeps what passes between pieces, and recomputes the rest."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)()
    jaxpr = traced.jaxpr
    values = dict(zip(jaxpr.constvars, traced.consts, strict=True))
    pieces = list(_cut(jaxpr.eqns))
    last_use = {
        var: i for i, eqns in enumerate(pieces) for eqn in eqns for var in variables(eqn.invars)
    }
    last_use.update(dict.fromkeys(variables(jaxpr.outvars), len(pieces)))
    for number, eqns in enumerate(pieces):
        inputs = list({var: None for eqn in eqns for var in variables(eqn.invars) if var in values})
        outputs = [var for eqn in eqns for var in eqn.outvars if last_use.get(var, -1) > number]
        results = _checkpointed(jaxpr, eqns, {var: values[var] for var in inputs}, outputs)
        values.update(zip(outputs, results, strict=True))
    results = [atom.val if isinstance(atom, Literal) else values[atom] for atom in jaxpr.outvars]
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _cut(eqns: Sequence[JaxprEqn]) -> Iterator[list[JaxprEqn]]:
    """Pieces that produce about the same number of values."""
    sizes = [sum(math.prod(getattr(var.aval, "shape", ())) for var in eqn.outvars) for eqn in eqns]
    target = sum(sizes) / max(2, round(math.sqrt(len(eqns) / _EQUATIONS_PER_LAYER)))
    start = filled = 0
    for end, size in enumerate(sizes, 1):
        filled += size
        if filled >= target or end == len(eqns):
            yield list(eqns[start:end])
            start, filled = end, 0


def _checkpointed(
    jaxpr: Jaxpr, eqns: Sequence[JaxprEqn], inputs: dict[Var, jax.Array], outputs: Sequence[Var]
) -> Arrays:
    """Not `jax.checkpoint`: XLA on CPU drops its barrier, and then keeps the first results."""

    def piece(arrays: Arrays, eqns: Sequence[JaxprEqn] = eqns) -> Arrays:
        return evaluate(jaxpr, eqns, dict(zip(inputs, arrays, strict=True)), outputs)

    varied: list[int] = []

    def forward(primals: list[Any]) -> tuple[Arrays, Arrays]:
        varied[:] = [i for i, primal in enumerate(primals) if primal.perturbed]
        arrays = [primal.value for primal in primals]
        return piece(arrays), arrays

    def backward(arrays: Arrays, cotangents: Arrays) -> tuple[list[jax.Array | None]]:
        given = {i: c for i, c in enumerate(cotangents) if _carries_gradient(c)}
        # Making the inputs depend on the cotangents keeps XLA from merging this with the forward
        # pass, and from running it before the backward pass gets here.
        zero = sum(cotangent.ravel()[0].real * 0 for cotangent in given.values())
        arrays = [a + jnp.asarray(zero, a.dtype) if _carries_gradient(a) else a for a in arrays]

        def again(changed: dict[int, jax.Array]) -> dict[int, jax.Array]:
            # What has no results is a callback, which must not be called a second time.
            args = [changed.get(i, array) for i, array in enumerate(arrays)]
            results = piece(args, [eqn for eqn in eqns if eqn.outvars])
            return {i: results[i] for i in given}

        (gradients,) = jax.vjp(again, {i: arrays[i] for i in varied})[1](given)
        return ([gradients.get(i) for i in range(len(arrays))],)

    checkpointed = jax.custom_vjp(lambda arrays: piece(arrays))
    checkpointed.defvjp(forward, backward, symbolic_zeros=True)
    return checkpointed(list(inputs.values()))


def _carries_gradient(value: Any) -> bool:
    is_array = isinstance(value, jax.Array) and value.size > 0
    return is_array and jax.dtypes.issubdtype(value.dtype, jnp.inexact)
