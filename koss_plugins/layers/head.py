"""The direct multi-step head, which also undoes the normalisation."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu

from koss_plugins._shapes import Bool, Float
from koss_plugins.layers.head_decoder import StepDecoder
from koss_plugins.layers.lags import LagEcho, echoes
from koss_plugins.layers.normalisation import Standardised
from koss_plugins.layers.shortcut import LinearShortcut

# Extra outputs must reach a few units of error in a short fit.
_EXTRAS_PACE = 4.0
_STRETCH_PACE = 0.3
_RECENT_STEPS = 24
_MOST_MISSES = 2**20
_WIDEST_LOUDNESS, _LOUDNESS_MARGIN = 4.0, 0.5
_WIDEST_OFFSET = 10.0  # typical errors


class Outputs(NamedTuple):
    location: Float[Tensor, "*batch horizon"]
    unit: Float[Tensor, "*batch horizon"]
    extras: Float[Tensor, "*batch horizon extras"]
    departure: Float[Tensor, ""]
    """The size of the correction. As a penalty, it keeps the forecast near the shortcut's where
    the data gives little reason to leave it."""
    stray: Float[Tensor, ""]


class Head(nn.Module):
    """Adds a learned correction to the linear shortcut, and gives `extras` more outputs a step.

    Besides the tokens it sees the latest steps one by one, and the window's scale. The correction
    has a free part, a part that stretches the shortcut's forecast, an echo of the lags, and a
    part that is decoded step by step.
    """

    typical_error: Tensor
    typical_scale: Tensor
    loudness_range: Tensor

    def __init__(
        self,
        input_size: int,
        horizon: int,
        features: int,
        width: int,
        extras: int,
        dropout: float,
        lags: int,
        covariates: int,
        quantiles: tuple[float, ...],
        median: bool,
    ) -> None:
        super().__init__()
        self.quantiles, self.median = quantiles, median
        self.shortcut = LinearShortcut(input_size, horizon)
        self.hidden = nn.Sequential(nn.Dropout(dropout), nn.Linear(features, width))
        self.recent = nn.Linear(min(_RECENT_STEPS, input_size), width, bias=False)
        self.scale = nn.Parameter(torch.empty(width).uniform_(-0.6, 0.6))
        self.deeper = nn.Linear(width, width)
        self.output = nn.Linear(width, (1 + extras) * horizon)
        self.stretch = nn.Linear(width, horizon)
        self.echo = LagEcho(width, lags) if lags else None
        self.decoder = StepDecoder(width, horizon, 1 + lags + covariates)
        self.register_buffer("typical_error", torch.ones(horizon))
        self.register_buffer("typical_scale", torch.ones(()))
        self.register_buffer("loudness_range", torch.tensor([-_WIDEST_LOUDNESS, _WIDEST_LOUDNESS]))
        with torch.no_grad():
            # The forecast starts as the shortcut's.
            for start in (
                self.output.bias,
                self.output.weight[:horizon],
                *self.stretch.parameters(),
            ):
                start.zero_()
            self.output.weight[horizon:] *= 0.02  # not 0, or a mixture's parts would stay equal

    def calibrate(
        self,
        history: Standardised,
        target: Float[Tensor, "*batch horizon"],
        observed: Bool[Tensor, "*batch horizon"],
    ) -> None:
        errors = self.shortcut.calibrate(history, target, observed)
        if len(errors):
            # A median would be 0 for intermittent series, and one outlier would rule a mean.
            typical = errors.abs().clamp(max=3).nanmean(0).nan_to_num(1.0)
            self.typical_error.copy_(typical.clamp(min=0.01))
            self.typical_scale.copy_(history.scale[~history.is_flat].median())
            least, most = (history.scale / self.typical_scale).log().aminmax()
            seen = torch.stack([least - _LOUDNESS_MARGIN, most + _LOUDNESS_MARGIN])
            self.loudness_range.copy_(seen.clamp(-_WIDEST_LOUDNESS, _WIDEST_LOUDNESS))
            if self.quantiles:
                misses = (-errors / self.typical_error)[: _MOST_MISSES // errors.shape[1] + 1]
                found = misses.nanquantile(misses.new_tensor(self.quantiles)).nan_to_num()
                self.output.bias.view(-1, errors.shape[1])[1:] = found[:, None] / _EXTRAS_PACE

    def loudness(self, history: Standardised) -> Float[Tensor, "*batch 1"]:
        """The logarithm of a window's scale against the usual one, within about what training saw.

        Beyond that the network would have to guess what a scale means.
        """
        ratio = (history.scale / self.typical_scale).log().to(history.values.dtype)
        return ratio.maximum(self.loudness_range[0]).minimum(self.loudness_range[1])

    def forward(
        self,
        history: Standardised,
        features: Float[Tensor, "*batch features"],
        lags: Tensor,
        ahead: Float[Tensor, "*batch covariates horizon"] | None = None,
        refine: Callable[[Tensor], Tensor] | None = None,
    ) -> Outputs:
        """`refine` has the last word on the standardised forecast."""
        linear = self.shortcut(history.values)
        hidden = self.hidden(features) + self.recent(history.values[..., -_RECENT_STEPS:])
        hidden = gelu(hidden + self.loudness(history) * self.scale)
        hidden = hidden + gelu(self.deeper(hidden))
        outputs = self.output(hidden).to(linear.dtype)
        outputs = outputs.unflatten(-1, (-1, linear.shape[-1]))
        correction, extras = outputs[..., 0, :], _EXTRAS_PACE * outputs[..., 1:, :].mT
        # The shortcut and the filter learn nothing by way of these. An explanation needs the path.
        past, first = (x.detach() if self.training else x for x in (history.values, linear))
        correction = correction + _STRETCH_PACE * self.stretch(hidden) * first
        known = [first[..., None, :]]
        if self.echo is not None:
            known.append(echoes(past, first, lags))
            correction = correction + self.echo(hidden, known[-1])
        if ahead is not None:
            known.append(ahead.to(first.dtype))
        correction = correction + self.decoder(hidden, torch.cat(known, -2))
        forecast = linear + correction if refine is None else refine(linear + correction)

        # A flat window has no scale of its own, yet its future is still uncertain.
        level = torch.where(history.shift == 0, torch.inf, history.shift.abs())
        scale = torch.where(history.is_flat, level.minimum(self.typical_scale), history.scale)
        distance = correction / self.typical_error
        if not self.median:  # a mean or a single quantile may lie to one side throughout
            distance = distance - distance.mean().clamp(-_WIDEST_OFFSET, _WIDEST_OFFSET)
        departure = distance.square().log1p().mean()  # the logarithm lets a large effect through
        location = history.shift + history.scale * forecast
        stray = correction.detach().abs().log1p().mean()
        return Outputs(location, scale * self.typical_error, extras, departure, stray)
