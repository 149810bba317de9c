"""The weights that a forecaster starts from, at any size."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

FOLDER = Path(__file__).with_name("weights")


def corner(x: Tensor, shape: Sequence[int]) -> Tensor:
    """The first units along each axis."""
    return x[tuple(map(slice, shape))]


@functools.cache
def pretrained_weights(model: str) -> dict[str, Tensor]:
    return torch.load(FOLDER / f"{model}.pt", weights_only=True)


@torch.no_grad()
def start_from(forecaster: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Keep what fits.

    Pretraining also trains the first units of each layer by themselves, so a smaller network takes
    those. In a larger one nothing new reaches a pretrained unit until training says so.
    """
    for name, weight in forecaster.named_parameters():
        if name in weights:
            kept = corner(weights[name], weight.shape)
            weight[: len(kept)] = 0
            corner(weight, kept.shape).copy_(kept)
        elif ".projection." in name:
            weight.zero_()
