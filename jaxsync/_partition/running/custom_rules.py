"""Functions with a derivative rule of their own.

The rule is part of the whole-batch program: it may clip a weight's gradient, or divide by the
batch size. So it is traced on the whole batch too, and planned like any other code.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Var

from jaxsync._core import evaluate
from jaxsync._partition.planning import Held, JaxprGraph, Op, Plan, Step, SymbolicArray, make_plan
from jaxsync._partition.running.share import Arrays, Share

CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")

Pass = Literal["jvp", "forward", "backward"]
_Replay = Callable[[Plan, Arrays, Share], Arrays]


def is_float(held: Held) -> bool:
    return jax.dtypes.issubdtype(held.value.aval.dtype, jnp.inexact)


def differentiable_inputs(step: Step) -> list[int]:
    first = step.op.params.get("num_consts", 0)  # the rule knows nothing of closed-over values
    return [i for i, held in enumerate(step.inputs) if i >= first and is_float(held)]


def rule_function(step: Step, varied: Sequence[int], which: Pass) -> Callable[..., Arrays]:
    """One pass of the rule on the whole batch, for derivatives in the `varied` operands.

    It takes the operands, and then the tangents or the cotangents, if the pass has any.
    """
    floats = [i for i, held in enumerate(step.outputs) if is_float(held)]

    def run(args: Arrays, given: Arrays) -> Arrays:
        def function(changed: Arrays) -> tuple[Arrays, Arrays]:
            new = dict(zip(varied, changed, strict=True))
            results = _bind(step.op, [new.get(i, arg) for i, arg in enumerate(args)])
            return [results[i] for i in floats], results

        primals = [args[i] for i in varied]
        if which == "jvp":
            _, tangents, results = jax.jvp(function, (primals,), (given,), has_aux=True)
            return results + tangents
        _, pull_back, results = jax.vjp(function, primals, has_aux=True)
        return results if which == "forward" else pull_back(given)[0]

    return run


def plan_rule(step: Step, varied: Sequence[int], which: Pass) -> Plan:
    changing, floats = [step.inputs[i] for i in varied], list(filter(is_float, step.outputs))
    given, results = {
        "jvp": (changing, [*step.outputs, *floats]),
        "forward": ([], list(step.outputs)),
        "backward": (floats, changing),
    }[which]
    tracing = step.bodies[0].tracing
    types = ([abstract(held.value) for held in group] for group in (step.inputs, given))
    graph = JaxprGraph.of(tracing(rule_function(step, varied, which), *types))
    wanted = {position: held.layout for position, held in enumerate(results)}
    return make_plan(tracing, graph, [held.layout for held in (*step.inputs, *given)], wanted)


def abstract(value: SymbolicArray) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(value.shape, value.aval.dtype)


def _bind(op: Op, args: Arrays) -> Arrays:
    inputs, outputs = ([Var(v.aval) for v in values] for values in (op.inputs, op.outputs))
    eqn = op.eqn.replace(invars=[*inputs], outvars=outputs)  # type: ignore[union-attr]
    template = getattr(op.params["call_jaxpr"], "jaxpr", op.params["call_jaxpr"])
    return evaluate(template, [eqn], dict(zip(inputs, args, strict=True)), outputs)


def run_with_rule(step: Step, args: Arrays, share: Share, replay: _Replay) -> Arrays:
    # The share is an argument, since JAX may call the rule after the present trace has ended.
    def primal(args: Arrays, share: Share) -> Arrays:
        return replay(step.bodies[0], args, share)

    if step.name == "custom_jvp_call":
        with_jvp = jax.custom_jvp(primal)
        with_jvp.defjvp(functools.partial(_jvp, step, replay), symbolic_zeros=True)
        return with_jvp(args, share)
    with_vjp = jax.custom_vjp(primal)
    forward, backward = (functools.partial(rule, step, replay) for rule in (_forward, _backward))
    with_vjp.defvjp(forward, backward, symbolic_zeros=True)
    return with_vjp(args, share)


def _jvp(step: Step, replay: _Replay, primals: Any, tangents: Any) -> tuple[Arrays, list[Any]]:
    (args, share), changes = primals, tangents[0]
    varied = [i for i in differentiable_inputs(step) if type(changes[i]) is not SymbolicZero]
    found = replay(plan_rule(step, varied, "jvp"), args + [changes[i] for i in varied], share)
    results, of_floats = found[: len(step.outputs)], iter(found[len(step.outputs) :])
    return results, [
        next(of_floats) if is_float(held) else np.zeros(result.shape, jax.dtypes.float0)
        for held, result in zip(step.outputs, results, strict=True)
    ]


def _forward(step: Step, replay: _Replay, args: Any, share: Any) -> tuple[Arrays, Any]:
    varied = dict.fromkeys(i for i in differentiable_inputs(step) if args[i].perturbed)
    args, share = jax.custom_derivatives.custom_vjp_primal_tree_values((args, share))
    return replay(plan_rule(step, list(varied), "forward"), args, share), (args, share, varied)


def _backward(step: Step, replay: _Replay, saved: Any, cotangents: Any) -> tuple[Any, None]:
    """The rule gets true cotangents, and its results go back to the convention of `Share`."""
    args, share, varied = saved
    given = []
    for held, cotangent in zip(step.outputs, cotangents, strict=True):
        if is_float(held) and type(cotangent) is SymbolicZero:
            given.append(jnp.zeros(cotangent.shape, cotangent.dtype))
        elif is_float(held):
            given.append(cotangent if held.layout else share.sum(cotangent))
    gradients: list[jax.Array | None] = [None] * len(args)
    found = replay(plan_rule(step, list(varied), "backward"), args + given, share)
    for i, gradient in zip(varied, found, strict=True):
        if layout := step.inputs[i].layout:
            gradients[i] = jnp.where(share.mask(layout, gradient.ndim), gradient, 0)
        else:
            gradients[i] = share.as_part(gradient)
    return gradients, None
