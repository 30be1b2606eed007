"""Whole training steps as an accelerator would get them: lowered for one, without a device."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from twins import cross_entropy, rows, twins

import jaxsync
from benchmarks.support import steps
from benchmarks.support.workloads import ROWS
from jaxsync._core import Devices, tensor_to_jax
from jaxsync._parallel.sharding import LEAST_SHARDED_SIZE


class Traced(Exception):
    """Carries a step's trace out, before anything is compiled."""


def traced_step(work, monkeypatch):
    def stop(function, operands, devices, describe, **options):
        raise Traced(jax.jit(function, **options).trace(*operands))

    def loss_fn(model, batch):
        return steps.cross_entropy(work.logits(model(batch[0])).astype(np.float32), batch[1])

    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setattr(Devices, "are_local_cpus", False)
    monkeypatch.setattr("jaxsync._cache.compile.compile_cached", stop)
    options = {"devices": range(2), "compute_dtype": jnp.bfloat16}
    with pytest.raises(Traced) as caught:
        jaxsync.Trainer(work.net, optax.adam(0.1), loss_fn, **options).step(
            (work.inputs, work.labels)
        )
    return caught.value.args[0]


def operations(module):
    """Every operation that runs, by name, with those of a function once for each call."""
    functions = {function.sym_name.value: function for function in module.body}

    def inside(operation):
        for region in operation.regions:
            for block in region:
                for op in block:
                    yield op.operation
                    is_call = op.operation.name == "func.call"
                    yield from inside(functions[op.callee.value] if is_call else op)

    found = collections.defaultdict(list)
    for operation in inside(functions["main"]):
        found[operation.name.removeprefix("stablehlo.")].append(operation)
    return found


@pytest.mark.parametrize("row", ROWS)
@pytest.mark.sweep
def test_a_benchmarked_step_lowers_to_the_accelerators_own_operations(row, monkeypatch):
    work = ROWS[row]()
    convolutions, norms = (
        sum(isinstance(layer, kind) for layer in work.net.modules())
        for kind in (torch.nn.Conv2d, torch.nn.BatchNorm2d)
    )
    is_large = [weight.numel() >= LEAST_SHARDED_SIZE for weight in work.net.parameters()]
    traced = traced_step(work, monkeypatch)
    for platform in ("cuda", "tpu"):
        module = traced.lower(lowering_platforms=(platform,)).compiler_ir()
        found = operations(module)
        products = found["convolution"] + found["dot_general"]
        assert {str(x.type.element_type) for op in products for x in op.operands} == {"bf16"}
        # Three passes for each, but the images need no gradient.
        assert len(found["convolution"]) == max(3 * convolutions - 1, 0)
        assert not (found["while"] or found["custom_call"] or found["all_gather"])
        assert len(found["reduce_scatter"]) == sum(is_large)
        # A norm takes one in each pass. The rest is for the loss.
        # BERT's token ids and token types are each checked against their table, by a maximum.
        checks = sum("stablehlo.maximum" in str(op) for op in found["all_reduce"])
        assert checks == (0 if convolutions else 2)
        rest = len(found["all_reduce"]) - 2 * norms - is_large.count(False) - checks
        assert 0 < rest <= 5


@pytest.mark.parametrize("count", [6, 5], ids=["even", "uneven"])
def test_a_warm_step_makes_no_round_trip_through_the_host(count, backend, monkeypatch):
    model = twins(backend)[1]
    trainer = jaxsync.Trainer(model, optax.adam(0.1), cross_entropy, devices=[0, 1], ema=0.9)
    batch = jax.tree.map(jnp.asarray, rows(count))
    first = trainer.step(batch).loss
    sent, put = [], jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda x, *a, **k: sent.append(x) or put(x, *a, **k))
    with jax.transfer_guard("disallow"), jax.transfer_guard_device_to_host("disallow_explicit"):
        result = trainer.step(batch)
    assert result.loss < first
    with jax.transfer_guard("disallow"):  # a batch from the host is sent, but not by accident
        trainer.step(rows(count))
    # The guard cannot see a CPU array being read, but it would have to be sent back. What is
    # sent are at most the places of the rows, and single numbers.
    from_host = [x for x in jax.tree.leaves(sent) if not isinstance(x, jax.Array)]
    assert sent and all(np.ndim(x) == 0 or x.dtype.kind == "i" for x in from_host)


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "int64", "uint8", "bool"])
def test_a_tensor_crosses_by_dlpack_as_a_copy(dtype):
    tensor = torch.arange(6).reshape(2, 3).T.to(getattr(torch, dtype))
    wanted = tensor.tolist()
    array = tensor_to_jax(tensor, "batch")
    tensor.zero_()
    assert array.dtype == jax.dtypes.canonicalize_dtype(jnp.dtype(dtype))
    assert array.tolist() == wanted


def test_a_tensor_whose_integers_do_not_fit_is_refused():
    with pytest.raises(OverflowError, match="ids"):
        tensor_to_jax(torch.tensor([1, 2**40]), "ids")


def test_a_missing_accelerator_is_not_answered_with_cpu_devices(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with pytest.raises(ValueError, match=r"names the device 99.*Choose among those"):
        jaxsync.DataParallel(twins("flax")[1], [99])
