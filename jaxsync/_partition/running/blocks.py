"""Finds the blocks that a plan repeats, so that JAX traces, differentiates and lowers one of each.

Write a letter for each step, the same for steps of the same name and shapes. A transformer reads

    a b  c d e f  c d e f  c d e f  g h

and is cut wherever its letters start to repeat. That is only a guess at where to cut. Two pieces
share their code only if their fingerprints are equal, so a layer with another hook or another
window gets code of its own. Constants that differ, such as the number of each layer's random draw,
are moved ahead of the block and become its operands, as its weights are.

XLA inlines the calls again, and compiles the same program as without them. A `lax.scan` over
stacked weights would shorten XLA's work too, but its copies slow every step down.
"""

import collections
from collections.abc import Hashable, Iterator, Sequence

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

from jaxsync._partition.planning import Plan, Step
from jaxsync._partition.running.custom_rules import CUSTOM_RULES, plan_derivative
from jaxsync._partition.running.fingerprints import fingerprint, step_fingerprint
from jaxsync._partition.running.share import is_wide

#: A call costs as much to trace as a few steps do.
_SHORTEST_BLOCK = 12

_Group = tuple[Sequence[Step], bool]


def in_blocks(plan: Plan) -> list[tuple[Plan, Hashable]]:
    """The pieces of `plan` in order, each with a key that its repeats share, or None."""
    if len(plan.steps) < 2 * _SHORTEST_BLOCK:
        return [(plan, None)]
    letters: dict[Hashable, int] = {}
    text = np.array([letters.setdefault(_outline(step), len(letters)) for step in plan.steps])
    groups, are_blocks = zip(*_groups(plan.steps, text), strict=True)
    pieces = plan.pieces(groups)
    keys = [is_block and _key(piece) for piece, is_block in zip(pieces, are_blocks, strict=True)]
    counts = collections.Counter(filter(None, keys))
    return [(p, key if counts[key] > 1 else None) for p, key in zip(pieces, keys, strict=True)]


def _outline(step: Step) -> Hashable:
    return step.name, *((v.value.shape, v.layout) for v in (*step.inputs, *step.outputs))


def _key(block: Plan) -> Hashable:
    """None for a block with values that `jit` would narrow, or cannot pass, such as references."""
    steps = list(block.all_steps())
    for sharded in (value for step in steps for value in (*step.inputs, *step.outputs)):
        is_array = isinstance(sharded.value.aval, jax.core.ShapedArray)
        if not is_array or (is_wide(sharded) and not jax.enable_x64.value):
            return None
    # A fingerprint has only a primitive's name, and only the text of a program that is not planned.
    # Two closures may share those.
    rules = [plan_derivative(step) for step in steps if step.name in CUSTOM_RULES]
    steps += (step for rule in rules if rule for step in rule.all_steps())
    code = [(s.op.primitive, *jaxprs_in_params(s.op.params)) for s in steps if not s.bodies]
    return fingerprint(block), tuple(code)


def _groups(steps: Sequence[Step], text: np.ndarray) -> Iterator[_Group]:
    """All steps in order, and for each group whether it is a block."""
    start, period, count = _longest_repeat(text)
    if count < 2:
        yield steps, False
        return
    end = start + period * count
    blocks = [steps[at : at + period] for at in range(start, end, period)]
    constants = (same for same in zip(*blocks, strict=True) if same[0].name == "constant")
    moved = {s for same in constants if len(set(map(step_fingerprint, same))) > 1 for s in same}
    yield from _groups(steps[:start], text[:start])
    for block in blocks:
        yield [step for step in block if step in moved], False
        yield [step for step in block if step not in moved], True
    yield from _groups(steps[end:], text[end:])


def _longest_repeat(text: np.ndarray) -> tuple[int, int, int]:
    """The start, period and count of the repeats that save the most steps."""
    # A period is the distance from some letter to the next of its kind.
    order = text.argsort(kind="stable")
    periods = np.unique(np.diff(order)[np.diff(text[order]) == 0])
    found = [(0, 0, 1)]
    for period in periods[periods >= _SHORTEST_BLOCK].tolist():
        breaks = np.flatnonzero(np.r_[True, text[period:] != text[:-period], True])
        longest = (lengths := np.diff(breaks) - 1).argmax()
        found.append((int(breaks[longest]), period, int(lengths[longest]) // period + 1))
    return max(found, key=lambda repeat: repeat[1] * (repeat[2] - 1))
