"""`deep_detach` and `deep_chunk`, and what all three tree functions share."""

import dataclasses
import subprocess
import sys
from collections import OrderedDict, defaultdict, namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx, struct
from hypothesis import given
from hypothesis import strategies as st

from jaxsync import deep_chunk, deep_detach, deep_to

Pair = namedtuple("Pair", "first second")
BACKENDS = {"numpy": np.asarray, "jax": jnp.asarray, "torch": torch.tensor}
FUNCTIONS = {
    "to": lambda tree: deep_to(tree, jnp.float16),
    "detach": deep_detach,
    "chunk": lambda tree: deep_chunk(tree, 1)[0],
}


@dataclasses.dataclass(frozen=True)
class Sample:
    value: object
    name: str = "sample"


@struct.dataclass
class Registered:
    value: object
    name: str = struct.field(pytree_node=False, default="registered")


@pytest.mark.parametrize("function", FUNCTIONS)
def test_container_types_and_key_order_survive(function):
    x = np.ones(2, np.float32)
    tree = {
        "z": Pair(x, [x, None, "text", 3]),
        "a": OrderedDict(b=Sample(x), a=Registered(x)),
        7: defaultdict(list, y=(x,), b=()),
    }
    out = FUNCTIONS[function](tree)
    assert list(out) == ["z", "a", 7]
    assert type(out["z"]) is Pair and out["z"].second[1:] == [None, "text", 3]
    assert type(out["a"]) is OrderedDict and list(out["a"]) == ["b", "a"]
    assert type(out["a"]["b"]) is Sample and type(out["a"]["a"]) is Registered
    assert list(out[7]) == ["y", "b"] and out[7].default_factory is list
    for leaf in (out["z"].first, out["a"]["b"].value, out["a"]["a"].value, out[7]["y"][0]):
        assert leaf.tolist() == [1, 1]
        assert leaf.dtype == (np.float16 if function == "to" else np.float32)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_cycles_and_deep_nesting_are_refused(function):
    cyclic = {"x": []}
    cyclic["x"].append(cyclic)
    with pytest.raises(ValueError, match=r"input\['x'\]\[0\].*contains itself"):
        FUNCTIONS[function](cyclic)
    deep = []
    for _ in range(5000):
        deep = [deep]
    with pytest.raises(ValueError, match="levels deep"):
        FUNCTIONS[function](deep)


def test_all_three_work_without_torch():
    program = """
import sys
sys.modules["torch"] = None
import numpy as np, jaxsync
tree = jaxsync.deep_detach(jaxsync.deep_to({"x": np.arange(3)}, "cpu", np.float16))
print([part["x"].tolist() for part in jaxsync.deep_chunk(tree, 2)])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.strip() == "[[0.0, 1.0], [2.0]]", done.stderr


def test_detach_stops_gradients_under_jit():
    def loss(x):
        return (x * deep_detach({"a": [Sample(x)], "key": jax.random.key(0)})["a"][0].value).sum()

    assert jax.jit(jax.grad(loss))(jnp.array([2.0, 3.0])).tolist() == [2, 3]


def test_detach_cuts_torch_tensors_and_leaves_modules():
    tensor, module = torch.ones(2, requires_grad=True), torch.nn.Linear(1, 1)
    out = deep_detach([tensor, module])
    assert not out[0].requires_grad and out[0].data_ptr() == tensor.data_ptr()
    assert tensor.requires_grad and out[1] is module and module.weight.requires_grad


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("rows", "sizes"),
    [(11, [3, 2, 2, 2, 2]), (2, [1, 1, 0, 0]), (10, [3, 3, 3, 1]), (0, [0, 0]), (3, [3])],
)
def test_chunk_sizes(backend, rows, sizes):
    x = BACKENDS[backend](np.arange(rows))
    parts = deep_chunk(x, len(sizes))
    assert [len(part) for part in parts] == sizes
    assert all(type(part) is type(x) for part in parts)
    assert [value for part in parts for value in part.tolist()] == list(range(rows))


def test_leaves_of_different_length_are_each_cut_whole():
    parts = deep_chunk({"a": np.arange(6), "b": torch.arange(8)}, 4)
    assert [part["a"].tolist() for part in parts] == [[0, 1], [2, 3], [4], [5]]
    assert [part["b"].tolist() for part in parts] == [[0, 1], [2, 3], [4, 5], [6, 7]]


def test_sizes_are_torchs_wherever_it_gives_enough_pieces():
    for rows in range(30):
        for chunks in range(1, 12):
            sizes = [len(part) for part in deep_chunk(np.arange(rows), chunks)]
            reference = torch.arange(rows).chunk(chunks)
            if len(reference) != chunks:
                reference = torch.arange(rows).tensor_split(chunks)
            assert sizes == [len(part) for part in reference]


def test_chunks_share_what_has_no_rows():
    shared = [nnx.Linear(2, 2, rngs=nnx.Rngs(0)), torch.nn.Linear(2, 2), "name", None]
    shared += [jnp.array(1.0), np.array(1.0), np.float32(1), torch.tensor(1.0)]
    parts = deep_chunk(shared, 2, dim=3)
    assert parts[0] is not parts[1]
    assert all(a is b for part in parts for a, b in zip(part, shared, strict=True))
    assert deep_chunk({}, 3) == [{}, {}, {}]


def test_file_names_and_random_keys_are_chunked():
    keys = jax.random.split(jax.random.key(0), 3)
    names, last_keys = deep_chunk((np.array(["a", "b", "c"]), keys), 2)[1]
    assert names.tolist() == ["c"] and (last_keys == keys[2:]).all()


def test_gradients_flow_through_chunks():
    def loss(x):
        return sum(i * part["x"].sum() for i, part in enumerate(deep_chunk({"x": x}, 4, dim=-1)))

    assert jax.jit(jax.grad(loss))(jnp.ones((1, 5))).tolist() == [[0, 0, 1, 2, 3]]
    tensor = torch.ones(1, 5, requires_grad=True)
    loss(tensor).backward()
    assert tensor.grad.tolist() == [[0, 0, 1, 2, 3]]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((0,), ValueError, "at least 1, but is 0"),
        ((2.0,), TypeError, "`chunks` must be an integer"),
        ((2, None), TypeError, "`dim` must be an integer"),
        ((2, 1), ValueError, r"input\['y'\]` has shape \(4,\).*dim=1"),
        ((2, -2), ValueError, r"input\['y'\]"),
    ],
)
def test_chunk_refuses_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        deep_chunk({"x": np.ones((4, 2)), "y": np.ones(4)}, *arguments)


def _array(backend, shape):
    return BACKENDS[backend](np.arange(np.prod(shape), dtype=np.float32).reshape(shape))


trees = st.recursive(
    st.builds(_array, st.sampled_from(list(BACKENDS)), st.tuples(*[st.integers(0, 9)] * 2)),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.builds(Pair, inner, inner)
        | st.dictionaries(st.sampled_from("zyx"), inner)
    ),
    max_leaves=5,
)


@given(trees, st.integers(1, 7), st.integers(-2, 1))
def test_chunking_then_concatenating_is_the_identity(tree, chunks, dim):
    def check(whole, *pieces):
        assert all(type(piece) is type(whole) for piece in pieces)
        joined = np.concatenate([np.asarray(piece) for piece in pieces], dim)
        np.testing.assert_array_equal(joined, np.asarray(whole), strict=True)

    parts = deep_chunk(tree, chunks, dim)
    assert len(parts) == chunks
    jax.tree.map(check, tree, *parts)
