"""Mutation, gradients, hooks and state inside `forward` mean what they mean in PyTorch."""

import copy

import jax
import numpy as np
import pytest
import torch
from bridge.bridge_support import (
    Lambda,
    assert_close,
    assert_same_state,
    assert_trains_like_torch,
    randn,
    randomized,
)
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import torch_bridge

pytestmark = pytest.mark.usefixtures("x64")

BODIES = []


def body(function):
    BODIES.append(function)
    return function


@body
def no_grad(self, x):
    with torch.no_grad():
        fixed = self.fc(x).exp()
    return fixed * self.fc(x) + self.fc(x).detach() ** 2 + x.data


@body
def fill_diagonals(self, x):
    y = self.fc(x)
    tall, cube = y.reshape(-1, 2) * 2, y[:2, :2, None] * y[1, :2]
    filled = (y @ y.T).fill_diagonal_(-1), tall.fill_diagonal_(3, wrap=True), cube.fill_diagonal_(0)
    y = y.clone()
    y[1:].fill_diagonal_(0.5)
    return y + sum(each.cumsum(0).sin().sum() for each in filled)


class ClampedGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient.clamp(-0.01, 0.01))


@body
def equal_calls_of_a_custom_function(self, x):
    first, second = (ClampedGradient.apply(self.fc.bias) for _ in range(2))
    return self.fc(x) * first + second.sin()


@body
def a_gradient_by_one_of_equal_values(self, x):
    a, b, c = (self.fc(x).tanh() for _ in range(3))
    by_b, by_c = torch.autograd.grad((a * b**2 * c**3).sum(), (b, c), create_graph=True)
    return by_b + 2 * by_c + a


@body
def write_through_views(self, x):
    y = self.fc(x)
    earlier = y.t()[1:3]
    y[:, 0] *= 2
    y.view(-1)[::5] += x.flatten()[:4]
    y.t()[1].tanh_()
    y = y.clone()
    y.diagonal(1).zero_()
    y.unsqueeze(0)[..., -1] = 3
    return y + earlier.sum()


@body
def write_to_pieces(self, x):
    y = self.fc(x).detach().clone()
    with torch.no_grad():
        first, second = y.chunk(2, 1)
        first.add_(second)
        y.unbind(0)[2].neg_()
    return y * self.fc(x)


@body
def fill_a_new_tensor(self, x):
    out = x.new_zeros(len(x), 6)
    for i in range(3):
        out[:, i : i + 4] += self.fc(x) * i
    out[out < 0] = 0.5
    out[torch.tensor([0, 2]), torch.tensor([1, 3])] = x[0, :2]
    return out


@body
def reshape_copies_only_when_it_must(self, x):
    y = self.fc(x)
    y.t().reshape(-1).zero_()
    y.t().contiguous().zero_()
    y.reshape(-1)[:3].mul_(2)
    y.contiguous().to(y.dtype)[1].add_(1)
    F.dropout(y, training=False).sub_(4)
    return y


@body
def write_unseen_by_autograd(self, x):
    y = self.fc(x)
    y.data.clamp_(-0.2, 0.2)
    z = y * 3
    with torch.no_grad():
        z[0] = 7
    w = z + 1
    w.data = w.data.round()
    return w * x


@body
def detached_tensor_starts_a_new_history(self, x):
    y = self.fc(x)
    z = y.detach()
    z[:, 1] += x[:, 0] * 2
    return z + 3 * y


@body
def reshape_in_place(self, x):
    y = self.fc(x) * 1
    y.unsqueeze_(0).transpose_(1, 2).squeeze_(0)
    return y.relu_() + y.size(0)


@body
def out_argument_and_mixed_dtypes(self, x):
    total = torch.empty(0, dtype=x.dtype)
    torch.add(x.detach(), 2, out=total)
    count = torch.zeros(4, dtype=torch.int32)
    count += (x > 0).sum(0)
    return self.fc(total) * count * x


@body
def clamp_own_weight(self, x):
    self.fc.weight.data.clamp_(-0.1, 0.1)
    return self.fc(x)


@body
def branch_on_constants(self, x):
    steps = torch.arange(x.size(1))
    steps[1:3] *= 2
    if steps.max() > 3 and torch.equal(steps[:1], torch.tensor([0])):
        x = x * steps.sum().item() + int(torch.tensor(2.5)) + steps.tolist()[1]
    return self.fc(x)[:, steps > 2] + len(steps.nonzero()) + steps.numpy().mean()


@body
def branch_on_autograd(self, x):
    y = self.fc(x)
    return y * (y.is_leaf, y.grad_fn is None, y.detach().is_leaf).index(True)


@body
def checkpointed(self, x):
    return checkpoint(self.fc, checkpoint(self.fc, x, use_reentrant=False), use_reentrant=False)


@body
def index_with_a_scalar_tensor(self, x):
    y, best = self.fc(x), x[0].argmax()
    y[1:, best] = x[best - 4, ...]
    y[best][0] += 1
    return y + y[None, ..., best].sum()


@body
def tensors_from_tensors(self, x):
    listed = torch.tensor([[x[0, 0].detach(), 2.0, x.detach().max(), 1.0]], dtype=x.dtype)
    return self.fc(x) * listed + copy.deepcopy(x.detach())


@body
def moving_average_of_weights(self, x):
    average = [torch.ones_like(weight) for weight in self.parameters()]
    with torch.no_grad():
        torch._foreach_lerp_(average, list(self.parameters()), 0.25)
        torch._foreach_addcmul_(average, average, torch._foreach_neg(average), [2, 3])
    return F.linear(x, *average) * self.fc(x)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.scale * gradient, None


class SoftSign(torch.autograd.Function):
    @staticmethod
    def forward(x, gain):
        return x.sign() * gain, x > 0

    @staticmethod
    def setup_context(ctx, inputs, outputs):
        ctx.save_for_backward(*inputs)
        ctx.mark_non_differentiable(outputs[1])

    @staticmethod
    def backward(ctx, gradient, _):
        x, gain = ctx.saved_tensors
        passed = gradient.clone()
        passed[x.abs() > 0.5] = 0
        return passed * gain, gradient * x.sign()


soft_sign = SoftSign.apply


@body
def custom_autograd_functions(self, x):
    y, positive = soft_sign(Reverse.apply(self.fc(x), 0.5), self.fc.bias)
    return y + positive * x


@pytest.mark.parametrize("function", BODIES, ids=lambda function: function.__name__)
def test_forward_means_what_it_does_in_torch(function):
    assert_trains_like_torch(randomized(Lambda(function, fc=nn.Linear(4, 4))), randn(5, 4))


VIEWS = {
    "slice": lambda y: y[..., 1:] if y.size(-1) > 1 else y,
    "step": lambda y: y[::2],
    "select": lambda y: y[-1] if y.dim() > 1 else y,
    "permute": lambda y: y.movedim(0, -1),
    "flatten": lambda y: y.flatten(),
    "unsqueeze": lambda y: y[None],
    "detach": lambda y: y.detach(),
}


@given(st.lists(st.lists(st.sampled_from(sorted(VIEWS)), max_size=4), min_size=1, max_size=3))
def test_any_writes_through_any_views(chains):
    def forward(self, x):
        base, views = x * 1, []
        for chain in chains:
            views.append(base)
            for name in chain:
                views[-1] = VIEWS[name](views[-1])
        for number, view in enumerate(views):
            view.mul_(2).add_(number + 1)
        return torch.cat([base.flatten(), *(view.flatten() for view in views)])

    x = randn(3, 4, 2)
    assert_close(torch_bridge.convert(Lambda(forward))(x), forward(None, x))


def test_reentrant_checkpoint_is_a_plain_call():
    def build(call):
        return randomized(Lambda(lambda self, x: call(self.fc, x), fc=nn.Linear(4, 4)))

    net = build(lambda layer, x: checkpoint(layer, x, use_reentrant=True))
    assert_trains_like_torch(net, randn(5, 4), reference=build(lambda layer, x: layer(x)))


def test_code_that_names_a_gpu_runs_anywhere():
    def forward(self, x):
        return x.cuda() + torch.ones(4, device="cuda:1") + torch.ones(4).to("cuda", x.dtype)

    assert_close(torch_bridge.convert(Lambda(forward))(randn(4)), randn(4) + 2)


def test_a_graph_module():
    net = randomized(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    assert_trains_like_torch(torch.fx.symbolic_trace(net), randn(5, 4))


def test_a_transformer_takes_a_mask_without_being_told_that_it_is_causal():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
    net, x = randomized(nn.TransformerEncoder(layer, 1)), randn(2, 3, 4)
    mask = nn.Transformer.generate_square_subsequent_mask(3, dtype=x.dtype)
    assert_close(torch_bridge.convert(net)(x, mask), net(x, mask))


def test_autocast_follows_torchs_rules():
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    model, x = torch_bridge.convert(net), randn(8, 4, dtype=torch.float32)
    forward = nnx.jit(lambda model: model(x))
    assert forward(nnx.clone(model)).dtype == np.float32
    with torch_bridge.autocast(jax.numpy.bfloat16), torch.autocast("cpu"):
        y, expected = forward(model), net(x)
    assert (y.dtype, expected.dtype) == (jax.numpy.bfloat16, torch.bfloat16)
    assert_close(y.astype(float), expected.double(), tolerance=2**-7)
    assert_same_state(model, net, 1e-3)


def test_capture_ignores_the_callers_torch_state():
    net = randomized(nn.Linear(4, 2))
    model = torch_bridge.convert(net)
    with torch.inference_mode():
        gradients = nnx.grad(lambda model: model(randn(3, 4)).sum())(model)
    assert_close(gradients["bias"][...], np.full(2, 3.0))
    assert not torch.compiler.is_compiling()
    assert Reverse.apply(randn(2).requires_grad_(), 1).grad_fn is not None


def test_five_steps_then_back_in_torch():
    net = randomized(
        nn.Sequential(
            nn.Conv2d(2, 4, 3, stride=2, padding=1),
            nn.BatchNorm2d(4),
            nn.ReLU(inplace=True),
            nn.Flatten(),
            nn.Linear(36, 3),
        )
    )
    model, trained = torch_bridge.convert(net), copy.deepcopy(net)
    optimizer = torch.optim.SGD(trained.parameters(), lr=0.1)

    @nnx.jit
    def step(model, x):
        gradients = nnx.grad(lambda model: (model(x) ** 2).mean())(model)
        weights = nnx.state(model, nnx.Param)
        nnx.update(model, jax.tree.map(lambda w, g: w - 0.1 * g, weights, gradients))

    for seed in range(5):
        x = randn(4, 2, 6, 6, seed=seed)
        step(model, x.numpy())
        optimizer.zero_grad()
        trained(x).square().mean().backward()
        optimizer.step()
    assert_same_state(model, trained)
    net.load_state_dict(torch_bridge.state_dict(model), strict=True)
    assert_close(net.eval()(x).detach(), trained.eval()(x))


def test_broadcasting_between_convolutions_where_all_axes_are_alike():
    def forward(self, x):
        y = self.conv(x)
        y = y * x[0] + x[0, 0] - x[0, 0, 0] * y.mean((2, 3), keepdim=True)
        y = torch.where(x > 0, self.act(y), y.clamp(min=x[1])).masked_fill(x[2, 2] > 1, 0.5)
        return self.conv(y) + x[None] * y

    net = Lambda(forward, conv=nn.Conv2d(3, 3, 1), act=nn.PReLU(3))
    assert_trains_like_torch(randomized(net), randn(3, 3, 3, 3))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_geometry_that_ports_often_get_wrong():
    layers = nn.ModuleList(
        [
            nn.Conv2d(2, 2, 3, stride=2, padding=1),
            nn.Conv2d(2, 2, (2, 4), padding="same"),
            nn.ConvTranspose2d(2, 2, (2, 3), stride=(2, 3), padding=(0, 1), output_padding=(1, 0)),
            nn.MaxPool2d(3, 2, ceil_mode=True),
            nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
            nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=True),
            nn.AdaptiveAvgPool2d((4, 3)),
            nn.AdaptiveMaxPool2d((4, 3)),
            nn.Upsample((9, 5), mode="bilinear", align_corners=True),
            nn.Upsample((9, 5), mode="bilinear", align_corners=False),
            nn.GELU(),
            nn.GELU("tanh"),
        ]
    )
    net = Lambda(lambda self, x: torch.cat([f(x).flatten() for f in self.layers]), layers=layers)
    assert_trains_like_torch(randomized(net), randn(2, 2, 6, 8))
