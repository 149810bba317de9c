"""The linear map from history to horizon that a network's forecast starts from."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from koss_plugins._shapes import Float
from koss_plugins.ops._backend import without_autocast

_LONGEST = 1024  # steps of history
_STORED_SCALE = 0.1  # the weights were saved divided by this


class LinearShortcut(nn.Module):
    def __init__(self, input_size: int, horizon: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(horizon, min(input_size, _LONGEST)))

    def forward(self, x: Float[Tensor, "*batch time"]) -> Float[Tensor, "*batch horizon"]:
        # It carries most of the forecast, which half precision would round to three digits.
        with without_autocast(x):
            return linear(x[..., -self.weight.shape[1] :], self.weight.to(x.dtype)) * _STORED_SCALE
