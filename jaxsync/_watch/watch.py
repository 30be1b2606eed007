"""Watches one run of Python code, to tell later whether another run would do the same."""

import contextlib
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Self

from jaxsync._core import FRAMEWORKS, collector_paused, is_library, next_key, package_of
from jaxsync._watch.generators import global_generators
from jaxsync._watch.jax_caches import in_clean_generation, spoil_generation, staging_trace
from jaxsync._watch.parts import Part
from jaxsync._watch.snapshot import Place, Snapshot
from jaxsync._watch.tensor_reads import memory_of, reporting_reads

#: The standard library's C modules that read nothing but their arguments. All its Python code
#: reaches files, clocks and other processes through the rest.
_PURE_MODULES = {
    *("builtins", "sys", "types", "typing", "abc", "operator", "functools", "itertools"),
    *("collections", "heapq", "bisect", "weakref", "contextvars", "thread", "warnings", "ast"),
    *("math", "cmath", "decimal", "statistics", "struct", "json", "pickle", "zlib", "hashlib"),
    *("re", "sre", "string", "codecs", "unicodedata"),
}
_IMPURE_FUNCTIONS = {
    *("print", "input", "open", "breakpoint", "eval", "exec", "globals", "__import__"),
    *("fromfile", "from_file", "start_new_thread", "start_joinable_thread"),
}
#: Calls of these cannot be taken back, but no result depends on how many there were.
_HARMLESS_TO_REPEAT = {"time", "datetime", "random", "secrets", "logging", "genericpath"}
#: The frameworks' modules that read files.
_FILE_READERS = {"numpy.lib._npyio_impl", "numpy._core.memmap", "torch.serialization"}

_innermost: ContextVar["Watch | None"] = ContextVar("innermost_watch", default=None)


class Watch(Snapshot):
    """A snapshot that grows with the code that runs inside its `with` block.

    Just before one of the user's functions starts, the globals that it names are added. So the
    snapshot holds all that the code could read, in the state that the code found it in. A call that
    leaves Python for anything but a framework or a pure function of the standard library is a
    `gap`. If there is no gap, the code wrote nothing, and nothing has changed since, then running
    it again is pointless. In every other case there is a `reason_to_rerun`.

    A torch tensor is the exception: its values are copied just before they are first read.

    Watches nest. One that runs inside another, or is found up to date there, becomes part of it.

    Examples:
        >>> state = {"calls": 0}
        >>> with Watch({"state": state}) as watch:
        ...     state["calls"] += 1
        >>> watch.reason_to_rerun()
        "it changes `state['calls']`"
    """

    def __init__(
        self,
        roots: Mapping[str, object],
        *,
        is_leaf: Callable[[Any], bool] | None = None,
        ignored: Iterable[object] = (),
    ) -> None:
        #: By their memory, the tensors that have not been read. None for memory that has.
        self._unread: dict[int, list[object] | None] = {}
        super().__init__(roots, is_leaf=is_leaf, ignored=ignored)
        #: What the code has written, once the block has ended.
        self.written: list[Place] = []
        #: The code objects that have run, by their ids, and those ids by whose code it is.
        self._codes: dict[int, types.CodeType] = {}
        self._not_frameworks, self._not_to_cache = set[int](), set(map(id, _READ_STATE))
        self._importing: types.FrameType | None = None
        self._calls_torch = False

    def __enter__(self) -> Self:
        # Any code can draw from these without naming them, but other code draws between runs too.
        self._draws = {
            name: Snapshot({f"{name}'s random generator": generator})
            for name, generator in global_generators().items()
        }
        self._trace, self._stack = staging_trace(), contextlib.ExitStack()
        self._stack.enter_context(unwatched())
        self._stack.callback(self._finish, _innermost.get())
        self._stack.callback(_innermost.reset, _innermost.set(self))
        self._stack.enter_context(in_clean_generation())
        # Or the finalizers of unrelated objects would pass for the code's own calls.
        self._stack.enter_context(collector_paused())
        self._stack.enter_context(reporting_reads(self.note_read))
        self._stack.enter_context(_profiling(self._on_event))
        return self

    def __exit__(self, *error: object) -> None:
        if sys.getprofile() != self._on_event:
            self.gap = self.gap or "a profiler is running"
        self._stack.close()

    def _finish(self, outer: "Watch | None") -> None:
        # Unless the code got near a generator, it was another thread that drew, such as a loader's.
        names_random = any("random" in self._codes[code].co_names for code in self._not_frameworks)
        for name, before in self._draws.items():
            if (self._calls_torch if name == "torch" else names_random) and before.changed():
                self._records.insert(0, before)
                self._others.insert(0, before)
        self.written = list(self.changes())
        del self._draws, self._trace
        if outer is not None:
            outer.include(self)

    def reason_to_rerun(self) -> str | None:
        """Why the code might not do now what it did then. None if it would."""
        if self.gap or self.written:
            return self.gap or f"it changes `{self.written[0].path}`"
        with unwatched():
            if name := self.changed():
                return f"`{name}` has changed"
            if (outer := _innermost.get()) is not None:
                outer.include(self)
        return None

    def accept(self) -> None:
        super().accept()
        self.written = []

    def on_call(self, frame: types.FrameType) -> None:
        """For subclasses: a Python function is about to run. Raising stops it."""

    def note_read(self, tensor: object) -> None:
        """Call it for a tensor that is read on the code's behalf, once the block has ended."""
        if (memory := memory_of(tensor)) is None:
            return
        unread, self._unread[memory] = self._unread.get(memory), None
        if unread:
            with unwatched():
                self._pending += (self._leaves.pop(id(one)) for one in unread)
                self._walk()

    def _stays_closed(self, value: object, origin: Any) -> bool:
        if super()._stays_closed(value, origin):
            return True
        memory = memory_of(value)
        if memory is None or (unread := self._unread.setdefault(memory, [])) is None:
            return False
        unread.append(value)
        self._pending.append((vars(value), origin))  # torch does not report reads of attributes
        return True

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if event == "call" and self._importing is None:
            if (code := id(frame.f_code)) not in self._codes:
                self._meet(frame)
            if code in self._not_to_cache and staging_trace() is not self._trace:
                spoil_generation()
            self.on_call(frame)
        elif event == "c_call":
            if id(frame.f_code) in self._not_frameworks and self._importing is None:
                self._on_builtin(frame, argument)
        elif frame is self._importing and event == "return":
            self._importing = None

    def _meet(self, frame: types.FrameType) -> None:
        """Code is noted only once, unless what it means depends on who calls it."""
        code, home = frame.f_code, frame.f_globals.get("__name__")
        if (package := package_of(home)) in FRAMEWORKS:
            self._codes[id(code)] = code
            self._calls_torch |= package == "torch"
            if home in _FILE_READERS:
                self.on_gap(f"it calls `{home}.{code.co_name}`")
        elif code.co_name == "_find_and_load":  # a module's own code runs only once anyway
            self._importing = frame
        elif home == "os":
            if _called_by_user(frame):
                self.add("os.environ", os.environ)
        elif home == "importlib":
            if name := _called_by_user(frame):
                self.on_gap(f"it calls `{name}`")
        else:
            self._codes[id(code)] = code
            self._not_frameworks.add(id(code))
            if not is_library(home):
                self._not_to_cache.add(id(code))
                self._add_globals(code, frame.f_globals, code.co_qualname.partition(".<locals>")[0])
                self._walk()

    def _on_builtin(self, frame: types.FrameType, function: Any) -> None:
        home, name = _home_of(function), function.__name__
        self._calls_torch |= package_of(home) == "torch"
        self.note_read(function.__self__)  # torch reports nothing inside its own callbacks
        is_pure = package_of(home) in FRAMEWORKS or home.lstrip("_") in _PURE_MODULES
        if name in _IMPURE_FUNCTIONS or not (is_pure or name == "fspath"):
            called = _called_by_user(frame, f"{home}.{name}".removeprefix("builtins."))
            if called:
                self.can_undo &= package_of(called) in _HARMLESS_TO_REPEAT
                self.on_gap(f"it calls `{called}`")


def depends_on(name: str, read: Callable[[], object]) -> None:
    """Tells the enclosing `Watch`, if any, that the running code depends on a library's setting."""
    if (watch := _innermost.get()) is not None and read not in watch._seen:
        watch._seen[read] = watch._record(read, Part(lambda: [read()], None, None), name)


#: Our own functions whose results no cache of JAX's may keep.
_READ_STATE = [f.__code__ for f in (Watch.__enter__, Watch.reason_to_rerun, depends_on, next_key)]


def is_watched() -> bool:
    """Whether this code runs under a `Watch`, and so will run again when that is needed.

    Not inside a `jit` or `scan` that began under the watch: those may reuse one run for many calls.
    """
    return (watch := _innermost.get()) is not None and watch._trace is staging_trace()


def unwatched() -> contextlib.AbstractContextManager[object]:
    """Saves the time of watching, around code that reads nothing of the user's."""
    return _profiling(None) if callable(sys.getprofile()) else contextlib.nullcontext()


@contextlib.contextmanager
def _profiling(function: Any) -> Iterator[None]:
    """A profiler written in C leaves no function in `sys.getprofile()`, and cannot be put back.

    `cProfile` can be started again. Any other one stays, and `function` is not called.
    """
    before: Any = sys.getprofile()
    if not (before is None or callable(before) or hasattr(before, "enable")):
        yield
        return
    sys.setprofile(function)
    try:
        yield
    finally:
        if hasattr(before, "enable"):
            before.enable()
        else:
            sys.setprofile(before)


def _home_of(function: Any) -> str:
    """The module of a C function, or of the class that defines a C method."""
    if function.__module__ is not None:
        return function.__module__
    kind = owner if isinstance(owner := function.__self__, type) else type(owner)
    definers = (base for base in kind.__mro__[::-1] if function.__name__ in vars(base))
    return next(definers, object).__module__


def _called_by_user(frame: Any, name: str = "") -> str | None:
    """The function through which the user's code got here. None if a framework got here."""
    while frame is not None and is_library(home := frame.f_globals.get("__name__")):
        if package_of(home) in FRAMEWORKS:
            return None
        frame, name = frame.f_back, f"{home}.{frame.f_code.co_name}"
    return name
