"""Smoothed time derivatives of a whole window."""

import math

import torch
from torch import Tensor

from koss_plugins.ops._backend import state_dtype

# Weights of x[t + k] - x[t - k] for k = 1, 2: a central difference of the binomial [1, 2, 1] / 4.
_WAVELET = (1 / 4, 1 / 8)


def _time_last(x: Tensor, dim: int) -> Tensor:
    if not x.is_floating_point():
        raise TypeError(f"x must be a floating-point tensor, got {x.dtype}")
    # Half-precision FFTs refuse lengths that aren't powers of two.
    return x.movedim(dim, -1).to(state_dtype(x.dtype))


def _detrend_and_mirror(x: Tensor) -> tuple[Tensor, Tensor]:
    """Split off the end-to-end slope, and extend the rest as one period of an odd function.

    The extension has no jump in value or slope, which keeps both ends of a derivative sound.
    """
    length = x.shape[-1]
    slope = (x[..., -1:] - x[..., :1]) / (length - 1)
    rest = x - x[..., :1] - slope * torch.arange(length, dtype=x.dtype, device=x.device)
    return slope, torch.cat([rest, -rest[..., 1:-1].flip(-1)], dim=-1)


def spectral_derivative(x: Tensor, cutoff: float | Tensor, *, dim: int = -1) -> Tensor:
    """The derivative per step: `IFFT(j w G(w) FFT(x))`.

    `G = exp(-(w / cutoff)^2 / 2)` damps noise. A straight line is differentiated exactly. The error
    at the two ends grows with the curvature there.

    Args:
        x: Evenly spaced values.
        cutoff: The width of `G`, in radians per step. A lower one smooths more.
        dim: The axis of time.
    """
    if not isinstance(cutoff, Tensor) and not cutoff > 0:
        raise ValueError(f"cutoff must be positive, in radians per step, got {cutoff}")
    values = _time_last(x, dim)
    length = values.shape[-1]
    if length < 2 or x.numel() == 0:
        return x * 0
    slope, period = _detrend_and_mirror(values)
    w = torch.linspace(0, math.pi, length, dtype=values.dtype, device=x.device)
    response = 1j * w * torch.exp(-((w / cutoff) ** 2) / 2)
    derivative = torch.fft.irfft(response * torch.fft.rfft(period))[..., :length] + slope
    return derivative.to(x.dtype).movedim(-1, dim)


def wavelet_derivative(x: Tensor, *, dim: int = -1) -> Tensor:
    """The derivative per step along `dim`, from a five-point spline wavelet.

    It is the light, local alternative to `spectral_derivative`, with the same treatment of the
    ends and about the smoothing of a cutoff of 1.1.

    Args:
        x: Evenly spaced values.
        dim: The axis of time.
    """
    values = _time_last(x, dim)
    length = values.shape[-1]
    if length < 2:
        return x * 0
    derivative, period = _detrend_and_mirror(values)
    for k, weight in enumerate(_WAVELET, start=1):
        derivative = derivative + weight * (period.roll(-k, -1) - period.roll(k, -1))[..., :length]
    return derivative.to(x.dtype).movedim(-1, dim)
