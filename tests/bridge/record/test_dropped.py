"""What PyTorch does beside its operators is kept or refused, and `verify` sees it either way."""

import copy
import io
import pickle
import tarfile

import numpy as np
import pytest
import torch
import transformers
from bridge.bridge_support import (
    Lambda,
    assert_close,
    assert_same_state,
    assert_trains_like_torch,
    randn,
    randomized,
)
from flax import nnx
from timm.layers import DropPath
from torch import nn
from torch.nn import functional as F

import jaxsync
from torch_bridge import CaptureError, CheckpointError, convert, load_state_dict, verify

X = randn(4, 3)


def gradients(model, x=X):
    return nnx.grad(lambda model: model(x).sum())(model)


def with_weight(forward, **others):
    """`others` are functions of the weight."""
    weight = nn.Parameter(randn(3, 3, seed=1))
    return Lambda(forward, w=weight, **{name: make(weight) for name, make in others.items()})


def test_an_argument_that_equals_its_default():
    kept = convert(DropPath(0.5))(np.ones((200, 1), np.float32))
    assert set(np.unique(kept)) == {0, 2} and 0.8 < kept.mean() < 1.2


def test_verify_runs_the_noise_that_it_cannot_compare():
    net = Lambda(lambda _, x: x if torch.rand(len(x)).sum() > 0 else -x)
    assert isinstance(verify(net, X.float()).error, CaptureError)


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_hook_on_a_parameter_stops_training_but_not_inference(x64, register):
    net = nn.Linear(3, 2).double()
    getattr(net.weight, register)(lambda _: None)
    model = pickle.loads(pickle.dumps(convert(net)))
    assert_close(model(X), net(X))
    with pytest.raises(CaptureError, match="`weight` has a hook on its gradient"):
        gradients(model)
    assert "has a hook" in str(verify(net, X))


@pytest.mark.parametrize(
    "view",
    [lambda w: w.t(), lambda w: w.data, lambda w: w[1:].detach()[:1].expand(3, 3), lambda w: w[:]],
)
def test_a_view_of_a_parameter_follows_it(x64, view):
    def build():
        return with_weight(
            lambda self, x: (x @ self.w).sin() @ self.views[0], views=lambda w: [view(w)]
        )

    net = build()
    model = assert_trains_like_torch(build(), X, reference=net)
    assert verify(net, X).ok
    model.w[...] *= 2
    net.w.data.mul_(2)
    assert_close(model(X), net(X))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda w: nn.Parameter(w.data.t()), "`w` shares its memory with `other`|`other` shares"),
        (lambda w: nn.Buffer(w.data), "shares its memory"),
        (lambda w: 2 * w, "computed from `w` before `convert`"),
    ],
)
def test_ties_that_cannot_be_kept_stop_training(x64, other, message):
    net = with_weight(lambda self, x: x @ self.w @ self.other, other=other)
    assert_close(convert(net)(X), net(X))
    with pytest.raises(CaptureError, match=message):
        gradients(convert(net))
    assert not verify(net, X)


def test_columns_of_one_matrix_are_apart_and_shared_buffers_are_not(x64):
    whole = randn(3, 6)
    first, second = map(nn.Parameter, whole.chunk(2, 1))
    assert_trains_like_torch(Lambda(lambda self, x: x @ self.a @ self.b, a=first, b=second), X)
    net = Lambda(lambda self, x: x + self.a.add_(1).sum(), {"a": whole, "b": whole[0]})
    with pytest.raises(CaptureError, match="shares its memory"):
        convert(net)(X)


def swapping(self, x):
    saved = self.w.data
    self.w.data = saved.sign()
    y = x.detach() @ self.w
    self.w.data = saved
    return y + x @ saved


def leaving_its_base(self, x):
    base = x @ self.w
    row, other = base[0], x[1] * 2
    row.data = other
    other.add_(1)
    return base + row.detach()


@pytest.mark.parametrize("forward", [swapping, leaving_its_base])
def test_assigning_data_changes_memory_and_not_values(x64, forward):
    assert_trains_like_torch(with_weight(forward), X, steps=2)


@pytest.mark.parametrize(
    ("assign", "message"),
    [
        (lambda self: setattr(self.last, "data", self.w.data), "on the same memory"),
        (lambda self: setattr(self, "last", self.w.detach()), "on the same memory"),
        (lambda self: setattr(self.w, "org", self.w.data.clone()), r"`w\.org`"),
    ],
)
def test_what_a_call_leaves_on_a_weight_is_refused(x64, assign, message):
    net = with_weight(lambda self, x: assign(self) or x, last=lambda w: nn.Buffer(w.data.clone()))
    with pytest.raises(CaptureError, match=message):
        convert(net)(X)


def test_attributes_of_a_parameter_are_kept(x64):
    net = with_weight(lambda self, x: x @ (self.w * self.w.mask) * self.w.gain)
    net.w.mask, net.w.gain = torch.eye(3), 3
    assert_trains_like_torch(net, X, reference=net)


def test_sync_batch_norm_in_a_process_group(x64, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group(
        "gloo", (tmp_path / "store").as_uri(), world_size=1, rank=0
    )
    try:
        net = randomized(nn.SyncBatchNorm(3, process_group=torch.distributed.group.WORLD))
        assert_trains_like_torch(net, X, reference=randomized(nn.BatchNorm1d(3)))
        assert verify(net, X).ok
        assert pickle.loads(pickle.dumps(convert(net)))(X).shape == X.shape
    finally:
        torch.distributed.destroy_process_group()


def naming_gpus(self, x):
    torch.cuda.synchronize()
    with torch.cuda.device(x.get_device()):
        ones = torch.cuda.FloatTensor(len(x), 1).fill_(1) + torch.cuda.LongTensor([2])
    ones = (
        ones + torch.ones(1, device=0) + torch.ones(1).to(torch.cuda.current_device(), torch.half)
    )
    ones = ones + torch.ones(1).pin_memory().cuda(non_blocking=True).type("torch.cuda.FloatTensor")
    return self.fc.cuda().to(0)(x.to(0).type(torch.cuda.FloatTensor).to("cuda:1")) * ones


def test_code_for_gpus_converts_and_verifies():
    net, x = Lambda(naming_gpus, fc=nn.Linear(3, 2)), X.float()
    assert_close(convert(net)(x), 6 * net.fc(x), tolerance=1e-5)
    assert verify(net, x).ok
    assert torch.cuda.FloatTensor is not torch.FloatTensor


def tiny_gpt():
    config = transformers.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=2, n_positions=4)
    return transformers.GPT2LMHeadModel(config).eval()


def test_save_pretrained_writes_the_present_weights(tmp_path):
    model, ids = convert(tiny_gpt()), torch.tensor([[1, 5, 2]])
    model.transformer.wte.weight[...] *= 3
    model.config.note = "edited"
    model.save_pretrained(tmp_path)
    loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
    assert_same_state(model, loaded, tolerance=0)
    assert_close(model(ids).logits, loaded(ids).logits, tolerance=1e-5)
    assert loaded.config.note == "edited"


class WithMethods(nn.Linear):
    def sparsity(self):
        return (self.weight < 0).sum().item()

    def save_bias(self):
        self.bias.data.fill_(7)

    def double_output(self):
        self.register_forward_hook(lambda module, args, y: 2 * y)

    def add_bias_again(self):
        self.register_forward_hook(lambda module, args, y: y + self.bias)

    def prune(self):
        self.weight.data.mul_(self.sparsity())


def test_hooks_that_a_call_installs_are_not_lost():
    model = convert(tiny_gpt())
    for ids in ([[1, 2]], [[1, 2, 3]]):
        assert len(model(np.array(ids), output_hidden_states=True).hidden_states) == 2
    model = convert(WithMethods(3, 2))
    expected = 2 * model(X.float())
    model.double_output()
    assert np.array_equal(model(X.float()), expected)
    model.add_bias_again()
    model.bias[...] += 1
    assert_close(model(X.float()), expected + 2 + model.bias[...], tolerance=1e-6)


def test_a_method_may_read_values():
    net = WithMethods(3, 2)
    model = convert(net)
    assert model.sparsity() == net.sparsity()
    model.save_bias()
    assert model.bias[...].tolist() == [7, 7]
    net.weight.data.fill_(-1)
    (model := convert(net)).prune()
    assert (model.weight[...] == -6).all()


def test_a_deep_copy_has_a_config_of_its_own():
    model, ids = convert(tiny_gpt()), np.array([[1, 5, 2]])
    config, twin = model.config, copy.deepcopy(model)
    step = nnx.jit(lambda model: model.transformer(ids, use_cache=False).hidden_states)
    assert step(model) is None and step(twin) is None
    twin.config.output_hidden_states = True
    assert twin.transformer.config is twin.config
    assert len(step(twin)) == 2 and len(pickle.loads(pickle.dumps(twin))(ids).hidden_states) == 2
    assert model(ids).hidden_states is None
    config.output_attentions_note = 1
    assert not hasattr(twin.config, "output_attentions_note")


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_batch_norm_without_a_bias(x64, rank):
    net = randomized(getattr(nn, f"BatchNorm{rank}d")(3, bias=False))
    layer = getattr(jaxsync, f"SynchronizedBatchNorm{rank}d")(3, bias=False)
    load_state_dict(layer, net.state_dict())
    x = randn(4, 3, *[2] * rank)
    assert layer.bias is None
    assert_close(layer(x.numpy()), net(x))
    assert_same_state(layer, net)


def test_the_advice_for_torchs_oldest_format_works(tmp_path):
    def count(number):
        return pickle.dumps(number, 2)

    members = {"sys_info": count({}), "pickle": count({"epoch": 3}), "tensors": count(0)}
    with tarfile.open(path := tmp_path / "old.pth", "w", format=tarfile.PAX_FORMAT) as archive:
        for name, data in (members | {"storages": count(0) + count([])}).items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    with pytest.raises(CheckpointError, match=r"tar format.*torch\.load\(path, weights_only=False"):
        load_state_dict(convert(nn.Linear(1, 1)), path)
    assert torch.load(path, weights_only=False) == {"epoch": 3}


def gradient_penalty(self, x):
    mixed, twin = x.detach().requires_grad_(), x.detach()
    hidden = self.first(mixed) * twin.sum()
    score = self.second(hidden.tanh())
    of_input, of_hidden = torch.autograd.grad(
        score, [mixed, hidden], torch.ones_like(score), create_graph=True
    )
    (fixed,) = torch.autograd.grad(score.square().sum(), self.second.bias, retain_graph=True)
    return of_input.flatten(1).norm(dim=1) + of_hidden.sum((1, 2, 3)) + fixed * x[:, 0, 0, 0]


def test_a_gradient_inside_the_call(x64):
    first = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3))
    net = randomized(Lambda(gradient_penalty, first=first, second=nn.Conv2d(3, 1, 2)))
    assert_trains_like_torch(net, randn(4, 2, 3, 3))


def test_a_gradient_inside_the_call_sees_the_same_dropout():
    def forward(self, x):
        y = F.dropout(x.requires_grad_(), 0.5)
        return y, torch.autograd.grad(y.sum(), x)[0]

    y, slope = convert(Lambda(forward))(np.ones(50, np.float32))
    assert np.array_equal(y, slope) and set(np.unique(y)) == {0, 2}
