"""A fitted model of either host, apart from that host: raw values in, the host's forecast out."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from koss_plugins._saved.windowed import WindowNetwork
from koss_plugins._shapes import Float, Int
from koss_plugins.networks import Forecast, Network, Window
from koss_plugins.networks.estimates import Estimates, estimates
from koss_plugins.networks.window import joined, mapped

_STEPS_AT_ONCE = 2**18
_DRAWS, _DRAWS_AT_ONCE = 1000, 2**22
_LEVELS = (0.025, 0.1, 0.25, 0.75, 0.9, 0.975)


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

    def latest(self, steps: int | None) -> "Inputs":
        """With at most so many steps of history."""
        first = max(0, self.y.shape[-1] - steps) if steps else 0
        timed: Any = (x if x is None else x[..., first:] for x in self[:3])
        return Inputs._make([*timed, self.static])


class Standalone(nn.Module):
    """Holds a frozen copy of the network, and all that the host does before and after it."""

    def __init__(
        self, network: Network, layout: Layout, dtype: torch.dtype, reads_all: bool
    ) -> None:
        super().__init__()
        self.network: Any = network
        self.layout, self.dtype = layout, dtype
        self.lookback = None if reads_all else layout.input_size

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

    def draws(self, forecast: Forecast, count: int) -> Tensor | None:
        """From the host's distribution, if it has one, as (batch, series, horizon, count).

        They are on the scale of the window.
        """
        raise NotImplementedError

    def _from_draws(self, forecast: Forecast, summary: Callable[[Tensor], Tensor]) -> Any:
        """The same on every call, and the user's random numbers stay as they were."""
        size, found = max(1, _DRAWS_AT_ONCE // (_DRAWS * forecast.location[0].numel())), []
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            for first in range(0, len(forecast.location), size):
                drawn = self.draws(mapped(forecast, itemgetter(slice(first, first + size))), _DRAWS)
                found.append(None if drawn is None else summary(drawn))
        return joined(found, axis=0)

    def centre(self, forecast: Forecast) -> Float[Tensor, "batch series horizon"]:
        """The network's location, in the data's units."""
        return self.unscale(forecast.location[..., self.layout.shift :])

    def point(self, forecast: Forecast) -> Float[Tensor, "batch series horizon"]:
        """The same, or the mean of the host's distribution."""
        mean = self._from_draws(forecast, lambda drawn: drawn.mean(-1, keepdim=True))
        if mean is None:
            return self.centre(forecast)
        return self.unscale(self._within_bounds(forecast, mean)[..., 0])

    def quantiles(self, forecast: Forecast) -> dict[float, Float[Tensor, "batch series horizon"]]:
        """Those that it was fitted for, or some of its distribution. A point loss has none."""
        if levels := self.network.shapes.quantiles:
            found = forecast.quantiles()[:, :, self.layout.shift :]
        else:
            levels, ranks = _LEVELS, [round(level * (_DRAWS - 1)) for level in _LEVELS]
            found = self._from_draws(forecast, lambda drawn: drawn.sort(-1).values[..., ranks])
            if found is None:
                return {}
            found = self._within_bounds(forecast, found)
        return dict(zip((round(x, 6) for x in levels), self.unscale(found).unbind(-1), strict=True))

    def _within_bounds(self, forecast: Forecast, x: Tensor) -> Tensor:
        shift = self.layout.shift
        return forecast.clip(pad(x, (0, 0, shift, 0), value=-torch.inf))[:, :, shift:]

    def in_units(self, found: Estimates, y: Tensor) -> Float[Tensor, "3 batch series time"]:
        """The estimate, the gain and the innovation of each value of `y`."""
        return torch.stack([self.unscale(found.value), found.gain, y - self.unscale(found.prior)])

    def forward(self, inputs: Inputs) -> Float[Tensor, "batch series horizon outputs"]:
        return self.outputs(self.network(self.window(inputs)))


def at_rows(
    x: Float[Tensor, "*series time"], rows: Int[Tensor, "batch steps"]
) -> Float[Tensor, "batch *series steps"]:
    """NaN where a row lies outside."""
    inside = (rows >= 0) & (rows < x.shape[-1])
    return torch.where(inside, x[..., rows * inside], torch.nan).movedim(-2, 0)


class History(NamedTuple):
    """Series on one time axis, which the model forecasts together."""

    model: Standalone
    names: list[Any]
    times: pd.Index
    inputs: Inputs

    def windows(self, ends: Tensor) -> Inputs:
        """The windows that end before each of the rows `ends`."""
        layout, (y, past, future, static) = self.model.layout, self.inputs
        before = torch.arange(-layout.input_size, 0)
        after = torch.arange(layout.horizon) + layout.shift

        def cut(x: Any, offsets: Tensor) -> Any:
            return None if x is None else at_rows(x, ends[:, None] + offsets)

        static = None if static is None else static.expand(len(ends), -1, -1)
        timed = cut(y, before), cut(past, before), cut(future, torch.cat([before, after]))
        return Inputs(*timed, static)

    def whole(self) -> Window:
        """All the steps, as one window. Nothing is known of those after them."""
        y, past, future, static = (x if x is None else x[None] for x in self.inputs)
        if future is not None:
            future = pad(future, (0, self.model.layout.horizon), value=torch.nan)
        return self.model.window(Inputs(y, past, future, static))  # type: ignore[arg-type]

    def estimates(self, lookback: int | None) -> Float[Tensor, "3 series time"]:
        """The estimate, gain and innovation at each step, from all the steps up to it.

        With the model's lookback, each comes from the latest half to whole of that.
        """
        model, y = self.model, self.inputs.y
        if lookback is None:
            return model.in_units(estimates(model.network, self.whole()), y[None])[:, 0]
        hop, found = max(1, lookback // 2), []
        ends = torch.arange(hop, y.shape[-1] + hop, hop)
        for part in ends.split(max(1, _STEPS_AT_ONCE // (lookback * len(y)))):
            inputs = self.windows(part)
            every = model.in_units(estimates(model.network, model.window(inputs)), inputs.y)
            found.append(every[..., -hop:])
        return torch.cat(found, 1).transpose(1, 2).flatten(2)[..., : y.shape[-1]]


class Outlook(NamedTuple):
    """A history, and the steps that the model forecasts after it."""

    history: History
    times: pd.Index
    future: Float[Tensor, "series future horizon"] | None

    def inputs(self) -> Inputs:
        inputs = self.history.inputs
        if inputs.future is None or self.future is None:
            return inputs
        return inputs._replace(future=torch.cat([inputs.future, self.future], -1))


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

    def outlooks(self, data: Any, *args: Any, **kwargs: Any) -> list[Outlook]:
        """As `histories`, from all that the host's `predict` takes."""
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
