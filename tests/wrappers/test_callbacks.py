import copy
import itertools
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from twins import assert_close, assert_same_state, rows, twins

import jaxsync
from jaxsync import DataParallel, DataParallelWithCallback, patch_replication_callback

calls = []


@pytest.fixture(autouse=True)
def forget_calls():
    calls.clear()


class Offset:
    def __init__(self, label="root", child=None):
        super().__init__()
        self.label, self.offset, self.child = label, -1, child

    def __data_parallel_replicate__(self, ctx, copy_id):
        calls.append((self.label, copy_id, ctx, type(self)))
        self.offset = copy_id

    def forward(self, x):
        return x + self.offset


class FlaxOffset(Offset, nnx.Module):
    __call__ = Offset.forward


class TorchOffset(Offset, torch.nn.Module):
    pass


@pytest.fixture
def offset(backend):
    return FlaxOffset if backend == "flax" else TorchOffset


def module_with(backend, hook, forward):
    base, name = (nnx.Module, "__call__") if backend == "flax" else (torch.nn.Module, "forward")
    return type("Hooked", (base,), {"__data_parallel_replicate__": hook, name: forward})()


def patched(module, device_ids, kind=DataParallel):
    parallel = kind(module, device_ids)
    patch_replication_callback(parallel)
    patch_replication_callback(parallel)
    return parallel


def patched_needlessly(module, device_ids):
    return patched(module, device_ids, DataParallelWithCallback)


@pytest.mark.parametrize("wrap", [DataParallelWithCallback, patched, patched_needlessly])
def test_what_a_hook_sets_reaches_its_device(offset, wrap, compilations):
    parallel = wrap(offset(), range(3))
    for _ in range(2):
        y = parallel(jnp.zeros(5, jnp.bfloat16))
        assert (y.tolist(), y.dtype) == ([0, 0, 1, 1, 2], jnp.bfloat16)
    assert [call[1] for call in calls] == [0, 1, 2] * 2
    assert {call[3] for call in calls} == {offset}
    assert parallel.offset == -1
    assert len(compilations) == 1


def test_one_device_runs_hooks_and_a_plain_wrapper_does_not(offset):
    assert DataParallelWithCallback(offset(), [0])(np.zeros(2)).tolist() == [0, 0]
    assert DataParallel(offset(), [0, 1])(np.zeros(2)).tolist() == [-1, -1]


def test_order_and_contexts(offset):
    model = offset("parent", offset("child"))
    copies = [copy.deepcopy(model) for _ in range(2)]
    jaxsync.execute_replication_callbacks(copies)
    DataParallelWithCallback(model, [0, 1])(np.zeros(2))
    order = [("parent", 0), ("child", 0), ("parent", 1), ("child", 1)]
    assert [call[:2] for call in calls] == order * 2
    contexts = [call[2] for call in calls]
    assert all(type(context) is jaxsync.CallbackContext for context in contexts)
    first_uses = [list(map(id, contexts)).index(id(context)) for context in contexts]
    assert first_uses == [0, 1, 0, 1, 4, 5, 4, 5]
    assert [each.child.offset for each in copies] == [0, 1]


def test_new_values_and_unread_objects_compile_nothing(backend, compilations):
    counter = itertools.count(1)

    def hook(self, ctx, copy_id):
        if copy_id == 0:
            ctx.factor = float(next(counter))
            self.is_master = True
        self.factor, self.title, self.token = ctx.factor, f"copy {copy_id}", object()
        self.shift = (np if backend == "flax" else torch).ones(2) * copy_id

    model = module_with(backend, hook, lambda self, x: x * self.factor + self.shift)
    parallel = DataParallelWithCallback(model, [0, 1])
    for factor in (1, 2, 3):
        assert parallel(np.ones((2, 2), np.float32)).tolist() == [[factor] * 2, [factor + 1] * 2]
    assert len(compilations) == 1


def test_a_value_that_all_copies_share_may_steer_the_program(backend):
    def hook(self, ctx, copy_id):
        self.repeats, self.mode = 2, "square"

    def forward(self, x):
        for _ in range(self.repeats):
            x = x * x if self.mode == "square" else x
        return x

    assert DataParallelWithCallback(module_with(backend, hook, forward))(
        np.full(2, 2.0)
    ).tolist() == [16, 16]


@pytest.mark.parametrize(
    ("values", "forward"),
    [
        ([0, 1], lambda self, x: x if self.role == 0 else -x),
        (["a", "b"], lambda self, x: x if self.role == "a" else -x),
        ([1.0, None], lambda self, x: x if self.role is None else -x),
    ],
)
def test_a_difference_that_changes_the_program_is_named(backend, values, forward):
    def hook(self, ctx, copy_id):
        self.harmless, self.role = copy_id, values[copy_id]

    with pytest.raises(ValueError, match=r"`module\.role` is .* on device 1"):
        DataParallelWithCallback(module_with(backend, hook, forward), [0, 1])(np.ones(2))


def test_a_subclass_with_its_own_replicate(backend, x64):
    class Scaling(DataParallel):
        def replicate(self, module, device_ids):
            replicas = super().replicate(module, device_ids)
            replicas[1].w2[...] *= 2
            return replicas

    net, model = twins(backend)
    x = torch.tensor(rows(4)[0])
    assert_close(patched(model, [0, 1], Scaling)(x), net(x) * torch.tensor([[1], [1], [2], [2]]))
    assert_same_state(model, net)


def test_a_patch_survives_copies(offset):
    parallel = patched(offset(), [0, 1])
    for clone in (copy.deepcopy(parallel), pickle.loads(pickle.dumps(parallel))):
        assert clone(np.zeros(2)).tolist() == [0, 1]


def test_torchs_own_wrapper_is_patched():
    class OnCpu(torch.nn.DataParallel):
        def replicate(self, module, device_ids):
            return [copy.deepcopy(module) for _ in device_ids]

    parallel = patched(TorchOffset(), None, OnCpu)
    assert [replica.offset for replica in parallel.replicate(parallel.module, [0, 1])] == [0, 1]
    assert len(calls) == 2 and isinstance(parallel, OnCpu)


def test_anything_else_cannot_be_patched(offset):
    with pytest.raises(TypeError, match=offset.__name__):
        patch_replication_callback(offset())


class Gain:
    def __init__(self):
        super().__init__()
        self.offset, self.sizes = 0, [0, 5]
        is_flax = isinstance(self, nnx.Module)
        self.gain = nnx.Param(jnp.ones(())) if is_flax else torch.nn.Parameter(torch.ones(()))

    def __data_parallel_replicate__(self, ctx, copy_id):
        if copy_id == 0:
            ctx.doubled = 2 * self.gain[...]
        self.offset, self.sizes, self.doubled = copy_id, [copy_id, 5], ctx.doubled

    def forward(self, x):
        return x * (self.gain[...] + self.doubled) + self.offset + self.sizes[0] * self.sizes[1]


class FlaxGain(Gain, nnx.Module):
    __call__ = Gain.forward


class TorchGain(Gain, torch.nn.Module):
    pass


@pytest.mark.parametrize("transform", [lambda f: f, nnx.jit], ids=["eager", "jit"])
def test_a_hook_may_keep_a_value_on_one_copy_and_trains(backend, transform):
    parallel = DataParallelWithCallback((FlaxGain if backend == "flax" else TorchGain)(), [0, 1])
    x = jnp.arange(4.0)
    assert transform(lambda model: model(x))(parallel).tolist() == [0, 3, 12, 15]
    loss, gradients = transform(nnx.value_and_grad(lambda model: model(x).sum()))(parallel)
    assert (loss, gradients["module"]["gain"][...]) == (30, 18)
    assert (parallel.offset, parallel.sizes) == (0, [0, 5])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: DataParallel(inner, [0, 1]),
        lambda inner: DataParallel(torch.nn.Sequential(inner), [0, 1]),
        lambda inner: DataParallelWithCallback(inner, [0, 1]),
    ],
)
def test_a_patched_torch_wrapper_inside_ours_runs_its_hooks_once(wrap):
    inner = patched(TorchOffset(), None, torch.nn.DataParallel)
    assert wrap(inner)(np.zeros(4)).tolist() == [0, 0, 1, 1]
    assert len(calls) == 2
    assert wrap(torch.nn.DataParallel(torch.nn.Identity()))(np.zeros(2)).tolist() == [0, 0]


def test_the_hooks_of_a_patched_torch_wrapper_are_not_lost_elsewhere():
    inner = patched(TorchOffset(), None, torch.nn.DataParallel)
    assert jaxsync.convert_model(inner)(np.zeros(3)).tolist() == [0, 1, 2]
    step = jaxsync.MultiDevicesTrainStep(lambda model, x: model(x), [0])
    with pytest.raises(ValueError, match="runs replication hooks"):
        step.step([iter([np.zeros(2)])], inner)
