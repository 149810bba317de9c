"""Tables that print as words, and each have a plot."""

import html
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from koss_plugins.insight.plots import PLOTS
from koss_plugins.insight.summaries import SUMMARIES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ROWS_SHOWN = 10


def known_series(series: Any, names: Sequence[Any]) -> set[Any]:
    """One name, several, or with None all of `names`."""
    present = set(names)
    if series is None:
        return present
    asked = [series] if isinstance(series, str | int) else list(series)
    if unknown := [name for name in asked if name not in present]:
        raise ValueError(f"there are no series {unknown}; some that there are: {list(names)[:5]}")
    if not asked:
        raise ValueError("series must name at least one series")
    return set(asked)


class Insight(dict[str, pd.DataFrame]):
    """pandas tables by name. It prints as a summary in words, and a notebook shows its tables."""

    def plot(self, name: str, series: Sequence[Any] | None = None) -> "Figure":
        """Draw one table as a Matplotlib figure.

        Args:
            name: The table's name.
            series: The series to draw. None is all, or the first few where each has a panel.
        """
        if name not in self:
            raise KeyError(f"there is no table {name!r}; there are {list(self)}")
        table = self[name]
        for column in table.columns.intersection(["series", "source"]):
            table = table[table[column].isin(known_series(series, table[column].unique()))]
        return PLOTS[name](table)

    def _summaries(self) -> dict[str, str]:
        return {name: SUMMARIES[name](x) if name in SUMMARIES else "" for name, x in self.items()}

    def __repr__(self) -> str:
        found = (f"{name}: {text}" for name, text in self._summaries().items() if text)
        lines = (textwrap.fill(line, 100, subsequent_indent="  ") for line in found)
        return "\n".join([*lines, f"Tables: {', '.join(self)}"])

    def _repr_html_(self) -> str:
        return "".join(
            f"<h4>{html.escape(name)}</h4><p>{html.escape(text)}</p>"
            + self[name].to_html(max_rows=_ROWS_SHOWN, index=False, float_format="{:.4g}".format)
            for name, text in self._summaries().items()
        )
