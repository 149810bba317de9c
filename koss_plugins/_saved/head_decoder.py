"""A small network that is applied to each step of the horizon in turn."""

import torch
from torch import Tensor, nn

from koss_plugins._shapes import Float

_WIDTH = 16
_STORED_SCALE = 2.0  # the weights were saved divided by this


class StepDecoder(nn.Module):
    """Corrects each horizon step from what is known about that step, given the window's features.

    All steps share its weights, so it learns from little data what a promotion adds, or that one
    odd day among the echoes is to be ignored.
    """

    def __init__(self, size: int, horizon: int, inputs: int) -> None:
        super().__init__()
        self.inputs = nn.Linear(inputs, _WIDTH, bias=False)
        self.context = nn.Linear(size, 2 * _WIDTH)
        self.position = nn.Parameter(0.1 * torch.randn(_WIDTH, horizon))
        self.output = nn.Parameter(torch.zeros(_WIDTH))

    def forward(
        self, features: Float[Tensor, "*batch size"], steps: Float[Tensor, "*batch inputs horizon"]
    ) -> Float[Tensor, "*batch horizon"]:
        shift, gate = self.context(features).flatten(0, -2).chunk(2, -1)
        weight = self.inputs.weight.expand(shift.shape[0], -1, -1)
        # In place, as fresh memory of this size costs more than the arithmetic.
        hidden = (self.position + shift[..., None]).baddbmm_(weight, steps.flatten(0, -3)).relu_()
        output = _STORED_SCALE * self.output * (1 + gate)
        return (output[:, None] @ hidden).view_as(steps[..., 0, :])
