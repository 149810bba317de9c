"""Filling a gap from the observed values at every distance from it."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from koss_plugins._shapes import Bool, Float
from koss_plugins.ops._backend import is_exporting, without_autocast

_REACH = 512  # steps, each way
_STORED_SCALE = 20.0  # the weights were saved divided by this


class GapFiller(nn.Module):
    """Each observed value `k` steps away predicts `correlation[k]` times itself.

    The predictions are averaged, with weights that rise steeply with their precision.
    """

    correlation: Tensor
    share: Tensor

    def __init__(self, input_size: int) -> None:
        super().__init__()
        reach = min(_REACH, input_size - 1)
        self.register_buffer("correlation", torch.zeros(reach))
        self.register_buffer("share", torch.zeros(()))
        self.slope = nn.Parameter(torch.zeros(reach))
        self.log_weight = nn.Parameter(torch.zeros(reach))

    def _spread(self, x: Float[Tensor, "rows time"], kernel: Float[Tensor, " reach"]) -> Tensor:
        """A convolution, as products with one band matrix, which is faster at these sizes."""
        length, reach = x.shape[-1], len(kernel)
        block, margin = (length, 0) if length <= 2 * _REACH else (_REACH, reach)
        sources = torch.arange(-margin, block + margin, device=x.device)
        distance = (sources[:, None] - sources[margin : margin + block]).abs()
        band = pad(kernel, (1, 1)).index_select(0, distance.clamp(max=reach + 1).flatten())
        if margin:
            x = pad(x, (margin, margin + -length % block)).unfold(-1, len(sources), block)
        return (x @ band.view_as(distance)).flatten(1)[:, :length]

    def forward(
        self, x: Float[Tensor, "*batch time"], mask: Bool[Tensor, "*batch time"]
    ) -> Float[Tensor, "*batch time"]:
        # Only eager code on a CPU can look at the mask for free.
        if x.is_cpu and not (torch.compiler.is_compiling() or is_exporting()) and mask.all():
            return x
        r, seen = self.correlation, mask.flatten(0, -2).to(x.dtype)
        weight = (r * r / (1.02 - r * r)).square() * (_STORED_SCALE * self.log_weight).clamp(
            max=10
        ).exp()
        with without_autocast(x):
            total = self._spread(x.flatten(0, -2) * seen, weight * (r + self.slope))
            filled = (total / (self._spread(seen, weight) + 1e-3)).view_as(x)
        return torch.where(mask, x, x + self.share * (filled - x))
