"""Networks that read one window as a whole: tokens in, and a head out."""

import copy
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from koss_plugins._shapes import Bool, Float
from koss_plugins.layers.gaps import GapFiller
from koss_plugins.layers.head import Head
from koss_plugins.layers.lags import Lags, LagWindows
from koss_plugins.networks.base import Network, NetworkConfig
from koss_plugins.networks.migration import migrate
from koss_plugins.networks.tokeniser import Tokeniser
from koss_plugins.networks.window import Shapes, Window

# With this many horizons of training data a network has its usual restraint. It falls with the
# square of their number.
_FEW_HORIZONS = 600
_LEAST_RESTRAINT, _MOST_RESTRAINT = 0.02, 0.8
_MOST_RESTRAINT_OF_COVARIATES = 0.25  # the shortcut can't use them, so the correction has to


class WindowNetwork(Network):
    """Call `calibrate` once before training."""

    usual_restraint: ClassVar[float]
    calibrated: Tensor
    restraint: Tensor
    """The weight of the penalty on leaving the linear shortcut."""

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
            shapes.quantiles,
            shapes.median,
        )
        self.register_buffer("calibrated", torch.tensor(False))
        self.register_buffer("restraint", torch.tensor(self.usual_restraint))

    def _calibrate(self, window: Window, span: Tensor, known: Tensor) -> None:
        """`span` is each window followed by its future, and `known` is its mask."""
        raise NotImplementedError

    @torch.no_grad()
    def calibrate(
        self,
        window: Window,
        target: Float[Tensor, "batch series horizon"],
        observed: Bool[Tensor, "batch series horizon"],
        available: float | None = None,
    ) -> None:
        """Set what has a closed form, from training windows in random order and their futures.

        `available` counts the single-series windows that they were drawn from, at a stride of 1.
        """
        horizons = (available or window.mask[..., 0].numel()) / self.shapes.horizon
        restraint = min(self.usual_restraint * (_FEW_HORIZONS / horizons) ** 2, _MOST_RESTRAINT)
        if any(x is not None for x in (window.past, window.future, window.static)):
            restraint = min(restraint, _MOST_RESTRAINT_OF_COVARIATES)
        self.restraint.fill_(max(restraint, _LEAST_RESTRAINT))
        self.tokeniser.calibrate(window)
        span, known = torch.cat([window.values, target], -1), torch.cat([window.mask, observed], -1)
        self._calibrate(window, span, known)
        self.calibrated.fill_(True)

    @torch.no_grad()
    def untrained(self) -> Self:
        network = copy.deepcopy(self)
        for name, weight in network.head.named_parameters():
            if name.startswith(("output.", "stretch.", "echo.", "decoder.")):
                weight.zero_()
        return network

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        migrate(state_dict, prefix, self.state_dict())
        super()._load_from_state_dict(state_dict, prefix, *args)
