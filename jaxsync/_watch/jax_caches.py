"""Keeps JAX's caches from hiding code from a `Watch`.

`jit`, `scan`, `cond` and `checkpoint` run a Python function once, and reuse its trace. A watch that
comes later would not see what that function reads, and the trace would keep the old values.

So watched code runs in a numbered *generation*, which is part of the key of all those caches. Once
the user's code has run under such a transformation, the next watch starts a new generation. Most
losses never do that, and `jax.numpy` then stays cached from one run to the next.
"""

import contextlib
from typing import Any

import jax
from jax.extend.core import take_current_trace

#: JAX keeps the traces of old generations for ever, so they are cleared after this many.
GENERATIONS_BETWEEN_CLEARINGS = 2048

_context = jax.make_user_context()
_latest = {"number": 0, "is_spoiled": False}


def in_clean_generation() -> contextlib.AbstractContextManager[object]:
    if _latest["is_spoiled"]:
        _latest.update(number=_latest["number"] + 1, is_spoiled=False)
        if _latest["number"] % GENERATIONS_BETWEEN_CLEARINGS == 0:
            jax.clear_caches()
    return _context(_latest["number"])


def in_no_generation() -> contextlib.AbstractContextManager[object]:
    return _context(None)


def spoil_generation() -> None:
    _latest["is_spoiled"] = True


def staging_trace() -> Any:
    """The innermost trace that records a program. `vmap` and `grad` record none, and cache none."""
    with take_current_trace() as trace:
        while hasattr(trace, "parent_trace") and not hasattr(trace, "frame"):
            trace = trace.parent_trace
    return trace
