"""A torch optimizer as `jaxsync.Trainer` drives it."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np
import torch
from flax import nnx
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import StateDict

from jaxsync.extend import Fitted, Json, ModelVariable, StateArray, UpdateRule
from torch_bridge._base import to_numpy
from torch_bridge._optim.algorithms import ALGORITHMS, Group, flags_of
from torch_bridge._optim.parameters import gradient_hooks, variables_by_source
from torch_bridge._optim.plain_data import from_json, to_json
from torch_bridge._optim.rule import ParameterEntry, TorchRule, numbers_of
from torch_bridge._optim.schedulers import Schedulers
from torch_bridge._optim.state import DeferredState, TorchState, torch_state
from torch_bridge._state import set_trainable

#: Each parameter's `"step"` and buffers.
State = dict[torch.Tensor, dict[str, StateArray]]


class TorchOptimizer:
    """Implements `jaxsync.extend.Optimizer`. `owner` names what it trains, for errors."""

    around_loss = (gradient_hooks,)

    def __init__(
        self, optimizer: torch.optim.Optimizer, schedulers: Sequence[LRScheduler], owner: str
    ) -> None:
        kind = type(optimizer)
        if kind not in ALGORITHMS:
            raise TypeError(
                f"`Trainer` cannot run {kind.__module__}.{kind.__name__}. It takes exactly "
                f"{', '.join(known.__name__ for known in ALGORITHMS)} from `torch.optim`, and "
                "Optax transformations. To keep this optimizer, keep your own loop, with "
                "`torch_bridge.nn.DataParallel`."
            )
        self._optimizer, self._algorithm, self._owner = optimizer, ALGORITHMS[kind], owner
        self._schedulers, self._state = Schedulers(optimizer, schedulers), DeferredState(optimizer)
        self._refuse_hooks()
        self._first_groups = len(optimizer.param_groups)
        self._last_rates: list[float] = []
        #: The model's present parameters.
        self._variables: dict[torch.Tensor, ModelVariable] = {}
        #: For each that it ever had, whether it was trainable when first seen.
        self._was_trainable: dict[torch.Tensor, bool] = {}

    def fit(
        self, model: nnx.Module, variables: Sequence[ModelVariable], old: Fitted | None
    ) -> Fitted:
        self._find_variables(model, variables)
        if old is not None and not self._state.is_edited():
            pairs = cast(TorchRule, old.rule).by_entry(old.state)
            return self._fitted({entry.tensor: own for entry, own in pairs})
        fitted = self._fitted(self._imported(self._optimizer.state))
        self._state.accept()
        return fitted

    def attach(self, present: Callable[[], Fitted]) -> list[nnx.Variable]:
        self._state.read = present
        return [self._variables[tensor].variable for _, _, tensor in self._members()]

    def is_outdated(self, rule: UpdateRule) -> bool:
        self._refuse_hooks()
        return self._state.is_edited() or self._layout() != cast(TorchRule, rule).layout

    def hyperparameters(self) -> np.ndarray:
        rows = (numbers_of(self._algorithm, group) for group in self._optimizer.param_groups)
        numbers = np.array([[*row.values()] for row in rows], jax.dtypes.canonicalize_dtype(float))
        if np.isnan(numbers).any() or not np.isfinite(numbers[:, 0]).all():
            groups = [_options(group) for group in self._optimizer.param_groups]
            raise ValueError(f"The optimizer's `param_groups` must be finite, but are {groups}.")
        return numbers

    def after_step(self, loss: Callable[[], float | None]) -> None:
        self._state.expire()
        self._last_rates = [float(group["lr"]) for group in self._optimizer.param_groups]
        self._schedulers.step(loss() if self._schedulers.need_loss else None)

    def readable_state(self, fitted: Fitted) -> StateDict:
        """Torch's own `state_dict`, of a copy. On several hosts, all of them take part."""
        made = object.__new__(type(self._optimizer))  # `copy.copy` would read the state
        vars(made).update(vars(self._optimizer), state=torch_state(self._optimizer, fitted))
        saved = made.state_dict()
        return saved | {"param_groups": copy.deepcopy(saved["param_groups"])}

    def learning_rates(self, fitted: Callable[[], Fitted]) -> list[float]:
        return self._last_rates

    def extras(self, fitted: Fitted) -> dict[str, Json]:
        groups = self._optimizer.param_groups
        trainable = {t: isinstance(v.variable, nnx.Param) for t, v in self._variables.items()}
        return {
            "class": type(self._optimizer).__name__,
            "groups": [self._names(group) for group in groups],
            "options": [to_json(_options(group)) for group in groups],
            "flipped": {
                _name(self._variables[tensor]): is_trainable
                for tensor, is_trainable in trainable.items()
                if is_trainable != self._was_trainable[tensor]
            },
            "schedulers": self._schedulers.state(),
        }

    def expected_state(
        self, fitted: Fitted, names: Collection[str], extras: Mapping[str, Any]
    ) -> dict[str, jax.ShapeDtypeStruct]:
        ours = type(self._optimizer).__name__
        if (theirs := extras.get("class", "one of Optax's")) != ours:
            raise ValueError(f"its optimizer is {theirs}, and this one is {ours}")
        self._schedulers.check_saved(extras["schedulers"])
        tensors, groups = self._tensors_by_name(), list(map(self._names, self._groups(extras)))
        if groups != extras["groups"][: len(groups)]:
            raise ValueError("its optimizer has other parameter groups")
        expected = {}
        for name in (name for group in extras["groups"] for name in group):
            if name not in tensors:
                raise ValueError(f"its optimizer has `{name}`, which is no torch parameter here")
        for key in names:
            name, _, buffer = key.rpartition(".")
            if name in tensors:
                array = self._variables[tensors[name]].arrays[0]
                like = np.int32(0) if buffer == "step" else array
                expected[key] = jax.ShapeDtypeStruct(like.shape, like.dtype)
        return expected

    def load_extras(self, model: nnx.Module, extras: Mapping[str, Any]) -> None:
        """Repeats what the run did to the optimizer, such as adding groups and unfreezing them."""
        optimizer, tensors = self._optimizer, self._tensors_by_name()
        optimizer.param_groups[:] = self._groups(extras)
        for names in extras["groups"][len(optimizer.param_groups) :]:
            optimizer.param_groups.append({"params": [tensors[name] for name in names]})
        self._schedulers.load(extras["schedulers"])
        for group, options in zip(optimizer.param_groups, extras["options"], strict=True):
            group.update(from_json(options, group))
        for name in extras["flipped"].keys() & tensors.keys():
            set_trainable(self._variables[tensors[name]].variable, extras["flipped"][name])
        self._state.expire()

    def load_state(
        self, fitted: Fitted, arrays: Mapping[str, StateArray], extras: Mapping[str, Json]
    ) -> Fitted:
        tensors, state = self._tensors_by_name(), State()
        for key, array in arrays.items():
            name, _, buffer = key.rpartition(".")
            state.setdefault(tensors[name], {})[buffer] = array
        return self._fitted(state)

    def _refuse_hooks(self) -> None:
        optimizer = self._optimizer
        is_patched = "step" in vars(optimizer) and not hasattr(
            optimizer.step, "_wrapped_by_lr_sched"
        )
        if (
            is_patched
            or optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
        ):
            raise ValueError(
                "The optimizer has a step hook or a replaced `step`, which a compiled step would "
                "never call. Remove it. `clip_grad_norm=` and `on_step` may do its work."
            )

    def _find_variables(self, model: nnx.Module, variables: Sequence[ModelVariable]) -> None:
        own = {id(variable.variable): variable for variable in variables}
        found: dict[torch.Tensor, ModelVariable] = {}
        copies: dict[torch.Tensor, list[ModelVariable]] = {}
        for tensor, made in variables_by_source(model).items():
            if mine := [own[id(variable)] for variable in made if id(variable) in own]:
                copies[tensor] = [variable for variable in mine if variable.is_trainable]
                found[tensor] = (copies[tensor] or mine)[0]
        taken: set[int] = set()
        for number, position, tensor in self._members():
            where = f"Parameter {position} of the optimizer's group {number}"
            if tensor not in found and tensor not in self._was_trainable:  # else it was replaced
                raise ValueError(
                    f"{where}, of shape {tuple(tensor.shape)}, is not in {self._owner}. Build the "
                    "optimizer from the parameters of the very module that is trained, not of a "
                    "copy. If the loss has parameters, make it a submodule of the model."
                )
            if len(copies.get(tensor, ())) > 1:
                raise ValueError(
                    f"{where} was converted more than once, to {list(map(_name, copies[tensor]))}."
                    " Convert the whole model at once, or freeze all copies but one."
                )
            if tensor in found and id(found[tensor].variable) in taken:
                raise ValueError(
                    f"{where} is `{_name(found[tensor])}`, which the optimizer has already, and "
                    "would step twice. List tied parameters once, as `model.parameters()` does."
                )
            taken.update([id(found[tensor].variable)] if tensor in found else [])
        self._variables = found
        for tensor, variable in found.items():
            self._was_trainable.setdefault(tensor, isinstance(variable.variable, nnx.Param))

    def _imported(self, source: TorchState) -> State:
        state = State()
        for _, _, tensor in self._members():
            own = {key: x for key, x in source.get(tensor, {}).items() if x is not None}
            if not own or tensor not in self._variables:
                continue
            variable = self._variables[tensor]
            arrays = state[tensor] = {"step": np.array(int(own.pop("step", 1)), np.int32)}
            for key, value in own.items():
                if not isinstance(value, torch.Tensor) or value.shape != tensor.shape:
                    raise ValueError(
                        f"The optimizer's `{key}` for `{_name(variable)}` is no tensor of the "
                        f"shape {tuple(tensor.shape)}. Load the state that belongs to this model."
                    )
                arrays[key] = to_numpy(value).astype(variable.arrays[0].dtype, copy=False)
            if not (variable.is_trainable or arrays["step"]):
                del state[tensor]
        return state

    def _fitted(self, known: State) -> Fitted:
        entries, trained, state = [], [], []
        groups = self._optimizer.param_groups
        for number, _, tensor in self._members():
            variable, own = self._variables.get(tensor), known.get(tensor, {})
            if variable is None or not (variable.is_trainable or own):
                continue
            dtype = variable.arrays[0].dtype
            needed = self._algorithm.buffers(groups[number]) if variable.is_trainable else []
            buffers = tuple(sorted({*needed, *own} - {"step"}))
            entry = ParameterEntry(_name(variable), number, variable.is_trainable, buffers, tensor)
            entries.append(entry)
            trained += [variable] if variable.is_trainable else []
            state.append(own.get("step", np.zeros((), np.int32)))
            for key in buffers:
                array = own[key] if key in own else self._initial(key, tensor.shape, dtype)
                state.append(array if array.dtype == dtype else array.astype(dtype))
        flags, names = tuple(map(flags_of, groups)), tuple(numbers_of(self._algorithm, groups[0]))
        rule = TorchRule(self._algorithm, tuple(entries), flags, names, self._layout())
        return Fitted(rule, trained, state)

    def _initial(self, buffer: str, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        value = self._optimizer.defaults["initial_accumulator_value"] if buffer == "sum" else 0
        return np.broadcast_to(np.array(value * (1 + 1j if dtype.kind == "c" else 1), dtype), shape)

    def _layout(self) -> object:
        """All that is compiled into the step."""
        return tuple(
            (tuple(map(id, group["params"])), flags_of(group), *self._algorithm.buffers(group))
            for group in self._optimizer.param_groups
        )

    def _members(self) -> Iterator[tuple[int, int, torch.Tensor]]:
        for number, group in enumerate(self._optimizer.param_groups):
            yield from ((number, *entry) for entry in enumerate(group["params"]))

    def _groups(self, extras: Mapping[str, Any]) -> list[dict[str, Any]]:
        """The present groups, without those that were added after that checkpoint."""
        return self._optimizer.param_groups[: max(self._first_groups, len(extras["groups"]))]

    def _names(self, group: Group) -> list[str]:
        return [_name(self._variables[t]) for t in group["params"] if t in self._variables]

    def _tensors_by_name(self) -> dict[str, torch.Tensor]:
        return {_name(variable): tensor for tensor, variable in self._variables.items()}


def _name(variable: ModelVariable) -> str:
    return ".".join(map(str, variable.path))


def _options(group: Group) -> dict[str, object]:
    return {key: value for key, value in group.items() if key != "params"}
