"""How well each filter has forecast lately, as the decoder is told."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from koss_plugins._shapes import Float
from koss_plugins.layers.filters import Ahead, NextStep, Observations, track, track_phases
from koss_plugins.layers.gains import SLOPE_RATES, Filtered
from koss_plugins.layers.innovations import LEAST_SIZE, squash
from koss_plugins.layers.time_axis import lagged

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


@torch.no_grad()
def weigh_evidence(filtered: Filtered, mask: Tensor, ahead: Ahead) -> Evidence:
    bank, (x, trust, _, backend) = filtered.bank, filtered.seen
    count = mask.cumsum(1)
    weight = trust * (count > 1)
    forecasts, known = bank.forecasts(NextStep())
    misses = [x - forecast for forecast in forecasts]

    def recent(errors: Tensor, weight: Tensor, decay: float) -> Tensor:
        return ahead.latest(
            track(Observations(errors, weight, None, backend), x.new_full((1,), decay))
        )

    weights = [weight, *(weight * is_known.clamp(min=_STAND_IN_WEIGHT) for is_known in known)]
    sizes = [miss.abs() for miss in misses]
    fast, slow = (
        torch.cat([recent(*pair, decay) for pair in zip(sizes, weights, strict=True)], -1)
        for decay in (_FAST, _SLOW)
    )
    count, level = ahead.latest(count), ahead.latest(bank.levels[..., :1] - bank.zero).abs()
    floor = 0.005 * slow[..., 1:2] + _FIRST_GUESS * level * (count < 2) + LEAST_SIZE
    fast, slow = (fast + floor).log(), (slow + floor).log()
    errors = (fast + slow) / 2
    best = errors.amin(-1, keepdim=True)
    unit = best.exp()

    far = []
    for steps in _FAR_STEPS:
        trends = bank.levels[..., :1] + steps * filtered.slopes
        earlier = lagged(torch.cat([bank.levels[..., ::2], trends], -1), steps)
        error = recent((x - earlier).abs(), weight * (mask.cumsum(1) > 1), _FAR)
        far.append(((error + floor).log() - best) / 2)

    at_phase, usual = [], pad(x.new_full((2,), 0.7), (0, 1))
    for season, size, miss, is_known in zip(
        bank.seasons, sizes[1:], misses[1:], known, strict=True
    ):
        # Of the middle season: alone, and with the middle residual.
        values = torch.cat([size[..., 1:2], size[..., 8:9], miss[..., 8:9]], -1)
        seen = Observations(values, weight * is_known, None, backend)
        by_phase = track_phases(seen, x.new_full((1,), _PER_CYCLE), season.period)
        by_phase = ahead.in_phase(by_phase, season.period)
        is_scored = ahead.in_phase(is_known, season.period)
        at_phase.append((squash(by_phase / unit) - usual) * is_scored)

    last = torch.cat([ahead.latest(miss) for miss in misses], -1) * ahead.latest(mask)
    shares = torch.cat([1 - mask, (x == bank.zero) * mask], -1)
    general = [
        count.clamp(min=1).log() / 3 - 1.5,
        2 * recent(shares, torch.ones_like(mask), _FAST),
        ahead.latest(trust),
    ]
    per_filter = torch.stack([fast - best, slow - best, squash(last / unit) / 2], -1).flatten(-2)
    return Evidence(unit, errors - best, torch.cat([*far, *general, per_filter], -1), at_phase)
