"""The derivative of a whole window, which reads later values too."""

import torch
from torch import Tensor, nn

from koss_plugins._shapes import Float
from koss_plugins.layers.derivative import DerivativeKind
from koss_plugins.layers.time_axis import Timeline
from koss_plugins.ops import spectral_derivative, wavelet_derivative

_LONGEST_MATRIX = 768  # on a CPU the FFT catches up at about 1,000 steps


class WindowDerivative(nn.Module):
    """The change per step of each channel. On a short sequence it is one matrix product."""

    matrix: Tensor | None

    def __init__(self, length: int, kind: DerivativeKind, cutoff: float) -> None:
        super().__init__()
        self.kind, self.cutoff = kind, cutoff
        self.length = length
        matrix = self.as_matrix(length) if length <= _LONGEST_MATRIX else None
        self.register_buffer("matrix", matrix, persistent=False)

    def as_matrix(self, length: int) -> Float[Tensor, "length length"]:
        return self._differentiate(torch.eye(length)).contiguous()

    def _differentiate(self, x: Tensor) -> Tensor:
        if self.kind == "wavelet":
            return wavelet_derivative(x, dim=-2)
        return spectral_derivative(x, self.cutoff, dim=-2)

    def forward(
        self, x: Float[Tensor, "batch time channels"], time: Timeline
    ) -> Float[Tensor, "batch time channels"]:
        if self.matrix is None:
            return self._differentiate(x)
        return torch.bmm(self.matrix.expand(x.shape[0], -1, -1), x)
