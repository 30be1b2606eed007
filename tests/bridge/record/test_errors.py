"""What a graph cannot hold raises an error that says where and why, and is never baked in."""

import jax
import jax.numpy as jnp
import pytest
import torch
from bridge.bridge_support import Lambda, assert_close
from flax import nnx
from torch import nn

import torch_bridge
from torch_bridge import CaptureError, UnsupportedOpError, convert, register_op

X = torch.arange(6.0).reshape(2, 3)


def catching(self, x):
    try:
        return x * float(x.max())
    except RuntimeError:
        return x


def custom_op(name):
    op = torch.library.custom_op(
        f"errors::{name}", lambda x: x * 2, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    op.register_fake(torch.empty_like)
    return op


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: x if x.sum() > 0 else -x,
        lambda self, x: x * x.max().item(),
        lambda self, x: x * float(x[0, 0]),
        lambda self, x: x * x.tolist()[0][0],
        lambda self, x: torch.from_numpy(x.numpy()),
        lambda self, x: x[x > 1],
        lambda self, x: x.nonzero(),
        lambda self, x: torch.where(x > 1)[0],
        lambda self, x: x.unique(),
        lambda self, x: x[: x.argmax()],
        lambda self, x: x * torch.equal(x, x + 1),
        lambda self, x: x if torch.rand(()) < 0.5 else -x,
        lambda self, x: x if self.flag else -x,
        lambda self, x: nn.functional.one_hot(x.long()),
        lambda self, x: x.flatten().repeat_interleave(x.flatten().long()),
    ],
)
def test_dependence_on_data_names_the_file_the_line_and_the_module(function):
    model = convert(nn.Sequential(Lambda(function, {"flag": torch.tensor(True)})))
    line = function.__code__.co_firstlineno
    with pytest.raises(CaptureError, match=rf"`0` \(.*test_errors.py:{line}\).*depends on"):
        model(X)


def test_every_missing_operator_is_listed_and_can_be_supplied():
    first, second = custom_op("first"), custom_op("second")
    net = nn.Sequential(Lambda(lambda _, x: first(x)), Lambda(lambda _, x: second(first(x))))
    model = convert(net)
    with pytest.raises(
        UnsupportedOpError, match=r"(?s)first.*`0`.*`1`.*second.*register_op"
    ) as info:
        model(X)
    assert info.value.ops == {"errors.first.default": ["0", "1"], "errors.second.default": ["1"]}

    register_op(torch.ops.errors.first.default, "errors::second")(lambda x: x * 2)
    assert_close(model(X), net(X))
    register_op("errors.second")(lambda x: x * 3)
    assert_close(model(X), X * 12)
    register_op("errors.second")(lambda x: x[0])
    with pytest.raises(TypeError, match=r"errors.second.*shape \(3,\).*shape \(2, 3\)"):
        model(X)


@pytest.mark.parametrize("ops", [(), (torch.relu,), ("relu",), ("torch.relu",), (3,)])
def test_register_op_refuses_what_is_no_operator(ops):
    with pytest.raises((TypeError, ValueError), match="operator"):
        register_op(*ops)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda self, x: x * self.plain.add_(self.flag), "`plain` changes on every call"),
        (lambda self, x: self.log.append(x) or x, r"stores a tensor in `log\[0\]`.*'log'"),
        (lambda self, x: torch.manual_seed(0) and x, "manual_seed"),
        (lambda self, x: x * x.data_ptr(), "memory"),
        (catching, "depends on the values"),
        (lambda self, x: setattr(self, "last", x * 2) or x, r"stores a tensor in `last`.*scratch"),
        (lambda self, x: self.register_buffer("new", torch.ones(2)) or x, "creates or resizes"),
        (lambda self, x: x.sum().backward(), "jax.grad"),
        (lambda self, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "`cond`"),
        (lambda self, x: X.add_(x), "does not belong to the module"),
        (lambda self, x: setattr(self, "new", nn.ReLU()) or x, "replaces the submodule `new`"),
    ],
)
def test_what_a_graph_would_lose_is_refused(function, message):
    net = Lambda(function, {"flag": torch.ones(())}, n=0, log=[], plain=torch.zeros(()))
    with pytest.raises(CaptureError, match=message):
        convert(net)(X)
    assert (net.n, net.log, float(net.plain), float(X.sum())) == (0, [], 0, 15)


def test_scratch_attributes_are_dropped_and_cannot_be_read():
    def forward(self, x):
        self.last, self.n = x * 2, self.n + 1
        return self.last

    model = convert(Lambda(forward, n=0), scratch=["last", "n"])
    assert_close(model(X), X * 2)
    with pytest.raises(AttributeError, match="does not keep `n`"):
        model.n  # noqa: B018


def test_a_gradient_hook_is_not_skipped():
    def forward(self, x):
        y = self.fc(x)
        if y.requires_grad and not (x.requires_grad or y.detach().requires_grad):
            y.register_hook(torch.neg)
        return y

    with pytest.raises(CaptureError, match="hook is put on a tensor's gradient"):
        convert(Lambda(forward, fc=nn.Linear(3, 1)))(X)


def test_layer_drop_that_is_switched_off_is_no_branch():
    assert_close(convert(Lambda(lambda _, x: -x if torch.rand([]) < 0.0 else x))(X), X)


def test_a_tensor_kept_by_a_hook_says_that_it_has_no_values():
    kept, net = [], nn.Linear(3, 1)
    net.register_forward_hook(lambda *args: kept.append(args[-1]))
    convert(net)(X)
    with pytest.raises(CaptureError, match="has no values"):
        kept[0] + 1


def test_a_backward_pass_that_cannot_be_captured_fails_only_when_needed():
    class Opaque(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient * gradient.max().item()

    model = convert(Lambda(lambda _, x: Opaque.apply(x)))
    assert_close(model(X), X * 2)
    with pytest.raises(CaptureError, match="backward pass of Opaque"):
        jax.grad(lambda x: model(x).sum())(jnp.ones(3))


def test_float64_weights_without_x64_warn_and_run():
    net = nn.Linear(3, 2).double()
    with pytest.warns(UserWarning, match="rounded to float32"):
        model = convert(net)
    assert_close(model(X.double()), net(X.double()), tolerance=1e-5)
    assert torch_bridge.state_dict(model)["bias"].dtype == torch.float64


def with_backward_hook():
    net = nn.Linear(2, 2)
    net.register_full_backward_hook(lambda *_: None)
    return net


def containing_itself():
    net = nn.Sequential()
    net.add_module("again", net)
    return net


def nested(depth):
    net = nn.ReLU()
    for _ in range(depth):
        net = nn.Sequential(net)
    return net


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Linear, "Create an instance"),
        (lambda: nnx.Linear(1, 1, rngs=nnx.Rngs(0)), "convert_model"),
        (lambda: nn.Linear(2, 2).state_dict(), "OrderedDict"),
        (lambda: nn.Sequential(nn.LazyLinear(2)), "`0` is lazy"),
        (lambda: nn.Linear(2, 2, device="meta"), "`weight` is on the meta device"),
        (lambda: Lambda(None, {"table": torch.eye(2).to_sparse()}), "`table` is sparse"),
        (with_backward_hook, "backward hook"),
        (containing_itself, "`again` contains itself"),
        (lambda: nested(101), "more than 100 levels"),
    ],
)
def test_what_cannot_be_converted(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        convert(build())


def test_the_deepest_allowed_module_runs():
    assert_close(convert(nested(100))(X - 2), (X - 2).relu())


def test_wrong_shapes_raise_and_leave_the_state_alone():
    model = convert(nn.Sequential(nn.BatchNorm1d(3), nn.Linear(4, 2)))
    with pytest.raises(RuntimeError, match=r"3.*4"):
        model(X)
    assert model[0].num_batches_tracked[...] == 0


def test_cyclic_arguments_are_refused():
    cycle = [X]
    cycle.append(cycle)
    with pytest.raises(ValueError, match="contains itself"):
        convert(nn.Identity())(cycle)
