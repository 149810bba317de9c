"""`kalman_scan` in Numba, one tile of series at a time.

The backward pass runs each tile forward again, so states exist for one tile per thread only.
`grad_*` is a gradient, and `weights` is the gain network's (w1, b1, w2, b2).
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from koss_plugins._shapes import Float
from koss_plugins.ops._cpu.simd import (
    LANES,
    Vector,
    Vectors,
    as_vectors,
    expm1,
    fill,
    relu,
    sigmoid,
    total,
    where_above,
)
from koss_plugins.ops._cpu.threads import run_in_parallel
from koss_plugins.ops._cpu.tiles import (
    Array,
    as_array,
    count_tiles,
    gather,
    helper,
    kernel,
    scatter,
)
from koss_plugins.ops._weights import split_like

# Rows of a tile. In the backward pass the same rows of a second tile hold the gradients.
X, DX, DT, OPENS, Y = range(5)
# Rows of the system, each `state` long. `skip` is the first entry of its row.
A, C, PREDICTOR, READOUT, SKIP = range(5)


@helper
def _load_tile(index: int, series: Any, system: Any, tile: Array, lanes: Array) -> None:
    for row in range(len(series)):
        gather(series[row], index, tile[row])
    for row in range(len(system)):
        matrix = system[row]
        channel = index * LANES % len(matrix)
        for lane in range(LANES):
            for n in range(matrix.shape[1]):
                lanes[row, n, lane] = matrix[channel, n]
            channel = channel + 1 if channel + 1 < len(matrix) else 0


@helper
def _start_segment(s: Vectors, system: Vectors, w1: Array, b1: Array, offset: Vectors) -> Vector:
    """Put the state's part of the hidden layer in `offset`, and return the predicted input."""
    for j in range(len(offset)):
        unit = fill(s[0], b1[j])
        for n in range(len(s)):
            unit += w1[j, 1 + n] * s[n]
        offset[j] = unit
    predicted = fill(s[0], 0)
    for n in range(len(s)):
        predicted += system[PREDICTOR, n] * s[n]
    return predicted


@helper
def _scan_tile(
    tile: Vectors,
    system: Vectors,
    weights: Any,
    segment_length: int,
    regular: bool,
    h: Vectors,
    gains: Vectors,
    work: Vectors,
    states: Vectors,
) -> None:
    """Fill row Y. Given room for them, `h[t + 1]` and `gains[t]` keep every step.

    Given `states`, (h, s), it resumes from and updates those, and row OPENS marks the segments.
    """
    w1, b1, w2, b2 = weights
    steps, (size, hidden_size) = tile.shape[1], w2.shape
    offset, hidden, a = work[0, :hidden_size], work[1], work[2]
    keep = 1 if len(h) > 1 else 0
    for n in range(size):
        h[0, n] = states[0, n] if len(states) else fill(system[A, n], 0)
        a[n] = expm1(system[A, n])

    for start in range(0, steps, segment_length):
        s = states[1] if len(states) else h[start * keep]
        for n in range(size if len(states) else 0):
            s[n] = where_above(tile[OPENS, start], 0, h[0, n], s[n])
        predicted = _start_segment(s, system, w1, b1, offset)
        for t in range(start, min(start + segment_length, steps)):
            x, dx = tile[X, t], tile[DX, t]
            innovation = x - predicted
            for j in range(hidden_size):
                hidden[j] = relu(offset[j] + w1[j, 0] * innovation)
            for n in range(0, size, 2):  # two sums at once keep the multipliers busy
                m = min(n + 1, size - 1)
                logit, other = fill(x, b2[n]), fill(x, b2[m])
                for j in range(hidden_size):
                    logit += w2[n, j] * hidden[j]
                    other += w2[m, j] * hidden[j]
                gains[t * keep, n], gains[t * keep, m] = logit, other
            for n in range(size):  # a loop of its own, so that the exponentials overlap
                gains[t * keep, n] = sigmoid(gains[t * keep, n])
                if not regular:
                    a[n] = expm1(tile[DT, t] * system[A, n])

            y = system[SKIP, 0] * x
            for n in range(size):
                K, before = gains[t * keep, n], h[t * keep, n]
                k = K * system[C, n]
                state = before + a[n] * (1 - k * k) * before + K * (dx - a[n] * (1 - k) * x)
                h[(t + 1) * keep, n] = state
                y += system[READOUT, n] * state
            tile[Y, t] = y
    for n in range(size if len(states) else 0):
        states[0, n] = h[0, n]


@helper
def _unscan_tile(
    tile: Vectors,
    system: Vectors,
    weights: Any,
    segment_length: int,
    regular: bool,
    h: Vectors,
    gains: Vectors,
    work: Vectors,
    grads: Vectors,
    grad_system: Vectors,
    grad_weights: Any,
) -> None:
    """From row Y of `grads`, fill its other rows, and add to the gradients of the weights."""
    w1, b1, w2, _ = weights
    steps, (size, hidden_size) = tile.shape[1], w2.shape
    offset, a = work[0, :hidden_size], work[2]
    grad_offset, grad_h, grad_logit = work[3], work[4], work[5]
    grad_w1, grad_b1, grad_w2, grad_b2 = grad_weights
    zero = fill(a[0], 0)
    for n in range(size):
        grad_h[n] = zero

    for start in range((steps - 1) // segment_length * segment_length, -1, -segment_length):
        predicted = _start_segment(h[start], system, w1, b1, offset)
        grad_predicted = zero
        for j in range(hidden_size):
            grad_offset[j] = zero

        for t in range(min(start + segment_length, steps) - 1, start - 1, -1):
            x, dx, grad_y = tile[X, t], tile[DX, t], grads[Y, t]
            grad_system[SKIP, 0] += grad_y * x
            grad_x, grad_dx, grad_dt = grad_y * system[SKIP, 0], zero, zero
            for n in range(size):
                a_n = a[n] if regular else expm1(tile[DT, t] * system[A, n])
                K, before = gains[t, n], h[t, n]
                k = K * system[C, n]
                grad_system[READOUT, n] += grad_y * h[t + 1, n]
                grad = grad_h[n] + grad_y * system[READOUT, n]
                grad_h[n] = grad + a_n * (1 - k * k) * grad
                grad_dx += grad * K
                grad_x -= grad * K * a_n * (1 - k)
                grad_step = grad * ((1 - k * k) * before - K * (1 - k) * x) * (1 + a_n)
                if regular:
                    grad_system[A, n] += grad_step
                else:
                    grad_system[A, n] += grad_step * tile[DT, t]
                    grad_dt += grad_step * system[A, n]
                grad_k = grad * a_n * (K * x - 2 * k * before)
                grad_system[C, n] += grad_k * K
                grad_K = grad * (dx - a_n * (1 - k) * x) + grad_k * system[C, n]
                grad_logit[n] = grad_K * K * (1 - K)
                grad_b2[n] += grad_logit[n]

            innovation, grad_innovation = x - predicted, zero
            for j in range(hidden_size):
                hidden, grad_hidden = relu(offset[j] + w1[j, 0] * innovation), zero
                for n in range(size):
                    logit = grad_logit[n]
                    grad_hidden += w2[n, j] * logit
                    grad_w2[n, j] += logit * hidden
                grad_unit = where_above(hidden, 0, grad_hidden, 0)
                grad_offset[j] += grad_unit
                grad_w1[j, 0] += grad_unit * innovation
                grad_innovation += w1[j, 0] * grad_unit
            grad_predicted -= grad_innovation
            grads[X, t], grads[DX, t], grads[DT, t] = grad_x + grad_innovation, grad_dx, grad_dt

        for j in range(hidden_size):
            grad_b1[j] += grad_offset[j]
        for n in range(size):
            s = h[start, n]
            grad_system[PREDICTOR, n] += grad_predicted * s
            grad = grad_h[n] + grad_predicted * system[PREDICTOR, n]
            for j in range(hidden_size):
                grad += w1[j, 1 + n] * grad_offset[j]
                grad_w1[j, 1 + n] += grad_offset[j] * s
            grad_h[n] = grad


@helper
def _parts(flat: Array, size: int, hidden_size: int) -> Any:
    """Views of `flat` (weights, LANES) in the shapes of w1, b1, w2 and b2."""
    b1 = hidden_size * (1 + size)
    w2 = b1 + hidden_size
    return (
        as_vectors(flat[:b1].reshape(hidden_size, 1 + size, LANES)),
        as_vectors(flat[b1:w2]),
        as_vectors(flat[w2:-size].reshape(size, hidden_size, LANES)),
        as_vectors(flat[-size:]),
    )


@kernel
def _run_tiles(
    start: int,
    stop: int,
    series: Any,
    system: Any,
    weights: Any,
    segment_length: int,
    y: Array,
    states: Array,
    grad_series: Any,
    grad_system: Array,
    grad_network: Array,
) -> None:
    """Fill `y`; or, given room for gradients, take `y` as its gradient and fill those."""
    if start == stop:
        return
    backward, regular = grad_network.size > 0, series[DT].size == 0
    steps, (size, hidden_size), dtype = y.shape[1], weights[2].shape, y.dtype
    kept = steps if backward else 0
    tile = np.empty((5, steps, LANES), dtype)
    grads = np.empty((5, kept, LANES), dtype)
    carried = np.empty((2 if states.size else 0, size, LANES), dtype)
    carried_rows = carried.reshape(len(carried) * size, LANES)
    lanes = np.empty((5, size, LANES), dtype)
    h = as_vectors(np.empty((kept + 1, size, LANES), dtype))
    gains = as_vectors(np.empty((kept + 1, size, LANES), dtype))
    work = as_vectors(np.empty((6, max(size, hidden_size), LANES), dtype))
    scan = (as_vectors(tile), as_vectors(lanes), weights, segment_length, regular, h, gains, work)

    for index in range(start, stop):
        _load_tile(index, series, system, tile, lanes)
        gather(states, index, carried_rows)
        _scan_tile(*scan, as_vectors(carried))
        if not backward:
            scatter(carried_rows, index, states)
            scatter(tile[Y], index, y)
            continue
        gather(y, index, grads[Y])
        by_lane = np.zeros((5, size, LANES), dtype)
        flat = np.zeros((grad_network.shape[1], LANES), dtype)
        _unscan_tile(*scan, as_vectors(grads), as_vectors(by_lane), _parts(flat, size, hidden_size))
        for row in range(len(grad_series)):
            scatter(grads[row], index, grad_series[row])
        scatter(by_lane.reshape(-1, LANES), index, grad_system)
        sums = as_vectors(flat)
        for i in range(len(sums)):
            grad_network[index, i] = total(sums[i])


def _launch(
    inputs: Sequence[Any],
    segment_length: int,
    y: Tensor,
    grads: Sequence[Tensor | None] = (None,) * 5,
    states: Float[Tensor, "batch 2*state channels"] | None = None,
    opens: Tensor | None = None,
) -> None:
    x, dx, dt, *system = inputs[:8]
    weights = tuple(as_array(weight, x, weight.ndim) for weight in inputs[8:])
    series = (
        x,
        dx,
        *(None if by_row is None else by_row[..., None].expand_as(x) for by_row in (dt, opens)),
    )
    run_in_parallel(
        _run_tiles,
        count_tiles(x.shape[0] * x.shape[2]),
        x.numel() * weights[2].size,
        tuple(as_array(tensor, x, 3) for tensor in series),
        tuple(as_array(matrix, x, 2) for matrix in system),
        weights,
        segment_length,
        as_array(y, x, 3),
        as_array(states, x, 3),
        tuple(as_array(grad, x, 3) for grad in grads[:3]),
        as_array(grads[3], x, 3),
        as_array(grads[4], x, 2),
    )


def allocate(inputs: Sequence[Any], options: Sequence[int]) -> list[Tensor]:
    return [inputs[0].new_empty(inputs[0].shape)]


def forward(inputs: Sequence[Any], options: Sequence[int]) -> list[Tensor]:
    outputs = allocate(inputs, options)
    _launch(inputs, options[0], outputs[0])
    return outputs


def resume(inputs: Sequence[Any], states: Tensor, opens: Tensor) -> tuple[Tensor, Tensor]:
    (y,), states = allocate(inputs, ()), states.mT.clone(memory_format=torch.contiguous_format)
    _launch(inputs, 1, y, states=states.flatten(1, 2), opens=opens)
    return y, states.mT


def backward(
    inputs: Sequence[Any],
    outputs: Sequence[Tensor],
    grads: Sequence[Tensor],
    wanted: Sequence[bool],
    options: Sequence[int],
) -> list[Tensor | None]:
    x, network = inputs[0], inputs[8:]
    batch, _, channels = x.shape
    grad_x, grad_dx = x.new_empty(x.shape), x.new_empty(x.shape)
    grad_dt = x.new_empty(x.shape) if wanted[DT] else None
    # Sums by batch row and by tile keep the result the same for any number of threads.
    by_row = x.new_empty(batch, 5 * inputs[3].shape[1], channels)
    by_tile = x.new_empty(count_tiles(batch * channels), sum(w.numel() for w in network))
    _launch(inputs, options[0], grads[0], (grad_x, grad_dx, grad_dt, by_row, by_tile))
    *matrices, skip = by_row.sum(0).view(5, -1, channels).transpose(1, 2)
    grad_dt = None if grad_dt is None else grad_dt.sum(-1)
    return [grad_x, grad_dx, grad_dt, *matrices, skip[:, 0], *split_like(by_tile.sum(0), network)]
