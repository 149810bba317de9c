"""Putting a long frame right for NeuralForecast, which takes each row for the next time step."""

from collections.abc import Mapping
from typing import Any

import narwhals as nw
import numpy as np

from koss_plugins.adapters.frames.blanks import filled
from koss_plugins.adapters.frames.calendar import lay_out
from koss_plugins.adapters.frames.rows import Rows

_MASK, _WEIGHT = "available_mask", "sample_weight"


def prepare_frame[Frame](
    df: Frame,
    freq: Any,
    *,
    fill: Mapping[str, Any] | None = None,
    align_ends: bool = True,
    id_col: str = "unique_id",
    time_col: str = "ds",
    target_col: str = "y",
) -> Frame:
    """A sorted copy of a pandas or polars frame, with one row per series and step.

    `available_mask` is 0, and the target NaN, where the row was absent, the target was missing, or
    the mask already was 0. The blanks of covariates are filled as docs/messy-data.md lists, and
    `<covariate>_missing` is 1 there. A frame without the target, such as a `futr_df`, gets no mask.

    Args:
        df: The frame, with a row for each series and time. It is not changed.
        freq: The time step, as given to `NeuralForecast`.
        fill: For any column, what its blanks stand for: a value, or "previous" for the series' last
            one. `{"y": "previous"}` suits the host's built-in models, which can't take NaN.
        align_ends: Whether to extend every series to the last time of any, as TimePro needs.
        id_col: The column that names each row's series.
        time_col: The column of times, or of step numbers.
        target_col: The column of values to forecast.

    Raises:
        ValueError: For a repeated time, a time between two steps or far from all others, an
            infinite target, text where a number or an ISO 8601 time belongs, or a column whose
            blanks could mean two things. The message names the column, or the series and the time.
    """
    rows, fill = Rows(df, freq, id_col, time_col), dict(fill or {})
    others = [name for name in rows.frame.columns if name not in (id_col, time_col)]
    if unknown := fill.keys() - set(others):
        raise ValueError(f"fill names {sorted(unknown)}, but the columns to fill are {others}")
    source, series, times = lay_out(rows, freq, align_ends)

    def on_grid(values: np.ndarray) -> np.ndarray:
        return np.where(source >= 0, values[source], np.nan)

    made: dict[str, Any] = {time_col: times}
    is_available = np.ones(len(rows.series), bool)
    if _MASK in others:
        mask = np.nan_to_num(rows.numbers(_MASK))
        rows.refuse_any(~np.isin(mask, (0, 1)), f"{_MASK!r} must be 0 or 1")
        is_available = mask == 1
        made[_MASK] = np.nan_to_num(on_grid(mask)).astype(np.float32)
    if _WEIGHT in others:
        made[_WEIGHT] = np.nan_to_num(on_grid(rows.numbers(_WEIGHT))).astype(np.float32)
    if target_col in others:
        target = np.where(is_available, rows.numbers(target_col), np.nan)
        rows.refuse_any(np.isinf(target), f"{target_col!r} holds inf")
        if np.isnan(target).all():
            raise ValueError(f"column {target_col!r} holds no value")
        made[target_col] = on_grid(target)
        if (rule := fill.get(target_col)) is not None:
            column = rows.column(target_col, target)
            made[target_col] = filled(column, source, series, rule, is_future=True)[0]
        # A value that the user gives for the blanks, such as 0 sales, is an observation.
        is_observed = ~np.isnan(on_grid(target)) | (rule not in (None, "previous"))
        is_observed &= (source < 0) | is_available[source]
        made[_MASK] = is_observed.astype(np.float32)

    for name in others:
        is_our_mark = name.endswith("_missing") and name.removesuffix("_missing") in others
        if name in (target_col, _MASK, _WEIGHT) or (
            is_our_mark and name != f"{target_col}_missing"
        ):
            continue
        is_future, mark = target_col not in others, f"{name}_missing"
        made[name], is_blank = filled(
            rows.covariate(name), source, series, fill.get(name), is_future
        )
        if mark in others:
            is_blank |= on_grid(rows.numbers(mark)) == 1
        made[mark] = is_blank.astype(np.float32)

    ids = nw.maybe_reset_index(rows.frame[id_col][np.searchsorted(rows.series, series)])
    result = ids.to_frame().with_columns(rows.column(name, x) for name, x in made.items())
    added = sorted(made.keys() - set(rows.frame.columns))
    return result.select(*rows.frame.columns, *added).to_native()
