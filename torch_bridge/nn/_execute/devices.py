"""Finds the JAX devices that a PyTorch program names."""

import logging
import operator
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import jax
import torch

from jaxsync.extend import cuda_build_error

#: No host has this many, so a larger id is a mistake even where ids are ignored.
MAX_DEVICE_ID = 63

DeviceLike: TypeAlias = "int | str | torch.device | jax.Device"


def device_id(device: DeviceLike, argument: str) -> int:
    """A device's position among this host's."""
    try:
        if isinstance(device, jax.Device):
            return jax.local_devices().index(device)
        if isinstance(device, str | torch.device):
            return torch.device(device).index or 0
        if 0 <= operator.index(device) <= MAX_DEVICE_ID:
            return operator.index(device)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise ValueError(
        f"`{argument}` names the device {device!r}, but this host has the ids "
        f"{list(range(jax.local_device_count()))}. Give ids, or names such as 'cuda:0'."
    )


def device_ids_of(devices: Iterable[DeviceLike] | None) -> list[int]:
    if devices is not None and (isinstance(devices, str) or not isinstance(devices, Iterable)):
        raise TypeError(f"`device_ids` must be a list, but is {devices!r}. Write `[0, 1]`.")
    count = jax.local_device_count()
    ids = [device_id(device, "device_ids") for device in (() if devices is None else devices)]
    if len(set(ids)) < len(ids):
        raise ValueError(f"`device_ids` names a device twice: {ids}. Name each once.")
    if ids and max(ids) >= count:
        if jax.default_backend() != "cpu":
            raise ValueError(f"`device_ids` is {ids}, but JAX has only {list(range(count))}.")
        logging.getLogger("jaxsync").warning(
            "`device_ids` is %s, but JAX has no accelerator, so %d CPU device(s) stand in. For "
            "more, call `jaxsync.use_cpu_devices` first.",
            *(ids, min(len(ids), count)),
        )
    return ids or list(range(count))


def jax_devices(ids: Sequence[int]) -> tuple[jax.Device, ...]:
    """The devices that the ids stand for. Torch too runs a script that names GPUs without any."""
    present = jax.local_devices()
    if ids and max(ids) < len(present):
        return tuple(present[i] for i in ids)
    return tuple(present[: len(ids) or None])


def shares_gpus() -> bool:
    """Whether JAX computes on GPUs that torch can address."""
    return jax.default_backend() == "gpu" and torch.cuda.is_available()


def require_jax_on_gpus() -> None:
    """For a module on a GPU, whose work would else go to the CPU without a word."""
    if jax.default_backend() == "cpu" and not jax.config.jax_platforms:  # type: ignore[attr-defined]
        raise cuda_build_error("The module is on a GPU, but JAX has no CUDA plugin that works.")
