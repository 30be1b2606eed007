import torch
from bridge.op_harness import assert_like_torch

TIES = torch.tensor([[1.0, 3.0, 3.0, 0.0], [0.0, 0.0, 0.0, 0.0], [2.0, 2.0, -1.0, 3.0]]).double()


def test_gradients_at_ties_and_zeros(x64):
    functions = {
        "max": lambda x: x.max(),
        "amax": lambda x: x.amax(1),
        "max with index": lambda x: x.max(1),
        "min with index": lambda x: x.min(-1, keepdim=True),
        "aminmax": lambda x: x.aminmax(dim=1),
        "cummax": lambda x: x.cummax(1),
        "cummin": lambda x: x.cummin(0),
        "median": lambda x: x.median(),
        "sort": lambda x: x.sort(dim=1, descending=True, stable=True),
        "mode": lambda x: x.mode(1),
        "prod": lambda x: x.prod(1),
        "cumprod": lambda x: x.cumprod(0),
        "std": lambda x: x.std(1),
        "norms": lambda x: [x.norm(p, 1) for p in (0, 0.5, 1, 2, 3, float("inf"))],
        "normalize": lambda x: torch.nn.functional.normalize(x, eps=1e-3),
        "cdist": lambda x: torch.cdist(x, x),
    }
    assert_like_torch(functions, TIES)


def test_nan_is_the_largest_value(x64):
    functions = {
        "max": lambda x: x.detach().max(0),
        "argmin": lambda x: x.argmin(),
        "sort": lambda x: x.sort(),
        "descending": lambda x: x.sort(descending=True),
        "topk": lambda x: [x.topk(2), (-x).topk(2), x.topk(2, largest=False)],
        "cummax": lambda x: x.cummax(0),
        "medians": lambda x: [x.median(0), x.nanmedian(0), x.detach().median()],
    }
    assert_like_torch(functions, torch.tensor([1.0, -2.0, float("nan"), 4.0]).double())


def test_scalar_and_empty_tensors(x64):
    names = ["sum", "mean", "prod", "any", "all", "cumsum", "logsumexp"]
    functions = {
        name: lambda scalar, empty, name=name: [
            getattr(x, name)(dim) for x in (scalar, empty) for dim in (0, -1)
        ]
        for name in names
    }
    functions["order"] = lambda x, _: [x.max(0), x.sort(), x.topk(1), x.argmax(), x.median(0)]
    assert_like_torch(functions, torch.tensor(2.0).double(), torch.zeros(0, 3).double())


def test_variance_with_a_large_mean():
    noise = torch.randn(4, 500, generator=torch.Generator().manual_seed(0))
    assert_like_torch(lambda x: x.var(1), noise + 1e3)
