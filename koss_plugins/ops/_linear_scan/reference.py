"""The linear recurrence, one step at a time."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from koss_plugins._shapes import Float


def linear_scan(
    a: Float[Tensor, "batch time *channels"],
    b: Float[Tensor, "batch time *channels"],
    h0: Float[Tensor, " batch *channels"] | None,
) -> Float[Tensor, "batch time *channels"]:
    """Every `h[t] = a[t] * h[t-1] + b[t]`.

    Args:
        a: The decays, in the shape of `b`.
        b: The inputs.
        h0: The state before the first step. None is zero.
    """
    h = torch.zeros_like(b[:, 0]) if h0 is None else h0
    states = []
    for a_t, b_t in zip(a.unbind(1), b.unbind(1), strict=True):
        h = a_t * h + b_t
        states.append(h)
    return torch.stack(states, dim=1)


def by_doubling(a: Tensor, b: Tensor, h0: Tensor | None) -> Tensor:
    """The same in about log2(time) rounds, which keeps an exported graph small.

    Args:
        a: The decays, in the shape of `b`.
        b: The inputs.
        h0: The state before the first step. None is zero.
    """
    if h0 is not None:
        b = torch.cat([a[:, :1] * h0[:, None] + b[:, :1], b[:, 1:]], dim=1)
    for round in range((int(b.shape[1]) - 1).bit_length()):
        earlier = (*[0, 0] * (b.ndim - 2), 2**round, -(2**round))
        a, b = a * pad(a, earlier), b.addcmul(a, pad(b, earlier))
    return b
