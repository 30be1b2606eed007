import pytest
import torch
from bridge.nn_harness import assert_matches_torch, randn, randomized
from torch import nn
from torch.nn import functional as F

pytestmark = pytest.mark.usefixtures("x64")

CONVOLUTIONS = {
    "kernel 3, stride 2, padding 1": (nn.Conv2d(4, 6, 3, 2, 1), (2, 4, 8, 7)),
    "grouped and dilated": (nn.Conv2d(4, 6, (3, 2), (1, 2), (2, 0), (2, 3), 2), (2, 4, 7, 9)),
    "depthwise with a multiplier": (nn.Conv1d(3, 6, 5, 2, 2, groups=3, bias=False), (2, 3, 11)),
    "3d, unbatched, circular": (
        nn.Conv3d(2, 3, (1, 2, 3), padding="same", padding_mode="circular"),
        (2, 3, 4, 5),
    ),
    "transposed, asymmetric": (nn.ConvTranspose2d(4, 3, (2, 5), (3, 2), (0, 2), 1), (2, 4, 3, 4)),
    "transposed, grouped, cropped": (nn.ConvTranspose1d(4, 6, 2, 3, 3, 2, 2, True, 2), (2, 4, 6)),
    "transposed, taller than its input": (nn.ConvTranspose2d(2, 2, (4, 2), 2, 1), (1, 2, 3, 3)),
    "transposed 3d": (nn.ConvTranspose3d(2, 3, (1, 2, 3), 2), (2, 2, 2, 3, 2)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(name):
    layer, shape = CONVOLUTIONS[name]
    assert_matches_torch(randomized(layer), randn(*shape))


def test_time_first_convolution():
    inputs = randn(6, 2, 3), randn(2, 3, 4), randn(4)
    assert_matches_torch(lambda x, weight, bias: torch.conv_tbc(x, weight, bias, 1), *inputs)


def test_unfold_and_fold():
    window = {"kernel_size": (2, 3), "dilation": (2, 1), "padding": (1, 2), "stride": (3, 2)}

    def both(image, patches):
        return F.unfold(image, **window), F.fold(patches, (6, 5), **window)

    assert_matches_torch(both, randn(2, 3, 6, 5), randn(2, 12, 8))


def test_shuffles():
    def shuffles(x):
        return F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2), F.channel_shuffle(x, 2)

    assert_matches_torch(shuffles, randn(2, 8, 2, 4))


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_padding_and_cropping(mode):
    def pads(x):
        return (
            F.pad(x[0, 0], (3, 1), mode),
            F.pad(x[0], (2, -1, -2, 1), mode),
            F.pad(x, (1, 0, 0, 2, 2, 1), mode),
        )

    assert_matches_torch(pads, randn(1, 2, 3, 5, 4))


def test_constant_padding_keeps_the_dtype():
    def pads(x):
        return F.pad(x, (1, 2), value=-torch.inf), F.pad(x > 0, (1, 0), value=True)

    assert_matches_torch(pads, randn(2, 3))
