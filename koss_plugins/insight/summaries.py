"""What each table comes to, in a sentence or two."""

from collections.abc import Callable

import pandas as pd

DISTRUSTED = 0.5  # a gain below this
_MOST_NAMED = 3


def distrusted(table: pd.DataFrame) -> pd.DataFrame:
    return table[(table["gain"] < DISTRUSTED) & table["observed"].notna()]


def _number(x: float) -> str:
    return f"{x:,.0f}" if 100 <= abs(x) < 1e12 else f"{x:.3g}"


def _trust(table: pd.DataFrame) -> str:
    doubted = distrusted(table)
    text = f"The model distrusted {len(doubted):,} of {table['observed'].count():,} observed values"
    if doubted.empty:
        return f"{text}."
    least = doubted.loc[doubted["gain"].idxmin()]
    return f"{text}, most of all {least['series']} at {least['time']}."


def _spectrum(table: pd.DataFrame) -> str:
    power = table["power"]
    peaks = power[(power > power.shift()) & (power > power.shift(-1, fill_value=0))]  # not a trend
    if peaks.empty:
        return "No cycle stands out in the data."
    period = table["period"][peaks.idxmax()]
    return f"The data's strongest swing has a period of about {period:.0f} steps."


def _correlation(table: pd.DataFrame) -> str:
    others = table[table["series"] != table["source"]]
    if others.empty:
        return "There is one series, so it listens only to itself."
    heard = others.groupby("source")["weight"].mean()
    return f"The others listen most to {heard.idxmax()}, with a weight of {heard.max():.2f}."


def _lag_weights(table: pd.DataFrame) -> str:
    heaviest = table.groupby("lag")["weight"].sum().nlargest(_MOST_NAMED).index
    return f"The lags with the most weight are {', '.join(map(str, heaviest))}."


def errors_by_third(table: pd.DataFrame) -> pd.DataFrame:
    """The MAE over all series, with a column for each model."""
    totals = table.assign(total=table["mae"] * table["count"])
    sums = totals.groupby(["third", "model"], observed=True)[["total", "count"]].sum()
    return (sums["total"] / sums["count"]).unstack()


def _horizon(table: pd.DataFrame) -> str:
    found = (f"{k} {', '.join(map(_number, x))}" for k, x in errors_by_third(table).items())
    return f"The mean absolute error by third of the horizon is: {'; '.join(found)}."


def _parts(table: pd.DataFrame) -> str:
    sizes = table.drop(columns=["series", "time"]).abs().mean()
    moves = sizes.drop(["forecast", "level"]).sort_values(ascending=False)
    return (
        f"The mean forecast is {_number(table['forecast'].mean())}, from a level of "
        f"{_number(table['level'].mean())}. The mean size of each part is: "
        f"{', '.join(f'{name} {_number(size)}' for name, size in moves.items())}."
    )


def _skill(table: pd.DataFrame) -> str:
    count = table["forecasts"].max()
    if not count:
        return "The data is too short to judge a forecast by."
    basis = "steps that the model was not trained on"
    if not table["unseen"].all():
        basis = "steps that the model was trained on, which flatters it; give held_out= for others"
    return " ".join([*table["finding"], f"That is over {count:,} forecasts of {basis}."])


def _diagnosis(table: pd.DataFrame) -> str:
    found = table[table["found"]]
    advice = (f"{x.sign.capitalize()}. {x.advice}" for x in found.itertuples())
    measured = table["measure"].count()
    return (
        " ".join(advice) or f"None of the {measured} signs of a bad fit that were measured shows."
    )


SUMMARIES: dict[str, Callable[[pd.DataFrame], str]] = {
    "filter": _trust,
    "spectrum": _spectrum,
    "correlation": _correlation,
    "lag_weights": _lag_weights,
    "horizon": _horizon,
    "parts": _parts,
    "fan": _trust,
    "skill": _skill,
    "diagnosis": _diagnosis,
}
