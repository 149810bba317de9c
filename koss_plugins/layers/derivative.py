"""The spectral differentiation unit (SDU) in one-sided form, and its wavelet alternative."""

import math
from typing import Literal

from torch import Tensor, nn

from koss_plugins._shapes import Float
from koss_plugins.layers.time_axis import Timeline

type DerivativeKind = Literal["spectral", "wavelet"]

_POLES = 2


class Derivative(nn.Module):
    """The smoothed change per step of each channel, from that step and earlier ones alone.

    The method's pass band, `exp(-(w / cutoff)^2 / 2)`, belongs to a kernel of variance
    `1 / cutoff^2` that reads later values too. Two first-order smoothers in a row have that same
    variance, and so the same response to second order in `w`.
    """

    def __init__(self, kind: DerivativeKind, cutoff: float) -> None:
        super().__init__()
        self.kind = kind
        variance = 1 / (_POLES * cutoff**2)  # of one smoother: pole / (1 - pole)^2
        self.pole = 1 - 2 / (1 + math.sqrt(1 + 4 * variance))

    def forward(
        self, x: Float[Tensor, "batch time channels"], time: Timeline
    ) -> Float[Tensor, "batch time channels"]:
        change = x - time.keep(x).lagged()
        if self.kind == "wavelet":
            return (change + time.keep(change).lagged()) / 2
        change, pole = change * (1 - self.pole) ** _POLES, x.new_full((1,), self.pole)
        for _ in range(_POLES):
            change = time.scan(pole, change).now
        return change
