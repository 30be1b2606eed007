"""The cache of compiled programs. A new `Trainer` has nothing in memory, like a new process."""

import copy
import errno
import gc
import logging
import os
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from jax.extend.core import Primitive
from jax.interpreters import mlir
from small_run import output_of, start_python

import jaxsync
import torch_bridge.nn
from jaxsync import Trainer
from jaxsync._cache import compile_cached, compiling, digest, directory, keys, reports
from torch_bridge._base import registry

X = np.arange(6, dtype=np.float32).reshape(3, 2)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.delenv("JAXSYNC_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(registry, "_built_in", set(registry._lowerings))  # other tests add some
    monkeypatch.setattr(keys, "_IMPORTED_AT", float("inf"))  # whatever the files' clock was
    return tmp_path / "jaxsync"


@pytest.fixture
def stages():
    """How far each program of a parallel call, or named `double`, has had to go."""
    found = []

    def note(event, duration, fun_name="", **_):
        stage = {"jaxpr_to_mlir_module": "lowered", "backend_compile": "compiled"}.get(
            event.rpartition("/")[2].removesuffix("_duration")
        )
        if stage and fun_name in ("jit(on_device)", "jit(_recycling)", "jit(double)"):
            found.append(stage)

    def take():
        last, found[:] = found[-1:], []
        return last[0] if last else "loaded"

    jax.monitoring.register_event_duration_secs_listener(note)
    yield take
    jax.monitoring.unregister_event_duration_listener(note)


def moved(loss=lambda w, x: x * w, optimizer=None, **options):
    """How far a step moves a weight of 1. By default the gradient is 2.5, and the rate 1."""
    model, options = nnx.Dict(w=nnx.Param(jnp.ones(()))), {"devices": [0, 1], **options}
    trainer = Trainer(model, optimizer or optax.sgd(1.0), lambda m, x: loss(m.w[...], x), **options)
    trainer.step(X)
    return pytest.approx(1 - float(trainer.model.w[...]), 1e-5)


def double(x):
    return 2 * x


def doubled():
    return compile_cached(double, [X], jax.devices()[:1], lambda: "double")(X).tolist()


def test_a_step_is_loaded_before_it_is_traced_unless_anything_differs(stages, cache):
    table = np.array([1.0, 3.0], np.float32)
    variants = [
        ({}, 2.5),
        ({"optimizer": optax.sgd(0.5)}, 1.25),
        ({"optimizer": optax.sgd(optax.linear_schedule(2.0, 0.0, 10))}, 5),
        ({"optimizer": optax.sgd(optax.linear_schedule(4.0, 0.0, 10))}, 10),
        ({"clip_grad_norm": 1.0}, 1),
        ({"devices": [2, 1]}, 2.5),
        ({"loss": lambda w, x: x * w * 2}, 5),
        ({"loss": lambda w, x: x * w * table}, 5.5),
        ({"loss": lambda w, x: x * w * table[::-1]}, 4.5),
    ]
    for stage in ("compiled", "loaded"):
        for options, expected in variants:
            assert (moved(**options), stages()) == (expected, stage), options
    assert {path.stat().st_mode & 0o777 for path in cache.iterdir()} == {0o600}
    assert cache.stat().st_mode & 0o777 == 0o700


def test_an_optimizer_with_the_users_code_is_known_by_its_trace(stages):
    args = types.SimpleNamespace()
    for args.rate, stage in [(1.0, "compiled"), (2.0, "compiled"), (1.0, "loaded")]:
        assert (moved(optimizer=optax.sgd(lambda _: args.rate)), stages()) == (
            2.5 * args.rate,
            stage,
        )


def with_backward_rule(factor):
    function = jax.custom_vjp(lambda w: w)
    function.defvjp(lambda w: (w, None), lambda _, g: (g * factor,))
    return lambda w, x: x * function(w)


def with_own_primitive(factor):
    scale = Primitive("scale")
    scale.def_abstract_eval(lambda x: x)
    mlir.register_lowering(scale, mlir.lower_fun(lambda x: x * factor, multiple_results=False))
    return lambda w, x: scale.bind(x) * w


@pytest.mark.parametrize("make", [with_backward_rule, with_own_primitive])
def test_code_that_no_trace_shows_is_known_by_the_lowered_text(make, stages):
    for factor, stage in [(1.0, "compiled"), (3.0, "compiled"), (1.0, "lowered")]:
        assert (moved(make(factor)), stages()) == (2.5 * factor, stage)


def test_programs_with_one_text_are_told_apart():
    functions = lambda a, b: a, lambda a, b: b, lambda a, b: {"x": a}, lambda a, b: {"y": a}
    for function in functions * 2:
        operands = np.float32(1), np.float32(2)
        compiled = compile_cached(function, operands, jax.devices()[:1])
        assert compiled(*operands) == function(*operands)


def test_a_program_that_calls_python_is_not_stored(cache):
    seen = []
    assert moved(lambda w, x: jax.debug.callback(seen.append, w) or x * w) == 2.5
    jax.effects_barrier()
    assert seen == [1] and not cache.exists()


def test_evaluation_and_data_parallel_are_loaded_too(stages):
    results = []
    for stage in ("compiled", "loaded"):
        model = nnx.Sequential(
            nnx.Linear(2, 2, rngs=nnx.Rngs(0)), jaxsync.SyncBatchNorm(2, rngs=nnx.Rngs(0))
        )
        outputs = [jaxsync.DataParallel(model, [0, 1])(X)]
        assert stages() == stage
        trainer = Trainer(model, optax.sgd(1.0), lambda m, x: m(x), devices=[0, 1])
        outputs += [trainer.evaluate([X])["loss"], trainer.predict([X])]
        assert stages() == stage
        results.append(outputs)
    np.testing.assert_equal(*jax.device_get(results))


def test_sharded_state_and_checks_come_back_whole(stages):

    def run():
        torch.manual_seed(0)
        net = torch.nn.Embedding(128, 128)
        optimizer = torch.optim.Adam(net.parameters())
        trainer = Trainer(net, optimizer, lambda m, x: m(x) ** 2, devices=[0, 1])
        losses = [float(trainer.step(np.arange(3)).loss) for _ in range(3)]
        with pytest.raises(IndexError, match="128"):
            trainer.fit([np.arange(126, 129)], 1)
        return losses, stages()

    (cold, first), (warm, second) = run(), run()
    assert cold == warm and (first, second) == ("compiled", "loaded")


def wrapped_gradient(net):
    gc.collect()  # or the last wrapper's programs would serve
    torch_bridge.nn.DataParallel(net, [0, 1], strict=True)(
        torch.tensor(X)
    ).square().sum().backward()
    return [parameter.grad.tolist() for parameter in net.parameters()]


@pytest.mark.sweep
def test_the_wrapper_needs_no_entry_but_is_not_traced_with_all(cache, stages, monkeypatch):
    net = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Softsign())
    cold = wrapped_gradient(copy.deepcopy(net))
    assert stages() == "compiled"
    for path in list(cache.iterdir()):
        path.unlink()
        assert wrapped_gradient(copy.deepcopy(net)) == cold
    stages(), monkeypatch.setattr("torch_bridge._graph.LoweredGraph.run", None)
    assert (wrapped_gradient(copy.deepcopy(net)), stages()) == (cold, "loaded")


def test_the_wrapper_sees_a_changed_lowering(monkeypatch):
    monkeypatch.setattr(registry, "_lowerings", dict(registry._lowerings))
    monkeypatch.setattr(registry, "_built_in", set(registry._built_in))
    net = torch.nn.Sequential(torch.nn.Linear(2, 1, bias=False), torch.nn.Tanh())
    torch.nn.init.ones_(net[0].weight)
    for factor in (1, 2):
        monkeypatch.setattr(registry, "_revision", 10**6)  # as in each run of one script
        torch_bridge.register_op("aten.tanh")(lambda x, factor=factor: factor * x)
        assert wrapped_gradient(copy.deepcopy(net)) == [[(2 * factor**2 * X.sum(1) @ X).tolist()]]


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true"),
        lambda patch: patch.setattr(keys, "_processor", lambda: "another"),
        lambda patch: patch.setattr(keys, "_installation", lambda: "another"),
        lambda _: jax.default_matmul_precision("highest"),
        lambda _: jax.threefry_partitionable(False),
        lambda _: jax.enable_x64(True),
    ],
)
def test_another_setting_or_machine_has_its_own_entry(change, stages, monkeypatch):
    assert (doubled(), stages(), doubled(), stages())[1::2] == ("compiled", "loaded")
    with change(monkeypatch) or monkeypatch.context():
        assert (doubled(), stages()) == (double(X).tolist(), "compiled")


def test_an_edit_of_a_library_is_noticed(tmp_path, monkeypatch, stages):
    (tmp_path / "edited").mkdir()
    (source := tmp_path / "edited/__init__.py").write_text("a = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(keys, "_PACKAGES", ["edited"])
    for name in ("_files", "_installation"):
        monkeypatch.setattr(keys, name, getattr(keys, name).__wrapped__)
    monkeypatch.setattr(keys, "_IMPORTED_AT", 2.5)
    found = []
    for modified in (1, 1, 2, 3, 3):  # after 2.5 the code that runs is no longer the file's
        os.utime(source, (modified, modified))
        found.append(doubled() and stages())
    assert found == ["compiled", "loaded", "compiled", "compiled", "lowered"]


def test_digests_tell_values_apart_and_refuse_the_users_code():
    values = [1, 1.0, True, "1", b"1", (1,), [1], {1}, {1: 1}, ((1,),), 0.0, -0.0, None, "None"]
    values += [np.ones(2), np.ones((1, 2)), np.ones(2, "f"), abs, max, jnp.float32]
    values += [optax.adam(0.1), optax.adam(0.1, b1=0.8), optax.adamw(0.1), slice(1), slice(2)]
    assert len(set(map(digest, values))) == len(values)
    assert digest(optax.adam(0.1)) == digest(optax.adam(0.1))
    (cycle := []).append(cycle)
    for value in (double, optax.sgd(double), Primitive("sin"), jax.jit(double), cycle, os):
        with pytest.raises(TypeError):
            digest(value)


@pytest.mark.parametrize(
    "harm",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"double", b"triple")),
        lambda path: path.chmod(0o666),
    ],
    ids=["empty", "cut short", "altered", "writable by others"],
)
def test_a_damaged_entry_costs_one_compilation(harm, cache, stages, monkeypatch):
    doubled(), stages(), harm(*cache.iterdir())
    with monkeypatch.context() as patch:
        patch.setattr(directory.pickle, "loads", lambda _: pytest.fail("it was unpickled"))
        assert (doubled(), stages()) == (double(X).tolist(), "compiled")
    assert (doubled(), stages()) == (double(X).tolist(), "loaded")


def test_a_directory_that_others_can_write_is_not_used(cache, stages):
    doubled(), stages(), cache.chmod(0o777)
    before = [(path, path.stat().st_ino) for path in cache.iterdir()]
    assert (doubled(), stages()) == (double(X).tolist(), "compiled")
    assert [(path, path.stat().st_ino) for path in cache.iterdir()] == before


def test_a_full_disk_and_an_unusable_home_cost_nothing_else(cache, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(directory.os, "replace", full)
    assert doubled() == double(X).tolist() and not list(cache.iterdir())
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    assert doubled() == double(X).tolist()


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_ENTRIES"])
def test_the_entry_that_was_used_longest_ago_goes_first(limit, cache, stages, monkeypatch):
    doubled()
    (used,) = cache.iterdir()
    for name, modified in [(used.name, 1), ("old.jaxsync", 2), ("notes.txt", 0)]:
        (cache / name).write_bytes(used.read_bytes())
        os.utime(cache / name, (modified, modified))
    monkeypatch.setattr(
        directory, limit, 2 if limit == "MAX_ENTRIES" else used.stat().st_size * 2.5
    )
    doubled(), compile_cached(double, [X[:1]], jax.devices()[:1])
    names = {path.name for path in cache.iterdir()}
    assert len(names) == 3 and {used.name, "notes.txt"} < names and "old.jaxsync" not in names


def test_an_entry_beyond_the_limit_displaces_none(cache, monkeypatch):
    doubled()
    (kept,) = cache.iterdir()
    monkeypatch.setattr(directory, "MAX_BYTES", 2 * kept.stat().st_size)
    directory.write(cache / "large.jaxsync", bytes(directory.MAX_BYTES), [])
    assert list(cache.iterdir()) == [kept]


def test_a_forward_pass_that_is_wired_otherwise_gives_no_gradient(cache, monkeypatch):
    net = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Sigmoid())
    gc.collect()
    torch_bridge.nn.DataParallel(copy.deepcopy(net), [0, 1])(torch.tensor(X))
    monkeypatch.setattr("torch_bridge.nn._execute.program._wiring", lambda _: "another")
    with pytest.raises(RuntimeError, match="traced otherwise than when it was cached"):
        wrapped_gradient(net)


def test_the_users_settings_win(cache, tmp_path, monkeypatch):
    assert directory.cache_directory() == cache
    monkeypatch.setenv("JAXSYNC_CACHE", "1")
    assert directory.cache_directory() == cache
    for name, value in [("compilation_cache_dir", "its own"), ("enable_compilation_cache", False)]:
        was = jax.config.values[f"jax_{name}"]
        jax.config.update(f"jax_{name}", value)
        found = directory.cache_directory()
        jax.config.update(f"jax_{name}", was)
        assert found is None
    monkeypatch.setenv("JAXSYNC_CACHE", "off")
    assert doubled() and not list(tmp_path.iterdir())
    monkeypatch.setenv("JAXSYNC_CACHE", str(tmp_path / "chosen"))
    assert doubled() and len(list((tmp_path / "chosen").iterdir())) == 1


def test_a_long_compilation_is_announced_while_it_goes_on(monkeypatch, caplog):
    log, said = logging.getLogger("jaxsync.compile"), threading.Event()
    monkeypatch.delenv("JAXSYNC_QUIET_COMPILE")
    monkeypatch.setattr(log, "filters", [lambda _: said.set() or True])
    monkeypatch.setattr(reports, "PATIENCE_SECONDS", 0)

    def waiting(*args, **options):
        with compiling("a part", "it is inside"):
            assert said.wait(300)
            said.clear()
        return compile_cached(*args, **options)

    monkeypatch.setattr("jaxsync._cache.compile.compile_cached", waiting)
    trainer = Trainer(nnx.Dict(w=nnx.Param(1.0)), optax.sgd(1.0), lambda m, x: x * m.w, devices=[0])
    for x in (X, X, X[:, :1]):
        trainer.step(x), said.clear()
    assert [record.levelname for record in caplog.records] == ["WARNING"] * 4
    assert caplog.messages[::2] == [
        "Compiling the training step, since this is its first call.",
        "Compiling the training step, since `batch` is now rows of float32[1].",
    ]


SCRIPT = """
import jax, numpy as np, optax, torch, torchvision, jaxsync, torch_bridge
jaxsync.use_cpu_devices(2)
lowered = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, fun_name="", **__: "mlir" in event and lowered.append(fun_name))
torch.manual_seed(0)
net = torch.nn.Sequential(
    torchvision.ops.Conv2dNormActivation(3, 64), torch.nn.MaxPool2d(2), torch.nn.Flatten(),
    torch.nn.Dropout(), torch.nn.Linear(256, 64), torch.nn.GELU())
x, y = torch.randn(5, 3, 4, 4), torch.arange(5)
loss = torch_bridge.function(lambda m, b: torch.nn.functional.cross_entropy(m(b[0]), b[1]))
trainer = jaxsync.Trainer(net, optax.adamw(lambda step: 0.01), loss, ema=0.9)
print([float(trainer.step((x, y)).loss) for _ in range(3)], trainer.evaluate([(x, y)]))
torch.manual_seed(0)
wrapper = torch_bridge.nn.DataParallel(net, strict=True)
wrapper(x).square().sum().backward()
print([float(p.grad.double().square().sum()) for p in net.parameters()])
print([name for name in lowered if name in ("jit(on_device)", "jit(_recycling)")])
"""


@pytest.mark.sweep
def test_two_processes_at_once_and_then_others(cache):
    def run():
        return output_of(start_python("-c", SCRIPT)).splitlines()

    cold = [output_of(one).splitlines() for one in [start_python("-c", SCRIPT) for _ in range(2)]]
    assert cold[0][:2] == cold[1][:2] and run() == [*cold[0][:2], "[]"]
    max(cache.iterdir(), key=lambda path: path.stat().st_mtime).unlink()  # the backward pass
    assert run() == [*cold[0][:2], "['jit(_recycling)']"]
