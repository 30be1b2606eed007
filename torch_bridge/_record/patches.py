"""All that the bridge changes in torch, and all that it takes from torch's private names.

A patch lasts for one capture, and only the capturing thread sees it. A test checks both tables
against the installed torch, so a release that moves a name fails there and not in a user's run.
"""

import contextlib
import functools
import pkgutil
import threading
import types
from collections.abc import Callable, Iterator

import torch.utils.checkpoint

#: A capture replaces attributes, so one thread captures at a time.
recording_lock = threading.RLock()

CHECKPOINT = "torch.utils.checkpoint._checkpoint_without_reentrant_generator" + "_impl" * hasattr(
    torch.utils.checkpoint, "_checkpoint_without_reentrant_generator_impl"
)

#: Each function that is replaced, and why no mode of torch's can do the job.
PATCHES = {
    "torch.compiler.is_compiling": "If true, libraries skip the shortcuts that look at values.",
    "torch.nn.modules.transformer._detect_is_causal_mask": "Reads a mask, only to pick a kernel.",
    "torch.nn.RNNBase.flatten_parameters": "Rearranges memory for cuDNN.",
    "torch.nn.SyncBatchNorm.forward": "Would talk to other processes.",
    "torch.autograd.function.FunctionMeta.__getattribute__": "No mode sees `Function.apply`.",
    CHECKPOINT: "Marks the calls that go under `jax.checkpoint`.",
    "torch.nn.Module._call_impl": "A loss that runs again need not run its model again.",
    # For copies of Synchronized-BatchNorm-PyTorch's layer.
    "torch.nn.modules.batchnorm._BatchNorm._call_impl": "Picks the branch that it trained with.",
    "torch.nn.parallel._functions.ReduceAddCoalesced.apply": "Needs GPUs.",
    "torch.nn.parallel._functions.Broadcast.apply": "Needs GPUs.",
    # For code that names a GPU, where the CPU stands in. `shadowed` covers `torch.cuda`.
    "torch.nn.Module.to": "Looks up a GPU's number before any tensor sees it.",
    # For converted models, whose autocast has one switch for both device types.
    "torch.autocast.__init__": "Without a GPU, turns a request for CUDA's into a guard against it.",
    "torch.autocast.__enter__": "Sets one device type only.",
    "torch.autocast.__exit__": "Restores one device type only.",
    "torch.amp.autocast_mode._cast": "`custom_fwd` casts the tensors of one device type only.",
}

#: The private names that are only read. Operators are left to the table of lowerings.
PRIVATE_NAMES = """
    torch._C.DisableTorchFunction torch._C.DispatchKey torch._C.DispatchKeySet
    torch._C._DisableTorchDispatch torch._C._ExcludeDispatchKeyGuard
    torch._C._are_functorch_transforms_active torch._C._autograd._top_saved_tensors_default_hooks
    torch._C._current_graph_task_id torch._C._disabled_torch_function_impl
    torch._C._dispatch_has_kernel torch._C._set_throw_on_mutable_data_ptr
    torch._C._is_torch_function_enabled torch._C._storage_Use_Count
    torch.overrides._get_current_function_mode_stack torch._C._len_torch_dispatch_stack
    torch._C._functorch.is_legacy_batchedtensor torch._add_batch_dim torch._remove_batch_dim
    torch._decomp.core_aten_decompositions torch._decomp.decomposition_table
    torch._ops.HigherOrderOperator torch._ops.OperatorBase torch._ops.OpOverload
    torch._ops.OpOverloadPacket torch._assert_async torch._pack_padded_sequence
    torch.Tensor._backward_hooks torch.Tensor._make_wrapper_subclass
    torch.Tensor._post_accumulate_grad_hooks torch.Tensor._version
    torch.distributed.ProcessGroupGloo._Options
    torch.autograd.forward_ad._current_level torch.nn._reduction
    torch.nn.Module._get_backward_hooks torch.nn.Module._get_backward_pre_hooks
    torch.nn.modules.batchnorm._BatchNorm torch.nn.modules.dropout._DropoutNd
    torch.nn.utils.parametrize._cache_enabled torch.nn.modules.module._has_any_global_hook
    torch.utils._python_dispatch.TorchDispatchMode
    torch.utils._python_dispatch._disable_current_modes
    torch.utils._python_dispatch._get_current_dispatch_mode_stack
"""


@contextlib.contextmanager
def patched(name: str, replacement: Callable[..., object]) -> Iterator[None]:
    """In this thread, a call of `name` becomes `replacement(original, ...)`."""
    if name not in PATCHES:
        raise KeyError(f"Add {name} to `PATCHES`.")
    path, _, attribute = name.rpartition(".")
    owner = _resolve(path)
    original, own = getattr(owner, attribute), vars(owner).get(attribute)
    thread: int | None = threading.get_ident()

    @functools.wraps(original)
    def choose(*args: object, **kwargs: object) -> object:
        if threading.get_ident() == thread:
            return replacement(original, *args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, attribute, choose)
    try:
        yield
    finally:
        thread = None  # a module that was imported meanwhile may have kept `choose`
        if own is None:
            delattr(owner, attribute)
        else:
            setattr(owner, attribute, own)


_resolve = functools.cache(pkgutil.resolve_name)


@contextlib.contextmanager
def shadowed(module: types.ModuleType, values: dict[str, object]) -> Iterator[None]:
    """In this thread, these attributes of a Python module have these values."""
    kind, thread = type(module), threading.get_ident()

    def look_up(module: types.ModuleType, name: str) -> object:
        is_shadowed = name in values and threading.get_ident() == thread
        return values[name] if is_shadowed else kind.__getattribute__(module, name)

    module.__class__ = type(kind.__name__, (kind,), {"__getattribute__": look_up})
    try:
        yield
    finally:
        module.__class__ = kind


def returning(answer: object) -> Callable[..., object]:
    return lambda *args, **kwargs: answer
