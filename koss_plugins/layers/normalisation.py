"""Reversible instance normalisation."""

from typing import NamedTuple

import torch
from torch import Tensor

from koss_plugins._shapes import Bool, Float

# Only keeps 0 / 0 away. An epsilon of the usual size would flatten a series near 1e-9.
_LEAST_VARIANCE = 1e-30


class Standardised(NamedTuple):
    """`values * scale + shift` gives the original values back."""

    values: Float[Tensor, "*batch time"]
    shift: Float[Tensor, "*batch 1"]
    scale: Float[Tensor, "*batch 1"]

    def replace(self, values: Float[Tensor, "*batch time"]) -> "Standardised":
        """Put in other values that are on the same scale, and standardise those afresh."""
        inner = standardise(values)
        shift = self.shift + self.scale * inner.shift
        return Standardised(inner.values, shift, self.scale * inner.scale)

    def narrowed(self, like: Tensor) -> "Standardised":
        """Standardised values need no more precision than the weights `like`. The frame does."""
        return self._replace(values=self.values.to(like.dtype))

    @property
    def is_flat(self) -> Bool[Tensor, "*batch 1"]:
        """Whether the values vary by no more than rounding."""
        rounding = 4 * torch.finfo(self.scale.dtype).eps * self.shift.abs()
        return self.scale <= rounding + 2 * _LEAST_VARIANCE**0.5


def standardise(
    x: Float[Tensor, "*batch time"], mask: Bool[Tensor, "*batch time"] | None = None
) -> Standardised:
    """Give the observed values of each series mean 0 and variance 1. The others become 0."""
    count: Tensor | int = x.shape[-1]
    if mask is not None:
        x, count = torch.where(mask, x, 0), mask.sum(-1, keepdim=True).clamp(min=1)
    shift = x.sum(-1, keepdim=True) / count
    centred = x - shift if mask is None else torch.where(mask, x - shift, 0)
    variance = (centred * centred).sum(-1, keepdim=True) / count
    scale = (variance + _LEAST_VARIANCE).sqrt()
    return Standardised(centred / scale, shift, scale)
