"""The way that tensors take to an accelerator, here to CPU devices, where values can be seen."""

import jax
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from torch_bridge._base import jax_dtype
from torch_bridge.nn import DataParallel
from torch_bridge.nn._execute import executable
from torch_bridge.nn._execute.packing import unpacked
from torch_bridge.nn._execute.transfers import Transfers

shapes = st.lists(st.sampled_from([0, 1, 2, 6]), max_size=3)
dtypes = st.sampled_from([torch.float32, torch.int32, torch.bool])


@given(
    kinds=st.lists(st.tuples(shapes, dtypes), min_size=1, max_size=6),
    devices=st.integers(1, 4),
    axis=st.integers(0, 1),
    weights=st.integers(0, 1),
)
def test_tensors_come_out_as_they_went_in(kinds, devices, axis, weights):
    torch.manual_seed(0)
    tensors = [torch.randint(-2, 3, [*shape, 2]).to(dtype)[..., 1] for shape, dtype in kinds]
    transfers = Transfers(tuple(jax.devices()[:devices]), axis, rows=6)
    packed = transfers.send(tensors, weights)
    assert len(packed.buffers) <= 2 * len({dtype for _, dtype in kinds})
    types = [jax.ShapeDtypeStruct(x.shape, jax_dtype(x.dtype)) for x in tensors]
    assert transfers.types(types, weights).groups == packed.groups
    for array, tensor in zip(jax.jit(unpacked)(packed), tensors, strict=True):
        np.testing.assert_array_equal(array, tensor.numpy(), strict=True)


@pytest.mark.parametrize("rows", [6, 5])
def test_a_packed_step_equals_the_bare_modules(monkeypatch, rows):
    def step(wrap):
        torch.manual_seed(0)
        layers = nn.Linear(3, 11), nn.BatchNorm1d(11), nn.Dropout(), nn.Tanh(), nn.Linear(11, 2)
        model, x = wrap(nn.Sequential(*layers).double()), torch.randn(rows, 3).double()
        y = model(x.requires_grad_())
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        (y.sum() + slope.square().sum()).backward()
        return model, [y, x.grad, *(p.grad for p in model.parameters()), *model.buffers()]

    made = []
    monkeypatch.setattr(executable, "transfers_for", lambda *a: made.append(a) or Transfers(*a))
    model, found = step(lambda net: DataParallel(net, [0, 1, 2]))
    assert made and str(model.explain()).startswith("All of Sequential ran in JAX")
    torch.testing.assert_close(found, step(lambda net: net)[1])


def test_an_output_may_be_empty():
    class Cut(nn.Linear):
        def forward(self, x):
            return super().forward(x)[:, :0]

    assert DataParallel(Cut(3, 2), [0, 1])(torch.ones(5, 3)).shape == (5, 0)
