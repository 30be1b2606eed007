"""Factorizations and solvers.

Where torch raises for a singular or indefinite matrix, compiled code gives NaN or infinity.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import linalg

from torch_bridge._base import current_op, register_op
from torch_bridge.ops._promotion import widen


def _adjoint(x: Array) -> Array:
    return x.mT.conj()


def _batch_broadcast(*matrices: Array) -> list[Array]:
    batch = jnp.broadcast_shapes(*(matrix.shape[:-2] for matrix in matrices))
    return [jnp.broadcast_to(matrix, batch + matrix.shape[-2:]) for matrix in matrices]


def _placeholder(position: int) -> Array:
    """Stands for a result that the operator's arguments asked torch not to compute."""
    result = current_op.get().result[position]
    return jnp.zeros(result.shape, result.dtype)


def _first_true(flags: Array) -> Array:
    """LAPACK's `info`: the first failing position counted from one, or zero."""
    return jnp.where(flags.any(-1), jnp.argmax(flags, -1) + 1, 0) if flags.size else flags.sum(-1)


@register_op("aten.linalg_lu_factor_ex")
def lu_factor(a: Array, *, pivot: bool = True, check_errors: bool = False) -> tuple[Array, ...]:
    if not pivot:
        raise NotImplementedError("LU factorization without pivoting")
    factors, pivots, _ = linalg.lu(a)
    return factors, pivots + 1, _first_true(jnp.diagonal(factors, 0, -2, -1) == 0)


@register_op("aten.lu_unpack")
def lu_unpack(
    factors: Array, pivots: Array, unpack_data: bool = True, unpack_pivots: bool = True
) -> tuple[Array, ...]:
    rows, rank = factors.shape[-2], min(factors.shape[-2:])
    permutation, lower, upper = map(_placeholder, range(3))
    if unpack_pivots:
        order = linalg.lu_pivots_to_permutation(pivots - 1, rows)
        permutation = jax.nn.one_hot(order, rows, dtype=factors.dtype).mT
    if unpack_data:
        lower = jnp.tril(factors[..., :rank], -1) + jnp.eye(rows, rank, dtype=factors.dtype)
        upper = jnp.triu(factors[..., :rank, :])
    return permutation, lower, upper


@register_op("aten.linalg_lu")
def lu(a: Array, *, pivot: bool = True) -> tuple[Array, ...]:
    factors, pivots = lu_factor(a, pivot=pivot)[:2]
    return lu_unpack(factors, pivots)


@register_op("aten.linalg_lu_solve")
def lu_solve(
    factors: Array, pivots: Array, b: Array, *, left: bool = True, adjoint: bool = False
) -> Array:
    if not left:
        return _adjoint(lu_solve(factors, pivots, _adjoint(b), adjoint=not adjoint))
    order = linalg.lu_pivots_to_permutation(pivots - 1, factors.shape[-1])
    factors, order, b = _batch_broadcast(factors, order[..., None], b)

    def solve(b: Array, *, lower: bool) -> Array:
        triangle = _adjoint(factors) if adjoint else factors
        return solve_triangular(triangle, b, upper=lower == adjoint, unitriangular=lower)

    if adjoint:
        x = solve(solve(b, lower=False), lower=True)
        return jnp.take_along_axis(x, jnp.argsort(order, -2), -2)
    return solve(solve(jnp.take_along_axis(b, order, -2), lower=True), lower=False)


@register_op("aten._linalg_det")
def det(a: Array) -> tuple[Array, ...]:
    value = jnp.linalg.det(a) if a.size else jnp.ones(a.shape[:-2])
    return value, *lu_factor(jax.lax.stop_gradient(a))[:2]


@register_op("aten._linalg_slogdet")
def slogdet(a: Array) -> tuple[Array, ...]:
    return *jnp.linalg.slogdet(a), *lu_factor(jax.lax.stop_gradient(a))[:2]


@register_op("aten.linalg_inv_ex")
def inv(a: Array, *, check_errors: bool = False) -> tuple[Array, Array]:
    return jnp.linalg.inv(a), lu_factor(jax.lax.stop_gradient(a))[2]


@register_op("aten._linalg_solve_ex")
def solve(
    a: Array, b: Array, *, left: bool = True, check_errors: bool = False
) -> tuple[Array, ...]:
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        x = jnp.linalg.solve(a, b[..., None])[..., 0]
    else:
        x = jnp.linalg.solve(a, b) if left else jnp.linalg.solve(a.mT, b.mT).mT
    return x, *lu_factor(jax.lax.stop_gradient(a))


@register_op("aten.linalg_solve_triangular")
def solve_triangular(
    a: Array, b: Array, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    a, b = _batch_broadcast(a, b)
    return linalg.triangular_solve(
        a, b, left_side=left, lower=not upper, unit_diagonal=unitriangular
    )


@register_op("aten.triangular_solve")
def triangular_solve(
    b: Array, a: Array, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Array, Array]:
    a, b = _batch_broadcast(a, b)
    triangle = a.mT if transpose else a
    return solve_triangular(triangle, b, upper=upper != transpose, unitriangular=unitriangular), a


def _hermitian(a: Array, *, upper: bool) -> Array:
    """The matrix that one triangle of `a` stands for, with torch's symmetric gradient."""
    fixed = jax.lax.stop_gradient(a)
    half = jnp.triu(fixed, 1) if upper else jnp.tril(fixed, -1)
    mirrored = half + _adjoint(half) + jnp.triu(jnp.tril(fixed)).real
    change = jnp.where(jnp.isfinite(fixed), a - fixed, 0)
    return mirrored + (change + _adjoint(change)) / 2


@register_op("aten.linalg_cholesky_ex")
def cholesky(a: Array, *, upper: bool = False, check_errors: bool = False) -> tuple[Array, Array]:
    lower = linalg.cholesky(_hermitian(a, upper=upper), symmetrize_input=False)
    info = _first_true(jnp.isnan(jnp.diagonal(lower, 0, -2, -1)))
    return _adjoint(lower) if upper else lower, info


@register_op("aten.cholesky_solve")
def cholesky_solve(b: Array, factor: Array, upper: bool = False) -> Array:
    lower = _adjoint(factor) if upper else factor

    def solve(b: Array) -> Array:
        return solve_triangular(
            _adjoint(lower), solve_triangular(lower, b, upper=False), upper=True
        )

    # Torch reads one triangle but differentiates `lower @ lower.mH` whole. This term is zero.
    unread = jnp.triu(lower - jax.lax.stop_gradient(lower), 1) @ _adjoint(lower)
    return solve(b - (unread + _adjoint(unread)) @ solve(b))


@register_op("aten.cholesky_inverse")
def cholesky_inverse(factor: Array, upper: bool = False) -> Array:
    return cholesky_solve(jnp.eye(factor.shape[-1], dtype=factor.dtype), factor, upper)


@register_op("aten.linalg_qr")
def qr(a: Array, mode: str = "reduced") -> tuple[Array, Array]:
    q, r = linalg.qr(a, full_matrices=mode == "complete" and a.shape[-2] > a.shape[-1])
    return _placeholder(0) if mode == "r" else q, r


@register_op("aten.linalg_householder_product")
def householder_product(reflectors: Array, tau: Array) -> Array:
    """Written out, since JAX's has no gradient and `parametrizations.orthogonal` needs one."""
    identity = jnp.eye(reflectors.shape[-2], reflectors.shape[-1], dtype=reflectors.dtype)
    vectors = (jnp.tril(reflectors, -1) + identity)[..., : tau.shape[-1]]

    def reflect(q: Array, reflection: tuple[Array, Array]) -> tuple[Array, None]:
        v, scale = reflection[0][..., None], reflection[1][..., None, None]
        return q - scale * v @ (_adjoint(v) @ q), None

    reflections = jnp.moveaxis(vectors, -1, 0), jnp.moveaxis(tau, -1, 0)
    start = jnp.zeros_like(reflectors) + identity
    return jax.lax.scan(reflect, start, reflections, reverse=True)[0]


@register_op("aten._linalg_eigh")
def eigh(a: Array, UPLO: str = "L", compute_v: bool = True) -> tuple[Array, Array]:
    vectors, values = linalg.eigh(_hermitian(a, upper=UPLO.upper() == "U"), symmetrize_input=False)
    return values, vectors if compute_v else _placeholder(1)


register_op("aten.linalg_eigvals.default", "aten._linalg_eigvals")(jnp.linalg.eigvals)


@register_op("aten._linalg_svd")
def svd(
    a: Array, full_matrices: bool = False, compute_uv: bool = True, *, driver: str | None = None
) -> tuple[Array, ...]:
    if not compute_uv:
        return (
            _placeholder(0),
            linalg.svd(a, full_matrices=False, compute_uv=False),
            _placeholder(2),
        )
    u, s, vh = linalg.svd(a, full_matrices=False)
    if full_matrices:
        u, vh = _completed(u), _adjoint(_completed(_adjoint(vh)))
    return u, s, vh


def _completed(columns: Array) -> Array:
    """Extends orthonormal columns to a basis. As in torch, the new ones have no gradient."""
    rows, count = columns.shape[-2:]
    if rows == count:
        return columns
    basis, _ = linalg.qr(jax.lax.stop_gradient(columns), full_matrices=True)
    return jnp.concatenate([columns, basis[..., count:]], -1)


@register_op("aten.linalg_pinv.atol_rtol_tensor")
def pinv(
    a: Array, *, atol: Array | None = None, rtol: Array | None = None, hermitian: bool = False
) -> Array:
    if a.size == 0:
        return a.mT
    if hermitian:
        a = a + jax.lax.stop_gradient(_hermitian(a, upper=False) - a)
    cutoff: Any = max(a.shape[-2:]) * jnp.finfo(a.dtype).eps if rtol is None else rtol
    if atol is not None:
        cutoff = jnp.where(atol > 0, 0, cutoff) if rtol is None else cutoff
        largest = jnp.linalg.svdvals(jax.lax.stop_gradient(a))[..., 0]
        cutoff = jnp.maximum(cutoff, atol / jnp.where(largest == 0, 1, largest))
    return jnp.linalg.pinv(a, jnp.asarray(cutoff, a.real.dtype))


@register_op("aten.linalg_matrix_exp")
def matrix_exp(a: Array) -> Array:
    return jax.scipy.linalg.expm(widen(a)) if a.size else a
