"""Runs a plan on one device, inside `jax.pmap`. What it runs can be differentiated."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util

from jaxsync._core import AXIS, MASK_NAME
from jaxsync._norm import moments, sum_over_peers
from jaxsync._partition.planning import (
    Action,
    Layout,
    Op,
    Plan,
    Step,
    indexed_axes,
    is_listed,
    resized_params,
)
from jaxsync._partition.running.blocks import in_blocks
from jaxsync._partition.running.custom_rules import CUSTOM_RULES, run_with_rule, with_tangents
from jaxsync._partition.running.draws import draw_ahead
from jaxsync._partition.running.loops import run_with_bodies
from jaxsync._partition.running.random import random_rows
from jaxsync._partition.running.reductions import all_reduce, partial_result
from jaxsync._partition.running.remat import checkpointed, remat_pieces
from jaxsync._partition.running.share import Arrays, Share, keeping_types

_CALLBACKS = ("debug_print", "debug_callback", "io_callback")

#: The jitted function of each kind of block.
_Blocks = dict[Hashable, Callable[[Arrays, Share], Arrays]]


def replay(plan: Plan, args: Sequence[jax.Array], share: Share, remat: bool = False) -> Arrays:
    """With `remat`, its gradient keeps few activations, and computes the others again."""
    known = dict(zip(plan.inputs, args, strict=True))
    rest, blocks = draw_ahead(plan, known, share, _run), _Blocks()
    for piece, is_recomputed in remat_pieces(rest) if remat else [(rest, False)]:
        run = functools.partial(_run_piece, piece, [known[v] for v in piece.inputs], share, blocks)
        known.update(zip(piece.outputs, checkpointed(run) if is_recomputed else run(), strict=True))
    with keeping_types(plan.outputs):
        return [jnp.asarray(known[sharded], sharded.value.aval.dtype) for sharded in plan.outputs]


def _run_piece(plan: Plan, args: Arrays, share: Share, blocks: _Blocks) -> Arrays:
    known = dict(zip(plan.inputs, args, strict=True))
    for piece, key in in_blocks(plan):
        if key:
            block = blocks.setdefault(key, jax.jit(functools.partial(_run_piece, piece, blocks={})))
            results = block([known[sharded] for sharded in piece.inputs], share)
            known.update(zip(piece.outputs, results, strict=True))
            continue
        for step in piece.steps:
            with _source_of(step.op), keeping_types([*step.inputs, *step.outputs]):
                results = _run(step, [known[sharded] for sharded in step.inputs], share)
            known.update(zip(step.outputs, results, strict=True))
    return [known[sharded] for sharded in plan.outputs]


def _source_of(op: Op) -> contextlib.AbstractContextManager[object]:
    """Keeps the user's lines and scopes in profiles and errors."""
    if op.eqn is None:
        return contextlib.nullcontext()
    source = op.eqn.source_info
    scopes = source_info_util.current_name_stack() + source.name_stack
    return source_info_util.user_context(source.traceback, name_stack=scopes)


def _run(step: Step, args: Arrays, share: Share) -> Arrays:
    op = step.op
    is_own = any(sharded.is_own for sharded in step.outputs)
    if step.name == "constant":
        return [_constant(op, share, is_own)]
    if step.name in CUSTOM_RULES:
        return run_with_rule(step, args, share, replay)
    if step.bodies:
        return run_with_bodies(step, args, share, replay)
    if share.is_alone and step.name == "name" and op.params["name"] == MASK_NAME:
        return [share.mask(Layout(0), 1)]
    share = share.alone() if is_own else share
    if step.action is Action.ALL_REDUCE:
        return [all_reduce(op, args[0], share)]
    if (layout := next(filter(None, step.layouts), None)) is None:
        return op.bind(args) if share.is_alone else _on_whole_arrays(op, args, share)
    match step.action:
        case Action.ALL_GATHER:
            return [share.all_gather(args[0], layout, layout.rows_in(step.inputs[0].value.shape))]
        case Action.SLICE:
            return [share.slice(args[0], layout)]
        case Action.STATISTICS:
            return _statistics(op, args, share.mask(layout, args[0].ndim))
        case Action.PARTIAL:
            return [partial_result(step, args, share, lambda xs: _on_rows(step, xs, layout, share))]
    return _on_rows(step, args, layout, share)


def _constant(op: Op, share: Share, is_own: bool) -> jax.Array:
    if op.number is None:
        value = op.params["value"]
        return jnp.asarray(value) if op.outputs[0].ndim else value  # a scalar stays a literal
    number = share.numbers[op.number]
    if not is_own:
        return number
    # Only a number that is proportional to the rows, such as the count in a mean, is made own.
    whole, own = (rows.astype(number.dtype) for rows in (share.total, share.alone().count))
    return lax.div(number, whole) * own


def _on_whole_arrays(op: Op, args: Arrays, share: Share) -> Arrays:
    """Every device has the same operands, and must get the same results."""
    if op.name in _CALLBACKS:  # they have effects, so only the first device calls them
        zeros = [jnp.zeros(value.shape, value.aval.dtype) for value in op.outputs]
        results = lax.cond(lax.axis_index(AXIS) == 0, op.bind, lambda _: zeros, args)
        return [lax.psum(x, AXIS).astype(x.dtype) for x in results]
    if is_listed(op) or op.has_effects:
        return op.bind(args)
    # Its backward pass may not be linear, as that of a solver with few steps is not. So it gets the
    # true cotangent, where a listed primitive makes do with each device's part.
    return with_tangents(share.psum, op.bind(with_tangents(share.as_partial, args)))


def _on_rows(step: Step, args: Arrays, layout: Layout, share: Share) -> Arrays:
    op, placement = step.op, step.layouts
    params = resized_params(op, placement, share.padded_rows(layout))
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
            is_own = jnp.broadcast_to(jnp.array(columns), own.shape)
            args = [args[0], jnp.where(is_own, own, indices), *args[2:]]
    return op.bind(args, params)


def _statistics(op: Op, args: Arrays, is_real: jax.Array) -> Arrays:
    x, axes, peers = args[0], op.params["axes"], op.params["peers"]
    if op.name == "jaxsync_moments":
        return list(moments(x, functools.reduce(jnp.logical_and, args[1:], is_real), axes, peers))
    (total,) = sum_over_peers([x.sum(axes, keepdims=True, where=is_real)], peers)
    return [jnp.broadcast_to(total, x.shape)]
