"""Networks that read one window as a whole: tokens in, and a head out."""

from typing import Any

import torch
from torch import Tensor

from koss_plugins._saved.gaps import GapFiller
from koss_plugins._saved.head import Head
from koss_plugins._saved.lags import LagWindows
from koss_plugins._saved.migration import migrate
from koss_plugins._saved.tokeniser import Tokeniser
from koss_plugins.layers.lags import Lags
from koss_plugins.networks.base import Network, NetworkConfig
from koss_plugins.networks.window import Shapes

LAST_FORMAT = 3


class WindowNetwork(Network):
    restraint: Tensor

    def __init__(
        self,
        config: NetworkConfig,
        shapes: Shapes,
        patch_length: int,
        lags: Lags,
        echo: bool = True,
    ) -> None:
        super().__init__(config, shapes)
        patch_length = config.patch_length or patch_length
        self.tokeniser = Tokeniser(shapes, patch_length, config.hidden_size)
        self.gaps = GapFiller(shapes.input_size)
        self.lag_windows = LagWindows(lags, self.tokeniser.patches, shapes.input_size)
        self.head = Head(
            shapes.input_size,
            shapes.horizon,
            self.tokeniser.patches.count * config.hidden_size,
            config.head_size,
            shapes.extras,
            config.dropout,
            len(self.lag_windows.lags) * echo,
            2 * shapes.future_features,
        )
        # Only training read these two.
        self.register_buffer("calibrated", torch.tensor(False))
        self.register_buffer("restraint", torch.zeros(()))

    def get_extra_state(self) -> Tensor:
        return torch.tensor(LAST_FORMAT)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        migrate(state_dict, prefix, self.state_dict())
        super()._load_from_state_dict(state_dict, prefix, *args)
