"""Keeps what callbacks set on the model, such as a dropout rate, a mode or a frozen layer.

A resumed script builds its model afresh, and does not call the callbacks of earlier epochs again.
"""

import contextlib
import enum
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from flax import nnx

from jaxsync._core import is_array, is_torch_module, warn_user
from jaxsync._loaders import ResumeWarning
from jaxsync._model import attributes, dotted, walk

#: A form's name and a value: `scalar`, `tuple`, `list`, `variable`, or `object` for a description.
Setting: TypeAlias = list[Any]

#: How far the search goes into configuration objects and dicts.
_MAX_DEPTH = 3
#: A converted module holds a mutable attribute under its name with this prefix.
_BOXED = "_boxed_"


class _Attribute(NamedTuple):
    holder: Any
    name: str
    value: object

    def assign(self, value: object) -> None:
        if isinstance(self.holder, dict):
            self.holder[self.name] = value
        else:
            setattr(self.holder, self.name, value)


class ModelEdits:
    """Reads the plain attributes of `model`. To change them it gets the model from `edit`."""

    def __init__(self, model: nnx.Module, edit: Callable[[], nnx.Module]) -> None:
        self._model, self._edit = model, edit
        #: For each path that was edited during a `fit`, what it held before, if it was there.
        self._originals: dict[str, Setting | None] = {}
        self._at_start: dict[str, Setting] | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._at_start = _settings(self._model)
        try:
            yield
        finally:
            self.to_json()
            self._at_start = None

    def to_json(self) -> dict[str, Setting]:
        if self._at_start is None and not self._originals:
            return {}
        now = _settings(self._model)
        if (start := self._at_start) is not None:
            # By `repr`, under which a NaN equals itself, and 1 differs from True.
            edited = {p: start.get(p) for p in now if repr(now[p]) != repr(start.get(p))}
            self._originals = edited | self._originals
        return {path: now[path] for path in self._originals if path in now}

    @contextlib.contextmanager
    def applying(self, saved: Mapping[str, Setting]) -> Iterator[None]:
        """Gives the model a checkpoint's edits in place of its own, unless the block raises."""
        wanted = {path: old for path, old in self._originals.items() if old} | dict(saved)
        if not wanted:
            yield
            return
        before = _settings(self._model)
        self._apply(wanted)
        try:
            yield
        except BaseException:
            self._apply({path: before[path] for path in wanted if path in before})
            raise
        self._originals = {path: before.get(path) for path in saved} | self._originals
        now = _settings(self._model)
        if lost := [path for path in saved if repr(now.get(path)) != repr(saved[path])]:
            warn_user(
                f"A callback had set the model's `{lost[0]}` to {saved[lost[0]][1]}, which a "
                "checkpoint cannot hold. Set it on `trainer.model` before the run goes on.",
                ResumeWarning,
            )

    def _apply(self, settings: Mapping[str, Setting]) -> None:
        found = _attributes_in(self._edit())
        for path, (form, value) in settings.items():
            parent, _, name = path.rpartition(".")
            attribute = found.get(path)
            if attribute is None and parent in found:
                attribute = _Attribute(found[parent].value, name, _UNSET)
            if attribute is None or _setting(attribute.value) == [form, value] or form == "object":
                continue
            if form != "variable":
                attribute.assign(_revived([form, value]))
            elif isinstance(old := attribute.value, nnx.Variable) and (kind := _variable(value)):
                attribute.assign(kind(old.get_raw_value()))


_UNSET = object()


def _settings(model: nnx.Module) -> dict[str, Setting]:
    found = _attributes_in(model).items()
    return {path: _setting(entry.value) for path, entry in found if not is_array(entry.value)}


def _attributes_in(model: nnx.Module) -> dict[str, _Attribute]:
    found = {"": _Attribute(None, "", model)}

    def visit(path: str, holder: object, entries: Mapping[Any, object], depth: int) -> None:
        for name, value in entries.items():
            if not isinstance(name, str):
                continue
            if name.startswith(_BOXED):
                value = getattr(holder, name := name.removeprefix(_BOXED))
            found[inner := f"{path}.{name}".lstrip(".")] = _Attribute(holder, name, value)
            if depth < _MAX_DEPTH and not name.startswith("_") and _is_configuration(value):
                visit(inner, value, value if isinstance(value, dict) else vars(value), depth + 1)

    for path, node in walk(model):
        found.setdefault(dotted(path), _Attribute(None, "", node))
        visit(dotted(path), node, attributes(node), 0)
    return found


def _is_configuration(value: object) -> bool:
    if isinstance(value, nnx.Pytree | nnx.Variable | enum.Enum) or is_torch_module(value):
        return False
    if inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
        return False
    return isinstance(value, dict) or (hasattr(value, "__dict__") and not is_array(value))


def _setting(value: object) -> Setting:
    if isinstance(value, enum.Enum):
        return ["object", repr(value)]
    if value is None or isinstance(value, bool | int | str):
        return ["scalar", value]
    if isinstance(value, float):
        return ["scalar", float(value)]  # NumPy's float64 is one too
    if isinstance(value, nnx.Variable):
        return ["variable", _name(type(value))]
    if type(value) in (tuple, list):
        parts = list(map(_setting, value))  # type: ignore[call-overload]
        if all(form in ("scalar", "tuple", "list") for form, _ in parts):
            return [type(value).__name__, parts]
    return ["object", getattr(value, "__name__", None) or type(value).__name__]


def _revived(setting: Setting) -> object:
    form, value = setting
    if form == "scalar":
        return value
    return (tuple if form == "tuple" else list)(map(_revived, value))


def _variable(name: str, base: type = nnx.Variable) -> type | None:
    """The class of variable with that name, among those that the program has defined."""
    if _name(base) == name:
        return base
    kinds: list[type] = base.__subclasses__()
    return next(filter(None, (_variable(name, kind) for kind in kinds)), None)


def _name(kind: type) -> str:
    """Without the private modules, which may move."""
    return f"{kind.__module__.partition('.')[0]}.{kind.__qualname__}"
