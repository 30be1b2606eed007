"""Code in `forward` sees the devices that its tensors have. The bare module is the reference."""

import pickle

import jax
import optax
import pytest
import torch
import torch.nn.functional as F
from gpu.support import GPUS
from torch import nn

import jaxsync
import torch_bridge
from torch_bridge._base import jax_dtype
from torch_bridge.nn import DataParallel

# Torch says this when its own backward pass is the first to use cuBLAS in its thread.
pytestmark = pytest.mark.filterwarnings("ignore:Attempting to run cuBLAS")


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layer = function, nn.Linear(4, 4)
        self.on_cpu, self.on_gpu = torch.ones(4), torch.ones(4, device="cuda")

    def forward(self, x):
        return self.function(self, x)


def outline(result):
    return jax.tree.map(lambda x: (x.device, x.dtype, x.shape) if torch.is_tensor(x) else x, result)


def where_things_are(self, x):
    with torch.cuda.device(x.device):
        y = self.layer(x) + torch.ones(4, device="cuda") * torch.tensor(2.0)
    tensors = [
        *(x, y, self.layer.weight, self.on_cpu, self.on_gpu, y.cpu(), y.cpu().type_as(x)),
        *(torch.ones(4).copy_(y[0]), x.new_tensor([1]), torch.tensor([x[0, 0], 1.0])),
        *(y[torch.tensor([0])], torch.arange(3, device=x.device), y.cpu().cuda()),
    ]
    return y, [f"{t.device} {t.is_cuda} {t.get_device()} {t.type()}" for t in tensors]


def under_autocast(self, x):
    state = torch.is_autocast_enabled(), str(torch.get_autocast_dtype("cuda"))
    y = self.layer(x)
    with torch.autocast(x.device.type, enabled=False):
        guarded = self.layer(x)
    with torch.autocast(x.device.type, torch.bfloat16):
        asked = x @ x
    return y, y.softmax(1), y.square(), x.cpu() @ self.on_cpu, guarded, asked, state


def stores_and_returns(self, x):
    self.device, self.kept = x.device, self.layer(x).cpu()
    return self.kept, self.kept.sum().to(GPUS - 1)


def in_jax(net, x):
    model = DataParallel(net)
    result = model(x)
    assert str(model.explain()).startswith("All of Net ran in JAX")
    return result


@pytest.mark.parametrize("function", [where_things_are, under_autocast, stores_and_returns])
def test_the_wrapper_shows_forward_what_torch_would(function):
    x, seen = torch.ones(4, 4).cuda(), []
    for call in (Net.__call__, in_jax):
        net = Net(function).cuda()
        with torch.autocast("cuda", enabled=function is under_autocast):
            result = call(net, x)
        result[0].sum().backward()
        stored = [getattr(net, name, None) for name in ("device", "kept")]
        seen.append(outline([result, stored, net.layer.weight.grad]))
    assert seen[0] == seen[1]


@pytest.mark.parametrize(
    "noise",
    [
        lambda x: torch.randn(4).to(x.device),
        lambda x: torch.randn(4, device=x.device) + torch.empty(4).normal_().cuda(),
        lambda x: F.dropout(x.cpu()).cuda() + F.dropout(x),
    ],
)
def test_each_draw_moves_the_generator_of_its_device(noise):
    net, x = Net(lambda self, x: self.layer(x) + noise(x)).cuda(), torch.ones(4, 4).cuda()
    states = []
    for call in (Net.__call__, in_jax):
        torch.manual_seed(0)
        call(net, x)
        states.append([torch.get_rng_state().tolist(), torch.cuda.get_rng_state().tolist()])
    assert states[0] == states[1]


def test_mixed_devices_get_torchs_error():
    net = Net(lambda self, x: self.layer(x) + self.on_cpu).cuda()
    with pytest.raises(RuntimeError, match="same device"):
        DataParallel(net)(torch.ones(4, 4).cuda())


def test_a_converted_module_is_where_its_source_was():
    net, x = Net(where_things_are).cuda(), torch.ones(4, 4).cuda()
    model = pickle.loads(pickle.dumps(torch_bridge.convert(net)))
    assert model(x)[1] == net(x)[1]

    @torch_bridge.function
    def loss_fn(model, batch):
        y, places = model(batch)
        assert places == expected
        return y[y > 0].mean()

    expected = net(x)[1]
    jaxsync.Trainer(net, optax.sgd(0.1), loss_fn).step(x.cpu())


def test_a_converted_module_has_cudas_dtypes():
    net, x = Net(under_autocast).cuda(), torch.ones(4, 4).cuda()
    with torch.autocast("cuda"):
        *expected, state = net(x)
    with torch_bridge.autocast(torch.float16):
        *found, seen = torch_bridge.convert(net)(x)
    del expected[3], found[3]  # its switch is one for both device types
    assert ([y.dtype for y in found], seen) == ([jax_dtype(y.dtype) for y in expected], state)
