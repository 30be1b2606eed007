import pytest
import torch
from bridge.op_harness import assert_like_torch


@pytest.mark.parametrize(
    "options",
    [
        {"n_fft": 16},
        {"n_fft": 15, "hop_length": 5, "win_length": 12, "normalized": True},
        {"n_fft": 16, "hop_length": 3, "center": False, "onesided": False},
    ],
)
def test_filtering_a_spectrogram(x64, options):
    def filtered(signal):
        window = torch.hamming_window(options.get("win_length", 16), dtype=signal.dtype)
        spectrum = torch.stft(signal, window=window, return_complex=True, **options)
        masked = spectrum * spectrum.abs().sigmoid()
        return spectrum, torch.istft(masked, window=window, length=50, **options)

    generator = torch.Generator().manual_seed(0)
    assert_like_torch(filtered, torch.randn(2, 60, dtype=torch.float64, generator=generator))


def test_spectral_convolution_with_complex_weights(x64):
    def layer(x, weight):
        spectrum = torch.fft.rfft2(x, norm="ortho")
        kept = torch.zeros_like(spectrum)
        kept[..., :2] = torch.einsum("bixy,ioxy->boxy", spectrum[..., :2], weight.conj())
        return torch.fft.irfft2(kept, s=x.shape[-2:], norm="ortho")

    torch.manual_seed(0)
    weight = torch.randn(3, 3, 4, 2, dtype=torch.complex128)
    assert_like_torch(layer, torch.randn(2, 3, 4, 5, dtype=torch.float64), weight)
