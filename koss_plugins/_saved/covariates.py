"""Putting covariates of any scale, with missing values, into a form that a network can use."""

import torch
from torch import Tensor, nn

from koss_plugins._shapes import Float
from koss_plugins.layers.normalisation import standardise


class CovariateScaler(nn.Module):
    """Scales each feature as it was in training. NaN stands for missing, and becomes the mean."""

    shift: Tensor
    scale: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("shift", torch.zeros(features, 1))
        self.register_buffer("scale", torch.ones(features, 1))

    def forward(
        self, x: Float[Tensor, "*batch features time"]
    ) -> Float[Tensor, "*batch features time"]:
        centred = torch.where(x.isnan(), 0, x - self.shift)
        # asinh tames values far outside the training range.
        return torch.asinh((centred / self.scale).to(self.scale.dtype))

    def two_views(
        self, x: Float[Tensor, "*batch features time"]
    ) -> Float[Tensor, "*batch 2*features time"]:
        """The features on their training scale, then on the window's, as the target is."""
        local = standardise(x, ~x.isnan())
        varies = ~local.is_flat & self.scale.isfinite()
        return torch.cat([self(x), local.narrowed(self.scale).values * varies], dim=-2)
