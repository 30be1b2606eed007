"""The user's functions of a model and a batch, as programs that run on all devices."""

import contextlib
import functools
import inspect
import types
from collections.abc import Hashable, Sequence
from typing import Any

from flax import nnx

from jaxsync._core import LRU
from jaxsync._grad import LossFn, with_named_terms
from jaxsync._model import Freezing, computing_in_bfloat16, holding_statistics
from jaxsync._parallel import Programs
from jaxsync._step.phases import Phase

_MAX_PREDICTORS = 8


class TrainerPrograms:
    def __init__(self, phases: Sequence[Phase], freezing: Freezing, is_bfloat16: bool) -> None:
        self._contexts = [holding_statistics] * freezing.batch_norm + [
            computing_in_bfloat16
        ] * is_bfloat16
        #: Of each phase.
        self.losses = [
            self._programs(with_named_terms(p.loss_fn), *p.optimizer.around_loss) for p in phases
        ]
        self._predictors = LRU[Hashable, Programs](_MAX_PREDICTORS)

    def predictions(self, function: LossFn | None) -> Programs:
        function = _call_model if function is None else function
        if not callable(function):
            raise TypeError(
                f"`function` must be a function of (model, batch), but is {function!r}."
            )
        # A `Programs` keeps its function alive, and with it the objects that the key names.
        if (programs := self._predictors.get(key := _identity(function))) is None:
            programs = self._predictors[key] = self._programs(function)
        return programs

    def _programs(self, function: LossFn, *contexts: Any) -> Programs:
        within = functools.partial(_within, [*self._contexts, *contexts], function)
        return Programs(within, is_outermost=True)


def _within(contexts: Sequence[Any], function: LossFn, model: nnx.Module, batch: object) -> object:
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context(model))
        return function(model, batch)


def _identity(function: LossFn) -> Hashable:
    """A lambda is a new object each time that its line runs, and must not be compiled anew."""
    if inspect.ismethod(function):
        return id(function.__self__), id(function.__func__)
    if not isinstance(function, types.FunctionType):
        return id(function)
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    held = [function.__code__, function.__globals__, *(function.__closure__ or ()), *defaults]
    return tuple(map(id, held))


def _call_model(model: Any, batch: Any) -> object:
    """A tuple or a list gives positional arguments, and a mapping keywords if they fit."""
    if type(batch) not in (tuple, list):
        return model(**batch) if _takes_keywords(model, batch) else model(batch)
    try:
        return model(*batch)
    except TypeError as error:
        error.add_note(
            f"`predict` gave the model all {len(batch)} parts of a batch. If some are labels, pass "
            "a function, as in `predict(loader, lambda model, batch: model(batch[0]))`."
        )
        raise


def _takes_keywords(model: Any, batch: Any) -> bool:
    try:
        inspect.signature(model).bind(**batch)
    except TypeError:  # also if the batch is no mapping
        return False
    return True
