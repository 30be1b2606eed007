import dataclasses
import re
from collections import OrderedDict, namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.modeling_outputs import BaseModelOutput
from twins import (
    assert_close,
    assert_same_state,
    cross_entropy,
    rows,
    sgd,
    torch_steps,
    twins,
)

from jaxsync import DataParallel, Shared, Trainer

pytestmark = pytest.mark.usefixtures("x64")

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Sample:
    values: object
    name: str


class FlaxFunction(nnx.Module):
    def __init__(self, function):
        self.function = function

    def __call__(self, *args, **kwargs):
        return self.function(*args, **kwargs)


class TorchFunction(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def module_of(function, backend):
    return (FlaxFunction if backend == "flax" else TorchFunction)(function)


@pytest.mark.parametrize(("devices", "size"), [(1, 5), (4, 9), (3, 2)])
def test_outputs_and_statistics_equal_pytorch(backend, devices, size):
    net, model = twins(backend)
    parallel = DataParallel(model, range(devices))
    x = torch.tensor(rows(size)[0])
    assert_close(parallel(x, scale=2.0), net(x, scale=2.0))
    assert_same_state(model, net)
    assert parallel.eval() is parallel
    assert_close(parallel.forward(x=x[:1]), net.eval()(x[:1]))
    assert_same_state(model, net)


def test_a_short_batch_compiles_nothing(compilations):
    parallel = DataParallel(twins("flax")[1], range(4))
    assert [len(parallel(rows(size)[0])) for size in (8, 8, 2)] == [8, 8, 2]
    assert len(compilations) == 1


@pytest.mark.parametrize("jit", [lambda f: f, nnx.jit], ids=["eager", "jit"])
def test_a_users_own_loop_equals_pytorch(backend, jit):
    net, model = twins(backend)
    parallel = DataParallel(model, [2, 0, 1], output_device=3)
    optimizer = nnx.Optimizer(parallel, sgd(), wrt=nnx.Param)

    @jit
    def step(parallel, optimizer, batch):
        loss, grads = nnx.value_and_grad(lambda m: cross_entropy(m, batch).mean())(parallel)
        optimizer.update(parallel, grads)
        return loss

    batches = [rows(7, 0), rows(7, 1)]
    assert_close([step(parallel, optimizer, batch) for batch in batches], torch_steps(net, batches))
    assert_same_state(model, net)
    x = rows(3)[0]
    assert_close(model(x), net(torch.tensor(x)))
    assert_close(parallel(x), net(torch.tensor(x)))


def test_gradients_reach_the_input(backend):
    net, model = twins(backend)
    x, cotangent = torch.tensor(rows(5)[0], requires_grad=True), rows(5, 1)[0][:, :3]
    net(x).backward(torch.tensor(cotangent))
    gradient = nnx.grad(lambda m, x: (m(x) * cotangent).sum(), argnums=1)
    assert_close(gradient(DataParallel(model, [0, 1]), jnp.array(x.detach().numpy())), x.grad)


def test_containers_keep_their_types(backend):
    def function(pair, *, table, sample, output, flag, nothing):
        assert type(pair) is Pair and type(output) is BaseModelOutput and nothing is None
        doubled = pair.first * 2 if flag and sample.name == "a" else pair.first
        return Pair(doubled, None), table, sample, output, "done", flag

    x = rows(5)[0]
    pair, table, sample, output, text, flag = DataParallel(module_of(function, backend), [0, 1])(
        Pair(x, [torch.tensor(x)]),
        table=OrderedDict(z=x, a={"y": x + 1, "b": ["p", "q"]}),
        sample=Sample(jnp.array(x), "a"),
        output=BaseModelOutput(last_hidden_state=torch.tensor(x)),
        flag=True,
        nothing=None,
    )
    assert [type(v) for v in (pair, table, sample, output)] == [
        Pair,
        OrderedDict,
        Sample,
        BaseModelOutput,
    ]
    assert (list(table), list(table["a"]), table["a"]["b"]) == (["z", "a"], ["y", "b"], ["p", "q"])
    assert (pair.second, sample.name, output.attentions, text, flag) == (
        None,
        "a",
        None,
        "done",
        True,
    )
    for array in (
        pair.first / 2,
        table["a"]["y"] - 1,
        sample.values,
        output[0],
        output.last_hidden_state,
    ):
        assert isinstance(array, jax.Array)
        assert_close(array, x)


def test_text_that_is_handed_through_is_each_calls_own(compilations):
    parallel = DataParallel(FlaxFunction(lambda batch: batch), [0, 1])
    for names in (["a", "b"], ["c"]):
        assert parallel({"x": np.ones(len(names)), "names": names})["names"] == names
    assert len(compilations) == 1


trees = st.recursive(
    st.sampled_from(["array", "array", None, 3]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.builds(Pair, inner, inner)
        | st.dictionaries(st.sampled_from("ba"), inner)
    ),
    max_leaves=3,
)


@settings(max_examples=6)
@given(tree=trees, size=st.integers(1, 11), devices=st.integers(1, 8), dim=st.integers(-3, 2))
def test_many_devices_equal_one(backend, tree, size, devices, dim):
    shape = [2, 3, 2]
    shape[dim] = size
    rng = np.random.default_rng(size)
    tree = jax.tree.map(
        lambda leaf: rng.normal(size=shape) if leaf == "array" else leaf, [tree, "array"]
    )

    def function(tree):
        return jax.tree.map(lambda leaf: leaf * 2 + tree[1], tree)

    result = DataParallel(module_of(function, backend), range(devices), dim=dim)(tree)
    jax.tree.map(assert_close, result, function(tree))


def test_outputs_are_joined_where_their_rows_are(backend):
    def function(x):
        return x.T, x.T.reshape(-1), x.reshape(-1), x[:, 0] * 0 + 1

    x = rows(5)[0]
    jax.tree.map(assert_close, DataParallel(module_of(function, backend), range(3))(x), function(x))


def test_an_output_without_rows_is_returned_once():
    parallel = DataParallel(
        FlaxFunction(lambda x: (jnp.arange(2.0), jnp.ones((len(x), 2)))), [0, 1]
    )
    jax.tree.map(assert_close, parallel(np.ones(4)), (np.arange(2.0), np.ones((4, 2))))


@pytest.mark.parametrize(("devices", "chunks"), [(1, [3]), (4, [3, 3, 3, 1]), (4, [1, 1])])
def test_a_scalar_is_one_value_for_each_device(backend, devices, chunks):
    x = rows(sum(chunks))[0]
    mean, total = DataParallel(module_of(lambda x: (x.mean(), x.sum()), backend), range(devices))(x)
    parts = np.split(x, np.cumsum(chunks)[:-1])
    assert_close(mean, [part.mean() for part in parts])
    assert_close(total, [part.sum() for part in parts])


def test_a_scalar_in_which_rows_meet_is_the_whole_batchs(backend):
    x = rows(6)[0]
    spread = DataParallel(module_of(lambda x: (x @ x.T).sum(), backend), range(4))(x)
    assert_close(spread, [(x @ x.T).sum()] * 4)


def test_a_scalar_that_passed_a_collective_is_the_whole_batchs():
    def scalars(x):
        ratio = jax.lax.pmean((x * (x > 2)).sum() / (x > 2).sum(), "batch")
        return ratio, jax.lax.all_gather(x, "batch").max(), x.max()

    found = DataParallel(FlaxFunction(scalars), range(3))(np.arange(5.0))
    assert_close(found, [[3.5] * 3, [4] * 3, [1, 3, 4]])


def test_a_loss_inside_a_torch_model_is_the_whole_batchs():
    def loss(x):
        return (torch.nn.functional.mse_loss(x, -x, reduction="sum") + x.exp().sum()) / len(x)

    x = torch.tensor(rows(5)[0])
    assert_close(DataParallel(TorchFunction(loss), range(3))(x), loss(x).expand(3))


def test_gradients_of_scalars_stay_finite_beside_an_empty_device():
    parallel = DataParallel(FlaxFunction(lambda x: jnp.sqrt((x * x).mean())), range(3))
    assert_close(jax.grad(lambda x: parallel(x).sum())(jnp.array([2.0, -3.0])), [1, -1])


def test_mixed_rows_give_the_result_of_one_device(backend):
    x = rows(6)[0]
    assert_close(DataParallel(module_of(lambda x: x - x.mean(0), backend))(x), x - x.mean(0))
    assert_close(DataParallel(module_of(lambda x: x.mean(0), backend))(x), x.mean(0))


def test_devices_and_the_output_device_are_those_asked_for():
    function = FlaxFunction(lambda x: (x + 1).sum())
    y = DataParallel(function, [jax.devices()[5], 2], output_device=7)(np.zeros(3))
    assert (y.tolist(), y.devices()) == ([2, 1], {jax.devices()[7]})
    assert DataParallel(function, [5, 2])(np.zeros(3)).devices() == {jax.devices()[5]}


def test_random_state_advances_also_in_an_argument():
    parallel, rngs = DataParallel(nnx.Dropout(0.5), [0, 1]), nnx.Rngs(0)
    masks = np.concatenate([parallel(np.ones((2, 64)), rngs=rngs) for _ in range(2)])
    assert len(np.unique(masks, axis=0)) == 4


def cyclic():
    tree = [np.ones(2)]
    tree.append(tree)
    return tree


def nested(depth):
    tree = np.ones(2)
    for _ in range(depth):
        tree = [tree]
    return tree


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda p: p(np.ones((4, 4)), scale=np.ones(3)),
            "`kwargs['scale']` has 3 rows along axis 0, but `args[0]` has 4",
        ),
        (lambda p: p("text", scale=2), "no array to split"),
        (lambda p: p(), "no array to split"),
        (lambda p: p(np.ones((0, 4))), "`args[0]` has zero rows"),
        (lambda p: p(cyclic()), "args[0][1]` contains itself"),
        (lambda p: p(nested(5000)), "more than 100 levels deep"),
        (lambda p: DataParallel(p.module, dim=1)(np.ones(4)), "`args[0]` has shape (4,)"),
        (lambda p: DataParallel(p.module, [0, 42]), "`device_ids` names the device 42"),
        (lambda p: DataParallel(p.module, output_device=-1), "`output_device` names the device -1"),
    ],
)
def test_bad_input_is_named(backend, call, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        call(DataParallel(twins(backend)[1]))


class Padded:
    def __init__(self, values, mask):
        self.values, self.mask = values, mask


def test_an_object_of_any_class_may_hold_the_rows(backend, x64):
    def forward(self, batch):
        return Padded(batch.values * batch.mask, batch.mask)

    base, name = (nnx.Module, "__call__") if backend == "flax" else (torch.nn.Module, "forward")
    parallel = DataParallel(type("Masking", (base,), {name: forward})(), [0, 1])
    assert parallel(Padded(np.arange(3.0), np.array([1, 1, 0]))).values.tolist() == [0, 1, 0]


def test_a_wrapper_inside_a_parallel_call_opens_shared_values(backend, x64):
    net, model = twins(backend)
    scale, (x, _) = np.arange(3.0), rows(5)

    def function(wrapper, x):
        return wrapper(x, scale=Shared(scale))

    trainer = Trainer(DataParallel(model), sgd(), function)
    assert_close(trainer.predict([x], function), net.eval()(torch.tensor(x), torch.tensor(scale)))
