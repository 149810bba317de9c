"""Level and seasonal filters, and the forecasts that each of them gives.

    level[t]    = level[t-1]    + gain * (x[t] - level[t-1])
    season[t]   = season[t-P]   + gain * (x[t] - season[t-P])
    residual[t] = residual[t-1] + gain * (x[t] - season[t-P] - residual[t-1])
    anomaly[t]  = anomaly[t-P]  + gain * (x[t] - base[t] - anomaly[t-P])

Tensors are (batch, time, filters). A series starts at step 0, with the value 0.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from koss_plugins._shapes import Float, Int
from koss_plugins.layers.time_axis import WHOLE, Timeline, Trail, at

_LEAST_WEIGHT = 1e-12  # keeps 0 / 0 and subnormal numbers out of a long gap
_LARGEST_RATIO = 6.0


class Observations(NamedTuple):
    values: Float[Tensor, "batch time 1"]
    weight: Float[Tensor, "batch time 1"]
    """How far each value is believed: 0 where it is missing, and at most 1."""
    greatest_gain: Float[Tensor, "batch time 1"] | None = None
    time: Timeline = WHOLE


def track(
    seen: Observations, decay: Float[Tensor, "batch time filters"], period: int = 1, reach: int = 1
) -> Trail:
    """A Kalman filter in information form, for each decay. Its state is a weighted mean.

        information[t] = decay[t] * information[t-1] + weight[t]
        gain[t]        = weight[t] / information[t]

    So the gain starts at 1, is 0 in a gap and high after one, and a value that was hardly
    believed is soon overwritten. The values may have one more axis than the weight. With a
    period, each phase has a filter of its own.
    """
    time, weight = seen.time, seen.weight.expand(*seen.weight.shape[:-1], decay.shape[-1])
    gain = weight / time.scan(decay, weight + _LEAST_WEIGHT, period).now
    if seen.greatest_gain is not None:
        is_first = time.total(weight > 0, period).now == 1
        gain = gain.minimum(torch.where(is_first, 1, seen.greatest_gain))
    if seen.values.ndim > gain.ndim:
        gain = gain[..., None, :]
    return time.scan(1 - gain, gain * seen.values, period, reach)


def is_phase_known(seen: Observations, period: int, reach: int = 1) -> Trail:
    """1 from the first observation of each phase on."""
    weights = seen.time.total(seen.weight, period, reach)
    return Trail._make(None if x is None else x.sign().detach() for x in weights)


class Viewpoint(Protocol):
    """Where forecasts are made from, and for which steps."""

    def latest(self, x: Trail) -> Tensor:
        """A state at the origin."""

    def in_phase(self, x: Trail, period: int, offset: int = 0) -> Tensor:
        """The newest seasonal state whose phase is `offset` past that of the step to forecast."""

    def constant(self, x: Float[Tensor, "batch 1 channels"]) -> Tensor:
        """What is the same at every step."""


class NextStep:
    """Every step, as it was forecast from the one before."""

    def latest(self, x: Trail) -> Tensor:
        return x.lagged()

    def in_phase(self, x: Trail, period: int, offset: int = 0) -> Tensor:
        return x.lagged(period - offset)

    def constant(self, x: Tensor) -> Tensor:
        return x


class Ahead(NamedTuple):
    """Some steps after each of some origins. Results are (batch, origins, steps, ...)."""

    origins: Int[Tensor, "batch origins 1"]
    """The last step that is seen. After a stretch of no steps it is -1."""
    steps: Int[Tensor, "batch origins steps"]
    """From 1."""
    skipped: int = 0
    """So many steps after an origin have no covariates, whatever later origins know of them."""

    def latest(self, x: Trail) -> Tensor:
        steps = x.now.shape[1]
        if x.before is None or steps > 1:
            return at(x.now, self.origins)
        only = (x.now if steps else x.before[:, -1:])[:, :, None]
        return only.expand(-1, self.origins.shape[1], *only.shape[2:])

    def cycles(self, period: int, offset: int = 0) -> Tensor:
        return ((self.steps + (offset + period - 1)) // period).clamp(min=1)

    def in_phase(self, x: Trail, period: int, offset: int = 0) -> Tensor:
        return x.at(self.origins + self.steps + offset - period * self.cycles(period, offset))

    def constant(self, x: Tensor) -> Tensor:
        return x[:, None]


class Memory(NamedTuple):
    """How a group of filters treats its information at each step."""

    decay: Float[Tensor, "batch time filters"]
    weight: Float[Tensor, "batch time filters"]

    def of(self, seen: Observations, values: Tensor, is_known: Tensor | float = 1) -> Observations:
        return seen._replace(values=values, weight=self.weight * is_known)


class SeasonalMemory(NamedTuple):
    season: Memory
    residual: Memory
    anomaly: Memory | None = None
    """With it, a period also gets a smoothed season, and seasons that scale with the level."""


def whole_cycles(periods: Sequence[int]) -> int:
    """The last period, in whole cycles of the first if that is near: 364 days keep the weekdays."""
    rounded = periods[0] * round(periods[-1] / periods[0])
    return rounded if abs(rounded / periods[-1] - 1) < 0.005 else periods[-1]


class Season:
    """The filters of one period. `base` is a forecast that knows nothing of that period."""

    def __init__(
        self, seen: Observations, memory: SeasonalMemory, periods: Sequence[int], base: Tensor
    ) -> None:
        x, first, self.exact_period = seen.values, periods[0], periods[-1]
        self.period = whole_cycles(periods)  # the anomaly keeps the exact one, and so the dates
        self.neighbour = first if self.period >= 3 * first else 1
        along = self.period, self.period + (0 if memory.anomaly is None else self.neighbour)
        self.is_known = is_phase_known(seen, *along)
        self.states = track(memory.season.of(seen, x), memory.season.decay, *along)
        self.anomaly = None
        if memory.anomaly is not None:
            misses = memory.anomaly.of(seen, x - base)
            self.anomaly = track(misses, memory.anomaly.decay, self.exact_period)
        profile, was_known = self.profiles(NextStep())
        surprises = memory.residual.of(seen, (x - profile)[..., None], was_known)
        self.residual = track(surprises, memory.residual.decay)
        """(batch, time, seasons, residuals)"""
        self.next_step = profile, was_known, self.residual.lagged()

    def profiles(self, view: Viewpoint) -> tuple[Tensor, Tensor]:
        """Each season at the phase to forecast, and whether that phase has been observed."""
        profile, is_known = (view.in_phase(x, self.period) for x in (self.states, self.is_known))
        if self.anomaly is not None:
            total, count = profile[..., 1:2], is_known
            for offset in (-self.neighbour, self.neighbour):
                total = total + view.in_phase(self.states, self.period, offset)[..., 1:2]
                count = count + view.in_phase(self.is_known, self.period, offset)
            profile = torch.cat([profile, total / count.clamp(min=1)], -1)
        return profile, is_known

    def parts(self, view: Viewpoint) -> tuple[Tensor, Tensor, Tensor]:
        """The profiles, whether they are known, and the residuals."""
        if isinstance(view, NextStep):
            return self.next_step
        return *self.profiles(view), view.latest(self.residual)


def _base(levels: Tensor, parts: tuple[Tensor, Tensor, Tensor] | None) -> Tensor:
    """A slow forecast: by the level, or by a period's slowest season and residual."""
    if parts is None:
        return levels[..., 3:4]
    profile, is_known, residual = parts
    return torch.lerp(levels[..., 3:4], profile[..., -2:-1] + residual[..., -2, -1:], is_known)


class Bank:
    """The states of all filters at every step. `zero` is what a value of 0 has become."""

    def __init__(
        self,
        seen: Observations,
        zero: Float[Tensor, "batch 1 1"],
        level: Memory,
        seasonal: Sequence[SeasonalMemory],
        periods: Sequence[int],
    ) -> None:
        self.levels, self.zero = track(level.of(seen, seen.values), level.decay), zero
        self.seasons: list[Season] = []
        parts = None
        for count, memory in enumerate(seasonal[: len(periods)], start=1):
            base = _base(self.levels.lagged(), parts)
            self.seasons.append(Season(seen, memory, periods[:count], base))
            parts = self.seasons[-1].next_step

    def forecasts(self, view: Viewpoint) -> tuple[list[Tensor], list[Tensor]]:
        """The levels' forecasts and each period's, and whether each period knows the phase.

        A period gives its seasons, each of them plus each residual, the scaled ones, and then the
        base plus each anomaly. Where it doesn't know the phase, a level stands in.
        """
        levels, parts = view.latest(self.levels), None
        forecasts, known = [levels], []
        for season in self.seasons:
            base, parts = _base(levels, parts), season.parts(view)
            profile, is_known, residual = parts
            found = [profile, (profile[..., None] + residual).flatten(-2)]
            if season.anomaly is not None:
                zero, change = view.constant(self.zero), residual[..., :2, 1]
                ratio = _ratio(profile[..., :2] - zero, levels[..., 2:3] - zero - change)
                found.append(profile[..., :2] + ratio * change)
                found.append(base + view.in_phase(season.anomaly, season.exact_period))
            forecasts.append(torch.lerp(levels[..., 1:2], torch.cat(found, -1), is_known))
            known.append(is_known)
        return forecasts, known


def _ratio(part: Tensor, whole: Tensor) -> Tensor:
    """A season over its own mean, where that has a meaning, and otherwise 1."""
    part, whole = part.detach(), whole.detach()
    is_ratio = (part >= 0) & (whole * _LARGEST_RATIO > part)
    return torch.where(is_ratio, part / torch.where(is_ratio, whole, 1), 1)
