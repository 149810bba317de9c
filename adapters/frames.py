"""Putting a long frame right for NeuralForecast, which takes each row for the next time step."""

from typing import Any, NoReturn, TypeVar

import narwhals as nw
import numpy as np
import pandas as pd
from utilsforecast.preprocessing import fill_gaps
from utilsforecast.processing import time_ranges
from utilsforecast.validation import validate_format, validate_freq

Frame = TypeVar("Frame")

MOST_ROWS = 10**8
_MOST_ROWS_PER_ROW = 1000  # in a result of over a million rows; beyond it a date is mistyped
_MASK, _WEIGHT = "available_mask", "sample_weight"


def prepare_frame(
    df: Frame,
    freq: str | int,
    *,
    align_ends: bool = True,
    id_col: str = "unique_id",
    time_col: str = "ds",
    target_col: str = "y",
) -> Frame:
    """A sorted copy of a pandas or polars frame, with one row per series and step.

    `available_mask` is 0 where the row was absent, the target was missing, or the mask already
    was 0. Missing targets and covariates repeat the series' last value (at its start, its first),
    and `<covariate>_missing` is 1 where one was filled. A frame without the target, such as a
    `futr_df`, gets no mask.

    Args:
        df: The long frame. It is not changed.
        freq: The step, as given to `NeuralForecast`.
        align_ends: Whether to extend every series to the last time of any, as TimePro needs.

    Raises:
        ValueError: For a repeated time, a time between two steps, inf, or text where a number or
            an ISO 8601 time belongs. The message names the series and the time.
    """
    rows = _Rows(df, id_col, time_col)
    validate_freq(rows.frame[time_col].to_native(), freq)
    others = [name for name in rows.frame.columns if name not in (id_col, time_col)]
    columns = {name: rows.checked(name, name in (target_col, _MASK, _WEIGHT)) for name in others}
    source, series, times = _lay_out(rows, freq, align_ends)

    def holds(name: str) -> np.ndarray:
        return (source >= 0) & ~_is_missing(columns[name])[source]

    def numbers(name: str) -> np.ndarray:
        return np.where(holds(name), columns[name].to_numpy()[source], 0)

    made: dict[str, Any] = {}
    for name in others:
        known = holds(name)
        if name == target_col:
            known &= numbers(_MASK) == 1 if _MASK in columns else True
            made[_MASK] = known.astype(np.float32)
        elif name in (_MASK, _WEIGHT):
            made.setdefault(name, numbers(name).astype(np.float32))
            continue
        elif name.removesuffix("_missing") in set(columns) - {name}:  # our own mark
            continue
        else:
            mark = f"{name}_missing"
            made[mark] = np.maximum(~known, numbers(mark) if mark in columns else 0).astype("f4")
        if not known.any():
            raise ValueError(f"column {name!r} holds no value")
        made[name] = columns[name][source[_nearest(known, series)]]

    ids = nw.maybe_reset_index(rows.frame[id_col][np.searchsorted(rows.series, series)])
    made[time_col] = times
    result = ids.to_frame().with_columns(rows.column(name, x) for name, x in made.items())
    added = sorted(made.keys() - set(rows.frame.columns))
    return result.select(*rows.frame.columns, *added).to_native()


def _is_missing(column: nw.Series) -> np.ndarray:
    missing = column.is_null().to_numpy()
    return missing | np.isnan(column.to_numpy()) if column.dtype.is_float() else missing


def _nearest(known: np.ndarray, series: np.ndarray) -> np.ndarray:
    """For each row, the last known one of its series, or else the next, or else any."""
    rows = pd.Series(np.arange(len(known))).where(known)
    rows = rows.groupby(series).ffill().groupby(series).bfill()
    return rows.fillna(known.argmax()).to_numpy(int)


class _Rows:
    """The user's rows, sorted, with errors that point at one of them."""

    def __init__(self, df: Any, id_col: str, time_col: str) -> None:
        self.id_col, self.time_col = id_col, time_col
        if isinstance(df, pd.DataFrame):
            df = df.reset_index(drop=not {id_col, time_col} & {*df.index.names} - {*df.columns})
        self.frame = nw.from_native(df, eager_only=True)
        self.backend = self.frame.implementation
        if absent := {id_col, time_col} - {*self.frame.columns}:
            raise ValueError(f"the frame lacks {sorted(absent)}; it has {self.frame.columns}")
        if self.frame.is_empty():
            raise ValueError("the frame has no rows")
        for name in (id_col, time_col):
            self.refuse_any(_is_missing(self.frame[name]), f"{name!r} is missing")
        if self.frame[time_col].dtype in (nw.String, nw.Object):
            self._parse_times()
        validate_format(self.frame.to_native(), id_col, time_col, None)
        self.frame = nw.maybe_reset_index(self.frame.sort(id_col, time_col))
        self.series = self.frame[id_col].is_first_distinct().to_numpy().cumsum() - 1
        self.times = _as_integers(self.frame[time_col])
        repeated = np.append(False, (np.diff(self.series) == 0) & (np.diff(self.times) == 0))
        self.refuse_any(repeated, "the time is repeated; drop or combine such rows")

    def _parse_times(self) -> None:
        text = self.frame[self.time_col].to_numpy()
        times = pd.to_datetime(text, format="ISO8601", errors="coerce")
        self.refuse_any(
            times.isna(),
            "the time is not in year-month-day order, and could be misread; parse the column first",
        )
        column = self.column(self.time_col, times.values.astype("M8[us]"))
        if times.tz is not None:
            column = column.dt.replace_time_zone("UTC")
        self.frame = self.frame.with_columns(column)

    def refuse(self, row: int, cause: str) -> NoReturn:
        name, time = (self.frame[column][int(row)] for column in (self.id_col, self.time_col))
        name = repr(name) if isinstance(name, str) else name
        raise ValueError(f"series {name} at {time}: {cause}")

    def refuse_any(self, bad: np.ndarray, cause: str) -> None:
        if bad.any():
            self.refuse(int(bad.argmax()), cause)

    def checked(self, name: str, numeric: bool) -> nw.Series:
        column = self.frame[name]
        if numeric and not column.dtype.is_numeric():
            cells = pd.Series(column.to_numpy(), dtype=object)
            values = pd.to_numeric(cells, errors="coerce").astype(float)
            bad = values.isna() & cells.notna() & (cells.astype(str).str.strip() != "")
            if bad.any():
                self.refuse(bad.argmax(), f"{name!r} holds {cells[bad.argmax()]!r}, not a number")
            column = self.column(name, values.to_numpy())
        if column.dtype.is_float():
            masked = _MASK in self.frame.columns and (self.frame[_MASK].to_numpy() == 0)
            infinite = np.isinf(column.to_numpy())
            self.refuse_any(infinite & ~np.asarray(masked), f"{name!r} holds inf")
            values = np.where(infinite, np.nan, column.to_numpy())
            column = self.column(name, values)
        if name == _MASK:
            other = ~np.isin(column.to_numpy(), (0, 1)) & ~_is_missing(column)
            self.refuse_any(other, f"{name!r} must be 0 or 1")
        return column

    def column(self, name: str, values: nw.Series | np.ndarray) -> nw.Series:
        if isinstance(values, nw.Series):
            return nw.maybe_reset_index(values).alias(name)
        return nw.new_series(name, values, backend=self.backend)


def _as_integers(times: nw.Series) -> np.ndarray:
    return (times if times.dtype.is_integer() else times.dt.timestamp("us")).to_numpy().astype(int)


def _steps_from(start: nw.Series, freq: str | int, count: int) -> nw.Series:
    native = start.to_native()
    if isinstance(native, pd.Series) and isinstance(freq, str):  # `time_ranges` would loop
        times = pd.Series(pd.date_range(native.iloc[0], periods=count, freq=freq))
        return nw.from_native(times.astype(native.dtype), series_only=True)
    return nw.from_native(time_ranges(native, freq, count), series_only=True)


def _grid(rows: _Rows, first: int, freq: str | int) -> nw.Series:
    """Every step from the time of row `first` to the last time of any row, and a few more."""
    start = rows.frame[rows.time_col][first : first + 1]
    step = np.diff(_as_integers(_steps_from(start, freq, 6))).mean()
    if not step > 0:
        raise ValueError(f"freq must be a positive step, got {freq!r}")
    count = (rows.times.max() - rows.times[first]) / step
    if count > min(MOST_ROWS, max(10**6, _MOST_ROWS_PER_ROW * len(rows.times))):
        odd = np.abs(rows.times - np.median(rows.times)).argmax()
        rows.refuse(odd, f"filling up to here takes {count:.3g} steps of {freq!r}; check both")
    return _steps_from(start, freq, int(1.03 * count) + 3)


def _lay_out(
    rows: _Rows, freq: str | int, align_ends: bool
) -> tuple[np.ndarray, np.ndarray, nw.Series]:
    """For each row of the result: the row that it comes from or -1, its series, and its time.

    `fill_gaps` is given step numbers. On timestamps it would lose those that are off the hour,
    and the days after a change to summer time.
    """
    starts = np.searchsorted(rows.series, np.arange(rows.series[-1] + 1))
    steps = np.full(len(rows.times), -1)
    grids: list[nw.Series] = []
    while (waiting := starts[steps[starts] < 0]).size:
        first = int(waiting[rows.times[waiting].argmin()])
        if grids and align_ends:
            rows.refuse(first, "its steps fall between other series'; pass align_ends=False")
        grid = _grid(rows, first, freq)
        found = pd.Index(_as_integers(grid)).get_indexer(rows.times)
        on_grid = ((found >= 0) | (np.arange(len(found)) == first))[starts] & (steps[starts] < 0)
        chosen = on_grid[rows.series]
        rows.refuse_any(chosen & (found < 0), f"the time is not on the grid of freq={freq!r}")
        steps[chosen] = found[chosen] + sum(len(earlier) for earlier in grids)
        grids.append(grid)

    ends = steps.max() if align_ends else np.maximum.reduceat(steps, starts)
    if (count := (ends - steps[starts] + 1).sum()) > MOST_ROWS:
        raise ValueError(f"the result would have {count:,} rows, and the limit is {MOST_ROWS:,}")
    keys = pd.DataFrame({"unique_id": rows.series, "ds": steps, "row": np.arange(len(steps))})
    full = fill_gaps(keys, 1, end="global" if align_ends else "per_serie")
    every = nw.concat([grid.alias("time").to_frame() for grid in grids])["time"]
    source = full["row"].fillna(-1).to_numpy(int)
    return source, full["unique_id"].to_numpy(), every[full["ds"].to_numpy()]
