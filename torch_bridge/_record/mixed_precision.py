"""Autocast during a capture: one switch for both device types, and CUDA's policy without a GPU.

Torch itself applies its CPU policy. CUDA's is applied here, from the lists in the documentation of
`torch.amp`: an accelerator needs it also for a module on the CPU, and torch would leave out the
operators that the recorder keeps whole, such as `lstm`.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from torch_bridge._base import autocast_dtype, autocast_policy
from torch_bridge._graph import Args, Kwargs, bind, find_nested, map_nested
from torch_bridge._record.patches import patched

_DEVICE_TYPES = ("cpu", "cuda")
#: For each device type, whether autocast is on, and its dtype.
AutocastState = tuple[tuple[bool, torch.dtype], ...]
#: Computed in the autocast dtype.
_NARROW = """
    _convolution convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d
    conv_transpose3d prelu addmm addmv addr addbmm baddbmm bmm mm mv matmul einsum linear
    linalg_vecdot linalg_multi_dot chain_matmul scaled_dot_product_attention lstm gru rnn_tanh
    rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
"""
#: Computed in float32, unless they are given a `dtype`.
_FLOAT32 = """
    acos asin cosh sinh tan erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt pow softplus
    layer_norm native_layer_norm rms_norm group_norm frobenius_norm nuclear_norm norm renorm
    linalg_vector_norm linalg_matrix_norm dist pdist cdist cosine_similarity logsumexp softmax
    log_softmax sum prod cumsum cumprod cross_entropy_loss nll_loss nll_loss2d nll_loss_nd kl_div
    l1_loss smooth_l1_loss huber_loss mse_loss poisson_nll_loss cosine_embedding_loss
    hinge_embedding_loss margin_ranking_loss multilabel_margin_loss multi_margin_loss
    soft_margin_loss triplet_margin_loss binary_cross_entropy binary_cross_entropy_with_logits
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa
"""
#: Computed in the widest dtype among their arguments.
_WIDEST = (
    "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"
)
CUDA_POLICY = {name: rule for rule in (_NARROW, _FLOAT32, _WIDEST) for name in rule.split()}


def cast_as_on_cuda(
    op: OpOverload, args: Args, kwargs: Kwargs, kind: str, narrow: torch.dtype
) -> tuple[Args, Kwargs] | None:
    """The arguments as CUDA's autocast hands them to `op`, or None if it leaves `op` alone."""
    rule = CUDA_POLICY.get(op.overloadpacket.__name__) if op.namespace == "aten" else None
    is_reached = any(x.device.type == kind for x in find_nested(Tensor, args))
    if rule is None or op._schema.is_mutable or not is_reached:
        return None
    if bind(op, args, kwargs).get("dtype") is not None:
        return args, kwargs
    dtypes = {x.dtype for x in find_nested(Tensor, (args, kwargs)) if _is_eligible(x)}
    is_narrow = rule is _NARROW or (rule is _WIDEST and torch.float32 not in dtypes)
    dtype = narrow if is_narrow else torch.float32
    return map_nested(Tensor, lambda x: x.to(dtype) if _is_eligible(x) else x, (args, kwargs))


def _is_eligible(x: Tensor) -> bool:
    return x.is_floating_point() and x.dtype != torch.float64


@contextlib.contextmanager
def autocast_for_both_device_types(kind: str) -> Iterator[None]:
    """Switches autocast on if it was asked for. A model's own switch works for either type.

    `kind` is the device type of the model's tensors.
    """
    before = autocast_state()
    entered: list[AutocastState] = []

    def enter(original: Callable[..., object], context: Any) -> object:
        entered.append(autocast_state())
        result = original(context)
        # Mixed precision that a model asks of CUDA is for accelerators, unless it is on already.
        is_idle = (
            context.device == "cuda" and context._enabled and kind == autocast_policy() == "cpu"
        )
        if context.device in _DEVICE_TYPES and not is_idle:
            _set((_state(context.device),) * 2)
        return result

    def leave(original: Callable[..., object], *args: object) -> object:
        result = original(*args)
        if entered:
            _set(entered.pop())
        return result

    dtype = autocast_dtype()
    with (
        patched("torch.autocast.__init__", _create),
        patched("torch.autocast.__enter__", enter),
        patched("torch.autocast.__exit__", leave),
        patched("torch.amp.autocast_mode._cast", lambda cast, x, _, dtype: cast(x, kind, dtype)),
    ):
        _set(tuple((dtype is not None, dtype or own) for _, own in before))
        try:
            yield
        finally:
            _set(before)


def _create(original: Callable[..., None], context: Any, *args: Any, **kwargs: Any) -> None:
    given = (
        dict(zip(("device_type", "dtype", "enabled", "cache_enabled"), args, strict=False)) | kwargs
    )
    if given.get("device_type") != "cuda":
        return original(context, **given)
    original(context, **given | {"enabled": False})
    context._enabled = given.get("enabled", True)


def autocast_state() -> AutocastState:
    return tuple(map(_state, _DEVICE_TYPES))


def _state(device: str) -> tuple[bool, torch.dtype]:
    return torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)


def _set(states: AutocastState) -> None:
    for device, (enabled, dtype) in zip(_DEVICE_TYPES, states, strict=True):
        torch.set_autocast_enabled(device, enabled)
        torch.set_autocast_dtype(device, dtype)
