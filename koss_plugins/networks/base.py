"""What the networks share: tokens in, a head out, and a first look at the training data."""

import copy
from dataclasses import dataclass
from typing import Any, ClassVar, Self, get_args

import torch
from torch import Tensor, nn

from koss_plugins._shapes import Bool, Float
from koss_plugins.layers.derivative import Derivative
from koss_plugins.layers.gaps import GapFiller
from koss_plugins.layers.head import Head
from koss_plugins.layers.lags import Lags, LagWindows
from koss_plugins.networks.migration import FORMAT_VERSION, migrate
from koss_plugins.networks.recipe import Recipe
from koss_plugins.networks.tokeniser import Tokeniser
from koss_plugins.networks.validation import check_choice, check_integer, check_number
from koss_plugins.networks.window import Forecast, Shapes, Window
from koss_plugins.ops import Backend

LONGEST_WINDOW = 2**17
# With this many horizons of training data a network has its usual restraint. It falls with the
# square of their number.
_FEW_HORIZONS = 600
_LEAST_RESTRAINT, _MOST_RESTRAINT = 0.02, 0.8
_MOST_RESTRAINT_OF_COVARIATES = 0.25  # the shortcut can't use them, so the correction has to


@dataclass(frozen=True, kw_only=True)
class NetworkConfig:
    """The hyperparameters of every network. docs/models.md describes them."""

    recipe: ClassVar[Recipe]
    multivariate: ClassVar[bool] = False
    """Whether the series of a window inform each other."""

    hidden_size: int = 32
    state_size: int = 8
    n_layers: int = 1
    head_size: int = 128
    patch_length: int | None = None
    dropout: float = 0.1
    spectral_loss: float = 0.5
    backend: Backend = "auto"

    def __post_init__(self) -> None:
        check_integer("hidden_size", self.hidden_size, 1, 4096)
        check_integer("state_size", self.state_size, 1, 128)
        check_integer("n_layers", self.n_layers, 1, 64)
        check_integer("head_size", self.head_size, 1, 8192)
        if self.patch_length is not None:
            check_integer("patch_length", self.patch_length, 1, 1024)
        check_number("dropout", self.dropout, 0, 1, "[)")
        check_number("spectral_loss", self.spectral_loss, 0, 1)
        check_choice("backend", self.backend, get_args(Backend))

    @property
    def control_columns(self) -> dict[str, str]:
        """The user's column for each control field of `Window` that is in use."""
        return {}

    def control_ranges(self, controls: dict[str, Tensor]) -> dict[str, tuple[Tensor | float, ...]]:
        """The least and greatest allowed value of each control field, given their values."""
        return {}

    def series_in_step(self, series: int) -> int:
        """How many of a window's series a training step should draw."""
        return series

    def default_patch_length(self, input_size: int) -> int:
        raise NotImplementedError

    def build(self, shapes: Shapes) -> "Network":
        raise NotImplementedError


class Network(nn.Module):
    """Maps a `Window` to a `Forecast`. Call `calibrate` once before training."""

    usual_restraint: ClassVar[float]
    calibrated: Tensor
    restraint: Tensor
    """The weight of the penalty on leaving the linear shortcut."""

    def __init__(
        self, config: NetworkConfig, shapes: Shapes, lags: Lags, echo: bool = True
    ) -> None:
        super().__init__()
        check_integer("input_size", shapes.input_size, 1, LONGEST_WINDOW)
        check_integer("the horizon", shapes.horizon, 1, LONGEST_WINDOW)
        self.config, self.shapes = config, shapes
        patch_length = config.patch_length or config.default_patch_length(shapes.input_size)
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

    def forward(self, window: Window) -> Forecast:
        raise NotImplementedError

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

    def for_export(self) -> Self:
        """A frozen copy in float32 and without FFTs, which any runtime can run.

        The levels that it subtracts keep their precision, so it still takes float64 windows.
        """
        network = copy.deepcopy(self).cpu().eval().requires_grad_(False)
        levels = ("shift", "fixed_frame")
        kept = [(m, n, x) for m in network.modules() for n, x in m._buffers.items() if n in levels]
        network.float()
        for module, name, level in kept:
            setattr(module, name, level)
        for module in network.modules():
            if isinstance(module, Derivative):
                module.matrix = module.as_matrix(module.length)
        return network

    def get_extra_state(self) -> Tensor:
        return torch.tensor(FORMAT_VERSION)

    def set_extra_state(self, state: Any) -> None:
        """`migrate` has already read the format."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        migrate(state_dict, prefix, self.state_dict())
        super()._load_from_state_dict(state_dict, prefix, *args)
