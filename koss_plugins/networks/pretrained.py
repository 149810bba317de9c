"""The weights that a forecaster starts from, at any size."""

import functools
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from koss_plugins.networks.forecaster import Forecaster

WEIGHTS = Path(__file__).with_name("koss.pt")


def corner(x: Tensor, shape: Sequence[int]) -> Tensor:
    """The first units along each axis."""
    return x[tuple(map(slice, shape))]


@functools.cache
def _weights() -> dict[str, Tensor]:
    return torch.load(WEIGHTS, weights_only=True)


@torch.no_grad()
def load_pretrained(forecaster: Forecaster) -> None:
    """Keep what fits.

    Pretraining also trains the first units of each layer by themselves, so a smaller network takes
    those. In a larger one nothing new reaches a pretrained unit until training says so.
    """
    for name, weight in forecaster.named_parameters():
        if name in _weights():
            kept = corner(_weights()[name], weight.shape)
            weight[: len(kept)] = 0
            corner(weight, kept.shape).copy_(kept)
        elif ".projection." in name:
            weight.zero_()
