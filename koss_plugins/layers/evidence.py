"""How well each filter has forecast lately, as the decoder is told."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from koss_plugins._shapes import Float
from koss_plugins.layers.filters import Ahead, NextStep, Observations, track
from koss_plugins.layers.gains import SLOPE_RATES, Filtered
from koss_plugins.layers.innovations import LEAST_SIZE, squash
from koss_plugins.layers.time_axis import Trail

_FAST, _SLOW, _FAR, _PER_CYCLE = 0.93, 0.992, 0.98, 0.85  # decays
_FAR_STEPS = (4, 16)
_STAND_IN_WEIGHT = 0.02  # of an error made while a level stood in for a season
_FIRST_GUESS = 0.2  # the error that is expected after a single value, as a share of it
GENERAL_FEATURES = len(_FAR_STEPS) * (3 + len(SLOPE_RATES)) + 4
FILTER_FEATURES, PHASE_FEATURES = 3, 3


class Evidence(NamedTuple):
    unit: Float[Tensor, "batch origins 1 1"]
    """The recent error of the best filter."""
    log_errors: Float[Tensor, "batch origins 1 filters"]
    """Each filter's, in that unit."""
    at_origin: Float[Tensor, "batch origins 1 features"]
    at_phase: list[Float[Tensor, "batch origins steps phase_features"]]
    """For each period, how the errors at the phase to forecast differ from the others."""


class RecentErrors:
    """The running errors of every filter, at every step. Use it without gradients."""

    def __init__(self, filtered: Filtered, mask: Float[Tensor, "batch time 1"]) -> None:
        bank, (x, trust, _, time) = filtered.bank, filtered.seen
        self.bank, self.count, self.longest = bank, time.total(mask), float(time.longest)
        weight = trust * (self.count.now > 1)
        forecasts, known = bank.forecasts(NextStep())
        misses = [x - forecast for forecast in forecasts]

        def recent(errors: Tensor, weight: Tensor, decay: float, period: int = 1) -> Trail:
            return track(Observations(errors, weight, None, time), x.new_full((1,), decay), period)

        weights = [weight, *(weight * is_known.clamp(min=_STAND_IN_WEIGHT) for is_known in known)]
        sizes = [miss.abs() for miss in misses]
        self.fast, self.slow = (
            [recent(*pair, decay) for pair in zip(sizes, weights, strict=True)]
            for decay in (_FAST, _SLOW)
        )
        levels = bank.levels.now
        earlier = [
            time.keep(
                torch.cat([levels[..., ::2], levels[..., :1] + steps * filtered.slopes.now], -1),
                steps,
            ).lagged(steps)
            for steps in _FAR_STEPS
        ]
        self.far = recent((x - torch.cat(earlier, -1)).abs(), weight, _FAR)

        self.by_phase = []
        for season, size, miss, is_known in zip(
            bank.seasons, sizes[1:], misses[1:], known, strict=True
        ):
            # Of the middle season: alone, and with the middle residual.
            values = torch.cat([size[..., 1:2], size[..., 8:9], miss[..., 8:9]], -1)
            errors = recent(values, weight * is_known, _PER_CYCLE, season.period)
            self.by_phase.append((errors, time.keep(is_known, season.period)))

        shares = torch.cat([1 - mask, (x == bank.zero) * mask], -1)
        self.shares = recent(shares, torch.ones_like(mask), _FAST)
        self.misses = [time.keep(miss) for miss in misses]
        self.mask, self.trust = time.keep(mask), time.keep(trust)

    def at(self, ahead: Ahead) -> Evidence:
        fast, slow, last = (
            torch.cat([ahead.latest(x) for x in group], -1)
            for group in (self.fast, self.slow, self.misses)
        )
        bank, count = self.bank, ahead.latest(self.count)
        level = (ahead.latest(bank.levels)[..., :1] - ahead.constant(bank.zero)).abs()
        floor = 0.005 * slow[..., 1:2] + _FIRST_GUESS * level * (count < 2) + LEAST_SIZE
        fast, slow = (fast + floor).log(), (slow + floor).log()
        errors = (fast + slow) / 2
        best = errors.amin(-1, keepdim=True)
        unit = best.exp()

        at_phase, usual = [], pad(unit.new_full((2,), 0.7), (0, 1))
        for season, trails in zip(bank.seasons, self.by_phase, strict=True):
            by_phase, is_scored = (ahead.in_phase(x, season.period) for x in trails)
            at_phase.append((squash(by_phase / unit) - usual) * is_scored)

        general = [
            ((ahead.latest(self.far) + floor).log() - best) / 2,
            count.clamp(1.0, self.longest).log() / 3 - 1.5,
            2 * ahead.latest(self.shares),
            ahead.latest(self.trust),
        ]
        last = squash(last * ahead.latest(self.mask) / unit) / 2
        per_filter = torch.stack([fast - best, slow - best, last], -1).flatten(-2)
        return Evidence(unit, errors - best, torch.cat([*general, per_filter], -1), at_phase)
