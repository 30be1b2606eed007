"""Ordinary loops around the wrapper, on GPUs."""

import gc
import logging

import pytest
import torch
import torch.nn.functional as F
from gpu.support import (
    GPUS,
    assert_alike,
    assert_in_jax,
    assert_like_the_bare_module,
    mlp,
    needs_two_gpus,
)
from torch import nn

from torch_bridge.nn import DataParallel


def trained(model, rows=(8, 8, 5)):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for count in rows:
        optimizer.zero_grad()
        loss = F.cross_entropy(
            model(torch.randn(count, 3).cuda()), (torch.arange(count) % 3).cuda()
        )
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        return [loss, model.eval()(torch.randn(8, 3).cuda()) + torch.ones(3).cuda()]


def test_a_loop_that_moves_each_batch():
    assert_in_jax(assert_like_the_bare_module(mlp(), trained))


def test_a_loop_on_a_stream_of_its_own():
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        assert_in_jax(assert_like_the_bare_module(mlp(), trained))
        assert torch.cuda.current_stream() == stream


@needs_two_gpus
@pytest.mark.parametrize("ids", [[1], [1, 0]])
def test_a_loop_on_another_gpu(ids):
    with torch.cuda.device(1):
        assert_in_jax(assert_like_the_bare_module(mlp(), trained, lambda x: DataParallel(x, ids)))
        assert torch.cuda.current_device() == 1


VIEWS = {
    "offset": lambda x: x[1:9, :3],
    "dense at an offset": lambda x: x.flatten()[1:25].view(8, 3),
    "strided": lambda x: x[::2, ::2],
    "transposed": lambda x: x.view(12, 8)[1:4].T,
    "expanded": lambda x: x[1, 1].expand(8, 3),
    "negated": lambda x: torch.complex(x, x)[:8, :3].conj().imag,
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_view_is_an_input(view):
    def loop(model):
        x = view(torch.randn(16, 6).cuda())
        with torch.no_grad():
            return [model.eval()(x)]

    assert_in_jax(assert_like_the_bare_module(mlp(), loop))


def test_weights_may_be_views_of_one_buffer():
    def flattened(net):
        nn.utils.vector_to_parameters(
            nn.utils.parameters_to_vector(net.parameters()), net.parameters()
        )
        return DataParallel(net)

    assert_in_jax(assert_like_the_bare_module(mlp(), trained, flattened))


class TwoLosses(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x):
        y = self.net(x)
        return y.square().mean(), y.abs().mean(), y[:, :0]


def joined_outputs(model):
    a, b = torch.randn(2, 6, 3).cuda()
    torch.cat([model(a), model(b)]).square().sum().backward()
    return []


def weighted_losses(model):
    *losses, empty = model(torch.randn(6, 3).cuda())
    (torch.stack(losses) * torch.tensor([1.0, 0.5]).cuda()).sum().backward()
    return [*losses, empty]


def gradient_penalty(model):
    x = torch.randn(7, 3).cuda()[1:].requires_grad_()
    (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    slope.square().sum().backward()
    return [slope, x.grad]


@pytest.mark.parametrize(
    ("make", "loop"), [(mlp, joined_outputs), (TwoLosses, weighted_losses), (mlp, gradient_penalty)]
)
def test_any_view_is_a_gradient(make, loop):
    assert_in_jax(assert_like_the_bare_module(make(), loop, rtol=1e-4, atol=1e-4))


def test_every_dtype_crosses():
    class Mixed(nn.Linear):
        def forward(self, x, *others):
            return super().forward(x), *(other + other for other in others)

    def loop(model):
        dtypes = torch.bool, torch.uint8, torch.int64, torch.half, torch.double, torch.complex64
        others = [torch.ones(4, 3, dtype=dtype).cuda() for dtype in dtypes]
        return model(torch.ones(4, 3).cuda(), *others, torch.tensor(2.0).cuda())

    assert_in_jax(assert_like_the_bare_module(Mixed(3, 2), loop))


def test_with_one_gpu_the_module_is_moved_there():
    model = DataParallel(mlp(), [GPUS - 1])
    assert model(torch.ones(4, 3)).device == model.module[0].weight.device
    assert model.module[0].weight.get_device() == GPUS - 1
    assert_in_jax(model)


@needs_two_gpus
def test_a_module_on_the_cpu_stays_there_with_several_gpus():
    model, x = DataParallel(mlp()), torch.randn(8, 3)
    model(x).square().sum().backward()
    (net := mlp())(x).square().sum().backward()
    assert_alike(*([p.grad for p in m.parameters()] for m in (model, net)), rtol=1e-4, atol=1e-4)
    assert_in_jax(model)


@needs_two_gpus
def test_outputs_go_to_the_output_device():
    assert DataParallel(mlp().cuda(), output_device=1)(torch.ones(4, 3)).get_device() == 1


class TorchsScatter(DataParallel):
    scatter = nn.DataParallel.scatter


class OwnBatches(DataParallel):
    def scatter(self, inputs, kwargs, device_ids):
        shares = zip(inputs[0].chunk(len(device_ids)), device_ids, strict=True)
        return [(x.cuda(gpu),) for x, gpu in shares][::-1], [{} for _ in device_ids]

    def gather(self, outputs, output_device):
        return super().gather(outputs[::-1], output_device)


class TorchsSteps(DataParallel):
    scatter, replicate, gather = (
        getattr(nn.DataParallel, x) for x in ("scatter", "replicate", "gather")
    )


@needs_two_gpus
@pytest.mark.parametrize("wrapper", [TorchsScatter, OwnBatches, TorchsSteps])
def test_a_subclass_may_put_each_share_on_its_gpu(wrapper):
    def loop(model):
        return trained(model, rows=(8, 8))

    assert_like_the_bare_module(mlp(), loop, lambda net: wrapper(net, [0, 1]), rtol=1e-4, atol=1e-4)


class Printing(TwoLosses):
    def forward(self, x):
        print(end="")
        return self.net(x) + torch.ones(3).cuda()


@needs_two_gpus
def test_a_fallback_says_that_the_batch_is_on_one_gpu(caplog):
    with caplog.at_level(logging.WARNING, "jaxsync"):
        model = assert_like_the_bare_module(Printing(), trained)
    for text in (caplog.text, str(model.explain())):
        assert "100% of its parameters ran in JAX" in text
        assert "the whole batch on one GPU, cuda:0" in text


@needs_two_gpus
def test_dropping_a_wrapper_keeps_the_current_gpu():
    model = DataParallel(nn.Linear(3, 7).cuda())
    loss = model(torch.ones(4, 3)).sum()
    loss.backward()
    del model, loss
    assert torch.cuda.current_device() == 0
    gc.collect()
    assert torch.cuda.current_device() == 0
