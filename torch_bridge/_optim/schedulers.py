"""Steps the schedulers of one optimizer, and saves them."""

import gc
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from jaxsync.extend import Json
from torch_bridge._optim.plain_data import from_json, to_json


class Schedulers:
    """`given` are stepped after each step. Those that the user steps are only saved."""

    def __init__(self, optimizer: torch.optim.Optimizer, given: Sequence[LRScheduler]) -> None:
        self._optimizer, self._given = optimizer, given
        for scheduler in given:
            _check(scheduler, optimizer)

    @property
    def need_loss(self) -> bool:
        return any(isinstance(scheduler, ReduceLROnPlateau) for scheduler in self._given)

    def step(self, loss: float | None) -> None:
        # Else a scheduler warns that it was stepped before the optimizer.
        self._optimizer._opt_called = True  # type: ignore[attr-defined]
        for scheduler in self._given:
            if not isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step()
            elif loss is not None:
                scheduler.step(loss)

    def state(self) -> dict[str, Json]:
        groups = {"given": self._given, "found": self._found()}
        return {
            key: [[type(one).__name__, to_json(one.state_dict())] for one in schedulers]
            for key, schedulers in groups.items()
        }

    def check_saved(self, saved: Any) -> None:
        theirs, ours = [name for name, _ in saved["given"]], _names(self._given)
        if theirs != ours:
            raise ValueError(f"its `scheduler` is {theirs or None}, and this one's {ours or None}")
        self._paired(saved["found"])

    def load(self, saved: Any) -> None:
        given = zip(self._given, (state for _, state in saved["given"]), strict=True)
        for scheduler, state in (*given, *self._paired(saved["found"])):
            scheduler.load_state_dict(from_json(state, scheduler.state_dict()))

    def _paired(self, saved: list[Any]) -> list[tuple[LRScheduler, Json]]:
        """The schedulers that the user steps, each with the saved state that has its settings."""
        pairs = []
        for scheduler in self._found():
            name, own = type(scheduler).__name__, _settings(to_json(scheduler.state_dict()))
            states = [state for kind, state in saved if kind == name]
            shared = [sum(item in own for item in _settings(state)) for state in states]
            best = [x for x, count in zip(states, shared, strict=True) if count == max(shared)]
            if len({from_json(state).get("last_epoch") for state in best}) > 1:
                raise ValueError(
                    f"it has several {name}s with the same settings, at different steps. Join them "
                    "in a `ChainedScheduler` or a `SequentialLR`"
                )
            pairs += [(scheduler, state) for state in best[:1]]
        return pairs

    def _found(self) -> list[LRScheduler]:
        """The optimizer's other schedulers, such as one that `on_epoch` steps.

        A resumed run needs their state as well. An optimizer keeps no list of its schedulers, but
        each refers to it.
        """
        referrers = gc.get_referrers(self._optimizer)
        attributes = [one for one in referrers if type(one) is dict and "optimizer" in one]
        referrers += gc.get_referrers(*attributes) if attributes else []
        attached = {id(one): one for one in referrers if issubclass(type(one), LRScheduler)}
        parts = [part for one in attached.values() for part in getattr(one, "_schedulers", ())]
        saved_elsewhere = set(map(id, [*self._given, *parts]))
        return [one for key, one in attached.items() if key not in saved_elsewhere]


def _settings(state: Any) -> list[Json]:
    """The entries of a state dict in JSON, but for those that count its steps."""
    return [item for item in state["dict"] if item[0] != "last_epoch" and item[0][0] != "_"]


def _names(schedulers: Sequence[object]) -> list[str]:
    return [type(scheduler).__name__ for scheduler in schedulers]


def _check(scheduler: LRScheduler, optimizer: torch.optim.Optimizer) -> None:
    name = type(scheduler).__name__
    advice = "Leave `scheduler=` out, and step it in `on_step` or `on_epoch`."
    for method in ("step", "state_dict", "load_state_dict"):
        if not callable(getattr(scheduler, method, None)):
            raise TypeError(f"`scheduler` is a {name}, which has no `{method}`. {advice}")
    if isinstance(scheduler, ReduceLROnPlateau):
        if scheduler.mode == "max" and not optimizer.defaults.get("maximize"):
            raise ValueError(f"A {name} is given the loss, but its mode is 'max'. {advice}")
        return
    try:
        inspect.signature(scheduler.step).bind()
    except TypeError as error:
        raise TypeError(f"`{name}.step` cannot be called as it is: {error}. {advice}") from None
