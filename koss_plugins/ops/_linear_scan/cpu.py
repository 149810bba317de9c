"""`linear_scan` in Numba.

A wide scan is bound by memory, so it streams whole rows of channels, in loops simple enough for
LLVM to vectorise. A narrow one would wait for each step's result, so it walks four series at once,
with their states in registers. Neither fuses a multiply and an add, so both give the same bits.
The backward pass is the same scan in reverse time, with `a` one step later.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from koss_plugins.ops._cpu.threads import run_in_parallel
from koss_plugins.ops._cpu.tiles import kernel
from koss_plugins.ops._linear_scan.layout import gradients, locate
from koss_plugins.ops._linear_scan.memory import addresses, empty_like, plain
from koss_plugins.ops._linear_scan.pointers import gather, multiply_add, on_stack, pointer, shifted

_STRIP = 1024  # channels that one thread walks together; a row of them stays in the L1 cache
_NARROW = 16  # fewer channels than this go four series at a time
_ROWS = 4  # of the batch, from which a narrow scan takes its series
_ZEROS = {torch.float32: np.float32(0), torch.float64: np.float64(0)}


@kernel
def _scan(
    start: int,
    stop: int,
    zero: Any,
    a_at: int,
    b_at: int,
    h0_at: int,
    out_at: int,
    h_at: int,
    grad_a_at: int,
    batch: int,
    steps: int,
    channels: int,
    inner: int,
    batch_stride: int,
    step_stride: int,
    outer_stride: int,
    inner_stride: int,
) -> None:
    """Tensors come as addresses, with 0 for none, and all but `a` are contiguous.

    Given `h` it runs backward: `b` is then the gradient of `h`, and `out` that of `b`.
    """
    a, b, out = pointer(a_at, zero), pointer(b_at, zero), pointer(out_at, zero)
    h0, h, grad_a = pointer(h0_at, zero), pointer(h_at, zero), pointer(grad_a_at, zero)
    offsets, decays, starts = on_stack(_STRIP, start), on_stack(_STRIP, zero), on_stack(8, start)
    zeros = on_stack(_STRIP, zero)
    for i in range(min(_STRIP, channels)):
        zeros[i] = zero
    # The scan starts at `edge` and `a_edge`, and each step adds `move` and `a_move`.
    edge, a_edge, move, a_move = 0, 0, channels, step_stride
    if h_at:
        edge, a_edge, move, a_move = (steps - 1) * channels, steps * step_stride, -move, -a_move
    resumes, is_dense = h0_at != 0 and h_at == 0, inner == channels and inner_stride == 1
    height, strips = _ROWS if channels < _NARROW else 1, (channels + _STRIP - 1) // _STRIP

    for item in range(start, stop):
        top, first = item // strips * height, item % strips * _STRIP
        rows, width = min(height, batch - top), min(_STRIP, channels - first)
        if (height > 1 or not is_dense) and (item == start or strips > 1):
            outer, within = first // inner, first % inner
            for i in range(width):
                offsets[i] = outer * outer_stride + within * inner_stride
                outer, within = (outer + 1, 0) if within + 1 == inner else (outer, within + 1)

        if height > 1:
            row, channel = top, -1
            for group in range(0, rows * width, 4):
                for i in range(4):
                    if group + i < rows * width:  # or else the last series is repeated
                        row, channel = (row + 1, 0) if channel + 1 == width else (row, channel + 1)
                    now = starts[i] = row * steps * channels + channel + edge
                    decay = starts[4 + i] = row * batch_stride + offsets[channel] + a_edge
                    out[now] = a[decay] * h0[row * width + channel] + b[now] if resumes else b[now]
                h_0, h_1, h_2, h_3 = out[starts[0]], out[starts[1]], out[starts[2]], out[starts[3]]
                for t in range(1, steps):
                    now, decay = t * move, t * a_move
                    h_0 = out[starts[0] + now] = a[starts[4] + decay] * h_0 + b[starts[0] + now]
                    h_1 = out[starts[1] + now] = a[starts[5] + decay] * h_1 + b[starts[1] + now]
                    h_2 = out[starts[2] + now] = a[starts[6] + decay] * h_2 + b[starts[2] + now]
                    h_3 = out[starts[3] + now] = a[starts[7] + decay] * h_3 + b[starts[3] + now]
        else:
            last = shifted(h0, top * channels + first) if resumes else zeros
            for t in range(steps):
                now = top * steps * channels + first + edge + t * move
                decay = top * batch_stride + a_edge + t * a_move
                factors = decays
                if not (t or resumes):
                    factors = zeros
                elif is_dense:
                    factors = shifted(a, decay + first)
                elif t < 2 or a_move:
                    gather(decays, shifted(a, decay), offsets, width)
                multiply_add(shifted(out, now), factors, last, shifted(b, now), width)
                last = shifted(out, now)

        if grad_a_at:
            # Whole rows of channels are adjacent, and make one long run.
            runs, run = (2, (steps - 1) * channels) if strips == 1 else (steps, width)
            for row in range(top, top + rows):
                last, count = shifted(h0, row * channels + first) if h0_at else zeros, width
                for t in range(runs):
                    now = (row * steps + t) * channels + first
                    multiply_add(shifted(grad_a, now), shifted(out, now), last, None, count)
                    last, count = shifted(h, now), run


def _run(a: Tensor, b: Tensor, h0: Tensor | None, h: Tensor | None, has_grad_a: bool) -> list[Any]:
    """`out`, and the gradient of `a` at the shape of `b` if it is asked for."""
    b, h0 = plain(b), None if h0 is None else plain(h0)
    a, layout = locate(a.resolve_neg() if a.is_neg() else a, b.shape)
    out, grad_a = empty_like(b), empty_like(b) if has_grad_a else None
    batch, steps, channels = layout[:3]
    items = -(-batch // _ROWS) if channels < _NARROW else batch * -(-channels // _STRIP)
    places = addresses(a, b, h0, out, h, grad_a)
    run_in_parallel(_scan, items, batch * steps * channels, _ZEROS[b.dtype], *places, *layout)
    return [out, grad_a]


def allocate(inputs: Sequence[Any], options: Sequence[int]) -> list[Tensor]:
    """Empty outputs, as `forward` gives them.

    Args:
        inputs: `a`, `b` and `h0`, which may be None.
        options: Empty, as this op has none.
    """
    return [inputs[1].new_empty(inputs[1].shape)]


def forward(inputs: Sequence[Any], options: Sequence[int]) -> list[Tensor]:
    """A list that holds `h`.

    Args:
        inputs: `a`, `b` and `h0`, which may be None.
        options: Empty, as this op has none.
    """
    a, b, h0 = inputs
    return _run(a, b, h0, None, False)[:1]


def backward(
    inputs: Sequence[Any],
    outputs: Sequence[Tensor],
    grads: Sequence[Tensor],
    wanted: Sequence[bool],
    options: Sequence[int],
) -> list[Tensor | None]:
    """The gradient of each input. One that isn't wanted may be None.

    Args:
        inputs: As for `forward`.
        outputs: What that gave.
        grads: The gradient of `h`.
        wanted: Whether each input needs its gradient.
        options: As for `forward`.
    """
    a, _, h0 = inputs
    grad_b, grad_a = _run(a, grads[0], h0, plain(outputs[0]), wanted[0])
    return gradients(a, grad_a, grad_b, wanted[2])
