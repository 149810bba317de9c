"""What a training step minimises, whatever the host."""

import torch
from torch import Tensor

from koss_plugins._shapes import Float
from koss_plugins.layers.normalisation import Standardised


def magnification(found: Standardised) -> Float[Tensor, "series 1"]:
    """How much to enlarge each series in the loss, to reach half the mean scale of them all.

    In an error measure on raw values a small series would count for nothing, and go untrained.
    Series of like scale are left as they are.
    """
    return torch.where(found.is_flat, 1, found.scale.mean() / 2 / found.scale).clamp(min=1)


def _relative(error: Float[Tensor, ""]) -> Float[Tensor, ""]:
    size = error.detach()
    return error / torch.where(size > 1e-30, size, 1)


def spectral_term(errors: Float[Tensor, "batch horizon series"]) -> Float[Tensor, ""]:
    """Added to the objective with weight w, it moves that share of the MAE into the spectrum.

    The errors of neighbouring steps are much alike, and those of frequencies far less so (Wang et
    al., FreDF, arXiv 2402.02399). `errors` are already weighted, and 0 where unknown.
    """
    errors = errors.to(torch.promote_types(errors.dtype, torch.float32))
    return _relative(torch.fft.rfft(errors, dim=1).abs().mean()) - _relative(errors.abs().mean())


def objective(loss: Tensor, penalty: Tensor, has_units: bool) -> Tensor:
    """The value of `loss`, with a gradient that doesn't depend on the data's units.

    An error measure is divided by its own size, or Adam's epsilon would stop a fit on values near
    1e-9 and the penalty would mean something else on each dataset. A log-likelihood needs no such
    care.
    """
    total = (_relative(loss) if has_units else loss) + penalty
    return loss.detach() + (total - total.detach())
