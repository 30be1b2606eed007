"""Optax's transformations under a trainer, against the loops that Optax documents for them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from optax import contrib
from recipes import assert_same_weights, torch_step
from twins import arrays_of, assert_close, cross_entropy, rows, twins

from jaxsync import Trainer

pytestmark = pytest.mark.usefixtures("x64")

DATA = [rows(size, seed)[0] for seed, size in enumerate([7, 5, 7, 3, 7])]


def new_model():
    return nnx.Linear(4, 2, param_dtype=float, rngs=nnx.Rngs(0))


def loss_fn(model, x):
    return (jnp.tanh(model(x)) - 0.5) ** 2


def plain_loss(params, x):
    return loss_fn(nnx.merge(nnx.graphdef(new_model()), params), x).mean()


def sam(**options):
    adversary = optax.chain(contrib.normalize(), optax.sgd(0.05))
    return contrib.sam(optax.sgd(0.1, 0.9), adversary, **options)


def on_kernel(transformation):
    labels = nnx.State({"bias": "plain", "kernel": "special"})
    return optax.partition({"plain": optax.sgd(0.1), "special": transformation}, labels)


def schedule_free_kernel(params, state):
    own = state.inner_states["special"].inner_state
    kernel = contrib.schedule_free_eval_params(own._replace(z=own.z["kernel"]), params["kernel"])
    return nnx.State({"bias": params["bias"], "kernel": kernel})


PLATEAU = optax.chain(optax.sgd(0.5), contrib.reduce_on_plateau(0.5, patience=1, rtol=0.9))
#: Each transformation, its keywords, and the weights to evaluate if they are not its parameters.
CASES = {
    "lbfgs": (optax.lbfgs(), ["value", "grad", "value_fn"], None),
    "backtracking": (
        optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5)),
        ["value", "grad", "value_fn"],
        None,
    ),
    "sam": (sam(), [], lambda params, state: state.cache),
    "opaque sam": (sam(opaque_mode=True), ["grad_fn"], None),
    "sophia": (contrib.sophia(0.1, update_interval=2), ["obj_fn"], None),
    "accumulated plateau": (optax.MultiSteps(PLATEAU, 2, accumulator_dtype=float), ["value"], None),
    "lookahead": (optax.lookahead(optax.adam(0.1), 3, 0.5), [], lambda params, _: params.slow),
    "schedule-free": (
        optax.chain(optax.clip(1.0), contrib.schedule_free_adamw(0.1)),
        [],
        lambda params, state: contrib.schedule_free_eval_params(state[1], params),
    ),
    "partly schedule-free": (on_kernel(contrib.schedule_free_sgd(0.5)), [], schedule_free_kernel),
}


@pytest.mark.parametrize("name", CASES)
def test_a_transformation_gets_what_it_needs_and_is_evaluated_as_it_says(name, compilations):
    transformation, keywords, for_evaluation = CASES[name]

    @jax.jit
    def plain_step(params, state, x):
        fast = params.fast if name == "lookahead" else params
        value, grad = jax.value_and_grad(plain_loss)(fast, x)
        offered = {
            **dict.fromkeys(["value_fn", "obj_fn"], lambda params: plain_loss(params, x)),
            "grad_fn": lambda params, _: jax.grad(plain_loss)(params, x),
        } | {"value": value, "grad": grad}
        extra = {keyword: offered[keyword] for keyword in keywords}
        updates, state = transformation.update(grad, state, params, **extra)
        return optax.apply_updates(params, updates), state

    trainer = Trainer(new_model(), transformation, loss_fn, devices=range(3))
    params = nnx.state(new_model())
    params = optax.LookaheadParams.init_synced(params) if name == "lookahead" else params
    state = transformation.init(params)
    for x in (rows(7, seed)[0] for seed in range(5)):
        trainer.step(x)
        params, state = plain_step(params, state, x)
    assert len(compilations) == 1
    jax.tree.map(assert_close, arrays_of(trainer.model), arrays_of(getattr(params, "fast", params)))
    expected = for_evaluation(params, state) if for_evaluation else params
    jax.tree.map(assert_close, arrays_of(trainer.eval_model), arrays_of(expected))
    if for_evaluation:
        assert_close(trainer.evaluate([x])["loss"], plain_loss(expected, x))
    if name != "lookahead":
        assert jax.tree.structure(trainer.optimizer_state) == jax.tree.structure(state)


def needs_a_hessian():
    def update(updates, state, params=None, *, hessian, **_):
        return updates, state

    return optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), update)


@pytest.mark.parametrize(
    ("transformation", "message"),
    [
        (contrib.dpsgd(0.1, 1.0, 1.0, 0), "DifferentiallyPrivateAggregate"),
        (optax.chain(optax.clip(1), optax.MultiSteps(PLATEAU, 2)), "MultiSteps, ReduceLROnPlateau"),
        (optax.flatten(contrib.schedule_free_sgd(0.1)), "ScheduleFree.*another form"),
        (needs_a_hessian(), "'hessian'"),
    ],
)
def test_what_cannot_run_is_refused_by_name_at_once(transformation, message):
    with pytest.raises(TypeError, match=message):
        Trainer(new_model(), transformation, loss_fn)


def test_weights_that_are_loaded_before_the_first_step_reach_the_state():
    trainer = Trainer(new_model(), contrib.schedule_free_sgd(0.1), loss_fn, devices=[0])
    trainer.model.kernel[...] = jnp.ones((4, 2))
    assert_close(trainer.eval_model.kernel[...], np.ones((4, 2)))


def test_layers_that_are_unfrozen_later_start_adam_as_in_pytorch(tmp_path):
    def new_trainer(net):
        optimizer = optax.adam(lambda step: 0.1 / (1 + step))
        return Trainer(net, optimizer, cross_entropy, devices=[0, 1])

    net, _ = twins("torch")
    optimizer = torch.optim.Adam(net.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    net.requires_grad_(False).w2.requires_grad_()
    trainer = new_trainer(net)
    for step in range(7):
        if step in (2, 3):
            for model in (net, trainer.model):
                (model.bn if step == 2 else model).requires_grad_(True)
        if step == 5:
            trainer.save(tmp_path)
            trainer = new_trainer(twins("torch")[0])
            trainer.restore(tmp_path)
        trainer.step(rows(5, step))
        torch_step(net, optimizer, rows(5, step))
        scheduler.step()
    assert_same_weights(trainer.model, net)


def test_state_follows_a_layer_that_moves_and_not_one_that_takes_its_place():
    def summed(model, x):
        return sum(layer(x) for layer in model.values())

    trainer = Trainer(nnx.Dict(a=new_model()), optax.sgd(0.1, 0.9), summed, devices=[0])
    trainer.step(DATA[0])
    trainer.model["b"], trainer.model["a"] = trainer.model["a"], new_model()
    trainer.step(DATA[0])
    assert_close(trainer.model["a"].bias[...], [-0.05] * 2)
    assert_close(trainer.model["b"].bias[...], [-0.05 * 2.9] * 2)


def test_a_tied_weight_is_frozen_by_either_of_its_names():
    model = nnx.Dict(a=new_model(), b=new_model())
    model["b"].kernel = model["a"].kernel
    trainer = Trainer(model, optax.sgd(0.1), lambda m, x: m["a"](x), freeze="b", devices=[0])
    trainer.step(DATA[0])
    assert_close(trainer.model["a"].kernel[...], model["a"].kernel[...])
    assert_close(trainer.model["a"].bias[...], [-0.05] * 2)


def test_neither_a_state_that_widens_nor_freezing_back_and_forth_compiles_again(compilations):
    widening = optax.GradientTransformation(
        lambda _: jnp.zeros((), int), lambda updates, state, _: (updates, state + 0.5)
    )
    trainer = Trainer(twins("torch")[1], widening, cross_entropy, devices=[0, 1])
    for step in range(6):
        trainer.model.bn.requires_grad_(step in (0, 1, 4))
        trainer.step(rows(4))
    assert (len(compilations), trainer.optimizer_state) == (2, 3.0)
