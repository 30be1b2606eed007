"""Reads a trainer's optimizers, losses and schedulers into phases. A plain trainer has one."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from flax import nnx

from jaxsync._core import bridge, is_torch_optimizer
from jaxsync._grad import LossFn
from jaxsync._model import Path, attributes, dotted
from jaxsync._optimizers import OptaxOptimizer, Optimizer
from jaxsync._step.linen_model import LinenModel


class Phase(NamedTuple):
    #: The path of the submodule that it trains. None for the only phase of a plain trainer.
    name: str | None
    optimizer: Optimizer
    loss_fn: LossFn

    def variables(self, model: nnx.Module) -> list[tuple[Path, nnx.Variable]]:
        """Those under its submodule, with their paths from there. A tied one comes once."""
        node: object = model
        keys = self.name.split(".") if self.name else []
        for depth, key in enumerate(keys):
            if key not in (children := _children(node)):
                place = f"`{dotted(tuple(keys[:depth]))}`" if depth else "The model"
                raise ValueError(
                    f"The phase {self.name!r} must be the path of the submodule that it trains. "
                    f"{place} has no `{key}`, only {[n for n in children if n[0] != '_']}."
                )
            node = children[key]
        if isinstance(node, nnx.Variable):
            return [((keys[-1],), node)]
        flat = nnx.flatten(node)[1]
        return [(tuple(path), held) for path, held in flat if isinstance(held, nnx.Variable)]


def figure_name(phase: str | None, name: str) -> str:
    """The name that a phase's loss or metric has in results."""
    return name if phase is None else f"{phase}/{name}"


def read_phases(
    model: nnx.Module,
    optimizer: object,
    loss_fn: object,
    scheduler: object,
    clip_grad_norm: float | None,
) -> list[Phase]:
    optimizers, losses = _by_phase(optimizer), _by_phase(loss_fn)
    if not optimizers or optimizers.keys() != losses.keys():
        raise ValueError(
            "For phases, `optimizer` and `loss_fn` must be dicts with the same keys, but "
            f"`optimizer` has {_keys(optimizers)} and `loss_fn` {_keys(losses)}. For one loss and "
            "several learning rates, use parameter groups or `optax.partition`."
        )
    torch_ones = [id(one) for one in optimizers.values() if is_torch_optimizer(one)]
    if len(set(torch_ones)) < len(torch_ones):
        raise ValueError("Two phases have the same torch optimizer. Give each its own.")
    schedulers = _schedulers(scheduler, optimizers)
    container = model._definition.container if isinstance(model, LinenModel) else None
    return [
        Phase(name, _adapt(one, schedulers[name], name, clip_grad_norm, container), losses[name])
        for name, one in optimizers.items()
    ]


def _by_phase(argument: object) -> dict[str | None, Any]:
    if not isinstance(argument, Mapping):
        return {None: argument}
    for key in argument:
        if not isinstance(key, str):
            raise TypeError(f"A phase's key must be the path of a submodule, but is {key!r}.")
    return dict(argument)


def _keys(by_phase: Mapping[str | None, object]) -> str:
    return "none" if None in by_phase else str(list(by_phase))


def _schedulers(
    argument: object, optimizers: Mapping[str | None, object]
) -> dict[str | None, list[object]]:
    """Each scheduler goes to the phase whose optimizer it was built on."""
    if isinstance(argument, Mapping):
        argument = list(argument.values())
    found: dict[str | None, list[object]] = {name: [] for name in optimizers}
    for scheduler in argument if isinstance(argument, list | tuple) else [argument]:
        if scheduler is None:
            continue
        names = [name for name, one in optimizers.items() if is_torch_optimizer(one)]
        if hasattr(scheduler, "optimizer"):
            names = [name for name in names if optimizers[name] is scheduler.optimizer]
        if len(names) != 1:
            raise ValueError(
                f"`scheduler` must be built on the trainer's torch optimizer, but this "
                f"{type(scheduler).__name__} is not. An Optax optimizer takes its schedule as its "
                "learning rate, as in `optax.adam(schedule)`."
            )
        found[names[0]].append(scheduler)
    return found


def _adapt(
    optimizer: object,
    schedulers: Sequence[object],
    name: str | None,
    clip_grad_norm: float | None,
    container: type | None,
) -> Optimizer:
    if is_torch_optimizer(optimizer):
        owner = f"`{name}`, which its phase trains" if name else "the model"
        return bridge().TorchOptimizer(optimizer, schedulers, owner)
    if hasattr(optimizer, "init") and hasattr(optimizer, "update"):
        return OptaxOptimizer(optimizer, clip_grad_norm, container)
    raise TypeError(
        f"`optimizer{'' if name is None else [name]}` must be an Optax transformation, such as "
        "`optax.adamw(1e-3)`, or an optimizer from `torch.optim`, but is "
        f"{type(optimizer).__module__}.{type(optimizer).__name__}."
    )


def _children(node: object) -> dict[str, object]:
    if isinstance(node, nnx.Pytree):
        items = attributes(node).items()
    else:
        held = dict(enumerate(node)) if isinstance(node, list | tuple) else node
        items = held.items() if isinstance(held, dict) else {}.items()
    kinds = nnx.Pytree, nnx.Variable, list, tuple, dict
    return {str(key): child for key, child in items if isinstance(child, kinds)}
