"""KOSS with one part taken out or swapped."""

from collections.abc import Callable
from typing import Any

import torch
from mambapy.mamba import MambaBlock, MambaConfig
from torch import Tensor, nn

from koss_plugins.layers.filter import Smoothed


class Mamba(nn.Module):
    """mambapy's block with a residual. Without expansion it has as many weights as a KOSS block."""

    def __init__(self, size: int, state_size: int) -> None:
        super().__init__()
        self.block = MambaBlock(MambaConfig(size, 1, d_state=state_size, expand_factor=1))

    def forward(self, tokens: Tensor, *_: Any) -> Tensor:
        return tokens + self.block(tokens)


def _no_filter(network: Any) -> None:
    network.filter.forward = lambda x, *_: Smoothed(x, x.new_zeros(()))
    network.filter.drill = lambda x: 0


def finite_differences(length: int) -> Tensor:
    eye = torch.eye(length)
    return eye.diff(dim=0, prepend=eye[:1])


def _derivative(matrix: Callable[[int], Tensor]) -> Callable[[Any], None]:
    def swap(network: Any) -> None:
        for block in network.blocks:
            block.derivative.matrix = matrix(block.derivative.length)

    return swap


def _blocks(make: Callable[[Any], list[nn.Module]]) -> Callable[[Any], None]:
    return lambda network: setattr(network, "blocks", nn.ModuleList(make(network.config)))


VARIANTS: dict[str, Callable[[Any], None]] = {
    "no filter": _no_filter,
    "no block": _blocks(lambda config: []),
    "Mamba": _blocks(lambda c: [Mamba(c.hidden_size, c.state_size) for _ in range(c.n_layers)]),
    "no derivative": _derivative(lambda length: torch.zeros(length, length)),
    "finite differences": _derivative(finite_differences),
}
