"""Promotion, kinks and integer limits: what random floating-point samples never meet."""

import operator
import sys

import pytest
import torch
import torch.nn.functional as F
from bridge.op_harness import assert_like_torch
from hypothesis import given, settings
from hypothesis import strategies as st

DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int64]
DTYPES += [torch.bfloat16, torch.float16, torch.float32, torch.float64]
BINARY = [operator.add, operator.mul, operator.truediv, operator.lt, operator.eq]


def doubles(*values):
    return torch.tensor(values, dtype=torch.float64)


@settings(max_examples=6)
@given(st.sampled_from(DTYPES), st.sampled_from(DTYPES))
def test_operands_are_promoted_as_in_torch(first, second):
    x, y = torch.tensor([1.5, 0.0, 3.25]).to(first), torch.tensor([1.25, 2.0, 3.25]).to(second)

    def combine(x, y):
        return [op(x, other) for op in BINARY for other in (y, y[0], True, 3, 1.5)]

    assert_like_torch(combine, x, y)


def test_scalars_are_compared_in_the_tensors_precision(x64):
    functions = {
        "python float": lambda x, n: x == 0.1,
        "0-d double": lambda x, n: x == torch.tensor(0.1, dtype=torch.float64),
        "integer and float": lambda x, n: n >= 1.5,
        "clamp promotes": lambda x, n: n.clamp(min=1.5),
        "where promotes": lambda x, n: torch.where(n > 1, n, 0.5),
        "cat promotes": lambda x, n: torch.cat([x, n]),
    }
    assert_like_torch(functions, torch.tensor([0.1, 0.2]), torch.tensor([1, 2]))


def test_half_precision_is_computed_in_float32():
    functions = {
        "large factor": lambda x: x.detach() / 300 * 1e-4 * 1e5,
        "mean": lambda x: x.mean(),
        "norm": lambda x: x.norm(),
        "variance": lambda x: x.var(),
    }
    assert_like_torch(functions, torch.linspace(290, 310, 1000).half())


def test_half_precision_gradients_of_broadcasts_are_summed_in_float32():
    functions = {
        "expand": lambda x, many: x.expand(2000),
        "repeat": lambda x, many: x.repeat(2000),
        "where": lambda x, many: torch.where(many > 0, many, x),
        "clamp": lambda x, many: many.clamp(min=x),
        "copy": lambda x, many: many.copy_(x),
    }
    assert_like_torch(functions, torch.ones(1).half(), torch.zeros(2000).half())


def test_gradients_at_kinks_and_ties(x64):
    functions = {
        "abs": lambda x, y: x.abs(),
        "clamp": lambda x, y: x.clamp(0, 1),
        "clamp to a point": lambda x, y: x.clamp(1, 1),
        "clamp with crossed bounds": lambda x, y: x.clamp(1, 0),
        "clamp_min": lambda x, y: x.clamp_min(0),
        "clamp_max by tensor": lambda x, y: x.clamp_max(y),
        "clamp by tensor": lambda x, y: x.clamp(min=y),
        "clamp between tensors": lambda x, y: x.clamp(y, y + 1),
        "clamp between equal tensors": lambda x, y: x.clamp(y, y.detach()),
        "clamp between crossed tensors": lambda x, y: x.clamp(y, y - 1),
        "maximum": torch.maximum,
        "fmin": torch.fmin,
        "atan2": torch.atan2,
        "copysign": torch.copysign,
        "pow": lambda x, y: x.abs() ** y.abs(),
        "pow by zero": lambda x, y: x**0,
        "pow by a fraction": lambda x, y: x.abs() ** 1.5,
        "power of zero": lambda x, y: 0 ** y.abs(),
        "xlogy": lambda x, y: torch.xlogy(x, y.abs() + 1),
        "sinc": lambda x, y: x.sinc(),
        "angle": lambda x, y: torch.complex(x, y).angle(),
        "complex abs": lambda x, y: torch.complex(x, y).abs(),
    }
    assert_like_torch(functions, doubles(0, 0, 1, 1, -1, 2, 2), doubles(0, 1, 1, 0, -1, -1, 2))


def test_infinities_and_nan(x64):
    values = doubles(float("nan"), float("inf"), -float("inf"), 0.0, -0.0, 1.0, -2.5)
    unary = "abs sign round trunc frac log2 exp2 sigmoid nan_to_num isinf signbit digamma logit"
    binary = "maximum fmax floor_divide remainder fmod pow atan2 logaddexp copysign xlogy hypot"
    functions = {
        name: lambda x, name=name: getattr(torch, name)(x.detach()) for name in unary.split()
    } | {
        name: lambda x, name=name: getattr(torch, name)(x.detach()[:, None], x.detach())
        for name in binary.split()
    }
    assert_like_torch(functions, values)


def test_integer_arithmetic():
    functions = {
        "true division": lambda x, y: x / y,
        "floor": lambda x, y: x // y,
        "trunc": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
        "remainder": lambda x, y: x % y,
        "fmod": torch.fmod,
        "power": lambda x, y: x**y,
        "large exponent": lambda x, y: x.sign() ** (y * 64),
        "narrow sum": lambda x, y: (x * 14).to(torch.int8).abs().sum(),
        "mean": lambda x, y: x.mean(dtype=torch.float32),
        "root": lambda x, y: x.abs().sqrt(),
        "wrapping cast": lambda x, y: (x * 1.5).to(torch.uint8),
    }
    assert_like_torch(functions, torch.tensor([7, -7, 7, -1, 0]), torch.tensor([2, 2, -2, -3, 3]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_whole_quotients_and_logarithms_survive_optimization(x64, dtype):
    functions = {
        "quotient": lambda n: [(n * k / k).long() for k in (41, 49, 107)],
        "trunc": lambda n: torch.div(n * 49, 49, rounding_mode="trunc"),
        "log2": lambda n: (2**n).log2().floor().long(),
        "exp2": lambda n: n.exp2().long(),
        "log10": lambda n: (10 ** n.clamp(max=9)).log10().long(),
    }
    assert_like_torch(functions, torch.arange(1, 31, dtype=dtype), optimize=True)


class Apply(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_large_constants_that_need_no_int64():
    functions = {
        "slice": lambda x: x[1 : sys.maxsize],
        "float": lambda x: x.float() * 2**40,
        "quotient": lambda x: x / 2**40,
    }
    assert_like_torch(functions, torch.arange(3))


def test_large_constants_with_x64(x64):
    assert_like_torch(lambda x: x * 2**40 + (2**60 + 1), torch.arange(3))


def test_targets_that_are_masked_after_the_loss_need_not_be_finite():
    functions = {
        "abs": lambda x, y: (x - y).abs()[:5],
        "l1": lambda x, y: F.l1_loss(x, y, reduction="none")[:5],
        "huber": lambda x, y: F.huber_loss(x, y, reduction="none", delta=2.0)[:5],
        "smooth l1": lambda x, y: F.smooth_l1_loss(x, y, reduction="none")[:5],
    }
    target = torch.tensor([0, 0.5, 1, -2, 3, torch.inf, torch.nan])
    assert_like_torch(functions, torch.zeros(7), target)
