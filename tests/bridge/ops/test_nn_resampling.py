import pytest
import torch
from bridge.nn_harness import assert_matches_torch, constant, randint, randn
from torch.nn import functional as F

pytestmark = pytest.mark.usefixtures("x64")

RESIZES = {
    "nearest": (2, {}),
    "nearest-exact": (2, {}),
    "area": (2, {}),
    "linear": (1, {}),
    "bilinear": (2, {}),
    "bilinear aligned": (2, {"align_corners": True}),
    "bilinear antialiased": (2, {"antialias": True}),
    "bicubic": (2, {}),
    "bicubic aligned": (2, {"align_corners": True}),
    "bicubic antialiased": (2, {"antialias": True}),
    "trilinear": (3, {}),
}


@pytest.mark.parametrize("name", RESIZES)
def test_interpolate(name):
    rank, options = RESIZES[name]

    def resizes(x):
        return [
            F.interpolate(x, **target, mode=name.split()[0], **options)
            for target in ({"size": (3, 14, 1)[:rank]}, {"scale_factor": (1.7, 0.6, 2)[:rank]})
        ]

    assert_matches_torch(resizes, randn(2, 2, *(8, 7, 3)[:rank]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(1, 1, 26), (1, 1, 1, 26)], ids=["1d", "2d"])
def test_nearest_rounds_as_torch_does(dtype, shape):
    def resizes(x):
        for mode in ("nearest", "nearest-exact"):
            for length, size in ((14, 46), (26, 22), (2, 82), (6, 74), (14, 146)):
                yield F.interpolate(x[..., :length], (*shape[2:-1], size), mode=mode)
            for factor in (1.03, 2.03):  # these leave the size as it is, or double it
                yield F.interpolate(x, scale_factor=factor, mode=mode)

    ramp = torch.arange(26, dtype=dtype).reshape(shape)
    assert_matches_torch(lambda x: list(resizes(x)), constant(ramp))


def test_images_of_bytes_are_rounded():
    image = randint(256, 1, 3, 6, 6).byte()
    assert_matches_torch(lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), image)


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize(
    ("padding_mode", "align_corners"), [("zeros", False), ("border", True), ("reflection", False)]
)
def test_grid_sample(mode, padding_mode, align_corners):
    grid = randn(2, 3, 4, 2) * 1.5
    grid[0, 0, :3] = torch.tensor([[-1, 1], [0, 0], [1, -1]])  # on pixels and edges
    assert_matches_torch(
        lambda x, grid: F.grid_sample(x, grid, mode, padding_mode, align_corners),
        randn(2, 3, 5, 4),
        grid,
    )


@pytest.mark.parametrize("size", [(2, 3, 4, 5), (2, 1, 2, 3, 4)])
def test_spatial_transformer(size):
    rank = len(size) - 2

    def warp(x, theta):
        grid = F.affine_grid(theta, size, align_corners=rank == 3)
        return F.grid_sample(x, grid, padding_mode="reflection", align_corners=rank == 3)

    assert_matches_torch(warp, randn(*size), randn(2, rank, rank + 1))
