"""The pretrained part: series -> filters -> innovations -> block -> gains -> decoder."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from koss_plugins._shapes import Bool, Float
from koss_plugins.layers.decoder import Decoded, Decoder
from koss_plugins.layers.derivative import Derivative
from koss_plugins.layers.evidence import RecentErrors
from koss_plugins.layers.filters import Ahead, Observations
from koss_plugins.layers.gains import AdaptiveFilters, Controls, Filtered
from koss_plugins.layers.innovations import Embedded, Innovations
from koss_plugins.layers.mixing import Alignment
from koss_plugins.layers.time_axis import WHOLE, Timeline, Trail


class Series(NamedTuple):
    """Rows that each start with an observation."""

    values: Float[Tensor, "batch time 1"]
    """Less the first one, and 0 where missing."""
    mask: Bool[Tensor, "batch time 1"]
    zero: Float[Tensor, "batch 1 1"]
    """What a value of 0 has become."""
    periods: Sequence[int] = ()
    controls: Controls = Controls()
    panel: Alignment | None = None
    identity: Float[Tensor, "batch time size"] | None = None
    """What tells a series from the others of its panel, besides its innovations."""
    time: Timeline = WHOLE

    def observations(self) -> Observations:
        return Observations(self.values, self.mask.to(self.values), time=self.time)


class Scanned(NamedTuple):
    """What a forecast from any step of a stretch needs."""

    state: Trail
    filtered: Filtered
    errors: RecentErrors
    panel: Any = None
    """What a subclass adds."""
    last: Trail | None = None
    """Where changes were scanned: the last value, and the steps since."""


class Forecaster(nn.Module):
    """No weight belongs to a lookback, a horizon or a period, and every step is causal."""

    def __init__(
        self,
        blocks: Sequence[nn.Module],
        derivative: Derivative,
        size: int,
        width: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.innovations = Innovations(size)
        self.blocks = nn.ModuleList(blocks)
        self.filters = AdaptiveFilters(size, derivative)
        self.dropout = nn.Dropout(dropout)
        self.decoder = Decoder(size, width)

    def forward(
        self,
        series: Series,
        ahead: Ahead,
        elapsed: Float[Tensor, "batch origins steps 1"] | None = None,
    ) -> tuple[Decoded, Filtered]:
        scanned = self.scan(series)
        return self.decode(scanned, ahead, elapsed, None), scanned.filtered

    def embed(self, series: Series, seen: Observations) -> Embedded:
        return self.innovations(seen, series.zero, series.periods, series.controls.dt)

    def scan(self, series: Series) -> Scanned:
        seen, dt = series.observations(), series.controls.dt
        state = self.embed(series, seen).tokens
        for block in self.blocks:
            state = block(state, None if dt is None else dt[..., 0], series.time)
        return self.filter(state, series, seen)

    def filter(
        self, state: Float[Tensor, "batch time size"], series: Series, seen: Observations
    ) -> Scanned:
        """The filters under the gains that the blocks' state sets."""
        filtered = self.filters(state, seen, series.zero, series.periods, series.controls)
        with torch.no_grad():
            errors = RecentErrors(filtered, seen.weight)
        return Scanned(series.time.keep(state), filtered, errors)

    def decode(
        self,
        scanned: Scanned,
        ahead: Ahead,
        elapsed: Float[Tensor, "batch origins steps 1"] | None,
        covariates: Float[Tensor, "batch origins steps width"] | None,
    ) -> Decoded:
        state = self.dropout(ahead.latest(scanned.state))
        elapsed = ahead.steps[..., None].to(state.dtype) if elapsed is None else elapsed
        with torch.no_grad():
            evidence = scanned.errors.at(ahead)
        return self.decoder(state, scanned.filtered, evidence, ahead, elapsed, covariates)
