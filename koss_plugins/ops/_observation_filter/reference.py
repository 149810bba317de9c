"""The Kalman measurement update, one step at a time."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from koss_plugins._shapes import Bool, Float
from koss_plugins.ops._backend import is_exporting
from koss_plugins.ops._weights import FilterDynamics, Filtered

# Season and trend can feed each other for some weights. The limit, far outside standardised
# data, makes such a filter saturate instead of overflowing.
PRIOR_LIMIT = 100.0
INITIAL_SPREAD = 1.0

Trust = Callable[[Float[Tensor, "batch 2"]], Float[Tensor, "batch 1"]]


class _State(NamedTuple):
    """Each is (batch, 1)."""

    level: Tensor
    trend: Tensor
    spread: Tensor


class _Given(NamedTuple):
    """All that a step needs and that no state affects, as (time, batch, 1)."""

    x: Tensor
    seen: Tensor
    dt: Tensor
    level_kept: Tensor
    trend_kept: Tensor
    spread_added: Tensor
    least_gain: Tensor
    gain_range: Tensor
    level_share: Tensor
    trend_share: Tensor
    spread_share: Tensor


def _step(state: _State, now: _Given, season: Tensor, trust: Trust) -> tuple[_State, Filtered]:
    trend = state.trend * now.trend_kept
    level = state.level * now.level_kept + now.dt * trend
    spread = state.spread + now.spread_added
    prior = (level + season).clamp(-PRIOR_LIMIT, PRIOR_LIMIT)

    innovation = now.seen * (now.x - prior)
    gain = now.least_gain + now.gain_range * trust(torch.cat([innovation, spread], dim=1))
    correction = gain * innovation
    updated = _State(
        level + now.level_share * correction,
        trend + now.trend_share * correction,
        spread + now.spread_share * (innovation.abs() - spread),
    )
    return updated, Filtered(prior + correction, gain, innovation, spread)


def _loop(state: _State, given: _Given, dynamics: FilterDynamics, trust: Trust) -> Filtered:
    steps: list[Filtered] = []
    for t, (mix, *now) in enumerate(zip(dynamics.mix, *given, strict=True)):
        echoes = [
            w * steps[t - p].values for w, p in zip(mix, dynamics.periods, strict=True) if p <= t
        ]
        state, found = _step(state, _Given(*now), sum(echoes, mix.new_zeros(())), trust)
        steps.append(found)
    return Filtered(*map(torch.stack, zip(*steps, strict=True)))


def _one_node(state: _State, given: _Given, dynamics: FilterDynamics, trust: Trust) -> Filtered:
    """The loop as one node of an exported graph. Unrolled, it would take minutes to export."""
    from torch._higher_order_ops import scan  # private, so only an export may depend on it

    reach = max((*dynamics.periods, 2))
    lags = torch.arange(reach, 0, -1, device=dynamics.mix.device)
    reads = torch.stack([lags == period for period in (*dynamics.periods, 0)])[:-1]
    weights = (dynamics.mix[..., None] * reads).sum(1)[..., None]

    def advance(carry: list[Tensor], now: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        *before, recent = carry
        after, found = _step(_State(*before), _Given(*now[1:]), recent @ now[0], trust)
        return [*after, torch.cat([recent[:, 1:], found.values], dim=1)], torch.cat(found, dim=1)

    recent = state.level.new_zeros(state.level.shape[0], reach)
    _, found = scan(advance, [*state, recent], [weights, *(x.contiguous() for x in given)])
    return Filtered(*found[..., None].unbind(2))


def observation_filter(
    x: Float[Tensor, "batch time"],
    mask: Bool[Tensor, "batch time"],
    dynamics: FilterDynamics,
    trust: Trust,
    dt: Float[Tensor, "batch time"] | None,
    lower: Float[Tensor, "batch time"] | None,
    upper: Float[Tensor, "batch time"] | None,
) -> Filtered:
    """The op of that name, in plain PyTorch.

    Args:
        x: The values.
        mask: Where they were observed.
        dynamics: How level, trend, season and spread carry over from step to step.
        trust: Maps [innovation, spread] into (0, 1), as `GainNetwork.gain` does.
        dt: The time since the step before.
        lower: The least gain at each step.
        upper: The greatest.
    """
    level_decay, trend_decay, spread_growth, level_share, trend_share, spread_share = dynamics.rates
    seen = mask.to(x.dtype)
    dt = torch.ones_like(x) if dt is None else dt
    least = torch.zeros_like(x) if lower is None else torch.where(mask, lower, 0)
    most = seen if upper is None else torch.where(mask, upper, 0)
    given = _Given(
        x=torch.where(mask, x, 0),
        seen=seen,
        dt=dt,
        level_kept=torch.exp(-level_decay * dt),
        trend_kept=torch.exp(-trend_decay * dt),
        spread_added=spread_growth * dt,
        least_gain=least,
        gain_range=most - least,
        level_share=level_share.expand_as(x),
        trend_share=trend_share / (1 + dt),
        spread_share=spread_share * seen,
    )
    start = _State(*(x.new_full((x.shape[0], 1), value) for value in (0, 0, INITIAL_SPREAD)))
    run = _one_node if is_exporting() and not torch.jit.is_tracing() else _loop
    found = run(start, _Given(*(column.T[..., None] for column in given)), dynamics, trust)
    return Filtered(*(series[..., 0].T for series in found))
