"""`linear_scan` in Numba.

It is bound by memory, so it streams whole rows of channels, in loops simple enough for LLVM to
vectorise. The backward pass is the same scan in reverse time, with `a` one step later.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from koss_plugins.ops._cpu.threads import run_in_parallel
from koss_plugins.ops._cpu.tiles import Array, kernel

_STRIP = 1024  # channels that one thread walks together; a row of them stays in the L1 cache
_NARROW = 8  # fewer channels than this go one by one, with the state in a register


@kernel
def _scan(
    start: int,
    stop: int,
    steps: int,
    channels: int,
    a: Array,
    b: Array,
    h0: Array,
    out: Array,
    h: Array,
    grad_a: Array,
) -> None:
    """Arrays are flat, and indices unsigned so that no test for a negative one is compiled.

    Given `h` it runs backward: `b` is then the gradient of `h`, and `out` that of `b`.
    """
    backward, strips = h.size > 0, -(-channels // _STRIP)
    stride = -channels if backward else channels
    for item in range(start, stop):
        row, first = item // strips, item % strips * _STRIP
        width = np.uintp(min(_STRIP, channels - first))
        initial, origin = np.uintp(row * channels + first), row * steps * channels + first
        edge = origin + (steps - 1) * channels * backward  # where the scan starts
        for i in range(width):
            at = np.uintp(edge) + i
            out[at] = b[at] if backward or not h0.size else a[at] * h0[initial + i] + b[at]

        shift = channels * backward
        if channels < _NARROW:
            for channel in range(channels):
                state = out[edge + channel]
                for t in range(1, steps):
                    here = edge + t * stride + channel
                    state = a[np.uintp(here + shift)] * state + b[np.uintp(here)]
                    out[np.uintp(here)] = state
        else:
            for t in range(1, steps):
                here = edge + t * stride
                now, last, decay = np.uintp(here), np.uintp(here - stride), np.uintp(here + shift)
                for i in range(width):
                    out[now + i] = a[decay + i] * out[last + i] + b[now + i]

        if backward:
            for i in range(width):
                at = np.uintp(origin) + i
                grad_a[at] = out[at] * h0[initial + i] if h0.size else 0
            whole = strips == 1  # then the rows are adjacent, and make one long loop
            for t in range(1, 2 if whole else steps):
                now, last = np.uintp(origin + t * channels), np.uintp(origin + (t - 1) * channels)
                for i in range(np.uintp((steps - 1) * channels) if whole else width):
                    grad_a[now + i] = out[now + i] * h[last + i]


def _run(a: Tensor, *tensors: Tensor | None) -> None:
    batch, steps = a.shape[:2]
    channels = a.numel() // (batch * steps)
    flat = a.numpy(force=True).ravel()
    arrays = [flat[:0] if x is None else x.numpy(force=True).ravel() for x in tensors]
    run_in_parallel(
        _scan, batch * -(-channels // _STRIP), flat.size, steps, channels, flat, *arrays
    )


def allocate(inputs: Sequence[Any], options: Sequence[int]) -> list[Tensor]:
    return [inputs[1].new_empty(inputs[1].shape)]


def forward(inputs: Sequence[Any], options: Sequence[int]) -> list[Tensor]:
    outputs = allocate(inputs, options)
    _run(*inputs, outputs[0], None, None)
    return outputs


def backward(
    inputs: Sequence[Any],
    outputs: Sequence[Tensor],
    grads: Sequence[Tensor],
    wanted: Sequence[bool],
    options: Sequence[int],
) -> list[Tensor | None]:
    a, _, h0 = inputs
    grad_a, grad_b = a.new_empty(a.shape), a.new_empty(a.shape)
    _run(a, grads[0], h0, grad_b, outputs[0], grad_a)
    return [grad_a, grad_b, a[:, 0] * grad_b[:, 0] if wanted[2] else None]
