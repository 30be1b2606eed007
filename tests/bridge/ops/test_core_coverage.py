"""Every Core ATen operator whose output shape does not depend on data can be converted."""

import torch
from bridge.op_harness import assert_like_torch

from torch_bridge._base import find_lowering

aten = torch.ops.aten

DEPEND_ON_DATA = {"nonzero", "_local_scalar_dense"}
#: Capture turns these into `jaxsync.batch_norm`, and they are tested with it.
BATCH_NORMS = {"_native_batch_norm_legit", "_native_batch_norm_legit_no_training"}


def _layer_norm_backward(x):
    weight, bias = x[0, 0, 0], x[0, 0, 1]
    _, mean, rstd = aten.native_layer_norm(x.detach(), [6], weight, bias, 1e-5)
    return aten.native_layer_norm_backward(x.sin(), x, [6], mean, rstd, weight, bias, [True] * 3)


def _group_norm_backward(x):
    weight = x[0, :, 0, 0].contiguous()
    _, mean, rstd = aten.native_group_norm(x, weight, weight, 2, 4, 36, 2, 1e-5)
    return aten.native_group_norm_backward(x.sin(), x, mean, rstd, weight, 2, 4, 36, 2, [True] * 3)


def _max_pool_backward(x):
    geometry = [3, 3], [2, 2], [1, 1], [1, 1], False
    y, indices = aten.max_pool2d_with_indices(x, *geometry)
    return aten.max_pool2d_with_indices_backward(y, x, *geometry, indices)


#: A call, on a 2x4x6x6 tensor, for each operator that capture resolves without a lowering.
WITHOUT_LOWERING = {
    "embedding_dense_backward": lambda x: aten.embedding_dense_backward(
        x[0, 0], torch.arange(6) % 4, 5, 1, False
    ),
    "native_group_norm_backward": lambda x: _group_norm_backward(x.detach()),
    "native_layer_norm_backward": lambda x: _layer_norm_backward(x.detach()),
    "resize_": lambda x: x.detach().mT.resize_(3, 5),
    "sym_is_contiguous": lambda x: x * aten.sym_is_contiguous(x),
    "sym_numel": lambda x: x * aten.sym_numel(x),
    "sym_size": lambda x: x * aten.sym_size.int(x, 1),
    "sym_storage_offset": lambda x: x * aten.sym_storage_offset(x[1]),
    "sym_stride": lambda x: x * aten.sym_stride.int(x, 1),
    "var": lambda x: aten.var.dim(x, [1], False),
}


def core_operators():
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            if torch.Tag.core in op.tags:
                yield op


def images():
    return torch.randn(2, 4, 6, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def test_every_core_operator_is_accounted_for():
    operators = list(core_operators())
    missing = {op.overloadpacket.__name__ for op in operators if not find_lowering(op)}
    assert len(operators) > 180
    assert missing <= DEPEND_ON_DATA | BATCH_NORMS | WITHOUT_LOWERING.keys()


def test_core_operators_without_a_lowering(x64):
    present = {name: call for name, call in WITHOUT_LOWERING.items() if hasattr(aten, name)}
    assert_like_torch(present, images())


def test_backward_operators(x64):
    functions = {
        "input": lambda x: torch.nn.grad.conv2d_input(x.shape, x[..., :2, :2], x[:, :2, :3, :3], 2),
        "weight": lambda x: torch.nn.grad.conv2d_weight(x, (4, 2, 3, 3), x.sin(), 1, 1, 1, 2),
        "average": lambda x: aten.avg_pool2d_backward(
            x[..., :3, :3], x, [3, 3], [2, 2], [1, 1], False, False, None
        ),
        "adaptive": lambda x: aten._adaptive_avg_pool2d_backward(x[..., :4, :5], x),
        "maximum": _max_pool_backward,
    }
    assert_like_torch(functions, images())
