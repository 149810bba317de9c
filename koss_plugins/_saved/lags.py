"""Lag windows over raw time steps: at the end of each patch, and over the horizon."""

import torch
from torch import Tensor, nn

from koss_plugins._saved.patches import Patches
from koss_plugins._shapes import Float, Int
from koss_plugins.layers.lags import Lags, initial_lags

_STORED_SCALE = 0.3  # the echo's weights were saved divided by this


class LagWindows(nn.Module):
    lags: Tensor

    def __init__(self, lags: Lags, patches: Patches, input_size: int) -> None:
        super().__init__()
        self.patches, self.input_size = patches, input_size
        self.register_buffer("lags", initial_lags(lags, input_size))

    def forward(
        self, x: Float[Tensor, "batch series time"]
    ) -> Float[Tensor, "batch count series lags"]:
        """Lag 1 is a patch's last value. Windows are reflected at the start."""
        count, length, padding = self.patches.count, self.patches.length, self.patches.padding
        ends = torch.arange(1, count + 1, device=x.device) * length - padding
        x = nn.functional.pad(x, (0, count * length - padding + 1 - self.input_size)).mT
        return x[:, (ends[:, None] - self.lags).abs()].mT


def echoes(
    history: Float[Tensor, "*batch time"],
    first_forecast: Float[Tensor, "*batch horizon"],
    lags: Int[Tensor, " lags"],
) -> Float[Tensor, "*batch lags horizon"]:
    """Lag windows over the horizon: how far the value at each lag lies above a first forecast.

    Where a lag falls inside the horizon, that forecast stands in.
    """
    span = torch.cat([history, first_forecast], -1)
    steps = torch.arange(history.shape[-1], span.shape[-1], device=span.device)
    found = span.flatten(0, -2).index_select(1, (steps - lags[:, None]).flatten())
    return found.view(*span.shape[:-1], len(lags), len(steps)) - first_forecast[..., None, :]


class LagEcho(nn.Module):
    """Pulls each horizon step towards its `echoes`, by amounts that depend on the input."""

    def __init__(self, size: int, lags: int) -> None:
        super().__init__()
        self.pull = nn.Linear(size, lags)

    def forward(
        self, features: Float[Tensor, "*batch size"], found: Float[Tensor, "*batch lags horizon"]
    ) -> Float[Tensor, "*batch horizon"]:
        return (_STORED_SCALE * self.pull(features)[..., None, :] @ found)[..., 0, :]
