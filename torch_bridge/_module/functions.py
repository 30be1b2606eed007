"""Functions written in torch, such as losses, called on converted models and JAX arrays."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

import jaxsync
from jaxsync.extend import keeps_current_gpu
from torch_bridge._base import flatten_call
from torch_bridge._module.call import bridging, read_arguments, replay
from torch_bridge._module.capture import UnlistedModule, capture
from torch_bridge._state import FlatModel, Node, is_being_captured


def function(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a function written in torch callable on converted models and JAX arrays.

    Inside `fn` a converted model is its torch module, and arrays are tensors. Tensors in the result
    come out as JAX arrays. Gradients reach the models and the arrays, and buffers are updated as
    in a plain call. `fn` may do what a converted `forward` may, so it cannot call `.item()` or
    branch on a tensor's values. `x[mask]` works if it ends in a reduction or a loss.

    Args:
        fn: A function, or a torch module such as `nn.CrossEntropyLoss()`. Torch modules and tensors
            that it closes over are constants: they are not trained, and their tensors may not
            change, so a teacher's batch norm must be in eval mode.

    Returns:
        A function with the same arguments. If `fn` draws random numbers, they come from the
        model's stream or the trainer's seed. Under a `jit` of your own where there is neither,
        pass `rngs=nnx.Rngs(...)`, which `fn` does not get.

    Examples:
        >>> import torch, torch_bridge
        >>> @function
        ... def loss_fn(model, batch):
        ...     x, labels = batch
        ...     known = labels >= 0
        ...     return torch.nn.functional.cross_entropy(model(x)[known], labels[known])
        >>> model = torch_bridge.convert(torch.nn.Linear(3, 2))
        >>> batch = torch.ones(3, 3), torch.tensor([0, -1, 1])
        >>> nnx.grad(loss_fn)(model, batch)["weight"].shape
        (2, 3)
    """
    if not callable(fn):
        raise TypeError(f"`function` takes a function or a torch module, but got {fn!r}.")
    if isinstance(fn, nnx.Module):
        raise TypeError(
            f"`function` takes code written in torch, but got a {type(fn).__name__}, which is "
            "callable on JAX arrays already."
        )
    return TorchFunction(fn)


@keeps_current_gpu
class TorchFunction:
    """As with a function written in JAX, the Python code runs at each call or trace."""

    __wrapped__: Callable[..., Any]

    def __init__(self, fn: Callable[..., Any]) -> None:
        functools.update_wrapper(self, fn, updated=())

    def __call__(self, *args: object, **kwargs: object) -> Any:
        if is_being_captured():  # called from other torch code
            return self.__wrapped__(*args, **kwargs)
        draw: Callable[[], jax.Array] | None = None
        if isinstance(rngs := kwargs.get("rngs"), nnx.Rngs):
            draw = rngs.dropout
            del kwargs["rngs"]
        given = flatten_call(args, kwargs)
        given = given._replace(leaves=list(map(_unwrapped, given.leaves)))
        models = [leaf for leaf in given.leaves if isinstance(leaf, Node)]
        with bridging():
            while True:
                flat = FlatModel(*models)
                arrays, leaves = read_arguments(given, flat, takes_modules=True)
                try:
                    captured = capture(flat, self.__wrapped__, leaves, given.structure)
                except UnlistedModule as found:  # a converted model that the function closes over
                    models.append(found.node)
                else:
                    return replay(captured, flat, arrays, (args, kwargs), draw)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else functools.partial(self, instance)

    def __reduce__(self) -> str | tuple[object, ...]:
        fn = self.__wrapped__
        names = getattr(fn, "__globals__", {})
        if names.get(getattr(fn, "__qualname__", None)) is self:  # used as a decorator
            return fn.__qualname__
        return function, (fn,)

    def __repr__(self) -> str:
        return f"torch_bridge.function({self.__wrapped__!r})"


def _unwrapped(leaf: object) -> object:
    """A plain `DataParallel` computes what its module does."""
    while type(leaf) is jaxsync.DataParallel and not {"forward", "replicate"} & vars(leaf).keys():
        leaf = leaf.module
    return leaf
