"""The linear recurrence, one step at a time."""

import torch
from torch import Tensor

from koss_plugins._shapes import Float


def linear_scan(
    a: Float[Tensor, "batch time *channels"],
    b: Float[Tensor, "batch time *channels"],
    h0: Float[Tensor, " batch *channels"] | None,
) -> Float[Tensor, "batch time *channels"]:
    h = torch.zeros_like(b[:, 0]) if h0 is None else h0
    states = []
    for a_t, b_t in zip(a.unbind(1), b.unbind(1), strict=True):
        h = a_t * h + b_t
        states.append(h)
    return torch.stack(states, dim=1)
