"""XLA changes the thread's current GPU, and no call of ours lets that show."""

import jax
import optax
import pytest
import torch
from flax import nnx
from gpu.support import GPUS, mlp

import jaxsync
import torch_bridge


@pytest.fixture(params=sorted({0, GPUS - 1}))
def check(request):
    """Passes its argument through, once it has seen that the GPU is still the chosen one."""

    def check(value=None, *_):
        assert torch.cuda.current_device() == request.param
        return value

    with torch.cuda.device(request.param):
        yield check


def loss_fn(model, batch):
    return optax.softmax_cross_entropy_with_integer_labels(model(batch[0]), batch[1])


def flax_model():
    return nnx.Sequential(nnx.Linear(3, 3, rngs=nnx.Rngs(0)), jaxsync.SynchronizedBatchNorm1d(3))


def batch(rows):
    return torch.randn(rows + 1, 3).cuda()[1:], torch.zeros(rows + 1, dtype=torch.int64).cuda()[1:]


def users_own(make):
    """JAX's own calls do change it."""
    with torch.cuda.device(torch.cuda.current_device()):
        return make()


def test_the_trainer(check, backend, tmp_path):
    class Loader:
        def __iter__(self):
            return (batch(check(rows)) for rows in (8, 8, 5))

    model = mlp().cuda() if backend == "torch" else users_own(flax_model)
    optimizer = torch.optim.Adam(model.parameters()) if backend == "torch" else optax.adam(1e-3)
    trainer = check(jaxsync.Trainer(model, optimizer, loss_fn, ema=0.9, max_skipped_steps=100))
    result = check(trainer.step(batch(8)))
    for name in ("loss", "metrics", "skipped"):
        check(getattr(result, name))
    check(repr(result))
    callbacks = {"on_step": check, "on_epoch": lambda *_: check()}
    check(trainer.fit(Loader(), 2, val_loader=Loader(), checkpoints=tmp_path / "run", **callbacks))
    check(trainer.evaluate(Loader()))
    check(trainer.predict(Loader(), lambda model, batch: model(batch[0])))
    check(trainer.save(tmp_path / "saved"))
    check(trainer.restore(tmp_path / "saved"))
    for name, member in vars(jaxsync.Trainer).items():
        if isinstance(member, property):
            check(getattr(trainer, name))
    if backend == "torch":
        check(model.state_dict())


def test_a_converted_model(check):
    net, x = mlp().cuda(), batch(8)[0]
    model = check(torch_bridge.convert(net))
    check(model(x))
    check(torch_bridge.function(lambda model, x: model(x).sum())(model, x))
    check(torch_bridge.load_state_dict(model, check(torch_bridge.state_dict(model))))
    check(jaxsync.convert_model(net))


def test_the_parallel_modules(check, backend):
    model = mlp().cuda() if backend == "torch" else users_own(flax_model)
    wrapper = check(jaxsync.DataParallel(model))
    check(wrapper(batch(8)[0]))
    step = check(jaxsync.MultiDevicesTrainStep(loss_fn))
    check(step.step([iter([batch(4)]) for _ in range(GPUS)], wrapper.module))


def test_the_functions_on_trees(check):
    for device in jax.devices():
        moved = check(jaxsync.deep_to({"x": torch.ones(4, 2).numpy()}, device))
        check(jaxsync.deep_chunk(moved, 2))
        check(jaxsync.deep_detach(moved))
