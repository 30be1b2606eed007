"""Keeps what a run changes in the Python objects around its step: a dropout rate or a frozen layer
of the model, a weight in the config that the loss reads, a callback's counter.

A resumed script builds them afresh, and does not call the callbacks of earlier epochs again.
"""

import contextlib
import io
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Literal, TypeAlias

from flax import nnx

from jaxsync._changes import (
    SCALARS,
    Change,
    Changes,
    Mentions,
    ResumeWarning,
    Slot,
    Stored,
    Values,
    generator_states,
    generators_in,
    is_third_party,
    last_name,
    lost_in,
    merged,
    set_generator_states,
    slots_in,
)
from jaxsync._core import is_library, is_torch_module, is_torch_optimizer, package_of, warn_user
from jaxsync._hosts import signals_held
from jaxsync._step import StateStore
from jaxsync._storage import CheckpointError
from jaxsync._watch import global_generators, is_immutable

#: `"values"` and `"generators"`, each by path; and the paths that the run `"needs"` to go on.
Saved: TypeAlias = dict[str, Any]

_NOTHING: Saved = {"values": {}, "generators": {}}
_CALLBACKS = "on_epoch", "on_step"
#: An installed package's object is opened if it has one of these, as a config does, or is callable.
#: Others, such as a logger's connection, are not ours to change.
_SIGNS_OF_DATA = "keys", "to_dict", "state_dict", "__dataclass_fields__", "shape"
#: What `train()` and `eval()` set.
_MODES = ".deterministic", ".use_running_average", ".training"


class PythonState:
    """Paths start with `model`, `loss_fn`, `on_epoch` or `on_step`."""

    def __init__(self, store: StateStore, loss_fn: object, optimizer: object) -> None:
        self._store = store
        self._roots = {"model": store.live.module, "loss_fn": loss_fn}
        optimizers = optimizer.values() if isinstance(optimizer, Mapping) else [optimizer]
        self._optimizers: list[Any] = list(filter(is_torch_optimizer, optimizers))
        #: Those of the `fit` under way.
        self._callbacks: dict[str, object] = {}
        self._loaders: list[object] = []
        self._changes: Changes = {}
        #: What each of those paths held at first, to go back to an earlier checkpoint.
        self._originals: dict[str, Stored] = {}
        #: Outside `fit`, the values and generators of a checkpoint that need the callbacks.
        self._set_aside = _NOTHING
        #: Who has restored those. A program that called `restore` itself can act on a warning.
        self._restored_by: Literal["the program", "fit"] | None = None
        #: The changed paths without which the run would be another.
        self._needed: set[str] = set()
        #: Those that a restore could not put back: what they were, and what they held instead.
        self.missing: dict[str, tuple[Stored, object]] = {}
        self._look_again()

    @contextlib.contextmanager
    def watching(self, callbacks: dict[str, object], loaders: list[object]) -> Iterator[None]:
        """For the length of a `fit`. What the script has set since the last step is its own."""
        if self._store.steps != self._steps:
            self._note_changes()
        try:
            parts = (slot.value for slot in slots_in({"loaders": loaders}).values())
            self._callbacks, self._loaders = callbacks, [*loaders, *filter(_gives_rows, parts)]
            self._look_again()
            yield
        finally:
            with signals_held():
                self._set_aside = _for_callbacks(self.to_json())
                self._callbacks, self._loaders = {}, []
                self._look_again()

    def named(self) -> dict[str, object]:
        """The objects that a resumed script has under the same paths."""
        slots, changed = self._start.slots.items(), tuple(self._changes)
        unchanged = {path: slot.value for path, slot in slots if not path.startswith(changed)}
        return global_generators() | unchanged

    def to_json(self) -> Saved:
        now = self._note_changes()
        changes = {
            p: x
            for p, x in self._changes.items()
            if self._callbacks or not p.startswith(_CALLBACKS)
        }
        stored = now.store(changes, self.named()) | self._set_aside["values"]
        for path in lost_in(stored):  # a teacher, say, is stored as it differs from the model
            if path in now.slots and type(now.slots[path].value) is type(self._store.live.module):
                own, model = (
                    Values({"copy": x}) for x in (now.slots[path].value, self._store.model())
                )
                inside = {p: x for p, x in own.changes_since(model).items() if p != "copy"}
                stored[path] = ["model", own.store(inside), False]
        # A callback that counts steps and cannot steer the run is there to pause each job.
        if "on_step" in now.slots and not self._can_on_step_steer(now.slots):
            stored = {path: x for path, x in stored.items() if not path.startswith("on_step")}
        self._needed |= _needed_among(stored.keys() & now.slots.keys(), now.slots)
        generators = {p: x for p, x in generators_in(now.slots).items() if "." in p}
        return {
            "values": stored,
            "needs": sorted(self._needed & stored.keys()),
            "generators": self._set_aside["generators"] | generator_states(generators),
        }

    @contextlib.contextmanager
    def restoring(self, saved: Saved, by_hand: bool) -> Iterator[None]:
        """Puts a checkpoint's values in place of the present ones, unless the block raises.

        The model's come first, since freezing a layer changes what the optimizer has. And only
        those come back inside a `fit`, whose run keeps its place.
        """
        wanted = self._originals | saved["values"]
        later, undo = _for_callbacks(saved | {"values": wanted}), self.undoing()
        now = {path: x for path, x in wanted.items() if path not in later["values"]}
        if not self._callbacks:  # what the script has set is its own
            self._look_again()
        failed = self._restore({path: x for path, x in now.items() if path.startswith("model")})
        try:
            yield
        except BaseException:
            undo()
            raise
        if not self._callbacks:
            failed += self._restore({p: x for p, x in now.items() if not p.startswith("model")})
            set_generator_states(generators_in(self._start.slots), saved["generators"])
            self._set_aside, self._restored_by = later, "the program" if by_hand else "fit"
            self._needed = set(saved.get("needs", ()))
            # What this trainer's own run has set is still there.
            missing = self._needed.intersection(failed) - self._changes.keys()
            self.missing = {p: (wanted[p], _held(self._start, p)) for p in missing}
        self._note_changes(with_modes=True)
        self._look_again()
        told_later = () if by_hand else self.missing
        _warn_of({p: x for p, x in saved["values"].items() if p in failed and p not in told_later})

    def require_missing(self) -> None:
        """Refuses to train on, unless the program has set what a restore could not put back."""
        for path, (what, stand_in) in list(self.missing.items()):
            if _held(self._values(), path) is stand_in:
                raise CheckpointError(
                    f"{_loss_of(path, what)} Call `restore`, assign it, and then go on."
                )
            self._changes[path] = Change.ALTERED | Change.ASSIGNED
            del self.missing[path]

    def catch_up(self, resumes: bool, lost_by_loader: Mapping[str, Stored]) -> None:
        """Restores what had to wait for the callbacks, once the loader is in its place.

        `lost_by_loader` is what callbacks had set there, and could not be put back.
        """
        self.require_missing()
        later = self._set_aside if self._restored_by else _NOTHING
        wanted = {
            p: x for p, x in later["values"].items() if resumes or not p.startswith(_CALLBACKS)
        }
        failed, named = self._restore(wanted), Mentions.under(_CALLBACKS, self._start.slots).named
        # A callback that is another one now has no use for the values of the old.
        lost = {
            p: wanted[p]
            for p in self._needed.intersection(failed, lost_in(wanted), self._start.slots)
        }
        lost |= {path: x for path, x in lost_by_loader.items() if last_name(path) in named}
        if lost and self._restored_by == "fit":
            raise CheckpointError(
                f"{_loss_of(*next(iter(lost.items())))} Keep that state in numbers, arrays and "
                "lists. To go on without it, call `restore` before `fit`."
            )
        others = {path: wanted[path] for path in failed if not path.startswith(_CALLBACKS)}
        _warn_of({**lost, **lost_by_loader, **others})
        set_generator_states(
            generators_in(self._start.slots), later["generators"] if resumes else {}
        )
        self.forget_restore()

    def forget_restore(self) -> None:
        self._set_aside, self._restored_by, self.missing = _NOTHING, None, {}

    def undoing(self) -> Callable[[], None]:
        """A function that takes back all that changes from now on."""
        before = self._values()
        states = generator_states(generators := generators_in(before.slots))

        def undo() -> None:
            changes = self._values().changes_since(before)
            self._restore(before.store(changes, self.named()))
            set_generator_states(generators, states)

        return undo

    def _restore(self, stored: Mapping[str, Stored]) -> list[str]:
        if not stored:
            return []
        model, named = self._store.model(), self.named()  # which makes the trainer look for edits
        for path, (form, differences, _) in stored.items():
            if form == "model":
                named[path] = nnx.clone(model)
                if not Values({"copy": named[path]}).restore(differences):
                    stored = {**stored, path: ["named", path, False]}
        return self._values().restore(stored, named)

    def _look_again(self) -> None:
        self._start, self._steps = self._values(), self._store.steps

    def _note_changes(self, with_modes: bool = False) -> Values:
        now = self._values()
        changes = now.changes_since(self._start)
        mentions = Mentions.under(_CALLBACKS, now.slots)
        for path, change in list(changes.items()):
            is_log = path.startswith(_CALLBACKS) and change & Change.GROWN and mentions.is_log(path)
            # A script that saves after `eval()` does not mean the next one to start so.
            if is_log or (path.endswith(_MODES) and not (self._callbacks or with_modes)):
                del changes[path]
        new = {path: change for path, change in changes.items() if path not in self._originals}
        self._originals |= self._start.store(new)
        self._changes = merged(self._changes, changes)
        return now

    def _can_on_step_steer(self, slots: Mapping[str, Slot]) -> bool:
        """Whether its code names the model, the optimizer, a loader or what the loss reads."""
        theirs = {path: slot for path, slot in slots.items() if not path.startswith(_CALLBACKS)}
        objects = [*self._loaders, *(slot.value for slot in theirs.values())]
        shared = {id(value) for value in objects if not is_immutable(value)}
        names = {
            s.key
            for s in slots.values()
            if id(s.value) in shared or _is_from(s.value, "torch.optim", "torch.nn")
        }
        names |= {s.key for p, s in theirs.items() if p.endswith(">") and type(s.value) in SCALARS}
        return bool(Mentions.under(("on_step",), slots).named & {"model", "restore", *names})

    def _values(self) -> Values:
        self._store.take_edits()
        state = self._store.live.state
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        trained = {id(tensor) for group in groups for tensor in group["params"]}
        saved = trained | {id(x) for x in (*state.holders, *state.arrays, *self._loaders)}

        def is_skipped(value: Any) -> bool:
            kind = type(value)
            if kind.__module__ == "builtins" or issubclass(kind, nnx.Variable | type):
                return id(value) in saved and kind is not types.NoneType
            if is_torch_module(value) and not isinstance(value, nnx.Module):
                return any(id(tensor) in trained for tensor in value.parameters())
            return id(value) in saved or _is_saved_apart(value)

        return Values(self._roots | self._callbacks, is_skipped)


def _gives_rows(value: object) -> bool:
    """Whether this part of a loader is a dataset or a sampler, which its bookmark puts back."""
    kind = type(value)
    is_plain = (
        issubclass(kind, list | tuple | str) or hasattr(kind, "keys") or hasattr(kind, "shape")
    )
    return (hasattr(kind, "__iter__") or hasattr(kind, "__getitem__")) and not is_plain


def _is_from(value: object, *homes: str) -> bool:
    return any(str(base.__module__).startswith(homes) for base in type(value).__mro__)


def _needed_among(paths: set[str], slots: Mapping[str, Slot]) -> set[str]:
    """What the loss or a loop of the user's has set, it sets again. A callback will not."""
    callbacks, loss = (Mentions.under(roots, slots) for roots in (_CALLBACKS, ("model", "loss_fn")))

    def is_needed(name: str, path: str, value: object) -> bool:
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            return name in callbacks.read or name in loss.read
        if not path.startswith(_CALLBACKS):
            return name in callbacks.named and not callbacks.is_log(path)
        # A callback's file or time stamp has no say in the run.
        is_data = isinstance(value, Collection | nnx.Module) or callable(value)
        return name in callbacks.read and (is_data or not is_library(type(value).__module__))

    needed = tuple(f"{p}." for p in paths if is_needed(last_name(p), p, slots[p].value))
    return {path for path in paths if f"{path}.".startswith(needed)}


def _held(values: Values, path: str) -> object:
    return values.slots[path].value if path in values.slots else None


def _is_saved_apart(value: object) -> bool:
    """Or not at all, as the objects of most libraries are."""
    kind = type(value)
    if _is_from(value, "torch.optim"):
        return True
    if callable(value) or isinstance(value, nnx.Pytree) or not hasattr(value, "__dict__"):
        return False
    is_data = any(hasattr(kind, name) for name in _SIGNS_OF_DATA)
    is_foreign = is_third_party(str(kind.__module__)) or package_of(kind.__module__) == "jaxsync"
    return is_foreign and not is_data


def _for_callbacks(saved: Saved) -> Saved:
    """What lies under a callback, or is an object that only a callback names."""
    return {
        kind: {
            p: x
            for p, x in saved[kind].items()
            if p.startswith(_CALLBACKS) or "'named', 'on_" in str(x)
        }
        for kind in ("values", "generators")
    }


def _warn_of(lost: Mapping[str, Stored]) -> None:
    if first := next(iter(lost.items()), None):
        warn_user(f"{_loss_of(*first)} Set it before the run goes on.", ResumeWarning)


def _loss_of(path: str, stored: Stored) -> str:
    what = f" to {stored[1]}" if stored[0] in ("object", "copy") else ""
    return f"The saved run had set `{path.removeprefix('model.')}`{what}, which cannot be put back."
