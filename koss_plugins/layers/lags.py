"""Lag windows over raw time steps: at the end of each patch, and over the horizon."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from koss_plugins._shapes import Bool, Float, Int
from koss_plugins.layers.patches import Patches

Lags: TypeAlias = int | Sequence[int] | Literal["auto"]

_AUTOMATIC_COUNT = 16
_LONGEST_AUTOMATIC = 1024
_ECHO_PACE = 0.3  # at full pace the echo overfits


def initial_lags(lags: Lags, input_size: int) -> Int[Tensor, " lags"]:
    """For "auto" these only hold the place of the lags that `calibrate` will find."""
    if isinstance(lags, str):
        lags = min(_AUTOMATIC_COUNT, input_size)
    chosen = torch.tensor(lags) if isinstance(lags, Sequence) else torch.arange(int(lags)) + 1
    if chosen.max() > input_size:
        raise ValueError(f"lags must be from 1 to input_size={input_size}, got {lags!r}")
    return chosen


def longest_automatic(input_size: int) -> int:
    return max(min(_AUTOMATIC_COUNT, input_size), min(input_size * 3 // 4, _LONGEST_AUTOMATIC))


def strongest_lags(correlation: Float[Tensor, " span"], longest: int) -> Int[Tensor, " longest"]:
    """The lags up to `longest`, by the size of their Yule-Walker coefficients.

    The autocorrelation itself also peaks at every echo of a true delay.
    """
    k = torch.arange(longest + 1, device=correlation.device)
    r = correlation[: longest + 1] * (1 - k / len(correlation))  # keeps the matrix definite
    toeplitz = r[(k[1:] - k[1:, None]).abs()] + 0.1 * torch.eye(longest).to(r)
    return torch.linalg.solve(toeplitz, r[1:]).abs().argsort(descending=True) + 1


class Lagged(NamedTuple):
    """Lag 1 is a patch's last value: lags count back from the step that follows it."""

    values: Float[Tensor, "batch count series lags"]
    reflected: Bool[Tensor, "count 1 lags"]
    following: Float[Tensor, "batch count series"]
    following_seen: Bool[Tensor, "batch count series"]


class LagWindows(nn.Module):
    lags: Tensor

    def __init__(self, lags: Lags, patches: Patches, input_size: int) -> None:
        super().__init__()
        self.patches, self.input_size = patches, input_size
        self.automatic = isinstance(lags, str)
        self.register_buffer("lags", initial_lags(lags, input_size))

    def calibrate(self, correlation: Float[Tensor, " span"]) -> None:
        if self.automatic:
            ranked = strongest_lags(correlation, longest_automatic(self.input_size))
            self.lags.copy_(ranked[: len(self.lags)])

    def forward(
        self, x: Float[Tensor, "batch series time"], mask: Bool[Tensor, "batch series time"]
    ) -> Lagged:
        count, length, padding = self.patches.count, self.patches.length, self.patches.padding
        ends = torch.arange(1, count + 1, device=x.device) * length - padding
        ahead = (0, count * length - padding + 1 - self.input_size)
        x, mask = (nn.functional.pad(column, ahead).mT for column in (x, mask))
        sources = ends[:, None] - self.lags
        return Lagged(x[:, sources.abs()].mT, sources[:, None] < 0, x[:, ends], mask[:, ends])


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
        nn.init.zeros_(self.pull.weight)
        nn.init.zeros_(self.pull.bias)

    def forward(
        self, features: Float[Tensor, "*batch size"], found: Float[Tensor, "*batch lags horizon"]
    ) -> Float[Tensor, "*batch horizon"]:
        return (_ECHO_PACE * self.pull(features)[..., None, :] @ found)[..., 0, :]
