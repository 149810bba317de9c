"""What the blanks of a column stand for. No value comes from another series or a later time."""

from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from koss_plugins.adapters.frames.rows import is_missing, is_text

_PREVIOUS = "previous"


def _rule(column: nw.Series, is_blank: np.ndarray, share_blank: float) -> Any:
    """`share_blank` counts the given rows that follow a series' first value."""
    values = column.filter(~is_blank).to_numpy()
    if not column.dtype.is_numeric():  # a name that is there only now and then marks events
        return (
            ""
            if share_blank > 0.5 or (share_blank and len({*map(str, values)}) == 1)
            else _PREVIOUS
        )
    is_flag = np.isin(values, (0, 1)).all()
    if is_flag and (is_blank.any() or not values.all()):
        return 0
    if share_blank > 0.5:
        raise ValueError(
            f"column {column.name!r} is mostly blank, which could mean 0 or unchanged. Say which, "
            f"with fill={{{column.name!r}: 0}} or fill={{{column.name!r}: {_PREVIOUS!r}}}, or drop "
            "the column"
        )
    return _PREVIOUS


def filled(
    column: nw.Series, source: np.ndarray, series: np.ndarray, rule: Any, is_future: bool
) -> tuple[nw.Series, np.ndarray]:
    """The column on the grid, whose rows come from `source` or are -1, and where it was blank.

    In a frame of the future everything is known at once, so a series' first value may stand in for
    earlier ones.
    """
    is_blank = is_missing(column)
    is_known = (source >= 0) & ~is_blank[source]
    if is_known.all():
        return column[source], ~is_known
    previous = pd.Series(source).where(is_known).groupby(series).ffill()
    if rule is None:
        counted = (source >= 0) & previous.notna().to_numpy()
        rule = _rule(column, is_blank, (counted & ~is_known).sum() / max(1, counted.sum()))
    rows, default = pd.Series(source).where(is_known), rule
    if rule == _PREVIOUS:
        rows = previous.groupby(series).bfill() if is_future else previous
        default = 0 if column.dtype.is_numeric() else ""
    found, is_open = nw.maybe_reset_index(column[rows.fillna(0).to_numpy(int)]), rows.isna()
    if not is_open.any():
        return found, ~is_known
    is_category = column.dtype in (nw.Categorical, nw.Enum)
    if column.dtype.is_numeric() or column.dtype == nw.Boolean:
        values = np.where(is_open, float(default or 0), found.cast(nw.Float64).to_numpy())
    elif is_category or is_text(column):
        values = np.where(is_open, default, found.to_numpy().astype(object))
    else:  # such as dates, which no model reads
        is_kept = nw.new_series("", ~is_open.to_numpy(), backend=column.implementation)
        return found.zip_with(is_kept, found.shift(len(found))), ~is_known
    made = nw.new_series(column.name, values.tolist(), backend=column.implementation)
    return made.cast(nw.Categorical) if is_category else made, ~is_known
