"""Every kind of object that a user could pickle, and what each one computes.

Each folder of fixtures was made by a release's own code, in a checkout of its commit:

    PYTHONPATH=CHECKOUT:tests python -P -c "import pickle_cases as c; c.write_fixtures('COMMIT')"
"""

import functools
import json
import pickle
import pkgutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import linen, nnx
from torch import nn

import jaxsync
import torch_bridge

FIXTURES = Path(__file__).parent / "fixtures"
RELEASES = {commit: FIXTURES / f"pickles_{commit}" for commit in ("a814756", "a0de3e8")}
X = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)


class Scaled(nnx.BatchNorm):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Hooked(nnx.Module):
    def __init__(self):
        self.norm = jaxsync.SynchronizedBatchNorm1d(3)
        self.offset = 0.0

    def __data_parallel_replicate__(self, ctx, copy_id):
        self.offset = float(copy_id)

    def __call__(self, x):
        return self.encode(x) + self.offset

    def encode(self, x):
        return self.norm(x)


class LinenNet(linen.Module):
    norm: type = linen.BatchNorm

    @linen.compact
    def __call__(self, x):
        return self.norm(use_running_average=False)(linen.Dense(2)(x))


class OwnWrapper(jaxsync.DataParallel):
    def gather(self, outputs, output_device):
        return -super().gather(outputs, output_device)


class TorchNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.ReLU())
        self.heads = nn.ModuleDict({"a": nn.Linear(3, 3), "b": nn.Linear(3, 3)})
        self.heads["b"].weight = self.heads["a"].weight
        self.gains = nn.ParameterList([nn.Parameter(torch.rand(3), requires_grad=False)])
        self.wrapped = nn.DataParallel(nn.Linear(3, 2))
        self.register_buffer("shift", torch.rand(3))
        self.register_buffer("scale", torch.rand(3), persistent=False)
        self.order, self.power = ["a"], 1

    def forward(self, x):
        x = self.encode(x)
        for name in self.order:
            x = self.heads[name](x)
        return self.wrapped(x * self.gains[0] * self.scale + self.shift) ** self.power

    def encode(self, x):
        return self.body(x)


def used(model):
    model(X)
    return model


def converted():
    model = used(torch_bridge.convert(TorchNet()))
    model.order, model.power = ["b", "a"], 2
    return model


def to_nnx(**options):
    return nnx.bridge.ToNNX(LinenNet(**options), rngs=nnx.Rngs(0)).lazy_init(X)


def patched(wrapper):
    jaxsync.patch_replication_callback(wrapper)
    return wrapper


def built_while_patched():
    with jaxsync.patch_sync_batchnorm():
        return Scaled(3, rngs=nnx.Rngs(0))


def device_output():
    step = jaxsync.MultiDevicesTrainStep(lambda model, x: model(x)[:, 0] ** 2, devices=[0, 1])
    return step.step([iter([X]), iter([X[:2]])], Hooked())


def squared(model, x):
    return model(x)[:, 0] ** 2


def trained(model, optimizer=None, **options):
    trainer = jaxsync.Trainer(
        model, optimizer or optax.sgd(0.1), squared, devices=[0, 1], **options
    )
    trainer.step(X)
    return trainer


def trained_by_torch_optimizer():
    net = TorchNet()
    return trained(net, torch.optim.SGD(net.parameters(), 0.1)).model


def trained_linen():
    module = LinenNet(norm=jaxsync.linen.SyncBatchNorm)
    return trained(module.bind(module.init(jax.random.key(0), X))).model


def called(wrapper):
    wrapper(torch.from_numpy(X)).sum().backward()
    return wrapper


def torch_loss(x):
    return x.square().sum()


def step_result():
    trainer = jaxsync.Trainer(
        Hooked(), optax.sgd(0.1), lambda model, x: (model(x)[:, 0] ** 2, {"first": x[:, 0]})
    )
    return trainer.step(X)


MODELS = {
    "torch_style_norm": lambda: used(jaxsync.SynchronizedBatchNorm1d(3, eps_mode="clamp")).eval(),
    "torch_style_norm_bare": lambda: jaxsync.SynchronizedBatchNorm1d(3, 1e-3, None, False, False),
    "nnx_norm": lambda: used(jaxsync.SyncBatchNorm(3, rngs=nnx.Rngs(0))),
    "linen_norm_in_nnx": lambda: jaxsync.convert_model(to_nnx(norm=jaxsync.linen.SyncBatchNorm)),
    "converted": converted,
    "converted_slice": lambda: converted().body[:2],
    "converted_dropout": lambda: torch_bridge.convert(nn.Dropout(0.5), seed=3),
    "convert_model": lambda: jaxsync.convert_model(
        nnx.Sequential(nnx.BatchNorm(3, rngs=nnx.Rngs(0)), Scaled(3, rngs=nnx.Rngs(0)))
    ),
    "convert_model_to_nnx": lambda: jaxsync.convert_model(to_nnx()),
    "convert_model_wrapper": lambda: jaxsync.convert_model(nn.DataParallel(TorchNet())),
    "built_while_patched": built_while_patched,
    "parallel": lambda: used(jaxsync.DataParallel(Hooked(), [0, 1])),
    "parallel_converted": lambda: jaxsync.DataParallel(converted(), [1, 0], output_device=0),
    "parallel_with_callback": lambda: jaxsync.DataParallelWithCallback(Hooked(), [0, 1]),
    "parallel_patched": lambda: patched(jaxsync.DataParallel(Hooked(), [0, 1])),
    "parallel_subclass_patched": lambda: patched(OwnWrapper(Hooked(), [0, 1])),
    "torch_parallel_patched": lambda: patched(nn.DataParallel(TorchNet())),
    "adaptor": lambda: jaxsync.ForwardAdaptor(Hooked(), "encode"),
    "torch_adaptor": lambda: jaxsync.ForwardAdaptor(TorchNet(), "encode"),
    "converted_adaptor": lambda: torch_bridge.convert(jaxsync.ForwardAdaptor(TorchNet(), "encode")),
    "trained_flax": lambda: trained(Hooked()).model,
    "trained_converted": lambda: trained(TorchNet()).model,
    "trained_converted_by_torch": trained_by_torch_optimizer,
    "trained_converted_average": lambda: trained(TorchNet(), ema=0.5).ema_model,
    "trained_linen": trained_linen,
    "bridge_adaptor": lambda: torch_bridge.ForwardAdaptor(TorchNet(), "encode"),
    "wrapper": lambda: called(torch_bridge.nn.DataParallel(TorchNet().body, [0, 1])),
    "wrapper_with_callback": lambda: called(
        torch_bridge.nn.convert_model(nn.DataParallel(TorchNet().body))
    ),
    "wrapper_patched": lambda: patched(torch_bridge.nn.DataParallel(TorchNet().body, [1, 0], 0)),
}
SPLIT = {
    "split_converted": lambda: nnx.split(converted()),
    "split_parallel": lambda: nnx.split(jaxsync.DataParallelWithCallback(Hooked(), [0, 1])),
}
#: Each with a function that reads all of it as plain data.
VALUES = {
    "other_norms": (
        lambda: [jaxsync.SynchronizedBatchNorm2d(2), jaxsync.SynchronizedBatchNorm3d(4)],
        lambda layers: [(type(x).__name__, x.running_var[...].tolist()) for x in layers],
    ),
    "linen_norm": (
        lambda: jaxsync.linen.SyncBatchNorm(use_running_average=False, momentum=0.5),
        lambda layer: (isinstance(layer, jaxsync.linen.SyncBatchNorm), layer.momentum),
    ),
    "history": (
        lambda: jaxsync.History(loss=[2.0, 1.0]),
        lambda history: (history.epochs, history["loss"]),
    ),
    "weighted": (
        lambda: jaxsync.Weighted(np.ones(2), np.arange(2)),
        lambda term: (term.values.tolist(), term.weights.tolist()),
    ),
    "moments": (
        lambda: jaxsync.batch_norm(jnp.array([[1.0], [3.0]]))[1],
        lambda moments: (moments.mean.tolist(), moments.var.tolist()),
    ),
    "checkpoints": (
        lambda: jaxsync.Checkpoints("run", every_steps=5, keep=2, monitor="loss", mode="max"),
        lambda c: (
            c == jaxsync.Checkpoints("run", every_steps=5, keep=2, monitor="loss", mode="max")
        ),
    ),
    "context": (lambda: jaxsync.CallbackContext(total=3), lambda context: context.total),
    "device_output": (
        device_output,
        lambda result: (
            [(x.device_id, x.items, float(x.loss)) for x in result[0]],
            [leaf.tolist() for leaf in jax.tree.leaves(result[0][0].grads)],
            result[1].items_processed,
        ),
    ),
    "step_result": (
        step_result,
        lambda r: (r.step, float(r.loss), float(r.metrics["first"]), r.skipped),
    ),
    "report": (
        lambda: torch_bridge.verify(nn.Linear(3, 2), X),
        lambda report: (report.ok, [(x.name, x.error) for x in report.gradients]),
    ),
    "incompatible_keys": (
        lambda: torch_bridge.load_state_dict(
            torch_bridge.convert(nn.Linear(1, 1)), {"bias": torch.ones(1)}, strict=False
        ),
        lambda keys: (keys.missing_keys, keys.unexpected_keys),
    ),
    "errors": (
        lambda: [
            jaxsync.CheckpointError("a"),
            jaxsync.MultiDeviceStepError("b", 1),
            jaxsync.NonFiniteWarning("c"),
            jaxsync.RecompilationWarning("d"),
            jaxsync.ResumeWarning("e"),
            torch_bridge.CaptureError("f"),
            torch_bridge.CheckpointError("g"),
            torch_bridge.UnsupportedOpError("h", {"aten.x": ["fc"]}),
        ],
        lambda errors: [(type(x).__name__, x.args[0], vars(x)) for x in errors],
    ),
    "functions": (
        lambda: functools.partial(jaxsync.deep_to, dtype="float16"),
        lambda function: str(function(np.ones(1)).dtype),
    ),
    "public_names": (
        lambda: {
            f"{package.__name__}.{name}": getattr(package, name)
            for package in (jaxsync, torch_bridge)
            for name in package.__all__
            if callable(getattr(package, name)) and name != "RowMixingWarning"
        },
        lambda found: [x is now_called(name) for name, x in found.items()],
    ),
    "marks": (
        lambda: (jaxsync.Shared(2.0), jaxsync.Summed(np.arange(2)), jaxsync.Progress(1, 2)),
        lambda marks: [repr(mark) for mark in marks],
    ),
    "torch_function": (
        lambda: torch_bridge.function(torch_loss),
        lambda function: round(float(function(X)), 3),
    ),
    "explanation": (
        lambda: called(torch_bridge.nn.DataParallel(nn.Linear(3, 1), [0])).explain(),
        repr,
    ),
    "state_dict": (
        lambda: torch_bridge.state_dict(converted()),
        lambda state: {key: value.tolist() for key, value in state.items()},
    ),
    "fit_history": (
        lambda: trained(Hooked()).fit([X], progress=False),
        lambda history: (history.epochs, history["loss"]),
    ),
}
NAMES = [*MODELS, *SPLIT, *VALUES]


def now_called(name):
    return UserWarning if name == "jaxsync.RowMixingWarning" else pkgutil.resolve_name(name)


def make(name):
    torch.manual_seed(0)
    return VALUES[name][0]() if name in VALUES else (MODELS | SPLIT)[name]()


def behaviour(name, thing):
    """What `thing` computes or holds, as JSON would store it."""
    if name in VALUES:
        return json.loads(json.dumps(VALUES[name][1](thing)))
    model = nnx.merge(*thing) if name in SPLIT else thing
    if not isinstance(model, nnx.Module):
        return model(torch.from_numpy(X)).flatten().tolist()
    arrays = [model(X), model(X + 1)]
    for kind in (nnx.Param, nnx.BatchStat):
        arrays += jax.tree.leaves(nnx.state(model, kind))
    return np.concatenate([np.ravel(array) for array in arrays]).tolist()


def path_of(release, name):
    folder = "values" if name in VALUES else "converted" if "convert" in name else "models"
    return RELEASES[release] / folder / f"{name}.pickle"


def load(release, name):
    return pickle.loads(path_of(release, name).read_bytes())


def write_fixtures(release):
    jaxsync.use_cpu_devices(8)
    expected = {}
    for name in NAMES:
        path_of(release, name).parent.mkdir(parents=True, exist_ok=True)
        path_of(release, name).write_bytes(pickle.dumps(make(name)))
        expected[name] = behaviour(name, load(release, name))
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in expected.items())
    (RELEASES[release] / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
