"""KOSS: an observation filter, then state-space blocks with a Kalman gain, then a head."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, cast, get_args

import torch
from torch import Tensor, nn

from koss_plugins.layers.derivative import Derivative, DerivativeKind
from koss_plugins.layers.extrapolation import Extrapolation
from koss_plugins.layers.filter import ObservationFilter
from koss_plugins.layers.koss_block import KOSSBlock
from koss_plugins.layers.normalisation import Standardised, standardise
from koss_plugins.layers.periods import autocorrelation
from koss_plugins.networks.base import Network, NetworkConfig
from koss_plugins.networks.recipe import Recipe
from koss_plugins.networks.validation import check_choice, check_integer, check_number
from koss_plugins.networks.window import Forecast, Shapes, Window

_SURPRISE_WEIGHT = 0.05
_GAP_SHARE = 0.85  # of a filled value; the rest is the filter's
_DRILL_WEIGHT, _DRILL_WINDOWS = 0.02, 16


@dataclass(frozen=True, kw_only=True)
class KOSSConfig(NetworkConfig):
    """KOSS's hyperparameters. docs/models.md describes them."""

    recipe: ClassVar[Recipe] = Recipe(
        learning_rate=2e-3, max_steps=500, windows_batch_size=128, weight_decay=0.01
    )

    omega_cutoff: float = 1.5
    derivative: DerivativeKind = "spectral"
    segment_length: int = 16
    gain_hidden_size: int = 8
    gain_warmup_steps: int = 50
    gain_l2: float = 0.0
    gain_bounds: Sequence[float | str] = (0.0, 1.0)
    dt_column: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        # Just over pi, so that 3.142 and 3.15 pass for it.
        check_number("omega_cutoff", self.omega_cutoff, 0, 3.15, "(]")
        check_choice("derivative", self.derivative, get_args(DerivativeKind))
        check_integer("segment_length", self.segment_length, 1)
        check_integer("gain_hidden_size", self.gain_hidden_size, 2, 128)
        check_integer("gain_warmup_steps", self.gain_warmup_steps, 0)
        check_number("gain_l2", self.gain_l2, 0, math.inf, "[)")
        if not isinstance(self.dt_column, str | None):
            raise ValueError(f"dt_column must be a column's name or None, got {self.dt_column!r}")
        if not isinstance(self.gain_bounds, tuple | list) or len(self.gain_bounds) != 2:
            raise ValueError(
                "gain_bounds must be a pair (lower, upper), each a number in [0, 1] or a "
                f"column's name, got {self.gain_bounds!r}"
            )
        lower, upper = self.gain_bounds
        if not isinstance(lower, str):
            check_number("gain_bounds[0]", lower, 0, 1)
        if not isinstance(upper, str):
            check_number("gain_bounds[1]", upper, 0 if isinstance(lower, str) else lower, 1)

    @property
    def control_columns(self) -> dict[str, str]:
        lower, upper = self.gain_bounds
        sources = {"dt": self.dt_column, "gain_lower": lower, "gain_upper": upper}
        return {field: source for field, source in sources.items() if isinstance(source, str)}

    def control_ranges(self, controls: dict[str, Tensor]) -> dict[str, tuple[Tensor | float, ...]]:
        lower, upper = (
            controls[field] if isinstance(bound, str) else bound
            for field, bound in zip(("gain_lower", "gain_upper"), self.gain_bounds, strict=True)
        )
        most = 1.0 if isinstance(upper, Tensor) else upper
        return {"dt": (0.0, math.inf), "gain_lower": (0.0, most), "gain_upper": (lower, 1.0)}

    def default_patch_length(self, input_size: int) -> int:
        """About 21 tokens: with 16 or fewer, the default segment's gain would never see a state."""
        return max(1, min(24, input_size // 21))

    def build(self, shapes: Shapes) -> "KOSSNetwork":
        return KOSSNetwork(self, shapes)


class KOSSNetwork(Network):
    """Forecasts each series on its own, with weights shared by all."""

    usual_restraint = 0.6
    config: KOSSConfig
    steps_trained: Tensor
    typical_dt: Tensor

    def __init__(self, config: KOSSConfig, shapes: Shapes) -> None:
        super().__init__(config, shapes, lags="auto")
        count = self.tokeniser.patches.count
        self.filter = ObservationFilter(config.gain_hidden_size, config.backend)
        self.blocks = nn.ModuleList(
            KOSSBlock(
                config.hidden_size,
                config.state_size,
                config.gain_hidden_size,
                config.segment_length,
                Derivative(count, config.derivative, config.omega_cutoff),
                config.backend,
            )
            for _ in range(config.n_layers)
        )
        self.extrapolation = None if config.dt_column is None else Extrapolation()
        self.register_buffer("steps_trained", torch.tensor(0))
        self.register_buffer("typical_dt", torch.ones(()))

    def _calibrate(self, window: Window, span: Tensor, known: Tensor) -> None:
        if window.dt is not None:
            steps = window.dt[window.mask & (window.dt > 0)]
            self.typical_dt.fill_(steps.median() if len(steps) else 1.0)
        cutoff = self.shapes.input_size
        correlation = autocorrelation(span, known)
        self.filter.calibrate(correlation, cutoff)
        self.lag_windows.calibrate(correlation)
        self.gaps.calibrate(correlation, _GAP_SHARE)
        history, _ = self.filtered(window)
        self.head.calibrate(history, span[..., cutoff:], known[..., cutoff:])
        if self.extrapolation is not None and window.dt is not None:
            target = (span[..., cutoff:] - history.shift) / history.scale
            target = torch.where(known[..., cutoff:] & ~history.is_flat, target, torch.nan)
            by_rows = self.head.shortcut(history.values).flatten(0, 1)
            timed = self._in_true_time(history, window)
            self.extrapolation.calibrate(by_rows, target.flatten(0, 1), *timed)

    def _elapsed(self, window: Window) -> Tensor | None:
        """Time steps in units of the typical one, as (batch * series, input_size)."""
        if window.dt is None:
            return None
        known = window.mask & ~window.dt.isnan()
        return torch.where(known, window.dt / self.typical_dt, 1).flatten(0, 1)

    def _in_true_time(self, history: Standardised, window: Window) -> tuple[Tensor, ...]:
        """Values, mask, and the steps behind and ahead, for `Extrapolation`."""
        x, dt = history.values.flatten(0, 1), cast(Tensor, self._elapsed(window))
        ahead = x.new_ones(x.shape[0], self.shapes.horizon)
        if window.dt_ahead is not None:
            steps = window.dt_ahead.flatten(0, 1) / self.typical_dt
            ahead = torch.where(steps.isnan(), 1, steps).to(x.dtype)
        return x, window.mask.flatten(0, 1), dt.to(x.dtype), ahead

    def _gain_bound(self, window: Window, column: Tensor | None, side: int) -> Tensor | None:
        bound = self.config.gain_bounds[side]
        if column is not None:
            return torch.where(window.mask & ~column.isnan(), column, side).flatten(0, 1)
        if isinstance(bound, str):
            raise ValueError(f"gain_bounds names the column {bound!r}, but the window lacks it")
        return None if bound == side else torch.full_like(window.values, bound).flatten(0, 1)

    def filter_controls(self, window: Window) -> tuple[Tensor | None, ...]:
        """The filter's `dt`, `lower` and `upper`."""
        lower = self._gain_bound(window, window.gain_lower, side=0)
        return self._elapsed(window), lower, self._gain_bound(window, window.gain_upper, side=1)

    def filtered(self, window: Window) -> tuple[Standardised, Tensor]:
        """The history that the rest of the network sees, and the filter's surprise."""
        raw = standardise(window.values, window.mask).narrowed(self.typical_dt)
        x, mask = raw.values.flatten(0, 1), window.mask.flatten(0, 1)
        smoothed, surprise = self.filter(x, mask, *self.filter_controls(window))
        smoothed = self.gaps(smoothed.to(x.dtype), mask)
        # The first normalisation still had the spikes in it.
        return raw.replace(smoothed.view_as(window.values)), surprise

    def _gain_penalty(self, learned: Tensor) -> Tensor:
        def size(network: Any) -> Tensor:
            return network.w1.square().sum() + network.w2.square().sum()

        blocks = learned * sum(map(size, self.blocks))
        return self.config.gain_l2 * (size(self.filter.network()) + blocks)

    def forward(self, window: Window) -> Forecast:
        if self.training:
            self.steps_trained += 1
        learned = self.steps_trained > self.config.gain_warmup_steps

        dt = self._elapsed(window)
        history, surprise = self.filtered(window)
        tokens, ahead = self.tokeniser(history.values, window)
        tokens = tokens.flatten(0, 1)
        patch_dt = None if dt is None else self.tokeniser.patches.cut(dt, fill=1.0).mean(-1)
        for block in self.blocks:
            tokens = block(tokens, learned, patch_dt)

        features = tokens.flatten(1).unflatten(0, window.values.shape[:2])

        def in_true_time(by_rows: Tensor) -> Tensor:
            if self.extrapolation is None or dt is None:
                return by_rows
            timed = self._in_true_time(history, window)
            return self.extrapolation(by_rows.flatten(0, 1), *timed).view_as(by_rows)

        location, unit, extras, departure, stray = self.head(
            history, features, self.lag_windows.lags, ahead, in_true_time
        )
        penalty = self.restraint * departure + _SURPRISE_WEIGHT * surprise
        if self.training:
            clean = history.values.flatten(0, 1)[:_DRILL_WINDOWS].detach()
            penalty = penalty + _DRILL_WEIGHT * self.filter.drill(clean)
        if self.config.gain_l2:
            penalty = penalty + self._gain_penalty(learned)
        return Forecast(location, unit, extras, penalty, stray)
