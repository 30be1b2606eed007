"""Lets a call take subclasses of `Tensor`, such as torchvision's `Image` or MONAI's `MetaTensor`.

The graph is captured on plain tensors. Then a subclass sees the whole call as one torch function:
its `__torch_function__` gives each result its type and metadata, from this call's arguments.

A subclass may do anything in each operator, though, and `forward` may treat it specially. So each
new capture is checked: the call runs in torch on a copy of the module, once with the subclasses
and once without. It is declined unless both give the same values, and the rule above gives the
same types and metadata.
"""

import contextlib
import copy
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function
from torch.utils._python_dispatch import _disable_current_modes

from jaxsync.extend import fingerprint, flatten
from torch_bridge._base import leaves_in
from torch_bridge.nn._capture.arguments import repeat_edits
from torch_bridge.nn._capture.live import LiveTrial
from torch_bridge.nn._capture.signature import NotCapturable

#: For each leaf of a result, the positions of the subclassed arguments that it takes after.
Ancestors = list[tuple[int, ...]]


class Subclassed:
    """The arguments of a call, and `plain`: the same with plain tensors on the same memory."""

    def __init__(self, arguments: Any) -> None:
        self._arguments = self.plain = arguments
        found = {id(x): x for x in leaves_in(arguments) if _is_subclassed(x)}
        self._tensors: list[Any] = list(found.values())
        self.key: tuple[object, ...] = tuple((type(x), *vars(x)) for x in self._tensors)
        #: From `check`, or from an earlier call with the same key.
        self.ancestors: Ancestors = []
        if found:
            with torch.enable_grad():
                self._aliases = dict(zip(found, _values(self._tensors), strict=True))
            leaves, _, structure = flatten(arguments, objects=True)
            self.plain = structure.unflatten(self._aliases.get(id(x), x) for x in leaves)

    def restored(self, replayed: Any) -> object:
        """Finishes a replay of the plain call. Its result is as the subclasses would make it."""
        result, edits = replayed
        repeat_edits(self._arguments, edits)
        if not self._tensors:
            return result
        leaves, _, structure = flatten(result, objects=True)
        made = dict(zip(map(id, self._aliases.values()), self._tensors, strict=True))
        for y, own in zip(leaves, self.ancestors, strict=True):
            if id(y) not in made:
                made[id(y)] = _taking_after(y, [self._tensors[i] for i in own])
        return structure.unflatten(made[id(y)] for y in leaves)

    def check(self, trial: LiveTrial) -> None:
        """Raises `NotCapturable` if the subclasses matter to the captured call in any other way."""
        if not (tensors := self._tensors):
            return
        kinds = {kind for x in tensors for kind in type(x).__mro__} - {*Tensor.__mro__}
        uses = [p for p in trial.watch.globals if isinstance(p.value, type) and p.value in kinds]

        class Blank(Tensor):
            """Notes where `getattr` with a default would have found metadata."""

            def __getattr__(self, name: str) -> Any:
                uses.extend(x for x in tensors if hasattr(x, name))
                raise AttributeError(name)

        def run(kind: type | None) -> tuple[list[Any], list[Any]]:
            with torch.random.fork_rng({x.get_device() for x in tensors} - {-1}):
                result, copier = trial.run_in_torch(self._arguments, lambda x: _copy(x, kind))
            return flatten(result, objects=True).leaves, list(map(copier, tensors))

        with contextlib.suppress(Exception), _disable_current_modes(), torch.no_grad():
            (plain, _), (real, copies) = run(Blank), run(None)
            torch.testing.assert_close(_values(plain), _values(real), equal_nan=True)
            self.ancestors = [_ancestors(y, copies) for y in real]
            if not (uses or trial.edits) and _metadata(copies) == _metadata(tensors):
                return
        raise NotCapturable(f"it depends on its input being a {type(tensors[0]).__name__}")


def _is_subclassed(x: object) -> bool:
    """One with a `__torch_dispatch__` has no values of its own, and the signature refuses it."""
    if not isinstance(x, Tensor) or type(x) is Tensor or isinstance(x, nn.Parameter):
        return False
    return type(x).__torch_dispatch__ is Tensor.__torch_dispatch__ and x.layout == torch.strided


def _copy(x: Tensor, kind: type | None) -> Tensor:
    """If `x` is subclassed and a `kind` is given, the copy has that class and no metadata."""
    values = Tensor.as_subclass(x, Tensor).clone()
    if isinstance(x, nn.Parameter):
        values = nn.Parameter(values, x.requires_grad)
    elif _is_subclassed(x):
        values = values.as_subclass(kind or type(x))
    vars(values).update({} if type(values) is kind else copy.deepcopy(vars(x)))
    return values


def _values(leaves: list[Any]) -> list[Tensor]:
    return [Tensor.as_subclass(y, Tensor) for y in leaves if isinstance(y, Tensor)]


def _metadata(tensors: list[Tensor]) -> list[Hashable]:
    return [(type(x), fingerprint(vars(x))) for x in tensors]


def _taking_after(y: Any, tensors: list[Tensor]) -> Any:
    def forward(*_: Tensor) -> Tensor:
        return y

    is_handled = tensors and has_torch_function(tensors)
    return handle_torch_function(forward, tensors, *tensors) if is_handled else y


def _ancestors(y: Any, tensors: list[Tensor]) -> tuple[int, ...]:
    """None of the arguments, one, or all. Raises `StopIteration` if no such choice explains `y`."""
    if not _is_subclassed(y) or any(y is x for x in tensors):
        return ()
    (plain,), everyone = _values([y]), tuple(range(len(tensors)))
    return next(
        choice
        for choice in [*zip(everyone), everyone]
        if _metadata([_taking_after(plain, [tensors[i] for i in choice])]) == _metadata([y])
    )
