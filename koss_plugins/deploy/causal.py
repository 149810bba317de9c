"""The filter's causal pass under running normalisation: over a whole series, and as one step.

A value is standardised by the mean and variance up to and including itself. They are plain
averages until `memory` values have come, and then forget at that rate. A value that the season
echoes is first brought from the scale of its own time to that of the present.
"""

import math
from typing import NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from koss_plugins._shapes import Float
from koss_plugins.deploy.gain_table import INNOVATION_CELLS, SPREAD_CELLS
from koss_plugins.layers.filter import ObservationFilter
from koss_plugins.ops._observation_filter.reference import INITIAL_SPREAD, PRIOR_LIMIT

_LEAST_VARIANCE = 1e-60
# Past the first few values, up to two outliers in a row are cut back: to 4 deviations for the mean
# and variance, and to 10 for the filter, which never trained on more. A third is a new level.
_SETTLED, _OUTLIERS_IN_A_ROW, _OUTLIER, _FARTHEST = 8, 2, 4.0, 10.0

# The places in a stream's state. Its recent filtered values follow them.
STEPS, _COUNT, _MEAN, _VARIANCE, _OUTLIERS, _LEVEL, _TREND, _SPREAD, _RECENT = range(9)


@numba.njit(cache=True)
def _frame(state: np.ndarray, x: float, memory: float) -> tuple[float, float, float]:
    """The running mean and deviation after `x`, and `x` as the filter is to see it."""
    if not math.isnan(x):
        state[_COUNT] += 1
        share, change = 1 / min(state[_COUNT], memory), x - state[_MEAN]
        limit = _OUTLIER * math.sqrt(state[_VARIANCE])
        is_outlier = state[_COUNT] > _SETTLED and abs(change) > limit > 0
        state[_OUTLIERS] = is_outlier * (state[_OUTLIERS] + 1)
        if 0 < state[_OUTLIERS] <= _OUTLIERS_IN_A_ROW:
            x = state[_MEAN] + math.copysign(min(abs(change), limit * _FARTHEST / _OUTLIER), change)
            change = math.copysign(limit, change)
        state[_MEAN] += share * change
        state[_VARIANCE] = (1 - share) * (state[_VARIANCE] + share * change**2)
    return state[_MEAN], math.sqrt(state[_VARIANCE] + _LEAST_VARIANCE), x


@numba.njit(cache=True)
def _frames(x: np.ndarray, memory: float) -> np.ndarray:
    state, found = np.zeros(_RECENT), np.empty((3, len(x)))
    for t in range(len(x)):
        found[0, t], found[1, t], found[2, t] = _frame(state, x[t], memory)
    return found


def filter_series(
    layer: ObservationFilter, memory: int, x: Float[Tensor, " time"], *controls: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The estimate, gain and innovation of float64 values. `controls` are dt and the bounds."""
    seen = ~x.isnan()
    mean, scale, kept = torch.from_numpy(_frames(x.numpy(), float(memory)))
    dynamics = layer.dynamics(len(x))
    earlier = (torch.arange(len(x))[:, None] - torch.tensor(dynamics.periods).long()).clamp(min=0)
    dynamics = dynamics._replace(mix=dynamics.mix * scale[earlier] / scale[:, None])
    z, mask, dt, lower, upper = (c[None] for c in ((kept - mean) / scale, seen, *controls))
    found = layer.causal(z, mask, dt, lower, upper, dynamics)
    excess = (x - kept).nan_to_num()
    estimate = mean + scale * found.values[0] + lower[0] * excess
    estimate = torch.where(seen.cumsum(0) > 0, estimate, torch.nan)
    return estimate, found.gain[0], scale * found.innovation[0] + excess


class Weights(NamedTuple):
    """What `step` reads, as float64 arrays."""

    rates: Float[np.ndarray, "7"]
    """The filter's six, then the memory."""
    seasons: Float[np.ndarray, "periods 1+periods"]
    """For each period, rising: its length, then its weight as one, two, ... come into reach."""
    gain: Float[np.ndarray, "rows columns"]
    """A gain table, or a row of (w1, w1, b1, w2, b2) for each hidden unit."""

    @classmethod
    def of(cls, layer: ObservationFilter, memory: int) -> "Weights":
        periods = list(layer.periods.values)
        rates, mix, _ = layer.dynamics(max(periods, default=0) + 1)
        seasons = torch.cat([torch.tensor(periods)[:, None], mix[periods].T], dim=1)
        w1, b1, w2, b2 = layer.network()
        units = torch.column_stack([w1, b1, w2[0], b2.expand_as(b1)])
        parts = torch.cat([rates, torch.tensor([memory])]), seasons, getattr(layer, "table", units)
        return cls(*(part.double().contiguous().numpy() for part in parts))

    def initial_state(self) -> np.ndarray:
        state = np.zeros(_RECENT + int(self.seasons[:, 0].max(initial=1)))
        state[_SPREAD] = INITIAL_SPREAD
        return state


@numba.njit(cache=True)
def _trust(gain: np.ndarray, innovation: float, spread: float) -> float:
    if gain.shape[1] == SPREAD_CELLS:
        row = int((innovation / (1 + abs(innovation)) + 1) * (INNOVATION_CELLS / 2))
        column = int(spread / (1 + spread) * SPREAD_CELLS)
        return gain[min(row, INNOVATION_CELLS - 1), min(column, SPREAD_CELLS - 1)]
    logit = gain[0, 4]
    for j in range(len(gain)):
        logit += gain[j, 3] * max(0.0, gain[j, 0] * innovation + gain[j, 1] * spread + gain[j, 2])
    return 1 / (1 + math.exp(-logit))


@numba.njit(cache=True)
def step(
    state: np.ndarray,
    rates: np.ndarray,
    seasons: np.ndarray,
    gains: np.ndarray,
    x: float,
    dt: float,
    lower: float,
    upper: float,
) -> tuple[float, float, float]:
    """One step of `filter_series`. It updates `state`."""
    seen, t, recent = not math.isnan(x), int(state[STEPS]), state[_RECENT:]
    mean, scale, kept = _frame(state, x, rates[6])

    trend = state[_TREND] * math.exp(-rates[1] * dt)
    level = state[_LEVEL] * math.exp(-rates[0] * dt) + dt * trend
    spread = state[_SPREAD] + rates[2] * dt
    reached, prior = 0, level
    while reached < len(seasons) and seasons[reached, 0] <= t:
        reached += 1
    for p in range(reached):
        prior += seasons[p, reached] * recent[(t - int(seasons[p, 0])) % len(recent)] / scale
    prior = min(max(prior, -PRIOR_LIMIT), PRIOR_LIMIT)

    innovation = gain = excess = 0.0
    if seen:
        innovation, excess = (kept - mean) / scale - prior, x - kept
        gain = lower + (upper - lower) * _trust(gains, innovation, spread)
        spread += rates[5] * (abs(innovation) - spread)
    correction = gain * innovation
    state[_LEVEL] = level + rates[3] * correction
    state[_TREND] = trend + rates[4] * correction / (1 + dt)
    state[_SPREAD], state[STEPS] = spread, t + 1
    recent[t % len(recent)] = scale * (prior + correction)
    estimate = mean + scale * (prior + correction) + lower * excess if state[_COUNT] else math.nan
    return estimate, gain, scale * innovation + excess
