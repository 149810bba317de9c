"""What the state block reads: the innovations of fixed filters, in units of their running size."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu

from koss_plugins._shapes import Float
from koss_plugins.layers.filters import Bank, Memory, NextStep, Observations, SeasonalMemory, track

MOST_PERIODS = 2
LEAST_SIZE = 1e-15  # variation below this counts as none
_LEVEL_RATES, _SEASON_RATES, _RESIDUAL_RATES = (6.0, 0.7, 0.15, 0.02), (6.0, 0.25), (0.4,)
_SIZE_RATE = 0.025
_GENERAL_INPUTS, _SEASONAL_INPUTS = 14, 7


def squash(x: Tensor) -> Tensor:
    """Linear near 0 and logarithmic far from it, as asinh is, at a fraction of its cost."""
    return x.sign() * x.abs().log1p()


def leading_inputs(layer: nn.Linear, x: Tensor) -> Tensor:
    """A layer whose last inputs, which belong to periods that the data lacks, are 0."""
    return linear(x, layer.weight[:, : x.shape[-1]], layer.bias)


class Embedded(NamedTuple):
    tokens: Float[Tensor, "batch time size"]
    innovation: Float[Tensor, "batch time 1"]
    """That of one good filter, in units of `size`, and squashed."""
    size: Float[Tensor, "batch time 1"]


class Innovations(nn.Module):
    """Embeds each step. Neither the scale nor the level of a series reaches the result."""

    rates: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        rates = torch.tensor([*_LEVEL_RATES, *_RESIDUAL_RATES, _SIZE_RATE, *_SEASON_RATES])
        self.register_buffer("rates", rates, persistent=False)
        self.inputs = nn.Linear(_GENERAL_INPUTS + MOST_PERIODS * _SEASONAL_INPUTS, size)
        self.outputs = nn.Linear(size, size)

    def forward(
        self,
        seen: Observations,
        zero: Float[Tensor, "batch 1 1"],
        periods: Sequence[int],
        dt: Float[Tensor, "batch time 1"] | None,
    ) -> Embedded:
        x, mask, time = seen.values, seen.weight, seen.time
        per_step = (-self.rates[:-2] * (1 if dt is None else dt)).exp()
        level, residual, size_decay = per_step.split([len(_LEVEL_RATES), 1, 1], -1)
        memory = SeasonalMemory(Memory((-self.rates[-2:]).exp(), mask), Memory(residual, mask))
        bank = Bank(seen, zero, Memory(level, mask), [memory] * MOST_PERIODS, periods)
        forecasts, known = bank.forecasts(NextStep())
        innovations = [(x - forecast) * mask for forecast in forecasts]

        # The mean of the roots is a size that one wild value hardly moves.
        count = time.total(mask).now
        typical = [innovations[0][..., 1:2], *(part[..., -1:] for part in innovations[1:])]
        roots = torch.cat(typical, -1).detach().abs().sqrt()
        means = track(seen._replace(values=roots, weight=mask * (count > 1)), size_decay)
        sizes = torch.where(count > 3, means.lagged(), means.now).square()
        sizes = sizes + 1e-3 * sizes[..., :1] + 1e-4 * roots[..., :1].square() + LEAST_SIZE

        levels = squash(innovations[0] / sizes[..., :1])
        height = ((bank.levels.now[..., 2:3] - zero).detach() / sizes[..., :1]).clamp(0.0, 1e3)
        inputs = [
            levels,
            levels[..., :2].abs(),
            time.keep(levels[..., :2]).lagged(),
            (x == zero) * mask,
            height.log1p() / 3,
            1 - mask,
            1 - time.keep(mask).lagged(),
            count.clamp(1.0, float(time.longest)).rsqrt(),
            torch.zeros_like(x) if dt is None else (dt + 0.1).log() - 0.1,
        ]
        for at, (part, is_known) in enumerate(zip(innovations[1:], known, strict=True), start=1):
            size = sizes[..., at : at + 1]
            seasonal = squash(part / size)
            gained = (size / sizes[..., :1]).log() / 2
            inputs.append(torch.cat([seasonal, seasonal[..., 2:].abs(), gained + 1], -1) * is_known)
        tokens = self.outputs(silu(leading_inputs(self.inputs, torch.cat(inputs, -1))))
        best = min(len(periods), 1)
        innovation, size = innovations[best][..., -1 if best else 1, None], sizes[..., best, None]
        return Embedded(tokens, squash(innovation / size), size)
