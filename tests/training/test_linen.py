"""A Linen module under a trainer, against `module.apply` on the whole batch."""

import json

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, traverse_util
from stored_linen_run import LINEN_FIXTURE, after_a_step, linen_trainer
from twins import assert_close, rows

from jaxsync import Trainer

X = rows(7)[0].astype(np.float32)


class Net(nn.Module):
    widths: list
    rate: float = 0.0

    def setup(self):
        self.layers = [nn.Dense(width) for width in self.widths]
        self.norm, self.dropout = nn.BatchNorm(momentum=0.5), nn.Dropout(self.rate)

    def encode(self, x, train):
        return jnp.tanh(self.norm(self.layers[0](x), use_running_average=not train))

    def __call__(self, x, train=False):
        hidden = self.encode(x, train)
        self.sow("losses", "activity", hidden**2)
        return self.layers[1](self.dropout(hidden, deterministic=not train))


def initialized(module):
    return module, module.init(jax.random.key(0), X)


def assert_trees_close(first, second):
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-5), first, second)


def test_a_bound_module_trains_resumes_and_predicts(tmp_path):
    def loss_fn(model, x):
        y, sown = model(x, mutable="losses")
        return (y**2).mean(1) + sum(sown["losses"]["activity"]).mean(1)

    module, variables = initialized(Net([5, 2]))
    trainer = Trainer(module.bind(variables), optax.sgd(0.1), loss_fn, devices=range(3))
    trainer.step(X)
    trainer.save(tmp_path)
    trainer = Trainer((module, variables), optax.sgd(0.1), loss_fn, devices=[0, 1])
    trainer.restore(tmp_path)
    trainer.step(X[:3])

    @jax.jit
    def plain_step(variables, x):
        def loss(params):
            y, new = module.apply({**variables, "params": params}, x, True, mutable=True)
            return (y**2).mean() + new["losses"]["activity"][0].mean(), new["batch_stats"]

        grads, statistics = jax.grad(loss, has_aux=True)(variables["params"])
        params = jax.tree.map(lambda p, g: p - 0.1 * g, variables["params"], grads)
        return {"params": params, "batch_stats": statistics}

    del variables["losses"]
    variables = plain_step(plain_step(variables, X), X[:3])
    assert_trees_close({name: trainer.model.variables[name] for name in variables}, variables)
    assert_trees_close(trainer.predict([X]), module.apply(variables, X))
    encoded = trainer.predict([X], lambda model, x: model.encode(x)[:, : model.widths[0]])
    assert_trees_close(encoded, module.apply(variables, X, False, method="encode"))


def test_dropout_follows_the_mode_and_a_fixed_mode_is_pointed_out():
    trainer = Trainer(initialized(Net([5, 2], 0.5)), optax.sgd(0), lambda m, x: m(x), devices=[0])
    assert trainer.step(X).loss != trainer.step(X).loss
    assert trainer.evaluate([X]) == trainer.evaluate([X])
    with pytest.warns(UserWarning, match="called with `train=True`"):
        trainer.predict([X], lambda model, x: model(x, train=True))


def test_a_mode_that_is_a_field_is_switched():
    dropout = nn.Dropout(0.5, deterministic=False)
    trainer = Trainer(dropout.bind({}), optax.sgd(0), lambda m, x: m(x), devices=[0])
    assert trainer.step(X).loss != trainer.step(X).loss
    assert_close(trainer.predict([X]), X)


def test_freezing_and_bfloat16_reach_linen_layers():
    dtypes = set()

    def loss_fn(model, x):
        dtypes.add((y := model(x)).dtype.name)
        return y**2

    module, before = initialized(Net([5, 2]))
    options = {"freeze": "layers_0", "freeze_batch_norm": True, "compute_dtype": jnp.bfloat16}
    trainer = Trainer(module.bind(before), optax.sgd(0.1), loss_fn, devices=[0, 1], **options)
    loss = trainer.step(X).loss
    assert dtypes == {"bfloat16"}
    assert_close(loss, (module.apply(before, X) ** 2).mean(), 2e-2)
    changed = jax.tree.map(lambda a, b: (a != b).any(), before, trainer.model.variables)
    assert [path[1].key for path, c in jax.tree.leaves_with_path(changed) if c] == ["layers_1"] * 2
    assert {leaf.dtype.name for leaf in jax.tree.leaves(nnx.state(trainer.model, nnx.Param))} == {
        "float32"
    }


@pytest.mark.parametrize(
    ("model", "message"),
    [(Net([2]), r"module.bind\(module.init"), ((Net([2]), {"layers_0": {}}), "'params': params")],
)
def test_a_module_without_its_variables_is_named(model, message):
    with pytest.raises(TypeError, match=message):
        Trainer(model, optax.sgd(0.1), lambda model, x: model(x))


def labelled(params):
    return traverse_util.path_aware_map(lambda path, _: path[0], params)


def without_biases(params):
    flat = traverse_util.flatten_dict(params)
    return traverse_util.unflatten_dict({path: path[-1] == "kernel" for path in flat})


PUBLISHED = {
    "mask": lambda params: optax.adamw(0.1, weight_decay=1.0, mask=without_biases),
    "labels": lambda params: optax.multi_transform(
        {"layers_0": optax.adam(0.1), "layers_1": optax.sgd(0.1), "norm": optax.set_to_zero()},
        labelled(params),
    ),
    "frozen prefix": lambda params: optax.chain(
        optax.masked(optax.trace(0.5), nn.FrozenDict({name: name != "norm" for name in params})),
        optax.scale(-0.1),
    ),
}


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    "name",
    ["labels", *(pytest.param(x, marks=pytest.mark.sweep) for x in ("mask", "frozen prefix"))],
)
def test_the_optimizer_sees_linens_own_params(name):
    module, variables = initialized(Net([5, 2]))
    variables = jax.tree.map(np.float64, variables)
    variables = nn.FrozenDict(variables) if "frozen" in name else variables
    optimizer = PUBLISHED[name](params := variables["params"])
    trainer = Trainer(module.bind(variables), optimizer, lambda m, x: m(x) ** 2, devices=[0, 1])

    @jax.jit
    def plain_step(params, state):
        def loss(params):
            y, _ = module.apply({**variables, "params": params}, X, True, mutable=True)
            return (y**2).mean()

        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for _ in range(2):
        trainer.step(X)
        params, state = plain_step(params, state)
        trainer.model.train()  # an edit, through which the state is carried over
        trainer.model.note = trainer.steps
    assert_trees_close(trainer.model.variables["params"], flax.core.unfreeze(params))
    assert_trees_close(trainer.optimizer_state, state)


def test_a_stored_run_with_its_optimizer_goes_on():
    trainer = linen_trainer()
    trainer.restore(LINEN_FIXTURE)
    expected = json.loads((LINEN_FIXTURE / "expected.json").read_text())
    assert_close(after_a_step(trainer), expected, 1e-5)
