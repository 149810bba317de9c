"""Which periods are worth a backtest, from the autocorrelation of the training part."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from koss_plugins._shapes import Bool, Float
from koss_plugins.layers.normalisation import standardise

# Quarters, months and weeks of a year; days of a week; and hours to minutes of a day.
CALENDAR = (4, 12, 52, 5, 7, 24, 48, 96, 144, 288, 1440)
_LEAST_CYCLES = 3  # of a day; with fewer it is likelier that the steps are something else
_SIGNIFICANT = 4.0  # standard deviations
_LONGER = {5: 260, 7: 365}
_LEAST_STRENGTH, _AS_STRONG = 0.02, 0.7


def _tamed(x: Tensor, mask: Tensor) -> Tensor:
    """Standardised, with outliers cut back."""
    z = standardise(x, mask).values
    usual = (z.abs().sum(-1, keepdim=True) / mask.sum(-1, keepdim=True).clamp(min=1)).clamp(
        min=1e-9
    )
    return standardise((z / (3 * usual)).tanh(), mask).values


def _autocorrelation(x: Tensor, mask: Tensor) -> tuple[Float[Tensor, " time"], Tensor]:
    """Pooled over series, and the number of pairs at each lag."""
    z = _tamed(x, mask)

    def products(u: Tensor) -> Tensor:
        spectrum = torch.fft.rfft(u.float(), 2 * u.shape[-1]).abs().square().sum(0)
        return torch.fft.irfft(spectrum)[: u.shape[-1]]

    pairs = products(mask).clamp(min=1)
    covariance = products(z) / pairs
    return covariance / covariance[0].clamp(min=1e-9), pairs


def strengths(
    x: Float[Tensor, "series time"], mask: Bool[Tensor, "series time"], longest: int
) -> Float[Tensor, " lags"]:
    """How far each lag stands out as a period, less what chance would give.

    That is the rise of the autocorrelation from half the lag to the whole. A sharp pattern shows it
    in the changes, and a smooth one under noise in the values.
    """
    of_changes, pairs = _autocorrelation(x.diff(), mask[:, 1:] & mask[:, :-1])
    of_values, _ = _autocorrelation(x, mask)
    lags = torch.arange(min(longest + 1, len(of_changes) * 2 // 3), device=x.device)

    def halfway(correlation: Tensor) -> Tensor:
        return (correlation[lags // 2] + correlation[(lags + 1) // 2]) / 2

    sharp = of_changes[lags] - halfway(of_changes).clamp(min=0)
    smooth = (of_values[lags] - halfway(of_values)) / 2
    return torch.where(lags > 1, sharp + smooth.clamp(min=-0.1) - 2.5 * pairs[lags].rsqrt(), -1)


def calendar(length: int, longest: int) -> list[int]:
    """The calendar's periods that series of this length can show."""
    return [
        period
        for period in CALENDAR
        if period <= longest and period * (1.5 if period % 24 else _LEAST_CYCLES) < length
    ]


def steadiest(x: Tensor, mask: Tensor, periods: Sequence[int]) -> list[int]:
    """The period at whose phases the mean changes differ most, if that is significant.

    Means over all cycles find a pattern that is too faint to show in the autocorrelation.
    """
    seen = mask[:, 1:] & mask[:, :-1]
    z, scores = _tamed(x.diff(), seen), {}
    varies = z.abs().amax(-1) > 0.5
    for period in periods if varies.any() else ():
        sums, counts = (
            pad(u[varies], (0, -u.shape[1] % period)).unflatten(1, (-1, period)).sum(1)
            for u in (z, seen.to(z))
        )
        freedom = ((counts > 0).sum(1) - 1).sum().clamp(min=1)
        chi_square = (sums.square() / counts.clamp(min=1)).sum()
        scores[period] = float((chi_square - freedom) / (2 * freedom).sqrt())
    best = sorted(scores, key=scores.__getitem__)[-1:]
    return [period for period in best if scores[period] > _SIGNIFICANT]


def _snapped(peak: int, exact: Sequence[int]) -> int:
    """A smooth cycle has a broad peak, whose top may lie a little off."""
    return next((period for period in exact if abs(peak - period) <= 0.025 * period), peak)


def first_periods(strength: Float[Tensor, " lags"], usual: Sequence[int]) -> list[int]:
    """The likeliest of the `usual` periods, and the shortest peak that is about the highest."""
    usual = [period for period in usual if period < len(strength)]
    found = sorted(usual, key=lambda period: -strength[period])[:2]
    found = [
        period for period in found if strength[period] > _LEAST_STRENGTH * math.log(period) / 2
    ]
    if len(strength) and (best := float(strength.max())) > _LEAST_STRENGTH:
        rising = int((strength > _AS_STRONG * best).int().argmax())
        found.append(_snapped(rising + int(strength[rising : rising * 5 // 4 + 1].argmax()), usual))

    def is_repeat(period: int) -> bool:
        parts = (other for other in found if other < period and period % other == 0)
        return any(strength[other] > _AS_STRONG * strength[period] for other in parts)

    return [period for period in dict.fromkeys(found) if not is_repeat(period)]


def next_on_calendar(period: int) -> int | None:
    """The year of a week, and the week of a day."""
    return _LONGER.get(period, 7 * period if period in CALENDAR and period % 24 == 0 else None)


def stands_out(strength: Float[Tensor, " lags"], short: int, longer: int) -> bool:
    """Whether the series is more like itself a longer period ago than two short ones later."""
    lag = short * round(longer / short)
    return lag < len(strength) and bool(
        strength[lag] - strength[lag - 2 * short] > _LEAST_STRENGTH / 2
    )


def unexplained_peak(strength: Float[Tensor, " lags"], first: int) -> int | None:
    """A longer period that is no mere repeat of the first."""
    lags = torch.arange(len(strength), device=strength.device)
    repeat = strength[(lags - 1) % first + 1].maximum(strength[(lags - first).clamp(min=0)])
    excess = torch.where(lags > 1.5 * first, strength - repeat.clamp(min=0), -1)
    peak = int(excess.argmax())
    is_clear = excess[peak] > 3 * _LEAST_STRENGTH
    return _snapped(peak, [first * round(peak / first)]) if is_clear else None
