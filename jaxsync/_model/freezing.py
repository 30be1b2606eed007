"""Chooses the parts of a model that a trainer leaves as they are."""

import contextlib
import fnmatch
from collections.abc import Callable, Iterable, Iterator

import flax.linen as nn
import jax
from flax import nnx

from jaxsync._model.nodes import Path, attributes, dotted, put, walk


class Freezing:
    def __init__(self, patterns: str | Iterable[str], batch_norm: bool) -> None:
        self._patterns = (patterns,) if isinstance(patterns, str) else tuple(patterns)
        self.batch_norm = batch_norm

    def frozen_variables(self, model: nnx.Module) -> set[int]:
        """Their ids. A tied variable is frozen if any of its paths is."""
        if not (self._patterns or self.batch_norm):
            return set()
        held = dict(_variables(model, (), frozenset()))
        frozen: set[Path] = set()
        for pattern in self._patterns:
            matches = {path for path in held if _matches(path, pattern)}
            if not matches:
                raise ValueError(
                    f"`freeze` names {pattern!r}, which matches nothing in the model. Its paths "
                    f"start with {sorted({str(path[0]) for path in held})}."
                )
            frozen |= matches
        if self.batch_norm:
            layers = {path for path, node in walk(model) if _is_batch_norm(node)}
            # Those of Linen show only in their variables.
            statistics = {path for path in held if isinstance(held[path], nnx.BatchStat)}
            layers |= {p[:-1] for p in statistics if p[-1] == "var" and (*p[:-1], "mean") in held}
            frozen |= {path for path in held if path[:-1] in layers}
        return {id(held[path]) for path in frozen}


@contextlib.contextmanager
def holding_statistics(model: nnx.Module) -> Iterator[None]:
    """Puts batch norms in eval mode. Every trace does, so `train()` cannot undo it."""
    modes = [(n, vars(n)["use_running_average"]) for _, n in walk(model) if _is_batch_norm(n)]
    for node, _ in modes:
        put(node, "use_running_average", True)
    with nn.intercept_methods(_use_running_average):
        yield
    for node, mode in modes:
        put(node, "use_running_average", mode)


def _use_running_average(
    call: Callable[..., object],
    args: tuple[object, ...],
    kwargs: dict[str, object],
    context: nn.module.InterceptorContext,
) -> object:
    is_batch_norm = isinstance(context.module, nn.BatchNorm) and context.method_name == "__call__"
    if not is_batch_norm:
        return call(*args, **kwargs)
    object.__setattr__(context.module, "use_running_average", True)
    return call(*args[:1], **{k: v for k, v in kwargs.items() if k != "use_running_average"})


def _variables(node: object, path: Path, parents: frozenset[int]) -> Iterator[tuple[Path, object]]:
    """Each variable or bare array, under every path that leads to it."""
    children = attributes(node) if isinstance(node, nnx.Pytree) else node
    if isinstance(children, list | tuple):
        children = dict(enumerate(children))
    if not isinstance(children, dict):
        if isinstance(node, nnx.Variable | jax.Array):
            yield path, node
    elif id(node) not in parents:
        for key, child in children.items():
            yield from _variables(child, (*path, key), parents | {id(node)})


def _is_batch_norm(node: nnx.Pytree) -> bool:
    return "use_running_average" in vars(node) and hasattr(node, "num_features")


def _matches(path: Path, pattern: str) -> bool:
    return any(fnmatch.fnmatchcase(dotted(path[:end]), pattern) for end in range(1, len(path) + 1))
