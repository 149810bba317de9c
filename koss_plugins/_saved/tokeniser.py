"""From a window to tokens."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from koss_plugins._saved.covariates import CovariateScaler
from koss_plugins._saved.patches import PatchEmbedding, Patches
from koss_plugins._shapes import Float
from koss_plugins.networks.window import Shapes, Window


class Embedded(NamedTuple):
    tokens: Float[Tensor, "batch series count size"]
    ahead: Float[Tensor, "batch series views horizon"] | None
    """Both views of each future covariate, over the horizon."""


class Tokeniser(nn.Module):
    """Embeds patches of a series, its mask and its covariates. Series share every weight."""

    def __init__(self, shapes: Shapes, patch_length: int, size: int) -> None:
        super().__init__()
        # Tokens run on through the horizon where something is known about it.
        ahead = shapes.horizon if shapes.future_features else 0
        self.patches = Patches(patch_length, shapes.input_size, ahead)
        self.past = CovariateScaler(shapes.past_features)
        self.future = CovariateScaler(shapes.future_features)
        self.static = CovariateScaler(shapes.static_features)
        channels = 2 + 2 * (shapes.past_features + shapes.future_features)
        self.embedding = PatchEmbedding(self.patches, channels, size)
        if shapes.static_features:
            self.static_embedding = nn.Linear(shapes.static_features, size)

    def _timed(self, window: Window) -> list[tuple[CovariateScaler, Tensor]]:
        """Covariates over time, with NaN at the masked steps, which may be padding."""
        found = []
        for scaler, x in ((self.past, window.past), (self.future, window.future)):
            if x is not None:
                mask = pad(window.mask, (0, x.shape[-1] - window.mask.shape[-1]), value=True)
                found.append((scaler, torch.where(mask[:, :, None], x, torch.nan)))
        return found

    def forward(self, values: Float[Tensor, "batch series input_size"], window: Window) -> Embedded:
        series = torch.stack([values, (~window.mask).to(values.dtype)], dim=2)
        views = [scaler.two_views(x) for scaler, x in self._timed(window)]
        tokens = self.embedding([series, *views])
        if window.static is not None:
            static = self.static(window.static[..., None]).mT
            tokens = tokens + self.static_embedding(static.to(self.static_embedding.weight.dtype))
        ahead = None if window.future is None else views[-1][..., values.shape[-1] :]
        return Embedded(tokens, ahead)
