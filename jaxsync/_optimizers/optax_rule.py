"""An Optax transformation as an update rule, with the extra arguments that it asks for."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.extend.core import Literal
from jax.tree_util import PyTreeDef

from jaxsync._cache import digest
from jaxsync._core import AXIS
from jaxsync._model import Path
from jaxsync._optimizers import optax_states as states
from jaxsync._optimizers.clipping import clipping_inside
from jaxsync._optimizers.interface import Arrays, Gradients, Objective

# A chain hides which keywords its parts need, and some parts refuse those that they do not know.
# So each set is tried in turn, on shapes alone.
_KEYWORD_SETS = (
    ("value",),
    (),
    ("value", "grad", "value_fn"),  # line searches
    ("grad_fn",),  # SAM
    ("value", "grad_fn", "obj_fn"),  # Sophia
    ("value", "grad", "value_fn", "grad_fn", "obj_fn"),
)

#: The paths of parameters that joined the run at the same step, after its start.
Cohort = frozenset[Path]
Flag = jax.Array | bool


@dataclass(frozen=True)
class OptaxRule:
    """Optax counts steps once for all parameters, which would spoil Adam's bias correction for a
    layer that is unfrozen later. So each cohort has bias counts of its own, which follow the
    transformation's arrays in the state. Schedules keep the count of the whole run.
    """

    update: optax.TransformUpdateFn
    keywords: tuple[str, ...]
    params_tree: PyTreeDef
    param_types: tuple[jax.ShapeDtypeStruct, ...]
    state_tree: PyTreeDef
    own_types: tuple[jax.ShapeDtypeStruct, ...]
    cohorts: tuple[Cohort, ...] = ()
    can_be_sharded: bool = False
    skips_unused = False

    @functools.cached_property
    def _nnx_trees(self) -> list[PyTreeDef]:
        """Of the parameters and the state, in the form that `optax_states` reads."""
        params, state = (
            tree.unflatten(range(tree.num_leaves)) for tree in (self.params_tree, self.state_tree)
        )
        return [jax.tree.structure(states.as_nnx(tree, params)) for tree in (params, state)]

    @functools.cached_property
    def _paths(self) -> list[Path | None]:
        params = self._nnx_trees[0].unflatten(range(self.params_tree.num_leaves))
        return [role.parameter for role in states.roles(params)]

    @functools.cached_property
    def _abstract_state(self) -> optax.OptState:
        return self._read(self.own_types)

    @functools.cached_property
    def roles(self) -> list[states.StateRole]:
        return states.roles(self._abstract_state)

    @functools.cached_property
    def bias_counts(self) -> list[int]:
        return states.bias_counts(self._abstract_state)

    @functools.cached_property
    def state_names(self) -> list[str]:
        names = states.leaf_names(self._abstract_state)
        cohorts = range(len(self.cohorts))
        return names + [f"cohort {n}.{names[i]}" for n in cohorts for i in self.bias_counts]

    @functools.cached_property
    def accumulates(self) -> bool:
        return bool(states.accumulators(self._abstract_state))

    @property
    def state_types(self) -> list[jax.ShapeDtypeStruct]:
        return [*self.own_types, *[self.own_types[i] for i in self.bias_counts] * len(self.cohorts)]

    @property
    def description(self) -> object:
        """For the cache of programs. An update with the user's code in it is known by its trace."""
        try:
            update: object = digest((self.update, self.params_tree, self.state_tree))
        except Exception:
            update = (
                _trial(self, self.tree(self.own_types))[0],
                repr((self.params_tree, self.state_tree)),
            )
        return update, self.keywords, self.own_types, self.cohorts, self.can_be_sharded

    def tree(self, state: Sequence[object]) -> optax.OptState:
        """The state as the transformation knows it."""
        return self.state_tree.unflatten(state[: len(self.own_types)])

    def cohort_counts(self, state: Sequence[jax.Array], cohort: int) -> Arrays:
        start = len(self.own_types) + cohort * len(self.bias_counts)
        return list(state[start : start + len(self.bias_counts)])

    def apply(
        self,
        params: Arrays,
        grads: Gradients,
        state: Arrays,
        hyperparameters: jax.Array | None,
        objective: Objective,
    ) -> tuple[Arrays, Arrays]:
        def step(own: Arrays) -> tuple[Arrays, Arrays]:
            new_params, new_state = self._step(params, grads, self.tree(own), objective)
            return new_params, like_types(jax.tree.leaves(new_state), self.own_types)

        new_params, new_state = step(state)
        for number, cohort in enumerate(self.cohorts):
            # The whole tree again, so that norms across it stay whole. XLA drops what is not used.
            counts = dict(zip(self.bias_counts, self.cohort_counts(state, number), strict=True))
            its_params, its_state = step([counts.get(i, array) for i, array in enumerate(state)])
            for i in (i for i, path in enumerate(self._paths) if path in cohort):
                new_params[i] = its_params[i]
            for i in (i for i, role in enumerate(self.roles) if role.parameter in cohort):
                new_state[i] = its_state[i]
            new_state += [its_state[i] for i in self.bias_counts]
        return new_params, new_state

    def has_updated(self, before: Sequence[object], after: Sequence[object]) -> list[Flag]:
        """For each parameter, whether a step between these states did more than accumulate."""
        flags: list[Flag] = [True] * len(self._paths)
        for old, new in zip(
            *(states.accumulators(self._read(s)) for s in (before, after)), strict=True
        ):
            if isinstance(new, optax.ApplyEvery):
                sums, emitted = new.grad_acc, new.count == 0
            else:
                sums, emitted = new.acc_grads, new.gradient_step != old.gradient_step
            held = {role.parameter for role in states.roles(sums)}  # None if they are flattened
            flags = [
                flag & emitted if held & {path, None} else flag
                for flag, path in zip(flags, self._paths, strict=True)
            ]
        return flags

    def evaluation_weights(self, params: Arrays, state: Arrays) -> Arrays:
        if self.can_be_sharded:
            return params
        tree = self._nnx_trees[0].unflatten(params)
        return jax.tree.leaves(states.evaluation_weights(tree, self._read(state)))

    def _read(self, state: Sequence[object]) -> optax.OptState:
        return self._nnx_trees[1].unflatten(state[: self.state_tree.num_leaves])

    def _step(
        self, params: Arrays, grads: Gradients, state: optax.OptState, objective: Objective
    ) -> tuple[Arrays, optax.OptState]:
        tree = self.params_tree.unflatten
        offered = _keywords(objective, self.params_tree)
        updates, state = self.update(
            tree(grads), state, tree(params), **{name: offered[name] for name in self.keywords}
        )
        return jax.tree.leaves(optax.apply_updates(tree(params), updates)), state


class Probed(NamedTuple):
    rule: OptaxRule
    initial_state: Callable[[Arrays], Arrays]


def probe(
    transformation: optax.GradientTransformation,
    clip_grad_norm: float | None,
    params_tree: PyTreeDef,
    types: Sequence[jax.ShapeDtypeStruct],
) -> Probed:
    """Finds out how the transformation wants to be called, or raises an error that names it."""
    params = params_tree.unflatten(types)
    if _is_lookahead(transformation, params):
        transformation = states.with_slow_weights(transformation)
    state = jax.eval_shape(transformation.init, params)
    state_tree = jax.tree.structure(state)
    if clip_grad_norm is not None and states.accumulators(state):
        transformation = clipping_inside(transformation, clip_grad_norm)
    errors = []
    for keywords in _KEYWORD_SETS:
        rule = OptaxRule(transformation.update, keywords, params_tree, tuple(types), state_tree, ())
        try:
            jaxpr, (after, other_weights) = _trial(rule, state)
        except Exception as error:
            errors.append(error)
            continue
        # A state that began in other dtypes than it has later would compile the step twice.
        own = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in after)
        calls_loss = any(name.endswith("_fn") for name in keywords)
        can_be_sharded = not (calls_loss or jaxpr.effects or other_weights)
        rule = replace(rule, own_types=own, can_be_sharded=can_be_sharded)
        return Probed(rule, _initializer(transformation, rule))
    raise _refusal(state, errors[0]) from errors[0]


def _initializer(
    transformation: optax.GradientTransformation, rule: OptaxRule
) -> Callable[[Arrays], Arrays]:
    """Most of a state is zeros. NumPy makes those, since XLA would compile a kernel for each."""

    @jax.jit
    def whole(arrays: Arrays) -> Arrays:
        state = transformation.init(rule.params_tree.unflatten(arrays))
        return like_types(jax.tree.leaves(state), rule.own_types)

    jaxpr = whole.trace(list(rule.param_types)).jaxpr.jaxpr
    filled = {
        e.outvars[0]: e.invars[0] for e in jaxpr.eqns if e.primitive.name == "broadcast_in_dim"
    }
    sources = (x if isinstance(x, Literal) else filled.get(x) for x in jaxpr.outvars)
    known: list[Any] = [
        np.broadcast_to(np.array(x.val, like.dtype), like.shape) if isinstance(x, Literal) else None
        for x, like in zip(sources, rule.own_types, strict=True)
    ]

    @jax.jit
    def others(arrays: Arrays) -> Arrays:
        return [array for array, its in zip(whole(arrays), known, strict=True) if its is None]

    def initial_state(arrays: Arrays) -> Arrays:
        computed = iter(others(arrays) if any(its is None for its in known) else ())
        return [next(computed) if its is None else its for its in known]

    return initial_state


def like_types(arrays: Arrays, types: Sequence[jax.ShapeDtypeStruct]) -> Arrays:
    """Also makes weakly typed arrays strong, since JAX compiles anew when that changes."""
    return [
        array
        if jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key)
        else jnp.broadcast_to(jnp.asarray(array, like.dtype), like.shape)
        for array, like in zip(arrays, types, strict=True)
    ]


def _trial(rule: OptaxRule, state: optax.OptState) -> Any:
    step = functools.partial(_trial_step, rule)
    return jax.make_jaxpr(step, axis_env=[(AXIS, 1)], return_shape=True)(
        list(rule.param_types), state
    )


def _trial_step(rule: OptaxRule, params: Arrays, state: optax.OptState) -> tuple[Arrays, Arrays]:
    """The next state, and the weights for evaluation that are not the parameters."""

    def loss_at(arrays: Arrays) -> tuple[jax.Array, Arrays]:
        dtype = jnp.result_type(jnp.float32, *(array.real.dtype for array in arrays))
        return jnp.zeros((), dtype), arrays

    if any(states.nodes_in(state, optax.contrib.DifferentiallyPrivateAggregateState)):
        raise ValueError("it expects a gradient for each row, and would get that of the batch")
    grads: Gradients = list(params)
    shapes = [param.shape for param in params]
    params, after = rule._step(params, grads, state, Objective(loss_at(params)[0], grads, loss_at))
    if [param.shape for param in params] != shapes:
        raise ValueError("its updates do not have the shapes of the parameters")
    if jax.tree.structure(after) != rule.state_tree:
        raise ValueError("its state changes its structure in the first update")
    weights = rule.evaluation_weights(params, after := jax.tree.leaves(after))
    return after, [w for w, p in zip(weights, params, strict=True) if w is not p]


def _keywords(objective: Objective, tree: PyTreeDef) -> dict[str, object]:
    """Everything that Optax's own transformations ask for."""
    keywords = {"value": objective.value, "grad": tree.unflatten(objective.gradients)}
    if (loss_at := objective.at) is None:
        return keywords

    @jax.custom_jvp
    def value_fn(params: nnx.State) -> jax.Array:
        return loss_at(jax.tree.leaves(params))[0]

    @value_fn.defjvp
    def _(primals: tuple[nnx.State], tangents: tuple[nnx.State]) -> tuple[jax.Array, jax.Array]:
        value, grads = loss_at(jax.tree.leaves(primals))
        pairs = zip(grads, jax.tree.leaves(tangents), strict=True)
        slopes = [(grad * step).real.sum().astype(value.dtype) for grad, step in pairs]
        return value, jnp.stack(slopes).sum()

    def grad_fn(params: nnx.State, _: int) -> nnx.State:
        return tree.unflatten(grad.conj() for grad in loss_at(jax.tree.leaves(params))[1])

    return keywords | {"value_fn": value_fn, "obj_fn": value_fn, "grad_fn": grad_fn}


def _is_lookahead(transformation: optax.GradientTransformation, params: nnx.State) -> bool:
    try:
        state = jax.eval_shape(transformation.init, optax.LookaheadParams(params, params))
    except Exception:  # a mask, say, that fits only the model's own tree
        return False
    return any(states.nodes_in(state, optax.LookaheadState))


def _refusal(state: optax.OptState, error: Exception) -> TypeError:
    kinds = (type(node).__name__.removesuffix("State") for node in states.named_states(state))
    parts = [name for name in dict.fromkeys(kinds) if name != "Empty"]
    message = (
        f"`Trainer` cannot run this Optax transformation ({', '.join(parts) or 'it has no state'})"
        f": {str(error).rstrip('.')}."
    )
    if "keyword" in str(error):
        message += (
            f" `update` can have {', '.join(f'`{name}`' for name in _KEYWORD_SETS[-1])}. Note that "
            "`optax.chain` passes none on to an `optax.MultiSteps`, so chain inside that."
        )
    return TypeError(message)
