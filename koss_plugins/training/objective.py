"""What a training step minimises, whatever the host."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from koss_plugins._shapes import Float
from koss_plugins.networks import Forecast
from koss_plugins.training.origins import Draw

_LARGEST_ERROR = 20.0
_SPREADS = (0.55, 0.7, 0.85, 1.0, 1.2, 1.45, 1.9)
_RELUCTANCE = 0.03  # a loss is flat near its best spread, so noise shouldn't move that far
_IMPOSSIBLE = 100.0  # spreads; a likelihood would make one such value outweigh all the others


class Scored(NamedTuple):
    """Forecasts beside their outcomes, as a host's loss is given them."""

    forecast: Forecast
    target: Float[Tensor, "batch series steps"]
    weight: Float[Tensor, "batch series steps"]
    history: Float[Tensor, "batch series time"]
    """For a loss that scales by it."""


class Criterion(NamedTuple):
    """A host's loss."""

    loss: Callable[[Scored], Tensor]
    has_units: bool
    """Whether it is an error measure, and not a log-likelihood."""
    quantile: float | None = 0.5
    """What it wants a point forecast to be. None is the mean."""
    is_absolute: bool = False


def loss_scale(draw: Draw, forecast: Forecast) -> Float[Tensor, "batch series 1"]:
    """What counts as an error of 1 at each origin, so that small series train as large ones do.

    It is what the whole series and the filters lead one to expect. The outcome has only enough of a
    part to keep a flat series from making it 0: more would bias the quantiles.
    """
    misses = (forecast.location.detach() - draw.target).abs() * (draw.weight > 0)
    scale = (draw.per_origin(draw.usual_change) + forecast.unit.detach().mean(-1, keepdim=True)) / 2
    scale = scale.maximum(misses.mean(-1, keepdim=True) / _LARGEST_ERROR)
    return torch.where(scale > 1e-13, scale, 1)


def scored(draw: Draw, forecast: Forecast, criterion: Criterion, scale: Tensor) -> Scored:
    """An error measure sees values in units of `scale`, and a likelihood sees them as they are."""
    # A target without weight must still be one that the loss can take.
    weight, stand_in = draw.weight, forecast.location.detach()
    if not criterion.has_units:
        scale, stand_in = torch.ones_like(scale), draw.target.flatten()[weight.argmax()]
        weight = weight * ((forecast.location - draw.target).abs() < _IMPOSSIBLE * forecast.unit)
        # A weight of 0 doesn't stop an infinite slope, as that of a flat window's likelihood is.
        location = torch.where(weight > 0, forecast.location, stand_in)
        unit = torch.where(weight > 0, forecast.unit, 1 + stand_in.abs())
        forecast = forecast._replace(location=location, unit=unit)
    target = torch.where(weight > 0, draw.target, stand_in) / scale
    limits = forecast.limits and forecast.limits.divided(scale[..., None])
    forecast = Forecast(forecast.location / scale, forecast.unit / scale, forecast.extras, limits)
    return Scored(forecast, target, weight, draw.per_origin(draw.window.values) / scale)


def _spectral_term(errors: Float[Tensor, "batch series steps"]) -> Float[Tensor, ""]:
    """Its gradient trades the relative MAE for that of the errors' spectrum.

    The errors of neighbouring steps are much alike, and those of frequencies far less so (Wang et
    al., FreDF, arXiv 2402.02399).
    """
    spectral, plain = torch.fft.rfft(errors).abs().mean(), errors.abs().mean()
    return spectral / (spectral.detach() + 1e-30) - plain / (plain.detach() + 1e-30)


def objective(found: Scored, criterion: Criterion, spectral_share: float) -> Tensor:
    """The host's loss, of which the absolute error may give a share to the errors' spectrum."""
    loss = criterion.loss(found)
    if loss == 0:  # where a root has no slope
        return 0 * found.forecast.location.sum()
    if spectral_share and criterion.is_absolute:
        errors = (found.forecast.location - found.target) * found.weight
        loss = loss + spectral_share * loss.detach() * _spectral_term(errors)
    return loss


class Spread(NamedTuple):
    log_factor: float
    log_loss: float


class Trial:
    """A network's forecasts of some draws, to be scored by a host's loss."""

    def __init__(
        self,
        network: nn.Module,
        criterion: Criterion,
        draws: list[Draw],
        scales: list[Tensor] | None = None,
    ) -> None:
        self.network, self.criterion, self.draws = network, criterion, draws
        self.forecasts = [network(draw.window, draw.ahead) for draw in draws]
        self.scales = scales or [loss_scale(*x) for x in zip(draws, self.forecasts, strict=True)]
        self.loss = self.log_loss() if draws else math.nan
        """Taken at once, as a host's loss may have weights of its own."""

    def again(self) -> "Trial":
        """With the weights as they are now, and on the same scales."""
        return Trial(self.network, self.criterion, self.draws, self.scales)

    @functools.cached_property
    def error(self) -> float:
        return self._apart(draw.target for draw in self.draws)

    def distance(self, other: "Trial") -> float:
        return self._apart(forecast.location for forecast in other.forecasts)

    def _apart(self, locations: Iterable[Tensor]) -> float:
        """How far the forecasts lie from those of each draw, in units of the usual error."""
        total = weight = 0.0
        for draw, forecast, other, scale in zip(
            self.draws, self.forecasts, locations, self.scales, strict=True
        ):
            total += float(((forecast.location - other).abs() * draw.weight / scale).sum())
            weight += float(draw.weight.sum())
        return total / weight

    def log_loss(self, spread: float = 1.0) -> float:
        """A difference of two is a share, for an error measure as for a likelihood."""
        losses = []
        device = self.scales[0].device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(0)  # some losses draw random numbers
            for draw, forecast, scale in zip(self.draws, self.forecasts, self.scales, strict=True):
                if not forecast.is_finite():
                    return math.inf
                stretched = forecast._replace(unit=spread * forecast.unit)
                losses.append(self.criterion.loss(scored(draw, stretched, self.criterion, scale)))
        mean = torch.stack(losses).mean().nan_to_num(math.inf)
        return float((mean + 1e-12).log() if self.criterion.has_units else mean)

    @functools.cached_property
    def best_spread(self) -> Spread:
        """Ask for it while the weights are those that made the forecasts."""
        if not self.draws:
            return Spread(0.0, 0.0)
        logs = np.log(_SPREADS)
        losses = np.array([self.log_loss(spread) for spread in _SPREADS]) + _RELUCTANCE * logs**2
        best = int(losses.argmin())
        near = slice(best - 1, best + 2)
        if not (0 < best < len(logs) - 1 and np.isfinite(losses[near]).all()):
            return Spread(logs[best], losses[best])
        curvature, slope, _ = np.polyfit(logs[near], losses[near], 2)
        return Spread(-slope / (2 * curvature), losses[best])
