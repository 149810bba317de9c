"""Forecasting the changes of a series instead of its values."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from koss_plugins._shapes import Bool, Float
from koss_plugins.layers.decoder import Decoded
from koss_plugins.layers.filters import Ahead
from koss_plugins.layers.time_axis import held
from koss_plugins.ops import Backend


def differenced(
    x: Float[Tensor, "rows time 1"], mask: Bool[Tensor, "rows time 1"]
) -> tuple[Float[Tensor, "rows time 1"], Bool[Tensor, "rows time 1"]]:
    """The change that led to each step, and where both its ends were observed. The first is 0."""
    is_known = mask & pad(mask[:, :-1], (0, 0, 1, 0), value=True)
    return torch.where(is_known, pad(x.diff(dim=1), (0, 0, 1, 0)), 0), is_known


def integrated(
    changes: Decoded,
    x: Float[Tensor, "rows time 1"],
    mask: Bool[Tensor, "rows time 1"],
    ahead: Ahead,
    backend: Backend,
) -> Decoded:
    """Adds up changes whose steps run 1, 2, 3 and so on, from the last observed value.

    Over a gap at the end of the history, that value moves on by the mean change.
    """
    time = torch.arange(x.shape[1], device=x.device, dtype=x.dtype)[:, None].expand_as(x)
    last, when = ahead.latest(held(torch.cat([x, time], -1), mask, backend)).chunk(2, -1)
    start = last + changes.median.mean(2, keepdim=True) * (ahead.origins[..., None] - when)

    def as_independent(spread: Tensor) -> Tensor:
        return spread.sign() * (spread.square().cumsum(2) + 1e-30).sqrt()

    return changes._replace(
        median=start + changes.median.cumsum(2),
        deviations=as_independent(changes.deviations),
        unit=as_independent(changes.unit),
    )
