"""The gradient of a batch's loss, taken at once or over micro-batches."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import ArrayLike

from jaxsync._core import AXIS, at_least_float32, divide_or_zero
from jaxsync._grad.losses import Figures, Mean, Sum, own_figures, terms_of
from jaxsync._grad.remat import rematerialized
from jaxsync._parallel import DeviceCall, DevicePart, Outcome
from jaxsync._partition import Arrays, RunningTotals, Schedule, Totals, empty_totals, keep_total

Changed = dict[int, jax.Array]  # the model's new arrays, by slot


class Gradients(NamedTuple):
    #: This device's part. The parts of all devices add up to the gradient.
    own: Arrays
    figures: Figures
    changed: Changed


def gradients(
    call: DeviceCall,
    state: Sequence[jax.Array],
    trained: Sequence[int],
    salt: Sequence[ArrayLike],
    remat: bool = False,
) -> Gradients:
    """The gradient in the `trained` slots, the whole batch's figures, and the changed state."""
    differentiate = functools.partial(differentiate_part, trained=trained, remat=remat)
    if len(call.counts) == 1:
        grads, outcome, _ = differentiate(part := call.part(), state, salt)
        return Gradients(
            grads, lax.psum(own_figures(part, outcome), AXIS), call.agreed(outcome.changed)
        )
    zeros = [jnp.zeros_like(state[slot], at_least_float32(state[slot].dtype)) for slot in trained]
    in_parts = _exactly if call.stretches[0].is_whole_batch else _averaged
    grads, figures, changed = in_parts(call, state, salt, differentiate, zeros)
    pairs = zip(grads, trained, strict=True)
    return Gradients([grad.astype(state[slot].dtype) for grad, slot in pairs], figures, changed)


def differentiate_part(
    part: DevicePart,
    state: Sequence[jax.Array],
    salt: Sequence[ArrayLike],
    new_totals: Callable[[], RunningTotals] | None = None,
    *,
    trained: Sequence[int],
    remat: bool = False,
) -> tuple[Arrays, Outcome, Totals]:
    def loss(params: Arrays) -> tuple[jax.Array, tuple[Outcome, Totals]]:
        def forward() -> tuple[Outcome, Totals]:
            arrays, totals = (
                replaced(state, dict(zip(trained, params, strict=True))),
                new_totals and new_totals(),
            )
            return part.forward(arrays, salt, totals or keep_total), totals.so_far if totals else {}

        outcome, totals = rematerialized(forward) if remat else forward()
        return part.weighted(terms_of(outcome)["loss"].mean, part.share.total), (outcome, totals)

    grads, (outcome, totals) = jax.grad(loss, has_aux=True)([state[slot] for slot in trained])
    return grads, outcome, totals


_Differentiate = Callable[..., tuple[Arrays, Outcome, Totals]]


def _exactly(
    call: DeviceCall,
    state: Sequence[jax.Array],
    salt: Sequence[ArrayLike],
    differentiate: _Differentiate,
    zeros: Arrays,
) -> Gradients:
    """Runs the whole batch's program on each part. `micro_batches.py` explains how."""
    program, parts, _ = call.stretches[0]
    schedule: Schedule = program.schedule  # type: ignore[assignment]
    slots, outputs = program.trace.changed_slots, len(program.layouts)
    per_part = {
        slot
        for place, slot in enumerate(slots, outputs)
        if place not in schedule.final_outputs
        and (place in schedule.statistics or call.slot(slot).is_a(nnx.BatchStat))
    }
    start = {slot: state[slot] for slot in slots}, empty_totals(program.plan)
    last = jnp.flatnonzero(call.counts.any(1), size=len(parts)).max()

    def totals_for(
        known: Totals, part: DevicePart, number: jax.Array, earlier: Totals
    ) -> RunningTotals:
        return RunningTotals(program.plan, known, earlier, number == 0, part.rows, part.share.total)

    def advanced(old: Changed, new: Changed, part: DevicePart, number: jax.Array) -> Changed:
        """Batch norm moves on with each part that has rows. Other state moves once."""
        new = call.agreed(new, number)
        moves = {slot: part.rows > 0 if slot in per_part else number == last for slot in slots}
        return {
            slot: jnp.where(moves[slot], new[slot].astype(old[slot].dtype), old[slot])
            for slot in slots
        }

    def find_totals(
        known: Totals, carry: tuple[Changed, Totals], number: jax.Array
    ) -> tuple[tuple[Changed, Totals], None]:
        part = call.part(0, number)
        totals = totals_for(known, part, number, carry[1])
        outcome = part.forward(replaced(state, carry[0]), salt, totals)
        return (advanced(carry[0], outcome.changed, part, number), totals.so_far), None

    known: Totals = {}
    for wanted in schedule.passes:
        (_, found), _ = lax.scan(
            functools.partial(find_totals, known), start, jnp.arange(len(parts))
        )
        known = known | {place: found[place] for place in wanted}

    def add_part(
        carry: tuple[Changed, Totals, Arrays], number: jax.Array
    ) -> tuple[tuple[Changed, Totals, Arrays], Figures]:
        part, (changed, earlier, sums) = call.part(0, number), carry
        new_totals = functools.partial(totals_for, known, part, number, earlier)
        grads, outcome, totals = differentiate(part, replaced(state, changed), salt, new_totals)
        sums = [
            total + jnp.where(part.rows > 0, grad, 0)
            for total, grad in zip(sums, grads, strict=True)
        ]
        return (advanced(changed, outcome.changed, part, number), totals, sums), own_figures(
            part, outcome
        )

    (changed, _, grads), by_part = lax.scan(add_part, (*start, zeros), jnp.arange(len(parts)))
    # What the program reduced is complete at the last part. What it left in rows is in pieces.
    form, figures = program.trace.form, OrderedDict[str, Mean | Sum]()
    for (name, figure), place in zip(
        by_part.items(), form.fill(range(outputs)).values(), strict=True
    ):
        if isinstance(figure, Sum):
            figures[name] = Sum(
                figure.value.sum(0) if program.layouts[place.summed] else figure.value[last]
            )
        else:
            figures[name] = Mean(
                figure.value[last],
                figure.weight.sum() if place.weight is None else figure.weight[last],
            )
    return Gradients(grads, lax.psum(figures, AXIS), changed)


def _averaged(
    call: DeviceCall,
    state: Sequence[jax.Array],
    salt: Sequence[ArrayLike],
    differentiate: _Differentiate,
    zeros: Arrays,
) -> Gradients:
    """Takes each part as a batch of its own, and averages as over the batches of an epoch."""

    def add_part(
        stretch: int, carry: tuple[Changed, Arrays], number: jax.Array
    ) -> tuple[tuple[Changed, Arrays], Figures]:
        part, (changed, sums) = call.part(stretch, number), carry
        grads, outcome, _ = differentiate(part, replaced(state, changed), [*salt, number])
        figures = lax.psum(own_figures(part, outcome), AXIS)
        sums = [
            total + grad * figures["loss"].weight.astype(total.dtype)
            for total, grad in zip(sums, grads, strict=True)
        ]
        new = call.agreed(outcome.changed, number)
        return (
            {slot: new.get(slot, old).astype(old.dtype) for slot, old in changed.items()},
            sums,
        ), figures

    slots = {slot for stretch in call.stretches for slot in stretch.program.trace.changed_slots}
    carry, pieces = ({slot: state[slot] for slot in slots}, zeros), []
    for stretch, (_, parts, _) in enumerate(call.stretches):
        carry, piece = lax.scan(functools.partial(add_part, stretch), carry, jnp.array(parts))
        pieces.append(piece)
    by_part: Figures = jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *pieces)
    figures = OrderedDict((name, _pooled(figure)) for name, figure in by_part.items())
    weight = by_part["loss"].weight.sum()  # type: ignore[union-attr]
    return Gradients([divide_or_zero(grad, weight) for grad in carry[1]], figures, carry[0])


def _pooled(by_part: Mean | Sum) -> Mean | Sum:
    if isinstance(by_part, Sum):
        return Sum(by_part.value.sum(0))
    weight = by_part.weight.sum()
    return Mean(divide_or_zero((by_part.value * by_part.weight).sum(), weight), weight)


def replaced(arrays: Sequence[jax.Array], changed: Mapping[int, jax.Array]) -> Arrays:
    return [changed.get(index, array) for index, array in enumerate(arrays)]
