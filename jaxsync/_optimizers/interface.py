"""An optimizer has two halves: an `UpdateRule`, which is compiled into the step, and an
`Optimizer`, which stays on the host and makes a new rule when the parameters change.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, TypeAlias

import jax
import numpy as np
from flax import nnx

from jaxsync._core import Array
from jaxsync._model import Path, key_data
from jaxsync._parallel import ShardedArray

Json: TypeAlias = "Mapping[str, Json] | Sequence[Json] | str | float | bool | None"
#: A learning rate. As an array it may still be being computed.
Rate: TypeAlias = float | jax.Array
ArrayTypes = Mapping[str, jax.ShapeDtypeStruct]
Arrays = list[jax.Array]
#: None for a parameter that the loss does not use, if the rule `skips_unused`.
Gradients = list[jax.Array | None]
#: Outside a step. Each has `shape`, `dtype` and `astype`, and `np.asarray` reads it.
StateArray = jax.Array | np.ndarray | ShardedArray


class ModelVariable(NamedTuple):
    """A variable of the submodule that an optimizer trains."""

    path: Path  # from that submodule
    variable: nnx.Variable  # tells it from others. Its own value may be out of date.
    arrays: Arrays  # its present value, flattened
    is_trainable: bool


class Objective(NamedTuple):
    """The whole batch's loss. Gradients are as `jax.grad` gives them."""

    value: jax.Array
    gradients: Gradients
    #: The loss and its gradients for other parameters, on the same batch with the same noise.
    #: None if the state is sharded.
    at: Callable[[Arrays], tuple[jax.Array, Arrays]] | None


class UpdateRule(Protocol):
    """The mathematics of an optimizer, for one list of parameters. Equal rules share a program."""

    @property
    def state_names(self) -> Sequence[str]:
        """The name of each array of its state."""

    @property
    def skips_unused(self) -> bool:
        """Whether it treats a parameter that the loss does not use apart from a gradient of 0."""

    @property
    def can_be_sharded(self) -> bool:
        """Not if it calls the loss or a collective, or evaluates with weights from its state."""

    def apply(
        self,
        params: Arrays,
        grads: Gradients,
        state: Arrays,
        hyperparameters: jax.Array | None,
        objective: Objective,
    ) -> tuple[Arrays, Arrays]:
        """The new parameters and state, in the old dtypes.

        `grads` point uphill, for complex parameters too.
        """

    def evaluation_weights(self, params: Arrays, state: Arrays) -> Arrays:
        """The parameters to evaluate with, which a few optimizers keep apart from `params`."""


class Fitted(NamedTuple):
    """An update rule, the variables that it trains, and its state."""

    rule: UpdateRule
    trained: Sequence[ModelVariable]
    state: list[StateArray]

    @property
    def params(self) -> Arrays:
        return [array for variable in self.trained for array in variable.arrays]


class Optimizer(Protocol):
    @property
    def around_loss(self) -> Sequence[Callable[[nnx.Module], AbstractContextManager[None]]]:
        """Contexts that the loss runs in, each given the model."""

    def fit(
        self, model: nnx.Module, variables: Sequence[ModelVariable], old: Fitted | None
    ) -> Fitted:
        """A rule for those of `variables` that it trains, with what still applies of `old`."""

    def attach(self, present: Callable[[], Fitted]) -> Sequence[nnx.Variable]:
        """Called once the trainer is built. `present` reads the state from it.

        Returns the variables that are copies of the user's own, which must be trained with them.
        """

    def is_outdated(self, rule: UpdateRule) -> bool:
        """Whether the user has changed the optimizer, so that it has to be fitted again."""

    def hyperparameters(self) -> np.ndarray | None:
        """The numbers that the next step gets as data."""

    def after_step(self, loss: Callable[[], float | None]) -> None:
        """`loss` waits for the step, and gives this optimizer's loss, or None if it was skipped."""

    def readable_state(self, fitted: Fitted) -> object:
        """A copy of the state, in the form that the optimizer's own library gives it."""

    def learning_rates(self, fitted: Callable[[], Fitted]) -> Sequence[Rate]:
        """Those of the last step that are known, such as one for each parameter group."""

    def extras(self, fitted: Fitted) -> dict[str, Json]:
        """What a checkpoint must hold beside the arrays."""

    def expected_state(
        self, fitted: Fitted, names: Collection[str], extras: Mapping[str, Json]
    ) -> ArrayTypes:
        """The arrays that a checkpoint with these names and extras should have.

        Raises `ValueError` with a phrase that says why, if it is another optimizer's.
        """

    def load_extras(self, model: nnx.Module, extras: Mapping[str, Json]) -> None:
        """The first half of a restore. `fit` is called between the two."""

    def load_state(
        self, fitted: Fitted, arrays: Mapping[str, Array], extras: Mapping[str, Json]
    ) -> Fitted:
        """Without `arrays`, the state is that before a first step."""


def stored_form(array: StateArray) -> Array:
    """The whole array, as a checkpoint holds it. All hosts must ask for a sharded one together."""
    return key_data(array) if isinstance(array, jax.Array) else np.asarray(array)
