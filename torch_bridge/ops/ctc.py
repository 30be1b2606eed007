"""Connectionist temporal classification: the forward recursion, as a scan over time.

`optax.ctc_loss` stands a finite number in for log(0), so it cannot tell that no alignment exists.
"""

import jax
import jax.numpy as jnp
from jax import lax

from torch_bridge._base import register_op
from torch_bridge.ops._promotion import widen


def _log_sum(*terms: jax.Array) -> jax.Array:
    """`logsumexp` whose gradient is zero, and not NaN, where every term is `-inf`."""
    stacked = jnp.stack(terms)
    impossible = (stacked == -jnp.inf).all(0)
    return jnp.where(impossible, -jnp.inf, jax.nn.logsumexp(jnp.where(impossible, 0, stacked), 0))


def _shift(x: jax.Array, places: int) -> jax.Array:
    return lax.pad(x, jnp.array(-jnp.inf, x.dtype), [(0, 0, 0), (places, -places, 0)])


def _one_row_each(targets: jax.Array, lengths: jax.Array, width: int) -> jax.Array:
    """Splits targets that lie end to end."""
    starts = jnp.cumsum(lengths) - lengths
    return targets.at[starts[:, None] + jnp.arange(min(width, len(targets)))].get(mode="clip")


@register_op("torch_bridge.ctc_losses")
def ctc_losses(
    log_probs: jax.Array,
    targets: jax.Array,
    input_lengths: jax.Array,
    target_lengths: jax.Array,
    blank: int,
    zero_infinity: bool,
) -> jax.Array:
    """The loss of each row, for `log_probs` of shape `(time, batch, classes)`."""
    times = len(log_probs)
    if targets.ndim == 1:
        targets = _one_row_each(targets, target_lengths, width=times)  # longer ones cannot align
    width = targets.shape[1]
    targets = jnp.where(jnp.arange(width) < target_lengths[:, None], targets.astype(int), blank)
    # An alignment walks through the target with a blank before, between and after its labels.
    states = lax.pad(targets, jnp.array(blank, targets.dtype), [(0, 0, 0), (1, min(width, 1), 1)])
    may_skip = states != jnp.roll(states, 2, axis=1)
    live = (jnp.arange(times)[:, None] < input_lengths)[..., None]
    log_probs = jnp.where(live, widen(log_probs), 0)
    emissions = jnp.take_along_axis(log_probs, states[None], axis=2)

    def step(alpha: jax.Array, now: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        emission, is_live = now
        skipped = jnp.where(may_skip, _shift(alpha, 2), -jnp.inf)
        advanced = emission + _log_sum(alpha, _shift(alpha, 1), skipped)
        return jnp.where(is_live, advanced, alpha), None

    place = jnp.arange(states.shape[1])
    start = jnp.where(place == 0, jnp.zeros_like(emissions[0]), -jnp.inf)
    alpha, _ = lax.scan(step, start, (emissions, live))
    last = 2 * target_lengths[:, None]
    ends = (jnp.where(place == end, alpha, -jnp.inf).max(1) for end in (last, last - 1))
    losses = -_log_sum(*ends)

    # Torch's gradient is that of the logits: it has the probabilities added to it, a term which
    # the log_softmax in front then cancels.
    mass = jnp.where(live, jnp.exp(log_probs), 0).sum((0, 2))
    losses += mass - lax.stop_gradient(mass)
    return jnp.where(losses == jnp.inf, 0, losses) if zero_infinity else losses
