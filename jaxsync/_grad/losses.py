"""What a `loss_fn` may return, and how that becomes the whole batch's loss and metrics."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxsync._core import (
    AXIS,
    MAX_DEPTH,
    at_least_float32,
    batch_mean,
    batch_sum,
    divide_or_zero,
    explaining_torch_code,
    is_array,
    weigh,
)
from jaxsync._parallel import Checked, DeviceCall, Outcome

LossFn = Callable[[Any, Any], Any]
_CHECKS = "(checks)"


class Weighted(NamedTuple):
    """A loss or a metric whose entries count unequally, such as tokens under a mask.

    It stands for `sum(values * weights) / sum(weights)` over the whole batch, and an epoch's
    average is that quotient over all its batches. Entries of weight zero are left out, even NaNs.

    Attributes:
        values: An array with rows.
        weights: Numbers or booleans that broadcast against `values`, or one weight per row.
    """

    values: ArrayLike
    weights: ArrayLike


class Summed(NamedTuple):
    """A metric that is added up over rows, devices and batches, and keeps its other axes.

    Attributes:
        values: Of shape `(rows, ...)`, such as one confusion matrix for each image. An array that
            is already summed over its rows is added up as it is. Booleans and integers are counted
            exactly: in 32 bits within a batch, and in 64 over batches.
    """

    values: ArrayLike


class Mean(NamedTuple):
    """A loss or a metric of one batch, and what it weighs against those of other batches."""

    value: jax.Array
    weight: jax.Array


class Sum(NamedTuple):
    """A `Summed` metric of one batch."""

    value: jax.Array


#: The loss and the metrics of a batch, by name. Ordered, since JAX would sort a plain dict.
Metrics = dict[str, Mean | Sum]


class Term(NamedTuple):
    """The loss or one metric, as the traced function returns it."""

    mean: Any = None
    #: None if the mean counts by its batch's rows.
    weight: Any = None
    summed: Any = None
    #: The mean over one device's rows, if that is asked for.
    own_mean: Any = None


def with_named_terms(
    loss_fn: LossFn, own_means: bool = False
) -> Callable[[object, object], dict[str, Term]]:
    """Makes `loss_fn` return a `Term` for each name, the loss first."""
    if not callable(loss_fn):
        raise TypeError(f"`loss_fn` must be a function of (model, batch), but is {loss_fn!r}.")

    def named_terms(model: object, batch: object) -> dict[str, Term]:
        with explaining_torch_code(loss_fn, model, batch):
            loss, metrics = loss_fn(model, batch), {}
        if type(loss) in (tuple, list) and len(loss) == 2:
            loss, metrics = loss
        if not isinstance(metrics, Mapping) or "loss" in metrics:
            found = list(metrics) if isinstance(metrics, Mapping) else type(metrics)
            raise TypeError(
                "The second result of `loss_fn` must be a dict of metrics, none of them named "
                f"'loss', but is {found}."
            )
        named = [("loss", loss), *_named(metrics)]
        return {name: _term(name, value, own_means) for name, value in named}

    return named_terms


def _named(
    metrics: Mapping[object, object], prefix: tuple[str, ...] = ()
) -> Iterator[tuple[str, object]]:
    if len(prefix) > MAX_DEPTH:
        raise ValueError(f"The metric `{prefix[0]}` is nested more than {MAX_DEPTH} levels deep.")
    for name, value in metrics.items():
        path = (*prefix, str(name))
        yield from _named(value, path) if isinstance(value, Mapping) else [("/".join(path), value)]


def _term(name: str, value: Any, own_means: bool) -> Term:
    if isinstance(value, Summed) and name != "loss":
        values = jnp.asarray(value.values)
        is_counted = not jnp.issubdtype(values.dtype, jnp.inexact)
        return Term(summed=values.astype(int if is_counted else at_least_float32(values.dtype)))
    if isinstance(value, Weighted):
        total, weight = map(batch_sum, weigh(*value))
        term = Term(divide_or_zero(total, weight), lax.stop_gradient(weight))
    elif is_array(value) or isinstance(value, int | float):
        term, value = Term(batch_mean(value)), (value,)
    else:
        raise TypeError(
            f"`loss_fn` returned a {type(value).__name__} as {name!r}. It must return `losses` or "
            "`(losses, metrics)`, where `losses` and each metric is an array with one entry per "
            "row, a scalar, or `Weighted(values, weights)`. A metric may be `Summed(values)`."
        )
    return term._replace(own_mean=batch_mean(*value, axis_name=None)) if own_means else term


def terms_of(outcome: Outcome) -> dict[str, Term]:
    return outcome.form.fill(outcome.arrays)


def partial_metrics(call: DeviceCall, outcome: Outcome) -> Metrics:
    """This device's part of the loss and of each metric. Their sums over devices are the batch's.

    A mean is the same on all devices already, unless the code addresses devices.
    """
    layouts, share = outcome.form.fill(call.program.layouts), call.share
    metrics: Metrics = OrderedDict()
    for name, term in terms_of(outcome).items():
        if term.summed is None:
            weight = (
                share.total.astype(term.mean.real.dtype) if term.weight is None else term.weight
            )
            metrics[name] = Mean(call.weighted(term.mean), call.weighted(weight))
        elif layout := layouts[name].summed:
            metrics[name] = Sum(
                term.summed.sum(layout.axis, where=share.mask(layout, term.summed.ndim))
            )
        else:
            metrics[name] = Sum(call.if_first(term.summed))
    if checks := outcome.form.checks:
        metrics[_CHECKS] = Checked(checks, call.if_first(outcome.arrays[-1]))  # type: ignore[assignment]
    return metrics


def take_checks(metrics: dict[str, Any]) -> list[Checked]:
    """Removes the outcome of the loss's checks, which travels with the metrics if it has any."""
    return [metrics.pop(_CHECKS)] if _CHECKS in metrics else []


def evaluate_metrics(
    call: DeviceCall, _: None, inputs: tuple[list[jax.Array], list[jax.Array]]
) -> tuple[Metrics, None]:
    """The body of a call that wants the loss and the metrics, and no gradient."""
    call.agreed(outcome := call.forward(*inputs))
    return lax.psum(partial_metrics(call, outcome), AXIS), None
