"""TimePro: the forecaster with a state that has one part over variables and one over lags."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, get_args

import torch
from torch import Tensor, nn

from koss_plugins.layers.decoder import Decoded
from koss_plugins.layers.derivative import Derivative
from koss_plugins.layers.differencing import differenced, integrated, last_seen
from koss_plugins.layers.filters import Ahead
from koss_plugins.layers.hyper_state_block import (
    Fusion,
    FusionKind,
    HyperStateBlock,
    LagWeights,
    TimeBranch,
    VariableBranch,
)
from koss_plugins.layers.innovations import squash
from koss_plugins.layers.lags import (
    Lags,
    initial_lags,
    lag_strengths,
    longest_automatic,
    longest_lag,
)
from koss_plugins.layers.mixing import MOST_EXACT, Mixing, Pool, Pools, merged
from koss_plugins.layers.periods import SavedIntegers
from koss_plugins.networks.base import NetworkConfig
from koss_plugins.networks.drivers import Standardiser
from koss_plugins.networks.filtering import Distribution, FilterNetwork, Scan
from koss_plugins.networks.forecaster import Scanned, Series
from koss_plugins.networks.koss import KOSSConfig
from koss_plugins.networks.panel_forecaster import PanelForecaster
from koss_plugins.networks.recipe import Recipe
from koss_plugins.networks.rows import Rows
from koss_plugins.networks.scanning import Origins, Part
from koss_plugins.networks.validation import check_choice, check_integer, check_number
from koss_plugins.networks.window import Shapes, Window

_BLOCK_LR_SCALE = 0.4
_NEW_LR_SCALE = 1.0


@dataclass(frozen=True, kw_only=True)
class TimeProConfig(NetworkConfig):
    """TimePro's hyperparameters. adapters/docstrings.py describes them."""

    name: ClassVar[str] = "TimePro"
    recipe: ClassVar[Recipe] = Recipe(
        learning_rate=8e-3, max_steps=None, windows_batch_size=None, weight_decay=0.01
    )
    multivariate: ClassVar[bool] = True

    hidden_size: int = 48
    state_size: int = 32
    lags: Lags = "auto"
    rank: int = 16
    mixing_dropout: float = 0.1
    series_per_step: int | None = 16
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
        check_choice("fusion", self.fusion, get_args(FusionKind.__value__))
        switches = "variable_branch", "time_branch", "instance_norm", "differencing"
        for name in (*switches, "gradient_checkpointing"):
            check_choice(name, getattr(self, name), (True, False))
        if not (self.variable_branch or self.time_branch):
            raise ValueError("variable_branch and time_branch can't both be False")

    @property
    def mixes_series(self) -> bool:
        return self.variable_branch

    def series_in_step(self, series: int) -> int:
        return min(series, self.series_per_step or series)

    def forecaster(self, input_size: int | None = None, **changes: Any) -> PanelForecaster:
        """With random weights. Without a lookback it has no lags, as in pretraining."""
        c = replace(self, **changes)
        lags = initial_lags(c.lags, input_size) if input_size else torch.arange(0)
        sizes = c.hidden_size, c.state_size

        def block() -> HyperStateBlock:
            variable = time = None
            if c.variable_branch:
                variable = VariableBranch(*sizes, c.rank, c.mixing_dropout)
            if c.time_branch:
                time = TimeBranch(*sizes, (1 + c.variable_branch) * len(lags))
            fusion = Fusion(*sizes, c.fusion, c.variable_branch, c.time_branch)
            return HyperStateBlock(variable, time, fusion, longest_lag(c.lags, input_size or 1))

        derivative = Derivative(KOSSConfig.derivative, KOSSConfig.omega_cutoff)
        blocks = [block() for _ in range(c.n_layers)]
        others = c.hidden_size, c.head_size, c.dropout, lags, c.gradient_checkpointing
        return PanelForecaster(blocks, derivative, *others)

    def build(self, shapes: Shapes) -> "TimeProNetwork":
        return TimeProNetwork(self, shapes)


class TimeProNetwork(FilterNetwork):
    """No weight belongs to a series' position, so series may come in any order and number."""

    config: TimeProConfig
    forecaster: PanelForecaster

    def __init__(self, config: TimeProConfig, shapes: Shapes) -> None:
        super().__init__(config, shapes, config.forecaster(shapes.input_size))
        self.width = SavedIntegers((shapes.series,))
        """How many series the training part had."""
        self.frame = None if config.instance_norm else Standardiser(1)
        self.identity = None
        if features := shapes.static_features + (self.frame is not None):
            self.identity = nn.Linear(features, config.hidden_size, bias=False)
            nn.init.zeros_(self.identity.weight)
        for block in self.forecaster.blocks:
            block.lr_scale = _BLOCK_LR_SCALE  # type: ignore[assignment]
        for name, module in self.forecaster.named_modules():
            if name.endswith((".lagged", "lag_hints")):  # not pretrained
                module.lr_scale = _NEW_LR_SCALE

    def look_at(self, window: Window, series: int) -> None:
        """Finds the lags, and sets the weights that they start with."""
        self.width.values = (series,)
        if self.frame is not None:
            self.frame.calibrate(torch.where(window.mask, window.values, torch.nan)[..., None])
        lags, size = self.forecaster.lags, self.shapes.input_size
        is_automatic = isinstance(self.config.lags, str)
        longest = longest_automatic(size) if is_automatic else int(lags.max())
        strength = lag_strengths(window.values, window.mask, longest).to(lags.device)
        strength = strength[: 1 + self.config.variable_branch]
        if is_automatic:
            lags.copy_(strength.amax(0).argsort(descending=True, stable=True)[: len(lags)] + 1)
        for module in self.modules():
            if isinstance(module, LagWeights):
                module.preference.copy_((strength[:, lags - 1] + 0.03).log().flatten())

    def series_at_once(self, series: int, wanted: int) -> int:
        is_exact = self.config.variable_branch and max(series, *self.width.values) <= MOST_EXACT
        return series if is_exact else wanted

    def pools(self, parts: list[Part], origins: Origins) -> Pools:
        """A pass over the parts for each block, so that memory doesn't grow with the series."""
        pools = super().pools(parts, origins)
        for _ in self.forecaster.blocks:
            total: list[Pool] = []
            for rows in (self.rows(*part, pools) for part in parts):
                total = [merged([*total, self.forecaster.pool(self._series_of(rows))])]
            pools = pools._replace(blocks=(*pools.blocks, *total))
        return pools

    def run_blocks(self, rows: Rows) -> Tensor:
        """Their state at every step, without a forecast."""
        return self.forecaster.state(self._series_of(rows))

    def _series_of(self, rows: Rows) -> Series:
        return self._as_read(self.series(rows, self.recent(rows))[0], rows)

    def _as_read(self, series: Series, rows: Rows) -> Series:
        for module in self.forecaster.blocks.modules():
            if isinstance(module, Mixing):
                module.is_low_rank = self.width.values[0] > MOST_EXACT
        features = []
        if self.frame is not None:
            features.append(self.frame(rows.values))
        if self.drivers is not None and rows.static is not None:
            features.append(self.drivers.static(rows.static)[:, None])
        if self.identity is not None:
            known = (x.expand(-1, series.mask.shape[1], -1) for x in features)
            series = series._replace(identity=self.identity(squash(torch.cat([*known], -1))))
        if self.config.differencing:
            values, mask = differenced(series.values, series.mask, series.time)
            series = series._replace(values=values, mask=mask, zero=torch.zeros_like(series.zero))
        return series

    def scan_series(self, series: Series, rows: Rows) -> Scanned:
        scanned = self.forecaster.scan(self._as_read(series, rows))
        if not self.config.differencing:
            return scanned
        return scanned._replace(last=last_seen(series.values, series.mask, series.time))

    def distribution(self, scan: Scan, ahead: Ahead) -> Distribution:
        if not self.config.differencing:
            return super().distribution(scan, ahead)
        every = torch.arange(1, 1 + self.shapes.horizon, device=ahead.steps.device)
        found = super().distribution(scan, ahead._replace(steps=every + 0 * ahead.origins))

        def asked(x: Tensor) -> Tensor:  # `take_along_dim` would tie an export to its batch size
            return x.gather(2, (ahead.steps[..., None] - 1).expand(-1, -1, -1, x.shape[-1]))

        by_step = found.median, found.deviations, found.hidden, found.unit
        median, deviations, hidden, unit = map(asked, by_step)
        return Distribution(median, deviations, found.limits, hidden, unit, found.has_seen)

    def decode(
        self, scanned: Scanned, ahead: Ahead, elapsed: Tensor, covariates: Tensor | None
    ) -> Decoded:
        decoded = super().decode(scanned, ahead, elapsed, covariates)
        return decoded if scanned.last is None else integrated(decoded, ahead.latest(scanned.last))
