import math

import pytest
import torch

from koss_plugins.ops import spectral_derivative, wavelet_derivative

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DERIVATIVES = [lambda x, **options: spectral_derivative(x, 1.5, **options), wavelet_derivative]


def sines(length, period):
    """One sine for each of 48 phases, and the angle of each of its points."""
    t = torch.arange(length, dtype=torch.float64)
    angle = 2 * math.pi * (t / period + torch.arange(48)[:, None] / 48)
    return t, angle


@pytest.mark.parametrize("length", [25, 96, 100, 336, 720])
def test_sine_plus_trend_is_right_at_every_point(length):
    t, angle = sines(length, 24)
    found = spectral_derivative((angle.sin() + 0.05 * t).float(), math.pi)
    assert (found - (2 * math.pi / 24 * angle.cos() + 0.05)).abs().max() < 0.03


@pytest.mark.parametrize("cutoff", [0.1, 0.5, 1.5])
@pytest.mark.parametrize("period", [4, 10, 24, 70])
def test_interior_follows_the_gaussian_response(cutoff, period):
    _, angle = sines(512, period)
    w = 2 * math.pi / period
    expected = w * math.exp(-((w / cutoff) ** 2) / 2) * angle.cos()
    assert (spectral_derivative(angle.sin(), cutoff) - expected)[:, 100:-100].abs().max() < 1e-3


def test_wavelet_is_local_and_close_on_a_slow_sine():
    _, angle = sines(96, 48)
    assert (wavelet_derivative(angle.sin()) - 2 * math.pi / 48 * angle.cos()).abs().max() < 0.02
    response = wavelet_derivative(torch.eye(21)[10])
    assert response.nonzero().flatten().tolist() == [8, 9, 11, 12]


@pytest.mark.parametrize("derivative", DERIVATIVES)
@pytest.mark.parametrize("length", [1, 2, 3, 17])
def test_a_line_is_exact(derivative, length):
    line = 5 - 0.25 * torch.arange(length, dtype=torch.float64)
    torch.testing.assert_close(derivative(line), torch.full_like(line, -0.25 * (length > 1)))


@pytest.mark.parametrize("derivative", DERIVATIVES)
def test_any_axis_and_gradcheck(derivative):
    x = torch.randn(2, 9, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(derivative(x, dim=1), derivative(x.mT).mT)
    assert torch.autograd.gradcheck(lambda x: derivative(x, dim=1), x.requires_grad_())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("length", [96, 192, 336, 720])
def test_half_precision_under_autocast(dtype, length):
    x = sines(length, 24)[1].sin().to(DEVICE, dtype)
    with torch.autocast(DEVICE, dtype):
        found = spectral_derivative(x, 1.5)
    torch.testing.assert_close(found, spectral_derivative(x.double(), 1.5).to(dtype))
