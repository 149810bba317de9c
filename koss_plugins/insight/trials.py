"""Backtests of a fitted model at evenly spaced origins, beside what it has to beat."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from koss_plugins._shapes import Float
from koss_plugins.adapters.standalone import History, at_rows
from koss_plugins.insight.watching import batches, spaced
from koss_plugins.layers.normalisation import standardise
from koss_plugins.networks import Forecast
from koss_plugins.networks.filtering import FilterNetwork

_MOST_FORECASTS, _MOST_STEPS = 4096, 2**19
_CYCLES_BACK = 8  # that seasonal naive looks for an observed value


class Trials(NamedTuple):
    """In units of each series' standard deviation. `actual` is NaN where it is unknown."""

    actual: Float[Tensor, "windows horizon"]
    forecast: Float[Tensor, "windows horizon"]
    start: Float[Tensor, "windows horizon"]
    """Of the network before its first training step."""
    naive: Float[Tensor, "windows horizon"]
    quantiles: dict[float, Float[Tensor, "windows horizon"]]

    def error(self, forecast: Tensor) -> float:
        return float((forecast - self.actual).abs().nanmean())

    def gain_over(self, other: Tensor) -> float:
        """The share of the other's absolute error that the forecast saves."""
        return 1 - (self.error(self.forecast + 0 * other) + 1e-9) / (self.error(other) + 1e-9)

    def coverages(self) -> dict[float, float]:
        """For each interval, from the narrowest: the share of values that lie within it."""
        levels, found = sorted(self.quantiles), {}
        for low, high in zip(levels[: len(levels) // 2], reversed(levels), strict=False):
            is_inside = (self.quantiles[low] <= self.actual) & (self.actual <= self.quantiles[high])
            found[round(high - low, 6)] = float(is_inside.sum() / self.actual.isfinite().sum())
        return dict(reversed(found.items()))


def _forecast(history: History, network: FilterNetwork, ends: Tensor) -> Forecast:
    model = history.model
    if model.lookback is None:
        return network.backtest(history.whole(), (ends - 1).tolist(), model.layout.shift)
    return network(model.window(history.windows(ends)))


def _seasonal_naive(history: History, ends: Tensor) -> Float[Tensor, "batch series horizon"]:
    layout, y = history.model.layout, history.inputs.y
    period = (*history.model.network.periods.values, 1)[0]
    rows = ends[:, None] + (torch.arange(layout.horizon) + layout.shift) % period
    found = torch.tensor(torch.nan)
    for back in range(1, 1 + _CYCLES_BACK):
        found = torch.where(found.isnan(), at_rows(y, rows - back * period), found)
    return found


def run_trials(histories: list[History], cutoffs: Callable[[int], tuple[int, int]]) -> Trials:
    """`cutoffs` gives the first and last cutoff of a history with so many steps."""
    layout, start = histories[0].model.layout, histories[0].model.network.untrained()
    longest = min(histories[0].model.lookback or 1, max(len(x.times) for x in histories))
    most = min(_MOST_FORECASTS, _MOST_STEPS // max(longest, layout.horizon))
    most = max(2, most // (len(histories) * len(histories[0].names)))
    parts, quantiles = [], {}
    for history in histories:
        model, y = history.model, history.inputs.y
        frame = standardise(y, ~y.isnan())
        first, last = cutoffs(len(history.times))
        shortest = max(1, min(layout.input_size, len(history.times) // 2))
        ends = spaced(max(first, shortest), last - layout.horizon - layout.shift, most)
        for part in batches(history, ends) if len(ends) else ():
            ours, untrained = (_forecast(history, net, part) for net in (model.network, start))
            actual = at_rows(y, part[:, None] + layout.shift + torch.arange(layout.horizon))
            naive, quantiles = _seasonal_naive(history, part), model.quantiles(ours)
            found = [actual, model.centre(ours), model.centre(untrained), naive]
            scaled = (torch.stack([*found, *quantiles.values()]) - frame.shift) / frame.scale
            seen = _has_history(y, part, model.lookback)
            parts.append(scaled[:, seen & ~frame.is_flat[:, 0]].float())
    actual, forecast, before, naive, *others = torch.cat(
        parts or [torch.empty(4, 0, layout.horizon)], dim=1
    )
    return Trials(actual, forecast, before, naive, dict(zip(quantiles, others, strict=True)))


def _has_history(y: Float[Tensor, "series time"], ends: Tensor, lookback: int | None) -> Tensor:
    """Whether each series has a value in each window, as (batch, series)."""
    counts = torch.nn.functional.pad(y.isfinite().cumsum(-1), (1, 0))
    starts = (ends - (lookback or y.shape[-1])).clamp(min=0)
    return (counts[:, ends] > counts[:, starts]).T
