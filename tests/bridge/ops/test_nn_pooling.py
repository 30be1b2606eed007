import jax
import numpy as np
import pytest
import torch
from bridge.nn_harness import Call, assert_matches_torch, constant, quick_jit, randint, randn
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

import torch_bridge

pytestmark = pytest.mark.usefixtures("x64")


def tied(*shape):
    """Few distinct values, so that most windows have several maxima."""
    return randint(3, *shape).double()


@settings(max_examples=8)
@given(st.data())
def test_any_window(data):
    size = data.draw(st.integers(1, 5))
    stride, padding = data.draw(st.integers(1, 4)), data.draw(st.integers(0, size // 2))
    dilation, ceil_mode = data.draw(st.integers(1, 2)), data.draw(st.booleans())

    def pools(x):
        return {
            "max": F.max_pool1d(x, size, stride, padding, dilation, ceil_mode),
            "average": F.avg_pool1d(x, size, stride, padding, ceil_mode),
            "average of real values": F.avg_pool1d(x, size, stride, padding, ceil_mode, False),
        }

    assert_matches_torch(pools, tied(2, 2, data.draw(st.integers(9, 14))))


@pytest.mark.parametrize("return_indices", [False, True])
def test_the_first_maximum_takes_the_gradient(return_indices):
    def pools(x):
        return (
            F.max_pool2d(x, 3, 2, 1, return_indices=return_indices),
            F.max_pool2d(x, (2, 3), (3, 2), 1, (2, 1), True, return_indices=return_indices),
            F.max_pool3d(x, 2, ceil_mode=True, return_indices=return_indices),
        )

    assert_matches_torch(pools, tied(2, 3, 8, 7))


def test_padding_never_wins_and_nan_always_does():
    x = torch.full((1, 2, 4, 4), -torch.inf, dtype=torch.float64)
    x[0, 1, 2, 1] = torch.nan
    assert_matches_torch(lambda x: F.max_pool2d(x, 3, 2, 1), x)


def test_wide_windows():
    def pools(x):
        return F.max_pool1d(x, 40), F.max_pool1d(x, 19, 3, 9), F.avg_pool1d(x, 19, 3, 9, True)

    assert_matches_torch(pools, tied(2, 2, 40))


def test_average_pool_divisors():
    def pools(x):
        return (
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, (3, 2), 2, 1, ceil_mode=True, count_include_pad=False),
            F.avg_pool3d(x, 2, ceil_mode=True, divisor_override=5),
            F.lp_pool2d(x, 2, 3, 2),
        )

    assert_matches_torch(pools, randn(2, 3, 8, 7))


def test_adaptive_pools_that_do_not_divide():
    def pools(x):
        return (
            F.adaptive_avg_pool2d(x, (3, 9)),
            F.adaptive_avg_pool2d(x, 1),
            F.adaptive_avg_pool3d(x, (2, 4, None)),
            F.adaptive_max_pool2d(x, (3, 9), return_indices=True),
            F.adaptive_max_pool1d(x[0], 1),
        )

    assert_matches_torch(pools, tied(2, 3, 8, 7))


def test_fractional_max_pool():
    def pools(x, samples):
        return (
            F.fractional_max_pool2d(x[:, :, 0], 2, (4, 3), None, True, samples[..., :2]),
            F.fractional_max_pool3d(x, 2, (2, 5, 4), None, True, samples),
        )

    assert_matches_torch(pools, randn(1, 3, 4, 9, 8), constant(randn(1, 3, 3).sigmoid()))


def test_unpool_of_overlapping_windows():
    def round_trip(x):
        return F.max_unpool2d(*F.max_pool2d(x, 3, 2, 1, return_indices=True), 3, 2, 1)

    assert_matches_torch(round_trip, randn(2, 3, 7, 7))


def test_max_pool_has_forward_mode_and_second_derivatives():
    module = Call(lambda x: (F.max_pool2d(x, 3, 2, 1) ** 3).sum())
    x, direction = tied(1, 2, 5, 5), randn(1, 2, 5, 5)
    _, expected = torch.autograd.functional.hvp(module, x, direction)
    model = torch_bridge.convert(module)
    product = quick_jit(lambda x, v: jax.jvp(jax.grad(model.__call__), (x,), (v,))[1])
    np.testing.assert_allclose(product(x.numpy(), direction.numpy()), expected, atol=1e-10)
