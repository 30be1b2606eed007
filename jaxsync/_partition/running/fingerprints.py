"""Tells whether two plans run the same code, on batches of any size.

The plans of `x.mean()` for 7 rows and for 12 differ in the length of `x` and in the divisor. A
fingerprint has neither: it gives every sharded axis a fixed number of rows, and a constant that
reaches the devices as data its place among those. So the two share one compilation.
"""

import hashlib
import re
from collections.abc import Hashable, Sequence

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr

from jaxsync._core import Tracing
from jaxsync._partition.planning import (
    Action,
    Op,
    Plan,
    ShardedValue,
    Step,
    make_plan,
    resized_params,
)
from jaxsync._partition.running.custom_rules import CUSTOM_RULES, plan_derivative

# Sizes are proportional to the rows, so any one number of rows shows them all.
_ROWS = 2
#: What `loops.py` reads from the parameters, besides the bodies.
_OPTIONS = (
    "length",
    "reverse",
    "unroll",
    "policy",
    "prevent_cse",
    "cond_nconsts",
    "branches_platforms",
)


def fingerprint(plan: Plan, inside: Sequence[str] = ()) -> Hashable:
    """Covers the derivative rules too. `inside` names those whose plan this is a part of."""
    places = {sharded: place for place, sharded in enumerate(plan.inputs)}
    steps: list[Hashable] = [tuple(map(_type, plan.inputs))]
    for step in plan.steps:
        rules = () if step.bodies else _hidden_rules(step.op, plan.tracing, inside)
        steps.append((tuple(map(places.get, step.inputs)), step_fingerprint(step, inside), rules))
        places.update((sharded, place) for place, sharded in enumerate(step.outputs, len(places)))
    return plan.tracing.as_written, tuple(steps), tuple(places[sharded] for sharded in plan.outputs)


def step_fingerprint(step: Step, inside: Sequence[str] = ()) -> Hashable:
    types = tuple(map(_type, (*step.inputs, *step.outputs)))
    return step.action, step.name, types, _details(step, inside)


def _type(sharded: ShardedValue) -> Hashable:
    value, layout, *flags = sharded
    shape = layout.resized(value.shape, _ROWS) if layout else value.shape
    return shape, getattr(value.aval, "dtype", None), layout, *flags


def _details(step: Step, inside: Sequence[str]) -> Hashable:
    op = step.op
    if step.action in (Action.ALL_REDUCE, Action.ALL_GATHER, Action.SLICE):
        return None
    if op.name == "constant":
        return _digest(op.params["value"]) if op.number is None else op.number
    if step.bodies:
        options = tuple(op.params.get(name) for name in _OPTIONS)
        rule = _rule(step, inside) if op.name in CUSTOM_RULES else None
        return tuple(fingerprint(body, inside) for body in step.bodies), options, rule
    params = resized_params(op, step.layouts, _ROWS) if step.has_rows else op.params
    if op.name == "jaxsync_moments":  # only errors name the layer
        params = params | {"minimum": params["minimum"][1]}
    return tuple((name, _comparable(value, op)) for name, value in sorted(params.items()))


def _rule(step: Step, inside: Sequence[str]) -> Hashable:
    body = step.op.params["call_jaxpr"]
    name = str(getattr(body, "jaxpr", body).debug_info.func_src_info)
    if name in inside:  # a rule usually calls its own function
        return name
    rules = [plan_derivative(step)]
    if step.name == "custom_vjp_call":  # under `grad`, its results come from the forward rule
        rules.append(plan_derivative(step, "forward"))
    return tuple(rule and fingerprint(rule, [*inside, name]) for rule in rules)


def _hidden_rules(op: Op, tracing: Tracing, inside: Sequence[str]) -> Hashable:
    """A body that runs as it is counts by its text, which does not show its derivative rules."""
    if not (op.bodies and any(inner.name in CUSTOM_RULES for inner in op.with_nested())):
        return ()
    plans = (make_plan(tracing, body, [None] * len(body.inputs), {}) for body in op.bodies)
    return tuple(fingerprint(plan, inside) for plan in plans)


def _comparable(value: object, op: Op) -> Hashable:
    if isinstance(value, Jaxpr | ClosedJaxpr):
        constants = tuple(map(_digest, getattr(value, "consts", ())))
        inner = [i.params["value"] for i in op.with_nested() if i.name == "constant"]
        return re.sub("0x[0-9a-f]+", "", str(value)), constants, tuple(map(_digest, inner))
    if isinstance(value, list | tuple):
        return tuple(_comparable(item, op) for item in value)
    return value


def _digest(array: object) -> Hashable:
    if isinstance(array, jax.core.Tracer):
        return object()  # equal to no other
    if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return hashlib.blake2b(np.asarray(array).tobytes()).digest()
