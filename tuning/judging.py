"""Which forecasts score a trial, and whether two trials differ by more than chance."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

_VALIDATION_SHARE = 0.2
_FEWEST_ORIGINS, _MOST_ORIGINS, _FORECASTS = 4, 64, 1000
_MOST_GROUPS = 32  # of series; the losses travel with each trial's result
# Noise that one pair of fits can't show, as shares of the loss: that of fitting again, and that of
# a single forecast.
_REFIT_NOISE, _FORECAST_NOISE = 0.01, 0.1
_STANDARD_ERRORS = 2.0


def default_val_size(length: int, horizon: int) -> int:
    """A fifth of a series, with room for several origins where half of it can be spared.

    Args:
        length: Steps of the series.
        horizon: Steps from an origin to the end of its forecast.
    """
    least = max(horizon, min(horizon + _FEWEST_ORIGINS - 1, length // 2))
    return max(least, min(int(_VALIDATION_SHARE * length), _MOST_ORIGINS * horizon))


class Origins(NamedTuple):
    """Evenly spaced forecasts, of which the last ends where the validation part does.

    Args:
        number: Forecasts of each series.
        stride: Steps between them.
        horizon: Steps from an origin to the end of its forecast.
    """

    number: int
    stride: int
    horizon: int

    @classmethod
    def within(
        cls, val_size: int, horizon: int, series: int, stride: int | None = None
    ) -> "Origins":
        """The origins of a validation part.

        Args:
            val_size: Its steps.
            horizon: Steps from an origin to the end of its forecast.
            series: How many are forecast. The more there are, the fewer origins each needs.
            stride: Steps between origins. None suits them to `series`.
        """
        room = val_size - horizon
        if stride is not None:
            return cls(1 + room // stride, stride, horizon)
        number = min(1 + room, max(_FEWEST_ORIGINS, min(_MOST_ORIGINS, _FORECASTS // series)))
        return cls(number, max(1, room // max(1, number - 1)), horizon)

    @property
    def span(self) -> int:
        """Steps from the first origin to the end."""
        return self.horizon + self.stride * (self.number - 1)

    @property
    def independent(self) -> float:
        """Forecasts that overlap count only for the steps that they add."""
        return min(self.number, self.span / self.horizon)


def usual_changes(history: Iterable[Any]) -> np.ndarray:
    """Each series' mean absolute change. One that never changes takes the others' median.

    Args:
        history: The training part of each series, with NaN where missing.
    """
    observed = (x[~np.isnan(x)] for x in (np.asarray(series, float) for series in history))
    sizes = np.array([np.abs(np.diff(x)).sum() / max(1, len(x) - 1) for x in observed])
    return np.where(sizes > 0, sizes, np.median(sizes[sizes > 0]) if sizes.any() else 1)


def pooled(losses: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Losses by group of series and origin, whose plain mean is the weighted mean of all.

    Args:
        losses: Of each forecast, as (series, origins).
        weights: How much each counts. The loss of one that has none may be NaN.
    """
    if not weights.any():
        raise ValueError("the validation part has no observed value to score; raise val_size")
    groups, shares = min(len(losses), _MOST_GROUPS), weights / weights.sum()
    parts = np.where(weights > 0, losses, 0) * shares
    sums = np.stack([parts[group::groups].sum(0) for group in range(groups)])
    return sums * sums.size


def noise(start: np.ndarray, trial: np.ndarray, origins: Origins) -> float:
    """How far two trials' mean losses may differ by chance: two standard errors.

    It counts both that other series and that other dates might have been forecast.

    Args:
        start: The `pooled` losses of the trial to beat.
        trial: Those of the trial that is judged.
        origins: Where both were scored.
    """
    difference, groups = trial - start, len(start)
    by_series = difference.mean(1).var() / max(1, groups - 1)
    by_origin = difference.mean(0).var(ddof=int(origins.number > 1)) / origins.independent
    unseen = _REFIT_NOISE + _FORECAST_NOISE / (groups * origins.independent)
    return _STANDARD_ERRORS * math.sqrt(by_series + by_origin + (unseen * start.mean()) ** 2)
