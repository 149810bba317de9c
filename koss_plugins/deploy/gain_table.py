"""A look-up table in place of the gain network of the observation filter."""

import torch
from torch import Tensor

from koss_plugins._shapes import Bool, Float
from koss_plugins.layers.filter import Column, ObservationFilter
from koss_plugins.networks import KOSSNetwork, Network
from koss_plugins.ops import FilterDynamics, Filtered, GainNetwork
from koss_plugins.ops._observation_filter import reference

INNOVATION_CELLS, SPREAD_CELLS = 256, 64


def distil(network: GainNetwork) -> Float[Tensor, "innovation_cells spread_cells"]:
    """The gain at the centre of each cell. Cells are even in `x / (1 + |x|)`, which has no end."""
    u = (torch.arange(INNOVATION_CELLS) + 0.5) / INNOVATION_CELLS * 2 - 1
    v = (torch.arange(SPREAD_CELLS) + 0.5) / SPREAD_CELLS
    centres = torch.cartesian_prod(u / (1 - u.abs()), v / (1 - v))
    return network.gain(centres).view(INNOVATION_CELLS, SPREAD_CELLS)


def look_up(table: Tensor, inputs: Float[Tensor, "batch 2"]) -> Float[Tensor, "batch 1"]:
    u, v = (inputs / (1 + inputs.abs())).unbind(-1)
    row = ((u + 1) * (INNOVATION_CELLS / 2)).long().clamp(0, INNOVATION_CELLS - 1)
    column = (v * SPREAD_CELLS).long().clamp(0, SPREAD_CELLS - 1)
    return table.flatten().index_select(0, row * SPREAD_CELLS + column)[:, None]


class TabledFilter(ObservationFilter):
    table: Tensor

    def __init__(self, trained: ObservationFilter) -> None:
        super().__init__(len(trained.b1), trained.backend)
        self.load_state_dict(trained.state_dict())
        self.requires_grad_(False).register_buffer("table", distil(self.network()))

    def causal(
        self,
        x: Float[Tensor, "batch time"],
        mask: Bool[Tensor, "batch time"],
        dt: Column = None,
        lower: Column = None,
        upper: Column = None,
        dynamics: FilterDynamics | None = None,
    ) -> Filtered:
        dynamics, table = dynamics or self.dynamics(x.shape[1]), self.table
        controls = (c if c is None else c.to(x.dtype) for c in (dt, lower, upper))
        return reference.observation_filter(
            x, mask, dynamics, lambda inputs: look_up(table, inputs).to(x.dtype), *controls
        )


def use_gain_table(network: Network) -> None:
    if not isinstance(network, KOSSNetwork):
        raise ValueError("only KOSS has a gain to put in a table")
    network.filter = TabledFilter(network.filter)
