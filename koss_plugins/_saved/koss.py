"""KOSS as formats 1 to 3 hold it: an observation filter, blocks over patches, and a wide head."""

from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from koss_plugins._saved.derivative import WindowDerivative
from koss_plugins._saved.filter import ObservationFilter
from koss_plugins._saved.windowed import WindowNetwork
from koss_plugins.layers.extrapolation import Extrapolation
from koss_plugins.layers.koss_block import KOSSBlock
from koss_plugins.layers.normalisation import Standardised, standardise
from koss_plugins.layers.time_axis import Timeline
from koss_plugins.networks import Forecast, KOSSConfig, Shapes, Window


class SavedKOSS(WindowNetwork):
    config: KOSSConfig
    steps_trained: Tensor
    typical_dt: Tensor

    def __init__(self, config: KOSSConfig, shapes: Shapes) -> None:
        super().__init__(config, shapes, max(1, min(24, shapes.input_size // 21)), lags="auto")
        count = self.tokeniser.patches.count
        self.filter = ObservationFilter(config.gain_hidden_size, config.scans)
        self.blocks = nn.ModuleList(
            KOSSBlock(
                config.hidden_size,
                config.state_size,
                config.gain_hidden_size,
                config.segment_length,
                WindowDerivative(count, config.derivative, config.omega_cutoff),
            )
            for _ in range(config.n_layers)
        )
        self.extrapolation = None if config.dt_column is None else Extrapolation()
        self.register_buffer("steps_trained", torch.tensor(0))
        self.register_buffer("typical_dt", torch.ones(()))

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

    def filtered(self, window: Window) -> Standardised:
        """The history that the rest of the network sees."""
        raw = standardise(window.values, window.mask).narrowed(self.typical_dt)
        x, mask = raw.values.flatten(0, 1), window.mask.flatten(0, 1)
        smoothed = self.filter(x, mask, *self.filter_controls(window))
        smoothed = self.gaps(smoothed.to(x.dtype), mask)
        # The first normalisation still had the spikes in it.
        return raw.replace(smoothed.view_as(window.values))

    def forward(self, window: Window) -> Forecast:
        dt = self._elapsed(window)
        history = self.filtered(window)
        tokens, ahead = self.tokeniser(history.values, window)
        tokens = tokens.flatten(0, 1)
        patch_dt = None if dt is None else self.tokeniser.patches.cut(dt, fill=1.0).mean(-1)
        for block in self.blocks:
            tokens = block(tokens, patch_dt, Timeline(self.config.scans))

        features = tokens.flatten(1).unflatten(0, window.values.shape[:2])

        def in_true_time(by_rows: Tensor) -> Tensor:
            if self.extrapolation is None or dt is None:
                return by_rows
            timed = self._in_true_time(history, window)
            return self.extrapolation(by_rows.flatten(0, 1), *timed).view_as(by_rows)

        return self.head(history, features, self.lag_windows.lags, ahead, in_true_time)

    def for_export(self) -> Self:
        """Also without FFTs."""
        network = super().for_export()
        for module in network.modules():
            if isinstance(module, WindowDerivative):
                module.matrix = module.as_matrix(module.length)
        return network

    def set_extra_state(self, state: Any) -> None:
        """The network's own buffers are loaded by now."""
        for block in cast(list[KOSSBlock], self.blocks):
            block.holds_gain = bool(self.steps_trained <= self.config.gain_warmup_steps)
