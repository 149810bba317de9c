"""Telling each token about its whole window."""

import torch
from torch import Tensor, nn

from koss_plugins._shapes import Float
from koss_plugins.layers.normalisation import Standardised

_WIDEST_LOG_RATIO = 4.0


def loudness(history: Standardised, typical_scale: Float[Tensor, ""]) -> Float[Tensor, "*batch 1"]:
    """The logarithm of a window's scale, against the usual one in training."""
    ratio = (history.scale / typical_scale).log().to(history.values.dtype)
    return ratio.clamp(-_WIDEST_LOG_RATIO, _WIDEST_LOG_RATIO)


class WindowContext(nn.Module):
    """Adds the window's shape and its scale to each token, then a feed-forward layer.

    Variables have no identity here, so this is how they find their like. Without the scale, a
    calm series' noise would sound as loud as another's real swing.
    """

    def __init__(self, input_size: int, size: int) -> None:
        super().__init__()
        self.shape = nn.Linear(input_size, size)
        self.scale = nn.Parameter(torch.empty(size).uniform_(-0.7, 0.7))
        self.feed_forward = nn.Sequential(
            nn.Linear(size, 2 * size), nn.GELU(), nn.Linear(2 * size, size)
        )

    def forward(
        self,
        tokens: Float[Tensor, "*batch count size"],
        history: Standardised,
        typical_scale: Float[Tensor, ""],
    ) -> Float[Tensor, "*batch count size"]:
        scale = loudness(history, typical_scale) * self.scale
        tokens = tokens + (self.shape(history.values) + scale)[..., None, :]
        return tokens + self.feed_forward(tokens)
