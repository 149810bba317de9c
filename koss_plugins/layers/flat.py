"""A flat history has no scale of its own, yet its future is uncertain. The training part tells."""

import torch
from torch import Tensor, nn

from koss_plugins._shapes import Bool, Float
from koss_plugins.layers.decoder import Decoded
from koss_plugins.layers.quantiles import KNOTS, expectation
from koss_plugins.layers.time_axis import lagged

_FEWEST_OUTCOMES, _STEPS = 50, 6


class FlatOutcomes(nn.Module):
    quantiles: Tensor
    """Of the change after a flat history: at 0, and at another level as a share of that."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("quantiles", torch.zeros(2, len(KNOTS)))

    def calibrate(
        self,
        x: Float[Tensor, "rows time"],
        mask: Bool[Tensor, "rows time"],
        lookback: int,
        horizon: int,
        keeps_mean: bool,
    ) -> None:
        """From the newer half of each series, as zeros before a launch always come to an end."""
        changes = ((x != lagged(x, 1)) & mask & lagged(mask, 1)).cumsum(1)
        is_flat = mask & (changes == lagged(changes, lookback - 1))
        is_flat &= 2 * mask.cumsum(1) > mask.sum(1, keepdim=True)
        steps = torch.linspace(1, horizon, min(horizon, _STEPS)).round().long().tolist()
        pairs = [(x, lagged(x, step), mask & lagged(is_flat, step)) for step in steps]
        later, level = (torch.cat([pair[i][pair[2]] for pair in pairs]) for i in (0, 1))
        outcomes = later[level == 0], ((later - level) / level.abs())[level != 0]
        for table, found in zip(self.quantiles.zero_(), outcomes, strict=True):
            if len(found) >= _FEWEST_OUTCOMES:
                table.copy_(found.quantile(found.new_tensor(KNOTS)))
                # So few quantiles give the mean of rare events only roughly.
                if keeps_mean and (mean := table @ expectation().to(table)) * found.mean() > 0:
                    table *= found.mean() / mean

    def forward(
        self,
        decoded: Decoded,
        is_flat: Bool[Tensor, "rows origins 1 1"],
        level: Float[Tensor, "rows 1 1"],
    ) -> Decoded:
        """`level` is the first value."""
        table = torch.where(level == 0, self.quantiles[0], self.quantiles[1] * level.abs())
        table = table[:, None] * is_flat
        middle = table[..., len(KNOTS) // 2, None]
        return decoded._replace(
            median=decoded.median + middle,
            deviations=decoded.deviations + (table - middle),
            unit=decoded.unit + (table - middle).abs().mean(-1, keepdim=True),
        )
