"""Tells which torch tensors a piece of code reads.

A loss can often reach a whole torch model or a data set, as through `self`, and reads none of it.
Comparing those values at each step would cost more than the step, and on a GPU a sync too.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

from jaxsync._watch.parts import is_plain_tensor, outside_torch_modes


def memory_of(value: object) -> int | None:
    """The address that a plain tensor shares with its views. None for anything else."""
    if not is_plain_tensor(value):
        return None
    with outside_torch_modes():
        return value.untyped_storage().data_ptr()  # type: ignore[attr-defined]


def reporting_reads(on_read: Callable[[object], None]) -> contextlib.AbstractContextManager[object]:
    """Calls `on_read` with each argument that a torch function or operator is about to get."""
    return _mode_class()(on_read) if "torch" in sys.modules else contextlib.nullcontext()


@functools.cache
def _mode_class() -> Any:
    class ReportReads(sys.modules["torch"].overrides.TorchFunctionMode):  # type: ignore[misc,name-defined]
        def __init__(self, on_read: Callable[[object], None]) -> None:
            super().__init__()
            self._on_read = on_read

        def __torch_function__(
            self, func: Any, _: object, args: Any = (), kwargs: Any = None
        ) -> Any:
            self._report([*args, *(kwargs or {}).values()])
            return func(*args, **kwargs or {})

        def _report(self, values: Iterable[object]) -> None:
            for value in values:
                if isinstance(value, list | tuple):
                    self._report(value)
                elif type(value) is slice:
                    self._report([value.start, value.stop, value.step])
                else:
                    self._on_read(value)

    return ReportReads
