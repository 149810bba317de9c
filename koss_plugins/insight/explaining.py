"""Why a forecast is what it is."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad

from koss_plugins.adapters.standalone import History, Inputs, Outlook, open_fitted
from koss_plugins.insight.parts import split, usual_values
from koss_plugins.insight.tables import Insight, known_series
from koss_plugins.networks.estimates import latest_gains

_VALUES_AT_ONCE, _SERIES_AT_ONCE = 2**21, 1024
_HORIZONS_SHOWN, _FEWEST_SHOWN = 5, 48


def _batches(outlooks: list[Outlook]) -> Iterator[list[Outlook]]:
    for _, same_model in groupby(outlooks, lambda outlook: id(outlook.history.model)):
        group = list(same_model)
        longest = max(len(outlook.history.times) for outlook in group)
        rows = min(_SERIES_AT_ONCE, _VALUES_AT_ONCE // longest)
        size = max(1, rows // len(group[0].history.names))
        yield from (group[first : first + size] for first in range(0, len(group), size))


def _stacked(batch: list[Outlook]) -> Inputs:
    """With their ends together."""

    def together(parts: Sequence[Any]) -> Any:
        if parts[0] is None:
            return None
        length = max(x.shape[-1] for x in parts)
        return torch.stack([pad(x, (length - x.shape[-1], 0), value=torch.nan) for x in parts])

    return Inputs._make(map(together, zip(*(outlook.inputs() for outlook in batch), strict=True)))


def _table(history: History, times: pd.Index, columns: Mapping[str, Tensor]) -> pd.DataFrame:
    """From (series, steps) that end with `times`."""
    names = pd.Index(history.names, tupleize_cols=False).repeat(len(times))
    labels = {"series": names, "time": times[np.tile(np.arange(len(times)), len(history.names))]}
    values = {k: x[:, -len(times) :].double().flatten().numpy() for k, x in columns.items()}
    return pd.DataFrame(labels | values)


def _tables(batch: list[Outlook], given: Mapping[str, Any]) -> Iterator[tuple[str, pd.DataFrame]]:
    model, inputs = batch[0].history.model, _stacked(batch)
    usual = usual_values(model, inputs, given)
    forecast, parts = split(model, read := inputs.latest(model.lookback), usual)
    fan = {"forecast": parts["forecast"]}
    fan |= {f"q{level:g}": x for level, x in model.quantiles(forecast).items()}

    cycles = (2 * period for period in model.network.periods.values[:1])
    shown = max(_FEWEST_SHOWN, _HORIZONS_SHOWN * model.layout.horizon, *cycles)
    gain = latest_gains(model.network, model.window(read), shown)
    past = {"observed": inputs.y, "gain": pad(gain, (shown - gain.shape[-1], 0), value=torch.nan)}
    for row, (history, times, _) in enumerate(batch):
        for name, axis, columns in (
            ("parts", times, parts),
            ("fan", history.times[-shown:], past),
            ("fan", times, fan),
        ):
            yield name, _table(history, axis, {k: x[row] for k, x in columns.items()})


@torch.no_grad()
def explain(
    model: Any,
    data: Any = None,
    *,
    name: str | None = None,
    series: Sequence[Any] | None = None,
    usual: Mapping[str, Any] | None = None,
    **covariates: Any,
) -> Insight:
    """Explain the forecast that follows the data.

    The table "parts" splits each forecast into level, trend, each season, each covariate's effect
    and a remainder, which add up to it. The table "fan" has the latest history, the forecast and
    its quantiles.

    Args:
        model: A fitted `KOSSModel` or `TimeProModel`, or a fitted `NeuralForecast`.
        data: A long frame, or Darts series. None is what the model holds from its fit.
        name: Which of a `NeuralForecast`'s models, if it has more than one of ours.
        series: The series to report on. None is all.
        usual: By name, the value at which a covariate counts as having no effect. By default
            that is 0 for a flag, the most common value of a category, and otherwise the median
            of each series' history.
        **covariates: What the host's `predict` would need: `static_df` and `futr_df`, or
            `past_covariates` and `future_covariates`.
    """
    outlooks = open_fitted(model, name).outlooks(data, **covariates)
    chosen = known_series(series, [each for x in outlooks for each in x.history.names])
    outlooks[0].history.model.check_is_current()
    found: dict[str, list[pd.DataFrame]] = {"parts": [], "fan": []}
    for batch in _batches([x for x in outlooks if chosen.intersection(x.history.names)]):
        for key, table in _tables(batch, usual or {}):
            found[key].append(table)
    whole = {key: pd.concat(tables, ignore_index=True) for key, tables in found.items()}
    return Insight(
        {k: x[x["series"].isin(chosen)].reset_index(drop=True) for k, x in whole.items()}
    )
