"""The gradient of a batch's loss, on one device."""

from collections.abc import Mapping, Sequence

import jax
from jax import lax
from jax.typing import ArrayLike

from jaxsync._core import AXIS
from jaxsync._grad.losses import Metrics, partial_metrics
from jaxsync._grad.micro_batches import MicroBatches
from jaxsync._parallel import DeviceCall, Outcome
from jaxsync._partition import Arrays, replay


def gradients(
    call: DeviceCall,
    state: Sequence[jax.Array],
    trained: Sequence[int],
    salt: Sequence[ArrayLike],
    remat: bool = False,
) -> tuple[Arrays, Metrics, dict[int, jax.Array]]:
    """This device's partial gradient, the whole batch's metrics, and the changed state by slot."""
    grads, outcome = differentiate(call, state, trained, salt, remat)
    return grads, lax.psum(partial_metrics(call, outcome), AXIS), call.agreed(outcome)


def differentiate(
    call: DeviceCall,
    state: Sequence[jax.Array],
    trained: Sequence[int],
    salt: Sequence[ArrayLike],
    remat: bool = False,
) -> tuple[Arrays, Outcome]:
    """The gradient in the `trained` slots is the sum of this one over the devices."""
    if len(call.share.counts) > 1:
        grads, results = MicroBatches(call, trained, remat).run(call.inputs(state, salt))
        return grads, call.outcome(results)

    def loss(params: Arrays) -> tuple[jax.Array, Outcome]:
        inputs = call.inputs(replaced(state, dict(zip(trained, params, strict=True))), salt)
        outcome = call.outcome(replay(call.program.plan, inputs, call.share, remat))
        return call.weighted(outcome.arrays[0]), outcome

    return jax.grad(loss, has_aux=True)([state[slot] for slot in trained])


def replaced(arrays: Sequence[jax.Array], changed: Mapping[int, jax.Array]) -> Arrays:
    return [changed.get(index, array) for index, array in enumerate(arrays)]
