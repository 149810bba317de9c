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
from koss_plugins.layers.innovations import Innovations


class Series(NamedTuple):
    """Rows that each start with an observation."""

    values: Float[Tensor, "batch time 1"]
    """Less the first one, and 0 where missing."""
    mask: Bool[Tensor, "batch time 1"]
    zero: Float[Tensor, "batch 1 1"]
    """What a value of 0 has become."""
    periods: Sequence[int] = ()
    controls: Controls = Controls()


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

    def filter(self, series: Series) -> tuple[Float[Tensor, "batch time size"], Filtered]:
        """The block's state at every step, and the filters under its gains."""
        values, mask, zero, periods, controls = series
        seen = Observations(values, mask.to(values.dtype), backend=self.backend)
        zero, dt = zero.expand_as(values), controls.dt
        state = self.innovations(seen, zero, periods, dt)
        for block in self.blocks:
            state = block(state, None if dt is None else dt[..., 0])
        return state, self.filters(state, seen, zero, periods, controls)

    def forward(
        self,
        series: Series,
        ahead: Ahead,
        elapsed: Float[Tensor, "batch origins steps 1"] | None = None,
        covariates: Float[Tensor, "batch origins steps width"] | None = None,
    ) -> tuple[Decoded, Filtered]:
        state, filtered = self.filter(series)
        evidence = weigh_evidence(filtered, series.mask.to(state.dtype), ahead)
        elapsed = ahead.steps[..., None].to(state.dtype) if elapsed is None else elapsed
        state = self.dropout(ahead.latest(state))
        return self.decoder(state, filtered, evidence, ahead, elapsed, covariates), filtered
