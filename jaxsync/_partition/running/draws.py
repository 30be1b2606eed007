"""Makes the small random draws of a plan side by side, before its other steps.

On CPU each use of JAX's generator is a loop that XLA compiles by itself, even if it only derives a
key. The dropout of a transformer with 12 layers has 150 of them, which are half of its compilation.
But they depend on nothing that the layers compute. So the steps that are alike run as one `vmap`,
which gives the same numbers:

    k1 = fold_in(key, 1);  m1 = bits(k1)        k = vmap(fold_in)(key, [1, 2])
    k2 = fold_in(key, 2);  m2 = bits(k2)        m1, m2 = vmap(bits)(k)
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsync._core import taken_apart
from jaxsync._partition.planning import Action, Plan, ShardedValue, Step, is_threefry
from jaxsync._partition.running.fingerprints import step_fingerprint
from jaxsync._partition.running.share import Arrays, Known, Share, keeping_types

_DRAWS = {"random_fold_in", "random_split", "random_bits"}
_BEFORE_DRAWS = {"constant", "random_wrap", "random_unwrap", "convert_element_type", "add"}
_BEFORE_DRAWS |= {"random_seed", "slice", "squeeze", "unstack"}
#: In entries on one device. All early draws are in memory at once.
_LARGEST_EARLY_DRAW = 2**16


def draw_ahead(
    plan: Plan, known: Known, share: Share, run: Callable[[Step, Arrays, Share], Arrays]
) -> Plan:
    """Adds the early draws to `known`, and returns the rest of the plan."""
    late = plan.downstream(lambda step: not _can_be_early(step, share))
    draws = (value for step in plan.steps if step.name in _DRAWS for value in step.outputs)
    depths: dict[ShardedValue, int] = {}
    groups = collections.defaultdict[tuple[int, Hashable], list[Step]](list)
    for step in plan.upstream(value for value in draws if value not in late):
        depth = 1 + max((depths.get(value, 0) for value in step.inputs), default=0)
        depths.update(dict.fromkeys(step.outputs, depth))
        groups[depth, step_fingerprint(step)].append(step)

    places: dict[ShardedValue, tuple[jax.Array, int]] = {}

    def stacked(values: Sequence[ShardedValue]) -> jax.Array:
        stacks, rows = zip(*(places.get(value, (None, 0)) for value in values), strict=True)
        if stacks[0] is not None and all(stack is stacks[0] for stack in stacks):
            return stacks[0][np.array(rows)]
        return jnp.stack([jnp.asarray(known[value], value.value.aval.dtype) for value in values])

    for _, steps in sorted(groups.items(), key=lambda item: item[0][0]):
        first = steps[0]
        with keeping_types([*first.inputs, *first.outputs]):
            if len(steps) == 1 or not first.inputs:
                results = run(first, [known[value] for value in first.inputs], share)
                known.update(pair for s in steps for pair in zip(s.outputs, results, strict=True))
                continue
            operands = list(map(stacked, zip(*(step.inputs for step in steps), strict=True)))
            results = jax.vmap(functools.partial(run, first), (0, None))(operands, share)
            for i, stack in enumerate(results):
                values = [step.outputs[i] for step in steps]
                places.update((value, (stack, row)) for row, value in enumerate(values))
                rows = lax.platform_dependent(stack, cpu=_rows_on_cpu, default=list)
                known.update(zip(values, rows, strict=True))
    rest = [step for step in plan.steps if depths.keys().isdisjoint(step.outputs)]
    return dataclasses.replace(plan, inputs=list(known), steps=rest)


def _can_be_early(step: Step, share: Share) -> bool:
    if step.action is not Action.LOCAL or step.name not in _DRAWS | _BEFORE_DRAWS:
        return False
    for value, layout, *_ in (*step.inputs, *step.outputs):
        shape = layout.resized(value.shape, share.padded_rows(layout)) if layout else value.shape
        # Under `vmap`, other generators than the default one draw other numbers.
        is_exact = jnp.issubdtype(value.aval.dtype, jnp.integer) or is_threefry(value)
        if not is_exact or math.prod(shape) > _LARGEST_EARLY_DRAW:
            return False
    return True


def _rows_on_cpu(stack: jax.Array) -> Arrays:
    return taken_apart(stack.ravel(), [stack.shape[1:]] * len(stack))
