"""Finding seasonal periods in training windows, and saving them with a model."""

import torch
from torch import Tensor, nn

from koss_plugins._shapes import Bool, Float
from koss_plugins.layers.normalisation import standardise

_LEAST_RISE = 0.05  # of a peak over the trough before it; sampling noise stays below this
_MOST_POINTS = 2**20


def autocorrelation(
    x: Float[Tensor, "*batch time"], mask: Bool[Tensor, "*batch time"]
) -> Float[Tensor, " time"]:
    """The mean autocorrelation of detrended windows, over the pairs that are both observed."""
    length = x.shape[-1]
    rows = max(1, _MOST_POINTS // length)
    x, mask = x.reshape(-1, length)[:rows].double(), mask.reshape(-1, length)[:rows]
    z = standardise(x, mask).values
    ramp = standardise(torch.arange(length).to(x).expand_as(x), mask).values
    z = z - ramp * (z * ramp).sum(-1, keepdim=True) / mask.sum(-1, keepdim=True).clamp(min=1)

    def lagged_products(u: Tensor) -> Tensor:
        return torch.fft.irfft(torch.fft.rfft(u, 2 * length).abs().square().sum(0))[:length]

    covariance = lagged_products(z) / lagged_products(mask.to(z)).clamp(min=1)
    return covariance / covariance[0].clamp(min=1e-8)


def find_periods(correlation: Float[Tensor, " time"], longest: int, most: int) -> tuple[int, ...]:
    """The lags of the highest distinct peaks, in rising order."""
    r = correlation.tolist()
    peaks = [
        lag
        for lag in range(2, min(longest + 1, len(r) - 1))
        if r[lag] > max(r[lag - 1], 0)
        and r[lag] >= r[lag + 1]
        and r[lag] - min(r[lag // 2 : lag]) > _LEAST_RISE
    ]
    found: list[int] = []
    for lag in sorted(peaks, key=lambda lag: -r[lag]):
        # A broad peak has several local maxima.
        if len(found) < most and all(abs(lag - other) > min(lag, *found) / 4 for other in found):
            found.append(lag)
    return tuple(sorted(found))


class SavedIntegers(nn.Module):
    """Whole numbers that a `state_dict` keeps, and that a step reads without a device sync."""

    def __init__(self, values: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.values = values

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.values, dtype=torch.int64)

    def set_extra_state(self, state: Tensor) -> None:
        self.values = tuple(state.tolist())

    def extra_repr(self) -> str:
        return str(self.values)
