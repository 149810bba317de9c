"""Error by first, middle and last third of the horizon."""

import re
from collections.abc import Sequence
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from koss_plugins.insight.tables import Insight

_THIRDS = ("first", "middle", "last")
_NOT_A_POINT_FORECAST = re.compile(r".*(-(lo|hi)-[\d.]+|_ql[\d.]+)")


def _from_frame(frame: Any, id_col: str, time_col: str, target_col: str) -> pd.DataFrame:
    given = nw.from_native(frame, eager_only=True)
    if absent := {id_col, time_col, target_col, "cutoff"} - set(given.columns):
        raise ValueError(f"a cross-validation frame also has the columns {sorted(absent)}")
    rows = pd.DataFrame({name: given[name].to_numpy() for name in given.columns})
    actual = rows.pop(target_col)
    if "available_mask" in rows:
        actual = actual.where(rows.pop("available_mask") > 0)
    step = rows.groupby([id_col, "cutoff"], observed=True)[time_col].rank().astype(int)
    models = rows.drop(columns=[id_col, time_col, "cutoff"]).select_dtypes("number")
    return pd.concat(
        pd.DataFrame({"model": name, "series": rows[id_col], "step": step, "error": x - actual})[
            actual.notna()
        ]
        for name, x in models.items()
        if not _NOT_A_POINT_FORECAST.fullmatch(str(name))
    )


def _medians(given: pd.Index, components: pd.Index) -> np.ndarray:
    """Where each component's point forecast lies: it is the median of quantile forecasts."""
    found = given.get_indexer([f"{name}_q0.500" for name in components])
    if (found >= 0).all():
        return found
    if len(given) != len(components):
        raise ValueError(
            f"the forecasts have the components {list(given)[:10]}, which are neither the series' "
            "nor their quantiles with the median; pass point forecasts, quantiles or samples"
        )
    return np.arange(len(components))


def _from_darts(forecasts: Any, truth: Any) -> pd.DataFrame:
    many = isinstance(truth, Sequence)
    parts = []
    pairs = zip(forecasts, truth, strict=True) if many else [(forecasts, truth)]
    for position, (windows, series) in enumerate(pairs):
        if not isinstance(windows, Sequence) or not len(windows):
            raise ValueError("pass what historical_forecasts gives with last_points_only=False")
        names = [f"{name} of series {position}" if many else name for name in series.components]
        columns = _medians(windows[0].components, series.components)
        predicted = np.stack([np.median(x.all_values(copy=False)[:, columns], -1) for x in windows])
        times = windows[0].time_index.append([window.time_index for window in windows[1:]])
        actual = series.to_dataframe().reindex(times).to_numpy().reshape(predicted.shape)
        axes = [range(len(windows)), range(1, predicted.shape[1] + 1), names]
        index = pd.MultiIndex.from_product(axes, names=["window", "step", "series"])
        errors = pd.DataFrame({"model": "forecast", "error": (predicted - actual).ravel()}, index)
        parts.append(errors[~np.isnan(actual).ravel()].reset_index())
    return pd.concat(parts)


def horizon_errors(
    backtest: Any,
    series: Any = None,
    *,
    id_col: str = "unique_id",
    time_col: str = "ds",
    target_col: str = "y",
) -> Insight:
    """The table "horizon": MAE and MSE for each model, series and third of the horizon.

    Args:
        backtest: A frame from `cross_validation`, or what `historical_forecasts` gives with
            `last_points_only=False`. Targets that are NaN, or whose `available_mask` is 0, are
            left out. Of quantiles or samples, the median is scored.
        series: With Darts, the series that were forecast.
        id_col: The frame's column that names the series.
        time_col: Its column of times.
        target_col: Its column of actual values.
    """
    if series is not None:
        rows = _from_darts(backtest, series)
    elif hasattr(backtest, "columns") and not hasattr(backtest, "time_index"):
        rows = _from_frame(backtest, id_col, time_col, target_col)
    else:
        raise TypeError("pass a cross-validation frame, or Darts forecasts and their series")
    if rows["error"].isna().any():
        raise ValueError(f"{rows['model'][rows['error'].isna()].iloc[0]!r} has NaN forecasts")
    third = pd.Categorical.from_codes(3 * (rows["step"] - 1) // rows["step"].max(), _THIRDS)
    rows = rows.assign(third=third, mae=rows["error"].abs(), mse=rows["error"] ** 2)
    groups = rows.groupby(["model", "series", "third"], observed=True)
    table = groups.agg(mae=("mae", "mean"), mse=("mse", "mean"), count=("mae", "size"))
    return Insight(horizon=table.reset_index())
