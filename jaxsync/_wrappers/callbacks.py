"""Hooks that run on a module's copies when it is replicated."""

import types
from collections.abc import Iterator, Sequence
from typing import Any

from flax import nnx

from jaxsync._core import is_converted, is_torch_module
from jaxsync._model import Path, walk

REPLICATION_HOOK = "__data_parallel_replicate__"


class CallbackContext(types.SimpleNamespace):
    """A place where the copies of one submodule leave things for each other."""


class _CalledBack(list[Any]):
    """Copies whose hooks have run."""


def execute_replication_callbacks(modules: Sequence[Any]) -> None:
    """Calls `__data_parallel_replicate__(ctx, copy_id)` on each submodule of each copy that has it.

    All copies of one submodule share one new `CallbackContext`. All of copy 0 runs before any of
    copy 1, and parents run before their children.

    Args:
        modules: Copies of one NNX or torch module.
    """
    copies = [list(_submodules(module)) for module in modules]
    if len(sizes := {len(copy) for copy in copies}) > 1:
        raise ValueError(
            f"`modules` must be copies of one module, but have {sorted(sizes)} submodules."
        )
    contexts = [CallbackContext() for _ in range(max(sizes, default=0))]
    for copy_id, copy in enumerate(copies):
        for module, context in zip(copy, contexts, strict=True):
            if hook := getattr(module, REPLICATION_HOOK, None):
                hook(context, copy_id)


def _submodules(module: Any) -> Iterator[Any]:
    return module.modules() if is_torch_module(module) else (node for _, node in walk(module))


def with_callbacks(copies: Sequence[Any]) -> list[Any]:
    """Runs the hooks, unless an inner `replicate` has."""
    if not isinstance(copies, _CalledBack):
        execute_replication_callbacks(copies)
    return _CalledBack(copies)


def awaiting_hooks(module: nnx.Module) -> list[Path]:
    """Where the module holds a converted `torch.nn.DataParallel` that would have run hooks."""
    return [path for path, node in walk(module) if _awaits_hooks(node)]


def run_awaited_hooks(copies: Sequence[nnx.Module], paths: Sequence[Path]) -> None:
    nodes = [dict(walk(copy)) for copy in copies]
    for path in paths:
        if _awaits_hooks(nodes[0][path]):  # unless those of a wrapper around it have run
            execute_replication_callbacks([by_path[path] for by_path in nodes])


def _awaits_hooks(node: object) -> bool:
    return is_converted(node) and getattr(node, "awaits_hooks", False)
