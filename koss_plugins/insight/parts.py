"""Splitting a forecast into level, trend, seasons and the effect of each covariate.

The parts come from asking the network, and not from a second model of the data: what would it
forecast if a covariate had its usual value, and which pattern would it go on repeating?
"""

import copy
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from koss_plugins._shapes import Float
from koss_plugins.adapters.standalone import Inputs, Standalone
from koss_plugins.layers.filters import whole_cycles
from koss_plugins.networks import Forecast, Window
from koss_plugins.networks.scanning import Origins

Path = Float[Tensor, "batch series steps"]


def usual_values(model: Standalone, inputs: Inputs, given: Mapping[str, Any]) -> dict[str, Tensor]:
    """For each covariate that can have an effect, as (batch, series, 1)."""
    layout, steps, found = model.layout, inputs.y.shape[-1], {}
    for names, x in ((layout.past, inputs.past), (layout.future, inputs.future)):
        for name, column in zip(names, () if x is None else x[..., :steps].unbind(2), strict=True):
            if categories := layout.categories.get(name):
                counts = [(column == code).sum(-1) for code in range(len(categories) + 1)]
                found[name] = torch.stack(counts, -1).argmax(-1, keepdim=True).to(column)
            else:
                is_flag = ((column == 0) | (column == 1) | column.isnan()).all(-1, keepdim=True)
                found[name] = torch.where(is_flag, 0, column.nanmedian(-1, keepdim=True).values)
    for name in model.network.config.control_columns.values():
        del found[name]
    for name, value in given.items():
        if name not in found:
            raise ValueError(f"usual names {name!r}, but the covariates are {list(found)}")
        if categories := layout.categories.get(name):
            if str(value) not in categories:
                raise ValueError(f"usual {name!r} must be one of {categories}, got {value!r}")
            value = 1 + categories.index(str(value))
        found[name] = torch.full_like(found[name], float(value))
    return found


class _Scenarios:
    """Forecasts with some covariates at their usual values. They share one scan of the history.

    Only values that have yet to act on the target are changed: those of the horizon, and those of
    a past covariate that lie within its delay.
    """

    def __init__(self, model: Standalone, inputs: Inputs, usual: dict[str, Tensor]) -> None:
        self.model, self.inputs, self.usual = model, inputs, usual
        self.steps, window = inputs.y.shape[-1], model.window(inputs)
        self.delays = {name: self._delay(name) for name in model.layout.past if name in usual}
        self.shared = max(0, self.steps - max(self.delays.values(), default=1))
        self.state = model.network.new_state(window)
        model.network.sweep(window.stretch(0, self.shared), Origins([], 0), None, self.state, True)

    def _delay(self, name: str) -> int:
        """A host may spread a covariate over several features, so look which ones it moves."""
        probe: Any = Inputs._make(x if x is None else torch.ones_like(x[:1]) for x in self.inputs)
        other = probe._replace(past=probe.past.clone())
        other.past[:, :, self.model.layout.past.index(name)] = torch.nan
        before, after = (cast(Tensor, self.model.window(x).past) for x in (probe, other))
        is_moved = (after != before).any(-1).any(1)[0]
        return int(self.model.network.drivers.delays[is_moved].min())

    def window(self, usual: list[str], horizon: int | None = None) -> Window:
        layout, (y, past, future, static) = self.model.layout, self.inputs
        past, future = (x if x is None else x.clone() for x in (past, future))
        if future is not None and horizon is not None:
            future = pad(future, (0, horizon - layout.horizon), value=torch.nan)
        for name in usual:
            if past is not None and name in self.delays:
                past[:, :, layout.past.index(name), -self.delays[name] :] = self.usual[name]
            elif future is not None:
                future[:, :, layout.future.index(name), self.steps :] = self.usual[name]
        return self.model.window(Inputs(y, past, future, static))

    def forecast(self, usual: list[str]) -> Forecast:
        rest = self.window(usual).stretch(self.shared, self.steps)
        return self.model.network.backtest(rest, [self.steps - self.shared - 1], state=self.state)

    def path(self, usual: list[str]) -> Path:
        return self.model.centre(self.forecast(usual)).double()

    def long_path(self, horizon: int) -> Path:
        """With usual covariates, and without the window map, which knows only its horizon."""
        network = copy.deepcopy(self.model.network)
        network.shapes = network.shapes._replace(horizon=self.model.layout.shift + horizon)
        network.window_map.percent.values = (0, 0)
        return self.model.centre(network(self.window([*self.usual], horizon))).double()


def _effects(scenarios: _Scenarios, whole: Path, base: Path) -> dict[str, Path]:
    """The mean of adding a covariate first and last, which halves a pair's interaction."""
    names, effects = [*scenarios.usual], {}
    for name in names:
        alone = scenarios.path([other for other in names if other != name])
        effects[f"effect of {name}"] = (alone - base + whole - scenarios.path([name])) / 2
    return effects


def _seasons(scenarios: _Scenarios) -> dict[str, Path]:
    """From the second cycle ahead, when a surprise has faded. The third gives the slope."""
    periods, horizon = scenarios.model.network.periods.values, scenarios.model.layout.horizon
    if not periods:
        return {}
    cycle, seasons = whole_cycles(periods), {}
    _, second, third = scenarios.long_path(3 * cycle).split(cycle, -1)
    steps, ahead = torch.arange(cycle), torch.arange(horizon)
    pattern = second - (third - second).mean(-1, keepdim=True) * steps / cycle
    pattern = pattern - pattern.mean(-1, keepdim=True)
    for period in periods:
        length = cycle if period == periods[-1] else period
        phases = (cycle + steps) % length
        sums = pattern.new_zeros(*pattern.shape[:2], length).index_add(-1, phases, pattern)
        by_phase = sums / phases.bincount()
        seasons[f"season of {period}"] = by_phase[..., ahead % length]
        pattern = pattern - by_phase[..., phases]
    return seasons


def _line(path: Path, first_step: int) -> dict[str, Path]:
    """The least-squares line, as its height at the origin and its rise since then."""
    steps = first_step + torch.arange(path.shape[-1], dtype=path.dtype)
    centred = steps - steps.mean()
    slope = (path * centred).sum(-1, keepdim=True) / centred.square().sum().clamp(min=1e-9)
    level = path.mean(-1, keepdim=True) - slope * steps.mean()
    return {"level": level.expand_as(path), "trend": slope * steps}


def split(
    model: Standalone, inputs: Inputs, usual: dict[str, Tensor]
) -> tuple[Forecast, dict[str, Path]]:
    """The forecast after `inputs`, and by name its point value and the parts that add up to it."""
    scenarios = _Scenarios(model, inputs, usual)
    forecast, base = scenarios.forecast([]), scenarios.path([*usual])
    seasons, point = _seasons(scenarios), model.point(forecast).double()
    parts = _line(base - sum(seasons.values()), 1 + model.layout.shift) | seasons
    parts |= _effects(scenarios, model.centre(forecast).double(), base)
    return forecast, {"forecast": point, **parts, "other": point - sum(parts.values())}
