"""A quick sample of torch's operator database. `op_db_sweep.py` runs all of it."""

import jax
import jax.numpy as jnp
import pytest
from bridge.op_db_sweep import check_operator

from torch_bridge._base import registry

SAMPLE = {
    "float64": """
        add sub mul div.floor_rounding pow remainder lerp clamp round.decimals_3 atan2 log2 erf
        digamma logit sum mean var std_mean logsumexp max.reduction_with_dim cumsum sort topk
        median searchsorted linalg.vector_norm cdist view expand permute slice split cat roll
        unfold diagonal as_strided slice_scatter arange linspace to gather index_select index_put
        scatter scatter_reduce.mean index_add masked_scatter matmul addmm einsum linalg.solve
        linalg.cholesky linalg.svd linalg.householder_product fft.rfftn fft.hfft stft polar
        bernoulli uniform nn.functional.dropout
    """,
    "int64": "div.trunc_rounding pow bitwise_right_shift cumsum nn.functional.bilinear sigmoid",
    "bool": "add any argsort masked_fill index_put",
    "complex128": "abs sgn vdot fft.ifft2 linalg.lu_solve istft",
    "bfloat16": "addcmul mean nn.functional.linear",
}


@pytest.mark.parametrize(
    ("dtype", "name"), [(dtype, name) for dtype, names in SAMPLE.items() for name in names.split()]
)
@pytest.mark.sweep
def test_operator(dtype, name):
    assert check_operator(name, dtype, samples=2) == ("equal", "")


@pytest.mark.parametrize("name", ["nonzero", "unique", "special.airy_ai"])
def test_refusal(name):
    assert check_operator(name, "float64", samples=1)[0] == "refused"


@pytest.mark.parametrize(
    ("faulty", "reason"),
    [(jnp.cos, "output 0"), (lambda x: jnp.sin(x) + x - jax.lax.stop_gradient(x), "gradient 0")],
)
def test_the_sweep_notices_a_faulty_lowering(monkeypatch, faulty, reason):
    monkeypatch.setitem(registry._lowerings, "aten.sin", faulty)
    status, found = check_operator("sin", "float32", samples=1)
    assert status == "wrong"
    assert reason in found
