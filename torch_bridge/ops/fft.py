"""Fourier transforms. Torch builds `stft` and the whole of `torch.fft` from these."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from torch_bridge._base import register_op
from torch_bridge.ops._promotion import result_shape


def _normalized(x: Array, shape: Sequence[int], dims: Sequence[int], normalization: int) -> Array:
    """Torch's `normalization` is 0 for none, 1 for the root of the length, 2 for the length."""
    length = math.prod(shape[dim] for dim in dims)
    return x * length ** (-normalization / 2) if normalization else x


def _transform(x: Array, dims: Sequence[int], *, forward: bool) -> Array:
    for dim in dims:  # One at a time, since XLA transforms at most three together.
        x = jnp.fft.fft(x, axis=dim) if forward else jnp.fft.ifft(x, axis=dim, norm="forward")
    return x


@register_op("aten._fft_c2c")
def complex_to_complex(x: Array, dim: Sequence[int], normalization: int, forward: bool) -> Array:
    return _normalized(_transform(x, dim, forward=forward), x.shape, dim, normalization)


@register_op("aten._fft_r2c")
def real_to_complex(x: Array, dim: Sequence[int], normalization: int, onesided: bool) -> Array:
    spectrum = (jnp.fft.rfft if onesided else jnp.fft.fft)(x, axis=dim[-1])
    return _normalized(_transform(spectrum, dim[:-1], forward=True), x.shape, dim, normalization)


@register_op("aten._fft_c2r")
def complex_to_real(x: Array, dim: Sequence[int], normalization: int, last_dim_size: int) -> Array:
    x = _transform(x, dim[:-1], forward=False)
    signal = jnp.fft.irfft(x, last_dim_size, axis=dim[-1], norm="forward")
    return _normalized(signal, signal.shape, dim, normalization)


@register_op("aten.istft")
def istft(
    x: Array,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Array | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Array:
    """Kept whole because torch's own reads the window's values, which capture cannot do."""
    hop_length, win_length = hop_length or n_fft // 4, win_length or n_fft
    window = jnp.ones(win_length, x.real.dtype) if window is None else window
    left = (n_fft - win_length) // 2
    window = jnp.pad(window, (left, n_fft - win_length - left))

    norm = "ortho" if normalized else "backward"
    if return_complex:
        frames = jnp.fft.ifft(x.mT, norm=norm)
    else:
        frames = jnp.fft.irfft(x.mT[..., : n_fft // 2 + 1], n_fft, norm=norm)

    positions = hop_length * np.arange(x.shape[-1])[:, None] + np.arange(n_fft)

    def overlap_add(frames: Array) -> Array:
        signal = jnp.zeros((*frames.shape[:-2], positions.max() + 1), frames.dtype)
        start = n_fft // 2 if center else 0
        return signal.at[..., positions].add(frames)[..., start : start + result_shape()[-1]]

    signal = overlap_add(frames * window) / overlap_add(
        jnp.broadcast_to(window**2, positions.shape)
    )
    missing = result_shape()[-1] - signal.shape[-1]
    return jnp.pad(signal, [(0, 0)] * (signal.ndim - 1) + [(0, missing)])
