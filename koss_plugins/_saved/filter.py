"""The observation filter: every value that a saved KOSS sees has passed through it."""

import torch
from torch import Tensor, nn

from koss_plugins._shapes import Bool, Float
from koss_plugins.layers.periods import SavedIntegers
from koss_plugins.ops import Backend, FilterDynamics, GainNetwork, observation_filter

MOST_PERIODS = 4

_STORED_SCALE = 15.0  # the weights were saved divided by this
_NO_SEASON = -1.0  # the logit of the share of the mix that goes to no period

Column = Float[Tensor, "batch time"] | None


class ObservationFilter(nn.Module):
    """Runs `observation_filter` over a standardised window in both directions of time.

    A gap is then bridged from both sides, and a level shift, which looks like a spike from its
    past, is recognised from its future.
    """

    def __init__(self, hidden_size: int, backend: Backend) -> None:
        super().__init__()
        self.backend = backend
        self.periods = SavedIntegers()
        self.w1 = nn.Parameter(torch.zeros(hidden_size, 2))
        self.b1 = nn.Parameter(torch.zeros(hidden_size))
        self.w2 = nn.Parameter(torch.zeros(1, hidden_size))
        self.b2 = nn.Parameter(torch.zeros(1))
        self.rates = nn.Parameter(torch.zeros(6))
        self.mix = nn.Parameter(torch.zeros(MOST_PERIODS))

    def network(self) -> GainNetwork:
        return GainNetwork(
            self.w1 * _STORED_SCALE,
            self.b1 * _STORED_SCALE,
            self.w2 * _STORED_SCALE,
            self.b2 * _STORED_SCALE,
        )

    def dynamics(self, length: int) -> FilterDynamics:
        """At each step the mix is shared among the periods that reach back into the window."""
        periods = self.periods.values
        t = torch.arange(length, device=self.mix.device)
        reached = torch.stack([t >= period for period in (*periods, 0)], dim=1)
        logits = nn.functional.pad(
            self.mix[: len(periods)] * _STORED_SCALE, (0, 1), value=_NO_SEASON
        )
        mix = torch.where(reached, logits, -torch.inf).softmax(dim=1)[:, :-1]
        return FilterDynamics((self.rates * _STORED_SCALE).sigmoid(), mix, periods)

    def forward(
        self,
        x: Float[Tensor, "batch time"],
        mask: Bool[Tensor, "batch time"],
        dt: Column = None,
        lower: Column = None,
        upper: Column = None,
    ) -> Float[Tensor, "batch time"]:
        def both_ways(column: Tensor) -> Tensor:
            return torch.cat([column, column.flip(1)])

        passes = observation_filter(
            both_ways(x),
            self.dynamics(x.shape[1]),
            self.network(),
            mask=both_ways(mask),
            # Going backwards, the interval that leads to a step is that of the step after it.
            dt=None if dt is None else torch.cat([dt, dt.flip(1).roll(1, dims=1)]),
            lower=None if lower is None else both_ways(lower),
            upper=None if upper is None else both_ways(upper),
            backend=self.backend,
        )
        # Each pass counts in inverse proportion to its posterior variance.
        doubts = (1 - passes.gain) * passes.spread.square() + 1e-4
        forward, backward = passes.values.unflatten(0, (2, -1))
        doubt, backward_doubt = doubts.unflatten(0, (2, -1))
        weight = doubt / (doubt + backward_doubt.flip(1))
        return forward.lerp(backward.flip(1), weight)
