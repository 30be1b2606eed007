"""Runs loops, branches and other primitives with inner programs, each body by its own plan."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxsync._partition.planning import Layout, Step, scan_counts, solve_operands
from jaxsync._partition.running.share import Arrays, Share


def run_with_bodies(
    step: Step, args: Arrays, share: Share, replay: Callable[..., Arrays]
) -> Arrays:
    op, bodies = step.op, [functools.partial(replay, body, share=share) for body in step.bodies]
    params = op.params
    if platforms := params.get("branches_platforms"):  # a branch may not compile on the others
        pairs = zip(platforms, bodies, strict=True)
        branches = {name: body for names, body in pairs for name in names or ["default"]}
        return lax.platform_dependent(args[1:], **branches)
    if op.name == "cond":
        return lax.switch(args[0], bodies, args[1:])
    if op.name == "scan":
        fixed, carried, _ = scan_counts(op)

        def advance(carry: Arrays, slices: Arrays) -> tuple[Arrays, Arrays]:
            results = bodies[0](args[:fixed] + carry + slices)
            return results[:carried], results[carried:]

        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        carry, stacked = lax.scan(
            advance, args[fixed : fixed + carried], args[fixed + carried :], **options
        )
        return carry + stacked
    if op.name == "while":
        split, start = params["cond_nconsts"], len(args) - len(op.outputs)
        return lax.while_loop(
            lambda carry: bodies[0](args[:split] + carry)[0],
            lambda carry: bodies[1](args[split:start] + carry),
            args[start:],
        )
    if op.name == "custom_linear_solve":
        return _run_solve(step, args, share, bodies)
    prevents_cse = params["prevent_cse"] is not False
    return jax.checkpoint(
        lambda args: bodies[0](args), prevent_cse=prevents_cse, policy=params["policy"]
    )(args)


def _run_solve(
    step: Step, args: Arrays, share: Share, bodies: Sequence[Callable[[Arrays], Arrays]]
) -> Arrays:
    spans, rhs = solve_operands(step.op)
    unknowns = len(args[rhs])

    def without_nans(x: jax.Array, layout: Layout) -> jax.Array:
        """The cotangent of padding is zero, for which an iterative solver may divide 0 by 0."""
        return jnp.where(share.mask(layout, x.ndim) | jnp.isfinite(x), x, 0)

    def solve(body: int, matvec: object, b: Arrays) -> tuple[Arrays, Arrays]:
        results = bodies[body](args[spans[body]] + b)
        layouts = filter(None, step.layouts[rhs])
        return list(map(without_nans, results[:unknowns], layouts)), results[unknowns:]

    # The bodies are the product and the solver, each followed by its transpose if that is given.
    forward, *transposed = (
        functools.partial(solve, i) for i in range(len(bodies) // 2, len(bodies))
    )
    solution, extra = lax.custom_linear_solve(
        lambda x: bodies[0](args[spans[0]] + x),
        args[rhs],
        forward,
        next(iter(transposed), None),
        has_aux=True,
    )
    return solution + extra
