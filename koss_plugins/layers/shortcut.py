"""The linear map from history to horizon that a network's forecast starts from."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from koss_plugins._shapes import Bool, Float
from koss_plugins.layers.normalisation import Standardised
from koss_plugins.ops._backend import without_autocast

_LONGEST = 1024  # steps of history; the closed-form fit is cubic in them
_RIDGE = 0.1  # against standardised inputs
_ROUNDS = 3
# The fit is already close, so the weights are stored to move this much slower than the rest.
_PACE = 0.1


class LinearShortcut(nn.Module):
    def __init__(self, input_size: int, horizon: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(horizon, min(input_size, _LONGEST)))

    def calibrate(
        self,
        history: Standardised,
        target: Float[Tensor, "*batch horizon"],
        observed: Bool[Tensor, "*batch horizon"],
    ) -> Float[Tensor, "windows horizon"]:
        """Start from a ridge fit, and return its standardised errors, NaN where unknown.

        Windows are reweighted by the inverse of their error, which approaches a fit of the
        absolute error. Each round also fills the missing targets from the one before.
        """
        usable = (~history.is_flat & observed.any(-1, keepdim=True))[..., 0]
        x = history.values[usable][:, -self.weight.shape[1] :].double()
        scale, observed = history.scale[usable].double(), observed[usable]
        y = (target - history.shift)[usable] / scale
        penalty = _RIDGE * torch.eye(x.shape[1]).to(x)
        weight, fitted = scale, torch.zeros_like(y)
        for _ in range(_ROUNDS):
            y = torch.where(observed, y, fitted)
            weighted = (x * (weight / weight.sum())).T
            solution = torch.linalg.solve(weighted @ x + penalty, weighted @ y)
            fitted = x @ solution
            error = torch.where(observed, fitted - y, torch.nan)
            weight = scale / (error.abs().nanmean(-1, keepdim=True) + 0.05)
        self.weight.copy_(solution.T / _PACE)
        return error

    def forward(self, x: Float[Tensor, "*batch time"]) -> Float[Tensor, "*batch horizon"]:
        # It carries most of the forecast, which half precision would round to three digits.
        with without_autocast(x):
            return linear(x[..., -self.weight.shape[1] :], self.weight.to(x.dtype)) * _PACE
