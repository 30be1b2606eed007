"""`torch.nn.DataParallel` for a PyTorch program, with the work done under `jax.pmap`."""

import functools
import itertools
import sys
import types
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import DataParallel as TorchDataParallel  # the launcher replaces `nn`'s

import jaxsync
from jaxsync.extend import flatten, on_own_devices
from torch_bridge._base import leaves_in
from torch_bridge.nn._capture import Arguments
from torch_bridge.nn._execute import (
    DeviceLike,
    DeviceSplit,
    Peers,
    device_id,
    device_ids_of,
    jax_devices,
    require_jax_on_gpus,
    require_one_rank,
    shares_gpus,
)
from torch_bridge.nn._explain import Visit
from torch_bridge.nn._modules import buffers_restored_on_error
from torch_bridge.nn._per_replica import run_as_meant, with_whole_token_count
from torch_bridge.nn._replicas import differ, has_hooks, run_side_by_side, shallow_copy
from torch_bridge.nn._routing import Router, router_for
from torch_bridge.nn._shares import (
    Shares,
    cut,
    joined,
    on_gpu,
    recognized,
    rows_in,
    shares_of,
)

Method = Callable[..., object] | None


class DataParallel(TorchDataParallel):
    """Runs a torch module on all of JAX's devices, inside an ordinary PyTorch program.

    It takes and returns torch tensors, with autograd. Outputs, gradients, buffers and random draws
    are those of the bare module on the whole batch, at any batch size: every batch norm is
    synchronized, and a scalar stays one scalar. The module's own parameters and buffers are read
    at each call, so any optimizer, and any edit between calls, takes effect.

    Where `forward` cannot be captured, it runs in torch, and its largest submodules that can be
    captured run in parallel. `explain` shows which. The first call with each input shape and mode
    compiles.

    Unknown attributes are read from `module`, and those that it has are assigned there. Its
    methods, such as `generate`, run in parallel where they call it or its submodules.

    Args:
        module: Any torch module. It is wrapped itself, and not copied. As in torch, it is moved to
            the GPU if there is only one.
        device_ids: Ids, `torch.device`s or JAX devices. By default all of this host's. Without an
            accelerator, the ids of GPUs stand for CPU devices.
        output_device: The GPU that gets the outputs, if the module is on one. By default its own.
        dim: The axis of the inputs that holds their rows.
        strict: Whether to raise, with the reason, if a part with weights would run in torch.

    Examples:
        >>> model = DataParallel(nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)), [0])
        >>> model(torch.rand(5, 2)).square().mean().backward()
        >>> model.module[0].weight.grad.shape
        torch.Size([3, 2])
        >>> print(model.explain())  # doctest: +ELLIPSIS
        All of Sequential ran in JAX, on 1 device.
        Module  Type        Calls  Ran in  Why
        (top)   Sequential  1      JAX
        Whole run: 1 call in JAX; ...
    """

    # For a wrapper that began as torch's, which sets none of these where there is no GPU.
    device_ids: list[int] = []  # noqa: RUF012
    dim, output_device, _moves_outputs, _runs_hooks = 0, 0, False, False

    __class_getitem__ = classmethod(types.GenericAlias)  # type: ignore[var-annotated]

    @on_own_devices
    def __init__(
        self,
        module: nn.Module,
        device_ids: Iterable[DeviceLike] | None = None,
        output_device: "DeviceLike | None" = None,
        dim: int = 0,
        *,
        strict: bool = False,
    ) -> None:
        require_module(module)
        if not isinstance(dim, int) or isinstance(dim, bool):
            raise TypeError(f"`dim` must be an int, but is {dim!r}.")
        nn.Module.__init__(self)  # torch's own takes no CPU devices
        self.dim, self._router, self.module = dim, router_for(module, strict), module
        self.device_ids = self._ids() if device_ids is None else device_ids_of(device_ids)
        self._moves_outputs = output_device is not None
        self.output_device = device_id(
            self.device_ids[0] if output_device is None else output_device, "output_device"
        )
        self.src_device_obj = torch.device("cpu")
        if torch.cuda.is_available():
            self.src_device_obj = torch.device("cuda", self.device_ids[0])
        if len(self.device_ids) == 1 and shares_gpus():
            module.to(self.src_device_obj)

    @functools.cached_property
    def _router(self) -> Router:
        return router_for(self.module, strict=False)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        """The parallel call. It takes the steps below if a subclass overrides any of them."""
        if torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting():
            return torch.compiler.disable(DataParallel.forward)(self, *inputs, **kwargs)
        steps = "scatter", "parallel_apply", "gather"
        if not (self._replicates() or any(map(self._overrides, steps))):
            return self._run(self.module, (inputs, kwargs))
        shares, keywords = self.scatter(inputs, kwargs, ids := self._ids())
        if not shares and not keywords:
            shares, keywords = [()], [{}]
        if not isinstance(shares, Shares):
            shares, keywords = recognized(shares, keywords, (inputs, kwargs), self.dim)
        copies = [self.module] * len(shares)
        if self._replicates() or self._overrides("parallel_apply"):
            copies = self.replicate(self.module, ids[: len(shares)])
        return self.gather(self.parallel_apply(copies, shares, keywords), self.output_device)

    def explain(self) -> str:
        """Says what ran in JAX and what in torch, as `torch_bridge.nn.explain` does."""
        return self._router.history.report()

    def scatter(
        self,
        inputs: tuple[Any, ...],
        kwargs: dict[str, Any] | None,
        device_ids: Sequence[int | torch.device],
    ) -> Any:
        """The positional and the keyword arguments of each device that has rows."""
        whole = tuple(inputs), kwargs or {}
        shares = shares_of(whole, len(device_ids), self.dim)
        return Shares((a for a, _ in shares), whole[0]), Shares((k for _, k in shares), whole[1])

    def replicate(self, module: Any, device_ids: Sequence[int | torch.device]) -> list[Any]:
        """A throwaway copy for each device, around the module's own tensors."""
        copies = [shallow_copy(module) for _ in device_ids]
        if self._runs_hooks:
            jaxsync.execute_replication_callbacks(copies)
        return copies

    def parallel_apply(
        self, replicas: Sequence[Any], inputs: Sequence[Any], kwargs: Any = None
    ) -> list[Any]:
        """The output of each copy. If the whole batch's cannot be cut into rows, that one alone.

        Copies that differ, or whose inputs are not the shares of one batch, each run on a device
        of their own, with batch norm synchronized.
        """
        kwargs = Shares(({} for _ in inputs), {}) if kwargs is None else kwargs
        if not len(replicas) == len(inputs) == len(kwargs) > 0:
            raise ValueError(
                f"There are {len(replicas)} replicas, {len(inputs)} inputs and {len(kwargs)} sets "
                "of keywords. Give the same number of each."
            )
        shares = [tuple(x) if isinstance(x, list | tuple) else (x,) for x in inputs]
        is_one_batch = all(isinstance(x, Shares) and x.is_intact() for x in (inputs, kwargs))
        if len(shares) > 1 and (not is_one_batch or differ(replicas)):
            return self._side_by_side(replicas, list(zip(shares, kwargs, strict=True)))
        whole = (inputs.whole, kwargs.whole) if is_one_batch else (shares[0], kwargs[0])  # type: ignore[attr-defined]
        output = self._run(
            replicas[0] if differ([self.module, replicas[0]]) else self.module, whole
        )
        flat = flatten(output, "output")
        sizes = [rows_in(leaves_in(share), self.dim) for share in zip(shares, kwargs, strict=True)]
        tensors = [leaf for leaf in flat.leaves if torch.is_tensor(leaf)]
        if tensors and all(rows_in([tensor], self.dim) == sum(sizes) > 0 for tensor in tensors):
            return Shares(cut(flat, sizes, self.dim), output)
        return Shares([output], output)

    def gather(self, outputs: Any, output_device: int | torch.device) -> Any:
        """Joins the devices' outputs along their rows. Their own scalars become a vector."""
        is_whole = isinstance(outputs, Shares) and outputs.is_intact()
        return outputs.whole if is_whole else joined(outputs, self.dim, output_device)

    def _ids(self) -> list[int]:
        if ids := self.device_ids or self._router.device_ids:
            return ids
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            gpu = next((x.get_device() for x in self.module.parameters()), -1)
            if gpu >= 0 and torch.distributed.get_world_size() > 1:  # the others are other ranks'
                return [gpu]
        return device_ids_of(Router.default_ids)

    def _run(self, module: nn.Module, arguments: Arguments, forward: Method = None) -> object:
        return run_as_meant(
            module,
            arguments,
            len(self._ids()),
            self.dim,
            whole=lambda: self._on_whole_batch(module, arguments, forward),
            by_replica=lambda: self._by_replica(module, arguments, forward),
            known=self._router.by_replica,
        )

    def _run_method(self, method: Method, /, *args: object, **kwargs: object) -> object:
        """Its own code runs in torch. The module and submodules that it calls go to the router."""
        self._gpu_and_arguments(self.module, ((), {}))  # raises if JAX cannot use that GPU
        split = DeviceSplit(jax_devices(self._ids()), self.dim, rows=0)
        return self._router.run(self.module, (args, kwargs), split, method)

    def _by_replica(self, module: nn.Module, arguments: Arguments, forward: Method) -> object:
        shares = shares_of(arguments, len(self._ids()), self.dim, by_replica=True)
        copy = shallow_copy(module)
        if forward:  # the module's hooks are running around it
            vars(copy).update(_forward_pre_hooks={}, _forward_hooks={})
        return joined(self._side_by_side([copy] * len(shares), shares), self.dim, self._ids()[0])

    def _on_whole_batch(self, module: nn.Module, arguments: Arguments, method: Method) -> object:
        gpu, arguments = self._gpu_and_arguments(module, with_whole_token_count(arguments))
        # A tensor in a list may be a whole batch, or one of a detector's images.
        starts_with_list = any(isinstance(x, list | tuple) for x in arguments[0][:1])
        rows = 0 if starts_with_list else rows_in(leaves_in(arguments), self.dim)
        split = DeviceSplit(jax_devices(self._ids()), self.dim, rows)
        with torch.cuda.device(gpu):  # as for a replica in torch, `.cuda()` means its own
            output = self._router.run(module, arguments, split, method)
        return on_gpu(output, self.output_device) if self._moves_outputs and gpu >= 0 else output

    def _gpu_and_arguments(self, module: nn.Module, arguments: Arguments) -> tuple[int, Arguments]:
        """The module's GPU, or -1. As by torch's `scatter`, inputs go there from anywhere."""
        tensors = itertools.chain(module.parameters(), module.buffers())
        gpu = next(map(Tensor.get_device, tensors), self._ids()[0] if shares_gpus() else -1)
        if gpu < 0:
            return gpu, arguments
        require_jax_on_gpus()
        return gpu, on_gpu(arguments, gpu, also_from_cpu=True)

    def _side_by_side(self, replicas: Sequence[nn.Module], inputs: list[Arguments]) -> list[object]:
        gpus, moved = zip(*map(self._gpu_and_arguments, replicas, inputs), strict=True)
        devices, visits = jax_devices(self._ids()), [Counter[Visit]() for _ in replicas]
        require_one_rank(self.module)

        def run(copy: nn.Module, peers: Peers) -> object:
            index = peers.axis.own
            split = DeviceSplit((devices[index % len(devices)],), self.dim, 0, peers)
            return self._router.run(copy, moved[index], split, visits=visits[index])

        with buffers_restored_on_error(self.module):
            outputs = run_side_by_side(self.module, replicas, gpus, run)
        self._router.record(self.module, sum(visits, Counter()), min(len(inputs), len(devices)))
        return outputs

    def _overrides(self, method: str) -> bool:
        own = getattr(type(self), method)
        return method in vars(self) or own is not getattr(DataParallel, method)

    def _replicates(self) -> bool:
        """Copies cost time, and only matter to code that may change them."""
        return self._overrides("replicate") or (self._runs_hooks and has_hooks(self.module))

    def cuda(self, device: int | torch.device | None = None) -> Self:
        """Moves the module to a GPU if torch has one. JAX's devices do the work either way."""
        return super().cuda(device) if torch.cuda.is_available() else self

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """As in torch, but a GPU that torch does not have stands for the CPU."""
        if not torch.cuda.is_available():
            args = (*map(_without_gpu, args[:1]), *args[1:])
            kwargs |= {"device": _without_gpu(kwargs["device"])} if "device" in kwargs else {}
        return super().to(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or "module" not in vars(self).get("_modules", ()):
                raise
        found = getattr(self.module, name)
        if isinstance(found, types.MethodType) and found.__self__ is self.module:
            return functools.wraps(found)(functools.partial(self._run_method, found))
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        tables = (vars(self).get(table, ()) for table in ("_parameters", "_buffers", "_modules"))
        is_own = hasattr(type(self), name) or any(name in held for held in (vars(self), *tables))
        # What a subclass assigns in its own methods is its own.
        is_own = is_own or sys._getframe(1).f_locals.get("self") is self
        if is_own or not hasattr(self, name):
            super().__setattr__(name, value)
        else:
            setattr(self.module, name, value)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(self.module)})


class DataParallelWithCallback(DataParallel):
    """A `DataParallel` that runs each submodule's `__data_parallel_replicate__(ctx, copy_id)`.

    The hooks run at every call, on throwaway copies, as `jaxsync.execute_replication_callbacks`
    describes. Batch norm needs none: the hook of Synchronized-BatchNorm-PyTorch's layer is skipped.
    """

    _runs_hooks = True


def data_parallel(
    module: nn.Module,
    inputs: Any,
    device_ids: Iterable[DeviceLike] | None = None,
    output_device: "DeviceLike | None" = None,
    dim: int = 0,
    module_kwargs: dict[str, Any] | None = None,
) -> Any:
    """One call of `DataParallel(module, ...)`, as in torch. Later calls reuse its programs.

    Args:
        inputs: A tuple of positional arguments, or else the only one.
    """
    wrapper = DataParallel(module, device_ids, output_device, dim)
    wrapper._router = _routers.setdefault(module, wrapper._router)
    inputs = inputs if isinstance(inputs, tuple) else () if inputs is None else (inputs,)
    return wrapper(*inputs, **module_kwargs or {})


_routers: "weakref.WeakKeyDictionary[nn.Module, Router]" = weakref.WeakKeyDictionary()


def require_module(module: object) -> None:
    if not issubclass(type(module), nn.Module):  # a converted one passes `isinstance`
        raise TypeError(
            f"`module` must be a `torch.nn.Module`, but is a {type(module).__name__}. "
            "For a Flax or a converted model, use `jaxsync.DataParallel`."
        )


def _without_gpu(target: object) -> object:
    is_named = isinstance(target, str | torch.device) and torch.device(target).type == "cuda"
    return "cpu" if is_named or type(target) is int else target
