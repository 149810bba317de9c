"""`observation_filter` in Numba, one tile of windows at a time.

The backward pass runs each tile forward again, and so stores nothing but the inputs.
`grad_*` is a gradient, and `weights` is the gain network's (w1, b1, w2, b2).
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from koss_plugins.ops._cpu.simd import (
    LANES,
    Vectors,
    as_vectors,
    clamp,
    exp,
    fill,
    relu,
    sigmoid,
    sign,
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
from koss_plugins.ops._observation_filter.reference import INITIAL_SPREAD, PRIOR_LIMIT
from koss_plugins.ops._weights import split_like

# Rows of a tile: the inputs, the results, and what the backward pass needs besides.
X, DT, LOWER, UPPER, SEEN, VALUES, GAIN, INNOVATION, SPREAD, LEVEL, TREND, PRIOR, TRUST = range(13)
_DEFAULTS = (0, 1, 0, 1, 1)  # of the inputs
LEVEL_DECAY, TREND_DECAY, SPREAD_GROWTH, LEVEL_SHARE, TREND_SHARE, SPREAD_SHARE = range(6)


@helper
def _filter_tile(
    tile: Vectors, rates: Array, mix: Array, periods: Array, weights: Any, regular: bool
) -> None:
    w1, b1, w2, b2 = weights
    level = trend = fill(tile[X, 0], 0)
    spread = level + INITIAL_SPREAD
    keep_level = keep_trend = per_time = level
    for t in range(tile.shape[1]):
        dt, seen, lower = tile[DT, t], tile[SEEN, t], tile[LOWER, t]
        if t == 0 or not regular:
            keep_level, keep_trend = exp(dt * -rates[LEVEL_DECAY]), exp(dt * -rates[TREND_DECAY])
            per_time = 1 / (1 + dt)
        trend, level = trend * keep_trend, level * keep_level
        tile[LEVEL, t], tile[TREND, t] = level, trend
        level += dt * trend
        spread += rates[SPREAD_GROWTH] * dt
        season = fill(level, 0)
        for p in range(len(periods)):
            if periods[p] <= t:
                season += mix[t, p] * tile[VALUES, t - periods[p]]
        tile[PRIOR, t] = level + season
        prior = clamp(level + season, PRIOR_LIMIT)

        innovation = where_above(seen, 0, tile[X, t] - prior, 0)
        logit = fill(level, b2[0])
        for j in range(len(b1)):
            logit += w2[0, j] * relu(b1[j] + w1[j, 1] * spread + w1[j, 0] * innovation)
        trust = sigmoid(logit)
        gain = seen * (lower + (tile[UPPER, t] - lower) * trust)
        correction = gain * innovation
        tile[VALUES, t], tile[GAIN, t], tile[TRUST, t] = prior + correction, gain, trust
        tile[INNOVATION, t], tile[SPREAD, t] = innovation, spread

        level += rates[LEVEL_SHARE] * correction
        trend += rates[TREND_SHARE] * per_time * correction
        spread += seen * rates[SPREAD_SHARE] * (innovation * sign(innovation) - spread)


@helper
def _unfilter_tile(
    tile: Vectors,
    rates: Array,
    mix: Array,
    periods: Array,
    weights: Any,
    regular: bool,
    grads: Vectors,
    grad_weights: Vectors,
    grad_mix: Array,
) -> None:
    """`grads` comes with the gradients of the four results, and leaves with those of the inputs.

    `grad_weights` is added to. It holds the rates, then w1, b1, w2 and b2.
    """
    w1, b1, w2, _ = weights
    steps, hidden_size = tile.shape[1], len(b1)
    at_w1 = len(rates)
    at_b1 = at_w1 + 2 * hidden_size
    at_w2 = at_b1 + hidden_size
    grad_level = grad_trend = grad_spread = fill(tile[X, 0], 0)
    keep_level = keep_trend = per_time = grad_level
    for t in range(steps - 1, -1, -1):
        dt, seen, trust = tile[DT, t], tile[SEEN, t], tile[TRUST, t]
        if t == steps - 1 or not regular:
            keep_level, keep_trend = exp(dt * -rates[LEVEL_DECAY]), exp(dt * -rates[TREND_DECAY])
            per_time = 1 / (1 + dt)
        gain, innovation, spread = tile[GAIN, t], tile[INNOVATION, t], tile[SPREAD, t]
        correction, grad_value = gain * innovation, grads[0, t]

        grad_kick, grad_pull = grad_trend * per_time, grad_spread * seen
        grad_weights[LEVEL_SHARE] += grad_level * correction
        grad_weights[TREND_SHARE] += grad_kick * correction
        grad_weights[SPREAD_SHARE] += grad_pull * (innovation * sign(innovation) - spread)
        grad_kick, grad_pull = grad_kick * rates[TREND_SHARE], grad_pull * rates[SPREAD_SHARE]
        grad_correction = grad_value + grad_level * rates[LEVEL_SHARE] + grad_kick
        grad_gain = seen * (grads[1, t] + grad_correction * innovation)
        grad_innovation = grads[2, t] + grad_correction * gain + grad_pull * sign(innovation)
        grad_spread += grads[3, t] - grad_pull

        grad_logit = grad_gain * (tile[UPPER, t] - tile[LOWER, t]) * trust * (1 - trust)
        grad_weights[at_w2 + hidden_size] += grad_logit
        for j in range(hidden_size):
            hidden = relu(b1[j] + w1[j, 1] * spread + w1[j, 0] * innovation)
            grad_unit = where_above(hidden, 0, w2[0, j] * grad_logit, 0)
            grad_weights[at_w1 + 2 * j] += grad_unit * innovation
            grad_weights[at_w1 + 2 * j + 1] += grad_unit * spread
            grad_weights[at_b1 + j] += grad_unit
            grad_weights[at_w2 + j] += grad_logit * hidden
            grad_innovation += w1[j, 0] * grad_unit
            grad_spread += w1[j, 1] * grad_unit

        grad_x, prior = seen * grad_innovation, tile[PRIOR, t]
        grad_prior = where_above(prior * sign(prior), PRIOR_LIMIT, 0, grad_value - grad_x)
        for p in range(len(periods)):
            grad_mix[t, p] = 0
            if periods[p] <= t:
                grad_mix[t, p] = total(grad_prior * tile[VALUES, t - periods[p]])
                grads[0, t - periods[p]] += mix[t, p] * grad_prior

        grad_level += grad_prior
        grad_trend += grad_level * dt
        level_lost, trend_lost = grad_level * tile[LEVEL, t], grad_trend * tile[TREND, t]
        grad_weights[LEVEL_DECAY] -= level_lost * dt
        grad_weights[TREND_DECAY] -= trend_lost * dt
        grad_weights[SPREAD_GROWTH] += grad_spread * dt
        grads[X, t] = grad_x
        grads[DT, t] = (
            grad_level * tile[TREND, t]
            + grad_spread * rates[SPREAD_GROWTH]
            - level_lost * rates[LEVEL_DECAY]
            - trend_lost * rates[TREND_DECAY]
            - grad_kick * correction * per_time
        )
        grads[LOWER, t], grads[UPPER, t] = grad_gain * (1 - trust), grad_gain * trust
        grad_level, grad_trend = grad_level * keep_level, grad_trend * keep_trend


@kernel
def _run_tiles(
    start: int,
    stop: int,
    columns: Any,
    rates: Array,
    mix: Array,
    periods: Array,
    weights: Any,
    results: Any,
    grad_columns: Any,
    grad_weights: Array,
) -> None:
    """Fill `results`; or, given room for gradients, take them as their gradients and fill those.

    A row of `grad_weights` belongs to one tile, and holds the mix, the rates and the network.
    """
    if start == stop:
        return
    backward, steps, dtype = grad_weights.size > 0, len(mix), mix.dtype
    tile = np.empty((TRUST + 1, steps, LANES), dtype)
    grads = np.empty((4, steps if backward else 0, LANES), dtype)
    for row in range(len(columns)):
        tile[row].fill(_DEFAULTS[row])
    scan = (as_vectors(tile), rates, mix, periods, weights, columns[DT].size == 0)

    for index in range(start, stop):
        for row in range(len(columns)):
            gather(columns[row], index, tile[row])
        _filter_tile(*scan)
        for row in range(4):
            if backward:
                gather(results[row], index, grads[row])
            else:
                scatter(tile[VALUES + row], index, results[row])
        if backward:
            by_lane = as_vectors(np.zeros((grad_weights.shape[1] - mix.size, LANES), dtype))
            grad_mix = grad_weights[index, : mix.size].reshape(mix.shape)
            _unfilter_tile(*scan, as_vectors(grads), by_lane, grad_mix)
            for row in range(4):
                scatter(grads[row], index, grad_columns[row])
            for i in range(len(by_lane)):
                grad_weights[index, mix.size + i] = total(by_lane[i])


def _launch(
    inputs: Sequence[Any], periods: Sequence[int], results: Sequence[Tensor], *grads: Tensor | None
) -> None:
    x, (rates, mix, *network) = inputs[0], inputs[5:]
    run_in_parallel(
        _run_tiles,
        count_tiles(len(x)),
        100 * x.numel(),
        tuple(as_array(column, x, 3) for column in inputs[:5]),
        as_array(rates, x, 1),
        as_array(mix, x, 2),
        np.array(periods, np.int64),
        tuple(as_array(weight, x, weight.ndim) for weight in network),
        tuple(as_array(result, x, 3) for result in results),
        tuple(as_array(grad, x, 3) for grad in grads[:4]),
        as_array(grads[4], x, 2),
    )


def allocate(inputs: Sequence[Any], options: Sequence[int]) -> list[Tensor]:
    """Empty outputs, as `forward` gives them.

    Args:
        inputs: As for `forward`.
        options: As for `forward`.
    """
    return [inputs[0].new_empty(inputs[0].shape) for _ in range(4)]


def forward(inputs: Sequence[Any], options: Sequence[int]) -> list[Tensor]:
    """The fields of `Filtered`.

    Args:
        inputs: `x`, `dt`, `lower`, `upper`, `mask`, `rates`, `mix` and the gain network's fields.
            The second to the fifth may be None.
        options: The periods.
    """
    outputs = allocate(inputs, options)
    _launch(inputs, options, outputs, *[None] * 5)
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
        grads: The gradient of each field of `Filtered`.
        wanted: Whether each input needs its gradient.
        options: As for `forward`.
    """
    x, (rates, mix, *network) = inputs[0], inputs[5:]
    grad_columns = [x.new_empty(x.shape) if want else None for want in wanted[:4]]
    weights = [mix, rates, *network]
    # Sums by tile keep the result the same for any number of threads.
    by_tile = x.new_empty(count_tiles(len(x)), sum(weight.numel() for weight in weights))
    _launch(inputs, options, grads, *grad_columns, by_tile)
    grad_mix, grad_rates, *grad_network = split_like(by_tile.sum(0), weights)
    return [*grad_columns, None, grad_rates, grad_mix, *grad_network]
