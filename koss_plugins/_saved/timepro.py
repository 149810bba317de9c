"""TimePro as formats 1 to 3 hold it: hyper-state blocks over patches, and a wide head."""

import torch
from torch import Tensor, nn

from koss_plugins._saved.context import WindowContext
from koss_plugins._saved.differencing import difference, latest_level
from koss_plugins._saved.hyper_state_block import (
    Fusion,
    HyperStateBlock,
    TimeBranch,
    VariableBranch,
)
from koss_plugins._saved.mixing import ExactMixing, LowRankMixing
from koss_plugins._saved.windowed import WindowNetwork
from koss_plugins.layers.normalisation import Standardised, standardise
from koss_plugins.networks import Forecast, Shapes, TimeProConfig, Window

_MOST_EXACT = 50  # series


class SavedTimePro(WindowNetwork):
    config: TimeProConfig
    fixed_frame: Tensor

    def __init__(self, config: TimeProConfig, shapes: Shapes) -> None:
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
            exact = self.shapes.series <= _MOST_EXACT
            mixing = ExactMixing(size) if exact else LowRankMixing(size, config.rank)
            variable = VariableBranch(size, state_size, mixing, config.scans)
            lags *= 2
        if config.time_branch:
            time = TimeBranch(size, state_size, lags, config.scans)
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

    def forward(self, window: Window) -> Forecast:
        values, mask = window.values, window.mask
        if self.config.differencing:
            values, mask = difference(values, mask)
        history = self._normalise(values, mask)
        tokens, ahead = self.tokeniser(history.values, window._replace(mask=mask))
        tokens = self.context(tokens, history.values, self.head.loudness(history))
        tokens = tokens.transpose(1, 2).contiguous()
        lagged = self.lag_windows(history.values) if self.config.time_branch else None
        for block in self.blocks:
            tokens = block(tokens, lagged)

        features = tokens.transpose(1, 2).flatten(2)
        location, unit, extras, _ = self.head(history, features, self.lag_windows.lags, ahead)
        if self.config.differencing:
            location = latest_level(window.values, window.mask, history.shift) + location.cumsum(-1)
            unit = unit.square().cumsum(-1).sqrt()
        return Forecast(location, unit, extras)
