"""The pretrained part: series -> filters -> innovations -> block -> gains -> decoder."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from koss_plugins._shapes import Bool, Float
from koss_plugins.layers.decoder import Decoded, Decoder
from koss_plugins.layers.derivative import Derivative
from koss_plugins.layers.evidence import weigh_evidence
from koss_plugins.layers.filters import Ahead, Observations
from koss_plugins.layers.gains import AdaptiveFilters, Controls, Filtered
from koss_plugins.layers.innovations import Embedded, Innovations
from koss_plugins.layers.mixing import Alignment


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
        self.backend = derivative.backend
        self.innovations = Innovations(size)
        self.blocks = nn.ModuleList(blocks)
        self.filters = AdaptiveFilters(size, derivative)
        self.dropout = nn.Dropout(dropout)
        self.decoder = Decoder(size, width)

    def observations(self, series: Series) -> Observations:
        return Observations(series.values, series.mask.to(series.values), backend=self.backend)

    def embed(self, series: Series) -> Embedded:
        zero = series.zero.expand_as(series.values)
        return self.innovations(self.observations(series), zero, series.periods, series.controls.dt)

    def forward(
        self,
        series: Series,
        ahead: Ahead,
        elapsed: Float[Tensor, "batch origins steps 1"] | None = None,
        covariates: Float[Tensor, "batch origins steps width"] | None = None,
    ) -> tuple[Decoded, Filtered]:
        state, dt = self.embed(series).tokens, series.controls.dt
        for block in self.blocks:
            state = block(state, None if dt is None else dt[..., 0])
        return self.decode(state, series, ahead, elapsed, covariates)

    def decode(
        self,
        state: Float[Tensor, "batch time size"],
        series: Series,
        ahead: Ahead,
        elapsed: Tensor | None,
        covariates: Tensor | None,
    ) -> tuple[Decoded, Filtered]:
        """From the blocks' state on: the filters under its gains, and the decoder."""
        seen, zero = self.observations(series), series.zero.expand_as(series.values)
        filtered = self.filters(state, seen, zero, series.periods, series.controls)
        evidence = weigh_evidence(filtered, seen.weight, ahead)
        elapsed = ahead.steps[..., None].to(state.dtype) if elapsed is None else elapsed
        state = self.dropout(ahead.latest(state))
        return self.decoder(state, filtered, evidence, ahead, elapsed, covariates), filtered
