"""`torch.nn.DataParallel`, on `jax.pmap`, for Flax and torch modules."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
from flax import nnx

from jaxsync._batch import scatter, without_marks
from jaxsync._core import (
    DeviceLike,
    Devices,
    as_nnx,
    extend,
    find_device,
    flatten,
    in_parallel_call,
    is_staging,
    is_torch_wrapper,
    is_traced_on_mesh,
    on_own_devices,
    require_int,
)
from jaxsync._parallel import gather
from jaxsync._wrappers.apply import Applier, Arguments, state_lock
from jaxsync._wrappers.callbacks import awaiting_hooks, run_awaited_hooks, with_callbacks
from jaxsync._wrappers.forwarding import Wrapper


@on_own_devices
class DataParallel(Wrapper):
    """Splits a call's arrays among the devices, runs the module on each, and joins the outputs.

    The result is that of the bare module on the whole batch, at any batch size, and state that the
    call changes is kept. A scalar output becomes one value for each device that had rows. The call
    is differentiable. Unknown attributes are read from the module, and assigned to it.

    Args:
        module: An NNX module, which is wrapped itself, or a torch module, which is converted.
        device_ids: JAX devices or their ids. By default all of this host's.
        output_device: Where the outputs go. By default the first of `device_ids`.
        dim: The axis of the inputs that holds their rows.

    Examples:
        >>> model = DataParallel(nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
        >>> model(jax.numpy.ones((5, 2))).shape, model.in_features
        ((5, 3), 2)
    """

    def __init__(
        self,
        module: object,
        device_ids: Iterable[DeviceLike] | None = None,
        output_device: DeviceLike | None = None,
        dim: int = 0,
    ) -> None:
        devices = Devices.choose_local(device_ids, "device_ids")
        output = (
            devices.all[0] if output_device is None else find_device(output_device, "output_device")
        )
        # Ids, because devices can be neither copied nor pickled.
        self.device_ids = _Ids(device.id for device in devices.all)
        self.output_device = output.id
        self.dim = require_int(dim, "dim")
        self._platforms = devices.all[0].platform, output.platform
        self._applier = Applier()
        self.module = as_nnx(module)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self.forward(*args, **kwargs)

    def forward(self, *args: object, **kwargs: object) -> Any:
        """The parallel call. It takes the steps below, each of which a subclass can override."""
        replicates = _is_overridden(self, "replicate")
        if in_parallel_call() or is_traced_on_mesh():  # parallel already
            if replicates:
                raise ValueError(
                    f"This {type(self).__name__} is inside another parallel call, where its "
                    "`replicate` and its hooks cannot run. Use its `.module` there."
                )
            args, kwargs = without_marks((args, kwargs))
            return self.module(*args, **kwargs)
        with state_lock:
            inputs, keywords = self.scatter(args, kwargs, self.device_ids)
            # Copies cost time, and only matter to code that may change them.
            copies = [self.module] * len(inputs)
            awaiting = awaiting_hooks(self.module)
            if replicates or awaiting or _is_overridden(self, "parallel_apply"):
                copies = self.replicate(self.module, self.device_ids[: len(inputs)])
                run_awaited_hooks(copies, awaiting)
            outputs = self.parallel_apply(copies, inputs, keywords)
        return self.gather(outputs, self.output_device)

    def scatter(
        self,
        inputs: tuple[object, ...],
        kwargs: dict[str, object] | None,
        device_ids: Sequence[int],
    ) -> tuple[tuple[tuple[object, ...], ...], tuple[dict[str, object], ...]]:
        """The positional and the keyword arguments of each device. Some may have no rows."""
        parts = scatter(Arguments(inputs, kwargs or {}), "", len(device_ids), self.dim)
        return tuple(part.args for part in parts), tuple(part.kwargs for part in parts)

    def replicate(self, module: nnx.Module, device_ids: Sequence[int]) -> list[Any]:
        """A throwaway copy for each device. Arrays and numbers set on one reach that device."""
        return [nnx.clone(module) for _ in device_ids]

    def parallel_apply(
        self,
        replicas: Sequence[nnx.Module],
        inputs: Sequence[tuple[object, ...]],
        kwargs: Sequence[dict[str, object]] | None = None,
    ) -> list[Any]:
        """Runs all copies as one `jax.pmap`. Returns the output of each device that had rows."""
        kwargs = kwargs or [{}] * len(inputs)
        if not len(replicas) == len(inputs) == len(kwargs) <= len(self.device_ids):
            raise ValueError(
                f"There are {len(replicas)} replicas, {len(inputs)} inputs and {len(kwargs)} sets "
                f"of keywords. Give the same number of each, at most {len(self.device_ids)}."
            )
        ids = self.device_ids[: len(inputs)]
        devices = Devices(tuple(find_device(i, "device_ids", self._platforms[0]) for i in ids))
        parts = [Arguments(tuple(a), k) for a, k in zip(inputs, kwargs, strict=True)]
        return self._applier(self.module, replicas, parts, devices, self.dim)

    def gather(self, outputs: Sequence[object], output_device: DeviceLike) -> Any:
        """Joins the devices' outputs along their rows."""
        flat = flatten(gather(outputs, self.dim), "output", objects=True)
        device = find_device(output_device, "output_device", self._platforms[1])
        moves = not is_staging()
        return flat.structure.unflatten(
            jax.device_put(leaf, device) if moves and isinstance(leaf, jax.Array) else leaf
            for leaf in flat.leaves
        )

    def __repr__(self) -> str:
        inner = repr(self.module).replace("\n", "\n  ")
        return f"{type(self).__name__}(device_ids={self.device_ids}, dim={self.dim},\n  {inner}\n)"

    __str__ = __repr__


class DataParallelWithCallback(DataParallel):
    """A `DataParallel` that runs each submodule's `__data_parallel_replicate__(ctx, copy_id)`.

    The hooks run at every call, on throwaway copies. See `execute_replication_callbacks`.
    """

    def replicate(self, module: nnx.Module, device_ids: Sequence[int]) -> list[Any]:
        return with_callbacks(super().replicate(module, device_ids))


def patch_replication_callback(data_parallel: Any) -> None:
    """Makes a `DataParallel`, ours or torch's, run hooks as `DataParallelWithCallback` does.

    The hooks run after its own `replicate`, and once, however often it is patched.
    """
    if not isinstance(data_parallel, DataParallel) and not is_torch_wrapper(data_parallel):
        raise TypeError(
            "`patch_replication_callback` takes a `jaxsync.DataParallel` or a "
            f"`torch.nn.DataParallel`, but got a {type(data_parallel).__name__}."
        )
    if (own := vars(data_parallel).get("replicate")) is not None:
        data_parallel.replicate = lambda module, device_ids: with_callbacks(own(module, device_ids))
    elif not getattr(type(data_parallel), "_calls_back", False):
        # Through its class, since a bound method would stay bound to the original in every copy.
        extend(data_parallel, _calling_back)


def _calling_back(original: Any) -> tuple[tuple[type, ...], dict[str, object]]:
    def replicate(self: object, module: object, device_ids: Sequence[int]) -> list[Any]:
        return with_callbacks(original.replicate(self, module, device_ids))

    return (original,), {"replicate": replicate, "_calls_back": True}


class _Ids(list[int]):
    """A list, as in torch, that can be part of a graph definition, which is hashed."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))


def _is_overridden(wrapper: DataParallel, method: str) -> bool:
    return method in vars(wrapper) or getattr(type(wrapper), method) is not getattr(
        DataParallel, method
    )
