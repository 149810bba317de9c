"""`observation_filter`: checks its arguments and picks a back end."""

import torch
from torch import Tensor

from koss_plugins._shapes import Bool, Float
from koss_plugins.ops._backend import Backend, cast, resolve, run_kernel, run_reference, state_dtype
from koss_plugins.ops._checks import check_network, check_sequence, check_tensor
from koss_plugins.ops._observation_filter import reference
from koss_plugins.ops._weights import FilterDynamics, Filtered, GainNetwork


def observation_filter(
    x: Float[Tensor, "batch time"],
    dynamics: FilterDynamics,
    network: GainNetwork,
    *,
    mask: Bool[Tensor, "batch time"] | None = None,
    dt: Float[Tensor, "batch time"] | None = None,
    lower: Float[Tensor, "batch time"] | None = None,
    upper: Float[Tensor, "batch time"] | None = None,
    backend: Backend = "auto",
) -> Filtered:
    """A causal Kalman measurement update with a learned gain, on standardised values:

        prior[t] = level and trend carried over dt, plus mix[t] . filtered[t - periods]
        innovation[t] = x[t] - prior[t]
        gain[t] = lower + (upper - lower) * network.gain([innovation[t], spread[t]])
        filtered[t] = prior[t] + gain[t] * innovation[t]

    Left out, `dt` is 1 and the bounds are 0 and 1. The prior is confined to +-100. Results are at
    least float32.

    Args:
        x: The values.
        dynamics: How level, trend, season and spread carry over from step to step.
        network: The gain network, with two inputs and one output.
        mask: Where it is False the gain and the innovation are 0, whatever `x` holds.
        dt: The time since the step before.
        lower: The least gain at each step.
        upper: The greatest.
        backend: What runs the filter. docs/ops.md describes the choices.
    """
    check_sequence("x", x, "batch, time", x.ndim == 2)
    rates, mix, periods = dynamics
    if any(period < 1 for period in periods):
        raise ValueError(f"dynamics.periods must be at least 1, got {periods}")
    if mask is not None and mask.dtype != torch.bool:
        raise TypeError(f"mask must be a boolean tensor, got {mask.dtype}")
    for name, column in (("mask", mask), ("dt", dt), ("lower", lower), ("upper", upper)):
        check_tensor(name, column, x.shape, x)
    check_tensor("dynamics.rates", rates, (6,), x)
    check_tensor("dynamics.mix", mix, (x.shape[1], len(periods)), x)
    check_network(network, 2, 1, x)

    chosen = resolve(backend, x)
    state = state_dtype(x.dtype)
    x, rates, mix, *controls = cast([x, rates, mix, dt, lower, upper], state)
    network = GainNetwork(*cast(network, state))
    if chosen != "reference":
        inputs = (x, *controls, mask, rates, mix, *network)
        return Filtered(*run_kernel("observation_filter", chosen, inputs, periods, results=4))

    mask = torch.ones_like(x, dtype=torch.bool) if mask is None else mask
    dynamics = FilterDynamics(rates, mix, periods)
    return run_reference(reference.observation_filter, x, mask, dynamics, network.gain, *controls)
