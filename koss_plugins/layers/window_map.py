"""A second opinion: a small network from the latest values to the steps ahead, fitted to a dataset.

Filters know how series behave in general. This learns what only these do, such as the shape of a
morning that ends in a jam. It needs no scan, so it takes thousands of steps in a second or two.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from koss_plugins._shapes import Bool, Float
from koss_plugins.layers.filters import Ahead, whole_cycles
from koss_plugins.layers.innovations import squash
from koss_plugins.layers.normalisation import Standardised, standardise
from koss_plugins.layers.periods import SavedIntegers
from koss_plugins.layers.time_axis import Trail

_EDGES = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 168, 336)  # back from the origin
_SPANS = len(_EDGES) - 1
_SINGLE_STEPS = 4  # the first spans, which are too short to be rough or smooth
_TEXTURE, _LEAST_ROUGHNESS = _SPANS - _SINGLE_STEPS + 3, 0.05
_SHORTEST_WINDOW, _LONGEST_WINDOW = 96, 576
_CYCLES, _NEIGHBOURS, _LONG_CYCLES = 7, (-3, -2, -1, 1, 2, 3), 3
_LAGS = 2 + _CYCLES + len(_NEIGHBOURS) + _LONG_CYCLES
_COVARIATE_VIEWS = 5
_CONTEXT_WIDTH, _WIDTH = 128, 48
_LARGEST_VALUE, _LARGEST_LOG = 8.0, 3.0
_PLAUSIBLE = 5.0  # spreads; an opinion further than that from the filters' counts less and less
_NEVER = 2**30


class Summary(NamedTuple):
    """Of the window before each origin."""

    frame: Standardised
    spans: Float[Tensor, "rows origins spans+1"]
    """Its standardised means over ever longer spans, and then 1 if it has a shape at all."""
    texture: Float[Tensor, "rows origins texture"]
    """What means hide: the size of a step in each span, the extremes, and the share observed."""


class MapInputs(NamedTuple):
    context: Float[Tensor, "*origins context"]
    steps: Float[Tensor, "*origins steps features"]


def _lags(periods: Sequence[int]) -> list[tuple[int, int, int]]:
    """Each is a period, how many more of its cycles back, and a distance in phase."""
    lags = [(1, 0, 0)]
    for period in periods[:1]:
        lags += [(period, back, 0) for back in range(_CYCLES)]
        lags += [(period, 0, offset) for offset in _NEIGHBOURS]
    for period in periods[1:]:
        lags += [(period, 0, 0)]
        lags += [(whole_cycles(periods), back, 0) for back in reversed(range(_LONG_CYCLES))]
    return lags + [(_NEVER, 0, 0)] * (_LAGS - len(lags))


class WindowMap(nn.Module):
    typical_scale: Tensor

    def __init__(self, lookback: int, horizon: int, timed: int, static: int, panel: bool) -> None:
        super().__init__()
        self.lookback, self.horizon = lookback, horizon
        self.context = nn.Sequential(
            nn.Linear(_SPANS * (1 + panel) + 2 + _TEXTURE + static, _CONTEXT_WIDTH),
            nn.SiLU(),
            nn.Linear(_CONTEXT_WIDTH, _CONTEXT_WIDTH),
            nn.SiLU(),
            nn.Linear(_CONTEXT_WIDTH, 2 * _WIDTH),
        )
        self.inputs = nn.Linear(_LAGS + 4 + _COVARIATE_VIEWS * timed, _WIDTH)
        self.hidden = nn.Linear(_WIDTH, _WIDTH)
        self.outputs = nn.Linear(_WIDTH, 1 + _LAGS)
        self.percent = SavedIntegers((0, 0))
        """Its part in a forecast: from a long history, and from that of a `newcomer`."""
        self.register_buffer("typical_scale", torch.ones(()))
        self.requires_grad_(False)  # `training.window_map` fits it, and no host's optimizer

    def newcomer(self, periods: Sequence[int]) -> int:
        """A history this short hasn't shown the filters that its season repeats."""
        return min(2 * periods[0], self.lookback // 2) if periods else 0

    def window(self, periods: Sequence[int]) -> int:
        """How many of the latest values it sums up."""
        length = max(_SHORTEST_WINDOW, 2 * self.horizon, *(2 * period for period in periods[:1]))
        return min(length, _LONGEST_WINDOW, self.lookback)

    def reach(self, periods: Sequence[int]) -> int:
        """How many of the latest values it reads."""
        lags = (p * (1 + back) + abs(offset) for p, back, offset in _lags(periods) if p != _NEVER)
        return min(max(self.window(periods), *lags), self.lookback)

    def summary(self, values: Trail, mask: Trail, ahead: Ahead, periods: Sequence[int]) -> Summary:
        like = self.typical_scale
        back = torch.arange(self.window(periods), device=like.device)
        seen = mask.at(ahead.origins - back)[..., 0]
        frame = standardise(values.nearest(ahead.origins - back)[..., 0], seen).narrowed(like)
        edges = torch.tensor(_EDGES, device=back.device)
        inside = ((back[:, None] >= edges[:-1]) & (back[:, None] < edges[1:])).to(like.dtype)
        counts, varies = seen.to(inside) @ inside, ~frame.is_flat
        x = frame.values * varies
        spans = x @ inside / counts.clamp(min=1)

        pairs, longer = (seen[..., 1:] & seen[..., :-1]).to(x), inside[1:, _SINGLE_STEPS:]
        changes, counts = ((x[..., 1:] - x[..., :-1]).abs() * pairs) @ longer, pairs @ longer
        roughness = ((changes / counts.clamp(min=1) + _LEAST_ROUGHNESS).log() + 1) * (counts > 0)
        extremes = squash(torch.stack([x.amax(-1), x.amin(-1)], -1))
        texture = torch.cat([roughness, extremes, seen.to(x).mean(-1, keepdim=True)], -1)
        return Summary(frame, torch.cat([spans, varies.to(spans)], -1), texture)

    def read(
        self,
        values: Trail,
        mask: Trail,
        summary: Summary,
        ahead: Ahead,
        periods: Sequence[int],
        others: list[Float[Tensor, "rows origins _features"]],
        covariates: Callable[[Tensor], Tensor] | None,
    ) -> MapInputs:
        """`others` is what else is known at each origin. `covariates` gives them at any steps."""
        (_, shift, scale), like = summary.frame, self.typical_scale
        size = torch.cat([(scale / self.typical_scale).log(), squash(shift / scale)], -1)
        size = size.clamp(-_LARGEST_LOG, _LARGEST_LOG).to(like)
        context = torch.cat([summary.spans[..., :-1], size, summary.texture, *others], -1)

        period, back, offset = torch.tensor(_lags(periods), device=like.device).T
        steps, origins = ahead.steps[..., None], ahead.origins[..., None]
        cycles = ((steps + offset + period - 1) // period).clamp(min=1) + back
        sources = origins + steps + offset - period * cycles
        seen = mask.at(sources)[..., 0] & (origins - sources < self.lookback)
        lagged = (values.nearest(sources)[..., 0] - shift[..., None]) / scale[..., None]
        lagged = (lagged * seen).clamp(-_LARGEST_VALUE, _LARGEST_VALUE).to(like)

        distance = steps.to(like)
        angle = 2 * torch.pi * distance / (periods[0] if periods else 4 * self.horizon)
        position = distance.log() / 2 - 1, 2 * distance / self.horizon - 1, angle.cos(), angle.sin()
        features = [lagged, *position]
        if covariates is not None:
            now = covariates(ahead.origins + ahead.steps)
            features += [squash(now), squash(now - covariates(ahead.origins + ahead.steps - 1))]
            for lag in (0, 1, -1):  # the origin, and the same phase of each period
                features.append(squash(now - covariates(sources[..., lag])) * seen[..., lag, None])
        return MapInputs(context, torch.cat(features, -1))

    def forward(self, inputs: MapInputs) -> Float[Tensor, "*origins steps"]:
        """The standardised median."""
        shift, gate = self.context(inputs.context)[..., None, :].chunk(2, -1)
        hidden = silu(self.inputs(inputs.steps) + shift) * (1 + gate)
        outputs = self.outputs(hidden + silu(self.hidden(hidden)))
        return outputs[..., 0] + 0.3 * (outputs[..., 1:] * inputs.steps[..., :_LAGS]).sum(-1)

    def blended(
        self,
        median: Float[Tensor, "rows origins steps 1"],
        spread: Float[Tensor, "rows origins steps 1"],
        inputs: MapInputs,
        frame: Standardised,
        is_new: Bool[Tensor, "rows origins 1 1"],
    ) -> Tensor:
        """The map knows nothing of spikes, so where one has misled it the filters have the say."""
        apart = (frame.shift + frame.scale * self(inputs))[..., None] - median
        usual, new = self.percent.values
        share = torch.where(is_new, new / 100, usual / 100) * ~frame.is_flat[..., None]
        return median + share * apart / (1 + (apart / (_PLAUSIBLE * spread)).clamp(-1e6, 1e6) ** 4)
