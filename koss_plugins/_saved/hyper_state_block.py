"""TimePro's block: one state over variables, one over lags, and their outer product."""

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from koss_plugins._shapes import Float
from koss_plugins.layers.hyper_state_block import FusionKind
from koss_plugins.ops import Backend, linear_scan

type Tokens = Float[Tensor, "batch time variables size"]
type States = Float[Tensor, "batch time variables state"]

_STORED_SCALE = 10.0  # the lags' logits were saved divided by this


class Recurrence(nn.Module):
    """`H[t] = decay(step[t]) * H[t-1] + drive[t]`, with a decay in [0, 1] for any weights."""

    def __init__(self, size: int, state_size: int, backend: Backend) -> None:
        super().__init__()
        self.backend = backend
        self.step = nn.Linear(size, 1)
        self.log_rate = nn.Parameter(torch.zeros(state_size))

    def decay(self, X: Tokens) -> States:
        step = self.step(X)
        step = softplus(step.to(torch.promote_types(step.dtype, torch.float32)))
        return torch.exp(step * -self.log_rate.clamp(max=20).exp())

    def forward(self, X: Tokens, drive: States) -> States:
        return linear_scan(self.decay(X), drive, backend=self.backend).to(drive.dtype)


class VariableBranch(nn.Module):
    def __init__(self, size: int, state_size: int, mixing: nn.Module, backend: Backend) -> None:
        super().__init__()
        self.mixing = mixing
        self.Wg = nn.Linear(size, state_size, bias=False)
        self.recurrence = Recurrence(size, state_size, backend)

    def forward(self, X: Tokens, U: Tensor | None) -> tuple[States, Tensor | None]:
        """`Hvar`, and the lag windows `U` followed by those of the mixed signal, `S U`."""
        drive = self.Wg(X)
        mixed = self.mixing(X, drive if U is None else torch.cat([drive, U.to(drive.dtype)], -1))
        if U is None:
            return self.recurrence(X, mixed), None
        drive, SU = mixed.split([drive.shape[-1], U.shape[-1]], -1)
        return self.recurrence(X, drive), torch.cat([U, SU], -1)


class TimeBranch(nn.Module):
    def __init__(self, size: int, state_size: int, lags: int, backend: Backend) -> None:
        super().__init__()
        self.Wlag = nn.Linear(lags, lags, bias=False)
        self.preference = nn.Parameter(torch.zeros(lags))
        self.B = nn.Linear(lags, state_size, bias=False)
        self.recurrence = Recurrence(size, state_size, backend)

    def forward(self, X: Tokens, U: Float[Tensor, "*batch lags"]) -> States:
        w = (self.Wlag(U) + _STORED_SCALE * self.preference).softmax(-1)
        return self.recurrence(X, self.B(w * U))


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

    def forward(self, X: Tokens, U: Tensor | None) -> Tokens:
        states = []
        if self.variable is not None:
            Hvar, U = self.variable(X, U)
            states.append(Hvar)
        if self.time is not None:
            states.append(self.time(X, U))
        return self.norm(X + self.fusion(states))
