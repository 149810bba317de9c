"""The observation filter: every value that KOSS sees has passed through it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from koss_plugins._shapes import Bool, Float
from koss_plugins.layers.normalisation import standardise
from koss_plugins.layers.periods import SavedLags, find_periods
from koss_plugins.ops import Backend, FilterDynamics, Filtered, GainNetwork, observation_filter

MOST_PERIODS = 4

# The filter's few weights have far to go in a short fit. They are stored divided by this, so that
# any optimizer moves them that much faster than the rest of the network.
_PACE = 15.0
_INITIAL_RATES = (0.1, 0.5, 0.05, 0.7, 0.02, 0.3)  # in the order of `FilterDynamics.rates`
_INITIAL_TRUST = 4.0  # a gain of 0.98: data is believed until training shows cause
_NO_SEASON = -1.0  # the logit of the share of the mix that goes to no period
_PLANTED_SPIKES, _PLANTED_SIZES = 0.02, (4, 12)  # a share of the steps, and deviations

Column = Float[Tensor, "batch time"] | None


class Smoothed(NamedTuple):
    values: Float[Tensor, "batch time"]
    surprise: Float[Tensor, ""]
    """The mean size of the innovations. As a loss, it teaches the prior even on clean data."""


class ObservationFilter(nn.Module):
    """Runs `observation_filter` over a standardised window in both directions of time.

    A gap is then bridged from both sides, and a level shift, which looks like a spike from its
    past, is recognised from its future.
    """

    def __init__(self, hidden_size: int, backend: Backend) -> None:
        super().__init__()
        self.backend = backend
        self.periods = SavedLags()
        # Hidden units start as thresholds: how far |innovation| is above spread + 0 to 2.5.
        unit = torch.arange(hidden_size)
        side, level = 1.0 - 2 * (unit % 2), unit // 2 / max(1, (hidden_size - 1) // 2)
        self.w1 = nn.Parameter(torch.stack([side, -torch.ones(hidden_size)], dim=1) / _PACE)
        self.b1 = nn.Parameter(-2.5 * level / _PACE)
        self.w2 = nn.Parameter(torch.zeros(1, hidden_size))
        self.b2 = nn.Parameter(torch.tensor([_INITIAL_TRUST]) / _PACE)
        self.rates = nn.Parameter(torch.tensor(_INITIAL_RATES).logit() / _PACE)
        self.mix = nn.Parameter(torch.zeros(MOST_PERIODS))

    def calibrate(self, correlation: Float[Tensor, " span"], input_size: int) -> None:
        """Pick the periods. One near the window's length would rarely have a value to read."""
        longest = input_size * 3 // 4
        self.periods.values = find_periods(correlation, longest, MOST_PERIODS)

    def network(self) -> GainNetwork:
        return GainNetwork(self.w1 * _PACE, self.b1 * _PACE, self.w2 * _PACE, self.b2 * _PACE)

    def dynamics(self, length: int) -> FilterDynamics:
        """At each step the mix is shared among the periods that reach back into the window."""
        periods = self.periods.values
        t = torch.arange(length, device=self.mix.device)
        reached = torch.stack([t >= period for period in (*periods, 0)], dim=1)
        logits = nn.functional.pad(self.mix[: len(periods)] * _PACE, (0, 1), value=_NO_SEASON)
        mix = torch.where(reached, logits, -torch.inf).softmax(dim=1)[:, :-1]
        return FilterDynamics((self.rates * _PACE).sigmoid(), mix, periods)

    def causal(
        self,
        x: Float[Tensor, "batch time"],
        mask: Bool[Tensor, "batch time"],
        dt: Column = None,
        lower: Column = None,
        upper: Column = None,
        dynamics: FilterDynamics | None = None,
    ) -> Filtered:
        """The pass that never looks ahead."""
        return observation_filter(
            x,
            dynamics or self.dynamics(x.shape[1]),
            self.network(),
            mask=mask,
            dt=dt,
            lower=lower,
            upper=upper,
            backend=self.backend,
        )

    def forward(
        self,
        x: Float[Tensor, "batch time"],
        mask: Bool[Tensor, "batch time"],
        dt: Column = None,
        lower: Column = None,
        upper: Column = None,
    ) -> Smoothed:
        def both_ways(column: Tensor) -> Tensor:
            return torch.cat([column, column.flip(1)])

        passes = self.causal(
            both_ways(x),
            both_ways(mask),
            # Going backwards, the interval that leads to a step is that of the step after it.
            None if dt is None else torch.cat([dt, dt.flip(1).roll(1, dims=1)]),
            None if lower is None else both_ways(lower),
            None if upper is None else both_ways(upper),
        )
        # Each pass counts in inverse proportion to its posterior variance.
        doubts = (1 - passes.gain) * passes.spread.square() + 1e-4
        forward, backward = passes.values.unflatten(0, (2, -1))
        doubt, backward_doubt = doubts.unflatten(0, (2, -1))
        weight = doubt / (doubt + backward_doubt.flip(1))
        return Smoothed(forward.lerp(backward.flip(1), weight), passes.innovation.abs().mean())

    def drill(self, x: Float[Tensor, "batch time"]) -> Float[Tensor, ""]:
        """The error on spikes and level shifts planted in standardised `x`.

        As a loss, it teaches the gain to tell the two apart even if the data holds neither.
        """

        def sizes(like: Tensor) -> Tensor:
            return torch.empty_like(like).uniform_(*_PLANTED_SIZES) * torch.randn_like(like).sign()

        length, draw = x.shape[1], torch.rand_like(x[:, :1])
        # Most shifts come late, where they matter and where one pass has no past to go by.
        since = torch.arange(length, device=x.device) - (length * (1 - draw**3) - 2).floor()
        has_shift = (torch.arange(len(x), device=x.device) % 2)[:, None]
        shifted = x + has_shift * sizes(draw) * (since >= 0)
        is_spike = torch.rand_like(x) < _PLANTED_SPIKES
        planted = standardise(shifted + is_spike * sizes(x))
        found = (
            self(planted.values, torch.ones_like(is_spike)).values * planted.scale + planted.shift
        )
        judged = is_spike | ((has_shift > 0) & (since > 0) & (since < 8))
        return ((found - shifted).abs() * judged).sum() / judged.sum().clamp(min=1)
