import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxsync import deep_to
from torch_bridge import convert


def mixed(dtype="float32"):
    values = np.array([1, 0], dtype)
    return [values, jnp.asarray(values), torch.tensor(values)]


def dtypes(leaves):
    return [str(leaf.dtype).removeprefix("torch.") for leaf in leaves]


class Net(nnx.Module):
    def __init__(self):
        self.norm = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
        self.steps = nnx.Variable(jnp.array(3))
        self.table = jnp.ones(2)


@pytest.mark.parametrize(
    ("dtype", "name"),
    [
        (jnp.bfloat16, "bfloat16"),
        (torch.bfloat16, "bfloat16"),
        (np.float16, "float16"),
        (np.dtype("int8"), "int8"),
        (torch.bool, "bool"),
    ],
)
def test_any_librarys_dtype_casts_every_kind_of_array(dtype, name):
    tree = mixed() + mixed("int32")
    for out in (deep_to(tree, dtype), deep_to(tree, dtype=dtype), deep_to(tree, dtype=name)):
        assert dtypes(out) == [name] * 6
        assert [type(leaf) for leaf in out] == [type(leaf) for leaf in tree]
        assert all(leaf.tolist() == [1, 0] for leaf in out)
    assert dtypes(tree) == ["float32"] * 3 + ["int32"] * 3


@pytest.mark.parametrize("dtype", ["int32", "bool", "complex64"])
def test_floating_only_moves_other_arrays_without_casting(dtype):
    out = deep_to(mixed(dtype) + mixed(), "cpu:2", torch.float16, floating_only=True)
    assert dtypes(out) == [dtype] * 3 + ["float16"] * 3
    assert out[1].device == jax.devices()[2]


@pytest.mark.parametrize(
    ("device", "index"),
    [
        (lambda: "cpu", 0),
        (lambda: "cpu:3", 3),
        (lambda: 5, 5),
        (lambda: torch.device("cpu", 1), 1),
        (lambda: jax.devices()[2], 2),
        (lambda: jax.sharding.make_single_device_sharding(jax.devices()[4]), 4),
    ],
)
def test_devices(device, index):
    for out in (deep_to(mixed(), device()), deep_to(mixed(), device=device(), non_blocking=True)):
        assert out[0].devices() == out[1].devices() == {jax.devices()[index]}
        assert out[2].device == torch.device("cpu")
        assert all(leaf.tolist() == [1, 0] for leaf in out)


def test_a_sharding_divides_arrays_and_repeats_scalars():
    sharding = NamedSharding(Mesh(jax.devices()[:2], ("batch",)), PartitionSpec("batch"))
    rows, scalar, tensor = deep_to([np.arange(4), np.float32(2), torch.ones(2)], sharding)
    assert [shard.data.tolist() for shard in rows.addressable_shards] == [[0, 1], [2, 3]]
    assert [shard.data.tolist() for shard in scalar.addressable_shards] == [2, 2]
    assert tensor.device.type == "cpu"
    with pytest.raises(ValueError, match=r"input\['odd'\]"):
        deep_to({"odd": np.arange(3)}, sharding)


def test_another_array_gives_device_and_dtype():
    out = deep_to(mixed(), jax.device_put(jnp.ones(1, jnp.float16), jax.devices()[3]))
    assert dtypes(out) == ["float16"] * 3 and out[0].devices() == {jax.devices()[3]}
    assert dtypes(deep_to(mixed(), torch.ones(1, dtype=torch.int16))) == ["int16"] * 3
    assert type(deep_to(np.ones(1), np.ones(1, np.int8))) is np.ndarray


def test_arrays_are_copied_only_on_request():
    tree = mixed()
    assert all(a is b for a, b in zip(deep_to(tree, jnp.float32), tree, strict=True))
    for out in (deep_to(tree, copy=True), deep_to(tree, jnp.float32, False, True)):
        assert not np.shares_memory(out[0], tree[0])
        assert out[1].unsafe_buffer_pointer() != tree[1].unsafe_buffer_pointer()
        assert out[2].data_ptr() != tree[2].data_ptr()


def test_a_moved_numpy_array_is_safe_from_later_edits():
    memory = np.zeros(1024, np.float32)
    aligned = memory[-memory.ctypes.data % 64 // 4 :]  # which JAX would adopt
    moved = deep_to(aligned, "cpu")
    memory[:] = 1
    assert not moved.any()


def test_integers_never_wrap_on_the_way_to_a_device():
    tree = {"ids": np.array([1, 2**32])}
    with pytest.raises(OverflowError, match=r"(?s)4294967296.*x64.*input\['ids'\]"):
        deep_to(tree, "cpu")
    with jax.enable_x64(True):
        assert deep_to(tree, "cpu")["ids"].tolist() == [1, 2**32]


def test_keys_and_strings_are_not_cast():
    key, names = deep_to([jax.random.key(1), np.array(["a"])], "cpu:1", jnp.float16, copy=True)
    assert jax.random.key_data(key).tolist() == [0, 1] and key.devices() == {jax.devices()[1]}
    assert names.tolist() == ["a"]


def test_torch_options_reach_torch():
    images = deep_to(torch.ones(2, 3, 4, 4), memory_format=torch.channels_last)
    assert images.is_contiguous(memory_format=torch.channels_last)
    assert deep_to([torch.ones(1)], "meta")[0].is_meta


def test_modules_change_in_place_and_keep_their_integers():
    net, torch_net = Net(), torch.nn.BatchNorm1d(2)
    scale = net.norm.scale
    out = deep_to({"flax": net, "torch": torch_net}, "cpu:1", jnp.float16)
    assert out["flax"] is net and out["torch"] is torch_net and net.norm.scale is scale
    floats = [scale, net.norm.mean, net.table, torch_net.weight, torch_net.running_var]
    assert dtypes(floats) == ["float16"] * 5
    integers = [net.steps, net.dropout.rngs.count, torch_net.num_batches_tracked]
    assert dtypes(integers) == ["int32", "uint32", "int64"]
    assert {leaf.device for leaf in jax.tree.leaves(net)} == {jax.devices()[1]}


def test_a_converted_model_computes_in_its_new_dtype():
    net, x = torch.nn.Linear(2, 2), torch.ones(1, 2)
    model = convert(net)
    model(x)
    deep_to([model, net], torch.float16)
    output = model(x.half())
    assert output.dtype == jnp.float16
    np.testing.assert_allclose(output, net(x.half()).detach(), atol=2e-3)


def test_an_error_leaves_modules_as_they_were():
    net, torch_net = Net(), torch.nn.Linear(1, 1)
    with pytest.raises(OverflowError):
        deep_to([net, torch_net, np.array(2**40)], "cpu", jnp.float16, floating_only=True)
    for module in (net, torch_net):
        with pytest.raises(TypeError, match="module cannot be cast to int32"):
            deep_to(module, jnp.int32)
    assert dtypes([net.norm.scale, torch_net.weight]) == ["float32"] * 2


def test_casting_under_jit_and_grad():
    def loss(x, other):
        by_dtype, by_array = deep_to([x], "cpu", torch.float16)[0], deep_to({"x": x}, other)["x"]
        assert by_dtype.dtype == by_array.dtype == jnp.float16
        return (by_dtype * by_array).sum()

    grad = jax.jit(jax.grad(loss))(jnp.array([1.0, 2.0]), jnp.ones(1, jnp.float16))
    assert grad.dtype == jnp.float32 and grad.tolist() == [2, 4]


def test_float64_needs_x64():
    with pytest.warns(UserWarning, match="float64"):
        deep_to(jnp.ones(1), torch.float64)
    with jax.enable_x64(True):
        assert dtypes(deep_to(mixed(), "cpu", torch.float64)) == ["float64"] * 3


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "message"),
    [
        (["cpu:99"], {}, ValueError, "no device 'cpu:99'"),
        (["cuda:99"], {}, ValueError, "no device 'cuda:99'"),
        ([99], {}, ValueError, "device 99, but JAX has only"),
        ([-1], {}, ValueError, "-1 is not a device"),
        (["float16"], {}, ValueError, "'float16' is not a device.*dtype="),
        ([1.5], {}, TypeError, "1.5 is not a device"),
        ([str], {}, TypeError, "not a numeric dtype"),
        (["cpu", "half-ish"], {}, TypeError, "not a numeric dtype"),
        ([jnp.float16, "cpu"], {}, TypeError, "The order is"),
        (["cpu"], {"device": "cpu"}, TypeError, "`device` twice"),
        ([jnp.float16, False, False, 1], {}, TypeError, "too many: 1"),
        ([], {"dtpye": jnp.float16}, TypeError, "no option `dtpye`"),
    ],
)
def test_bad_arguments(args, kwargs, error, message):
    with pytest.raises(error, match=message):
        deep_to([jnp.ones(1)], *args, **kwargs)
