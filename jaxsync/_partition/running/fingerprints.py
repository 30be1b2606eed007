"""Tells whether two plans run the same code, on batches of any size."""

import hashlib
import re
from collections.abc import Hashable, Sequence

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr

from jaxsync._partition.planning import Action, Held, Op, Plan, Step, resized_params
from jaxsync._partition.running.custom_rules import CUSTOM_RULES, differentiable_inputs, plan_rule

# Sizes are proportional to the rows, so any one number of rows shows them all.
_ROWS = 2
#: What `control_flow` reads from the parameters, besides the bodies.
_LOOP_OPTIONS = ("length", "reverse", "unroll", "policy", "prevent_cse", "cond_nconsts")


def fingerprint(plan: Plan, inside: Sequence[str] = ()) -> Hashable:
    """Covers the derivative rules too. `inside` names those whose plan this is a part of."""
    places = {held: place for place, held in enumerate(plan.inputs)}
    steps: list[Hashable] = [tuple(map(_type, plan.inputs))]
    for step in plan.steps:
        inputs, types = tuple(places[held] for held in step.inputs), tuple(map(_type, step.outputs))
        steps.append((step.action, step.name, inputs, types, _details(step, inside)))
        places.update((held, place) for place, held in enumerate(step.outputs, len(places)))
    return plan.tracing.is_per_device, tuple(steps), tuple(places[held] for held in plan.outputs)


def _type(held: Held) -> Hashable:
    value, layout, is_own = held
    shape = layout.resized(value.shape, _ROWS) if layout else value.shape
    return shape, getattr(value.aval, "dtype", None), layout, is_own


def _details(step: Step, inside: Sequence[str]) -> Hashable:
    op = step.op
    if step.action in (Action.GATHER, Action.TAKE):
        return None
    if op.name == "constant":
        return _digest(op.params["value"]) if op.number is None else op.number
    if step.bodies:
        options = tuple(op.params.get(name) for name in _LOOP_OPTIONS)
        rule = _rule(step, inside) if op.name in CUSTOM_RULES else None
        return tuple(fingerprint(body, inside) for body in step.bodies), options, rule
    placement = tuple(held.layout for held in (*step.inputs, *step.outputs))
    params = resized_params(op, placement, _ROWS) if step.has_rows else op.params
    return tuple((name, _comparable(value, op)) for name, value in sorted(params.items()))


def _rule(step: Step, inside: Sequence[str]) -> Hashable:
    body = step.op.params["call_jaxpr"]
    name = str(getattr(body, "jaxpr", body).debug_info.func_src_info)
    if name in inside:  # a rule usually calls its own function
        return name
    which = "jvp" if step.name == "custom_jvp_call" else "backward"
    try:
        return fingerprint(plan_rule(step, differentiable_inputs(step), which), [*inside, name])  # type: ignore[arg-type]
    except Exception as error:  # it is raised again if a derivative is ever asked for
        return type(error).__name__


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
