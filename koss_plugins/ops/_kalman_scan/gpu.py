"""`kalman_scan` in Triton.

A program holds the states of `LANES` series as one (LANES, STATE) block, and runs the gain network
on tensor cores. The forward pass keeps one state per chunk of about 16 steps. The backward pass
replays a chunk at a time into scratch memory that is small enough to stay in the cache.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from koss_plugins.ops._backend import padded
from koss_plugins.ops._gpu import contiguous, expm1, launch, load, relu
from koss_plugins.ops._weights import split_like

_CHUNK = 16
_MAX_PROGRAMS = 4096  # bounds the scratch memory; fixed, so that sums don't depend on the GPU


class Variant(NamedTuple):
    """Choices at compile time that change the speed, and no more than the rounding."""

    lanes: int = 16
    """The series of one program."""
    lanes_per_warp: int = 16
    """At 16 states and gain units. A wider network gets more warps."""
    prefetch: bool = False
    """Whether a step loads the inputs of the next, which then arrive while it computes."""


VARIANT = Variant()  # `benchmarks.gpu` times others in its place


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.dot(a, b, input_precision="tf32x3")  # as exact as float32


@triton.jit
def _load_network(
    pointers: tl.tuple, size: tl.constexpr, width: tl.constexpr, n: tl.tensor, j: tl.tensor
) -> tl.tuple:
    """The innovation's weights, the state's (STATE, HIDDEN), b1, w2 (HIDDEN, STATE) and b2."""
    w1, b1, w2, b2 = pointers
    return (
        load(w1 + j * (1 + size), j < width)[None, :],
        load(
            w1 + j[None, :] * (1 + size) + 1 + n[:, None], (j < width)[None] & (n < size)[:, None]
        ),
        load(b1 + j, j < width)[None, :],
        load(w2 + n[None, :] * width + j[:, None], (n < size)[None] & (j < width)[:, None]),
        load(b2 + n, n < size)[None, :],
    )


@triton.jit
def _load_system(
    pointers: tl.tuple, channel: tl.tensor, live: tl.tensor, size: tl.constexpr, n: tl.tensor
) -> tl.tuple:
    """A, C, predictor and readout as (LANES, STATE), and skip. Padding has no effect on y."""
    A, C, predictor, readout, skip = pointers
    at, real = channel[:, None] * size + n[None, :], live[:, None] & (n < size)[None, :]
    return (
        load(A + at, real),
        load(C + at, real),
        load(predictor + at, real),
        load(readout + at, real),
        load(skip + channel, live),
    )


@triton.jit
def _load_step(
    t: tl.tensor,
    x_at: tl.tensor,
    dx_at: tl.tensor,
    dt_ptr: tl.tensor,
    dt_origin: tl.tensor,
    live: tl.tensor,
    channels: tl.tensor,
) -> tl.tuple:
    """x, dx and dt, which is 1 if there is none."""
    at = tl.cast(t, tl.int64) * channels
    x, dx = load(x_at + at, live), load(dx_at + at, live)
    dt = tl.full(x.shape, 1, tl.float32)
    if dt_ptr is not None:
        dt = load(dt_ptr + dt_origin + t, live)
    return x, dx, dt


@triton.jit
def _start_segment(s: tl.tensor, system: tl.tuple, network: tl.tuple) -> tl.tuple:
    """The state's part of the hidden layer, and the predicted input."""
    return _dot(s, network[1]) + network[2], tl.sum(system[2] * s, 1)


@triton.jit
def _step(
    h: tl.tensor,
    x: tl.tensor,
    dx: tl.tensor,
    a: tl.tensor,
    C: tl.tensor,
    offset: tl.tensor,
    innovation: tl.tensor,
    network: tl.tuple,
) -> tl.tuple:
    hidden = relu(offset + network[0] * innovation[:, None])
    K = tl.sigmoid(_dot(hidden, network[3]) + network[4])
    k = K * C
    return h + a * (1 - k * k) * h + K * (dx[:, None] - a * (1 - k) * x[:, None]), K, hidden


@triton.jit
def _scan_chunk(
    h: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    x_at: tl.tensor,
    dx_at: tl.tensor,
    dt_ptr: tl.tensor,
    dt_origin: tl.tensor,
    out_at: tl.tensor,
    live: tl.tensor,
    channels: tl.tensor,
    segment_length: tl.tensor,
    system: tl.tuple,
    network: tl.tuple,
    REPLAY: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> tl.tensor:
    """Advance `h` from step `first` to `last`, writing y or, in a replay, the states."""
    A, C, _, readout, skip = system
    a = expm1(A)
    if PREFETCH:
        x_next, dx_next, dt_next = _load_step(first, x_at, dx_at, dt_ptr, dt_origin, live, channels)
    for start in range(first, last, segment_length):
        offset, predicted = _start_segment(h, system, network)
        for t in range(start, tl.minimum(start + segment_length, last)):
            if PREFETCH:
                x, dx, dt = x_next, dx_next, dt_next
                x_next, dx_next, dt_next = _load_step(
                    tl.minimum(t + 1, last - 1), x_at, dx_at, dt_ptr, dt_origin, live, channels
                )
            else:
                x, dx, dt = _load_step(t, x_at, dx_at, dt_ptr, dt_origin, live, channels)
            if dt_ptr is not None:
                a = expm1(dt[:, None] * A)
            if REPLAY:
                tl.store(out_at + (t - first) * h.numel, h)
            h = _step(h, x, dx, a, C, offset, x - predicted, network)[0]
            if not REPLAY:
                at = tl.cast(t, tl.int64) * channels
                tl.store(out_at + at, tl.sum(readout * h, 1) + skip * x, live)
    return h


@triton.jit(do_not_specialize=["series", "steps", "segment_length", "chunk_length"])
def _forward(
    x_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    dt_ptr: tl.tensor,
    system_ptrs: tl.tuple,
    network_ptrs: tl.tuple,
    y_ptr: tl.tensor,
    kept_ptr: tl.tensor,  # (chunks - 1, series, size): the state after each chunk but the last
    series: tl.tensor,
    steps: tl.tensor,
    channels: tl.tensor,
    segment_length: tl.tensor,
    chunk_length: tl.tensor,
    size: tl.constexpr,
    width: tl.constexpr,
    STATE: tl.constexpr,
    HIDDEN: tl.constexpr,
    LANES: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> None:
    n = tl.arange(0, STATE)
    lane = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    live, row, channel = lane < series, lane // channels, lane % channels
    origin = row * steps * channels + channel
    network = _load_network(network_ptrs, size, width, n, tl.arange(0, HIDDEN))
    system = _load_system(system_ptrs, channel, live, size, n)
    h = tl.zeros([LANES, STATE], tl.float32)
    for first in range(0, steps, chunk_length):
        kept = ((first // chunk_length - 1) * series.to(tl.int64) + lane)[:, None] * size + n[None]
        tl.store(kept_ptr + kept, h, live[:, None] & (n < size)[None, :] & (first > 0))
        h = _scan_chunk(
            h, first, tl.minimum(first + chunk_length, steps), x_ptr + origin, dx_ptr + origin,
            dt_ptr, row * steps, y_ptr + origin, live, channels, segment_length, system, network,
            False, PREFETCH,
        )  # fmt: skip


@triton.jit(do_not_specialize=["series", "steps", "segment_length", "chunk_length"])
def _backward(
    x_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    dt_ptr: tl.tensor,
    system_ptrs: tl.tuple,
    network_ptrs: tl.tuple,
    grad_y_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    scratch_ptr: tl.tensor,  # (programs, chunk_length, LANES, STATE)
    grad_x_ptr: tl.tensor,
    grad_dx_ptr: tl.tensor,
    grad_dt_ptr: tl.tensor,  # by channel, or None
    grad_system_ptr: tl.tensor,  # (batch, every weight of the system)
    grad_network_ptr: tl.tensor,  # (programs, every weight of the network)
    series: tl.tensor,
    steps: tl.tensor,
    channels: tl.tensor,
    segment_length: tl.tensor,
    chunk_length: tl.tensor,
    size: tl.constexpr,
    width: tl.constexpr,
    STATE: tl.constexpr,
    HIDDEN: tl.constexpr,
    LANES: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    n, j = tl.arange(0, STATE), tl.arange(0, HIDDEN)
    network = _load_network(network_ptrs, size, width, n, j)
    scratch = scratch_ptr + program * chunk_length * LANES * STATE
    scratch += tl.arange(0, LANES)[:, None] * STATE + n[None, :]
    grad_w_innovation = tl.zeros([LANES, HIDDEN], tl.float32)
    grad_w_state = tl.zeros([STATE, HIDDEN], tl.float32)
    grad_b1 = tl.zeros([HIDDEN], tl.float32)
    grad_w2 = tl.zeros([STATE, HIDDEN], tl.float32)
    grad_b2 = tl.zeros([LANES, STATE], tl.float32)

    for tile in range(tl.program_id(0), tl.cdiv(series, LANES), tl.num_programs(0)):
        lane = tl.cast(tile, tl.int64) * LANES + tl.arange(0, LANES)
        live, row, channel = lane < series, lane // channels, lane % channels
        origin, real = row * steps * channels + channel, live[:, None] & (n < size)[None, :]
        system = _load_system(system_ptrs, channel, live, size, n)
        A, C, predictor, readout, skip = system
        a = expm1(A)
        zeros = tl.zeros([LANES, STATE], tl.float32)
        grad_h, grad_A, grad_C, grad_predictor, grad_readout = zeros, zeros, zeros, zeros, zeros
        grad_skip = tl.zeros([LANES], tl.float32)
        x_at, dx_at, grad_y_at = x_ptr + origin, dx_ptr + origin, grad_y_ptr + origin
        if PREFETCH:
            x_next, dx_next, dt_next = _load_step(
                steps - 1, x_at, dx_at, dt_ptr, row * steps, live, channels
            )
            grad_y_next = load(grad_y_at + tl.cast(steps - 1, tl.int64) * channels, live)

        for chunk in range(tl.cdiv(steps, chunk_length) - 1, -1, -1):
            first = chunk * chunk_length
            last = tl.minimum(first + chunk_length, steps)
            kept = ((chunk - 1) * series.to(tl.int64) + lane)[:, None] * size + n[None, :]
            tl.debug_barrier()
            _scan_chunk(
                load(kept_ptr + kept, real & (chunk > 0)), first, last, x_at, dx_at, dt_ptr,
                row * steps, scratch, live, channels, segment_length, system, network, True,
                PREFETCH,
            )  # fmt: skip
            tl.debug_barrier()

            for segment in range(tl.cdiv(last - first, segment_length) - 1, -1, -1):
                start = first + segment * segment_length
                s = tl.load(scratch + (start - first) * LANES * STATE)
                offset, predicted = _start_segment(s, system, network)
                grad_offset = tl.zeros([LANES, HIDDEN], tl.float32)

                for t in range(tl.minimum(start + segment_length, last) - 1, start - 1, -1):
                    at = origin + tl.cast(t, tl.int64) * channels
                    if PREFETCH:
                        x, dx, dt, grad_y = x_next, dx_next, dt_next, grad_y_next
                        coming = tl.cast(tl.maximum(t - 1, 0), tl.int64)
                        x_next, dx_next, dt_next = _load_step(
                            coming, x_at, dx_at, dt_ptr, row * steps, live, channels
                        )
                        grad_y_next = load(grad_y_at + coming * channels, live)
                    else:
                        x, dx, dt = _load_step(t, x_at, dx_at, dt_ptr, row * steps, live, channels)
                        grad_y = load(grad_y_ptr + at, live)
                    before = tl.load(scratch + (t - first) * LANES * STATE)
                    if dt_ptr is not None:
                        a = expm1(dt[:, None] * A)
                    innovation = x - predicted
                    h, K, hidden = _step(before, x, dx, a, C, offset, innovation, network)
                    k, x_wide = K * C, x[:, None]

                    grad_skip += grad_y * x
                    grad_readout += grad_y[:, None] * h
                    grad = grad_h + grad_y[:, None] * readout
                    grad_h = grad + a * (1 - k * k) * grad
                    grad_step = grad * ((1 - k * k) * before - K * (1 - k) * x_wide) * (1 + a)
                    grad_A += grad_step if dt_ptr is None else grad_step * dt[:, None]
                    grad_k = grad * a * (K * x_wide - 2 * k * before)
                    grad_C += grad_k * K
                    grad_K = grad * (dx[:, None] - a * (1 - k) * x_wide) + grad_k * C

                    grad_logit = grad_K * K * (1 - K)
                    grad_b2 += grad_logit
                    grad_w2 += _dot(tl.trans(grad_logit), hidden)
                    grad_unit = tl.where(hidden > 0, _dot(grad_logit, tl.trans(network[3])), 0.0)
                    grad_offset += grad_unit
                    grad_w_innovation += grad_unit * innovation[:, None]

                    grad_x = tl.sum(grad_unit * network[0], 1) - tl.sum(grad * K * a * (1 - k), 1)
                    tl.store(grad_x_ptr + at, grad_x + grad_y * skip, live)
                    tl.store(grad_dx_ptr + at, tl.sum(grad * K, 1), live)
                    if grad_dt_ptr is not None:
                        tl.store(grad_dt_ptr + at, tl.sum(grad_step * A, 1), live)

                grad_predicted = -tl.sum(grad_offset * network[0], 1)[:, None]
                grad_predictor += grad_predicted * s
                grad_h += grad_predicted * predictor + _dot(grad_offset, tl.trans(network[1]))
                grad_w_state += _dot(tl.trans(s), grad_offset)
                grad_b1 += tl.sum(grad_offset, 0)

        by_row = grad_system_ptr + row * channels * (4 * size + 1)
        matrix = (by_row + channel * size)[:, None] + n[None, :]
        tl.store(matrix, grad_A, real)
        tl.store(matrix + channels * size, grad_C, real)
        tl.store(matrix + 2 * channels * size, grad_predictor, real)
        tl.store(matrix + 3 * channels * size, grad_readout, real)
        tl.store(by_row + 4 * channels * size + channel, grad_skip, live)

    w1 = grad_network_ptr + program * (2 * width * (1 + size) + size)
    b1 = w1 + width * (1 + size)
    w2, both = b1 + width, (n < size)[:, None] & (j < width)[None, :]
    tl.store(w1 + j * (1 + size), tl.sum(grad_w_innovation, 0), j < width)
    tl.store(w1 + j[None, :] * (1 + size) + 1 + n[:, None], grad_w_state, both)
    tl.store(b1 + j, grad_b1, j < width)
    tl.store(w2 + n[:, None] * width + j[None, :], grad_w2, both)
    tl.store(w2 + size * width + n, tl.sum(grad_b2, 0), n < size)


def _chunk_length(steps: int, segment_length: int) -> int:
    """A whole number of segments."""
    return min(steps, segment_length * max(1, _CHUNK // segment_length))


def _run(kernel: Any, programs: int, inputs: Sequence[Any], segment: int, *tensors: Any) -> None:
    x, dx, dt, *weights = contiguous(inputs)
    (batch, steps, channels), (size, width) = x.shape, weights[-2].shape
    blocks = padded(size, 16), padded(width, 16)
    launch(
        kernel,
        (programs,),
        *(x, dx, dt, tuple(weights[:5]), tuple(weights[5:]), *tensors),
        *(batch * channels, steps, channels, min(segment, steps), _chunk_length(steps, segment)),
        *(size, width, *blocks, VARIANT.lanes, VARIANT.prefetch),
        num_warps=max(blocks) // 16 * (VARIANT.lanes // VARIANT.lanes_per_warp),
        num_stages=1,
    )


def allocate(inputs: Sequence[Any], options: Sequence[int]) -> list[Tensor]:
    """Empty outputs, as `forward` gives them.

    Args:
        inputs: `x`, `dx`, `dt` or None, and the fields of the system and of the gain network.
        options: The segment length.
    """
    x, A = inputs[0], inputs[3]
    batch, steps, channels = x.shape
    kept = (steps - 1) // _chunk_length(steps, options[0])
    return [x.new_empty(x.shape), A.new_empty(kept, batch * channels, A.shape[1])]


def forward(inputs: Sequence[Any], options: Sequence[int]) -> list[Tensor]:
    """`y`, and the states that the backward pass replays from.

    Args:
        inputs: `x`, `dx`, `dt` or None, and the fields of the system and of the gain network.
        options: The segment length.
    """
    y, kept = outputs = allocate(inputs, options)
    _run(_forward, -(-kept.shape[1] // VARIANT.lanes), inputs, options[0], y, kept)
    return outputs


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
        grads: The gradient of `y`.
        wanted: Whether each input needs its gradient.
        options: As for `forward`.
    """
    x, dx, system, network = inputs[0], inputs[1], inputs[3:8], inputs[8:]
    (batch, steps, channels), A = x.shape, system[0]
    programs = min(_MAX_PROGRAMS, -(-batch * channels // VARIANT.lanes))
    scratch = A.new_empty(
        programs, _chunk_length(steps, options[0]), VARIANT.lanes, padded(A.shape[1], 16)
    )
    grad_x, grad_dx = x.new_empty(x.shape), dx.new_empty(x.shape)
    grad_dt = A.new_empty(x.shape) if wanted[2] else None
    # Partial sums instead of atomics, so that the same input gives the same bits.
    by_row = A.new_empty(batch, sum(weight.numel() for weight in system))
    by_program = A.new_empty(programs, sum(weight.numel() for weight in network))
    tensors = grads[0].contiguous(), outputs[1], scratch, grad_x, grad_dx, grad_dt
    _run(_backward, programs, inputs, options[0], *tensors, by_row, by_program)
    return [
        grad_x,
        grad_dx,
        None if grad_dt is None else grad_dt.sum(-1),
        *split_like(by_row.sum(0), system),
        *split_like(by_program.sum(0), network),
    ]
