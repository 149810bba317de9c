"""One small network for all steps ahead, which turns the filters' forecasts into quantiles."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu, softplus

from koss_plugins._shapes import Float
from koss_plugins.layers.evidence import (
    FILTER_FEATURES,
    GENERAL_FEATURES,
    PHASE_FEATURES,
    Evidence,
)
from koss_plugins.layers.filters import Ahead
from koss_plugins.layers.gains import (
    ANOMALY_RATES,
    LEVEL_RATES,
    RESIDUAL_RATES,
    SEASON_RATES,
    SLOPE_RATES,
    Filtered,
)
from koss_plugins.layers.innovations import MOST_PERIODS, leading_inputs, squash
from koss_plugins.layers.quantiles import KNOTS, SCORES

_SEASONS = len(SEASON_RATES) + 1  # and the smoothed one
_PER_PERIOD = _SEASONS * (1 + len(RESIDUAL_RATES)) + 2 + len(ANOMALY_RATES)
_FILTERS = len(LEVEL_RATES) + MOST_PERIODS * _PER_PERIOD
_SLOPES = len(SLOPE_RATES) + len(RESIDUAL_RATES)
_STEP_FEATURES, _CYCLE_FEATURES = 5 + _SLOPES, 5
_OUTPUTS = (_SLOPES, 1, 1, 1, 1, len(KNOTS) - 1)
_WILD = 3.0
_SHARPNESS = 4.0  # a filter's first weight is its error to the power of minus this


class Decoded(NamedTuple):
    """Shapes are (batch, origins, steps, ...)."""

    median: Float[Tensor, "*steps 1"]
    deviations: Float[Tensor, "*steps knots"]
    """The quantiles at `KNOTS`, less the median."""
    hidden: Float[Tensor, "*steps width"]
    unit: Float[Tensor, "*steps 1"]
    """The error that the filters lead one to expect. Training hardly moves it."""


class Decoder(nn.Module):
    """Weighs the filters, adds slopes and a small free term, and gives the spread.

    Inputs that belong to a period come last, so a series without one costs less.
    """

    gap_sums: Tensor

    def __init__(self, state_size: int, width: int) -> None:
        super().__init__()
        self.evidence = nn.Linear(GENERAL_FEATURES + FILTER_FEATURES * _FILTERS, 2 * width)
        self.state = nn.Linear(state_size, 2 * width, bias=False)
        self.context = nn.Linear(2 * width, 2 * width)
        self.shift = nn.Linear(2 * width, width)
        self.scale = nn.Linear(2 * width, width)
        seasonal = MOST_PERIODS * (PHASE_FEATURES + _CYCLE_FEATURES)
        self.inputs = nn.Linear(_STEP_FEATURES + _FILTERS + seasonal, width)
        self.hidden = nn.Linear(width, width)
        self.outputs = nn.Linear(width, sum(_OUTPUTS) + _FILTERS)
        with torch.no_grad():
            for layer, factor in ((self.shift, 0.3), (self.scale, 0.3), (self.outputs, 0.1)):
                layer.weight.mul_(factor)
                layer.bias.zero_()
        gaps = torch.tensor(SCORES).diff() * math.sqrt(math.pi / 2) / math.log(2)
        below = torch.ones(len(gaps), len(KNOTS)).triu(1)  # which gaps lie below each knot
        from_median = gaps[:, None] * (below - below[:, len(KNOTS) // 2, None])
        self.register_buffer("gap_sums", from_median, persistent=False)

    def forward(
        self,
        state: Float[Tensor, "batch origins 1 state_size"],
        filtered: Filtered,
        evidence: Evidence,
        ahead: Ahead,
        elapsed: Float[Tensor, "batch origins steps 1"],
        covariates: Float[Tensor, "batch origins steps width"] | None = None,
    ) -> Decoded:
        """`elapsed` is the time from the origin to each step."""
        bank, unit = filtered.bank, evidence.unit
        # Pretraining has seen few values this wild, and one of them can pinch an interval shut.
        told = evidence.at_origin if self.training else evidence.at_origin.clamp(-_WILD, _WILD)
        context = silu(leading_inputs(self.evidence, told) + self.state(state))
        context = context + silu(self.context(context))

        (levels, *seasonal), known = bank.forecasts(ahead)
        latest = levels[..., :1]
        parts = [(levels - latest).expand(*elapsed.shape[:-1], -1), *(x - latest for x in seasonal)]
        forecasts = torch.cat(parts, -1) / unit
        prior = -_SHARPNESS * evidence.log_errors
        guess = (prior.softmax(-1) * forecasts).sum(-1, keepdim=True).detach()
        sizes = [part.shape[-1] for part in parts]
        apart = squash(forecasts.detach() - guess).split(sizes, -1)

        # The change over one cycle of the first period is a slope that has no season in it.
        slopes = ahead.latest(filtered.slopes)
        by_cycle, since_phase = slopes, elapsed
        if bank.seasons:
            period = bank.seasons[0].period
            by_cycle = ahead.latest(bank.seasons[0].residual)[..., 0, :] / period
            since_phase = (period * (ahead.cycles(period) - 1))[..., None].to(elapsed)
        slopes = torch.cat([slopes, by_cycle], -1) / unit

        height = (guess + (latest - ahead.constant(bank.zero)) / unit).detach().clamp(0.0, 1e3)
        log_elapsed = (elapsed + 1e-3).log()
        features = [
            log_elapsed / 2 - 1,
            1 / elapsed.clamp(min=1),
            elapsed.clamp(min=1).rsqrt(),
            squash(guess),
            height.log1p() / 2 - 1,
            squash(slopes.detach() * elapsed) / 2,
            apart[0],
        ]
        time = filtered.seen.time
        age = time.since_start(ahead.origins).clamp(0, time.longest - 1)[..., None].to(elapsed)
        per_period = zip(bank.seasons, apart[1:], evidence.at_phase, known, strict=True)
        for season, differences, at_phase, is_known in per_period:
            turns = ahead.steps[..., None].to(elapsed) / season.period
            cycles_seen = (age / season.period).log1p()
            cycle = [(2 * math.pi * turns).cos(), turns.log1p(), turns.ceil().log(), is_known]
            features += [differences, at_phase, *cycle, cycles_seen.expand_as(turns) / 2 - 1]

        hidden = leading_inputs(self.inputs, torch.cat(features, -1)) + self.shift(context)
        if covariates is not None:
            hidden = hidden + covariates
        hidden = silu(hidden) * (1 + self.scale(context))
        hidden = hidden + silu(self.hidden(hidden))
        used = sum(_OUTPUTS) + sum(sizes)
        outputs = linear(hidden, self.outputs.weight[:used], self.outputs.bias[:used])
        trend, seasonal_trend, free, log_width, sharpness, gaps, logits = outputs.split(
            [*_OUTPUTS, sum(sizes)], -1
        )

        weights = (2 * logits + prior * (1 + sharpness)).softmax(-1)
        distance = torch.lerp(elapsed, since_phase, seasonal_trend.sigmoid())
        width = (log_width.clamp(-7, 7) + log_elapsed / 4).exp()
        median = (
            (weights * forecasts).sum(-1, keepdim=True)
            + (trend * slopes).sum(-1, keepdim=True) * distance
            + width * free
        )
        deviations = (softplus(gaps.contiguous()) @ self.gap_sums) * (width * unit)
        return Decoded(latest + unit * median, deviations, hidden, unit * (log_elapsed / 4).exp())
