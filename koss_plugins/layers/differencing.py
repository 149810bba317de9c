"""Forecasting the changes of a series instead of its values."""

import torch
from torch import Tensor

from koss_plugins._shapes import Bool, Float
from koss_plugins.layers.decoder import Decoded
from koss_plugins.layers.time_axis import Timeline, Trail


def differenced(
    x: Float[Tensor, "rows time 1"], mask: Bool[Tensor, "rows time 1"], time: Timeline
) -> tuple[Float[Tensor, "rows time 1"], Bool[Tensor, "rows time 1"]]:
    """The change that led to each step, and where both its ends were observed. `x` starts at 0."""
    is_known = mask & ~time.keep(~mask).lagged()
    return torch.where(is_known, x - time.keep(x).lagged(), 0), is_known


def last_seen(
    x: Float[Tensor, "rows time 1"], mask: Bool[Tensor, "rows time 1"], time: Timeline
) -> Trail:
    """The last observed value at each step, and the steps since."""
    is_missing = (~mask).to(x)
    return time.scan(is_missing, torch.cat([x * mask, is_missing], -1))


def integrated(changes: Decoded, last: Float[Tensor, "rows origins 1 2"]) -> Decoded:
    """Adds up changes whose steps run 1, 2, 3 and so on, from what `last_seen` gives.

    Over a gap at the end of the history, the last value moves on by the mean change.
    """
    value, gap = last.chunk(2, -1)
    start = value + changes.median.mean(2, keepdim=True) * gap

    def as_independent(spread: Tensor) -> Tensor:
        return spread.sign() * (spread.square().cumsum(2) + 1e-30).sqrt()

    return changes._replace(
        median=start + changes.median.cumsum(2),
        deviations=as_independent(changes.deviations),
        unit=as_independent(changes.unit),
    )
