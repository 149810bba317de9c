"""A fitted model of either host, apart from that host: raw values in, the host's forecast out."""

import importlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from koss_plugins._saved.windowed import WindowNetwork
from koss_plugins._shapes import Float
from koss_plugins.networks import Forecast, Network, Window
from koss_plugins.networks.estimates import Estimates, estimates


@dataclass(frozen=True)
class Layout:
    """What lies along each axis of the inputs and the output."""

    input_size: int
    horizon: int
    series: int
    outputs: list[str]
    past: list[str] = field(default_factory=list)
    future: list[str] = field(default_factory=list)
    static: list[str] = field(default_factory=list)
    series_names: list[str] | None = None
    """Given where the model has a scaler for each series, so that their order matters."""
    categories: dict[str, list[str]] = field(default_factory=dict)
    """A categorical input is its value's place in this list, from 1. An unknown value is 0."""
    shift: int = 0
    """Steps between the history and the horizon."""
    state_size: int = 0
    """Numbers in the state of each series, in the step form."""


class Inputs(NamedTuple):
    """Raw values, with NaN where one is missing. In a `History` there is no batch axis."""

    y: Float[Tensor, "batch series time"]
    past: Float[Tensor, "batch series past time"] | None = None
    future: Float[Tensor, "batch series future time+horizon"] | None = None
    static: Float[Tensor, "batch series static"] | None = None


class Standalone(nn.Module):
    """Holds a frozen copy of the network, and all that the host does before and after it."""

    def __init__(self, network: Network, layout: Layout, dtype: torch.dtype) -> None:
        super().__init__()
        self.network: Any = network
        self.layout, self.dtype = layout, dtype

    def check_outputs(self) -> None:
        if not self.layout.outputs:
            raise ValueError(
                "this loss makes its quantiles inside the host; fit with MQLoss for use outside it"
            )

    def window(self, inputs: Inputs) -> Window:
        """What the network is given. The inputs may hold any number of steps."""
        raise NotImplementedError

    def unscale(self, values: Float[Tensor, "batch series time"]) -> Tensor:
        """From the scale of a `window` back to that of the data."""
        return values

    def check_is_current(self) -> None:
        if isinstance(self.network, WindowNetwork):
            raise ValueError(
                "this model was saved by version 0.3.0 or earlier. It forecasts and exports; to "
                "stream or describe it, fit it again"
            )

    def outputs(self, forecast: Forecast) -> Float[Tensor, "batch series horizon outputs"]:
        """What the host makes of the network's forecast."""
        raise NotImplementedError

    def in_units(self, found: Estimates, y: Tensor) -> Float[Tensor, "3 batch series time"]:
        """The estimate, the gain and the innovation of each value of `y`."""
        return torch.stack([self.unscale(found.value), found.gain, y - self.unscale(found.prior)])

    def forward(self, inputs: Inputs) -> Float[Tensor, "batch series horizon outputs"]:
        return self.outputs(self.network(self.window(inputs)))


class History(NamedTuple):
    """Series on one time axis, which the model forecasts together."""

    model: Standalone
    names: list[Any]
    times: pd.Index
    inputs: Inputs

    def windows(self, ends: Tensor) -> tuple[Inputs, Float[Tensor, "batch series horizon"]]:
        """The windows that end before each of the rows `ends`, and what followed them."""
        layout, (y, past, future, static) = self.model.layout, self.inputs
        before = torch.arange(-layout.input_size, 0)
        after = torch.arange(layout.horizon) + layout.shift

        def cut(x: Any, offsets: Tensor) -> Any:
            if x is None:
                return None
            rows = ends[:, None] + offsets
            inside = (rows >= 0) & (rows < x.shape[-1])
            return torch.where(inside, x[..., rows * inside], torch.nan).movedim(-2, 0)

        static = None if static is None else static.expand(len(ends), -1, -1)
        timed = cut(y, before), cut(past, before), cut(future, torch.cat([before, after]))
        return Inputs(*timed, static), cut(y, after)

    def whole(self) -> Window:
        """All the steps, as one window. Nothing is known of those after them."""
        y, past, future, static = (x if x is None else x[None] for x in self.inputs)
        if future is not None:
            future = pad(future, (0, self.model.layout.horizon), value=torch.nan)
        return self.model.window(Inputs(y, past, future, static))  # type: ignore[arg-type]

    def estimates(self) -> Float[Tensor, "3 series time"]:
        """The estimate, gain and innovation at each step, from all the steps up to it."""
        found = estimates(self.model.network, self.whole())
        return self.model.in_units(found, self.inputs.y[None])[:, 0]


class Fitted:
    """What a host knows about a fitted model."""

    train_losses: list[float]
    lookback_argument: str
    held_out: int = 0
    """How many of the last steps of `histories` the model is known not to have trained on."""

    def standalone(self, series: list[Any] | None = None) -> Standalone:
        """`series` picks among those that have a scaler of their own."""
        raise NotImplementedError

    def histories(self, data: Any, *args: Any, **kwargs: Any) -> list[History]:
        """`data` in the host's own format, then its covariates. None is what the fit was given."""
        raise NotImplementedError


def open_fitted(model: Any, name: str | None = None) -> Fitted:
    """`model` is a Darts model, or a `NeuralForecast`, with `name` if it has several of ours."""
    for host, base in (("neuralforecast", "NeuralForecast"), ("darts", "DartsAdapter")):
        if any(cls.__name__ == base for cls in type(model).__mro__):
            adapter = importlib.import_module(f"koss_plugins.adapters.{host}.standalone")
            return adapter.HostFitted(model, name)
    raise TypeError(
        "expected a fitted KOSSModel or TimeProModel, or the NeuralForecast object that fitted a "
        f"KOSS or TimePro (it holds the scalers and the data), got {type(model).__name__}"
    )
