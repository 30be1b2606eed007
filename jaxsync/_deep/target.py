"""Reads the arguments of `Tensor.to`, and translates devices and dtypes between libraries."""

import re
import sys
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxsync._core import find_device, is_array, is_tensor, is_torch

#: An array of JAX, NumPy or torch, whose class cannot be named without importing it.
AnyArray = Any

_DEVICE_NAME = re.compile(r"(cpu|cuda|gpu|tpu|rocm|mps|xpu|meta)(?::([0-9]+))?")


@dataclass(frozen=True)
class Target:
    """Where arrays go and what they become. Each library's own form is worked out when needed."""

    device: str | int | jax.Device | Sharding | None = None
    dtype: np.dtype | None = None
    non_blocking: bool = False
    copy: bool = False
    memory_format: object = None


def parse_target(args: tuple[Any, ...], kwargs: dict[str, object]) -> Target:
    """Takes `(device, dtype, non_blocking, copy)`, from `dtype` on, or an array for those two."""
    names = ["device", "dtype", "non_blocking", "copy"]
    if args and is_array(args[0]):
        args = (_device_of(args[0]), args[0].dtype, *args[1:])
    elif args and _is_dtype(args[0]):
        names.remove("device")
    if len(args) > len(names):
        raise TypeError(f"`deep_to` got an argument too many: {args[len(names)]!r}.")
    given = dict(zip(names, args, strict=False))
    for name, value in kwargs.items():
        if name not in Target.__dataclass_fields__:
            raise TypeError(
                f"`deep_to` has no option `{name}`. It takes floating_only, "
                f"{', '.join(Target.__dataclass_fields__)}."
            )
        if given.get(name) is not None:
            raise TypeError(f"`deep_to` got `{name}` twice: {given[name]!r} and {value!r}.")
        given[name] = value
    for flag in ("non_blocking", "copy"):
        if not isinstance(given.get(flag, False), bool):
            raise TypeError(
                f"`{flag}` must be True or False, but is {given[flag]!r}. "
                "The order is `deep_to(input, device, dtype, non_blocking, copy)`."
            )
    given.update(device=_parse_device(given.get("device")), dtype=_parse_dtype(given.get("dtype")))
    return Target(**given)


def _device_of(array: AnyArray) -> object:
    if is_tensor(array):
        return array.device
    # Neither a NumPy array nor a traced one is on a device.
    return None if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)


def _is_dtype(value: object) -> bool:
    return isinstance(value, np.dtype | type) or is_torch(value, "dtype")


def _parse_device(device: object) -> object:
    if is_torch(device, "device"):
        return str(device)
    is_name = isinstance(device, str) and _DEVICE_NAME.fullmatch(device)
    is_id = type(device) is int and device >= 0
    if device is None or is_name or is_id or isinstance(device, jax.Device | Sharding):
        return device
    raise (ValueError if type(device) in (str, int) else TypeError)(
        f"{device!r} is not a device. Pass a JAX or torch device, a sharding, a device's id, "
        'or a name such as "cpu", "cpu:1" or "cuda:0". A dtype\'s name goes in `dtype=`.'
    )


def _parse_dtype(dtype: Any) -> np.dtype | None:
    if dtype is None:
        return None
    try:
        parsed = jnp.dtype(str(dtype).removeprefix("torch.") if is_torch(dtype, "dtype") else dtype)
    except TypeError:
        parsed = np.dtype(object)
    if parsed != np.bool_ and not jnp.issubdtype(parsed, jnp.number):
        raise TypeError(f"{dtype!r} is not a numeric dtype. Pass one such as `jnp.float16`.")
    return parsed


def jax_device(device: str | int | jax.Device | Sharding) -> jax.Device | Sharding:
    if not isinstance(device, str):
        return find_device(device, "device") if isinstance(device, int) else device
    name, _, number = device.partition(":")
    platform, index = "gpu" if name == "cuda" else name, int(number or 0)
    try:
        devices = jax.local_devices(backend=platform)
    except RuntimeError:  # no such platform here
        devices = []
    if index >= len(devices):
        raise ValueError(
            f"JAX has no device {device!r}. Choose from {devices or jax.local_devices()}."
        )
    return devices[index]


def torch_device(device: str | int | jax.Device | Sharding) -> str:
    """The name of the same hardware in torch, which sees all CPU devices as one."""
    if isinstance(device, str):
        return "cpu" if device.startswith("cpu") else device.replace("gpu", "cuda")
    found = jax_device(device)
    first, *others = found.device_set if isinstance(found, Sharding) else [found]
    if first.platform == "cpu":
        return "cpu"
    if others or first.platform != "gpu":
        raise ValueError(
            f"A torch tensor cannot be placed on {device}. Make it a NumPy array first."
        )
    return f"cuda:{first.local_hardware_id}"


def torch_dtype(dtype: np.dtype) -> object:
    found = getattr(sys.modules["torch"], dtype.name, None)
    if not is_torch(found, "dtype"):
        raise TypeError(f"torch has no dtype {dtype}. Choose another.")
    return found
