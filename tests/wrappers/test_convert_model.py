import pickle
from concurrent.futures import ThreadPoolExecutor

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from flax.nnx import BatchNorm
from twins import arrays_of, assert_close, assert_identical, rows, twins

import jaxsync
from jaxsync import DataParallel, SyncBatchNorm, Trainer, convert_model

# Flax's own layer warns when it stores float64 statistics as float32.
pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.filterwarnings("ignore:scatter inputs")]


class BatchNormRelu(nnx.BatchNorm):
    def __call__(self, x):
        return nnx.relu(super().__call__(x))


def plain_model():
    rngs = nnx.Rngs(0)
    shared = BatchNorm(4, momentum=0.5, rngs=rngs)
    frozen = nnx.BatchNorm(4, use_running_average=True, rngs=rngs)
    frozen.mean[...] += 1
    frozen.scale = nnx.Variable(frozen.scale[...] * 2)
    return nnx.Sequential(shared, BatchNormRelu(4, rngs=rngs), frozen, shared)


def built_patched():
    with jaxsync.patch_sync_batchnorm():
        return plain_model()


@pytest.mark.parametrize("make", [lambda: convert_model(plain_model()), built_patched])
def test_many_devices_equal_the_plain_model_on_one(make):
    model, plain, x = pickle.loads(pickle.dumps(make())), plain_model(), rows(7)[0]
    assert all(isinstance(layer, SyncBatchNorm) for layer in model.layers)
    assert type(model.layers[2].scale) is nnx.Variable and model.layers[0] is model.layers[3]
    assert_close(DataParallel(model, range(3))(x), nnx.jit(lambda m: m(x))(plain))
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-6), arrays_of(model), arrays_of(plain))


def test_the_source_stays_and_a_wrapper_stays_on():
    source = plain_model()
    converted = convert_model(DataParallel(source, [1, 2]))
    converted(rows(4)[0])
    assert type(converted) is DataParallel and converted.device_ids == [1, 2]
    assert type(source.layers[0]) is BatchNorm
    assert_identical(source, plain_model())
    assert convert_model(source.layers[0], axis_name="rows").axis_name == "rows"


def test_a_torch_model_is_converted_wrapped_or_not():
    net, _ = twins("torch")
    x = torch.tensor(rows(5)[0])
    wrapped = convert_model(torch.nn.DataParallel(net))
    assert type(wrapped) is DataParallel
    assert_close(wrapped(x), convert_model(net)(x))
    assert_close(wrapped(x), net(x))


def test_the_patch_ends_with_its_block_and_stays_in_its_thread():
    def kind():
        return type(nnx.BatchNorm(1, rngs=nnx.Rngs(0)))

    original = nnx.BatchNorm.__init__
    with pytest.raises(KeyError), jaxsync.patch_sync_batchnorm(), ThreadPoolExecutor() as pool:
        with jaxsync.patch_sync_batchnorm():
            assert pool.submit(kind).result() is BatchNorm
        assert kind() is SyncBatchNorm
        raise KeyError
    assert kind() is BatchNorm and nnx.BatchNorm.__init__ is original


def test_a_plain_batch_norm_may_not_train_but_may_evaluate():
    model, x = plain_model(), rows(4)[0]
    for call in (DataParallel(model, [0]), Trainer(model, optax.sgd(1.0), lambda m, x: m(x)).step):
        with pytest.raises(
            ValueError, match=r"layers\.0` is a plain `nnx.BatchNorm`.*convert_model"
        ):
            call(x)
    model.eval()
    assert_close(DataParallel(model)(x), model(x))


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.Dense(3, param_dtype=jnp.float64)(x)
        return nn.BatchNorm(use_running_average=not train, momentum=0.5)(x)


class Moded(nnx.Module):
    """Gives a Linen model's `train` argument a mode that `train()` and `eval()` switch."""

    def __init__(self, x):
        self.use_running_average = False
        self.net = nnx.bridge.ToNNX(LinenNet(), rngs=nnx.Rngs(0)).lazy_init(x, train=False)

    def __call__(self, x):
        return self.net(x, train=not self.use_running_average)


def test_a_linen_model_trains_as_it_does_on_one_device():
    x, target = rows(7)[0], rows(7, 1)[0][:, :3]
    model = Moded(x)
    with pytest.raises(
        ValueError, match=r"BatchNorm_0` is a plain `linen.BatchNorm`.*convert_model"
    ):
        DataParallel(model)(x)
    trainer = Trainer(
        convert_model(model), optax.sgd(1.0), lambda m, b: (m(b[0]) - b[1]) ** 2, devices=range(3)
    )
    trainer.step((x, target))

    params, stats = (
        nnx.to_pure_dict(nnx.state(model.net, kind)) for kind in (nnx.Param, nnx.BatchStat)
    )

    def loss(params):
        y, updates = LinenNet().apply(
            {"params": params, "batch_stats": stats}, x, True, mutable="batch_stats"
        )
        return ((y - target) ** 2).mean(), updates

    grads, updates = jax.jit(jax.grad(loss, has_aux=True))(params)
    variables = {"params": jax.tree.map(np.subtract, params, grads), **updates}
    assert_close(trainer.predict([x]), LinenNet().apply(variables, x, False), 1e-6)
