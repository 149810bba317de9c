"""`observation_filter` in Triton: one thread walks one window, with its state in registers.

Beside the results, the forward pass keeps the level and trend, time-major so that a warp's
accesses are adjacent. The season reads earlier results back from memory.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from koss_plugins.ops._backend import padded
from koss_plugins.ops._gpu import contiguous, launch, load, relu
from koss_plugins.ops._observation_filter import reference
from koss_plugins.ops._weights import split_like

_LANES = 32
_INITIAL_SPREAD = tl.constexpr(reference.INITIAL_SPREAD)
_PRIOR_LIMIT = tl.constexpr(reference.PRIOR_LIMIT)


@triton.jit
def _column(pointer: tl.tensor, at: tl.tensor, live: tl.tensor, default: tl.constexpr) -> tl.tensor:
    return default if pointer is None else load(pointer + at, live)


@triton.jit
def _load_rates(at: tl.tensor) -> tl.tuple:
    return (
        tl.load(at), tl.load(at + 1), tl.load(at + 2),
        tl.load(at + 3), tl.load(at + 4), tl.load(at + 5),
    )  # fmt: skip


@triton.jit
def _load_network(pointers: tl.tuple, j: tl.tensor, width: tl.constexpr) -> tl.tuple:
    """The weights of the innovation and of the spread, b1 and w2 as columns, and b2."""
    w1, b1, w2, b2 = pointers
    return (
        load(w1 + 2 * j, j < width)[:, None],
        load(w1 + 2 * j + 1, j < width)[:, None],
        load(b1 + j, j < width)[:, None],
        load(w2 + j, j < width)[:, None],
        tl.load(b2),
    )


@triton.jit
def _trust(innovation: tl.tensor, spread: tl.tensor, network: tl.tuple) -> tl.tuple:
    hidden = relu(network[2] + network[1] * spread[None, :] + network[0] * innovation[None, :])
    return tl.sigmoid(tl.sum(network[3] * hidden, 0) + network[4]), hidden


@triton.jit
def _season(
    now: tl.tensor,
    t: tl.tensor,
    live: tl.tensor,
    mix_ptr: tl.tensor,
    periods: tl.tuple,
    COUNT: tl.constexpr,
) -> tl.tensor:
    season = tl.zeros(live.shape, tl.float32)
    for p in tl.static_range(COUNT):
        earlier = load(now - periods[p], tl.where(live, t, 0) >= periods[p])
        season += tl.load(mix_ptr + t * COUNT + p) * earlier
    return season


@triton.jit(do_not_specialize=["batch", "steps"])
def _forward(
    x_ptr: tl.tensor,
    dt_ptr: tl.tensor,
    lower_ptr: tl.tensor,
    upper_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    rates_ptr: tl.tensor,
    mix_ptr: tl.tensor,
    network_ptrs: tl.tuple,
    output_ptrs: tl.tuple,
    periods: tl.tuple,
    batch: tl.tensor,
    steps: tl.tensor,
    COUNT: tl.constexpr,
    width: tl.constexpr,
    HIDDEN: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    values_ptr, gain_ptr, innovation_ptr, spread_ptr, level_ptr, trend_ptr = output_ptrs
    level_decay, trend_decay, growth, level_share, trend_share, spread_share = _load_rates(
        rates_ptr
    )
    network = _load_network(network_ptrs, tl.arange(0, HIDDEN), width)
    lane = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    live = lane < batch
    level = tl.zeros([LANES], tl.float32)
    trend, spread = level, level + _INITIAL_SPREAD
    for t in range(steps):
        at, kept = lane * steps + t, tl.cast(t, tl.int64) * batch + lane
        x, dt = load(x_ptr + at, live), _column(dt_ptr, at, live, 1.0)
        lower, upper = _column(lower_ptr, at, live, 0.0), _column(upper_ptr, at, live, 1.0)
        seen = _column(mask_ptr, at, live, 1.0)
        season = _season(values_ptr + at, t, live, mix_ptr, periods, COUNT)

        trend *= tl.exp(-trend_decay * dt)
        level *= tl.exp(-level_decay * dt)
        tl.store(level_ptr + kept, level, live)
        tl.store(trend_ptr + kept, trend, live)
        level += dt * trend
        spread += growth * dt
        prior = tl.clamp(level + season, -_PRIOR_LIMIT, _PRIOR_LIMIT, tl.PropagateNan.ALL)

        innovation = tl.where(seen > 0, x - prior, 0.0)
        gain = seen * (lower + (upper - lower) * _trust(innovation, spread, network)[0])
        correction = gain * innovation
        tl.store(values_ptr + at, prior + correction, live)
        tl.store(gain_ptr + at, gain, live)
        tl.store(innovation_ptr + at, innovation, live)
        tl.store(spread_ptr + at, spread, live)
        tl.debug_barrier()  # a later step reads these values

        level += level_share * correction
        trend += trend_share * correction / (1 + dt)
        spread += seen * spread_share * (tl.abs(innovation) - spread)


@triton.jit(do_not_specialize=["batch", "steps"])
def _backward(
    x_ptr: tl.tensor,
    dt_ptr: tl.tensor,
    lower_ptr: tl.tensor,
    upper_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    rates_ptr: tl.tensor,
    mix_ptr: tl.tensor,
    network_ptrs: tl.tuple,
    output_ptrs: tl.tuple,
    grad_result_ptrs: tl.tuple,
    grad_x_ptr: tl.tensor,  # each of these four may be None
    grad_dt_ptr: tl.tensor,
    grad_lower_ptr: tl.tensor,
    grad_upper_ptr: tl.tensor,
    grad_prior_ptr: tl.tensor,  # scratch, time-major
    grad_weights_ptr: tl.tensor,  # (programs, the mix + the rates + the network)
    periods: tl.tuple,
    batch: tl.tensor,
    steps: tl.tensor,
    COUNT: tl.constexpr,
    width: tl.constexpr,
    HIDDEN: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    values_ptr, gain_ptr, innovation_ptr, spread_ptr, level_ptr, trend_ptr = output_ptrs
    level_decay, trend_decay, growth, level_share, trend_share, spread_share = _load_rates(
        rates_ptr
    )
    j, program = tl.arange(0, HIDDEN), tl.program_id(0).to(tl.int64)
    network = _load_network(network_ptrs, j, width)
    lane = program * LANES + tl.arange(0, LANES)
    live = lane < batch
    grad_mix_ptr = grad_weights_ptr + program * (steps * COUNT + 6 + 4 * width + 1)
    zero, zeros = tl.zeros([LANES], tl.float32), tl.zeros([HIDDEN, LANES], tl.float32)
    grad_level, grad_trend, grad_spread, grad_b2 = zero, zero, zero, zero
    grad_level_decay, grad_trend_decay, grad_growth = zero, zero, zero
    grad_level_share, grad_trend_share, grad_spread_share = zero, zero, zero
    grad_w_innovation, grad_w_spread, grad_b1, grad_w2 = zeros, zeros, zeros, zeros

    for t in range(steps - 1, -1, -1):
        at, kept = lane * steps + t, tl.cast(t, tl.int64) * batch + lane
        dt, seen = _column(dt_ptr, at, live, 1.0), _column(mask_ptr, at, live, 1.0)
        span = _column(upper_ptr, at, live, 1.0) - _column(lower_ptr, at, live, 0.0)
        gain, innovation = load(gain_ptr + at, live), load(innovation_ptr + at, live)
        spread = load(spread_ptr + at, live)
        level, trend = load(level_ptr + kept, live), load(trend_ptr + kept, live)
        prior = level + dt * trend + _season(values_ptr + at, t, live, mix_ptr, periods, COUNT)
        grad_value = load(grad_result_ptrs[0] + at, live)
        for p in tl.static_range(COUNT):
            later = tl.cast(t, tl.int64) + periods[p]
            reader = load(
                grad_prior_ptr + later * batch + lane, tl.where(live, later, steps) < steps
            )
            grad_value += tl.load(mix_ptr + tl.minimum(later, steps - 1) * COUNT + p) * reader

        correction, per_time = gain * innovation, 1 / (1 + dt)
        grad_kick, grad_pull = grad_trend * per_time, grad_spread * seen
        grad_level_share += grad_level * correction
        grad_trend_share += grad_kick * correction
        grad_spread_share += grad_pull * (tl.abs(innovation) - spread)
        grad_kick, grad_pull = grad_kick * trend_share, grad_pull * spread_share
        grad_correction = grad_value + grad_level * level_share + grad_kick
        grad_gain = seen * (load(grad_result_ptrs[1] + at, live) + grad_correction * innovation)
        grad_innovation = load(grad_result_ptrs[2] + at, live) + grad_correction * gain
        grad_innovation += tl.where(innovation < 0, -grad_pull, grad_pull) * (innovation != 0)
        grad_spread += load(grad_result_ptrs[3] + at, live) - grad_pull

        trust, hidden = _trust(innovation, spread, network)
        grad_logit = grad_gain * span * trust * (1 - trust)
        grad_unit = tl.where(hidden > 0, network[3] * grad_logit[None, :], 0.0)
        grad_w_innovation += grad_unit * innovation[None, :]
        grad_w_spread += grad_unit * spread[None, :]
        grad_b1 += grad_unit
        grad_w2 += hidden * grad_logit[None, :]
        grad_b2 += grad_logit
        grad_x = seen * (grad_innovation + tl.sum(network[0] * grad_unit, 0))
        grad_spread += tl.sum(network[1] * grad_unit, 0)

        grad_prior = tl.where(tl.abs(prior) > _PRIOR_LIMIT, 0.0, grad_value - grad_x)
        for p in tl.static_range(COUNT):
            earlier = load(values_ptr + at - periods[p], tl.where(live, t, 0) >= periods[p])
            tl.store(grad_mix_ptr + t * COUNT + p, tl.sum(grad_prior * earlier))
        tl.store(grad_prior_ptr + kept, grad_prior, live)
        tl.debug_barrier()  # an earlier step reads these gradients

        grad_level += grad_prior
        grad_trend += grad_level * dt
        level_lost, trend_lost = grad_level * level, grad_trend * trend
        grad_level_decay -= level_lost * dt
        grad_trend_decay -= trend_lost * dt
        grad_growth += grad_spread * dt
        if grad_x_ptr is not None:
            tl.store(grad_x_ptr + at, grad_x, live)
        if grad_dt_ptr is not None:
            grad_dt = grad_level * trend + grad_spread * growth - grad_kick * correction * per_time
            grad_dt -= level_lost * level_decay + trend_lost * trend_decay
            tl.store(grad_dt_ptr + at, grad_dt, live)
        if grad_lower_ptr is not None:
            tl.store(grad_lower_ptr + at, grad_gain * (1 - trust), live)
        if grad_upper_ptr is not None:
            tl.store(grad_upper_ptr + at, grad_gain * trust, live)
        grad_level *= tl.exp(-level_decay * dt)
        grad_trend *= tl.exp(-trend_decay * dt)

    rates = grad_mix_ptr + steps * COUNT
    grad_rates = (
        grad_level_decay, grad_trend_decay, grad_growth,
        grad_level_share, grad_trend_share, grad_spread_share,
    )  # fmt: skip
    for i in tl.static_range(6):
        tl.store(rates + i, tl.sum(grad_rates[i]))
    w1 = rates + 6
    tl.store(w1 + 2 * j, tl.sum(grad_w_innovation, 1), j < width)
    tl.store(w1 + 2 * j + 1, tl.sum(grad_w_spread, 1), j < width)
    tl.store(w1 + 2 * width + j, tl.sum(grad_b1, 1), j < width)
    tl.store(w1 + 3 * width + j, tl.sum(grad_w2, 1), j < width)
    tl.store(w1 + 4 * width, tl.sum(grad_b2))


def _run(kernel: Any, inputs: Sequence[Any], periods: Sequence[int], *tensors: Any) -> None:
    inputs = contiguous(inputs)
    (batch, steps), network = inputs[0].shape, tuple(inputs[7:])
    width = len(network[1])
    launch(
        kernel,
        (-(-batch // _LANES),),
        *(*inputs[:7], network, *tensors, tuple(periods) or None, batch, steps),
        *(len(periods), width, padded(width), _LANES),
        num_warps=1,
        num_stages=1,
    )


def allocate(inputs: Sequence[Any], options: Sequence[int]) -> list[Tensor]:
    """Empty outputs, as `forward` gives them.

    Args:
        inputs: As for `forward`.
        options: As for `forward`.
    """
    return [inputs[0].new_empty(inputs[0].shape) for _ in range(6)]


def forward(inputs: Sequence[Any], options: Sequence[int]) -> list[Tensor]:
    """The fields of `Filtered`, and the level and trend for the backward pass.

    Args:
        inputs: `x`, `dt`, `lower`, `upper`, `mask`, `rates`, `mix` and the gain network's fields.
            The second to the fifth may be None.
        options: The periods.
    """
    outputs = allocate(inputs, options)
    _run(_forward, inputs, options, tuple(outputs))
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
    # Partial sums instead of atomics, so that the same input gives the same bits.
    by_program = x.new_empty(-(-len(x) // _LANES), sum(weight.numel() for weight in weights))
    tensors = tuple(outputs), tuple(contiguous(grads)), *grad_columns, x.new_empty(x.shape)
    _run(_backward, inputs, options, *tensors, by_program)
    grad_mix, grad_rates, *grad_network = split_like(by_program.sum(0), weights)
    return [*grad_columns, None, grad_rates, grad_mix, *grad_network]
