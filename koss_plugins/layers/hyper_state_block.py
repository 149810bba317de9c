"""TimePro's block: one state over variables, one over lags, and their outer product."""

import math
from typing import Literal, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from koss_plugins._shapes import Float
from koss_plugins.layers.lags import Lagged
from koss_plugins.ops import Backend, linear_scan

FusionKind: TypeAlias = Literal["outer", "concat"]
Tokens: TypeAlias = Float[Tensor, "batch time variables size"]
States: TypeAlias = Float[Tensor, "batch time variables state"]

_INITIAL_RATES = (0.3, 4.0)
_LAG_PACE = 10.0  # the lags' logits are stored divided by this, to move far in a short fit


class Recurrence(nn.Module):
    """`H[t] = decay(step[t]) * H[t-1] + drive[t]`, with a decay in [0, 1] for any weights."""

    def __init__(self, size: int, state_size: int, backend: Backend) -> None:
        super().__init__()
        self.backend = backend
        self.step = nn.Linear(size, 1)
        slowest, fastest = map(math.log, _INITIAL_RATES)
        self.log_rate = nn.Parameter(torch.linspace(slowest, fastest, state_size))

    def decay(self, X: Tokens) -> States:
        step = self.step(X)
        step = softplus(step.to(torch.promote_types(step.dtype, torch.float32)))
        return torch.exp(step * -self.log_rate.clamp(max=20).exp())

    def forward(self, X: Tokens, drive: States) -> States:
        return linear_scan(self.decay(X), drive, backend=self.backend).to(drive.dtype)


class VariableBranch(nn.Module):
    def __init__(
        self, size: int, state_size: int, mixing: nn.Module, dropout: float, backend: Backend
    ) -> None:
        super().__init__()
        self.mixing = mixing
        self.dropout = nn.Dropout(dropout)
        self.Wg = nn.Linear(size, state_size, bias=False)
        self.recurrence = Recurrence(size, state_size, backend)

    def forward(self, X: Tokens, U: Tensor | None) -> tuple[States, Tensor | None]:
        """`Hvar`, and the lag windows `U` followed by those of the mixed signal, `S U`."""
        drive = self.Wg(X)
        mixed = self.mixing(X, drive if U is None else torch.cat([drive, U.to(drive.dtype)], -1))
        if self.training:
            # Together the variables give away the date, which a network would learn by heart.
            mixed = mixed * self.dropout(torch.ones_like(mixed[:, :1, :, :1]))
        if U is None:
            return self.recurrence(X, mixed), None
        drive, SU = mixed.split([drive.shape[-1], U.shape[-1]], -1)
        return self.recurrence(X, drive), torch.cat([U, SU], -1)


class TimeBranch(nn.Module):
    def __init__(self, size: int, state_size: int, lags: int, backend: Backend) -> None:
        super().__init__()
        self.Wlag = nn.Linear(lags, lags, bias=False)
        nn.init.zeros_(self.Wlag.weight)
        self.preference = nn.Parameter(torch.zeros(lags))
        self.B = nn.Linear(lags, state_size, bias=False)
        nn.init.normal_(self.B.weight)  # the weights sum to 1, so this input is small
        self.recurrence = Recurrence(size, state_size, backend)

    def weights(self, U: Float[Tensor, "*batch lags"]) -> Float[Tensor, "*batch lags"]:
        return (self.Wlag(U) + _LAG_PACE * self.preference).softmax(-1)

    def forward(self, X: Tokens, U: Float[Tensor, "*batch lags"]) -> tuple[States, Tensor]:
        """`Htime`, and the weighted lag windows."""
        weighted = self.weights(U) * U
        return self.recurrence(X, self.B(weighted)), weighted


class Fusion(nn.Module):
    """`flatten([Hvar, 1] outer [Htime, 1]) Wfuse`, with `Wfuse` held as `size` rank-one terms.

    The ones let each state through by itself. With "concat", or one state, the map is linear.
    """

    def __init__(self, size: int, state_size: int, states: int, kind: FusionKind) -> None:
        super().__init__()
        self.kind = kind
        factors = [nn.Linear(state_size, size) for _ in range(states)]
        self.factors = nn.ModuleList(factors)
        self.projection = nn.Linear(size, size)
        if kind == "outer" and states == 2:
            for factor in factors:
                nn.init.ones_(factor.bias)

    def forward(self, states: list[States]) -> Tokens:
        fused, *other = (factor(H) for factor, H in zip(self.factors, states, strict=True))
        if other:
            fused = fused * other[0] if self.kind == "outer" else fused + other[0]
        return self.projection(fused)


class HyperStateBlock(nn.Module):
    def __init__(
        self, size: int, variable: VariableBranch | None, time: TimeBranch | None, fusion: Fusion
    ) -> None:
        super().__init__()
        self.variable, self.time, self.fusion = variable, time, fusion
        self.norm = nn.LayerNorm(size)

    def forward(self, X: Tokens, lagged: Lagged | None) -> tuple[Tokens, Float[Tensor, ""]]:
        """The new tokens, and how badly the weighted lags predict the step after each patch.

        As a loss, the second points the lag weights at real delays, even at those that the linear
        shortcut has already explained.
        """
        states, U, miss = [], None if lagged is None else lagged.values, X.new_zeros(())
        if self.variable is not None:
            Hvar, U = self.variable(X, U)
            states.append(Hvar)
        if self.time is not None and lagged is not None:
            Htime, weighted = self.time(X, U)
            states.append(Htime)
            # The reflected padding can hold the very value to predict.
            real = (~lagged.reflected).repeat(1, 1, weighted.shape[-1] // lagged.values.shape[-1])
            error = (weighted * real).sum(-1) - lagged.following
            miss = (error.abs() * lagged.following_seen).mean()
        return self.norm(X + self.fusion(states)), miss
