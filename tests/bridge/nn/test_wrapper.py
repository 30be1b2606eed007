"""The wrapper as a `torch.nn.DataParallel`: its arguments, its steps, its hooks and its layers."""

import copy
import functools
import pickle

import jax
import pytest
import torch
from bridge.bridge_support import Lambda, randn, randomized
from bridge.nn.wrapper_support import assert_alike, assert_same, block, in_jax, steps, weighted_sum
from bridge.record.test_thread_based import BiasCorrected, Original, on_several_devices, two_layers
from torch import nn

from torch_bridge.nn import (
    DataParallel,
    DataParallelWithCallback,
    SynchronizedBatchNorm1d,
    SynchronizedBatchNorm2d,
    SynchronizedBatchNorm3d,
    convert_model,
    patch_replication_callback,
)
from torch_bridge.nn._execute.transfers import CpuTransfers, Output

X = randn(7, 3)


def test_it_is_torchs_class_and_forwards_attributes():
    net = Lambda(lambda self, x: x, layer=block(), temperature=1)
    model = DataParallel(net)
    assert isinstance(model, nn.DataParallel) and model.module is net and model.layer is net.layer
    assert (model.device_ids, model.output_device, model.dim) == (list(range(8)), 0, 0)
    model.temperature, model.note = 2, "the wrapper's own"
    assert net.temperature == 2 and not hasattr(net, "note") and "temperature" in dir(model)
    assert model.cuda() is model.to("cuda:0") is model.to(device=0) is model
    with pytest.raises(AttributeError, match="missing"):
        _ = model.missing


@pytest.mark.parametrize(
    ("given", "used"),
    [([], 8), (["cuda:1", torch.device("cuda", 0)], 2), (range(16), 8), ([9], 1), ([None], 1)],
)
def test_device_ids_may_name_gpus(given, used):
    given = [jax.devices()[3] if device is None else device for device in given]
    model = DataParallel(nn.Linear(3, 2), given)
    with torch.no_grad():
        model(X.float())
    assert f"on {used} device" in model.explain()


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"module": len}, TypeError, "torch.nn.Module"),
        ({"device_ids": 2}, TypeError, "must be a list"),
        ({"device_ids": [0, 99]}, ValueError, "99"),
        ({"device_ids": [0, 0]}, ValueError, "twice"),
        ({"output_device": "gpu"}, ValueError, "output_device"),
        ({"dim": "0"}, TypeError, "dim"),
    ],
)
def test_bad_arguments(arguments, error, text):
    with pytest.raises(error, match=text):
        DataParallel(**{"module": nn.Identity()} | arguments)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_tensors_cross_without_a_copy(dtype):
    tensor, cpus = torch.ones(4, 64, dtype=dtype), CpuTransfers(tuple(jax.devices()[1:3]), 0, 4)
    with jax.transfer_guard("disallow_explicit"):
        whole, split = cpus.send([tensor, tensor], weights=1)
        addresses = [
            [shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards]
            for array in (whole, split)
        ]
        assert addresses == [[tensor.data_ptr()] * 2, [tensor.data_ptr(), tensor[2].data_ptr()]]
        same, joined = cpus.fetch([whole, split], [Output(tensor.device)] * 2)
        assert same.data_ptr() == tensor.data_ptr() and torch.equal(joined, tensor)


class Unwrapping(DataParallel):
    def scatter(self, inputs, kwargs, device_ids):
        return super().scatter([box["data"] for box in inputs], kwargs, device_ids)


class Unbalanced(DataParallel):
    def scatter(self, inputs, kwargs, device_ids):
        return [(part,) for part in inputs[0].split([1, 6])], [kwargs] * 2


class Ungathered(DataParallel):
    def gather(self, outputs, output_device):
        return outputs


class UserScattered(DataParallel):
    def scatter(self, inputs, kwargs, device_ids):
        return [(batch,) for batch in inputs[0]], [kwargs] * len(inputs[0])


@pytest.mark.parametrize(
    ("kind", "call"),
    [
        (Unwrapping, lambda model: model({"data": X})),
        (Unbalanced, lambda model: model(X)),
        (Ungathered, lambda model: torch.cat(model(X))),
    ],
)
def test_subclasses_that_share_out_one_batch(kind, call):
    def program(model, net):
        output = net(X) if model is net else call(model)
        weighted_sum(output).backward()
        return output

    assert in_jax(assert_same(block, program, lambda net: kind(net, [0, 1, 2]))) == ["(top)"]


def test_gather_gets_each_devices_rows():
    assert [len(part) for part in Ungathered(randomized(block()), [0, 1, 2])(X)] == [3, 3, 1]


class Offset(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.offset, self.calls = block(), 0, []

    def __data_parallel_replicate__(self, ctx, copy_id):
        ctx.copies = getattr(ctx, "copies", 0) + 1
        self.calls.append((copy_id, ctx.copies))
        self.offset = copy_id

    def forward(self, x):
        return self.layer(x) + self.offset


def patched(net):
    model = DataParallel(net, [0, 1])
    patch_replication_callback(model)
    patch_replication_callback(model)
    assert type(pickle.loads(pickle.dumps(model))) is type(model)
    return model


@pytest.mark.parametrize("wrap", [patched, lambda net: DataParallelWithCallback(net, [0, 1])])
def test_what_a_hook_sets_reaches_its_copys_rows(wrap):
    def program(model, net):
        output = model(X[:4]) + (torch.tensor([[0], [0], [1], [1]]) if model is net else 0)
        weighted_sum(output.square()).backward()
        return output

    model = assert_same(Offset, program, wrap)
    assert model.calls == [(0, 1), (1, 2)] and model.offset == 0
    assert in_jax(model) == ["(top)"]


def test_copies_side_by_side_draw_reproducibly_and_pass_on_errors():
    net = randomized(nn.Sequential(Offset(), nn.Dropout()))
    model, outputs = DataParallelWithCallback(net, [0, 1, 2]), []
    for _ in range(2):
        torch.manual_seed(0)
        outputs.append([model(X), model(X)])
    assert_alike(*outputs)
    assert not torch.equal(*outputs[0])
    with pytest.raises(RuntimeError, match="shapes"):
        model(randn(7, 4))


class ThreadBased(Original):
    def __data_parallel_replicate__(self, ctx, copy_id):
        raise AssertionError("The pipes were set up.")


def patched_by_its_code_base(net):
    model = DataParallel(net, [0, 1, 2])
    original = model.replicate

    @functools.wraps(original)
    def replicate(module, device_ids):
        copies = original(module, device_ids)
        for copy_id, one in enumerate(copies):
            for layer in one.modules():
                if hasattr(layer, "__data_parallel_replicate__"):
                    layer.__data_parallel_replicate__(None, copy_id)
        return copies

    model.replicate = replicate
    return model


@pytest.mark.parametrize("wrap", [DataParallelWithCallback, patched_by_its_code_base])
def test_a_code_bases_own_layers(wrap):
    program = steps(randn(7, 3, 3))
    model = assert_same(lambda: nn.Sequential(nn.Linear(3, 3), ThreadBased(3)), program, wrap)
    assert in_jax(model) == ["(top)"] and not model.module[1]._is_parallel


@pytest.mark.parametrize("way", ["whole", "hooked", "scattered"])
def test_an_edited_copy_of_the_layer_takes_its_multi_device_branch(way, falls_back):
    falls_back(*{"whole": [], "hooked": ["has a hook"], "scattered": []}[way])
    ours, theirs = (
        two_layers(BiasCorrected, False),
        on_several_devices(two_layers(BiasCorrected, False)),
    )
    if way == "hooked":
        ours.a.register_forward_hook(lambda *_: None)
    model = (UserScattered if way == "scattered" else DataParallel)(ours, [0, 1])
    x = randn(5, 3, 4)
    with pytest.warns(UserWarning, match="multi-device branch") as notices:
        outputs = steps(x.split([2, 3]) if way == "scattered" else x)(model, ours)
    assert_alike([outputs, ours.state_dict()], [steps(x)(theirs, theirs), theirs.state_dict()])
    assert len(notices) == 1
    assert in_jax(model) == {"whole": ["(top)"], "hooked": ["a", "b"], "scattered": ["(top)"]}[way]


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (SynchronizedBatchNorm1d, (5, 3, 2)),
        (SynchronizedBatchNorm2d, (5, 3, 2, 2)),
        (SynchronizedBatchNorm3d, (5, 3, 2, 1, 2)),
    ],
)
def test_layers(layer, shape):
    assert in_jax(assert_same(lambda: layer(3), steps(randn(*shape)))) == ["(top)"]


def test_convert_model_keeps_tensors_modes_and_sharing(falls_back):
    falls_back("is a DataParallelWithCallback")
    shared = nn.BatchNorm1d(3, momentum=None).eval()
    net = randomized(nn.Sequential(shared, nn.DataParallel(block()), shared))
    reference, parameters = copy.deepcopy(net), list(net.parameters())
    model = convert_model(nn.DataParallel(net))
    assert type(model) is type(net[1]) is DataParallelWithCallback and model.module is net
    assert type(net[0]) is type(net[1].module[1]) is SynchronizedBatchNorm1d and net[0] is net[2]
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert_alike(model(X), reference(X))
    assert_alike(dict(net.state_dict()), dict(reference.state_dict()))
    with pytest.raises(TypeError, match=r"jaxsync\.convert_model"):
        convert_model(len)
