"""Cutting a window into patches, and embedding each as a token."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from koss_plugins._shapes import Float


class Patches:
    """A grid of patches on which the cutoff is a border. It may run on through the horizon."""

    def __init__(self, length: int, input_size: int, horizon: int) -> None:
        self.length = length
        self.padding = -input_size % length
        self.count = (self.padding + input_size + horizon + length - 1) // length

    def cut(
        self, x: Float[Tensor, "*batch time"], fill: float = 0.0
    ) -> Float[Tensor, "*batch count length"]:
        """`x` starts where the window does."""
        rest = self.count * self.length - self.padding - x.shape[-1]
        if self.padding or rest:
            x = pad(x, (self.padding, rest), value=fill)
        return x.unflatten(-1, (self.count, self.length))


class PatchEmbedding(nn.Module):
    def __init__(self, patches: Patches, channels: int, size: int) -> None:
        super().__init__()
        self.patches = patches
        self.linear = nn.Linear(channels * patches.length, size)
        self.position = nn.Parameter(0.02 * torch.randn(patches.count, size))

    def forward(
        self, groups: list[Float[Tensor, "*batch _channels _time"]]
    ) -> Float[Tensor, "*batch count size"]:
        cut = torch.cat([self.patches.cut(group).transpose(-2, -3) for group in groups], dim=-2)
        return self.linear(cut.flatten(-2).to(self.position.dtype)) + self.position
