"""`torch.nn.DataParallel` for a PyTorch program, with the work done under `jax.pmap`."""

import itertools
import operator
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

import jaxsync
from jaxsync.extend import Flat, chunk_sizes, flatten, is_same, keeps_current_gpu
from torch_bridge._base import leaves_in
from torch_bridge.nn._capture import Arguments
from torch_bridge.nn._execute import (
    DeviceLike,
    DeviceSplit,
    device_id,
    device_ids_of,
    jax_devices,
    require_jax_on_gpus,
    shares_gpus,
)
from torch_bridge.nn._explain import TORCH, Visit
from torch_bridge.nn._replicas import first_difference, has_hooks, run_side_by_side, shallow_copy
from torch_bridge.nn._routing import buffers_restored_on_error, router_for


class _Shares(list[Any]):
    """One entry for each device, cut from `whole`. That holds until someone edits them."""

    def __init__(self, shares: Iterable[object], whole: Any) -> None:
        super().__init__(shares)
        self.whole, self._made = whole, flatten(list(self), "shares")

    def is_intact(self) -> bool:
        now = flatten(list(self), "shares")
        is_alike = now.structure == self._made.structure
        return is_alike and all(map(operator.is_, now.leaves, self._made.leaves))


class DataParallel(nn.DataParallel):
    """Runs a torch module on all of JAX's devices, inside an ordinary PyTorch program.

    It takes and returns torch tensors, with autograd. Outputs, gradients, buffers and random draws
    are those of the bare module on the whole batch, at any batch size: every batch norm is
    synchronized, and a scalar stays one scalar. The module's own parameters and buffers are read
    at each call, so any optimizer, and any edit between calls, takes effect.

    Where `forward` cannot be captured, it runs in torch, and its largest submodules that can be
    captured run in parallel. `explain` shows which. The first call with each input shape and mode
    compiles.

    Unknown attributes are read from `module`, and those that it has are assigned there.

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

    @keeps_current_gpu
    def __init__(
        self,
        module: nn.Module,
        device_ids: Iterable[DeviceLike] | None = None,
        output_device: "DeviceLike | None" = None,
        dim: int = 0,
        *,
        strict: bool = False,
    ) -> None:
        if not issubclass(type(module), nn.Module):  # a converted one passes `isinstance`
            raise TypeError(
                f"`module` must be a `torch.nn.Module`, but is a {type(module).__name__}. "
                "For a Flax or a converted model, use `jaxsync.DataParallel`."
            )
        if not isinstance(dim, int) or isinstance(dim, bool):
            raise TypeError(f"`dim` must be an int, but is {dim!r}.")
        nn.Module.__init__(self)  # torch's own takes no CPU devices
        self.device_ids = device_ids_of(device_ids)
        self._moves_outputs = output_device is not None
        self.output_device = device_id(
            self.device_ids[0] if output_device is None else output_device, "output_device"
        )
        self.src_device_obj = torch.device("cpu")
        if torch.cuda.is_available():
            self.src_device_obj = torch.device("cuda", self.device_ids[0])
        if len(self.device_ids) == 1 and shares_gpus():
            module.to(self.src_device_obj)
        self.dim, self._router, self.module = dim, router_for(module, strict), module

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        """The parallel call. It takes the steps below if a subclass overrides any of them."""
        if torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting():
            return torch.compiler.disable(DataParallel.forward)(self, *inputs, **kwargs)
        steps = "scatter", "parallel_apply", "gather"
        if not (self._replicates() or any(map(self._overrides, steps))):
            return self._on_whole_batch(self.module, (inputs, kwargs))
        shares, keywords = self.scatter(inputs, kwargs, self.device_ids)
        if not shares and not keywords:
            shares, keywords = [()], [{}]
        if not isinstance(shares, _Shares):
            shares, keywords = self._recognize(shares, keywords, (inputs, kwargs))
        copies = [self.module] * len(shares)
        if self._replicates() or self._overrides("parallel_apply"):
            copies = self.replicate(self.module, self.device_ids[: len(shares)])
        return self.gather(self.parallel_apply(copies, shares, keywords), self.output_device)

    def explain(self) -> str:
        """Says what ran in JAX and what in torch, as `torch_bridge.nn.explain` does."""
        return self._router.explain(self.module)

    def scatter(
        self,
        inputs: tuple[Any, ...],
        kwargs: dict[str, Any] | None,
        device_ids: Sequence[int | torch.device],
    ) -> Any:
        """The positional and the keyword arguments of each device that has rows."""
        whole = tuple(inputs), kwargs or {}
        flat = flatten(whole, "input")
        rows = _rows(flat.leaves, self.dim)
        count = min(len(device_ids), rows) or 1
        shares = _cut(flat, rows, count, self.dim)
        return _Shares((a for a, _ in shares), whole[0]), _Shares((k for _, k in shares), whole[1])

    def replicate(self, module: Any, device_ids: Sequence[int | torch.device]) -> list[Any]:
        """A throwaway copy for each device, around the module's own tensors."""
        return [shallow_copy(module) for _ in device_ids]

    def parallel_apply(
        self, replicas: Sequence[Any], inputs: Sequence[Any], kwargs: Any = None
    ) -> list[Any]:
        """The output of each copy. If the whole batch's cannot be cut into rows, that one alone.

        Copies that differ, or whose inputs are not the shares of one batch, run in torch, with
        batch norm synchronized.
        """
        kwargs = _Shares(({} for _ in inputs), {}) if kwargs is None else kwargs
        if not len(replicas) == len(inputs) == len(kwargs) > 0:
            raise ValueError(
                f"There are {len(replicas)} replicas, {len(inputs)} inputs and {len(kwargs)} sets "
                "of keywords. Give the same number of each."
            )
        shares = [tuple(x) if isinstance(x, list | tuple) else (x,) for x in inputs]
        difference = first_difference(replicas[0], [r for r in replicas if r is not replicas[0]])
        is_one_batch = all(isinstance(x, _Shares) and x.is_intact() for x in (inputs, kwargs))
        if len(shares) > 1 and (difference or not is_one_batch):
            reason = "`scatter` gives each copy a batch of its own"
            reason = f"the copies differ in `{difference}`" if difference else reason
            return self._side_by_side(replicas, list(zip(shares, kwargs, strict=True)), reason)
        whole = (inputs.whole, kwargs.whole) if is_one_batch else (shares[0], kwargs[0])  # type: ignore[attr-defined]
        is_changed = replicas[0] is not self.module and first_difference(self.module, replicas[:1])
        output = self._on_whole_batch(replicas[0] if is_changed else self.module, whole)
        flat = flatten(output, "output")
        sizes = [_rows(leaves_in(share), self.dim) for share in zip(shares, kwargs, strict=True)]
        tensors = [leaf for leaf in flat.leaves if torch.is_tensor(leaf)]
        if tensors and all(_rows([tensor], self.dim) == sum(sizes) > 0 for tensor in tensors):
            return _Shares(_cut(flat, sum(sizes), sizes, self.dim), output)
        return _Shares([output], output)

    def gather(self, outputs: Any, output_device: int | torch.device) -> Any:
        """Joins the devices' outputs along their rows. Their own scalars become a vector."""
        if isinstance(outputs, _Shares) and outputs.is_intact():
            return outputs.whole
        flats = [flatten(output, "output") for output in outputs]
        if any(flat.structure != flats[0].structure for flat in flats):
            raise ValueError("The devices' outputs cannot be joined: their containers differ.")
        columns = zip(*(_on_gpu(flat.leaves, output_device) for flat in flats), strict=True)
        return flats[0].structure.unflatten(
            torch.cat(torch.atleast_1d(column), self.dim if column[0].dim() else 0)
            if torch.is_tensor(column[0])
            else column[0]
            for column in columns
        )

    def _on_whole_batch(self, module: nn.Module, arguments: Arguments) -> object:
        gpu, arguments = self._gpu_and_arguments(module, arguments)
        # A tensor in a list may be a whole batch, or one of a detector's images.
        starts_with_list = any(isinstance(x, list | tuple) for x in arguments[0][:1])
        rows = 0 if starts_with_list else _rows(leaves_in(arguments), self.dim)
        split = DeviceSplit(jax_devices(self.device_ids), self.dim, rows)
        with torch.cuda.device(gpu):  # as for a replica in torch, `.cuda()` means its own
            output = self._router.run(module, arguments, split)
        return _on_gpu(output, self.output_device) if self._moves_outputs and gpu >= 0 else output

    def _gpu_and_arguments(self, module: nn.Module, arguments: Arguments) -> tuple[int, Arguments]:
        """The module's GPU, or -1. As by torch's `scatter`, inputs go there from anywhere."""
        tensors = itertools.chain(module.parameters(), module.buffers())
        gpu = next(map(Tensor.get_device, tensors), self.device_ids[0] if shares_gpus() else -1)
        if gpu < 0:
            return gpu, arguments
        require_jax_on_gpus()
        return gpu, _on_gpu(arguments, gpu, also_from_cpu=True)

    def _side_by_side(
        self, replicas: Sequence[nn.Module], inputs: list[Arguments], reason: str
    ) -> list[object]:
        self._router.refuse_if_strict(self.module, "", reason)
        gpus, moved = zip(*map(self._gpu_and_arguments, replicas, inputs), strict=True)
        with buffers_restored_on_error(self.module):
            outputs = run_side_by_side(self.module, replicas, moved, gpus, self._router.choices)
        visit = Visit("", type(self.module).__name__, TORCH, reason)
        self._router.record(self.module, Counter({visit: len(inputs)}), len(inputs))
        return outputs

    def _recognize(self, shares: Any, keywords: Any, whole: Arguments) -> tuple[Any, Any]:
        """Marks the result of a subclass's `scatter`, if all it did was to cut the batch."""
        flat = flatten(whole, "input")
        parts = [flatten((tuple(a), k), "input") for a, k in zip(shares, keywords, strict=False)]
        if any(part.structure != flat.structure for part in parts):
            return shares, keywords
        columns = zip(flat.leaves, *(part.leaves for part in parts), strict=True)
        if all(_is_cut(leaf, pieces, self.dim) for leaf, *pieces in columns):
            return _Shares(shares, whole[0]), _Shares(keywords, whole[1])
        return shares, keywords

    def _overrides(self, method: str) -> bool:
        own = getattr(type(self), method)
        return method in vars(self) or own is not getattr(DataParallel, method)

    def _replicates(self) -> bool:
        """Copies cost time, and only matter to code that may change them."""
        is_ours = type(self).replicate is DataParallelWithCallback.replicate
        if is_ours and "replicate" not in vars(self):
            return has_hooks(self.module)
        return self._overrides("replicate")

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
        return getattr(self.module, name)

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

    def replicate(self, module: Any, device_ids: Sequence[int | torch.device]) -> list[Any]:
        copies = super().replicate(module, device_ids)
        jaxsync.execute_replication_callbacks(copies)
        return copies


def patch_replication_callback(data_parallel: nn.DataParallel) -> None:
    """Makes a `DataParallel`, ours or torch's, run hooks as `DataParallelWithCallback` does.

    The hooks run once, however often it is patched.
    """
    if not isinstance(data_parallel, DataParallelWithCallback):
        jaxsync.patch_replication_callback(data_parallel)


def _rows(leaves: Iterable[object], dim: int) -> int:
    """The length along `dim` of the first tensor that has such an axis."""
    tensors = (x for x in leaves if isinstance(x, Tensor) and not x.is_nested)
    return next((x.shape[dim] for x in tensors if -x.dim() <= dim < x.dim()), 0)


def _cut(flat: Flat, rows: int, sizes: int | list[int], dim: int) -> list[Any]:
    """A tree for each device. What does not have the rows goes to all of them whole."""
    if isinstance(sizes, int):
        sizes = list(chunk_sizes(rows, sizes))
    starts = [sum(sizes[:i]) for i in range(len(sizes))]
    return [
        flat.structure.unflatten(
            x.narrow(dim, start, size) if _rows([x], dim) == rows > 0 else x for x in flat.leaves
        )
        for start, size in zip(starts, sizes, strict=True)
    ]


def _is_cut(whole: object, pieces: list[Any], dim: int) -> bool:
    if all(is_same(piece, whole) for piece in pieces):
        return not _rows([whole], dim) or len(pieces) == 1
    if not (isinstance(whole, Tensor) and all(_rows([piece], dim) for piece in pieces)):
        return False
    sizes = [piece.shape[dim] for piece in pieces]
    return sum(sizes) == _rows([whole], dim) and all(
        (a.dtype, a.requires_grad) == (b.dtype, b.requires_grad) and torch.equal(a.to(b.device), b)
        for a, b in zip(pieces, whole.split(sizes, dim), strict=True)
    )


def _on_gpu(tree: Any, gpu: int | torch.device, also_from_cpu: bool = False) -> Any:
    leaves, _, structure = flatten(tree, "input")
    moved = [
        x.to(gpu, non_blocking=True)
        if isinstance(x, Tensor) and (x.is_cuda or also_from_cpu)
        else x
        for x in leaves
    ]
    return tree if all(map(operator.is_, moved, leaves)) else structure.unflatten(moved)


def _without_gpu(target: object) -> object:
    is_named = isinstance(target, str | torch.device) and torch.device(target).type == "cuda"
    return "cpu" if is_named or type(target) is int else target
