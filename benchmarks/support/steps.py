"""One training step in each library: from host memory through forward, backward and SGD."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
import torch
from flax import nnx

import jaxsync
import torch_bridge.nn
from benchmarks.support.flax_resnet import ResNet
from benchmarks.support.workloads import CLASSES, Work

LEARNING_RATE = 0.001
MOMENTUM = 0.9

#: Takes a step, waits for it, and returns its loss.
Step = Callable[[], float]


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels, axis=1)


def jaxsync_step(work: Work, axis_name: str | None = "batch") -> Step:
    def loss_fn(model: Any, batch: tuple[jax.Array, jax.Array]) -> jax.Array:
        return cross_entropy(work.logits(model(batch[0])), batch[1])

    model = torch_bridge.convert(work.net, axis_name=axis_name)
    optimizer = optax.adamw(LEARNING_RATE) if work.adamw else optax.sgd(LEARNING_RATE, MOMENTUM)
    trainer = jaxsync.Trainer(model, optimizer, loss_fn)
    # The loss comes from the same program as the update, so it is ready when that is.
    return lambda: float(trainer.step((work.inputs, work.labels)).loss)


def torch_step(work: Work, *, channels_last: bool = False, wrap: Callable | None = None) -> Step:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layout = torch.channels_last if channels_last else torch.preserve_format
    net = copy.deepcopy(work.net).to(device, memory_format=layout)
    optimizer = torch.optim.SGD(net.parameters(), LEARNING_RATE, MOMENTUM)
    if work.adamw:
        optimizer = torch.optim.AdamW(net.parameters(), LEARNING_RATE)
    forward = wrap(net) if wrap else net

    def step() -> float:
        optimizer.zero_grad()
        logits = work.logits(forward(work.inputs.to(device, memory_format=layout)))
        loss = torch.nn.functional.cross_entropy(logits, work.labels.to(device))
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def pmap_step(loss_fn: Callable[..., Any], params: Any, state: Any, *batch: Any) -> Callable:
    """A step as one writes it by hand. `loss_fn(params, state, *batch)` returns the state too."""
    optimizer, devices = optax.sgd(LEARNING_RATE, MOMENTUM), jax.local_device_count()

    @functools.partial(jax.pmap, axis_name="batch", donate_argnums=0)
    def update(carry: Any, *batch: jax.Array) -> Any:
        params, state, moments = carry
        (loss, state), grads = jax.value_and_grad(loss_fn, has_aux=True)(params, state, *batch)
        loss, grads = jax.lax.pmean((loss, grads), "batch")
        updates, moments = optimizer.update(grads, moments)
        return (optax.apply_updates(params, updates), state, moments), loss

    initial = params, state, optimizer.init(params)
    carry = jax.tree.map(lambda array: np.stack([array] * devices), initial)
    shares = [np.reshape(array, (devices, -1, *array.shape[1:])) for array in batch]

    def step() -> float:
        nonlocal carry
        carry, loss = update(carry, *shares)
        return float(np.asarray(loss)[0])

    return step


def flax_step(work: Work) -> Step:
    """A Flax ResNet with the layers of torchvision's, and Flax's own synchronized batch norm."""
    net = work.net
    depths = [len(layer) for layer in (net.layer1, net.layer2, net.layer3, net.layer4)]
    model = ResNet(depths, hasattr(net.layer1[0], "conv3"), CLASSES, nnx.Rngs(0))
    graphdef, params, state = nnx.split(model, nnx.Param, ...)

    def loss_fn(params: Any, state: Any, images: jax.Array, labels: jax.Array) -> Any:
        model = nnx.merge(graphdef, params, state, copy=True)
        return cross_entropy(model(images), labels).mean(), nnx.state(model, nnx.BatchStat)

    images = work.inputs.movedim(1, -1).contiguous()
    return pmap_step(loss_fn, params, state, images.numpy(), work.labels.numpy())


def torchax_step(work: Work) -> Step:
    """torchax neither synchronizes nor updates running statistics, so it does less work."""
    import torchax

    weights, forward = torchax.extract_jax(work.net)
    params = {name: weights.pop(name) for name, _ in work.net.named_parameters()}

    def loss_fn(params: Any, state: Any, inputs: jax.Array, labels: jax.Array) -> Any:
        return cross_entropy(work.logits(forward(params | state, (inputs,))), labels).mean(), state

    return pmap_step(loss_fn, params, weights, work.inputs.numpy(), work.labels.numpy())


def wrapper_step(work: Work) -> Step:
    """Where the wrapper can, it raises if anything would run in torch."""
    wrapper = torch_bridge.nn.DataParallel
    options = {"strict": True} if "strict" in inspect.signature(wrapper).parameters else {}
    return torch_step(work, wrap=functools.partial(wrapper, **options))


def _compiled_step(work: Work) -> Step:
    return torch_step(work, channels_last=work.inputs.ndim == 4, wrap=torch.compile)


STEPS: dict[str, Callable[[Work], Step]] = {
    "jaxsync": jaxsync_step,
    "torch eager": torch_step,
    "torch channels-last": functools.partial(torch_step, channels_last=True),
    "torch.compile": _compiled_step,
    "Flax under pmap": flax_step,
    "torchax under pmap": torchax_step,
}
