"""A fitted model of either host, apart from that host: raw values in, the host's forecast out."""

import importlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor, nn

from koss_plugins._saved.windowed import WindowNetwork
from koss_plugins._shapes import Float
from koss_plugins.networks import Network, Window

_STEPS_AT_ONCE = 2**15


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
        """What the network is given."""
        raise NotImplementedError

    def unscale(self, values: Float[Tensor, "batch series time"]) -> Tensor:
        """From the scale of the last `window` back to that of the data."""
        return values

    def check_is_current(self) -> None:
        if isinstance(self.network, WindowNetwork):
            raise ValueError(
                "this model was saved by version 0.3.0 or earlier. It forecasts and exports; to "
                "stream or describe it, fit it again"
            )

    def estimates(self, inputs: Inputs, count: int) -> Float[Tensor, "3 batch series count"]:
        """KOSS's estimate, gain and innovation at the last `count` steps."""
        value, gain, prior = self.network.estimates(self.window(inputs), count)
        return torch.stack(
            [self.unscale(value), gain, inputs.y[..., -count:] - self.unscale(prior)]
        )

    def forward(self, inputs: Inputs) -> Float[Tensor, "batch series horizon outputs"]:
        raise NotImplementedError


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

    def estimates(self) -> Float[Tensor, "3 series time"]:
        """KOSS's estimate, gain and innovation at each step, each from its `first_step_read`."""
        size, steps = self.model.layout.input_size, self.inputs.y.shape[-1]
        hop = max(1, size // 2)
        ends = torch.arange(hop, steps + hop, hop)
        parts = ends.split(max(1, _STEPS_AT_ONCE // (size * len(self.names))))
        found = [self.model.estimates(self.windows(part)[0], hop) for part in parts]
        return torch.cat(found, 1).transpose(1, 2).flatten(2)[..., :steps]


def first_step_read(step: int, input_size: int) -> int:
    """Where the history behind a step's estimate starts. It moves half a lookback at a time."""
    hop = max(1, input_size // 2)
    return max(0, (step // hop + 1) * hop - input_size)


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
