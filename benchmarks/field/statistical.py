"""StatsForecast's models, one for each series. They take no covariates."""

from typing import Any

import numpy as np
import pandas as pd

from benchmarks.field.tasks import Task, cases

_LEVELS = [20, 40, 60, 80]


def _histories(task: Task, frame: pd.DataFrame) -> list[np.ndarray]:
    """Only recent values size the intervals. 672 steps are four weeks of hours."""
    context = 672 if task.season >= 24 else 500
    return [case.history["y"].to_numpy()[-context:] for case in cases(task, frame)]


def _quantiles(forecast: dict[str, Any]) -> np.ndarray:
    names = [*(f"lo-{x}" for x in reversed(_LEVELS)), "mean", *(f"hi-{x}" for x in _LEVELS)]
    return np.stack([forecast[name] for name in names], axis=1)


def seasonal_naive(task: Task, frame: pd.DataFrame) -> np.ndarray:
    from statsforecast.models import SeasonalNaive

    model, histories = SeasonalNaive(task.season), _histories(task, frame)
    return np.stack([_quantiles(model.forecast(y, task.h, level=_LEVELS)) for y in histories])


def auto_ets(task: Task, frame: pd.DataFrame) -> np.ndarray:
    """Fitted afresh for each window, as its starting states belong to one stretch of history."""
    from statsforecast.models import AutoETS

    # It estimates a starting value for each step of the season, which is too slow for long ones.
    season = task.season if task.season <= 48 else 1

    def forecast(y: np.ndarray) -> np.ndarray:
        found = _quantiles(AutoETS(season).forecast(y, task.h, level=_LEVELS))
        if np.ptp(found) <= 10 * np.abs(y).max():
            return found
        # The intervals of multiplicative errors can explode, and a user would see that.
        return _quantiles(AutoETS(season, model="AZZ").forecast(y, task.h, level=_LEVELS))

    return np.stack([forecast(y) for y in _histories(task, frame)])
