"""A plot for each table."""

import textwrap
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.cluster import hierarchy

from koss_plugins._figures import literal, new_figure
from koss_plugins.insight.summaries import distrusted, errors_by_third

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_PANELS = 3
_MOST_LABELS = 40
_MOST_POINTS = 1000
_MOST_LINES = 8


def _label(axis: Any, names: Any) -> None:
    """Every name, or as many as can be read."""
    at = range(0, len(names), -(-len(names) // _MOST_LABELS))
    axis.set_ticks(at, [literal(names[i]) for i in at], fontsize=8)


def _short_dates(axes: Any, times: pd.Series) -> None:
    if pd.api.types.is_datetime64_any_dtype(times):
        from matplotlib.dates import ConciseDateFormatter

        locator = axes.xaxis.get_major_locator()
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator, tz=times.dt.tz))


def _first_series(table: pd.DataFrame) -> dict[Any, pd.DataFrame]:
    names = table["series"].unique()[:_MOST_PANELS]
    return {name: table[table["series"] == name] for name in names}


def _finished(figure: "Figure", legend: Any, table: pd.DataFrame) -> "Figure":
    """With the legend of the axes `legend`, and a note on the series that were left out."""
    figure.legend(*legend.get_legend_handles_labels(), loc="outside upper right", ncols=7)
    if (count := table["series"].nunique()) > _MOST_PANELS:
        figure.supxlabel(f"{_MOST_PANELS} of {count:,} series; pick others with series=", size=9)
    return figure


def _mark_distrusted(axes: Any, rows: pd.DataFrame) -> None:
    marked = distrusted(rows)
    axes.plot(marked["time"], marked["observed"], "o", mfc="none", color="C3", label="distrusted")


def _fan(table: pd.DataFrame) -> "Figure":
    shown = _first_series(table)
    figure = new_figure(10, 0.6 + 2.8 * len(shown))
    grid = figure.subplots(len(shown), squeeze=False)[:, 0]
    levels = sorted(float(name[1:]) for name in table.filter(regex="^q"))
    for (name, rows), axes in zip(shown.items(), grid, strict=True):
        coming = rows[rows["forecast"].notna()]
        axes.plot(rows["time"], rows["observed"], ".-", color="0.3", ms=3, lw=1, label="observed")
        _mark_distrusted(axes, rows)
        axes.plot(coming["time"], coming["forecast"], ".-", color="C0", ms=3, label="forecast")
        for at in range(bands := len(levels) // 2):
            low, high = levels[at], levels[-1 - at]
            band = coming["time"], coming[f"q{low:g}"], coming[f"q{high:g}"]
            axes.fill_between(*band, color=_blue((1 + at) / (1 + bands)), label=f"{high - low:.0%}")
        axes.set_title(literal(name), loc="left")
        _short_dates(axes, rows["time"])
    return _finished(figure, grid[0], table)


def _blue(depth: float) -> tuple[float, float, float]:
    return 1 - 0.6 * depth, 1 - 0.35 * depth, 1 - 0.15 * depth


def _parts(table: pd.DataFrame) -> "Figure":
    """The parts of a series share one scale, so that their sizes can be compared."""
    shown, moves = _first_series(table), table.columns.drop(["series", "time", "forecast", "level"])
    largest = table[moves].abs().mean().drop("other").nlargest(_MOST_LINES).index
    moves, rest = moves[moves.isin(largest)], moves[~moves.isin(largest)]
    figure = new_figure(max(7, 4.2 * len(shown)), 3.6 + 1.1 * len(moves))
    sizes = {"height_ratios": [2, *[1] * (1 + len(moves))], "sharex": "col", "squeeze": False}
    grid = figure.subplots(2 + len(moves), len(shown), **sizes)  # type: ignore[call-overload]
    for (name, rows), (top, *below) in zip(shown.items(), grid.T, strict=True):
        top.plot(rows["time"], rows["forecast"], ".-", markersize=3, label="forecast")
        top.plot(rows["time"], rows["level"], "--", color="0.4", label="level")
        top.set_title(literal(name), loc="left")
        columns = {**rows[moves], "other": rows[rest].sum(axis=1)}
        for (part, values), axes in zip(columns.items(), below, strict=True):
            axes.axhline(0, color="0.7", linewidth=0.8)
            axes.plot(rows["time"], values, ".-", color="C1", markersize=3)
            axes.set_title(literal(part), loc="left", size=9, pad=3)
            if axes is not below[0]:
                axes.sharey(below[0])
        _short_dates(below[-1], rows["time"])
    return _finished(figure, grid[0, 0], table)


def _filter(table: pd.DataFrame) -> "Figure":
    shown = _first_series(table)
    figure = new_figure(10, 0.3 + 3.6 * len(shown))
    grid = figure.subplots(2 * len(shown), height_ratios=[2.2, 1] * len(shown)).reshape(-1, 2)
    for (name, every), (top, bottom) in zip(shown.items(), grid, strict=True):
        rows = every.tail(_MOST_POINTS)
        top.plot(rows["time"], rows["observed"], ".", color="0.55", markersize=4, label="observed")
        top.plot(rows["time"], rows["filtered"], linewidth=1.2, label="filtered")
        _mark_distrusted(top, rows)
        gaps = {"where": rows["observed"].isna(), "transform": top.get_xaxis_transform()}
        top.fill_between(rows["time"], 0, 1, **gaps, color="C1", alpha=0.15, lw=0, label="missing")
        top.set_title(literal(name), loc="left")
        top.tick_params(labelbottom=False)
        bottom.sharex(top)
        bottom.plot(rows["time"], rows["innovation"], color="0.55", linewidth=0.8)
        bottom.set_ylabel("innovation", color="0.4")
        gain = bottom.twinx()
        gain.plot(rows["time"], rows["gain"], color="C2", linewidth=1)
        gain.set_ylabel("gain", color="C2")
        gain.set_ylim(-0.05, 1.05)
        _short_dates(bottom, rows["time"])
    return _finished(figure, grid[0, 0], table)


def _spectrum(table: pd.DataFrame) -> "Figure":
    figure = new_figure(8, 3.8)
    power = figure.subplots()
    band = power.twinx()
    power.loglog(table["period"], table["power"].clip(lower=1e-8), color="0.3")
    power.set(xlabel="period, in time steps", ylabel="share of the data's power")
    band.fill_between(table["period"], table["pass_band"], alpha=0.25)
    band.set(ylim=(0, 1.05), ylabel="the derivative's pass band, shaded")
    return figure


def _heat_map(matrix: pd.DataFrame, x: str, y: str, width: float = 8) -> "Figure":
    figure = new_figure(width, min(7.5, 2.2 + 0.25 * len(matrix)))
    axes = figure.subplots()
    # A few large weights would leave the rest one colour.
    top = np.nanquantile(matrix, 0.995) if matrix.size > 1000 else None
    image = axes.imshow(matrix, aspect="auto", interpolation="nearest", vmin=0, vmax=top)
    _label(axes.xaxis, matrix.columns)
    _label(axes.yaxis, matrix.index)
    axes.tick_params("x", labelrotation=90)
    axes.set(xlabel=x, ylabel=y)
    figure.colorbar(image, label="weight")
    return figure


def _alike_together(matrix: pd.DataFrame) -> pd.Index:
    """The rows in their order, or where they are too many to label, with like ones adjacent."""
    if len(matrix) <= _MOST_LABELS:
        return matrix.index
    return matrix.index[hierarchy.leaves_list(hierarchy.linkage(matrix.fillna(0), "ward"))]


def _pivot(table: pd.DataFrame, rows: str, columns: str, combine: str = "mean") -> pd.DataFrame:
    return table.pivot_table("weight", rows, columns, combine, sort=False)


def _correlation(table: pd.DataFrame) -> "Figure":
    matrix = _pivot(table, "series", "source")
    order = _alike_together(matrix)
    return _heat_map(matrix.loc[order, order], "listens to", "series", 8.5)


def _lag_weights(table: pd.DataFrame) -> "Figure":
    matrix = _pivot(table, "series", "lag", "sum").sort_index(axis=1)
    return _heat_map(matrix.loc[_alike_together(matrix)], "lag, in time steps", "series")


def _lines(by_time: pd.DataFrame, title: str, what: str) -> "Figure":
    figure = new_figure(9, 3.8)
    axes = figure.subplots()
    heaviest = by_time.mean().nlargest(_MOST_LINES).index
    # Weights swing with the phase of each window, which would hide their drift.
    smoothed = by_time[heaviest].rolling(1 + len(by_time) // 10, min_periods=1, center=True).mean()
    lines = axes.plot(by_time.index, smoothed)
    # Given as a list, a name that starts with an underscore is still shown.
    figure.legend(lines, list(map(literal, heaviest)), title=title, loc="outside right upper")
    axes.set(ylabel=f"{what}, smoothed", ylim=(0, None))
    if len(heaviest) < by_time.shape[1]:
        axes.set_title(f"the {len(heaviest)} heaviest of {by_time.shape[1]}", loc="left", size=9)
    _short_dates(axes, by_time.index.to_series())
    return figure


def _correlation_over_time(table: pd.DataFrame) -> "Figure":
    return _lines(_pivot(table, "time", "source").sort_index(), "source", "mean weight given to it")


def _lag_weights_over_time(table: pd.DataFrame) -> "Figure":
    by_time = _pivot(table, "time", "lag").sort_index() * table["signal"].nunique()
    return _lines(by_time, "lag", "mean weight")


def _horizon(table: pd.DataFrame) -> "Figure":
    errors = errors_by_third(table)
    figure = new_figure(7, 3.6)
    axes, width = figure.subplots(), 0.8 / errors.shape[1]
    at = np.arange(len(errors))
    bars: list[Any] = [
        axes.bar(at + i * width, errors[name], width) for i, name in enumerate(errors)
    ]
    for group in bars:
        axes.bar_label(group, fmt="%.3g", fontsize=8)
    axes.set_xticks(at + 0.4 - width / 2, list(errors.index))
    axes.set(xlabel="third of the horizon", ylabel="mean absolute error")
    figure.legend(bars, list(map(literal, errors.columns)), loc="outside right upper")
    return figure


def _skill(table: pd.DataFrame) -> "Figure":
    figure = new_figure(9, 1.4 + 0.45 * len(table))
    axes = figure.subplots()
    axes.barh(table["measure"], table["value"].clip(-1, 1).fillna(0), color=_blue(0.7))
    axes.plot(table["benchmark"], table["measure"], "k|", markersize=22, markeredgewidth=2)
    findings = axes.secondary_yaxis("right")
    findings.set_ticks(range(len(table)), table["finding"].replace("", "not measured"), size=9)
    axes.xaxis.set_major_formatter("{x:.0%}")
    axes.set(xlim=(min(0, table["value"].clip(-1).min()) - 0.05, 1), xlabel="| marks the benchmark")
    axes.invert_yaxis()
    return figure


def _diagnosis(table: pd.DataFrame) -> "Figure":
    figure = new_figure(9, 1 + 0.5 * len(table))
    axes = figure.subplots()
    sizes = (table["measure"] / table["limit"]).clip(0, 2).fillna(0)
    bars = axes.barh(table["sign"], sizes, color=np.where(table["found"], "C3", "0.7"))
    measures = table["measure"].map("{:.2f}".format) + table["limit"].map(", limit {:g}".format)
    notes = table["advice"].where(table["found"], "fine: " + measures)
    notes = notes.where(table["measure"].notna(), "not measured")
    axes.bar_label(bars, [textwrap.fill(note, 55) for note in notes], padding=6, fontsize=8)
    axes.axvline(1, color="k", linewidth=0.8)
    axes.set_xticks([0, 1, 2], ["0", "limit", "twice or more"])
    axes.set_xlim(0, 4)
    axes.invert_yaxis()
    return figure


PLOTS: dict[str, Callable[[pd.DataFrame], "Figure"]] = {
    "parts": _parts,
    "fan": _fan,
    "skill": _skill,
    "filter": _filter,
    "spectrum": _spectrum,
    "correlation": _correlation,
    "correlation_over_time": _correlation_over_time,
    "lag_weights": _lag_weights,
    "lag_weights_over_time": _lag_weights_over_time,
    "horizon": _horizon,
    "diagnosis": _diagnosis,
}
