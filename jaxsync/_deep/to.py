"""Moves and casts every array and module in a tree."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from jaxsync._core import flatten, is_array, is_tensor, is_torch_module, narrow
from jaxsync._deep.chunk_detach import Tree
from jaxsync._deep.target import (
    AnyArray,
    Target,
    jax_device,
    parse_target,
    torch_device,
    torch_dtype,
)
from jaxsync._gpu import keeps_current_gpu


@keeps_current_gpu
def deep_to(input: Tree, *args: object, floating_only: bool = False, **kwargs: object) -> Tree:
    """Returns the tree with its arrays moved and cast. Modules in it change in place.

    Args:
        input: JAX arrays, NumPy arrays, torch tensors and modules, in any nesting. NumPy arrays
            become JAX arrays when a device is given.
        *args, **kwargs: What `torch.Tensor.to` takes: a device, a dtype, both, or an array to take
            both from; `non_blocking`, `copy` and `memory_format`. Devices and dtypes may come from
            any of the three libraries.
        floating_only: Move integer and boolean arrays, but do not cast them. Those in a module are
            never cast.

    Examples:
        >>> import jax.numpy as jnp
        >>> batch = {"x": jnp.ones(2), "y": jnp.arange(2)}
        >>> [str(x.dtype) for x in deep_to(batch, "cpu", jnp.float16, floating_only=True).values()]
        ['float16', 'int32']
    """
    target = parse_target(args, kwargs)
    flat = flatten(input)
    leaves = []
    # Modules change last, so that an error elsewhere in the tree leaves them as they were.
    module_updates = []
    for leaf, path in zip(flat.leaves, flat.paths, strict=True):
        try:
            if isinstance(leaf, nnx.Pytree) or is_torch_module(leaf):
                module_updates.append(_plan_module_update(leaf, target))
                leaves.append(leaf)
            else:
                leaves.append(_array_to(leaf, target, floating_only))
        except Exception as error:
            error.add_note(f"`deep_to` was converting `{path}`.")
            raise
    for update in module_updates:
        update()
    return flat.structure.unflatten(leaves)


def _plan_module_update(module: Any, target: Target) -> Callable[[], object]:
    if target.dtype is not None and not jnp.issubdtype(target.dtype, jnp.inexact):
        raise TypeError(
            f"A {type(module).__name__} module cannot be cast to {target.dtype}. "
            "Choose a floating-point dtype, or leave the module out."
        )
    if is_torch_module(module):
        return partial(module.to, **_torch_options(target))
    state = jax.tree.map(lambda x: _array_to(x, target, floating_only=True), nnx.state(module))
    return partial(nnx.update, module, state)


def _array_to(array: AnyArray, target: Target, floating_only: bool) -> AnyArray:
    if not is_array(array):
        return array
    casts = target.dtype is not None and _may_cast(array, target.dtype, floating_only)
    if is_tensor(array):
        options = _torch_options(target if casts else replace(target, dtype=None))
        return array.to(**options, copy=target.copy)

    if casts and array.dtype != target.dtype:
        array = array.astype(target.dtype)
    elif target.copy:
        array = array.copy()
    if target.device is None:
        return array
    device = jax_device(target.device)
    if array.ndim == 0 and isinstance(device, NamedSharding):
        device = device.update(spec=PartitionSpec())  # A scalar has no axis to divide.
    # JAX could share the memory of a NumPy array, which its owner may go on to change.
    return jax.device_put(array if isinstance(array, jax.Array) else narrow(array.copy()), device)


def _may_cast(array: AnyArray, dtype: np.dtype, floating_only: bool) -> bool:
    if is_tensor(array):
        is_floating, is_complex = array.is_floating_point(), array.is_complex()
    elif jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        return False
    else:
        is_floating = jnp.issubdtype(array.dtype, jnp.floating)
        is_complex = jnp.issubdtype(array.dtype, jnp.complexfloating)
    return not floating_only or is_floating or (is_complex and dtype.kind == "c")


def _torch_options(target: Target) -> dict[str, object]:
    options = {
        "device": None if target.device is None else torch_device(target.device),
        "dtype": None if target.dtype is None else torch_dtype(target.dtype),
        "non_blocking": target.non_blocking,
        "memory_format": target.memory_format,
    }
    return {name: value for name, value in options.items() if value is not None}
