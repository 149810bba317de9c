"""What the networks share: their hyperparameters, and how they are saved."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, get_args

import torch
from torch import Tensor, nn

from koss_plugins.layers.innovations import MOST_PERIODS
from koss_plugins.networks.bounds import BoundsSetting, check_bounds
from koss_plugins.networks.formats import FORMAT_VERSION, saved_format
from koss_plugins.networks.recipe import Recipe
from koss_plugins.networks.validation import check_choice, check_integer, check_number
from koss_plugins.networks.window import Forecast, Shapes, Window
from koss_plugins.ops import Backend

LONGEST_WINDOW = 2**17


@dataclass(frozen=True, kw_only=True)
class NetworkConfig:
    """The hyperparameters of every network. adapters/docstrings.py describes them."""

    name: ClassVar[str]
    recipe: ClassVar[Recipe]
    multivariate: ClassVar[bool] = False
    """Whether a window holds all the series of a panel."""

    periods: Sequence[int] | None = None
    bounds: BoundsSetting = "auto"
    hidden_size: int = 32
    state_size: int = 8
    n_layers: int = 1
    head_size: int = 128
    patch_length: int | None = None
    dropout: float = 0.05
    spectral_loss: float = 0.0
    window_map: bool = True
    backend: Backend = "auto"

    def __post_init__(self) -> None:
        if self.periods is not None:
            if not isinstance(self.periods, tuple | list) or len(self.periods) > MOST_PERIODS:
                raise ValueError(
                    f"periods must be None or a list of up to {MOST_PERIODS} whole numbers of "
                    f"steps, got {self.periods!r}"
                )
            for period in self.periods:
                check_integer("periods' every entry", period, 2)
        check_bounds(self.bounds)
        check_integer("hidden_size", self.hidden_size, 1, 4096)
        check_integer("state_size", self.state_size, 1, 128)
        check_integer("n_layers", self.n_layers, 1, 64)
        check_integer("head_size", self.head_size, 1, 8192)
        if self.patch_length is not None:
            check_integer("patch_length", self.patch_length, 1, 1024)
        check_number("dropout", self.dropout, 0, 1, "[)")
        check_number("spectral_loss", self.spectral_loss, 0, 1)
        check_choice("window_map", self.window_map, (True, False))
        check_choice("backend", self.backend, get_args(Backend.__value__))

    @property
    def scans(self) -> Backend:
        """The back end for scans of centred values, for which float32 is enough."""
        return "fastest" if self.backend == "auto" else self.backend

    @property
    def mixes_series(self) -> bool:
        return False

    @property
    def control_columns(self) -> dict[str, str]:
        """The user's column for each control field of `Window` that is in use."""
        return {}

    def control_ranges(self, controls: dict[str, Tensor]) -> dict[str, tuple[Tensor | float, ...]]:
        """The least and greatest allowed value of each control field, given their values."""
        return {}

    def series_in_step(self, series: int) -> int:
        """How many of a window's series a training step should draw."""
        return 1

    def build(self, shapes: Shapes) -> "Network":
        raise NotImplementedError


class Network(nn.Module):
    """Maps a `Window` to a `Forecast`."""

    def __init__(self, config: NetworkConfig, shapes: Shapes) -> None:
        super().__init__()
        check_integer("input_size", shapes.input_size, 1, LONGEST_WINDOW)
        check_integer("the horizon", shapes.horizon, 1, LONGEST_WINDOW)
        self.config, self.shapes = config, shapes

    def forward(self, window: Window) -> Forecast:
        raise NotImplementedError

    def for_export(self) -> Self:
        """A frozen copy in float32, which any runtime can run.

        The levels that it subtracts keep their precision, so it still takes float64 windows.
        """
        network = copy.deepcopy(self).cpu().eval().requires_grad_(False)
        levels = ("shift", "fixed_frame")
        kept = [(m, n, x) for m in network.modules() for n, x in m._buffers.items() if n in levels]
        network.float()
        for module, name, level in kept:
            setattr(module, name, level)
        return network

    def get_extra_state(self) -> Tensor:
        return torch.tensor(FORMAT_VERSION)

    def set_extra_state(self, state: Any) -> None:
        saved_format({"_extra_state": state}, "")
