"""An Optax transformation under a trainer, whose state follows the parameters through edits."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.traverse_util import unflatten_dict

from jaxsync._core import Array, detached_copies, first_copy
from jaxsync._model import dotted, key_data, like_keys
from jaxsync._optimizers.interface import (
    Arrays,
    ArrayTypes,
    Fitted,
    Json,
    ModelVariable,
    Rate,
    StateArray,
    UpdateRule,
    stored_form,
)
from jaxsync._optimizers.optax_rule import Cohort, OptaxRule, probe
from jaxsync._optimizers.optax_states import arrays_by_path, named_states


class OptaxOptimizer:
    """`container` is the class of a Linen model's `params`, and None for an `nnx.State`."""

    around_loss = ()

    def __init__(
        self,
        transformation: optax.GradientTransformation,
        clip_grad_norm: float | None,
        container: type | None,
    ) -> None:
        self._probe = functools.lru_cache(8)(
            functools.partial(probe, transformation, clip_grad_norm)
        )
        self._container, self._has_stepped = container, False

    def fit(
        self, model: nnx.Module, variables: Sequence[ModelVariable], old: Fitted | None
    ) -> Fitted:
        rule, trained, initial = self._probed(variables)
        # Some states hold a copy of the weights, which may be replaced until the first step.
        if old is None or not self._has_stepped:
            return Fitted(rule, trained, list(initial()))
        return _carry_over(old, rule, trained, functools.cache(initial))

    def _probed(
        self, variables: Sequence[ModelVariable]
    ) -> tuple[OptaxRule, list[ModelVariable], Callable[[], Arrays]]:
        """A rule, the variables in its order, and a function that gives its initial state."""
        by_path = {variable.path: variable for variable in variables if variable.is_trainable}
        tree = nnx.from_flat_state((path, found.variable) for path, found in by_path.items())
        trained = [by_path[path] for path in arrays_by_path(tree)]
        if self._container:
            raw = {path: found.variable.get_raw_value() for path, found in by_path.items()}
            tree = self._container(unflatten_dict(raw))
        params = [array for variable in trained for array in variable.arrays]
        types = tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in params)
        rule, initial_state = self._probe(jax.tree.structure(tree), types)
        return rule, trained, functools.partial(initial_state, params)

    def attach(self, present: Callable[[], Fitted]) -> Sequence[nnx.Variable]:
        return ()

    def is_outdated(self, rule: UpdateRule) -> bool:
        return False

    def hyperparameters(self) -> None:
        return None

    def after_step(self, loss: Callable[[], float | None]) -> None:
        self._has_stepped = True

    def readable_state(self, fitted: Fitted) -> optax.OptState:
        copies = detached_copies(jnp.asarray(stored_form(array)) for array in fitted.state)
        return _rule(fitted).tree(list(map(like_keys, copies, _state(fitted))))

    def learning_rates(self, fitted: Callable[[], Fitted]) -> list[Rate]:
        """Optax keeps a rate only under `inject_hyperparams`."""
        present = fitted()
        states = named_states(_rule(present).tree(present.state))
        injected = (getattr(state, "hyperparams", {}) for state in states)
        rates = (found["learning_rate"] for found in injected if "learning_rate" in found)
        return [first_copy(rate).copy() for rate in rates]  # the next step donates the state

    def extras(self, fitted: Fitted) -> dict[str, Json]:
        cohorts = [sorted(map(dotted, cohort)) for cohort in _rule(fitted).cohorts]
        return {"cohorts": cohorts} if cohorts else {}

    def expected_state(
        self, fitted: Fitted, names: Collection[str], extras: Mapping[str, Json]
    ) -> ArrayTypes:
        if "class" in extras:
            raise ValueError(f"its optimizer is torch's {extras['class']}, and this one is Optax's")
        rule = _with_saved_cohorts(fitted, extras)
        stored = jax.eval_shape(lambda state: list(map(key_data, state)), rule.state_types)
        return dict(zip(rule.state_names, stored, strict=True))

    def load_extras(self, model: nnx.Module, extras: Mapping[str, Json]) -> None:
        self._has_stepped = True

    def load_state(
        self, fitted: Fitted, arrays: Mapping[str, Array], extras: Mapping[str, Json]
    ) -> Fitted:
        if not arrays:  # the run starts again
            self._has_stepped = False
            rule, trained, initial = self._probed(fitted.trained)
            return Fitted(rule, trained, list(initial()))
        rule = _with_saved_cohorts(fitted, extras)
        state: list[StateArray] = [arrays[name] for name in rule.state_names]
        own = len(rule.own_types)
        state[:own] = map(like_keys, state[:own], _state(fitted))
        return Fitted(rule, fitted.trained, state)


def _carry_over(
    old: Fitted, rule: OptaxRule, trained: list[ModelVariable], initial: Callable[[], Arrays]
) -> Fitted:
    """A variable keeps its state wherever it has moved. The others start a new cohort."""
    old_rule = _rule(old)
    known = {id(was.variable): was for was in old.trained}
    old_paths = {
        now.path: was.path
        for now in trained
        if (was := known.get(id(now.variable))) and _shapes(was) == _shapes(now)
    }
    kept = dict(zip(old_rule.roles, old.state, strict=False))
    state: list[StateArray] = []
    for position, (role, like) in enumerate(zip(rule.roles, rule.own_types, strict=True)):
        array = None
        if role.parameter is None or role.parameter in old_paths:
            array = kept.get(role._replace(parameter=old_paths.get(role.parameter or ())))
        if array is None or array.shape != like.shape:
            array = initial()[position]
        state.append(array if array.dtype == like.dtype else array.astype(like.dtype))

    cohorts: list[Cohort] = []
    for number, members in enumerate(old_rule.cohorts):
        if stayed := frozenset(path for path, was in old_paths.items() if was in members):
            cohorts.append(stayed)
            state += old_rule.cohort_counts(_state(old), number)
    joined = frozenset(now.path for now in trained) - old_paths.keys()
    if joined and rule.bias_counts:
        cohorts.append(frozenset(joined))
        state += [np.zeros((), rule.own_types[i].dtype) for i in rule.bias_counts]
    return Fitted(replace(rule, cohorts=tuple(cohorts)), trained, state)


def _with_saved_cohorts(fitted: Fitted, extras: Mapping[str, Json]) -> OptaxRule:
    paths = {dotted(variable.path): variable.path for variable in fitted.trained}
    saved = cast(list[list[str]], extras.get("cohorts", []))
    cohorts = (frozenset(paths[name] for name in names if name in paths) for names in saved)
    return replace(_rule(fitted), cohorts=tuple(cohorts))


def _shapes(variable: ModelVariable) -> list[tuple[int, ...]]:
    return [array.shape for array in variable.arrays]


def _rule(fitted: Fitted) -> OptaxRule:
    return cast(OptaxRule, fitted.rule)


def _state(fitted: Fitted) -> Arrays:
    return cast(Arrays, fitted.state)
