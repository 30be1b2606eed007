"""What a `forward` does with its tensors, and with Python."""

import array
import collections
import dataclasses
import functools
import logging
import random
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from bridge.bridge_support import Lambda, randn, randomized
from bridge.nn.wrapper_support import assert_same, block, in_jax, places, steps, weighted_sum
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from torch_bridge.nn import DataParallel

X = randn(7, 3)
Pair = collections.namedtuple("Pair", "first second")
SETTINGS = types.SimpleNamespace(gain=1.0)
FEATURES = []


@dataclasses.dataclass
class Record:
    scores: torch.Tensor
    name: str


def around(forward, **attributes):
    return lambda: Lambda(forward, layer=block(), **attributes)


def test_containers_scalars_and_dtypes():
    def forward(self, batch, *, weights):
        y = self.layer(batch["x"][0]) * weights
        labels = y.argmax(1) + batch["ids"] * 100003
        normal = torch.distributions.Normal(y, 1.0)
        return Pair(Record(y.mean(), "mean"), {1: labels, "z": [y > 0, None, 3, normal.loc.t()]})

    program = steps({"x": (X,), "ids": torch.arange(7) + 2**40}, weights=randn(3))
    assert in_jax(assert_same(around(forward), program)) == ["(top)"]


def test_a_tensor_that_is_moved_to_meta_has_no_values():
    model = DataParallel(randomized(around(lambda self, x: self.layer(x).to("meta"))()))
    assert model(X).is_meta


@pytest.mark.parametrize("rows", [1, 5, 6])
def test_axes_of_size_one_may_have_any_stride(rows):
    def build():
        layers = nn.Conv2d(4, 4, 1), nn.Tanh(), nn.Conv2d(4, 1, 1)
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)

    def program(model, net):
        outputs = []
        for x in (
            randn(rows, 4, 1, 1),
            randn(rows, 1, 1, 4).permute(0, 3, 1, 2),
            randn(rows, 4, 2, 2),
        ):
            outputs.append(model(x))
            outputs[-1].backward(randn(rows, *x.shape[2:], 1).permute(0, 3, 1, 2))
        return outputs

    assert in_jax(assert_same(build, program)) == ["(top)"]


def test_rows_along_another_axis_and_rows_that_mix():
    def forward(self, x):
        y = self.layer(x)[0]
        return y / y.norm(dim=1, keepdim=True), y[-1] @ y[-1].T / x.shape[1]

    def build():
        return Lambda(forward, layer=nn.GRU(3, 2))

    model = assert_same(build, steps(randn(4, 5, 3)), lambda net: DataParallel(net, dim=1))
    assert in_jax(model) == ["(top)"]


def test_complex_numbers():
    def forward(self, z):
        return torch.fft.fft(self.layer(z.real)) * z

    def program(model, net):
        z = torch.complex(X, X.cos()).requires_grad_()
        model(z).mul(1 + 2j).real.sum().backward()
        return z.grad

    assert in_jax(assert_same(around(forward), program)) == ["(top)"]


def test_outputs_and_inputs_may_be_edited_afterwards():
    def program(model, net):
        leaf = X.clone().requires_grad_()
        x = leaf * 2
        y = model(x)
        x += y
        y.mul_(3).relu_()
        weighted_sum([x, y]).backward()
        return x, y, leaf.grad

    assert_same(lambda: nn.Sequential(nn.ReLU(), nn.Linear(3, 3), nn.BatchNorm1d(3)), program)


def test_a_forward_that_edits_its_inputs():
    def forward(self, x, counts):
        counts[:, 0] += 1
        x *= self.layer(x.clone())
        return x, x.sum(1)

    def program(model, net):
        leaf, counts = X.clone().requires_grad_(), torch.zeros(9, 2, dtype=torch.int64)
        x = leaf * 2
        same, total = model(x, counts[1:8])
        weighted_sum([x, total]).backward()
        return same is x, x, counts, leaf.grad

    assert in_jax(assert_same(around(forward), program)) == ["(top)"]


def test_outputs_share_memory_as_in_torch():
    def forward(self, x):
        y = self.layer[0](x)
        return y, y[:, 0], y.detach(), y, x.t(), self.layer[0].bias, (y * 2).t()

    def program(model, net):
        x = X.clone()
        y, column, detached, again, transposed, bias, own = model(x)
        column.mul_(2)
        x = x.clone().add_(transposed.t())
        weighted_sum([y, own, bias]).backward()
        is_view = transposed._base is not None
        return y, detached, again is y, bias is net.layer[0].bias, is_view, own.stride()

    assert in_jax(assert_same(around(forward), program)) == ["(top)"]


def test_a_write_to_one_of_two_overlapping_inputs(falls_back):
    falls_back("shares memory")

    def forward(self, a, b):
        return self.layer(a.mul_(2) + b)

    def program(model, net):
        x = X.clone()
        return model(x, x.clone()), model(x[:], x[:]), model(x, x), x

    assert_same(around(forward), program)


def test_tied_weights_and_a_view_of_one():
    def build():
        net = Lambda(lambda self, x: self.b(self.a(x)) @ self.turned, a=block(), b=block()).double()
        net.b[0].weight = net.a[0].weight
        net.turned = net.a[0].weight.t()
        return net

    def program(model, net):
        net.turned = net.a[0].weight.t()
        return steps(X)(model, net)

    assert in_jax(assert_same(build, program)) == ["(top)"]


@pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")
@pytest.mark.parametrize(
    "norm",
    [
        nn.utils.spectral_norm,
        nn.utils.weight_norm,
        parametrizations.spectral_norm,
        functools.partial(prune.l1_unstructured, name="weight", amount=3),
    ],
)
def test_reparametrized_weights(norm, compiled):
    def program(model, net):
        for _ in range(2):
            before = len(compiled)
            weighted_sum([model(X), model(2 * X)]).backward()
        assert len(compiled) == before
        return net[0].weight

    model = assert_same(lambda: nn.Sequential(norm(nn.Linear(3, 3).double()), nn.Tanh()), program)
    assert in_jax(model) == ["(top)"]


def test_a_weight_that_the_next_forward_overwrites_through_data(falls_back):
    falls_back("its backward pass needs")

    def forward(self, x):
        self.u.data = F.normalize(self.layer[0].weight.data @ self.u, dim=0)
        return self.layer(x) / self.u.dot(self.layer[0].weight @ self.u)

    def program(model, net):
        weighted_sum([model(X), model(2 * X)]).backward()

    assert_same(lambda: around(forward, buffers={"u": randn(3)})(), program)


def test_what_forward_stores_is_there_afterwards():
    def forward(self, x):
        self.layer[1][0].bias.data = self.layer[1][0].bias.data * 0.5
        self.features, self.width = self.layer(x), x.shape[1]
        self.average = 0.9 * self.average + self.features.detach().mean(0)
        self.layer[0].weight.data.clamp_(-0.2, 0.2)
        return self.features.square()

    def build():
        return Lambda(
            forward, layer=nn.Sequential(nn.Identity(), block()), buffers={"average": randn(3)}
        )

    def program(model, net):
        net.layer[0].weight = nn.Parameter(randn(2))
        for _ in range(2):
            weighted_sum([model(X), net.features]).backward()
        return net.features, net.width

    assert in_jax(assert_same(build, program)) == ["(top)"]


def _counting(self, x):
    self.calls += 1
    return self.layer(x) * self.calls


def _appending(self, x):
    self.log.append(len(x))
    return self.layer(x)


def _collecting(self, x):
    FEATURES.append(self.layer(x))
    return x


def _printing(self, x):
    print("rows", len(x))
    return self.layer(x)


def _logging(self, x):
    logging.getLogger("model").warning("called")
    return self.layer(x)


def _seeding(self, x):
    torch.manual_seed(3)
    return self.layer(x + torch.randn_like(x))


def _catching(self, x):
    try:
        scale = float(x.max())
    except RuntimeError:
        scale = 0
    return self.layer(x) * scale


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * (len(FEATURES) + 1)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (_counting, "`calls` at each call"),
        (_appending, "edits `log`"),
        (_collecting, "FEATURES.* at each call"),
        (_printing, "`print`"),
        (_logging, "logging"),
        (_seeding, "manual_seed"),
        (_catching, "depends on the values"),
        (lambda self, x: self.layer(x) * random.random(), "random.random"),
        (lambda self, x: self.layer(x) * (np.random.rand() < 2), "numpy's random generator"),
        (lambda self, x: self.layer(x) * self.generator.normal(), "edits `generator`"),
        (lambda self, x: self.layer(x) * next(self.gains), "`self.gains` is a generator"),
        (lambda self, x: self.layer(x * torch.bernoulli(x.sigmoid())), "odds"),
        (lambda self, x: _Reversed.apply(self.layer(x)), "autograd.Function"),
    ],
)
def test_python_effects_happen_once_in_each_call(forward, reason, capsys, caplog, falls_back):
    falls_back(reason)

    def build():
        generator = np.random.default_rng(0)
        gains = (i for i in range(9)) if "gains" in reason else [0]
        return around(forward, calls=0, log=[], generator=generator, gains=gains)()

    def program(model, net):
        for reset in (FEATURES.clear, caplog.clear, lambda: random.seed(0)):
            reset()
        np.random.seed(0)
        outputs = [model(X) for _ in range(3)]
        weighted_sum([outputs, FEATURES]).backward()
        draws = random.random(), np.random.rand(), net.generator.normal(), next(iter(net.gains))
        printed, logged = capsys.readouterr().out, caplog.messages.count("called")
        return outputs, list(FEATURES), net.calls, net.log, draws, printed, logged

    model = assert_same(build, program)
    assert places(model) == {"(top)": "torch", "layer": "JAX"}


def test_values_outside_the_module_are_read_at_each_call(monkeypatch):
    def program(model, net):
        monkeypatch.setattr(SETTINGS, "gain", 1.0)
        Scaled.power, closed["shift"] = 1, 0.0
        outputs, edits = (
            [],
            [
                lambda: setattr(SETTINGS, "gain", 2.0),
                lambda: setattr(Scaled, "power", 2),
                lambda: closed.update(shift=1.0),
                lambda: closed["tensor"].mul_(-1),
                lambda: closed["tensor"].mul_(-1),
            ],
        )
        for edit in edits:
            outputs.append(model(X))
            edit()
        return outputs, model(X)

    closed = {"tensor": randn(3)}

    class Scaled(nn.Linear):
        def forward(self, x):
            y = super().forward(x) * SETTINGS.gain + closed["shift"] + closed["tensor"]
            return y**self.power

    assert in_jax(assert_same(lambda: Scaled(3, 3), program)) == ["(top)"]


def test_caches_get_no_tensor_without_values():
    kinds = {}

    @functools.cache
    def ramp(length):
        return torch.arange(length)

    def forward(self, x):
        return self.layer(x) * ramp(3) * kinds.setdefault("gain", 2)

    def program(model, net):
        ramp.cache_clear()
        kinds.clear()
        return steps(X, count=3)(model, net), ramp(3), dict(kinds)

    assert in_jax(assert_same(around(forward), program)) == ["(top)"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_inside_recompute_in_jax(reentrant, falls_back):
    falls_back("torch.utils.checkpoint")

    def forward(self, x):
        return checkpoint(lambda x: self.tail(x.sin()), self.layer(x), use_reentrant=reentrant)

    def build():
        return around(forward, tail=nn.Sequential(block(), nn.Dropout()))()

    assert in_jax(assert_same(build, steps(X))) == ["layer", "tail"]


def test_lazy_and_sparse_layers(falls_back):
    falls_back("has a hook", "sparse gradients")

    def build():
        net = nn.Sequential(nn.Embedding(5, 3, sparse=True), block())
        return net

    def program(model, net):
        net.append(nn.LazyLinear(2, dtype=torch.float64))
        weighted_sum(model(torch.arange(7) % 5)).backward()
        assert net[0].weight.grad.is_sparse

    assert places(assert_same(build, program)) == {
        "(top)": "torch",
        "0": "torch",
        "1": "JAX",
        "2": "JAX",
    }


def test_padded_positions_of_an_encoder_in_inference(falls_back):
    falls_back("nested tensor")

    def build():
        layer = nn.TransformerEncoderLayer(4, 2, 6, batch_first=True)
        return nn.TransformerEncoder(layer, 1).eval()

    @torch.no_grad()
    def program(model, net):
        is_padding = torch.arange(3) >= torch.tensor([[3], [2]])
        return model(randn(2, 3, 4), src_key_padding_mask=is_padding)

    with pytest.warns(UserWarning, match="nested"):
        assert_same(build, program)


BAD_INPUTS = {
    "width": (around(lambda self, x: self.layer(x) @ x), [X]),
    "one row": (around(lambda self, x: self.layer(x)), [X[:1]]),
    "dtype": (around(lambda self, x: self.layer(x)), [X.float()]),
    "array": (around(lambda self, x: self.layer(x)), [X.numpy()]),
    "argument": (around(lambda self, x: self.layer(x)), [X, X]),
    "label": (
        around(lambda self, x, y: F.cross_entropy(self.layer(x), y)),
        [X, torch.arange(7)],
    ),
    "token": (
        around(lambda self, x, y: self.layer(x) + self.table(y), table=nn.Embedding(5, 3)),
        [X, torch.arange(7) % 5 - 1],
    ),
    "index": (around(lambda self, x, y: self.layer(x)[:, y]), [X, torch.arange(7)]),
    "probability": (around(lambda self, x: F.binary_cross_entropy(self.layer(x), x)), [X]),
    "no entries": (around(lambda self, x: self.layer(x)[x > 9].max()), [X]),
    "matrix": (around(lambda self, x: torch.linalg.cholesky(-self.layer(x)[:3].exp())), [X]),
}


@pytest.mark.parametrize("name", BAD_INPUTS)
def test_bad_input_gets_torchs_error_and_changes_nothing(name):
    build, args = BAD_INPUTS[name]
    with pytest.raises(Exception) as theirs:
        randomized(build())(*args)
    net = randomized(build())
    before = {key: value.clone() for key, value in net.state_dict().items()}
    with pytest.raises(theirs.type) as ours:
        DataParallel(net, [0, 1])(*args)
    assert str(ours.value) == str(theirs.value)
    torch.testing.assert_close(dict(net.state_dict()), before, rtol=0, atol=0)
    assert all("forward" not in vars(module) for module in net.modules())


def test_a_global_cache_of_tensors_is_filled_by_torch(falls_back):
    falls_back("keeps a tensor")
    ramps = {}

    def forward(self, x):
        if 3 not in ramps:
            ramps[3] = torch.arange(3)
        return self.layer(x) * ramps[3]

    def program(model, net):
        ramps.clear()
        return steps(X)(model, net), dict(ramps)

    assert in_jax(assert_same(around(forward), program)) == ["(top)"]


def test_a_global_tensor_that_is_also_an_argument_at_first():
    def program(model, net):
        return model(X), model(2 * X), model(X)

    assert_same(around(lambda self, x: self.layer(x) - X), program)


def test_a_global_that_goes_back_and_forth_compiles_twice(compiled, monkeypatch):
    @torch.no_grad()
    def program(model, net):
        outputs = []
        for step in range(12):
            monkeypatch.setattr(SETTINGS, "gain", 3.0 + step % 2)
            outputs.append(model(X))
        return outputs

    assert_same(around(lambda self, x: self.layer(x) * SETTINGS.gain), program)
    assert compiled.count("jit(_recycling)") == 2


def test_a_selection_by_mask_that_is_reduced():
    def forward(self, x, labels):
        y, known = self.layer(x), labels >= 0
        return y[y > 0].mean(), F.cross_entropy(y[known], labels[known])

    assert_same(around(forward), steps(X, torch.arange(7) % 4 - 1))


def test_noise_on_a_selection_is_torchs(falls_back):
    falls_back("selection")
    assert_same(around(lambda self, x: F.dropout(self.layer(x)[x > 0]).sum()), steps(X))


def test_state_that_an_object_written_in_c_hides(falls_back):
    falls_back("`self.calls` is a array")

    def forward(self, x):
        self.calls[0] += 1
        return self.layer(x) * self.calls[0]

    assert_same(lambda: around(forward, calls=array.array("i", [0]))(), steps(X))
