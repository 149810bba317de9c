"""`linear_scan` in Triton.

A program takes `LANES` series, numbered through (batch, channels), and walks time in tiles of
`STEPS`. Where there are too few series to fill the GPU, time is split into chunks too: a first
launch sums up each chunk as one step `(a, b)`, and a second starts each from those before it.
The backward pass is the same scan, in reverse time.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from koss_plugins.ops._backend import padded
from koss_plugins.ops._gpu import contiguous, launch, load
from koss_plugins.ops._linear_scan.layout import Layout, gradients, locate

_MAX_CHUNKS = 128


@triton.jit
def _compose(a1: tl.tensor, b1: tl.tensor, a2: tl.tensor, b2: tl.tensor) -> tl.tuple:
    return a1 * a2, b1 * a2 + b2


@triton.jit
def _last_row(tile: tl.tensor) -> tl.tensor:
    rows = tl.arange(0, tile.shape[0])[:, None]
    return tl.sum(tl.where(rows == tile.shape[0] - 1, tile, 0.0), 0)


@triton.jit(do_not_specialize=list(Layout._fields[3:]))
def _scan(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,  # backward: the gradient of h
    h0_ptr: tl.tensor,
    out_ptr: tl.tensor,  # backward: the gradient of b
    h_ptr: tl.tensor,  # backward only
    grad_a_ptr: tl.tensor,  # backward only, and only if it is wanted
    summary_ptr: tl.tensor,  # (chunks, 2, series), if time is split
    series: tl.tensor,
    steps: tl.tensor,
    channels: tl.tensor,
    chunk_length: tl.tensor,
    inner: tl.tensor,  # this and the strides are the `Layout` of `a`, unless that is DENSE
    batch_stride: tl.tensor,
    step_stride: tl.tensor,
    outer_stride: tl.tensor,
    inner_stride: tl.tensor,
    DENSE: tl.constexpr,
    SUMMARISE: tl.constexpr,
    CHUNKS: tl.constexpr,
    STEPS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    lane = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    live = lane < series
    origin = lane // channels * steps * channels + lane % channels
    if DENSE:
        a_origin, a_move = origin, channels
    else:
        channel, a_move = lane % channels, step_stride
        a_origin = channel // inner * outer_stride + channel % inner * inner_stride
        a_origin += lane // channels * batch_stride
    chunk = tl.program_id(1)
    h0 = tl.zeros([LANES], tl.float32)
    if h0_ptr is not None:
        h0 = load(h0_ptr + lane, live)
    state = tl.zeros([LANES], tl.float32)
    decay = state + 1
    if h_ptr is None and not SUMMARISE:
        state = h0
    if CHUNKS > 1 and not SUMMARISE:
        earlier = tl.arange(0, CHUNKS)[:, None]
        summary = summary_ptr + earlier * 2 * series + lane[None, :]
        known = (earlier < chunk) & live[None, :]
        decays, drives = tl.associative_scan(
            (tl.load(summary, known, 1), tl.load(summary + series, known, 0)), 0, _compose
        )
        state = _last_row(decays * state[None, :] + drives)

    for first in range(chunk * chunk_length, tl.minimum((chunk + 1) * chunk_length, steps), STEPS):
        position = first + tl.arange(0, STEPS)[:, None]
        inside = (position < steps) & live[None, :]
        if h_ptr is None:
            t = position.to(tl.int64)
            at = origin[None, :] + t * channels
            a = load(a_ptr + (a_origin[None, :] + t * a_move), inside)
        else:
            t = (steps - 1 - position).to(tl.int64)
            at = origin[None, :] + t * channels
            a = load(a_ptr + (a_origin[None, :] + t * a_move) + a_move, inside & (position > 0))
            if grad_a_ptr is not None and not SUMMARISE:
                before = load(h_ptr + at - channels, inside & (position < steps - 1))
                before = tl.where(position == steps - 1, h0[None, :], before)
        tile_decay, drive = tl.associative_scan((a, load(b_ptr + at, inside)), 0, _compose)
        states = tile_decay * state[None, :] + drive
        state = _last_row(states)
        if SUMMARISE:
            decay *= _last_row(tile_decay)
        else:
            tl.store(out_ptr + at, states, inside)
            if grad_a_ptr is not None:
                tl.store(grad_a_ptr + at, states * before, inside)

    if SUMMARISE:
        tl.store(summary_ptr + chunk * 2 * series + lane, decay, live)
        tl.store(summary_ptr + (chunk * 2 + 1) * series + lane, state, live)


@functools.lru_cache(maxsize=4096)
def _plan(series: int, steps: int) -> tuple[int, int, int, int]:
    """Steps and lanes of a tile, its warps, and the length of a chunk. Tuned on an H200."""
    if series >= 2**18:
        return 16, 64, 2, steps
    if series >= 2**15 or (series >= 2**12 and steps <= 64):
        return 8, 32, 1, steps
    if series >= 2**12:
        return 64, 32, 4, steps
    lanes = min(32, padded(series))
    tile_steps = min(padded(steps), 2048 // lanes)
    tiles = -(-steps // tile_steps)
    chunks = 1 if tiles <= 12 else min(_MAX_CHUNKS, max(1, 512 * lanes // series))
    return tile_steps, lanes, 4, -(-tiles // chunks) * tile_steps


def _run(a: Tensor, b: Tensor, *tensors: Tensor | None) -> None:
    shape = b.shape
    is_dense = a.shape == shape and a.is_contiguous()
    a, (batch, steps, channels, *strides) = locate(a, shape)
    series = batch * channels
    tile_steps, lanes, warps, chunk_length = _plan(series, steps)
    chunks = -(-steps // chunk_length)
    summary = b.new_empty((chunks, 2, series), dtype=torch.float32) if chunks > 1 else None
    arguments = (a, b, *tensors, summary, series, steps, channels, chunk_length, *strides)
    for summarise in (True, False) if chunks > 1 else (False,):
        constants = is_dense, summarise, padded(chunks), tile_steps, lanes
        launch(_scan, (-(-series // lanes), chunks), *arguments, *constants, num_warps=warps)


def allocate(inputs: Sequence[Any], options: Sequence[int]) -> list[Tensor]:
    """Empty outputs, as `forward` gives them.

    Args:
        inputs: `a`, `b` and `h0`, which may be None.
        options: Empty, as this op has none.
    """
    a, b, _ = inputs
    return [b.new_empty(b.shape, dtype=torch.promote_types(a.dtype, b.dtype))]


def forward(inputs: Sequence[Any], options: Sequence[int]) -> list[Tensor]:
    """A list that holds `h`.

    Args:
        inputs: `a`, `b` and `h0`, which may be None.
        options: Empty, as this op has none.
    """
    a, (b, h0) = inputs[0], contiguous(inputs[1:])
    h = torch.empty_like(b, dtype=torch.promote_types(a.dtype, b.dtype))
    _run(a, b, h0, h, None, None)
    return [h]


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
    a, (grad_h, h0) = inputs[0], contiguous((grads[0], inputs[2]))
    grad_a = torch.empty_like(grad_h, dtype=a.dtype) if wanted[0] else None
    grad_b = torch.empty_like(grad_h, dtype=inputs[1].dtype)
    _run(a, grad_h, h0, grad_b, outputs[0], grad_a)
    return gradients(a, grad_a, grad_b, wanted[2])
