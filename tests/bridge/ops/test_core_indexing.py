import jax.numpy as jnp
import pytest
import torch
from bridge.op_harness import Call, Calls, assert_like_torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_bridge

X = torch.randn(3, 4, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def assigned(x, where, value):
    x[where] = value
    return x


def run_converted(function, x):
    model = torch_bridge.convert(Calls([Call(function, (x,))]))
    return model([[jnp.asarray(x.numpy())]])[0][0]


def test_advanced_indexing(x64):
    functions = {
        "negative": lambda x, i: x[i],
        "adjacent": lambda x, i: x[:, i, i],
        "separated": lambda x, i: x[i, :, i],
        "broadcast": lambda x, i: x[i[:, None], i],
        "0-d": lambda x, i: x[i[0]],
        "one per row": lambda x, i: x[torch.arange(3), i],
        "empty": lambda x, i: x[:, i[:0]],
        "smaller gather": lambda x, i: x.gather(2, i.abs().expand(2, 2, 3)),
    }
    assert_like_torch(functions, X, torch.tensor([-1, 0, -1]))


def test_assignment_under_a_mask(x64):
    fixed = torch.tensor([True, False, True, True])
    functions = {
        "scalar": lambda x, m: assigned(x, x > 0, 2.0),
        "0-d": lambda x, m: assigned(x, x > 0, x.sum()),
        "rows": lambda x, m: assigned(x, x[..., 0] > 0, x[0, 0] * 2),
        "inner axis": lambda x, m: assigned(x, (slice(None), m), 0.0),
        "last axes": lambda x, m: assigned(x, (..., x[0] > 0), x[:, 0, :1] * 2),
        "one value each": lambda x, m: assigned(x, (slice(None), m), x[:, :3] * 2),
        "accumulate": lambda x, m: x.index_put((x > 0,), x.mean(), accumulate=True),
        "masked_scatter": lambda x, m: x.masked_scatter(x > 0, x * 3),
    }
    assert_like_torch(functions, X, fixed)


def test_repeated_indices(x64):
    def reduced(x, i, reduce, include_self):
        index = i[:, None, None].expand(3, 4, 5)
        return x.scatter_reduce(0, index, (x * 2).round(), reduce, include_self=include_self)

    functions = {
        "put": lambda x, i: assigned(x, i, x[0] * 2),
        "accumulate": lambda x, i: x.index_put((i,), x * 2, accumulate=True),
        "index_add": lambda x, i: x.index_add(0, i, x, alpha=3),
        "index_fill": lambda x, i: x.index_fill(0, i, x.sum()),
    } | {
        f"{reduce} {include_self}": lambda x, i, r=reduce, s=include_self: reduced(x, i, r, s)
        for reduce in ("sum", "prod", "mean", "amax")
        for include_self in (True, False)
    }
    assert_like_torch(functions, X, torch.tensor([2, 0, 2]))


BOUNDS = st.none() | st.integers(-6, 6)
SLICES = st.builds(slice, BOUNDS, BOUNDS, st.integers(1, 3))


@settings(max_examples=6)
@given(st.tuples(SLICES | st.integers(-3, 2), SLICES, SLICES))
def test_reading_and_writing_slices(where):
    assert_like_torch(lambda x: [x[where] * 1, assigned(x, where, x[where].sin())], X.float())


def test_writing_through_views(x64):
    views = {
        "transpose": lambda x: x.transpose(0, 2)[1],
        "diagonal": lambda x: x.diagonal(-1, 2, 1),
        "chunk": lambda x: x.chunk(2, -1)[1],
        "unbind": lambda x: x.unbind(1)[2],
    }
    functions = {name: lambda x, v=view: [v(x).mul_(3) + 0, x] for name, view in views.items()}
    assert_like_torch(functions, X)


def test_as_strided_follows_torchs_memory(x64):
    functions = {
        "windows in each row": lambda x: x.as_strided((3, 6, 4), (20, 3, 1)),
        "across rows": lambda x: x.as_strided((3, 30), (10, 1)),
        "transposed": lambda x: (x.transpose(0, 2) * 2).as_strided((4, 4), (5, 2), 1),
        "offset": lambda x: x[1].as_strided((3, 3), (2, 4)),
    }
    assert_like_torch(functions, X)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x[0].as_strided((30,), (1,)), "outside its input"),
        (lambda x: assigned(x, (x[:, 0, 0] > 0, x[0, 0, :1].long()), 1.0), "boolean mask"),
    ],
)
def test_what_cannot_be_lowered_is_refused(function, reason):
    with pytest.raises(torch_bridge.UnsupportedOpError, match=reason):
        run_converted(function, X.float())
