"""Functions with a derivative rule of their own.

The rule is part of the whole-batch program: it may clip a weight's gradient, or divide by the
batch size. So it is traced on the whole batch too, and planned like any other code.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Var

from jaxsync._core import Tracing, evaluate
from jaxsync._partition.planning import (
    Action,
    JaxprGraph,
    Op,
    Plan,
    ShardedValue,
    Step,
    is_zero,
    make_plan,
    trace_graph,
)
from jaxsync._partition.running.reductions import EXTREMES
from jaxsync._partition.running.share import Arrays, Share, keeping_types

CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")
_LINEAR = {"ALL_REDUCE", "add", "add_any", "sub", "neg", "convert_element_type", "reduce_sum"}
_LINEAR |= {"broadcast_in_dim", "reshape", "squeeze", "slice", "concatenate", "stack", "transpose"}

Pass = Literal["jvp", "forward", "backward"]
_Replay = Callable[[Plan, Arrays, Share], Arrays]


def is_float(sharded: ShardedValue) -> bool:
    return _is_inexact(sharded.value.aval)


def _is_inexact(aval: object) -> bool:
    return jax.dtypes.issubdtype(getattr(aval, "dtype", bool), jnp.inexact)


def differentiable_inputs(op: Op) -> list[int]:
    first = op.params.get("num_consts", 0)  # the rule knows nothing of closed-over values
    return [i for i, value in enumerate(op.inputs) if i >= first and _is_inexact(value.aval)]


def trace_rule_ahead(op: Op, tracing: Tracing) -> None:
    """Makes the rule a part of the graph, so that its constants can become data like any other.

    A tangent that is zero must stay out of a JVP rule, so that depends on which operands vary.
    """
    varied = differentiable_inputs(op)
    passes: list[Pass] = ["forward", "backward"] if op.name == "custom_vjp_call" else ["jvp"]
    if passes != ["jvp"] or len(varied) == 1:
        with contextlib.suppress(Exception):  # it is raised again if a derivative is asked for
            op.rules = {which: _trace_rule(op, varied, which, tracing) for which in passes}


def plan_rule(step: Step, varied: Sequence[int], which: Pass) -> Plan:
    """One pass of the rule on the whole batch, for derivatives in the `varied` operands.

    The plan takes the operands, and then the tangents or the cotangents, if the pass has any.
    """
    if (key := (which, *varied)) not in step.rules:
        with keeping_types([*step.inputs, *step.outputs]):
            step.rules[key] = _plan_rule(step, varied, which)
    return step.rules[key]


def _plan_rule(step: Step, varied: Sequence[int], which: Pass) -> Plan:
    changing, floats = [step.inputs[i] for i in varied], list(filter(is_float, step.outputs))
    given, results = {
        "jvp": (changing, [*step.outputs, *floats]),
        "forward": ([], list(step.outputs)),
        "backward": (floats, changing),
    }[which]
    op, tracing = step.op, step.bodies[0].tracing
    graph = op.rules.get(which) or _trace_rule(op, varied, which, tracing)
    if which == "backward" and op.rules:
        gradients = dict(zip(differentiable_inputs(op), graph.outputs, strict=True))
        graph = JaxprGraph(graph.inputs, graph.ops, [gradients[i] for i in varied])
    wanted = {position: sharded.layout for position, sharded in enumerate(results)}
    return make_plan(tracing, graph, [sharded.layout for sharded in (*step.inputs, *given)], wanted)


def _trace_rule(op: Op, varied: Sequence[int], which: Pass, tracing: Tracing) -> JaxprGraph:
    are_floats = [_is_inexact(value.aval) for value in op.outputs]

    def run(args: Arrays, given: Arrays) -> Arrays:
        def function(changed: Arrays) -> tuple[Arrays, Arrays]:
            new = dict(zip(varied, changed, strict=True))
            results = _bind(op, [new.get(i, arg) for i, arg in enumerate(args)])
            return list(itertools.compress(results, are_floats)), results

        primals = [args[i] for i in varied]
        if which == "jvp":
            _, tangents, results = jax.jvp(function, (primals,), (given,), has_aux=True)
            return results + tangents
        _, pull_back, results = jax.vjp(function, primals, has_aux=True)
        return results if which == "forward" else pull_back(given)[0]

    floats = list(itertools.compress(op.outputs, are_floats))
    given = {"jvp": [op.inputs[i] for i in varied], "forward": [], "backward": floats}[which]
    types = (
        [jax.ShapeDtypeStruct(value.shape, value.aval.dtype) for value in group]
        for group in (op.inputs, given)
    )
    graph = trace_graph(tracing, run, *types)
    if not tracing.as_written and any(inner.addresses_devices for inner in graph.all_ops()):
        raise ValueError(
            f"The derivative rule of {op.where()} addresses devices, but the function itself "
            "does not, and so runs on the whole batch. Write the rule for the whole batch too."
        )
    return graph


def plan_derivative(step: Step, which: Pass | None = None) -> Plan | None:
    """The plan of the rule, in all operands. None if the rule raises."""
    which = which or ("jvp" if step.name == "custom_jvp_call" else "backward")
    try:
        return plan_rule(step, differentiable_inputs(step.op), which)
    except Exception:  # it is raised again if a derivative is ever asked for
        return None


def has_additive_gradient(step: Step) -> bool:
    """Whether the gradients that `step` gives for parts of the batch add up to the whole batch's.

    JAX's own rules do. A custom one does not if it mixes rows, or clips the gradient of a weight.
    """
    if step.name not in CUSTOM_RULES:
        return True
    if (rule := plan_derivative(step)) is None:
        return False
    if step.name == "custom_jvp_call":  # linear by contract
        return not any(map(_mixes_rows, rule.steps))
    # The values of which each part has only an addend. They may only be scaled and added.
    sums = {cotangent for cotangent in rule.inputs[len(step.inputs) :] if not cotangent.layout}
    for inner in rule.steps:
        reads_sum = [value in sums for value in inner.inputs]
        if _gives_a_sum(inner, reads_sum):
            sums.update(inner.outputs)
        elif any(reads_sum) or _mixes_rows(inner):
            return False
    return all(out.layout or out in sums or is_zero(out.value) for out in rule.outputs)


def _mixes_rows(step: Step) -> bool:
    return any(inner.action not in (Action.LOCAL, Action.SLICE) for inner in step.with_nested())


def _gives_a_sum(step: Step, reads_sum: list[bool]) -> bool:
    if step.has_rows:
        return step.action is Action.PARTIAL and step.name not in EXTREMES and not any(reads_sum)
    is_scaled = (step.name, *reads_sum) in [
        ("mul", True, False),
        ("mul", False, True),
        ("div", True, False),
    ]
    return is_scaled or (step.name in _LINEAR and all(reads_sum))


def with_tangents(linear: Callable[[jax.Array], jax.Array], arrays: Arrays) -> Arrays:
    """`arrays` as they are, but `linear` is applied to their tangents, and so to cotangents."""
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(lambda primals, tangents: (identity(*primals), linear(*tangents)))
    return [identity(x) if _is_inexact(jax.typeof(x)) else x for x in arrays]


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
    varied = [i for i in differentiable_inputs(step.op) if type(changes[i]) is not SymbolicZero]
    found = replay(plan_rule(step, varied, "jvp"), args + [changes[i] for i in varied], share)
    results, of_floats = found[: len(step.outputs)], iter(found[len(step.outputs) :])
    return results, [
        next(of_floats) if is_float(sharded) else np.zeros(result.shape, jax.dtypes.float0)
        for sharded, result in zip(step.outputs, results, strict=True)
    ]


def _forward(step: Step, replay: _Replay, args: Any, share: Any) -> tuple[Arrays, Any]:
    varied = dict.fromkeys(i for i in differentiable_inputs(step.op) if args[i].perturbed)
    args, share = jax.custom_derivatives.custom_vjp_primal_tree_values((args, share))
    return replay(plan_rule(step, list(varied), "forward"), args, share), (args, share, varied)


def _backward(step: Step, replay: _Replay, saved: Any, cotangents: Any) -> tuple[Any, None]:
    """The rule gets true cotangents, and its results go back to the convention of `Share`."""
    args, share, varied = saved
    given = []
    for sharded, cotangent in zip(step.outputs, cotangents, strict=True):
        if is_float(sharded) and type(cotangent) is SymbolicZero:
            given.append(jnp.zeros(cotangent.shape, cotangent.dtype))
        elif is_float(sharded):
            given.append(cotangent if sharded.layout else share.psum(cotangent))
    gradients: list[jax.Array | None] = [None] * len(args)
    found = replay(plan_rule(step, list(varied), "backward"), args + given, share)
    for i, gradient in zip(varied, found, strict=True):
        if layout := step.inputs[i].layout:
            gradients[i] = jnp.where(share.mask(layout, gradient.ndim), gradient, 0)
        else:
            gradients[i] = share.as_partial(gradient)
    return gradients, None
