"""What the other series, and the lags, say about each step to forecast.

A state sums up the past, but can't hold a value for each step ahead. These are read at that step.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from koss_plugins._shapes import Float
from koss_plugins.layers.decoder import Decoded
from koss_plugins.layers.filters import Ahead, Observations, is_phase_known, track
from koss_plugins.layers.innovations import LEAST_SIZE, MOST_PERIODS, squash
from koss_plugins.layers.time_axis import Trail

_FAST_DECAY, _SLOW_DECAY, _LOADING_DECAY, _ERROR_DECAY = 0.3, 0.9, 0.99, 0.97
_SEASON_DECAY, _RESIDUAL_DECAYS = 0.75, (0.65, 0.95)
LEVEL_HINTS = 3
_LARGEST_HINT = 12.0
_FEWEST_ERRORS = 3
_SHARPNESS = 4.0  # as in the decoder


class Shared(NamedTuple):
    """How a series moves with the others, from a running regression of its deviation on theirs."""

    loading: Float[Tensor, "rows time 1"]
    hints: Trail
    """The shared part of its latest move, the rest of that move, and the shared level."""

    @classmethod
    def of(cls, deviations: Observations) -> "Shared":
        x = deviations.values
        fast, slow = (
            track(deviations, x.new_full((1,), d)).now for d in (_FAST_DECAY, _SLOW_DECAY)
        )
        own, others = (x - slow).detach().unbind(-1)
        products = deviations._replace(values=torch.stack([own * others, others * others], -1))
        moments = track(products, x.new_full((1,), _LOADING_DECAY)).now
        loading = (moments[..., :1] / (moments[..., 1:] + 0.02)).clamp(-2, 2)
        own, others = (fast - slow).chunk(2, -1)
        hints = loading * others, own - loading * others, loading * slow[..., 1:]
        return cls(loading, deviations.time.keep(torch.cat(hints, -1)))


class HintReader(nn.Module):
    """Shows hints to the decoder, and moves its forecast by a share of each. It starts silent."""

    def __init__(self, hints: int, width: int) -> None:
        super().__init__()
        self.inputs = nn.Linear(hints, width, bias=False)
        self.shares = nn.Linear(width, hints)
        for weight in self.parameters():
            nn.init.zeros_(weight)

    def shown(self, hints: Float[Tensor, "*origins _steps hints"]) -> Tensor:
        return self.inputs(squash(hints))

    def move(self, hints: Tensor, hidden: Tensor) -> Float[Tensor, "*steps 1"]:
        clipped = hints.clamp(-_LARGEST_HINT, _LARGEST_HINT)
        return (self.shares(hidden) / 4 * clipped).sum(-1, keepdim=True)


class Borrowed(NamedTuple):
    """The filters of one period of the others' season."""

    period: int
    loading: Trail
    season: Trail
    is_known: Trail
    residual: Trail
    error: Trail
    scored: Trail

    @classmethod
    def of(
        cls, seen: Observations, others: Float[Tensor, "rows time 1"], loading: Trail, period: int
    ) -> "Borrowed":
        """`others` is their deviation, and `loading` what 1 of that is in the series' units."""
        x, time = seen.values, seen.time
        season = track(seen._replace(values=others), x.new_full((1,), _SEASON_DECAY), period)
        is_known = is_phase_known(seen, period)
        weight = seen.weight * is_known.lagged(period)
        misses = seen._replace(values=x - loading.lagged() * season.lagged(period), weight=weight)
        residual = track(misses, x.new_tensor(_RESIDUAL_DECAYS))

        weight = weight * time.total(weight).lagged().clamp(max=1)
        sizes = (misses.values - residual.lagged()).detach().abs()
        error = track(seen._replace(values=sizes, weight=weight), x.new_full((1,), _ERROR_DECAY))
        return cls(period, loading, season, is_known, residual, error, time.total(weight))


class BorrowedSeasons(nn.Module):
    """Forecasts from the others' season, which has far less noise in it than a series' own.

    As with the filters, their weight starts from their recent errors.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.logits = nn.Linear(width, 2 * MOST_PERIODS * len(_RESIDUAL_DECAYS))
        with torch.no_grad():
            self.logits.weight.zero_()
            self.logits.bias.zero_()

    def forward(self, decoded: Decoded, borrowed: Sequence[Borrowed], ahead: Ahead) -> Decoded:
        forecasts, errors, counts = [], [], []
        for period, loading, season, is_known, residual, error, scored in borrowed:
            forecasts.append(
                ahead.latest(loading) * ahead.in_phase(season, period) + ahead.latest(residual)
            )
            errors.append(ahead.latest(error))
            count = ahead.latest(scored) * ahead.in_phase(is_known, period)
            counts.append(count.expand_as(forecasts[-1]))
        if not borrowed:  # a distributed fit wants a gradient for every weight
            return decoded._replace(
                median=decoded.median + 0 * (self.logits.weight.sum() + self.logits.bias.sum())
            )

        count, used = torch.cat(counts, -1), 2 * len(borrowed) * len(_RESIDUAL_DECAYS)
        best = decoded.unit.detach() * ahead.steps[..., None].to(count) ** -0.25
        log_error = ((torch.cat(errors, -1) + LEAST_SIZE) / best).log().clamp(-2, 3)
        outputs = linear(decoded.hidden, self.logits.weight[:used], self.logits.bias[:used])
        offset, sharpness = outputs.unflatten(-1, (-1, 2)).unbind(-1)
        prior = -_SHARPNESS * log_error * (1 + sharpness / 2) * count / (count + 2 * _FEWEST_ERRORS)
        logits = torch.where(count < _FEWEST_ERRORS, -30, offset + prior - 2)
        weights = pad(logits, (1, 0)).softmax(-1)[..., 1:]
        apart = torch.cat(forecasts, -1) - decoded.median
        return decoded._replace(median=decoded.median + (weights * apart).sum(-1, keepdim=True))
