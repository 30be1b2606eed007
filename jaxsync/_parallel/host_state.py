"""Keeps the traces of a function in step with the Python values that it reads."""

from collections.abc import Callable

from jaxsync._core import Fixed, warn_user
from jaxsync._model import Watch
from jaxsync._parallel.forward import Forward
from jaxsync._parallel.recompilation import RecompilationWarning
from jaxsync._parallel.rewriting import Trace

#: A value that changes with each epoch is normal. One that changes at this many calls is not.
MANY_CALLS = 10
_PASS_IT = "Pass it in the batch, as `jaxsync.Shared(value)`"


class HostState:
    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self._watch: Watch | None = None
        self._calls_with_changes = 0

    def has_changed(self) -> bool:
        """Whether the traces so far are out of date. Ask once for each call."""
        name = self._watch and self._watch.changed()
        self._calls_with_changes = self._calls_with_changes + 1 if name else 0
        if self._calls_with_changes == MANY_CALLS:
            warn_user(
                f"The function is traced again at every call, because `{name}` keeps changing. "
                f"{_PASS_IT}, or if it is not needed, keep it out of the function's reach.",
                RecompilationWarning,
            )
        return name is not None

    def checked(self, trace: Callable[[], Trace]) -> Trace:
        """Traces, and raises if running the Python code again would give another program."""
        watch, traced = self._new_watch(), trace()
        for _ in range(2):  # another thread may have drawn a number meanwhile
            if not (generator := watch.drawn_from()):
                break
            watch, traced = self._new_watch(), trace()
        if generator and watch.drawn_from():
            raise ValueError(
                f"The function draws from `{generator}`, but Python code runs only when it is "
                f"traced, so every call would get the same draw. {_PASS_IT}, or draw with "
                "`jax.random` and a key from an `nnx.Rngs` in the model."
            )
        if (counter := watch.counted()) and trace().summary() != traced.summary():
            raise ValueError(
                f"The function changes `{counter}` and depends on it, but Python code runs only "
                f"when it is traced. {_PASS_IT}, or keep it in an `nnx.Variable` of the model."
            )
        return traced

    def remember(self) -> None:
        """Call this after tracing, since a function may write to what it reaches, such as a log."""
        self._watch = self._new_watch()

    def _new_watch(self) -> Watch:
        function, skeleton, signature = (
            self._forward.function,
            self._forward.skeleton,
            self._forward.signature,
        )
        pairs = zip(signature.paths, signature.specs, strict=True)
        roots = {path: spec.value for path, spec in pairs if isinstance(spec, Fixed)}
        return Watch(
            {"the function": function, **roots}, skeleton.build(s.plain for s in skeleton.slots)
        )
