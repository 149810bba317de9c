"""Measuring the known signs of a bad fit. docs/insight.md lists them."""

import math

import numpy as np
import pandas as pd
import torch

from koss_plugins.adapters.standalone import Fitted, History
from koss_plugins.insight.trials import Trials, run_trials
from koss_plugins.layers.normalisation import standardise
from koss_plugins.layers.periods import autocorrelation, find_periods
from koss_plugins.networks.validation import check_integer

_MOST_HISTORIES = 256
_LONGEST_PERIOD = 4096
_BEHIND = "Copying earlier values does better. Check the periods, and give it a longer lookback."


def _phase(found: Trials) -> tuple[float, int]:
    """The share of the error that moving the forecast in time removes, and the move."""
    horizon = found.actual.shape[1]
    reach = min(horizon // 4, 24)
    if not reach:
        return math.nan, 0
    middle = found.actual[:, reach:-reach]
    errors = {
        late: float(
            (found.forecast[:, reach + late :][:, : middle.shape[1]] - middle).abs().nanmean()
        )
        for late in range(-reach, reach + 1)
    }
    best = min(errors, key=errors.__getitem__)
    return 1 - errors[best] / max(errors[0], 1e-9), best


def _instability(losses: list[float]) -> float:
    """How far the loss climbs above its start, in spreads of the batch noise there."""
    block = max(5, len(losses) // 20)
    if len(losses) < 4 * block:
        return math.nan
    level = pd.Series(losses).rolling(block).median().dropna()
    noise = np.median(np.abs(np.diff(losses[-4 * block :])))
    return float(
        (level - np.minimum(level.cummin(), np.median(losses[:3]))).max() / max(noise, 1e-30)
    )


def _unused_period(histories: list[History], found: Trials, held_out: int) -> tuple[float, int]:
    """Where the forecast goes flat: how much less a seasonal copy errs, and the season's length."""
    third = max(2, found.actual.shape[1] // 3)
    late = found._replace(actual=found.actual[:, -third:], forecast=found.forecast[:, -third:])
    moves = [float(x.diff().abs().nanmean()) for x in (late.forecast, late.actual)]
    if found.actual.shape[1] < 3:
        return math.nan, 0
    steps = min(4 * _LONGEST_PERIOD, max(len(history.times) for history in histories))
    y = torch.cat([h.inputs.y[:, -steps:] for h in histories if len(h.times) >= steps])
    periods = find_periods(autocorrelation(y, ~y.isnan()), steps // 3, 4)
    if not periods or moves[0] > moves[1] / 2:
        return 0.0, 0
    z = torch.where(y.isnan(), torch.nan, standardise(y, ~y.isnan()).values)
    errors = {p: float((z[:, p:] - z[:, :-p])[:, -held_out:].abs().nanmean()) for p in periods}
    least = min(errors.values())
    period = min(p for p, error in errors.items() if error <= 1.1 * least)
    return 1 - least / max(late.error(late.forecast), 1e-9), period


def _skill(judged: Trials, period: int, is_unseen: bool) -> pd.DataFrame:
    """What a planner would check by hand. Each row says it in words too."""
    naive = "seasonal naive" if period > 1 else "the last value"
    rows = [
        (f"coverage of {level:.0%}", share, level, f"The {level:.0%} interval covers {share:.0%}.")
        for level, share in judged.coverages().items()
    ]
    for measure, other, name in (
        ("gain over seasonal naive", judged.naive, naive),
        ("gain over the untrained start", judged.start, "the untrained start"),
    ):
        gain = judged.gain_over(other)
        finding = (
            f"The error is {abs(gain):.0%} {'below' if gain >= 0 else 'above'} that of {name}."
        )
        rows.append((measure, gain, 0.0, "" if math.isnan(gain) else finding))
    table = pd.DataFrame(rows, columns=["measure", "value", "benchmark", "finding"])
    return table.assign(forecasts=len(judged.actual), unseen=is_unseen)


def _miscoverage(judged: Trials) -> tuple[float, str]:
    """How far the worst interval's coverage lies below its level."""
    coverages = judged.coverages()
    if not coverages:
        return math.nan, ""
    level = max(coverages, key=lambda level: level - coverages[level])
    return level - coverages[level], (
        f"The {level:.0%} interval covers {coverages[level]:.0%}. Fit on the newest data, or on "
        "more series, and until then take a wider interval."
    )


def diagnose(histories: list[History], fitted: Fitted, held_out: int) -> dict[str, pd.DataFrame]:
    """The tables "skill" and "diagnosis". A measure is NaN where the data can't tell."""
    check_integer("held_out", held_out, 0)
    histories = histories[:: -(-len(histories) // _MOST_HISTORIES)]
    judged = run_trials(histories, lambda steps: (steps - held_out, steps))
    if not (is_unseen := len(judged.actual) > 0):
        judged = run_trials(histories, lambda steps: (0, steps - held_out))

    shifted, late = _phase(judged)
    timing = (
        f"The forecast is {abs(late)} steps {'late' if late > 0 else 'early'}: the cycle has "
        "changed. Fit on recent data, with refit=True or retrain=True in a backtest."
    )
    flat, period = _unused_period(histories, judged, held_out)
    lookback = f"Raise {fitted.lookback_argument} to {4 * period}, four of the data's periods."
    if histories[0].model.lookback is None:
        lookback = f"Set periods=[{period}], which the data repeats with."
    shortfall, widening = _miscoverage(judged)
    harm = -judged.gain_over(judged.start) if is_unseen else math.nan
    rows = [
        ("narrow intervals", shortfall, 0.15, widening),
        ("behind seasonal naive", -judged.gain_over(judged.naive), 0.05, _BEHIND),
        ("overfitting", harm, 0.05, "Lower max_steps, or stop early on a validation part."),
        ("phase shift", shifted, 0.15, timing),
        ("flat forecast", flat, 0.1, lookback),
        ("unstable loss", _instability(fitted.train_losses), 6, "Lower learning_rate tenfold."),
    ]
    table = pd.DataFrame(rows, columns=["sign", "measure", "limit", "advice"])
    table.insert(3, "found", table["measure"] > table["limit"])
    first_period = (*histories[0].model.network.periods.values, 1)[0]
    return {
        "skill": _skill(judged, first_period, is_unseen),
        "diagnosis": table.assign(advice=table["advice"].where(table["found"], "")),
    }
