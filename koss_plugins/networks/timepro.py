"""TimePro: a multivariate network whose state has one part over variables and one over lags."""

from dataclasses import dataclass
from typing import ClassVar, get_args

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from koss_plugins.layers.context import WindowContext
from koss_plugins.layers.differencing import difference, latest_level
from koss_plugins.layers.hyper_state_block import (
    Fusion,
    FusionKind,
    HyperStateBlock,
    TimeBranch,
    VariableBranch,
)
from koss_plugins.layers.lags import Lags
from koss_plugins.layers.mixing import MOST_EXACT, ExactMixing, LowRankMixing
from koss_plugins.layers.normalisation import Standardised, standardise
from koss_plugins.layers.periods import autocorrelation
from koss_plugins.networks.base import NetworkConfig
from koss_plugins.networks.recipe import Recipe
from koss_plugins.networks.validation import check_choice, check_integer, check_number
from koss_plugins.networks.window import Forecast, Shapes, Window
from koss_plugins.networks.windowed import WindowNetwork

_LAG_MISS_WEIGHT = 0.1


@dataclass(frozen=True, kw_only=True)
class TimeProConfig(NetworkConfig):
    """TimePro's hyperparameters. docs/models.md describes them."""

    recipe: ClassVar[Recipe] = Recipe(
        learning_rate=3e-3, max_steps=1200, windows_batch_size=None, weight_decay=0.05
    )
    multivariate: ClassVar[bool] = True

    hidden_size: int = 48
    state_size: int = 32
    lags: Lags = "auto"
    rank: int = 16
    mixing_dropout: float = 0.1
    series_per_step: int | None = 64
    fusion: FusionKind = "outer"
    variable_branch: bool = True
    time_branch: bool = True
    instance_norm: bool = True
    differencing: bool = False
    gradient_checkpointing: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.lags, str):
            check_choice("lags, as text,", self.lags, ["auto"])
        elif isinstance(self.lags, tuple | list):
            check_integer("lags' length", len(self.lags), 1, 1024)
            for lag in self.lags:
                check_integer("lags' every entry", lag, 1)
        else:
            check_integer("lags, unless a list or 'auto',", self.lags, 1, 1024)
        check_integer("rank", self.rank, 1, 1024)
        check_number("mixing_dropout", self.mixing_dropout, 0, 1, "[)")
        if self.series_per_step is not None:
            check_integer("series_per_step", self.series_per_step, 2)
        check_choice("fusion", self.fusion, get_args(FusionKind))
        switches = "variable_branch", "time_branch", "instance_norm", "differencing"
        for name in (*switches, "gradient_checkpointing"):
            check_choice(name, getattr(self, name), (True, False))
        if not (self.variable_branch or self.time_branch):
            raise ValueError("variable_branch and time_branch can't both be False")

    def series_in_step(self, series: int) -> int:
        return min(series, self.series_per_step or series)

    def build(self, shapes: Shapes) -> "TimeProNetwork":
        return TimeProNetwork(self, shapes)


class TimeProNetwork(WindowNetwork):
    """No weight belongs to a series' position, so series may come in any order."""

    usual_restraint = 0.3
    config: TimeProConfig
    fixed_frame: Tensor

    def __init__(self, config: TimeProConfig, shapes: Shapes) -> None:
        # Few tokens measured as well as many, and the cost is paid for every series.
        patch_length = -(-shapes.input_size // 4)
        super().__init__(config, shapes, patch_length, config.lags, echo=config.time_branch)
        self.context = WindowContext(shapes.input_size, config.hidden_size)
        self.blocks = nn.ModuleList(self._make_block() for _ in range(config.n_layers))
        self.register_buffer("fixed_frame", torch.tensor([0.0, 1.0]))  # without instance_norm

    def _make_block(self) -> HyperStateBlock:
        config = self.config
        size, state_size = config.hidden_size, config.state_size
        variable, time, lags = None, None, len(self.lag_windows.lags)
        if config.variable_branch:
            exact = self.shapes.series <= MOST_EXACT
            mixing = ExactMixing(size) if exact else LowRankMixing(size, config.rank)
            dropout = config.mixing_dropout
            variable = VariableBranch(size, state_size, mixing, dropout, config.backend)
            lags *= 2
        if config.time_branch:
            time = TimeBranch(size, state_size, lags, config.backend)
        states = config.variable_branch + config.time_branch
        return HyperStateBlock(
            size, variable, time, Fusion(size, state_size, states, config.fusion)
        )

    def _normalise(self, values: Tensor, mask: Tensor) -> Standardised:
        if self.config.instance_norm:
            found = standardise(values, mask)
        else:
            shift, scale = (x.expand(*values.shape[:-1], 1) for x in self.fixed_frame)
            found = Standardised((torch.where(mask, values, shift) - shift) / scale, shift, scale)
        found = found.narrowed(self.restraint)
        return found._replace(values=self.gaps(found.values, mask))

    def _calibrate(self, window: Window, span: Tensor, known: Tensor) -> None:
        if self.config.differencing:
            span, known = difference(span, known)
        correlation = autocorrelation(span, known)
        self.lag_windows.calibrate(correlation)
        self.gaps.calibrate(correlation, share=1)
        self.fixed_frame.copy_(torch.cat(standardise(span.flatten(), known.flatten())[1:]))
        cutoff = self.shapes.input_size
        history = self._normalise(span[..., :cutoff], known[..., :cutoff])
        self.head.calibrate(history, span[..., cutoff:], known[..., cutoff:])

    def forward(self, window: Window) -> Forecast:
        values, mask = window.values, window.mask
        if self.config.differencing:
            values, mask = difference(values, mask)
        history = self._normalise(values, mask)
        tokens, ahead = self.tokeniser(history.values, window._replace(mask=mask))
        tokens = self.context(tokens, history.values, self.head.loudness(history))
        tokens = tokens.transpose(1, 2).contiguous()
        lagged = self.lag_windows(history.values, mask) if self.config.time_branch else None

        misses = []
        for block in self.blocks:
            if self.config.gradient_checkpointing and self.training:
                tokens, miss = checkpoint(block, tokens, lagged, use_reentrant=False)
            else:
                tokens, miss = block(tokens, lagged)
            misses.append(miss)

        features = tokens.transpose(1, 2).flatten(2)
        location, unit, extras, departure, stray = self.head(
            history, features, self.lag_windows.lags, ahead
        )
        if self.config.differencing:
            location = latest_level(window.values, window.mask, history.shift) + location.cumsum(-1)
            unit = unit.square().cumsum(-1).sqrt()
        penalty = self.restraint * departure + _LAG_MISS_WEIGHT * sum(misses)
        return Forecast(location, unit, extras, penalty, stray)
