"""One run of a user's function of a model and a batch, recorded as a graph."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsync._batch import RowArray, Signature, is_text
from jaxsync._core import Fixed, Structure, Tracing, flatten, is_array, is_stand_in, offering_keys
from jaxsync._model import Assignments, Path, Skeleton, call_on_model
from jaxsync._norm import refusing_plain_linen_batch_norm
from jaxsync._parallel.checks import Check, Checked, collecting_checks
from jaxsync._parallel.kept_calls import KEPT_CALL, KeptCalls
from jaxsync._parallel.matching import is_users_rule
from jaxsync._parallel.stored_arrays import StoredArrays, take_stored_arrays
from jaxsync._partition import (
    BY_ROWS,
    JaxprGraph,
    Layout,
    Plan,
    inlined,
    make_plan,
    trace_graph,
    trace_rule_ahead,
)
from jaxsync._watch import Watch


@jax.tree_util.register_static
@dataclass(frozen=True)
class OutputForm:
    """A result without its arrays."""

    structure: Structure
    #: None for the next array, and an int for that leaf of the batch, handed through as it is.
    leaves: tuple[Fixed | int | None, ...]
    paths: tuple[str, ...]
    #: If there are any, the last leaf is their `Checked.failure`, which is no part of the result.
    checks: tuple[Check, ...]

    @property
    def array_paths(self) -> list[str]:
        return [path for path, leaf in zip(self.paths, self.leaves, strict=True) if leaf is None]

    def fill(self, arrays: Iterable[object], handed_through: Callable[[int], object] = int) -> Any:
        return self.structure.unflatten(self.leaves_with(arrays, handed_through))

    def leaves_with(
        self, arrays: Iterable[object], handed_through: Callable[[int], object]
    ) -> list[Any]:
        remaining = iter(arrays)

        def value(leaf: Fixed | int | None) -> object:
            if isinstance(leaf, int):
                return handed_through(leaf)
            return leaf.value if isinstance(leaf, Fixed) else next(remaining)

        return list(map(value, self.leaves))


class Forward(NamedTuple):
    """A function, and the types of the model and the batch that it is called with."""

    function: Callable[..., object]
    skeleton: Skeleton
    signature: Signature
    #: Python values to pass for leaves of the batch, by index.
    others: Mapping[int, object]
    #: Whether only one derivative is ever taken of it.
    is_outermost: bool
    kept_calls: KeptCalls | None = None


class Trace(NamedTuple):
    """What one run computed, and what it did in Python.

    The graph takes the model's arrays, the batch's, and a key for code without a generator of its
    own. It returns the arrays of the result, the model's changed arrays, and the `stored` ones.
    """

    forward: Forward
    tracing: Tracing
    graph: JaxprGraph
    form: OutputForm
    changed_slots: tuple[int, ...]
    #: The plain values that it assigned to the model.
    assigned: Assignments
    stored: StoredArrays
    watch: Watch


def trace(forward: Forward, tracing: Tracing, watch: Watch) -> Trace:
    """Runs the function's Python under a new `watch`. If it raises, what it wrote is undone."""
    function, skeleton, signature, others, is_outermost, kept_calls = forward
    found: list[Any] = []
    watch.add("function", function)
    watch.include(skeleton.python_values())
    for i, (path, spec) in enumerate(zip(signature.paths, signature.specs, strict=True)):
        watch.add(path, spec.value if isinstance(spec, Fixed) else others.get(i))

    def run(state: list[jax.Array], arrays: list[jax.Array], key: jax.Array) -> list[jax.Array]:
        def call(model: Any, nodes: Mapping[Path, object]) -> tuple[list[jax.Array], OutputForm]:
            arguments = signature.unflatten(arrays, others)
            keeping = kept_calls.intercepting(nodes) if kept_calls else contextlib.nullcontext()
            with (
                refusing_plain_linen_batch_norm(),
                offering_keys(key),
                keeping,
                collecting_checks() as checks,
                watch,
            ):
                return _split_result(function(model, *arguments), checks, others)

        (outputs, form), changed, assigned = call_on_model(call, skeleton, state)
        stored_arrays, stored = take_stored_arrays(watch)
        found[:] = form, tuple(changed), assigned, stored
        return [*outputs, *changed.values(), *stored_arrays]

    types = [slot.plain for slot in skeleton.slots], signature.abstract_arrays(tracing.rows)
    try:
        graph = trace_graph(tracing, run, *types, jax.eval_shape(jax.random.key, 0))
    except BaseException:
        watch.undo()
        raise
    if is_outermost and (users_rules := list(filter(is_users_rule, graph.all_ops()))):
        with Watch({}) as rules:
            for op in users_rules:
                trace_rule_ahead(op, tracing)
        watch.include(rules)
        watch.written += rules.written
    for op in graph.all_ops():  # JAX holds on to the user's own arrays, which may change in place
        value = op.params["value"] if op.name == "constant" else None
        if isinstance(value, np.ndarray) and not getattr(value, "weak_type", False):
            op.params["value"] = np.array(value)
    return Trace(forward, tracing, graph, *found, watch)  # type: ignore[call-arg]


def without_kept_calls(run: Trace) -> Trace:
    return run._replace(graph=inlined(run.graph, KEPT_CALL))


def plan_of(run: Trace) -> Plan:
    specs = run.forward.signature.array_specs()
    layouts = [Layout(spec.axis) if isinstance(spec, RowArray) else None for spec in specs]
    inputs = [None] * len(run.forward.skeleton.slots) + layouts + [None]
    results = len(run.form.array_paths)
    wanted = {i: BY_ROWS if i < results else None for i in range(len(run.graph.outputs))}
    return make_plan(run.tracing, run.graph, inputs, wanted)


def _split_result(
    result: object, checks: list[Checked], others: Mapping[int, object]
) -> tuple[list[jax.Array], OutputForm]:
    handed = {id(x): i for i, x in others.items() if is_stand_in(x) or is_text(x)}
    flat = flatten(result, "output", lambda x: id(x) in handed or is_text(x), objects=True)
    if checked := checks and Checked.joined(checks):
        flat.leaves.append(checked.failure)
        flat.paths.append("(checks)")
    arrays, leaves = [], list[Fixed | int | None]()
    for leaf, path in zip(flat.leaves, flat.paths, strict=True):
        if id(leaf) in handed:
            leaves.append(handed[id(leaf)])
        elif is_array(leaf):
            arrays.append(jnp.asarray(leaf))
            leaves.append(None)
        else:
            _refuse_hidden_arrays(leaf, path)
            leaves.append(Fixed(leaf))
    return arrays, OutputForm(
        flat.structure, tuple(leaves), tuple(flat.paths), checked.checks if checked else ()
    )


def _refuse_hidden_arrays(leaf: object, path: str) -> None:
    contents = jax.tree.leaves([leaf, list(getattr(leaf, "__dict__", {}).values())])
    if any(isinstance(value, jax.core.Tracer) for value in contents):
        raise TypeError(
            f"`{path}` is a {type(leaf).__name__} that holds arrays, and cannot leave a parallel "
            "call. Return its arrays, or make it a dataclass or a registered pytree."
        )
