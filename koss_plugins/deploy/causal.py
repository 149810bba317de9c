"""The filter's causal pass under running normalisation: over a whole series, and as one step.

A value is standardised by the mean and variance up to and including itself. They are plain
averages until `memory` values have come, and then forget at that rate.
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
from koss_plugins.ops import linear_scan
from koss_plugins.ops._observation_filter.reference import INITIAL_SPREAD, PRIOR_LIMIT

_LEAST_VARIANCE = 1e-60


def filter_series(
    layer: ObservationFilter, memory: int, x: Tensor, dt: Tensor, lower: Tensor, upper: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The estimate, the gain and the innovation of float64 (batch, time) values, with NaN gaps."""
    seen = ~x.isnan()
    count = seen.cumsum(1)
    share = seen / count.clamp(1, memory).to(x.dtype)
    x = x.nan_to_num()
    mean = linear_scan(1 - share, share * x)
    step = x - torch.nn.functional.pad(mean, (1, -1))
    scale = (linear_scan(1 - share, (1 - share) * share * step**2) + _LEAST_VARIANCE).sqrt()
    found = layer.causal((x - mean) / scale, seen, dt, lower, upper)
    estimate = torch.where(count > 0, mean + scale * found.values, torch.nan)
    return estimate, found.gain, scale * found.innovation


# The places in a stream's state. Its recent filtered values follow them.
STEPS, _COUNT, _MEAN, _VARIANCE, _LEVEL, _TREND, _SPREAD, _RECENT = range(8)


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


@numba.njit(cache=True, inline="always")
def trust(gain: np.ndarray, innovation: float, spread: float) -> float:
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
    """One column of `filter_series`. It updates `state`."""
    seen, t, recent = not math.isnan(x), int(state[STEPS]), state[_RECENT:]
    if seen:
        state[_COUNT] += 1
        share, change = 1 / min(state[_COUNT], rates[6]), x - state[_MEAN]
        state[_MEAN] += share * change
        state[_VARIANCE] = (1 - share) * (state[_VARIANCE] + share * change**2)
    mean, scale = state[_MEAN], math.sqrt(state[_VARIANCE] + _LEAST_VARIANCE)

    trend = state[_TREND] * math.exp(-rates[1] * dt)
    level = state[_LEVEL] * math.exp(-rates[0] * dt) + dt * trend
    spread = state[_SPREAD] + rates[2] * dt
    reached, prior = 0, level
    while reached < len(seasons) and seasons[reached, 0] <= t:
        reached += 1
    for p in range(reached):
        prior += seasons[p, reached] * recent[(t - int(seasons[p, 0])) % len(recent)]
    prior = min(max(prior, -PRIOR_LIMIT), PRIOR_LIMIT)

    innovation = gain = 0.0
    if seen:
        innovation = (x - mean) / scale - prior
        gain = lower + (upper - lower) * trust(gains, innovation, spread)
        spread += rates[5] * (abs(innovation) - spread)
    correction = gain * innovation
    state[_LEVEL] = level + rates[3] * correction
    state[_TREND] = trend + rates[4] * correction / (1 + dt)
    state[_SPREAD], state[STEPS] = spread, t + 1
    recent[t % len(recent)] = prior + correction
    estimate = mean + scale * (prior + correction) if state[_COUNT] else math.nan
    return estimate, gain, scale * innovation
