"""What a `loss_fn` may return, and how that becomes the whole batch's loss and metrics."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxsync._core import AXIS, MAX_DEPTH, divide_or_zero, is_array, weigh
from jaxsync._parallel.device_call import DeviceCall
from jaxsync._parallel.forward import Outcome
from jaxsync._parallel.remat import rematerialized

LossFn = Callable[[Any, Any], Any]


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


class Mean(NamedTuple):
    """A loss or a metric of one batch, and what it weighs against those of other batches."""

    value: jax.Array
    weight: jax.Array


class Terms(NamedTuple):
    """One device's parts of the loss and of each metric, to be summed over the devices."""

    names: tuple[str, ...]
    #: For each name: the numerator, the denominator, and the weight among batches.
    parts: list[jax.Array]

    def means(self) -> dict[str, Mean]:
        """This device's own means, or after `summed`, the whole batch's."""
        pairs = zip(self.names, self.parts, strict=True)
        # JAX would sort a plain dict.
        return OrderedDict((name, Mean(divide_or_zero(p[0], p[1]), p[2])) for name, p in pairs)

    def summed(self) -> "Terms":
        return Terms(self.names, lax.psum(self.parts, AXIS))


def with_named_terms(loss_fn: LossFn) -> Callable[[Any, Any], dict[str, tuple[jax.Array, ...]]]:
    """Makes `loss_fn` return `(values,)` or `(values * weights, weights)` by name, loss first."""
    if not callable(loss_fn):
        raise TypeError(f"`loss_fn` must be a function of (model, batch), but is {loss_fn!r}.")

    def named_terms(model: Any, batch: Any) -> dict[str, tuple[jax.Array, ...]]:
        loss, metrics = loss_fn(model, batch), {}
        if type(loss) in (tuple, list) and len(loss) == 2:
            loss, metrics = loss
        if not isinstance(metrics, Mapping) or "loss" in metrics:
            found = list(metrics) if isinstance(metrics, Mapping) else type(metrics)
            raise TypeError(
                "The second result of `loss_fn` must be a dict of metrics, none of them named "
                f"'loss', but is {found}."
            )
        return {name: _term(name, value) for name, value in [("loss", loss), *_named(metrics)]}

    return named_terms


def _named(metrics: Mapping[Any, Any], prefix: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    if len(prefix) > MAX_DEPTH:
        raise ValueError(f"The metric `{prefix[0]}` is nested more than {MAX_DEPTH} levels deep.")
    for name, value in metrics.items():
        path = (*prefix, str(name))
        yield from _named(value, path) if isinstance(value, Mapping) else [("/".join(path), value)]


def _term(name: str, value: Any) -> tuple[jax.Array, ...]:
    if isinstance(value, Weighted):
        return weigh(*value)
    if is_array(value) or isinstance(value, int | float):
        return (jnp.asarray(value),)
    raise TypeError(
        f"`loss_fn` returned a {type(value).__name__} as {name!r}. It must return `losses` or "
        "`(losses, metrics)`, where `losses` and each metric is an array with one entry per row, "
        "a scalar, or `Weighted(values, weights)`."
    )


def objective(call: DeviceCall, outcome: Outcome) -> tuple[jax.Array, Terms]:
    """This device's part of the batch's loss, and of every term. The parts sum to the loss."""
    arrays = outcome.arrays
    outputs: dict[str, tuple[int, ...]] = outcome.form.fill(range(len(arrays)))
    parts = []
    for values, *weights in outputs.values():
        numerator = call.share(values, arrays[values])
        if weights:
            denominator = weight = call.share(weights[0], arrays[weights[0]])
        else:
            denominator = call.entries(values, arrays[values]) * call.fraction(numerator.dtype)
            weight = call.count
        parts.append(jnp.stack([numerator, denominator, weight]).astype(numerator.dtype))
    is_weighted = len(outputs["loss"]) == 2
    whole = lax.psum(parts[0][1], AXIS) if is_weighted else call.entries(0, arrays[0])
    return divide_or_zero(parts[0][0], whole), Terms(tuple(outputs), parts)


def gradients(
    call: DeviceCall,
    state: Sequence[jax.Array],
    trained: Sequence[int],
    salt: Sequence[Any],
    remat: bool = False,
) -> tuple[list[jax.Array], Terms, dict[int, jax.Array]]:
    """This device's part of the `trained` slots' gradient, its terms, and the changed state."""
    names: tuple[str, ...] = ()

    def loss(params: list[jax.Array]) -> tuple[jax.Array, Any]:
        nonlocal names
        arrays = replaced(state, dict(zip(trained, params, strict=True)))
        forward = functools.partial(call.forward, arrays, salt)
        outcome = rematerialized(forward) if remat else forward()
        part, (names, parts) = objective(call, outcome)
        return part, (parts, outcome.changed)

    grads, (parts, changed) = jax.grad(loss, has_aux=True)([state[slot] for slot in trained])
    return grads, Terms(names, parts), call.agreed(changed)


def replaced(arrays: Sequence[jax.Array], changed: Mapping[int, jax.Array]) -> list[jax.Array]:
    return [changed.get(index, array) for index, array in enumerate(arrays)]
