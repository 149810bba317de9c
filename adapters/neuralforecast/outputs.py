"""Handing a `Forecast` to each kind of NeuralForecast loss."""

from functools import partial
from typing import Any

import torch
from neuralforecast.losses.pytorch import (
    MAE,
    MSE,
    NBMM,
    PMM,
    RMSE,
    DistributionLoss,
    HuberIQLoss,
    IQLoss,
)
from torch import Tensor
from torch.nn.functional import softplus

from koss_plugins._shapes import Float
from koss_plugins.networks import Forecast
from koss_plugins.training import Criterion, Scored

_SOFTPLUS_OF_0, _LEAST_MEAN, _LARGEST_LOG = 0.693, 1e-6, 30.0


def is_implicit(loss: Any) -> bool:
    return isinstance(loss, IQLoss | HuberIQLoss)


def has_units(loss: Any) -> bool:
    """All but log-likelihoods. ISQF is a distribution, but is scored by its CRPS."""
    return not loss.is_distribution_output or getattr(loss, "distribution", None) == "ISQF"


def output_shapes(loss: Any) -> dict[str, Any]:
    """The fields of `Shapes` that the loss decides. A point loss needs the location alone."""
    outputs = loss.outputsize_multiplier
    if loss.is_distribution_output or is_implicit(loss):
        return {"extras": outputs}
    if outputs == 1:
        return {}
    levels = loss.quantiles.tolist() if hasattr(loss, "quantiles") else ()
    return {"extras": outputs, "quantiles": tuple(sorted(levels))}


def to_output(forecast: Forecast, loss: Any) -> Float[Tensor, "batch horizon series*outputs"]:
    """What `loss.domain_map` expects."""
    location, unit, extras = (x.transpose(1, 2) for x in forecast[:3])
    if loss.is_distribution_output:
        family = getattr(loss, "distribution", None)
        if family == "Bernoulli":  # the only one that the host neither shifts nor scales
            extras = extras + 4 * (location[..., None] - 0.5)
        parameter_major = isinstance(loss, DistributionLoss) and family != "ISQF"
        return (extras.mT if parameter_major else extras).flatten(2)
    if is_implicit(loss):
        # This loss multiplies the output by a function of the quantile, which suits a deviation
        # but not a level. So `placed` adds the level afterwards.
        return 1 + extras[..., 0]
    if not extras.shape[-1]:
        return location
    if hasattr(loss, "quantiles"):
        return (
            forecast.quantiles()[..., loss.quantiles.argsort().argsort()].movedim(2, 1).flatten(2)
        )
    return (location[..., None] + unit[..., None] * extras).flatten(2)


def placed(output: Tensor, forecast: Forecast, loss: Any) -> Tensor:
    """What `loss.domain_map` made of `to_output`, on the scale of the window."""
    if not is_implicit(loss):
        return output
    found = forecast.location + forecast.unit * output.mT
    return forecast.clip(found[..., None])[..., 0].mT


def _before_softplus(x: Tensor) -> Tensor:
    return x + torch.log(1 - torch.exp(-x))


def distribution_parameters(
    output: tuple[Tensor, ...], location: Tensor, unit: Tensor, loss: Any, is_mean: bool = True
) -> tuple[Tensor, ...]:
    """`loss.scale_decouple`, such that an untrained output centres on `location`.

    The host's count distributions each read `loc` and `scale` in a way of their own. Unless the
    location `is_mean`, it has been trained to suit the softplus of a Poisson rate.
    """
    family = "NBMM" if isinstance(loss, NBMM) else getattr(loss, "distribution", None)
    if is_mean and (family == "Poisson" or isinstance(loss, PMM)):
        location = _before_softplus(location.clamp(min=1e-3))
    if family not in ("NegativeBinomial", "NBMM", "Tweedie"):
        return loss.scale_decouple(output, location, unit)

    # The first output multiplies the mean, so that a mixture's parts can be far apart.
    mean, first = unit * (softplus(location / unit, beta=4) + 1e-3), softplus(output[0])
    scale, zero = mean / _SOFTPLUS_OF_0, torch.zeros_like(mean)
    if family == "Tweedie":
        least = _LEAST_MEAN if is_mean else 1.0  # formats 1 to 3 never trained below that
        mean = (mean / 2 * first.clamp(max=_LARGEST_LOG).exp()).clamp(min=least)
        return loss.scale_decouple((_before_softplus(mean), *output[1:]), zero, 1 + zero)
    if family == "NBMM":
        means = (first * scale[..., None]).clamp(min=_LEAST_MEAN)
        output = _before_softplus(means) / scale[..., None], *output[1:]
    return loss.scale_decouple(output, zero, scale)


def needs_whole_horizon(loss: Any) -> bool:
    """Whether a loss may know a step by its position."""
    is_stock = type(loss).__module__ == MAE.__module__
    return not is_stock or getattr(loss, "horizon_weight", None) is not None


def _score(loss: Any, found: Scored) -> Tensor:
    forecast, y, mask = found.forecast, found.target.mT, found.weight.mT
    output = loss.domain_map(to_output(forecast, loss))
    if not loss.is_distribution_output:
        return loss(
            y=y, y_hat=placed(output, forecast, loss), y_insample=found.history.mT, mask=mask
        )
    parameters = distribution_parameters(output, forecast.location.mT, forecast.unit.mT, loss)
    return loss(y=y, distr_args=parameters, mask=mask)


def criterion(loss: Any) -> Criterion:
    quantile = 0.5 if is_implicit(loss) else getattr(loss, "q", 0.5)
    wants_mean = loss.is_distribution_output or isinstance(loss, MSE | RMSE)
    aim = None if wants_mean else float(quantile)
    return Criterion(partial(_score, loss), has_units(loss), aim, isinstance(loss, MAE))
