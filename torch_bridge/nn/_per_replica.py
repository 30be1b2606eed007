"""Arguments with one entry for each replica, which torch's wrapper cuts as it cuts the batch.

Shapes cannot tell what such an argument means. On two devices, a tensor of length 2 may hold a
count for each replica, or the weights of two classes. So the whole batch is tried first. The
argument is for the replicas if that fails and they do not, or if both return a number for each
entry, as `loss / counts` does. A batch with no more rows than replicas proves nothing, and is
treated as the longer ones before it were.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator

import jax
import torch
from torch import Tensor, nn

from jaxsync.extend import Snapshot
from torch_bridge._base import CaptureError, leaves_in
from torch_bridge.nn._capture import Arguments
from torch_bridge.nn._modules import buffers_restored_on_error
from torch_bridge.nn._shares import rows_in

_TOKEN_COUNT = "num_items_in_batch"


def with_whole_token_count(arguments: Arguments) -> Arguments:
    """Transformers' `Trainer` gives each replica a count to divide its sum of losses by.

    It then averages the replicas' losses. With two replicas, `(a / n + b / n) / 2` is the whole
    batch's `(a + b) / (n + n)`. So the batch stays whole, and is given the sum of the counts.
    """
    count = arguments[1].get(_TOKEN_COUNT)
    if not isinstance(count, Tensor) or count.numel() < 2:
        return arguments
    return arguments[0], arguments[1] | {_TOKEN_COUNT: count.sum().expand(count.shape)}


def run_as_meant(
    module: nn.Module,
    arguments: Arguments,
    replicas: int,
    dim: int,
    whole: Callable[[], object],
    by_replica: Callable[[], object],
    known: dict[frozenset[Hashable], bool],
) -> object:
    """Returns `whole()` or `by_replica()`. `known` remembers which, for each kind of call."""
    tensors = [x for x in leaves_in(arguments) if isinstance(x, Tensor)]
    suspects = {i: x for i, x in enumerate(tensors) if rows_in([x], dim) == replicas}
    if not suspects or replicas == 1 or _TOKEN_COUNT in arguments[1]:
        return whole()
    kind = module.training, len(tensors), *arguments[1]
    key: frozenset[Hashable] = frozenset((kind, i, x.shape) for i, x in suspects.items())
    if rows_in(tensors, dim) <= replicas:  # the batch's own tensors may be among the suspects
        key = next((x for x in known if known[x] and x <= key), key)
    elif key not in known:
        expected = None
        with _attempt(module, arguments):
            expected = _shapes(output := whole())
            known[key] = False
            if any(shape.numel() == replicas for shape in {*expected} & {*_shapes(suspects)}):
                raise ValueError("It returns a number for each entry.")
            return output
        with _attempt(module, arguments):
            if _shapes(output := by_replica()) != expected and expected is not None:
                raise ValueError("The replicas return something else.")
            known[key] = True
            return output
    return by_replica() if known.get(key) else whole()


@contextlib.contextmanager
def _attempt(module: nn.Module, arguments: Arguments) -> Iterator[None]:
    """Swallows an error that the arguments' shapes may have caused, and undoes the call."""
    before = Snapshot({"arguments": arguments, "generator": torch.default_generator})
    histories = [(x, x.grad_fn) for x in leaves_in(arguments) if isinstance(x, Tensor)]
    try:
        with buffers_restored_on_error(module):
            yield
    except (RuntimeError, ValueError) as error:
        if isinstance(error, CaptureError | jax.errors.JaxRuntimeError | torch.OutOfMemoryError):
            raise
        if any(x.grad_fn is not was for x, was in histories):
            raise RuntimeError(
                "An argument may have one entry for each replica, and only a second call could "
                "tell. But `forward` has edited an input that needs a gradient in place, which "
                "cannot be undone. Make that edit on a `.clone()`."
            ) from error
        before.undo()


def _shapes(tree: object) -> list[torch.Size]:
    return [x.shape for x in leaves_in(tree) if isinstance(x, Tensor)]
