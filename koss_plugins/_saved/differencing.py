"""Forecasting the changes of a series instead of its values."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from koss_plugins._shapes import Bool, Float


def difference(
    x: Float[Tensor, "*batch time"], mask: Bool[Tensor, "*batch time"]
) -> tuple[Float[Tensor, "*batch time"], Bool[Tensor, "*batch time"]]:
    """The change that led to each step, and where both of its ends were observed."""
    return pad(torch.where(mask, x, 0).diff(), (1, 0)), pad(mask[..., 1:] & mask[..., :-1], (1, 0))


def latest_level(
    x: Float[Tensor, "*batch time"],
    mask: Bool[Tensor, "*batch time"],
    drift: Float[Tensor, "*batch 1"],
) -> Float[Tensor, "*batch 1"]:
    """The last observed value, carried to the end of the window at `drift` per step."""
    at = (mask * torch.arange(x.shape[-1], device=x.device)).amax(-1, keepdim=True)
    return torch.where(mask, x, 0).gather(-1, at) + drift * (x.shape[-1] - 1 - at)
