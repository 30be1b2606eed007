"""Runs a plan on one device, inside `jax.pmap`. What it runs can be differentiated."""

import contextlib
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util

from jaxsync._core import AXIS, MASK_NAME, Peers
from jaxsync._norm import moments, sum_over_peers
from jaxsync._partition.planning import Action, Layout, Op, Plan, Step, indexed_axes, resized_params
from jaxsync._partition.running.custom_rules import CUSTOM_RULES, run_with_rule
from jaxsync._partition.running.loops import run_with_bodies
from jaxsync._partition.running.random import random_rows
from jaxsync._partition.running.share import Arrays, Share

#: Takes a `TOTAL` step and its result over the rows of this call, and returns the one to use.
OnTotal = Callable[[Step, jax.Array], jax.Array]

_MAXIMUM, _MINIMUM = (jnp.max, jnp.argmax), (jnp.min, jnp.argmin)
_EXTREMES: dict[str, Sequence[Callable[..., jax.Array]]] = {
    "reduce_max": _MAXIMUM,
    "reduce_or": _MAXIMUM,
    "reduce_min": _MINIMUM,
    "reduce_and": _MINIMUM,
}


def keep_total(step: Step, total: jax.Array) -> jax.Array:
    return total


def replay(
    plan: Plan, args: Sequence[jax.Array], share: Share, on_total: OnTotal = keep_total
) -> Arrays:
    known = dict(zip(plan.inputs, args, strict=True))
    for step in plan.steps:
        with _source_of(step.op):
            results = _run(step, [known[held] for held in step.inputs], share, on_total)
        known.update(zip(step.outputs, results, strict=True))
    return [jnp.asarray(known[held], held.value.aval.dtype) for held in plan.outputs]


def _source_of(op: Op) -> contextlib.AbstractContextManager[object]:
    """Keeps the user's lines and scopes in profiles and errors."""
    if op.eqn is None:
        return contextlib.nullcontext()
    source = op.eqn.source_info
    scopes = source_info_util.current_name_stack() + source.name_stack
    return source_info_util.user_context(source.traceback, name_stack=scopes)


def _run(step: Step, args: Arrays, share: Share, on_total: OnTotal) -> Arrays:
    op = step.op
    is_own = any(held.is_own for held in step.outputs)
    if step.name == "constant":
        if op.number is None:
            value = op.params["value"]  # a scalar stays a literal
            return [jnp.asarray(value) if op.outputs[0].ndim else value]
        number = share.numbers[op.number]
        if is_own:  # so it is proportional to the rows
            whole, own = (n.astype(number.dtype) for n in (share.total, share.alone().count))
            return [lax.div(number, whole) * own]
        return [number]
    if step.name in CUSTOM_RULES:
        return run_with_rule(step, args, share, replay)
    if step.bodies:
        return run_with_bodies(step, args, functools.partial(replay, share=share))
    if share.is_alone and step.name == "name" and op.params["name"] == MASK_NAME:
        return [share.mask(Layout(0), 1)]
    layout = next((held.layout for held in (*step.inputs, *step.outputs) if held.layout), None)
    if layout is None:
        return _bind(op, args, op.params)
    match step.action:
        case Action.GATHER:
            return [share.gather(args[0], layout, layout.rows_in(step.inputs[0].value.shape))]
        case Action.TAKE:
            return [share.take(args[0], layout)]
        case Action.STATISTICS:
            return _statistics(op, args, share.mask(layout, args[0].ndim))
        case Action.TOTAL:
            return [_total(step, args, layout, share.alone() if is_own else share, on_total)]
    return _in_pieces(step, args, layout, share)


def _bind(op: Op, args: Arrays, params: dict[str, object]) -> Arrays:
    results = op.primitive.bind(*args, **params)
    return list(results) if op.primitive.multiple_results else [results]


def _in_pieces(step: Step, args: Arrays, layout: Layout, share: Share) -> Arrays:
    op, placement = step.op, tuple(held.layout for held in (*step.inputs, *step.outputs))
    params = resized_params(op, placement, share.size_of(layout))
    if op.name in ("random_bits", "random_split") and not placement[0]:
        return [random_rows(args[0], op.outputs[0], layout, share)]
    if op.name == "iota" and params["dimension"] == layout.axis and not share.is_alone:
        positions = share.positions(layout, len(params["shape"])).astype(params["dtype"])
        return [jnp.broadcast_to(positions, params["shape"])]
    if "indices_are_sorted" in params and placement[0] and placement[1]:
        # Indices that point each row at itself now point at its place on this device.
        indices, columns = args[1], [axis == layout.axis for axis in indexed_axes(op)]
        if any(columns):
            own = lax.broadcasted_iota(indices.dtype, indices.shape, placement[1].axis)
            args = [
                args[0],
                jnp.where(jnp.broadcast_to(jnp.array(columns), own.shape), own, indices),
                *args[2:],
            ]
    return _bind(op, args, params)


def _statistics(op: Op, args: Arrays, is_real: jax.Array) -> Arrays:
    x, axes, peers = args[0], op.params["axes"], op.params["peers"]
    if op.name == "jaxsync_moments":
        return list(moments(x, functools.reduce(jnp.logical_and, args[1:], is_real), axes, peers))
    (total,) = sum_over_peers([x.sum(axes, keepdims=True, where=is_real)], peers)
    return [jnp.broadcast_to(total, x.shape)]


def _total(step: Step, args: Arrays, layout: Layout, share: Share, on_total: OnTotal) -> jax.Array:
    op = step.op
    if op.name in _EXTREMES:
        return on_total(step, _extreme(op, args[0], share.mask(layout, args[0].ndim), share))
    masked = [
        jnp.where(share.mask(held.layout, x.ndim), x, jnp.zeros((), x.dtype)) if held.layout else x
        for held, x in zip(step.inputs, args, strict=True)
    ]
    if op.name == "jaxsync_row_sum":
        peers: Peers = op.params["peers"]
        own = masked[0].sum(op.params["axes"])
        if peers.axis_name is None or peers.group_of:
            return sum_over_peers([own], peers)[0]
        return on_total(step, lax.psum(own, AXIS))
    if op.name == "scatter-add":  # its operand is whole, and must be added only once
        (own,) = _in_pieces(step, [jnp.zeros_like(args[0]), *masked[1:]], layout, share)
        return args[0] + on_total(step, _sum(own, share))
    return on_total(step, _sum(_in_pieces(step, masked, layout, share)[0], share))


def _sum(own: jax.Array, share: Share) -> jax.Array:
    """Half-precision parts are added in float32, as XLA adds within one device."""
    is_narrow = jnp.issubdtype(own.dtype, jnp.floating) and own.dtype.itemsize < 4
    return share.sum(own.astype(jnp.float32) if is_narrow else own).astype(own.dtype)


def _extreme(op: Op, x: jax.Array, is_real: jax.Array, share: Share) -> jax.Array:
    (reduce, locate), axes, dtype = _EXTREMES[op.name], op.params["axes"], x.dtype
    lowest: float
    highest: float
    if dtype == jnp.bool_:
        lowest, highest = False, True
    elif jnp.issubdtype(dtype, jnp.integer):
        lowest, highest = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    else:
        lowest, highest = -jnp.inf, jnp.inf
    x = jnp.where(is_real, x, jnp.array(lowest if reduce is jnp.max else highest, dtype))
    x = lax.collapse(jnp.moveaxis(x, axes, range(len(axes))), 0, len(axes))
    fixed = lax.stop_gradient(x)
    by_device = reduce(fixed, 0)[None] if share.is_alone else lax.all_gather(reduce(fixed, 0), AXIS)
    best = reduce(by_device, 0)
    if not jnp.issubdtype(dtype, jnp.floating):
        return best
    # Ties share the gradient equally, on whichever devices they are. XLA may compute `x` twice and
    # round it differently, so the winner is also found by its place.
    has_winner = share.is_alone or locate(by_device, 0) == lax.axis_index(AXIS)
    is_winner = has_winner & (lax.broadcasted_iota(jnp.int32, x.shape, 0) == locate(fixed, 0))
    ties = (is_winner | (fixed == best)) & jnp.isfinite(fixed)
    zero, count = share.sum(jnp.stack([(x - fixed).sum(0, where=ties), ties.sum(0, dtype)]))
    return best + zero / jnp.maximum(count, 1)
