"""Handing a `Forecast` to each kind of NeuralForecast loss."""

from typing import Any

import torch
from neuralforecast.losses.pytorch import MAE, NBMM, DistributionLoss, HuberIQLoss, IQLoss
from torch import Tensor
from torch.nn.functional import softplus

from koss_plugins._shapes import Float
from koss_plugins.networks import Forecast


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
        return {"median": isinstance(loss, MAE)}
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
        # but not a level. So the level is added to what its last layer returns.
        def add_location(_: Any, __: Any, deviation: Tensor) -> Tensor:
            hook.remove()
            return location[..., None] + unit[..., None] * deviation

        loss.output_layer._forward_hooks.clear()
        hook = loss.output_layer.register_forward_hook(add_location)
        return 1 + extras[..., 0]
    if not extras.shape[-1]:
        return location
    if hasattr(loss, "quantiles"):
        return (
            forecast.quantiles()[..., loss.quantiles.argsort().argsort()].movedim(2, 1).flatten(2)
        )
    return (location[..., None] + unit[..., None] * extras).flatten(2)


def distribution_frame(location: Tensor, unit: Tensor, loss: Any) -> tuple[Tensor, Tensor]:
    """The `loc` and `scale` under which `loss.scale_decouple` centres on `location`.

    The host's count distributions each read these two in a way of their own.
    """
    family = "NBMM" if isinstance(loss, NBMM) else getattr(loss, "distribution", None)
    if family not in ("NegativeBinomial", "NBMM", "Tweedie"):
        return location, unit
    mean = unit * (softplus(location / unit, beta=4) + 1e-3)
    at_zero = 0.693  # softplus(0), which these apply to an untrained output
    if family == "NegativeBinomial":
        return torch.zeros_like(mean), mean / at_zero
    return mean / (at_zero if family == "NBMM" else 2), unit
