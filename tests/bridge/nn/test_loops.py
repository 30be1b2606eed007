"""What a training loop does around the model."""

import copy
import gc
import io
import pickle
import threading
import weakref

import jax
import pytest
import torch
import torch.nn.functional as F
from bridge.bridge_support import Lambda, randn, randomized
from bridge.nn.wrapper_support import (
    assert_alike,
    assert_same,
    block,
    in_jax,
    steps,
    torch_operators,
    weighted_sum,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from torch_bridge import ForwardAdaptor
from torch_bridge.nn import DataParallel

X = randn(7, 3)


def two_blocks():
    return nn.Sequential(block(), block())


def noisy():
    return nn.Sequential(block(), nn.Dropout(0.4), block())


def two_heads():
    def forward(self, x):
        features = self.trunk(x)
        return {"main": self.main(features), "aux": self.aux(features)}

    return Lambda(forward, trunk=block(), main=block(), aux=block(), idle=nn.Linear(1, 1))


@settings(max_examples=3)
@given(rows=st.integers(1, 9), devices=st.integers(1, 8))
def test_any_batch_on_any_devices(rows, devices):
    def build():
        return nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3, momentum=None), nn.ReLU(True))

    model = assert_same(
        build, steps(randn(rows, 2, 5, 4)), lambda n: DataParallel(n, range(devices))
    )
    assert in_jax(model) == ["(top)"]


def test_the_work_is_not_torchs_and_spans_the_devices():
    net = randomized(two_blocks())
    before = {id(array) for array in jax.live_arrays()}
    with torch_operators() as operators:
        output = DataParallel(net, [1, 2, 3])(randn(6, 3))
        held = [array for array in jax.live_arrays() if id(array) not in before]
        output.sum().backward()
    assert not {"addmm", "mm", "native_batch_norm", "tanh", "tanh_backward"} & set(operators)
    split = [array for array in held if not array.is_fully_replicated]
    assert split and all({d.id for d in array.devices()} == {1, 2, 3} for array in split)


def test_groups_schedule_clipping_and_accumulation():
    def program(model, net):
        groups = [{"params": net[0].parameters(), "lr": 0.1}, {"params": net[1].parameters()}]
        optimizer = torch.optim.AdamW(groups, 0.01, eps=1e-3)
        scheduler, norms = torch.optim.lr_scheduler.PolynomialLR(optimizer, 4), []
        for step in range(3):
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            for part in range(2):
                labels = torch.arange(7) % 4
                F.cross_entropy(model(randn(7, 3, seed=part)), labels, ignore_index=3).backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
            optimizer.step()
            scheduler.step()
        return norms

    assert_same(two_blocks, program)


def test_an_unused_output_leaves_its_parameters_without_a_gradient():
    model = assert_same(two_heads, lambda model, net: model(X)["main"].square().sum().backward())
    assert model.aux[0].weight.grad is None and model.main[0].weight.grad is not None


def test_an_unused_output_with_an_infinite_slope_makes_no_nan():
    def forward(self, x):
        y = self.layer(x)
        return 2 * y, (y - y.detach()).abs().sqrt()

    assert_same(
        lambda: Lambda(forward, layer=block()), lambda m, _: m(X)[0].square().sum().backward()
    )


def test_freezing_between_forward_calls_and_input_gradients():
    def program(model, net):
        x = X.clone().requires_grad_()
        first = model(x)
        net[0].requires_grad_(False)
        second = model(x)
        net.requires_grad_(False)
        third, constant = model(x), model(X)
        net.requires_grad_(True)
        weighted_sum([first, second, third]).backward()
        return x.grad, constant

    assert_same(two_blocks, program)


def test_retain_graph_and_torchs_error_without_it():
    def program(model, net):
        loss = weighted_sum(model(X))
        loss.backward(retain_graph=True)
        model(2 * X)
        loss.backward()
        with pytest.raises(RuntimeError, match="backward through the graph a second time"):
            loss.backward()

    assert_same(two_blocks, program)


def test_outputs_with_separate_graphs_each_have_a_backward():
    def forward(self, x, y):
        return self.left(x), self.right(y)

    def program(model, net):
        x = X.clone().requires_grad_()
        for output in model(x.exp(), x.sin()):
            weighted_sum(output).backward()
        return x.grad

    assert_same(lambda: Lambda(forward, left=block(), right=block()), program)


def test_one_head_may_be_stepped_before_the_others_backward():
    def program(model, net):
        output = model(X)
        weighted_sum(output["main"]).backward(retain_graph=True)
        torch.optim.SGD(net.main.parameters(), 1).step()
        weighted_sum(output["aux"]).backward()

    assert_same(two_heads, program)


def test_a_step_between_forward_and_backward_is_torchs_error():
    def program(model, net):
        loss = weighted_sum(model(X))
        with torch.no_grad():
            net[1][0].weight.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            torch.autograd.grad(loss, net[0][0].weight)

    assert_same(two_blocks, program)


def test_a_teacher_may_be_updated_before_backward():
    def forward(self, x):
        return self.student(x) * self.teacher(x).detach()

    def program(model, net):
        loss = weighted_sum(model(X))
        with torch.no_grad():
            net.teacher[0].weight.mul_(2)
        loss.backward()

    assert_same(lambda: Lambda(forward, student=block(), teacher=block()), program)


def test_a_gradient_penalty_sees_the_same_dropout_mask():
    def program(model, net):
        x = X.clone().requires_grad_()
        scores = model(x)
        model(-X)  # moves the running statistics
        (slope,) = torch.autograd.grad(scores.sum(), x, create_graph=True)
        slope.norm(dim=1).sub(1).square().mean().backward()
        return slope, x.grad

    model = assert_same(lambda: nn.Sequential(noisy(), nn.Linear(3, 1)), program)
    assert model.module[1].bias.grad is None


def test_a_third_derivative():
    def program(model, net):
        x = X.clone().requires_grad_()
        y = model(x)
        for _ in range(3):
            (y,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return y

    assert_same(lambda: nn.Sequential(nn.Linear(3, 2), nn.Tanh()), program)


def test_one_output_is_differentiated_by_another():
    def forward(self, noise):
        latents = self.mapping(noise)
        return self.synthesis(latents) * noise, latents

    def program(model, net):
        images, latents = model(X)
        latents.retain_grad()
        (slope,) = torch.autograd.grad(weighted_sum(images), latents, create_graph=True)
        (slope.square().sum() + images.sum()).backward()
        images, second = model(X)
        second.retain_grad()
        weighted_sum([images, second]).backward()
        return slope, latents.grad, second.grad

    model = assert_same(lambda: Lambda(forward, mapping=block(), synthesis=block()), program)
    assert in_jax(model) == ["(top)"]


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_without_gradients_and_then_with(context):
    def program(model, net):
        with context():
            outputs = [model(X), model.eval()(X)]
        return outputs, [x.is_inference() for x in outputs], steps(X)(model.train(), net)

    assert_same(two_blocks, program)


def test_autocast_with_a_scaler():
    def program(model, net):
        optimizer, scaler = torch.optim.SGD(net.float().parameters(), 0.1), torch.GradScaler("cpu")
        for scale in (torch.inf, 1):  # the first step is skipped
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16):
                output = model(X.float())
                loss = F.mse_loss(output, torch.ones(7, 3)) * scale
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return output, scaler.get_scale(), model(X.float())

    assert in_jax(assert_same(two_blocks, program, tolerance=0.03)) == ["(top)"]


RANDOM_LAYERS = {
    "dropout": lambda: nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3, inplace=True), nn.Dropout(1)),
    "channels": lambda: nn.Sequential(nn.Conv1d(5, 6, 1), nn.Dropout1d(), nn.AlphaDropout()),
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 6, batch_first=True),
    "recurrent": lambda: nn.LSTM(4, 3, 2, dropout=0.5, bidirectional=True, batch_first=True),
    "noise": lambda: Lambda(
        lambda self, x: (
            self.layer(x + torch.randn_like(x))[torch.randperm(len(x))]
            * x.new_empty(len(x), 1, 1).bernoulli_(0.5)
        ),
        layer=nn.Linear(4, 4),
    ),
}


@pytest.mark.parametrize("name", RANDOM_LAYERS)
def test_random_draws_are_the_bare_modules(name):
    assert in_jax(assert_same(RANDOM_LAYERS[name], steps(randn(4, 5, 4)))) == ["(top)"]


def test_edits_between_calls(monkeypatch):
    monkeypatch.setattr("torch_bridge.nn._part.FREE_COMPILATIONS", 20)

    def forward(self, x):
        return self.layers(x) * self.options["gain"] + self.shift

    def build():
        return Lambda(forward, layers=two_blocks(), options={"gain": 1.0}, shift=randn(3))

    def program(model, net):
        layer = net.layers[0][0]
        edits = [
            lambda: layer.weight.data.clamp_(-0.1, 0.1),
            lambda: setattr(layer.weight, "data", randn(3, 3).t()),
            lambda: setattr(layer, "bias", nn.Parameter(randn(3))),
            lambda: net.layers[0][1].running_var.fill_(3),
            lambda: net.shift.numpy().fill(2),
            lambda: net.layers[0][1].eval(),
            lambda: net.options.update(gain=3.0),
            lambda: setattr(model, "options", {"gain": -1.0}),
            lambda: net.layers.append(nn.ReLU()),
            lambda: net.load_state_dict(randomized(build()).state_dict()),
        ]
        outputs = [model(X)]
        for edit in edits:
            edit()
            outputs.append(model(X))
        return outputs

    assert_same(build, program)


def test_an_averaged_copy_is_independent_and_compiles_nothing(compiled):
    def program(model, net):
        steps(X)(model, net)
        average, before = copy.deepcopy(model), len(compiled)
        steps(X)(model, net)
        with torch.no_grad():
            for mean, parameter in zip(average.parameters(), model.parameters(), strict=True):
                mean.lerp_(parameter, 0.5)
        output = average(X)
        assert len(compiled) == before
        return output, list(average.buffers())

    assert_same(two_blocks, program)


def test_state_dict_and_pickles():
    model = DataParallel(randomized(two_blocks()), [0, 1])
    model(X)
    theirs = nn.DataParallel(two_blocks().double())
    theirs.load_state_dict(model.state_dict(), strict=True)
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    for loaded in (torch.load(file, weights_only=False), pickle.loads(pickle.dumps(model))):
        assert_alike(loaded(X), copy.deepcopy(theirs.module)(X))
        assert loaded.device_ids == [0, 1] and in_jax(loaded) == ["(top)"]


def test_changes_of_dtype_and_layout():
    def program(model, net):
        x, outputs = randn(4, 2, 3, 3), []
        for dtype in (torch.float32, torch.float64):
            model.to(dtype, memory_format=torch.channels_last).zero_grad()
            outputs += steps(x.to(dtype, memory_format=torch.channels_last), count=1)(model, net)
        return outputs

    assert_same(lambda: nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3)), program, None, 1e-4)


def test_forward_adaptor():
    def program(model, net):
        return steps(X)(net.trunk if model is net else model, net)

    class Split(nn.Module):
        def __init__(self):
            super().__init__()
            self.trunk, self.head = block(), block()

        def encode(self, x):
            return self.trunk(x)

    model = assert_same(Split, program, lambda net: DataParallel(ForwardAdaptor(net, "encode")))
    assert in_jax(model) == ["(top)"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_wrapper(reentrant):
    def program(model, net):
        x = X.clone().requires_grad_()
        output = checkpoint(lambda x: model(x).sin(), x, use_reentrant=reentrant)
        weighted_sum(output).backward()
        return output, x.grad

    assert_same(noisy, program)


def test_hooks_on_saved_tensors_and_on_gradients():
    def program(model, net):
        net[0][0].weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
            output = model(X)
        weighted_sum(output).backward()

    assert_same(two_blocks, program)


def test_torch_func_runs_the_bare_module(falls_back):
    falls_back("torch.func")
    model = assert_same(lambda: nn.Linear(3, 2), lambda m, _: torch.func.jacrev(m)(X))
    assert "torch.func" in model.explain()


def test_threads_share_a_wrapper(falls_back):
    falls_back("depends on the values")
    net = randomized(Lambda(lambda self, x: self.layer(x) * x.max().item(), layer=block())).eval()
    model, outputs = DataParallel(net, [0, 1]), {}
    threads = [
        threading.Thread(target=lambda i=i: outputs.update({i: [model(X + i) for _ in range(9)]}))
        for i in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_alike([outputs[i] for i in range(3)], [[net(X + i)] * 9 for i in range(3)])
    assert in_jax(model) == ["layer"]
    assert all("forward" not in vars(module) for module in net.modules())


def test_recycled_memory_is_never_that_of_a_tensor_in_use():
    """Large enough for residuals and gradients to be written over earlier ones."""

    def program(model, net):
        batches, kept = [randn(600, 800, seed=seed) for seed in range(3)], []
        waiting = model(batches[0])
        for x in batches:
            kept.append(output := model(x))
            kept.append(torch.autograd.grad(output.square().mean(), net[0].weight))
            model(x).sum().backward()
        waiting.square().mean().backward()
        return kept

    def build():
        return nn.Sequential(nn.Linear(800, 800), nn.Tanh(), nn.Linear(800, 2))

    assert in_jax(assert_same(build, program)) == ["(top)"]


def test_memory_is_level_without_the_collector():
    model, losses = DataParallel(randomized(two_heads()), [0, 1]), []

    def live_arrays_after(count):
        for step in range(count):
            loss = model(X)["main"].sum()
            if step % 2:  # the other half is dropped without a backward pass
                loss.backward()
                losses.append(loss)
        return len(jax.live_arrays())

    live_arrays_after(2)
    gc.collect()
    gc.disable()
    try:
        assert live_arrays_after(10) == live_arrays_after(200)
    finally:
        gc.enable()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_dropout_after_images_that_had_their_channels_last(dtype):
    def forward(self, x):
        y = F.interpolate(F.max_pool2d(self.first(x.permute(0, 3, 1, 2)), 2), scale_factor=2)
        return F.dropout(self.second(F.pad(F.dropout(y), [1] * 4, "reflect")))

    @torch.no_grad()
    def program(model, net):
        output = model.to(dtype)(randn(3, 5, 5, 2, dtype=dtype))
        return output, output.stride()

    def build():
        return Lambda(forward, first=nn.Conv2d(2, 4, 2), second=nn.Conv2d(4, 3, 2))

    assert_same(build, program, tolerance=1e-5)


def test_weights_that_torch_caches_between_calls(falls_back):
    falls_back("parametrize.cached", "nothing from a batch")

    def program(model, net):
        for _ in range(2):
            with nn.utils.parametrize.cached():
                weighted_sum([model(X), model(2 * X)]).backward()

    def build():
        return nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)), block())

    assert in_jax(assert_same(build, program)) == ["1"]


def test_dropout_after_a_bad_batch_that_was_caught():
    def program(model, net):
        with pytest.raises(IndexError):
            model(X, torch.arange(7))
        return model(X, torch.arange(7) % 3)

    def forward(self, x, labels):
        return F.dropout(F.cross_entropy(self.layer(x), labels, reduction="none"))

    assert_same(
        lambda: Lambda(forward, layer=nn.Sequential(nn.Linear(3, 3), nn.Dropout())), program
    )


def test_vectorized_jacobians_and_hessians():
    def program(model, net):
        first = torch.autograd.functional.jacobian(model, X[:2], vectorize=True)
        return first, torch.autograd.functional.hessian(
            lambda x: model(x).sum(), X[:2], vectorize=True
        )

    assert_same(lambda: nn.Sequential(nn.Linear(3, 2), nn.Tanh()), program)


@pytest.mark.parametrize("is_declined", [False, True])
def test_no_capture_keeps_its_batch(is_declined, falls_back):
    def forward(self, x):
        self.turned = self.layer[0].weight.t()
        return self.layer(x) * (x.max().item() if is_declined else 1)

    falls_back(*["depends on the values"] * is_declined)
    model, x = DataParallel(randomized(Lambda(forward, layer=block()))), X.clone()
    batch = weakref.ref(x)
    model(x)
    del x
    gc.collect()
    assert batch() is None
