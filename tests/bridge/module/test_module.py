"""A converted module keeps its source's surface, and behaves as any Flax module does."""

import copy
import dataclasses
import itertools
import pickle
from collections import OrderedDict, namedtuple
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from bridge.bridge_support import Lambda, assert_close, assert_same_state, in_own_pmap, randn
from flax import nnx
from torch import nn

import torch_bridge
from torch_bridge import CaptureError, convert, state_dict
from torch_bridge._capture import Trial

X = randn(4, 3, dtype=torch.float32)


class Net(nn.Module):
    kind = "tiny"

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Tanh())
        self.head = nn.Linear(5, 2)
        self.gain, self.offsets, self.table = 1.0, [0.0], torch.ones(2)

    @property
    def width(self):
        return self.head.in_features

    def classifier(self):
        return self.head

    def set_gain(self, gain):
        self.gain = gain

    def encode(self, x, *, double=False):
        return self.body(x) * (1 + double)

    def forward(self, x):
        return self.head(self.encode(x)) * self.gain + sum(self.offsets) * self.table


def close(actual, expected):
    assert_close(actual, expected, tolerance=1e-4)


def test_attributes_methods_and_submodules_carry_over():
    net = Net()
    model = convert(net)
    assert (model.kind, model.gain, model.width, model.body[0].out_features) == ("tiny", 1, 5, 5)
    assert model.classifier() is model.head
    assert model.get_submodule("body.1") is model.body[-2] is getattr(model.body, "1")
    assert [name for name, _ in model.named_modules()] == [name for name, _ in net.named_modules()]
    assert len(model.body) == len(list(model.body)) == 3
    assert "encode" in dir(model)
    close(model.table, net.table)
    close(model.encode(X, double=True), net.encode(X, double=True))
    close(model.body[:2](X), net.body[:2](X))
    close(model.forward(X), net(X))
    assert_same_state(model, net, 1e-4)
    with pytest.raises(AttributeError, match="'Net' object has no attribute 'missing'"):
        model.missing  # noqa: B018
    with pytest.raises(AttributeError, match=r"torch_bridge\.state_dict"):
        model.state_dict()


def test_dictionaries_of_modules_and_lists_of_parameters():
    heads = nn.ModuleDict({"z": nn.ReLU(), "a": nn.Tanh()})
    model = convert(Lambda(None, heads=heads, gains=nn.ParameterList([torch.ones(2)])))
    assert list(model.heads) == model.heads.keys() == ["z", "a"]
    assert dict(model.heads.items())["a"] is model.heads["a"]
    assert isinstance(model.gains[0], nnx.Param)


def test_edits_reach_the_next_call():
    net = Net().eval()
    model = convert(net)
    model(X)
    head = nn.Linear(5, 2)
    edits = [
        lambda m: setattr(m, "gain", 2.0),
        lambda m: m.set_gain(3.0),
        lambda m: m.offsets.append(1.5),
        lambda m: setattr(m, "offsets", [1.0, 2.0]),
        lambda m: setattr(m, "table", torch.tensor([2.0, -1.0])),
        lambda m: setattr(m, "head", head),
        lambda m: m.body.__setitem__(2, nn.ReLU()),
        lambda m: setattr(m.head, "bias", None),
    ]
    for edit in edits:
        edit(model), edit(net)
        close(model(X), net(X))
    close(nnx.jit(lambda model: model(X))(model), net(X))
    assert_same_state(model, net, 0)


def test_an_array_attribute_is_an_input_and_never_a_constant():
    model = convert(Lambda(lambda self, x: x + self.offset, offset=0))

    def with_offset(offset):
        own = nnx.clone(model)
        own.offset = offset
        return own(X)

    close(jax.vmap(with_offset)(jnp.arange(2)), torch.stack([X, X + 1]))
    branching = convert(Lambda(lambda self, x: x if self.offset == 0 else -x, offset=0))
    branching.offset = jnp.asarray(0)
    with pytest.raises(CaptureError, match="`offset`"):
        branching(X)


def test_source_and_result_share_nothing():
    net = Net()
    before = copy.deepcopy(net)
    model = convert(net)
    model.eval().train()(X)
    assert_same_state(convert(net), before, 0)
    with torch.no_grad():
        for tensor in [*net.parameters(), net.table, *state_dict(model).values()]:
            tensor.add_(1)
    net.offsets.append(4.0)
    close(model(X[:3]), before(X[:3]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights_cross_exactly(dtype):
    net = Net().to(dtype)
    model = convert(net)
    assert model.head.weight.dtype == jnp.dtype(str(dtype).removeprefix("torch."))
    for key, tensor in state_dict(model).items():
        assert tensor.dtype == net.state_dict()[key].dtype
        assert torch.equal(tensor, net.state_dict()[key])
    assert model.encode(X.to(dtype)).dtype == model.head.weight.dtype


@pytest.mark.parametrize("cast", [lambda x: x, np.asarray, lambda x: jnp.asarray(x.numpy())])
def test_inputs_of_any_library(cast):
    net, labels = nn.CrossEntropyLoss(), torch.tensor([0, 2, 1, 1])
    close(convert(net)(cast(X), target=cast(labels)), net(X, labels))


Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Record:
    value: object
    label: str = "record"


def test_containers_keep_their_types_also_through_jit():
    from transformers.modeling_outputs import BaseModelOutput

    def forward(self, record, options):
        x = record.value * options["z"] + options["a"].second
        parts = Pair(x, None), Record(x), BaseModelOutput(x), x.max(1), list(options)
        return OrderedDict(zip("zyxwv", parts, strict=True))

    model = convert(Lambda(forward))
    arguments = Record(X), {"z": 2, "a": Pair("text", X)}
    assert model(*arguments).pop("v") == ["z", "a"]
    result = nnx.jit(lambda model: OrderedDict(list(model(*arguments).items())[:4]))(model)
    assert list(result) == ["z", "y", "x", "w"]
    assert [type(x) for x in result.values()] == [Pair, Record, BaseModelOutput, type(X.max(1))]
    for array in (
        result["z"].first,
        result["y"].value,
        result["x"].last_hidden_state,
        result["x"][0],
    ):
        close(array, X * 3)
    assert result["y"].label == "record"
    close(result["w"].indices, X.argmax(1))


class FreezesItsNorm(Net):
    def train(self, mode=True):
        super().train(mode)
        self.body[1].eval().requires_grad_(False)
        return self


def test_modes_are_kept_and_train_does_what_the_sources_does():
    net = Net()
    net.body[1].eval()
    model = convert(net)
    assert (model.training, model.body[1].training) == (True, False)
    assert model.train() is model
    assert model.body[1].training
    assert not model.train(False).head.training

    model = convert(FreezesItsNorm()).eval().train()
    assert (model.head.training, model.body[1].training) == (True, False)
    assert not isinstance(model.body[1].weight, nnx.Param)
    with pytest.raises(ValueError, match="True or False"):
        model.train("eval")


def test_as_a_child_of_a_flax_model():
    net = nn.Sequential(Net(), nn.Dropout(0.5))
    parent = nnx.Sequential(convert(net), nnx.Linear(2, 1, rngs=nnx.Rngs(0)))
    expected = parent.layers[1](net.eval()(X).detach().numpy())
    close(nnx.view(parent, deterministic=True, use_running_average=True)(X), expected)
    parent.eval()
    close(nnx.jit(lambda parent: parent(X))(parent), expected)
    parent.train()
    gradients = nnx.jit(nnx.grad(lambda parent: parent(X).sum()))(parent)
    assert jnp.any(gradients["layers"][0]["0"]["head"]["weight"][...] != 0)
    assert parent.layers[0][0].body[1].num_batches_tracked[...] == 1


@pytest.mark.parametrize(
    "duplicate",
    [
        nnx.clone,
        copy.deepcopy,
        lambda model: nnx.merge(*nnx.split(model), copy=True),
        lambda model: pickle.loads(pickle.dumps(model)),
        jax.jit(lambda model: model),
    ],
)
def test_copies_are_independent(duplicate):
    net = Net()
    model = convert(net)
    close(duplicate(model)(X), net(X))
    assert model.body[1].num_batches_tracked[...] == 0


def test_copies_and_later_calls_do_not_trace_again():
    traces = []
    step = nnx.jit(lambda model: traces.append(1) or model(X))
    model = convert(Net())
    model.offsets = [2.0]
    for same in (model, model, copy.deepcopy(model), model.eval().train()):
        step(same)
    assert len(traces) == 1


def test_torch_code_runs_only_at_capture_also_across_threads(monkeypatch):
    calls, run = [], Trial.run
    monkeypatch.setattr(Trial, "run", lambda *args: calls.append(1) or run(*args))
    model = convert(Lambda(lambda _, x: x * 2))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: nnx.clone(model)(X[: 1 + i % 2]), range(12)))
    for i, result in enumerate(results):
        close(result, X[: 1 + i % 2] * 2)
    assert len(calls) == 2


def test_vmap_and_optax_masks_by_name():
    net = Net().eval()
    net.head.bias.requires_grad_(False)
    model = convert(net)
    close(jax.vmap(lambda row: model(row[None])[0])(X.numpy()), net(X))

    def is_decayed(weights):
        return jax.tree.map_with_path(lambda path, _: "head" in jax.tree_util.keystr(path), weights)

    optimizer = nnx.Optimizer(model, optax.add_decayed_weights(-0.5, is_decayed), wrt=nnx.Param)
    optimizer.update(model, jax.tree.map(jnp.zeros_like, nnx.state(model, nnx.Param)))
    net.head.weight.data *= 0.5
    assert_same_state(model, net, 1e-6)


def test_dropout_differs_by_step_and_device_and_repeats_from_the_seed():
    def masks(seed):
        model = convert(nn.Dropout(0.5), seed=seed)
        return np.concatenate([in_own_pmap(model, torch.ones(2, 64)) for _ in range(2)])

    first = masks(0)
    assert set(first.flat) == {0, 2}
    assert len({mask.tobytes() for mask in [*first, *masks(1)]}) == 8
    np.testing.assert_array_equal(masks(0), first)


def test_a_random_layer_added_later_draws_too():
    model = convert(nn.Sequential(nn.Identity()))
    model[0] = nn.Dropout(0.5)
    assert set(model(torch.ones(64)).tolist()) == {0, 2}


def test_a_method_without_arrays_runs_each_time():
    ticks = itertools.count()
    model = convert(Lambda(lambda self: next(ticks)))
    assert [model(), model()] == [0, 1]


def test_equal_random_calls_draw_different_numbers():
    model = convert(Lambda(lambda _, x: torch.rand_like(x) - torch.rand_like(x)))
    assert jnp.all(model(X) != 0)


def test_it_prints_as_the_source_does():
    net = Net()
    assert str(convert(net)) == f"TorchModule: 42 trainable values, training mode\n{net}"
    assert "head=TorchLinear(" in repr(nnx.Sequential(convert(net)))


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda net: torch.compile(net, backend="eager")])
def test_torch_wrappers_keep_their_keys_and_are_called_through(wrap):
    net = Net().eval()
    wrapped = wrap(net)
    model = convert(wrapped)
    close(model(X), net(X))
    assert model.width == 5
    wrapped.load_state_dict(state_dict(model), strict=True)


def test_forward_adaptor():
    net = Net()
    adaptor = torch_bridge.ForwardAdaptor(net, "encode")
    assert (adaptor.module, adaptor.name) == (net, "encode")
    close(convert(adaptor)(X, double=True), nn.DataParallel(adaptor)(X, double=True))
    with pytest.raises(ValueError, match="no method 'gain'"):
        torch_bridge.ForwardAdaptor(net, "gain")


class Hooked(Net):
    def __data_parallel_replicate__(self, ctx, copy_id):
        ctx.append(type(self))
        self.gain = copy_id
        self.head.total = self.head.weight.sum()
        self.head.bias.data += copy_id


def test_a_replication_hook_runs_on_the_real_class_and_reaches_the_module():
    net, seen = Hooked(), []
    model = convert(net)
    assert not hasattr(model.head, "__data_parallel_replicate__")
    model.__data_parallel_replicate__(seen, 3)
    assert (seen, model.gain, net.gain) == ([Hooked], 3, 1)
    close(model.head.total, net.head.weight.sum())
    close(model.head.bias[...], net.head.bias + 3)
