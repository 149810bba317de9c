"""The Kalman measurement update, one step at a time."""

import torch
from torch import Tensor

from koss_plugins._shapes import Bool, Float
from koss_plugins.ops._weights import FilterDynamics, Filtered, GainNetwork

# Season and trend can feed each other for some weights. The limit, far outside standardised
# data, makes such a filter saturate instead of overflowing.
PRIOR_LIMIT = 100.0
INITIAL_SPREAD = 1.0


def observation_filter(
    x: Float[Tensor, "batch time"],
    mask: Bool[Tensor, "batch time"],
    dynamics: FilterDynamics,
    network: GainNetwork,
    dt: Float[Tensor, "batch time"],
    lower: Float[Tensor, "batch time"],
    upper: Float[Tensor, "batch time"],
) -> Filtered:
    rates, mix, periods = dynamics
    level_decay, trend_decay, spread_growth, level_share, trend_share, spread_share = rates
    level = trend = x.new_zeros(x.shape[0])
    spread = level + INITIAL_SPREAD
    steps: list[Filtered] = []
    columns = (column.unbind(1) for column in (x, mask, dt, lower, upper))
    for t, (x_t, seen, dt_t, low, high, mix_t) in enumerate(zip(*columns, mix, strict=True)):
        trend = trend * torch.exp(-trend_decay * dt_t)
        level = level * torch.exp(-level_decay * dt_t) + dt_t * trend
        spread = spread + spread_growth * dt_t
        season = sum(w * steps[t - p].values for w, p in zip(mix_t, periods, strict=True) if p <= t)
        prior = (level + season).clamp(-PRIOR_LIMIT, PRIOR_LIMIT)

        innovation = torch.where(seen, x_t - prior, 0)
        trust = network.gain(torch.stack([innovation, spread], dim=-1))[:, 0]
        gain = seen * (low + (high - low) * trust)
        correction = gain * innovation
        steps.append(Filtered(prior + correction, gain, innovation, spread))

        level = level + level_share * correction
        trend = trend + trend_share * correction / (1 + dt_t)
        spread = spread + seen * spread_share * (innovation.abs() - spread)
    return Filtered(*(torch.stack(series, dim=1) for series in zip(*steps, strict=True)))
