"""LightGBM through mlforecast: one recursive model for all series, with conformal intervals.

A backtest on the end of the training part chooses the differencing and sizes the intervals.
mlforecast's own intervals need several horizons of every series, which the short ones lack.
"""

import math
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.field.metrics import seasonal_scales
from benchmarks.field.tasks import QUANTILES, Case, Task, cases, drop_last, training_part

_BACKTEST_CASES, _TRAINING_ROWS = 200, 50_000
_TREES = {"objective": "l1", "n_estimators": 150, "learning_rate": 0.1, "n_jobs": 1, "verbose": -1}


def _seasonal_lags(task: Task) -> list[int]:
    """Seven seasons reach the same hour of last week."""
    return [task.season * k for k in (1, 2, 3, 7)]


def _fit(task: Task, train: pd.DataFrame, differences: list[int], trees: dict[str, Any]) -> Any:
    from lightgbm import LGBMRegressor
    from mlforecast import MLForecast
    from mlforecast.lag_transforms import RollingMean, SeasonalRollingMean
    from mlforecast.target_transforms import Differences

    model = MLForecast(
        {"point": LGBMRegressor(**trees)},
        freq=task.freq,
        lags=sorted({*range(1, 8), *_seasonal_lags(task), task.lookback}),
        lag_transforms={
            1: [RollingMean(size, 1) for size in sorted({4, task.season, task.lookback} - {1})],
        }
        | ({task.season: [SeasonalRollingMean(task.season, 7, 1)]} if task.season > 1 else {}),
        date_features=["hour", "dayofweek", "dayofyear"],
        target_transforms=[Differences(differences)] if differences else None,
    )
    series = train["unique_id"].nunique()
    recent = train.groupby("unique_id").tail(max(_TRAINING_ROWS // series, 2 * task.lookback))
    return model.fit(recent, static_features=[], dropna=False)


def _predict(model: Any, task: Task, found: list[Case]) -> np.ndarray:
    """Each case is passed as a series of its own."""

    def numbered(parts: list[pd.DataFrame]) -> pd.DataFrame:
        numbers = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
        return pd.concat(parts, ignore_index=True).assign(unique_id=numbers)

    reach = max(task.lookback, *_seasonal_lags(task)) + task.season + 7
    histories = numbered([case.history.iloc[-reach:] for case in found])
    future = numbered([case.ahead for case in found]).drop(columns="y") if task.future else None
    forecasts = model.predict(task.h, new_df=histories, X_df=future)
    return forecasts["point"].to_numpy().reshape(-1, task.h)


def _backtest(task: Task, train: pd.DataFrame) -> tuple[pd.DataFrame, list[Case]]:
    """What to fit on, and cases that follow it."""
    lengths = train.groupby("unique_id")["y"].transform("size")
    cutoffs = math.ceil(_BACKTEST_CASES / train["unique_id"].nunique())
    held_out = max(task.h, min(task.h * cutoffs, int(lengths.median()) // 4))
    usable = train[lengths > held_out + task.season + 1]
    steps = np.unique(np.linspace(task.h, held_out, cutoffs, dtype=int)).tolist()
    return drop_last(usable, held_out), cases(task, usable, steps)


def lightgbm(task: Task, frame: pd.DataFrame, **overrides: Any) -> np.ndarray:
    trees = _TREES | overrides
    history = training_part(task, frame).groupby("unique_id")["y"]
    mean, spread, positive = history.mean(), history.std().replace(0, 1), history.min() >= 0
    ids = frame["unique_id"]
    frame = frame.assign(y=(frame["y"] - ids.map(mean)) / ids.map(spread))
    train = training_part(task, frame)
    earlier, held_out = _backtest(task, train)
    truth = np.stack([case.ahead["y"] for case in held_out])
    scales = seasonal_scales(held_out, task.season)

    def errors(differences: list[int]) -> np.ndarray:
        forecasts = _predict(_fit(task, earlier, differences, trees), task, held_out)
        return np.abs(forecasts - truth)[scales > 0] / scales[scales > 0, None]

    choices = [[], *([lag] for lag in sorted({1, task.season}))]
    differences, found = min(((x, errors(x)) for x in choices), key=lambda pair: pair[1].mean())
    centred = np.array(QUANTILES) - 0.5
    offsets = np.sign(centred) * np.quantile(found, 2 * np.abs(centred), axis=0).T

    tested = cases(task, frame)
    points = _predict(_fit(task, train, differences, trees), task, tested)
    scaled = points[..., None] + seasonal_scales(tested, task.season)[:, None, None] * offsets
    mean, spread, positive = (
        x.to_numpy().repeat(task.windows)[:, None, None] for x in (mean, spread, positive)
    )
    return np.maximum(scaled * spread + mean, np.where(positive, 0, -np.inf))
