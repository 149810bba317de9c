"""The KOSS block: a gated state-space layer whose selection is a Kalman gain."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from koss_plugins._shapes import Float
from koss_plugins.layers.time_axis import WHOLE, Timeline
from koss_plugins.ops import GainNetwork, StateSpace

# Keeps the decay within [0, 1] and the steady-state gain under 10.
_LARGEST_C = 0.9


class KOSSBlock(nn.Module):
    holds_gain = False
    """Whether the gain is held at 0.5, as an untrained one is for the first steps of a fit."""

    def __init__(
        self,
        size: int,
        state_size: int,
        gain_hidden_size: int,
        segment_length: int,
        derivative: nn.Module,
        initial_steps: tuple[float, float] = (0.005, 0.3),
    ) -> None:
        super().__init__()
        self.segment_length = segment_length
        self.derivative = derivative
        self.signal = nn.Linear(size, size)
        self.gate = nn.Linear(size, size)
        self.projection = nn.Linear(size, size)

        log_step = torch.empty(size, 1).uniform_(*map(math.log, initial_steps))
        self.log_rate = nn.Parameter(log_step + torch.arange(1.0, state_size + 1).log())
        self.raw_C = nn.Parameter(0.3 * torch.randn(size, state_size))
        # With K = 0.5 each state settles near half of a constant input.
        self.predictor = nn.Parameter(torch.full((size, state_size), 2 / state_size))
        self.readout = nn.Parameter(torch.randn(size, state_size) / math.sqrt(state_size))
        self.skip = nn.Parameter(torch.ones(size))

        bound = 1 / math.sqrt(1 + state_size)
        self.w1 = nn.Parameter(
            torch.empty(gain_hidden_size, 1 + state_size).uniform_(-bound, bound)
        )
        self.b1 = nn.Parameter(torch.empty(gain_hidden_size).uniform_(-bound, bound))
        # Zeros give K = 0.5, so nothing jumps when the warm-up ends.
        self.w2 = nn.Parameter(torch.zeros(state_size, gain_hidden_size))
        self.b2 = nn.Parameter(torch.zeros(state_size))

    def system(self) -> StateSpace:
        A = -self.log_rate.clamp(max=20).exp()  # a finite A, so that dt = 0 is no NaN
        return StateSpace(
            A, _LARGEST_C * self.raw_C.tanh(), self.predictor, self.readout, self.skip
        )

    def network(self) -> GainNetwork:
        learned = float(not self.holds_gain)
        return GainNetwork(self.w1, self.b1, self.w2 * learned, self.b2 * learned)

    def forward(
        self,
        tokens: Float[Tensor, "batch time size"],
        dt: Float[Tensor, "batch time"] | None = None,
        time: Timeline = WHOLE,
    ) -> Float[Tensor, "batch time size"]:
        x = silu(self.signal(tokens))
        dx = self.derivative(x, time)
        y = time.kalman_scan(x, dx, self.system(), self.network(), dt, self.segment_length)
        return tokens + self.projection(y * silu(self.gate(tokens)))
