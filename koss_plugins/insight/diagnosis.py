"""Measuring the known signs of a bad fit. docs/insight.md shows each piece of advice at work."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from koss_plugins._shapes import Float
from koss_plugins.adapters.standalone import Fitted, History
from koss_plugins.insight.watching import batches, spaced
from koss_plugins.layers.normalisation import standardise
from koss_plugins.layers.periods import autocorrelation, find_periods
from koss_plugins.networks.validation import check_integer

_MOST_FORECASTS, _MOST_STEPS = 4096, 2**19
_MOST_HISTORIES = 256
_LONGEST_PERIOD = 4096


class _Forecasts(NamedTuple):
    """In units of each series' standard deviation. `actual` is NaN where it is unknown."""

    forecast: Float[Tensor, "windows horizon"]
    start: Float[Tensor, "windows horizon"]
    actual: Float[Tensor, "windows horizon"]

    def error(self, forecast: Tensor) -> float:
        return float((forecast - self.actual).abs().nanmean())

    @property
    def against_start(self) -> float:
        return self.error(self.forecast) / max(self.error(self.start), 1e-9)


def _forecasts(histories: list[History], cutoffs: Callable[[int], tuple[int, int]]) -> _Forecasts:
    """`cutoffs` gives the first and last cutoff of a history with so many steps."""
    layout, start = histories[0].model.layout, histories[0].model.network.untrained()
    longest = min(layout.input_size, max(len(history.times) for history in histories))
    most = min(_MOST_FORECASTS, _MOST_STEPS // longest)
    most = max(2, most // (len(histories) * len(histories[0].names)))
    parts = [torch.empty(3, 0, layout.horizon)]
    for history in histories:
        model, y = history.model, history.inputs.y
        frame = standardise(y, ~y.isnan())
        first, last = cutoffs(len(history.times))
        shortest = min(layout.input_size, len(history.times) // 2)
        ends = spaced(max(first, shortest), last - layout.horizon - layout.shift, most)
        for part in batches(history, ends) if len(ends) else ():
            inputs, actual = history.windows(part)
            window = model.window(inputs)
            both = [net(window).location[..., layout.shift :] for net in (model.network, start)]
            scaled = (torch.stack([*map(model.unscale, both), actual]) - frame.shift) / frame.scale
            parts.append(scaled[:, window.mask.any(-1) & ~frame.is_flat[:, 0]].float())
    return _Forecasts(*torch.cat(parts, dim=1))


def _phase(found: _Forecasts) -> tuple[float, int]:
    """The share of the error that moving the forecast in time removes, and the move."""
    horizon = found.actual.shape[1]
    reach = min(horizon // 4, 24)
    if not reach:
        return math.nan, 0
    middle = found.actual[:, reach:-reach]
    errors = {
        late: float(
            (found.forecast[:, reach + late :][:, : middle.shape[1]] - middle).abs().nanmean()
        )
        for late in range(-reach, reach + 1)
    }
    best = min(errors, key=errors.__getitem__)
    return 1 - errors[best] / max(errors[0], 1e-9), best


def _ringing(found: _Forecasts) -> float:
    """The share of the error that goes when the forecast's zigzag is smoothed away."""
    if found.actual.shape[1] < 5:
        return math.nan
    inner = _Forecasts(*(x[:, 2:-2] for x in found))
    smoothed = inner.forecast - found.forecast.diff(4) / 16
    return 1 - inner.error(smoothed) / max(inner.error(inner.forecast), 1e-9)


def _instability(losses: list[float]) -> float:
    """How far the loss climbs above its start, in spreads of the batch noise there."""
    block = max(5, len(losses) // 20)
    if len(losses) < 4 * block:
        return math.nan
    level = pd.Series(losses).rolling(block).median().dropna()
    noise = np.median(np.abs(np.diff(losses[-4 * block :])))
    return float(
        (level - np.minimum(level.cummin(), np.median(losses[:3]))).max() / max(noise, 1e-30)
    )


def _unused_period(histories: list[History], found: _Forecasts, held_out: int) -> tuple[float, int]:
    """Where the forecast goes flat: how much less a seasonal copy errs, and the season's length."""
    third = max(2, found.actual.shape[1] // 3)
    late = _Forecasts(*(x[:, -third:] for x in found))
    moves = [float(x.diff().abs().nanmean()) for x in (late.forecast, late.actual)]
    if found.actual.shape[1] < 3:
        return math.nan, 0
    steps = min(4 * _LONGEST_PERIOD, max(len(history.times) for history in histories))
    y = torch.cat([h.inputs.y[:, -steps:] for h in histories if len(h.times) >= steps])
    periods = find_periods(autocorrelation(y, ~y.isnan()), steps // 3, 4)
    if not periods or moves[0] > moves[1] / 2:
        return 0.0, 0
    z = torch.where(y.isnan(), torch.nan, standardise(y, ~y.isnan()).values)
    errors = {p: float((z[:, p:] - z[:, :-p])[:, -held_out:].abs().nanmean()) for p in periods}
    least = min(errors.values())
    period = min(p for p, error in errors.items() if error <= 1.1 * least)
    return 1 - least / max(late.error(late.forecast), 1e-9), period


def diagnose(histories: list[History], fitted: Fitted, held_out: int) -> pd.DataFrame:
    """A row for each sign. Its measure is NaN where the data can't tell."""
    check_integer("held_out", held_out, 0)
    histories = histories[:: -(-len(histories) // _MOST_HISTORIES)]
    trained_on = _forecasts(histories, lambda steps: (0, steps - held_out))
    unseen = _forecasts(histories, lambda steps: (steps - held_out, steps))
    judged = unseen if len(unseen.actual) else trained_on
    lookback = fitted.lookback_argument

    shifted, late = _phase(judged)
    timing = (
        f"The forecast is {abs(late)} steps {'late' if late > 0 else 'early'}: the cycle has "
        "changed. Fit on recent data, with refit=True or retrain=True in a backtest."
    )
    flat, period = _unused_period(histories, judged, held_out)
    overfit = unseen.against_start - 1 if len(unseen.actual) * len(trained_on.actual) else math.nan
    if trained_on.against_start >= unseen.against_start:
        overfit = min(overfit, 0)
    rows = [
        ("phase shift", shifted, 0.15, timing),
        (
            "ringing",
            _ringing(judged),
            0.07,
            "Lower max_steps: the zigzag is noise that was learned.",
        ),
        ("unstable loss", _instability(fitted.train_losses), 6, "Lower learning_rate tenfold."),
        ("overfitting", overfit, 0.05, "Lower max_steps, or stop early on a validation part."),
        (
            "flat forecast",
            flat,
            0.1,
            f"Raise {lookback} to {2 * period}, two of the data's periods.",
        ),
    ]
    table = pd.DataFrame(rows, columns=["sign", "measure", "limit", "advice"])
    table.insert(3, "found", table["measure"] > table["limit"])
    return table.assign(advice=table["advice"].where(table["found"], ""))
