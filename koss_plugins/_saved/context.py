"""Telling each token about its whole window."""

import torch
from torch import Tensor, nn

from koss_plugins._shapes import Float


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
        values: Float[Tensor, "*batch input_size"],
        loudness: Float[Tensor, "*batch 1"],
    ) -> Float[Tensor, "*batch count size"]:
        tokens = tokens + (self.shape(values) + loudness * self.scale)[..., None, :]
        return tokens + self.feed_forward(tokens)
