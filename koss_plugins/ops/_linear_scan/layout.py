"""Where a kernel finds each element of `a`, so that a broadcast or sliced one needs no copy."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Layout(NamedTuple):
    """A scan's sizes, and the strides of `a` as (batch, steps, channels / inner, inner)."""

    batch: int
    steps: int
    channels: int
    inner: int
    batch_stride: int
    step_stride: int
    outer_stride: int
    inner_stride: int


@functools.lru_cache(maxsize=4096)
def _layout(shape: Sequence[int], sizes: Sequence[int], strides: Sequence[int]) -> Layout | None:
    """None if the channel axes don't merge into two."""
    strides = [0 if size == 1 else stride for size, stride in zip(sizes, strides, strict=True)]
    strides = [0] * (len(shape) - len(sizes)) + strides
    axes: list[tuple[int, int]] = []
    for size, stride in zip(shape[2:], strides[2:], strict=True):
        if axes and axes[-1][1] == size * stride:
            axes[-1] = axes[-1][0] * size, stride
        elif size > 1:
            axes.append((size, stride))
    if len(axes) > 2:
        return None
    (_, outer_stride), (inner, inner_stride) = [(1, 0), (1, 0), *axes][-2:]
    counts = shape[0], shape[1], math.prod(shape[2:]), inner
    return Layout(*counts, strides[0], strides[1], outer_stride, inner_stride)


def locate(a: Tensor, shape: Sequence[int]) -> tuple[Tensor, Layout]:
    """`a`, or a copy if no `Layout` describes it, and its layout.

    Args:
        a: The decays.
        shape: That of `b`, to which `a` broadcasts.
    """
    layout = _layout(shape, a.shape, a.stride())
    return (a, layout) if layout else locate(a.expand(shape).contiguous(), shape)


def gradients(
    a: Tensor, grad_a: Tensor | None, grad_b: Tensor, wants_h0: bool
) -> list[Tensor | None]:
    """The gradients of `a`, `b` and `h0`, from what a backward scan gives.

    Args:
        a: The decays, as they were given.
        grad_a: Their gradient at the shape of `b`, or None if it isn't wanted.
        grad_b: The gradient of `b`.
        wants_h0: Whether to work out the gradient of `h0`.
    """
    if grad_a is not None and grad_a.shape != a.shape:
        grad_a = grad_a.sum_to_size(a.shape)
    return [grad_a, grad_b, a.expand_as(grad_b)[:, 0] * grad_b[:, 0] if wants_h0 else None]
