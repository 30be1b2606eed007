"""The whole batch's gradient, with the activations of only one part of it at a time.

Take the contrastive loss `logsumexp(z @ z.T, 1).mean()`, where `z = model(x)`. Its stages are:

    1. for each part:  z = model(x)                                  only `z` is kept
    2. once:           keys = all_gather(z)
    3. for each part:  partial = logsumexp(z @ keys.T, 1).sum()
    4. once:           loss = all_reduce(partial) / len(x)

They run forward, and then backward. On the way back, stages 3 and 1 compute each part again, and
differentiate it at once. So the model runs twice.

The results are taken from that second run. The compiler then drops the first run of any stage whose
values the gradient does not need: that of stage 3 here, and of the whole model for a plain mean.
"""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxsync._core import at_least_float32
from jaxsync._grad.stages import plan_stages
from jaxsync._parallel import DeviceCall
from jaxsync._partition import Arrays, Plan, ShardedValue, Share, Step, is_float, replay

#: Ordered, since JAX would sort the keys of a plain dict.
Values = OrderedDict[ShardedValue, jax.Array]
#: Takes the cotangents of a stage's outputs, and gives those of its inputs.
Pullback = Callable[[Values], Values]


class MicroBatches:
    """Between stages, a value that differs from part to part is stacked along a first axis."""

    def __init__(self, call: DeviceCall, trained: Sequence[int], remat: bool) -> None:
        self._call, self._remat = call, remat
        self._plan = plan = call.program.plan
        self._trained = [plan.inputs[slot] for slot in trained]
        self._stages, self._carried = plan_stages(call, self._trained)
        self._by_part = {value for stage in self._stages[1::2] for value in stage.outputs}
        behind_loss = plan.upstream(plan.outputs[:1], _passes_gradient)
        read = {plan.outputs[0], *(value for step in behind_loss for value in step.inputs)}
        reached = plan.downstream(passes=_passes_gradient, inputs=self._trained)
        self._differentiated = set(filter(is_float, read & reached))

    def run(self, args: Arrays) -> tuple[Arrays, Arrays]:
        """The partial gradient in the trained inputs of the plan, and its outputs."""
        *stages, last = self._stages
        known = self._stacked(zip(self._plan.inputs, args, strict=True))
        pullbacks: dict[Plan, Pullback] = {}
        loss = self._plan.outputs[0]
        for number, stage in enumerate([*stages, dataclasses.replace(last, outputs=[loss])]):
            if number % 2:
                known |= self._scan(stage, known, OrderedDict())[0]
            else:
                outputs, pullbacks[stage] = self._vjp(self._at_once, stage, known)
                known |= outputs

        _, from_loss = pullbacks.popitem()
        cotangents = from_loss(OrderedDict({loss: self._call.weighted(jnp.ones_like(known[loss]))}))
        for stage in reversed(stages):
            given = _only(cotangents, stage.outputs)
            if stage in pullbacks:
                found = pullbacks[stage](given)
            elif given:
                outputs, found = self._scan(stage, known, given)
                known |= outputs
            else:
                continue
            cotangents.update(
                (v, cotangents[v] + g if v in cotangents else g) for v, g in found.items()
            )

        grads = [cotangents.get(value, jnp.zeros_like(known[value])) for value in self._trained]
        return grads, replay(last, self._joined(last.inputs, known), self._call.share)

    def _at_once(self, stage: Plan, known: Values) -> Values:
        results = self._replay(stage, self._joined(stage.inputs, known), self._call.share)
        return self._stacked(zip(stage.outputs, results, strict=True))

    def _scan(self, stage: Plan, known: Values, cotangents: Values) -> tuple[Values, Values]:
        """The outputs of `stage`, and given any `cotangents` of them, those of its inputs."""
        stacked = _only(known, filter(self._is_stacked, stage.inputs))
        state = _only(known, (old for old, new in self._carried.items() if new in stage.outputs))
        sums = OrderedDict(
            (value, jnp.zeros_like(known[value], at_least_float32(value.value.aval.dtype)))
            for value in stage.inputs
            if cotangents and value in self._differentiated and value not in stacked
        )

        def on_part(
            carry: tuple[Values, Values], part: tuple[jax.Array, Values, Values]
        ) -> tuple[tuple[Values, Values], tuple[Values, Values]]:
            (state, sums), (number, own, given) = carry, part

            def run(stage: Plan, values: Values) -> Values:
                args = [values[value] for value in stage.inputs]
                results = self._replay(stage, args, self._call.share.part(number))
                return OrderedDict(zip(stage.outputs, results, strict=True))

            if given:
                outputs, pullback = self._vjp(run, stage, known | state | own)
                found = pullback(given)
            else:
                outputs, found = run(stage, known | state | own), OrderedDict()
            state = OrderedDict(
                (v, outputs[self._carried[v]].astype(x.dtype)) for v, x in state.items()
            )
            sums = OrderedDict((value, total + found[value]) for value, total in sums.items())
            return (state, sums), (outputs, _only(found, own))

        parts = jnp.arange(len(self._call.share.counts)), stacked, cotangents
        (_, sums), by_part = lax.scan(on_part, (state, sums), parts)
        outputs, found = by_part
        return outputs, found | {v: total.astype(known[v].dtype) for v, total in sums.items()}

    def _vjp(
        self, run: Callable[[Plan, Values], Values], stage: Plan, known: Values
    ) -> tuple[Values, Pullback]:
        def function(varied: Values) -> tuple[Values, Values]:
            outputs = run(stage, known | varied)
            return _only(outputs, filter(self._differentiated.__contains__, outputs)), outputs

        inputs = _only(known, filter(self._differentiated.__contains__, stage.inputs))
        varied, pullback, outputs = jax.vjp(function, inputs, has_aux=True)
        return outputs, lambda given: pullback(
            OrderedDict((v, given.get(v, jnp.zeros_like(x))) for v, x in varied.items())
        )[0]

    def _replay(self, stage: Plan, args: Arrays, share: Share) -> Arrays:
        return replay(stage, args, share, self._remat and any(s.has_rows for s in stage.steps))

    def _is_stacked(self, value: ShardedValue) -> bool:
        return value in self._by_part or bool(value.layout and value.layout.length is None)

    def _stacked(self, pairs: Iterable[tuple[ShardedValue, jax.Array]]) -> Values:
        """Takes apart the arrays that hold the rows of all parts."""
        parts, size, found = len(self._call.share.counts), self._call.share.size, Values()
        for value, x in pairs:
            if (layout := value.layout) and self._is_stacked(value):
                shape, axis = layout.resized(x.shape, size), layout.axis
                x = x.reshape(*shape[:axis], layout.repeats, parts, -1, *shape[axis + 1 :])
                x = jnp.moveaxis(x, axis + 1, 0).reshape(parts, *shape)
            found[value] = x
        return found

    def _joined(self, values: Iterable[ShardedValue], known: Values) -> Arrays:
        """The inverse of `_stacked`. Of a value without rows, it takes the last part's."""

        def join(value: ShardedValue, x: jax.Array) -> jax.Array:
            if (layout := value.layout) is None:
                return x[:, 0] if value.is_partial else x[-1]
            shape, size = x.shape[1:], self._call.share.size
            rows = jnp.moveaxis(
                x.reshape(len(x), *layout.unfolded(shape, size)), 0, layout.axis + 1
            )
            return rows.reshape(layout.resized(shape, len(x) * size))

        return [join(v, known[v]) if self._is_stacked(v) else known[v] for v in values]


def _only(values: Mapping[ShardedValue, jax.Array], wanted: Iterable[ShardedValue]) -> Values:
    return OrderedDict((value, values[value]) for value in wanted if value in values)


def _passes_gradient(step: Step) -> bool:
    return step.name != "stop_gradient" and any(map(is_float, step.outputs))
