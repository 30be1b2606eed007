"""One submodule's captured calls, and the decision whether to capture another."""

import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable
from typing import NamedTuple

import jax
import torch
from torch import nn

from torch_bridge._base import CaptureError, UnsupportedOpError
from torch_bridge._record import BranchChoices, autocast_state, torch_settings
from torch_bridge.nn._capture import (
    REASONS,
    Arguments,
    Binding,
    CallKey,
    NotCapturable,
    Trial,
)
from torch_bridge.nn._execute import DeviceSplit, Replay, SharedWeights

MAX_CAPTURES = 32
#: In each mode, this many signatures are compiled at first sight.
FREE_COMPILATIONS = 4
#: Any other must have come up this often among the recent calls, and the bar rises.
LEAST_SIGHTINGS, MOST_SIGHTINGS, RECENT_CALLS = 4, 128, 256

KEEPS_CHANGING = "its input shapes or attributes keep changing"


class Occasion(NamedTuple):
    """What surrounds a submodule's call."""

    split: DeviceSplit
    #: The number of the wrapper's call.
    step: int
    #: The hash of an enclosing module's signature, if that one keeps changing.
    changing_parent: int | None
    #: Whether the call will be repeated in the backward pass, and must then take the same way.
    is_checkpointed: bool


class Declined(NamedTuple):
    """A call that is left to torch."""

    reason: str
    #: The signature's hash, if the reason is that it is new.
    changing: int | None = None
    #: An error in our own code. It is raised, unless torch rejects the call with one of its own.
    fault: Exception | None = None


class _Budget:
    """Keeps a part whose signature never settles from being compiled again and again."""

    def __init__(self) -> None:
        self._recent: deque[tuple[int, int | None]] = deque(maxlen=RECENT_CALLS)
        self._spent, self._last_step = 0.0, -1
        self._misses: set[int] = set()  # the steps since the last hit

    def hit(self) -> None:
        self._misses.clear()

    def admits(self, key: int, occasion: Occasion) -> bool:
        self._recent.append((key, occasion.changing_parent))
        parents = [parent for seen, parent in self._recent if seen == key]
        # What changes for the parent may well change for the child. Wait until it is seen not to.
        if occasion.changing_parent is not None and len(set(parents)) < 3:
            return False
        if len(self._misses) <= FREE_COMPILATIONS:
            self._misses.add(occasion.step)
        if self._spent < FREE_COMPILATIONS and len(self._misses) <= FREE_COMPILATIONS:
            return True
        extra = max(self._spent - FREE_COMPILATIONS, 0)
        return len(parents) >= min(LEAST_SIGHTINGS * 2 ** (extra // 2), MOST_SIGHTINGS)

    def spend(self, step: int) -> None:
        # A layer that is shared by the levels of a pyramid has several shapes in every step.
        self._spent = min(self._spent + (0.25 if step == self._last_step else 1), RECENT_CALLS)
        self._last_step = step


class _Known(NamedTuple):
    #: None after a call that set something outside the module. If it comes again, it is refused.
    outcome: Replay | Declined | None
    pinned: list[object]


class Part:
    """The submodule at one path. It may be another object at each call."""

    def __init__(self, path: str, choices: BranchChoices) -> None:
        self._path, self._choices = path, choices
        self._bindings: list[Binding] = []
        self._known: OrderedDict[Hashable, _Known] = OrderedDict()
        self._budgets: dict[Hashable, _Budget] = defaultdict(_Budget)
        #: The last refusal in each mode that has had no capture since.
        self._refusals: dict[Hashable, Declined] = {}
        self._last: Replay | Declined | None = None
        self._lock = threading.RLock()
        self.shared = SharedWeights()

    def prepare(
        self, module: nn.Module, arguments: Arguments, occasion: Occasion
    ) -> tuple[Replay | Declined, CallKey]:
        signature = CallKey(module)
        with self._lock:
            try:
                signature.add(module)
                signature.add(arguments)
                for binding in self._bindings:
                    signature.add_binding(binding)
                found = self._find(signature, arguments, occasion)
            except NotCapturable as refusal:
                found = Declined(str(refusal)), signature
            self._last = found[0]
            return found

    def _find(
        self, signature: CallKey, arguments: Arguments, occasion: Occasion
    ) -> tuple[Replay | Declined, CallKey]:
        key, mode = _key(signature, occasion), _mode(signature)
        budget = self._budgets[mode]
        if (known := self._known.get(key)) is not None:
            self._known.move_to_end(key)
            budget.hit()
            return known.outcome or Declined("it sets a value outside the module"), signature
        if is_in_backward() and self._last is not None:  # recomputed for a checkpoint
            if isinstance(self._last, Declined):
                return self._last, signature
        elif not budget.admits(hash(key), occasion):
            declined = self._refusals.get(mode) or Declined(KEEPS_CHANGING, hash(key))
            if occasion.is_checkpointed:
                self._remember(key, _Known(declined, signature.pinned))
            return declined, signature

        trial = Trial(signature.root, self._path, arguments, self._bindings, self._choices)
        outcome = self._capture(trial, occasion)
        self._bindings = list(trial.watch.bindings.values())
        signature = trial.signature
        if isinstance(outcome, Declined) and outcome.fault is not None:
            return outcome, signature
        if isinstance(outcome, Declined):
            self._refusals[mode] = outcome
        else:
            self._refusals.pop(mode, None)
        if isinstance(outcome, Declined) or outcome.is_new:
            budget.spend(occasion.step)
        is_reusable = isinstance(outcome, Declined) or not trial.has_effects
        known = _Known(outcome if is_reusable else None, signature.pinned)
        self._remember(_key(signature, occasion), known)
        return outcome, signature

    def _capture(self, trial: Trial, occasion: Occasion) -> Replay | Declined:
        try:
            with jax.enable_x64(True):
                return Replay(trial, trial.run(), occasion.split, self._path)
        except BaseException as error:
            trial.undo()
            if not isinstance(error, Exception):
                raise
            cause = trial.watch.refusal or error
            if isinstance(cause, REASONS):
                return Declined(_reason(cause))
            return Declined("", fault=cause)

    def _remember(self, key: Hashable, known: _Known) -> None:
        self._known[key] = known
        if len(self._known) > MAX_CAPTURES:
            self._known.popitem(last=False)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _key(signature: CallKey, occasion: Occasion) -> Hashable:
    return *signature.tokens, _mode(signature), torch_settings(), *occasion.split[:2]


def _mode(signature: CallKey) -> Hashable:
    """What a loop switches back and forth on purpose. Each mode has a budget of its own."""
    trained = [isinstance(x, nn.Parameter) for x in signature.tensors if x.requires_grad]
    return (
        *(signature.root.training, torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        *(autocast_state(), sum(trained), all(trained)),
    )


def _reason(error: Exception) -> str:
    if isinstance(error, UnsupportedOpError) and error.ops:
        return f"JAX has no lowering of {', '.join(error.ops)}"
    text = str(error.args[0] if isinstance(error, CaptureError) else error)
    sentence = text.strip().partition("\n")[0].partition(". ")[0].removesuffix(".")
    sentence = sentence.removesuffix(", which are not known when the graph is captured")
    return sentence[:1].lower() + sentence[1:]
