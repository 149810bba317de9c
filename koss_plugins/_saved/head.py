"""The direct multi-step head, which also undoes the normalisation."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu

from koss_plugins._saved.head_decoder import StepDecoder
from koss_plugins._saved.lags import LagEcho, echoes
from koss_plugins._saved.shortcut import LinearShortcut
from koss_plugins._shapes import Float
from koss_plugins.layers.normalisation import Standardised
from koss_plugins.networks import Forecast

_EXTRAS_SCALE, _STRETCH_SCALE = 4.0, 0.3  # the weights were saved divided by these
_RECENT_STEPS = 24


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
    ) -> None:
        super().__init__()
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
        self.register_buffer("loudness_range", torch.zeros(2))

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
    ) -> Forecast:
        """`refine` has the last word on the standardised forecast."""
        linear = self.shortcut(history.values)
        hidden = self.hidden(features) + self.recent(history.values[..., -_RECENT_STEPS:])
        hidden = gelu(hidden + self.loudness(history) * self.scale)
        hidden = hidden + gelu(self.deeper(hidden))
        outputs = self.output(hidden).to(linear.dtype)
        outputs = outputs.unflatten(-1, (-1, linear.shape[-1]))
        correction, extras = outputs[..., 0, :], _EXTRAS_SCALE * outputs[..., 1:, :].mT
        past, first = history.values, linear
        correction = correction + _STRETCH_SCALE * self.stretch(hidden) * first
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
        location = history.shift + history.scale * forecast
        return Forecast(location, scale * self.typical_error, extras)
