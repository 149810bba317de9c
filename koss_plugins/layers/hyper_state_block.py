"""TimePro's block: one state over variables, one over lags, and their outer product."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from koss_plugins._shapes import Float, Int
from koss_plugins.layers.lags import lag_windows
from koss_plugins.layers.mixing import Alignment, Mixing, Pool
from koss_plugins.layers.time_axis import Timeline, Trail

type FusionKind = Literal["outer", "concat"]
type Tokens = Float[Tensor, "rows time size"]
type States = Float[Tensor, "rows time state"]

SIGNALS = 2
_INITIAL_RATES = (6.0, 0.01)
_ALONE = 0.05  # a series that gives the others less weight than this hardly hears them
_LARGEST_UPDATE = 2.0


class Signals(NamedTuple):
    """What each series tells the others, in units of its own size. It is 0 where missing."""

    values: Float[Tensor, "rows time signals"]
    """The deviation from a slow level, and then the innovation."""
    mask: Float[Tensor, "rows time 1"]
    panel: Alignment
    time: Timeline


class Recurrence(nn.Module):
    """`H[t] = decay(step[t]) * H[t-1] + drive[t]`, with a decay in [0, 1] for any weights."""

    def __init__(self, size: int, state_size: int) -> None:
        super().__init__()
        self.step = nn.Linear(size, 1)
        fastest, slowest = map(math.log, _INITIAL_RATES)
        # In this order the first few states, which a smaller model keeps, span the range too.
        spread = torch.arange(state_size) * (math.sqrt(5) - 1) / 2 % 1
        self.log_rate = nn.Parameter(fastest + (slowest - fastest) * spread)

    def decay(self, step: Tensor) -> Tensor:
        return torch.exp(softplus(step) * -self.log_rate.clamp(max=20).exp())

    def forward(self, X: Tokens, drive: States, time: Timeline) -> States:
        """Each state's drive is scaled by its usual loss, so that a slow one is no larger."""
        usual = self.decay(self.step.bias)
        return time.scan(self.decay(self.step(X)), (1 - usual) * drive).now


class VariableBranch(nn.Module):
    def __init__(self, size: int, state_size: int, rank: int, dropout: float) -> None:
        super().__init__()
        self.mixing = Mixing(size, rank)
        self.dropout = dropout
        self.Wg = nn.Linear(size, state_size, bias=False)
        self.agreement = nn.Linear(3 * SIGNALS, state_size, bias=False)
        self.recurrence = Recurrence(size, state_size)

    def _sent(self, X: Tokens, signals: Signals) -> Tensor:
        return torch.cat([signals.values, self.Wg(X)], -1)

    def pool(self, X: Tokens, signals: Signals) -> Pool:
        return self.mixing.pool(X, self._sent(X, signals), signals.mask, signals.panel)

    def forward(self, X: Tokens, signals: Signals, pool: Pool | None) -> tuple[States, Tensor]:
        """`Hvar`, and the signals of the other series, as mixed by `S`."""
        mixed, own = self.mixing(X, self._sent(X, signals), signals.mask, signals.panel, pool)
        heard, drive = mixed.tensor_split([SIGNALS], -1)
        heard = (heard - own * signals.values) / (1 + _ALONE - own)
        products = torch.cat([heard, heard.abs(), (heard * signals.values).tanh()], -1)
        drive = drive + self.agreement(products)
        if self.training and self.dropout:
            # Together the series give away the date, which a network would learn by heart.
            hears = torch.rand_like(own[:, :1]) >= self.dropout
            heard, drive = heard * hears, drive * hears
        return self.recurrence(X, drive, signals.time), heard


class LagWeights(nn.Module):
    """`B (w * U)`. These weights belong to a dataset's lags, so they start silent."""

    preference: Tensor
    """The logits that the lags have in the training part."""

    def __init__(self, lags: int, state_size: int) -> None:
        super().__init__()
        self.Wlag = nn.Linear(lags, lags)
        self.B = nn.Linear(lags, state_size, bias=False)
        self.register_buffer("preference", torch.zeros(lags))
        for weight in self.parameters():
            nn.init.zeros_(weight)

    def weights(self, U: Float[Tensor, "*batch lags"]) -> Float[Tensor, "*batch lags"]:
        return (self.Wlag(U) + self.preference).softmax(-1)

    def forward(self, U: Float[Tensor, "rows time lags"]) -> States:
        return self.B(self.weights(U) * U) * math.sqrt(U.shape[-1])  # as the weights sum to 1


class TimeBranch(nn.Module):
    """A series' own memory: of its tokens, and of its weighted lag windows."""

    def __init__(self, size: int, state_size: int, lags: int) -> None:
        super().__init__()
        self.Wx = nn.Linear(size, state_size, bias=False)
        self.lagged = LagWeights(lags, state_size) if lags else None
        self.recurrence = Recurrence(size, state_size)

    def forward(
        self, X: Tokens, deviations: Trail, lags: Int[Tensor, " lags"], time: Timeline
    ) -> States:
        drive = self.Wx(X)
        if self.lagged is not None:
            drive = drive + self.lagged(lag_windows(deviations, lags))
        return self.recurrence(X, drive, time)


class Fusion(nn.Module):
    """`flatten([Hvar, 1] outer [Htime, 1]) Wfuse`, with `Wfuse` held as `size` rank-one terms.

    The ones let each state through by itself. With "concat" the map is linear.
    """

    def __init__(
        self, size: int, state_size: int, kind: FusionKind, variable: bool, time: bool
    ) -> None:
        super().__init__()
        self.kind = kind
        self.offset = nn.Parameter(torch.ones(size))
        self.variable = nn.Linear(state_size, size, bias=False) if variable else None
        self.time = nn.Linear(state_size, size, bias=False) if time else None
        self.projection = nn.Linear(size, size)

    def forward(self, Hvar: States | None, Htime: States | None) -> Tokens:
        fused = self.offset if self.variable is None else self.offset + self.variable(Hvar)
        if self.time is not None:
            fused = fused + self.time(Htime) * (fused if self.kind == "outer" else 1)
        return self.projection(fused)


class HyperStateBlock(nn.Module):
    def __init__(
        self,
        variable: VariableBranch | None,
        time: TimeBranch | None,
        fusion: Fusion,
        longest_lag: int,
    ) -> None:
        super().__init__()
        self.variable, self.time, self.fusion = variable, time, fusion
        self.longest_lag = longest_lag

    def forward(
        self, X: Tokens, signals: Signals, lags: Int[Tensor, " lags"], pool: Pool | None = None
    ) -> tuple[Tokens, Trail]:
        """The new tokens, and each series' deviation followed by that of the others."""
        Hvar = Htime = None
        deviations = signals.values[..., :1]
        if self.variable is not None:
            Hvar, heard = self.variable(X, signals, pool)
            deviations = torch.cat([deviations, heard[..., :1]], -1)
        trail = signals.time.keep(deviations, self.longest_lag)
        if self.time is not None:
            Htime = self.time(X, trail, lags, signals.time)
        update = self.fusion(Hvar, Htime)
        # The norm acts on the update, so that a block which adds nothing changes nothing.
        norm = (1 + update.square().mean(-1, keepdim=True) / _LARGEST_UPDATE**2).rsqrt()
        return X + update * norm, trail
