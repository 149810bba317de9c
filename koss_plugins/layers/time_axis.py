"""Reading (batch, time, ...) tensors at other steps."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from koss_plugins._shapes import Bool, Float, Int
from koss_plugins.ops import Backend, linear_scan


def lagged(x: Float[Tensor, "batch time *channels"], lag: int) -> Tensor:
    """`x[t - lag]`, and 0 before the start."""
    lag = min(lag, x.shape[1])
    return pad(x, (*[0, 0] * (x.ndim - 2), lag, -lag))


def at(x: Float[Tensor, "batch time *channels"], steps: Int[Tensor, " batch *steps"]) -> Tensor:
    """`x[steps]` in each row, as (batch, *steps, *channels). A step outside gives the nearest."""
    rows = torch.arange(x.shape[0], device=x.device).view(-1, *[1] * (steps.ndim - 1))
    index = rows * x.shape[1] + steps.clamp(0, x.shape[1] - 1)
    return x.flatten(0, 1).index_select(0, index.flatten()).view(*steps.shape, *x.shape[2:])


def held(
    x: Float[Tensor, "batch time channels"], mask: Bool[Tensor, "batch time 1"], backend: Backend
) -> Tensor:
    """The last observed value at each step."""
    return linear_scan((~mask).to(x).expand_as(x), x * mask, backend=backend)
