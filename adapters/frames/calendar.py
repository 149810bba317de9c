"""Laying each series on its grid of times, with the range functions of the frame's own library."""

from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from koss_plugins.adapters.frames.rows import Rows, counts_elapsed_time

MOST_ROWS = 10**8
_MOST_STEPS_PER_ROW = 1000  # in a grid of over a million steps; beyond it `freq` is mistaken
_FEW_ROWS, _STRAY_SHARE = 3, 0.01
_LEAST_STRAY_STEPS, _LEAST_STRAY_TIME = 1000, np.timedelta64(2 * 365, "D")


def _clock(times: nw.Series, in_utc: bool) -> np.ndarray:
    """Whole numbers as they are, and times without their zone."""
    if times.dtype.is_integer():
        return times.to_numpy().astype(np.int64)
    if getattr(times.dtype, "time_zone", None):
        times = (times.dt.convert_time_zone("UTC") if in_utc else times).dt.replace_time_zone(None)
    return times.cast(nw.Datetime("us")).to_numpy() if times.dtype == nw.Date else times.to_numpy()


def _refuse_strays(rows: Rows, clock: np.ndarray) -> None:
    """A few rows that lie further from the rest than the rest is long have a mistyped year."""
    few = max(_FEW_ROWS, int(_STRAY_SHARE * len(clock)))
    if len(clock) < 4 * few:
        return
    first, last = np.partition(clock, (few, -1 - few))[[few, -1 - few]]
    times = np.unique(clock)
    gaps = np.diff(times)
    least = (
        _LEAST_STRAY_TIME if clock.dtype.kind == "M" else _LEAST_STRAY_STEPS * gaps.min(initial=1)
    )
    is_wide = (gaps > last - first) & (gaps > least) & (gaps > 10 * np.median(gaps[:1000]))
    strays = [
        *times[1:][is_wide & (times[:-1] >= last)],
        *times[:-1][is_wide & (times[1:] <= first)],
    ]
    if strays:
        cause = "the time is far from all others, as if mistyped; correct or drop the row"
        rows.refuse_any(clock == strays[0], cause)


def _range(start: Any, end: Any, freq: Any, rows: Rows, at_month_ends: bool) -> np.ndarray:
    if not isinstance(start, np.datetime64):
        return np.arange(start, end + 1, freq)
    if not rows.backend.is_polars():
        return pd.date_range(start, end, freq=freq).to_numpy()
    polars, unit = nw.get_native_namespace(rows.frame), np.datetime_data(start.dtype)[0]
    ends = polars.DataFrame({"time": np.array([start, end])})
    first, last = polars.col("time").first(), polars.col("time").last()
    grid = ends.select(polars.datetime_range(first, last, freq, time_unit=unit))
    is_monthly = at_month_ends and freq.endswith(("mo", "q", "y"))
    # From the 30th polars stays on the 30th, which is not what a month's end does.
    return (grid.to_series().dt.month_end() if is_monthly else grid.to_series()).to_numpy()


def _check_length(rows: Rows, clock: np.ndarray, freq: Any) -> None:
    """Before a range is asked for, by the size of the first step."""
    start, span = clock.min(), clock.max() - clock.min()
    if clock.dtype.kind != "M":
        step = freq
    elif rows.backend.is_polars():
        first = nw.get_native_namespace(rows.frame).Series(np.array([start]))
        step = first.dt.offset_by(freq).to_numpy()[0] - start
    else:
        step = np.diff(pd.date_range(start, periods=2, freq=freq).to_numpy())[0]
    if not step > 0 * step:
        raise ValueError(f"freq must be a positive step, got {freq!r}")
    if span / step > min(MOST_ROWS, max(10**6, _MOST_STEPS_PER_ROW * len(clock))):
        odd = np.abs(clock - np.sort(clock)[len(clock) // 2]).argmax()
        rows.refuse(
            odd, f"filling up to here takes {span / step:.3g} steps of {freq!r}; check both"
        )


def _as_times(rows: Rows, clock: np.ndarray, in_utc: bool) -> nw.Series:
    """Back in the type and zone of the frame's times."""
    given = rows.frame[rows.time_col]
    if not (zone := getattr(given.dtype, "time_zone", None)):
        return rows.column(rows.time_col, clock).cast(given.dtype)
    zone = zone if rows.backend.is_polars() else given.to_native().dt.tz
    times = pd.DatetimeIndex(clock).tz_localize(
        "UTC" if in_utc else zone,
        ambiguous=np.ones(len(clock), bool),
        nonexistent=pd.Timedelta("1h"),
    )
    if not rows.backend.is_polars():
        return nw.from_native(pd.Series(times.tz_convert(zone)), series_only=True)
    instants = rows.column(rows.time_col, times.tz_convert(None).to_numpy())
    return instants.dt.replace_time_zone("UTC").dt.convert_time_zone(zone)


def lay_out(rows: Rows, freq: Any, align_ends: bool) -> tuple[np.ndarray, np.ndarray, nw.Series]:
    """For each row of the result: the row that it comes from or -1, its series, and its time."""
    given = rows.frame[rows.time_col]
    in_utc = not given.dtype.is_integer() and counts_elapsed_time(freq, rows.backend)
    clock = _clock(given, in_utc)
    _refuse_strays(rows, clock)
    _check_length(rows, clock, freq)
    at_month_ends = clock.dtype.kind == "M" and pd.DatetimeIndex(clock).is_month_end.all()

    starts = np.searchsorted(rows.series, np.arange(rows.series[-1] + 1))
    steps, grids = np.full(len(clock), -1), list[np.ndarray]()
    while (waiting := starts[steps[starts] < 0]).size:
        first = int(waiting[clock[waiting].argmin()])
        if grids and align_ends:
            rows.refuse(first, "its steps fall between other series'; pass align_ends=False")
        grid = _range(clock[first], clock.max(), freq, rows, at_month_ends).astype(clock.dtype)
        found = pd.Index(grid).get_indexer(clock)
        if (found < 0).any() and getattr(given.dtype, "time_zone", None):
            # A time that a clock change skipped has been moved, in the data and on the grid.
            moved = _clock(_as_times(rows, grid, in_utc), in_utc)
            is_moved = np.flatnonzero(moved != grid)
            place = pd.Index(moved[is_moved]).get_indexer(clock)
            found = np.where((found < 0) & (place >= 0), np.append(is_moved, -1)[place], found)
        on_grid = ((found >= 0) | (np.arange(len(found)) == first))[starts] & (steps[starts] < 0)
        chosen = on_grid[rows.series]
        rows.refuse_any(chosen & (found < 0), f"the time is not on the grid of freq={freq!r}")
        steps[chosen] = found[chosen] + sum(map(len, grids))
        grids.append(grid)

    ends = steps.max() if align_ends else np.maximum.reduceat(steps, starts)
    lengths = ends - steps[starts] + 1
    if lengths.sum() > MOST_ROWS:
        raise ValueError(
            f"the result would have {lengths.sum():,} rows, and the limit is {MOST_ROWS:,}"
        )
    series = np.repeat(np.arange(len(starts)), lengths)
    shift = lengths.cumsum() - lengths - steps[starts]  # from a step to its row in the result
    source = np.full(len(series), -1)
    source[steps + shift[rows.series]] = np.arange(len(steps))
    times = _as_times(rows, np.concatenate(grids), in_utc)
    return source, series, times[np.arange(len(series)) - shift[series]]
