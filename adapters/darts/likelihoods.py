"""Handing a `Forecast` to each Darts likelihood, as the raw parameters that it expects.

Darts' own way, one affine map for every parameter, would add a series' level to its spread.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from darts.utils.likelihood_models import torch as families
from torch import Tensor
from torch.nn.functional import softplus

from koss_plugins._shapes import Float
from koss_plugins.networks import Forecast


def _before_softplus(y: Tensor) -> Tensor:
    small = y.clamp(1e-30, 1e-3)
    large = y.clamp(min=1e-3)
    return torch.where(y < 1e-3, small.log() + small / 2, large + torch.log(1 - torch.exp(-large)))


class _Moments:
    """A mean and a spread on the data's scale, from which each family gets its parameters."""

    def __init__(self, forecast: Forecast) -> None:
        self.location, self.unit, self.extras = forecast[:3]

    @property
    def mean(self) -> Tensor:
        return self.location + self.unit * self.extras[..., 0]

    @property
    def spread(self) -> Tensor:
        return self.unit * (softplus(self.extras[..., 1] + 0.8) + 1e-3)

    @property
    def positive(self) -> Tensor:
        """The mean, bent to stay above 0."""
        return self.unit * (softplus(self.mean / self.unit, beta=4) + 1e-3)

    @property
    def variation(self) -> Tensor:
        return self.spread / self.positive


def _location_and_scale(m: _Moments) -> list[Tensor]:
    return [m.mean, _before_softplus(m.spread)]


def _log_normal(m: _Moments) -> list[Tensor]:
    variance = m.variation.square().log1p()
    return [m.positive.log() - variance / 2, _before_softplus(variance.sqrt())]


def _beta(m: _Moments) -> list[Tensor]:
    mean = (m.positive - m.unit * softplus((m.mean - 1) / m.unit, beta=4)).clamp(1e-4, 1 - 1e-4)
    concentration = mean * (1 - mean) / m.spread.square()
    return [mean * concentration, (1 - mean) * concentration]


def _all_positive(family: Callable[[_Moments], list[Tensor]]) -> Callable[[_Moments], list[Tensor]]:
    return lambda m: [_before_softplus(parameter) for parameter in family(m)]


_RAW_PARAMETERS: dict[type, Callable[[_Moments], list[Tensor]]] = {
    families.GaussianLikelihood: _location_and_scale,
    families.LaplaceLikelihood: _location_and_scale,
    families.CauchyLikelihood: _location_and_scale,
    families.GumbelLikelihood: _location_and_scale,
    families.LogNormalLikelihood: _log_normal,
    families.PoissonLikelihood: _all_positive(lambda m: [m.positive]),
    families.NegativeBinomialLikelihood: _all_positive(lambda m: [m.positive, m.variation**2]),
    families.ExponentialLikelihood: _all_positive(lambda m: [1 / m.positive]),
    families.HalfNormalLikelihood: _all_positive(lambda m: [m.positive * math.sqrt(math.pi / 2)]),
    families.GammaLikelihood: _all_positive(lambda m: [m.variation**-2, m.positive / m.spread**2]),
    families.WeibullLikelihood: _all_positive(lambda m: [m.positive, 0.5 + 1 / m.variation]),
    families.BetaLikelihood: _all_positive(_beta),
    families.GeometricLikelihood: lambda m: [-m.positive.log()],
    families.DirichletLikelihood: lambda m: [m.positive.log()],
    families.BernoulliLikelihood: lambda m: [m.extras[..., 0] + m.location.logit(0.02)],
    families.ContinuousBernoulliLikelihood: lambda m: [m.extras[..., 0] + 12 * (m.location - 0.5)],
}


def has_units(likelihood: Any) -> bool:
    """Whether the loss is an error measure, and not a log-likelihood."""
    return likelihood is None or isinstance(likelihood, families.QuantileRegression)


def is_joint(likelihood: Any) -> bool:
    """Whether the components of a series share one distribution."""
    return isinstance(likelihood, families.DirichletLikelihood)


def for_any_scale(likelihood: Any) -> Any:
    """The Gaussian loss has a least variance of 1e-6, which would ruin a small series."""
    if isinstance(likelihood, families.GaussianLikelihood):
        likelihood = copy.deepcopy(likelihood)
        likelihood.nllloss.eps = 1e-36
    return likelihood


def to_prediction(
    forecast: Forecast, likelihood: Any
) -> Float[Tensor, "batch series horizon parameters"]:
    """A likelihood of a family that Darts doesn't ship gets the network's outputs as they are."""
    if likelihood is None:
        return forecast.location[..., None]
    if isinstance(likelihood, families.QuantileRegression):
        return forecast.quantiles()
    for family, parameters in _RAW_PARAMETERS.items():
        if isinstance(likelihood, family):
            return torch.stack(parameters(_Moments(forecast)), dim=-1)
    return forecast.extras
