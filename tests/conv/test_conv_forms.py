"""Every form of the CPU convolution, in every pass, against `lax` in float64."""

import functools

import jax
import numpy as np
import pytest
from jax import lax

from jaxsync._conv import cpu, depthwise, forms, winograd
from jaxsync._conv.depthwise import shifted
from jaxsync._conv.forms import direct, patches, split_patches
from jaxsync._conv.problem import ROLES, Axis, Problem, mirrored

mirrored_patches = functools.partial(mirrored, patches)


def problems(batch, inputs, outputs, axes, groups=1, taps_last=True):
    """The problem of each pass, and lax's answer to it. An axis's `out` decides its padding."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(batch, *(a.size for a in axes), inputs))
    w = rng.normal(size=(*(a.taps for a in axes), inputs // groups, outputs))
    y = rng.normal(size=(batch, *(a.out for a in axes), outputs))
    spatial = "DHW"[-len(axes) :]

    def convolve(x, w):
        return lax.conv_general_dilated(
            x,
            w,
            [a.stride for a in axes],
            [(a.low, a.high) for a in axes],
            [a.input_dilation for a in axes],
            [a.dilation for a in axes],
            (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
            groups,
        )

    answers = jax.jit(lambda x, w, y: (*jax.vjp(convolve, x, w)[1](y), convolve(x, w)))(x, w, y)
    return Problem(x, w, y, "y", tuple(axes), groups, taps_last), answers


def asking(problem, unknown):
    array = getattr(problem, unknown)
    return problem.replace(
        unknown=unknown, **{unknown: jax.ShapeDtypeStruct(array.shape, array.dtype)}
    )


def check(form, *args, **kwargs):
    problem, answers = problems(*args, **kwargs)

    @jax.jit
    def solve_all(x, w, y):
        return [form(asking(problem.replace(x=x, w=w, y=y), unknown)) for unknown in ROLES]

    for got, wanted in zip(solve_all(problem.x, problem.w, problem.y), answers, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-12, strict=True)


SAME = Axis(size=5, taps=3, out=5, low=1)
STRIDED = Axis(size=8, taps=3, out=4, low=1, stride=2)
DILATED = Axis(size=7, taps=2, out=6, low=2, dilation=3)
CROPPED = Axis(size=9, taps=2, out=2, low=-1, stride=3, dilation=2)
TINY = Axis(size=2, taps=3, out=2, low=1)
POINT = Axis(size=5, out=3, stride=2)
TRANSPOSED = Axis(size=4, taps=3, out=8, low=1, input_dilation=2)
GEOMETRIES = {"1d": [DILATED], "2d": [SAME, STRIDED], "3d": [CROPPED, TINY, SAME]}


@pytest.mark.parametrize("axes", GEOMETRIES.values(), ids=GEOMETRIES)
@pytest.mark.parametrize(
    ("form", "groups"), [(direct, 1), (patches, 1), (patches, 2), (shifted, 4)]
)
def test_forms(form, groups, axes, x64):
    check(form, 2, 4, 8 if len(axes) == 1 else 4, axes, groups)


@pytest.mark.parametrize("groups", [1, 2])
def test_mirrored_patches(groups, x64):
    check(mirrored_patches, 2, 4, 6, [SAME, DILATED], groups)


@pytest.mark.parametrize(
    ("axes", "groups"), [([DILATED, STRIDED], 2), ([TINY, CROPPED, POINT], 1)], ids=["2d", "3d"]
)
def test_split_patches(axes, groups, x64):
    check(split_patches, 2, 4, 6, axes, groups)


@pytest.mark.parametrize(
    "axes",
    [
        [SAME, Axis(size=8, taps=3, out=8, low=1)],
        [Axis(size=9, taps=3, out=6, low=-1), Axis(size=3, taps=3, out=7, low=3)],
        [Axis(size=11, taps=3, out=11, low=2, dilation=2), Axis(7, 3, 3, low=1, dilation=3)],
    ],
    ids=["same", "cropped and widened", "dilated"],
)
@pytest.mark.parametrize("chunk", [1, 1 << 21])
def test_winograd(axes, chunk, monkeypatch, x64):
    monkeypatch.setattr(winograd, "CHUNK_ELEMENTS", chunk)
    check(winograd.winograd, 3, 4, 6, axes)


@pytest.mark.parametrize("taps_last", [True, False])
@pytest.mark.parametrize("axes", [[TINY, TINY], [POINT]], ids=["3x3", "1x1"])
def test_patches_with_more_outputs_than_rows(axes, taps_last, x64):
    check(patches, 2, 6, 20, axes, groups=2, taps_last=taps_last)


@pytest.mark.parametrize(("form", "groups"), [(patches, 2), (shifted, 4)])
def test_chunks_of_the_batch(form, groups, monkeypatch, x64):
    monkeypatch.setattr(forms, "CHUNK_ELEMENTS", 1500)
    monkeypatch.setattr(depthwise, "CHUNK_ELEMENTS", 400)
    check(form, 6, 4, 4, [SAME, STRIDED], groups)


def test_depthwise_with_too_many_taps_and_positions_to_unroll(x64):
    check(shifted, 1, 2, 2, [Axis(9, 8, 4, 1), Axis(37, 7, 19, 3, stride=2)], groups=2)


@pytest.mark.parametrize(
    "axes",
    [
        [TRANSPOSED, SAME],
        [TRANSPOSED, STRIDED],
        [Axis(size=1, taps=3, out=1, low=1), Axis(size=4, taps=3, out=4, low=6, dilation=6)],
        [Axis(size=2, taps=2, out=2, low=5)],
    ],
    ids=["transposed", "transposed and strided", "dead taps", "only padding"],
)
@pytest.mark.parametrize("groups", [2, 4])
def test_rewrites_before_the_choice(axes, groups, x64):
    check(cpu.solve, 2, 4, 4, axes, groups)


def same(size, taps=3, stride=1):
    return Axis(size, taps, size // stride, taps // 2, stride)


@pytest.mark.parametrize(
    ("inputs", "outputs", "axes", "groups", "left_to_xla"),
    [
        (64, 64, [same(16)] * 2, 1, "xy"),
        (3, 64, [same(64, 7, 2)] * 2, 1, "y"),
        (32, 32, [same(2)] * 2, 1, ""),
        (64, 64, [same(16, 1)] * 2, 1, ""),
        (64, 64, [same(16)] * 2, 64, ""),
        (64, 64, [same(16)] * 2, 2, ""),
        (64, 64, [same(8)] * 3, 1, ""),
    ],
    ids=["3x3", "strided", "tiny map", "1x1", "depthwise", "grouped", "3d"],
)
def test_known_cliffs_are_avoided(inputs, outputs, axes, groups, left_to_xla):
    x = np.empty((16, *(a.size for a in axes), inputs))
    w = np.empty((*(a.taps for a in axes), inputs // groups, outputs))
    y = np.empty((16, *(a.out for a in axes), outputs))
    chosen = {r: cpu.choose(Problem(x, w, y, r, tuple(axes), groups)) for r in ROLES}
    assert "".join(role for role, form in chosen.items() if form is direct) == left_to_xla
