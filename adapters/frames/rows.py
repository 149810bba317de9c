"""The user's rows, sorted and parsed, with errors that point at one of them."""

import re
from typing import Any, NoReturn

import narwhals as nw
import numpy as np
import pandas as pd
from utilsforecast.validation import validate_format, validate_freq

_OFFSET = r"(?<=\d)\s?(?:Z|[+-]\d\d(?::?\d\d)?)$"
_BLANKS = ("", "na", "n/a", "nan", "null", "none", "#n/a", "-")
_TRUTHS = {"true": "1", "false": "0"}


def is_missing(column: nw.Series) -> np.ndarray:
    missing = column.is_null().to_numpy()
    return missing | np.isnan(column.to_numpy()) if column.dtype.is_float() else missing


def is_text(column: nw.Series) -> bool:
    return column.dtype in (nw.String, nw.Object)


def counts_elapsed_time(freq: Any, backend: nw.Implementation) -> bool:
    """Whether a step is a fixed time, as an hour is. Days and longer go by the local clock."""
    if backend.is_polars():
        return bool(re.fullmatch(r"(\d+(ns|us|ms|s|m|h))+", str(freq)))
    offset = pd.tseries.frequencies.to_offset(freq)
    return isinstance(offset, pd.offsets.Tick) and not isinstance(offset, pd.offsets.Day)


class Rows:
    def __init__(self, df: Any, freq: Any, id_col: str, time_col: str) -> None:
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
            self.refuse_any(is_missing(self.frame[name]), f"{name!r} is missing")
        if is_text(self.frame[time_col]):
            self._parse_times(freq)
        validate_format(self.frame.to_native(), id_col, time_col, None)
        validate_freq(self.frame[time_col].to_native(), freq)
        self.frame = nw.maybe_reset_index(self.frame.sort(id_col, time_col))
        self.series = self.frame[id_col].is_first_distinct().to_numpy().cumsum() - 1
        times = self.frame[time_col]
        repeated = (np.diff(self.series) == 0) & (times == times.shift(1))[1:].to_numpy()
        self.refuse_any(
            np.append(False, repeated), "the time is repeated; drop or combine such rows"
        )

    def _parse_times(self, freq: Any) -> None:
        """Times with offsets are instants for a fixed step, and otherwise readings of the clock."""
        codes, cells = pd.factorize(self.frame[self.time_col].to_numpy())
        text = pd.Series(cells).astype(str).str.strip()
        clock = text.where(~text.str.contains(":"), text.str.replace(_OFFSET, "", regex=True))
        times = pd.to_datetime(clock, format="ISO8601", errors="coerce")
        self.refuse_any(
            times.isna().to_numpy()[codes],
            "the time is not in year-month-day order, and could be misread; parse the column first",
        )
        has_offset = (clock != text).to_numpy()
        are_instants = has_offset.any() and counts_elapsed_time(freq, self.backend)
        if are_instants:
            self.refuse_any(~has_offset[codes], "the time has no offset from UTC, but others have")
            times = pd.to_datetime(text, format="ISO8601", utc=True).dt.tz_localize(None)
        column = self.column(self.time_col, times.to_numpy("M8[us]")[codes])
        column = column.dt.replace_time_zone("UTC") if are_instants else column
        self.frame = self.frame.with_columns(column)

    def refuse(self, row: int, cause: str) -> NoReturn:
        name, time = (self.frame[column][int(row)] for column in (self.id_col, self.time_col))
        name = repr(name) if isinstance(name, str) else name
        raise ValueError(f"series {name} at {time}: {cause}")

    def refuse_any(self, bad: np.ndarray, cause: str) -> None:
        if bad.any():
            self.refuse(int(bad.argmax()), cause)

    def _parsed(self, name: str) -> tuple[np.ndarray, np.ndarray, pd.Series]:
        """A column as numbers, where it holds something else, and its distinct texts."""
        cells = pd.Series(self.frame[name].to_numpy(), dtype=object)
        codes, texts = pd.factorize(cells.astype(str).where(cells.notna(), ""))
        texts = pd.Series(texts).str.strip().str.lower()
        values = pd.to_numeric(texts.replace(_TRUTHS), errors="coerce").to_numpy(float)
        is_other = np.isnan(values) & ~texts.isin(_BLANKS).to_numpy()
        return values[codes], is_other[codes], texts

    def numbers(self, name: str) -> np.ndarray:
        """With NaN for a blank."""
        column = self.frame[name]
        if column.dtype.is_numeric():
            return column.cast(nw.Float64).to_numpy()
        values, is_other, _ = self._parsed(name)
        if is_other.any():
            row = int(is_other.argmax())
            self.refuse(row, f"{name!r} holds {column[row]!r}, not a number")
        return values

    def covariate(self, name: str) -> nw.Series:
        """Text becomes numbers if all of it reads as such. Codes like 007 stay text."""
        column = self.frame[name]
        if is_text(column) or (column.dtype == nw.Boolean and column.null_count()):
            values, is_other, texts = self._parsed(name)
            if not (
                is_other.any() or texts.str.match(r"0\d").any() or texts.isin(("na", "none")).all()
            ):
                return self.column(name, values)
        return (
            self.column(name, np.full(len(column), np.nan)) if is_missing(column).all() else column
        )

    def column(self, name: str, values: nw.Series | np.ndarray) -> nw.Series:
        if isinstance(values, nw.Series):
            return nw.maybe_reset_index(values).alias(name)
        return nw.new_series(name, values, backend=self.backend)
