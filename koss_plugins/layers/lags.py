"""Lag windows, and finding the lags that matter."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from koss_plugins._shapes import Bool, Float, Int
from koss_plugins.layers.filters import Ahead
from koss_plugins.layers.normalisation import standardise
from koss_plugins.layers.periods import autocorrelation
from koss_plugins.layers.time_axis import Trail

type Lags = int | Sequence[int] | Literal["auto"]

_AUTOMATIC_COUNT = 16
_LONGEST_AUTOMATIC = 512


def initial_lags(lags: Lags, input_size: int) -> Int[Tensor, " lags"]:
    """For "auto" these only hold the place of the lags that a fit will find."""
    if isinstance(lags, str):
        lags = min(_AUTOMATIC_COUNT, input_size)
    chosen = torch.tensor(lags) if isinstance(lags, Sequence) else torch.arange(int(lags)) + 1
    if chosen.max() > input_size:
        raise ValueError(f"lags must be from 1 to input_size={input_size}, got {lags!r}")
    return chosen


def lag_windows(x: Trail, lags: Int[Tensor, " lags"]) -> Float[Tensor, "rows time signals*lags"]:
    """At each step, the lags of the step after it. Before the start they are 0.

    Reflecting there would show early origins their own future.
    """
    steps = torch.arange(x.now.shape[1], device=lags.device) + x.reach
    sources = (steps[:, None] + 2 - lags).clamp(min=0)
    found = pad(x.whole(), (0, 0, 1, 0)).index_select(1, sources.flatten())
    return found.unflatten(1, sources.shape).mT.flatten(2)


def lags_ahead(
    x: Trail, lags: Int[Tensor, " lags"], ahead: Ahead
) -> Float[Tensor, "rows origins steps signals*lags"]:
    """The lags of each step to forecast. One that lies past the origin is 0."""
    sources = (ahead.origins + ahead.steps)[..., None] - lags
    return (x.at(sources) * (sources <= ahead.origins[..., None])[..., None]).mT.flatten(3)


def longest_lag(lags: Lags, input_size: int) -> int:
    """Whatever a fit finds."""
    if isinstance(lags, str):
        return longest_automatic(input_size)
    return int(max(lags) if isinstance(lags, Sequence) else lags)


def longest_automatic(input_size: int) -> int:
    return max(min(_AUTOMATIC_COUNT, input_size), min(input_size * 3 // 4, _LONGEST_AUTOMATIC))


def lag_strengths(
    x: Float[Tensor, "batch series time"], mask: Bool[Tensor, "batch series time"], longest: int
) -> Float[Tensor, "2 longest"]:
    """How much each lag from 1 says about a series: of itself, and of the others in its panel.

    The first is a Yule-Walker coefficient, as the autocorrelation also peaks at every echo of a
    true delay. The second is the correlation of what those coefficients leave unexplained.
    """
    length, reach = x.shape[-1], min(longest, x.shape[-1] * 2 // 3)
    k = torch.arange(reach + 1)
    r = autocorrelation(x.cpu(), mask.cpu())[: reach + 1] * (1 - k / length)  # keeps it definite
    own = torch.linalg.solve(r[(k[1:] - k[1:, None]).abs()] + 0.1 * torch.eye(reach), r[1:])

    z = standardise(x.cpu().double(), mask.cpu()).values.clamp(-4, 4)
    whitening = torch.fft.rfft(pad(-own, (1, 0), value=1.0), 2 * length)
    rest = torch.fft.irfft(torch.fft.rfft(z, 2 * length) * whitening)[..., :length] * mask.cpu()
    others = rest.sum(1, keepdim=True) - rest
    rest, others = (
        torch.fft.rfft(torch.nn.functional.normalize(u, dim=-1), 2 * length) for u in (rest, others)
    )
    cross = torch.fft.irfft(rest * others.conj())[..., 1 : reach + 1].square().mean((0, 1))
    cross = (cross - 2 / length).clamp(min=0).sqrt()  # less what chance would give
    return pad(torch.stack([own.abs(), cross]), (0, longest - reach)).float()
