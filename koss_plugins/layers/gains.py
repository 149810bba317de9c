"""The filters whose gains the state block sets."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from koss_plugins._shapes import Float
from koss_plugins.layers.derivative import Derivative
from koss_plugins.layers.filters import Bank, Memory, Observations, SeasonalMemory, track
from koss_plugins.layers.innovations import MOST_PERIODS
from koss_plugins.layers.time_axis import Trail

# How fast each filter forgets, until the block says otherwise: per step, or per cycle.
LEVEL_RATES = (2.5, 0.7, 0.25, 0.08, 0.02, 0.003)
SLOPE_RATES = (0.5, 0.1, 0.012)
SEASON_RATES = (1.8, 0.35, 0.06)
RESIDUAL_RATES = (1.8, 0.25, 0.03)
ANOMALY_RATES = (0.5, 0.08)
_SEASONAL_RATES = (SEASON_RATES, RESIDUAL_RATES, ANOMALY_RATES)
_GROUPS = (SLOPE_RATES, LEVEL_RATES, *_SEASONAL_RATES * MOST_PERIODS)
_LOG_RATE_RANGE = (-9.0, 2.5)
_REJECTED = 0.15  # a gain below this falls away fast
_LEAST_LOGIT = -16.0
_ABSURD, _ENOUGH_VALUES = 100.0, 8


class Controls(NamedTuple):
    """What the user knows about each step: its length, and the bounds of its gain."""

    dt: Float[Tensor, "batch time 1"] | None = None
    lower: Float[Tensor, "batch time 1"] | None = None
    upper: Float[Tensor, "batch time 1"] | None = None


class Filtered(NamedTuple):
    bank: Bank
    slopes: Trail
    seen: Observations
    """With the gain that each observation got as its weight."""
    trust_logit: Float[Tensor, "batch time 1"]


def _credibility(seen: Observations) -> Float[Tensor, "batch time 1"]:
    """1, but near 0 for a value that dwarfs all the variation before it. The next one counts again.

    The block measures by typical innovations, and beside those any sale of a slow item is huge.
    """
    x = seen.values.detach()
    count, squares = (seen.time.total(part).lagged() for part in (seen.weight, x.square()))
    size = (squares / count.clamp(min=1)).sqrt()
    is_absurd = (x.abs() > _ABSURD * size) & (size > 0) & (count >= _ENOUGH_VALUES)
    return torch.where(is_absurd, (_ABSURD * size / x.abs()).clamp(min=1e-4) ** 3, 1)


class AdaptiveFilters(nn.Module):
    """From the block's state: how far to believe each value, and how fast each filter forgets."""

    log_rates: Tensor

    def __init__(self, size: int, derivative: Derivative) -> None:
        super().__init__()
        self.derivative = derivative
        log_rates = torch.tensor(sum(_GROUPS, ())).log()
        self.register_buffer("log_rates", log_rates, persistent=False)
        self.trust = nn.Linear(size, 1)
        self.weighting = nn.Linear(size, len(log_rates))
        self.forgetting = nn.Linear(size, len(log_rates))
        with torch.no_grad():
            for layer, bias in ((self.trust, 1.0), (self.weighting, 0.5), (self.forgetting, 0.0)):
                layer.weight.mul_(0.1)
                layer.bias.fill_(bias)

    def forward(
        self,
        state: Float[Tensor, "batch time size"],
        seen: Observations,
        zero: Float[Tensor, "batch 1 1"],
        periods: Sequence[int],
        controls: Controls,
    ) -> Filtered:
        dt, lower, upper = controls
        sizes = [len(group) for group in _GROUPS[: 2 + len(_SEASONAL_RATES) * len(periods)]]

        def per_filter(layer: nn.Linear) -> Tensor:
            return 2 * linear(state, layer.weight[: sum(sizes)], layer.bias[: sum(sizes)])

        def bounded(gain: Tensor) -> Tensor:
            if upper is not None or lower is not None:
                least = 0 if lower is None else lower
                gain = least + ((1 if upper is None else upper) - least) * gain
            return gain * seen.weight

        trust_logit = 3 * self.trust(state)
        trust = trust_logit.clamp(min=_LEAST_LOGIT).sigmoid()
        if not self.training:  # a hundredth of a wild value is still wild; training needs the slope
            trust = trust * (trust / _REJECTED).clamp(1e-2, 1.0).square()
            trust = trust * _credibility(seen)
        shares = per_filter(self.weighting).clamp(min=_LEAST_LOGIT / 3).sigmoid()
        weights = bounded(trust * shares).split(sizes, -1)
        log_rates = self.log_rates[: sum(sizes)] + per_filter(self.forgetting)
        rates = log_rates.clamp(*_LOG_RATE_RANGE).exp()
        if dt is not None:  # seasons count rows
            in_time = [
                group not in (SEASON_RATES, ANOMALY_RATES) for group in _GROUPS for _ in group
            ]
            rates = rates * dt ** dt.new_tensor(in_time[: sum(sizes)])
        decays = (-rates).exp().split(sizes, -1)
        slope, level, *others = (Memory(*x) for x in zip(decays, weights, strict=True))
        seasonal = [SeasonalMemory(*others[i : i + 3]) for i in range(0, len(others), 3)]
        seen = seen._replace(weight=bounded(trust), greatest_gain=upper)
        bank = Bank(seen, zero, level, seasonal, periods)

        # The steps of a gap count too, as the level makes up for them after it.
        change = self.derivative(bank.levels.now[..., :1], seen.time)
        weight = shares[..., : sizes[0]] * seen.time.keep(torch.ones_like(change)).lagged()
        if dt is not None:
            change, weight = change / dt.clamp(min=1e-3), weight * dt.clamp(max=1)
        slopes = track(Observations(change, weight, time=seen.time), slope.decay)
        return Filtered(bank, slopes, seen, trust_logit)
