"""One submodule's captured calls, and the decision whether to capture another."""

import re
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import torch
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from jaxsync.extend import LRU, Snapshot, StandIn, compiling, fingerprint, padded_length
from torch_bridge._base import CaptureError, UnsupportedOpError
from torch_bridge._record import (
    BranchChoices,
    Recorder,
    autocast_state,
    summing_with,
    torch_settings,
)
from torch_bridge.nn._capture import (
    Ancestors,
    LiveTrial,
    NotCapturable,
    Signature,
    Subclassed,
    with_names_replaced,
)
from torch_bridge.nn._execute import DeviceSplit, Peers, Replay, SharedWeights
from torch_bridge.nn._explain import KEEPS_CHANGING, History
from torch_bridge.ops import device_sum

#: Signatures that are kept, and for each the graphs for other values of the code's globals.
MAX_CAPTURES, MAX_VARIANTS = 32, 4
#: In each mode, this many signatures are compiled at first sight.
FREE_COMPILATIONS = 4
#: Any other must have come up this often among the recent calls, and the bar rises.
LEAST_SIGHTINGS, MOST_SIGHTINGS, RECENT_CALLS = 4, 128, 256

#: The ballots of a peer without a graph. That of one with a graph is its digest.
_DECLINED, _CHANGING = -1, -2
_NOT_ON_ALL = "another rank or device cannot run its batch norm in JAX in the same way"


class CallContext(NamedTuple):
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


class _CompilationBudget:
    """Keeps a part whose signature never settles from being compiled again and again.

    Say a model gets batches of 32 rows, and one of 7 at the end of each epoch. Both are among the
    free compilations. Sequences of ever new lengths use those up in four steps. From then on a
    length runs in torch until it has been seen 4 times, and after every two more compilations
    twice as often, so that only the common lengths are compiled.

    Lengths that `deep_pad` has made are few, so a signature is also free if it differs from a
    compiled one only in such lengths.
    """

    def __init__(self) -> None:
        #: The signatures of the calls that found no graph, each with its changing parent's.
        self._recent: deque[tuple[int, int | None]] = deque(maxlen=RECENT_CALLS)
        self.spent, self._last_step = 0.0, -1
        self._misses: set[int] = set()  # the steps since the last hit
        #: How many graphs there are of each family: signatures that differ only in padded lengths.
        self.families: Counter[int] = Counter()

    def hit(self) -> None:
        self._misses.clear()

    def admits(self, key: int, context: CallContext) -> bool:
        self._recent.append((key, context.changing_parent))
        parents = [parent for seen, parent in self._recent if seen == key]
        # If the parent's shapes keep changing, the child's probably do too. So the child is
        # compiled only once it has had one signature under three different ones of the parent.
        if context.changing_parent is not None and len(set(parents)) < 3:
            return False
        if len(self._misses) <= FREE_COMPILATIONS:
            self._misses.add(context.step)
        if self.spent < FREE_COMPILATIONS and len(self._misses) <= FREE_COMPILATIONS:
            return True
        extra = max(self.spent - FREE_COMPILATIONS, 0)
        return len(parents) >= min(LEAST_SIGHTINGS * 2 ** (extra // 2), MOST_SIGHTINGS)

    def spend(self, step: int) -> None:
        # A layer that is shared by the levels of a pyramid has several shapes in every step.
        self.spent = min(self.spent + (0.25 if step == self._last_step else 1), RECENT_CALLS)
        self._last_step = step


class _Variant(NamedTuple):
    """What became of a signature, while the values outside the module were as `watch` has them."""

    outcome: Replay | Declined
    watch: Snapshot
    #: The tensors among those values, each with its key.
    outside: list[tuple[torch.Tensor, Hashable]]
    ancestors: Ancestors


class Part:
    """The submodule at one path. It may be another object at each call."""

    def __init__(self, path: str, choices: BranchChoices, history: History) -> None:
        self._path, self._choices, self._history = path, choices, history
        self._variants = LRU[Hashable, deque[_Variant]](MAX_CAPTURES)
        self._budgets: dict[Hashable, _CompilationBudget] = defaultdict(_CompilationBudget)
        #: The last refusal in each mode that has had no capture since.
        self._refusals: dict[Hashable, Declined] = {}
        self._last: Replay | Declined | None = None
        self._lock = threading.RLock()
        self.shared = SharedWeights()

    def prepare(
        self, module: nn.Module, arguments: Subclassed, context: CallContext
    ) -> tuple[Replay | Declined, Signature]:
        signature = Signature(module)
        with self._lock:
            try:
                found = self._find(signature, arguments, context)
            except NotCapturable as refusal:
                found = Declined(str(refusal)), signature
            self._last = found[0]
            return found

    def _find(
        self, signature: Signature, arguments: Subclassed, context: CallContext
    ) -> tuple[Replay | Declined, Signature]:
        if reason := transformation_in_force():
            return Declined(reason), signature
        given = signature.add(signature.root), signature.add(arguments.plain)
        budget = self._budgets[mode := _mode(signature)]
        devices, dim, _, peers = context.split
        sharing: Hashable = (type(peers), peers.axis) if peers else None
        setting = arguments.key, mode, torch_settings(), devices, dim, sharing
        key: Hashable = given, setting
        variants = self._variants.get(key) or deque(maxlen=MAX_VARIANTS)
        # A graph that reads no names, such as those of a batch's files, is kept without them.
        blank = None if variants else with_names_replaced(arguments.plain, lambda _: "")
        nameless = blank and (given[0], given[1][1:], signature.add(blank), setting)
        for outcome, watch, outside, ancestors in variants or self._variants.get(nameless) or ():
            whole = signature.copy() if outside else signature
            if not watch.changed() and all(whole.add(x) == was for x, was in outside):
                budget.hit()
                arguments.ancestors = ancestors
                return outcome, whole
        changed = _changed_values(variants[-1].watch) if variants else None
        sighting, family = hash((key, changed)), hash((_unpadded(given), changed))
        is_padded = family in budget.families and budget.families.total() < MAX_CAPTURES
        if is_in_backward() and self._last is not None:  # recomputed for a checkpoint
            if isinstance(self._last, Declined):
                return self._last, signature
        elif not (is_padded or budget.admits(sighting, context)):
            # Values that change no graph, such as a step's number, need not hold children up.
            changing = sighting if budget.spent >= FREE_COMPILATIONS else context.changing_parent
            declined = self._refusals.get(mode) or Declined(KEEPS_CHANGING, changing)
            if context.is_checkpointed:
                variants.appendleft(_Variant(declined, Snapshot({}), [], []))
                self._variants[key] = variants
            return declined, signature

        trial = LiveTrial(signature.root, self._path, arguments.plain, self._choices)
        what = f"`{self._path}`" if self._path else type(signature.root).__name__
        why = "its shapes, values or mode are new" if self._last else "this is its first call"
        with compiling(what, why) as seconds:
            outcome = self._capture(trial, arguments, context)
        if isinstance(outcome, Declined) and outcome.fault is not None:
            return outcome, signature
        if isinstance(outcome, Declined):
            self._refusals[mode] = outcome
        else:
            self._refusals.pop(mode, None)
            budget.families[family] += 1
            if outcome.is_new:
                outcome.executable.seconds += seconds
                self._history.compilations.append(outcome.executable.seconds)
        if isinstance(outcome, Declined) or (outcome.is_new and not is_padded):
            budget.spend(context.step)
        # The effect has taken place in this call. A later one that finds the old value needs torch.
        has_effect = trial.effect and not isinstance(outcome, Declined)
        later = Declined(f"it sets `{trial.effect}`") if has_effect else outcome
        if (
            nameless
            and isinstance(later, Replay)
            and self._ignores_names(later, trial, arguments, context)
        ):
            key, variants = nameless, self._variants.get(nameless) or variants
        variants.appendleft(_Variant(later, trial.watch, trial.outside, arguments.ancestors))
        self._variants[key] = variants
        return outcome, trial.signature

    def _ignores_names(
        self, known: Replay, trial: LiveTrial, arguments: Subclassed, context: CallContext
    ) -> bool:
        """Captures the call again with stand-ins. They miss `type(name)`; graphs do not."""
        read = set[int]()
        hidden = with_names_replaced(arguments.plain, lambda name: StandIn(name, 0, read))
        again = LiveTrial(trial.signature.root, self._path, hidden, self._choices)
        found = self._capture(again, arguments, context)
        again.watch.undo()
        return not read and isinstance(found, Replay) and found.executable is known.executable

    def _capture(
        self, trial: LiveTrial, arguments: Subclassed, context: CallContext
    ) -> Replay | Declined:
        try:
            with jax.enable_x64(True), summing_with(device_sum if context.split.peers else None):
                captured = trial.run()
                arguments.check(trial)
                return Replay(trial, captured, context.split, self._path)
        except BaseException as error:
            trial.watch.undo()
            if not isinstance(error, Exception):
                raise
            if isinstance(error, CaptureError | UnsupportedOpError):
                return Declined(_reason(error))
            return Declined("", fault=error)


def agreed(peers: Peers, path: str, outcome: Replay | Declined, step: int) -> Replay | Declined:
    """Peers meet in batch norm only if they run it the same way, so one refusal holds for all."""
    place = f"`{path}`" if path else "the top module"
    if isinstance(outcome, Declined):
        peers.vote(place, _DECLINED if outcome.changing is None else _CHANGING)
        return outcome
    ballots = set(peers.vote(place, outcome.digest))
    if _CHANGING in ballots:
        return Declined(KEEPS_CHANGING, step + 1)
    return outcome if len(ballots) == 1 else Declined(_NOT_ON_ALL)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_recording() -> bool:
    return any(isinstance(mode, Recorder) for mode in _get_current_dispatch_mode_stack())


def transformation_in_force() -> str:
    """Why torch must see each operator of the code that runs now, or an empty string."""
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return "it is called under a transformation of `torch.func`"
    is_traced = torch.jit.is_tracing() or torch.compiler.is_exporting() or is_recording()
    return "it is being traced" if is_traced else ""


def _mode(signature: Signature) -> Hashable:
    """What a loop switches back and forth on purpose. Each mode has a budget of its own."""
    trained = [isinstance(x, nn.Parameter) for x in signature.tensors if x.requires_grad]
    return (
        *(signature.root.training, torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        *(autocast_state(), sum(trained), all(trained)),
    )


def _unpadded(given: tuple[Any, Any]) -> Hashable:
    """The keys of a module and its arguments, without the lengths that `deep_pad` makes."""
    module, (arguments, *tensors) = given
    shapes = (tuple(None if n == padded_length(n) else n for n in shape) for shape, *_ in tensors)
    return module, arguments, *shapes


def _changed_values(watch: Snapshot) -> Hashable:
    """Tells a global that has settled at a new value from one that changes at each call."""
    values = [place.holder if place.key is None else place.read() for place in watch.changes()]
    return fingerprint(values, lambda x: id(x) if torch.is_tensor(x) else None)


def _reason(error: Exception) -> str:
    """The error's first sentence, for a row of a table."""
    if isinstance(error, UnsupportedOpError) and error.ops:
        return f"JAX has no lowering of {', '.join(error.ops)}"
    sentence = str(error.args[0]).strip().partition("\n")[0].partition(". ")[0].removesuffix(".")
    sentence = sentence.removesuffix(", which are not known when the graph is captured")
    return sentence[:1].lower() + re.sub(r"\([^()]*[/\\](?=[^()]*:\d+\))", "(", sentence[1:])
