"""The contestants that run through NeuralForecast."""

import inspect
from typing import Any

import numpy as np
import pandas as pd
from neuralforecast import NeuralForecast
from neuralforecast.losses.pytorch import MQLoss
from neuralforecast.models import NHITS

import koss_plugins
from benchmarks.field.tasks import QUANTILES, Task, training_part
from benchmarks.models import QUIET, build_ours


def _settings(model: type, task: Task, frame: pd.DataFrame, seed: int) -> dict[str, Any]:
    settings = {"h": task.h, "loss": MQLoss(quantiles=QUANTILES), "random_seed": seed, **QUIET}
    if inspect.signature(model).parameters["input_size"].default is inspect.Parameter.empty:
        settings |= {"input_size": task.lookback, "start_padding_enabled": True}
    if model.MULTIVARIATE:
        settings["n_series"] = frame["unique_id"].nunique()
    return settings | {"futr_exog_list": list(task.future)}


def _backtest(model: Any, task: Task, frame: pd.DataFrame) -> np.ndarray:
    forecaster = NeuralForecast([model], freq=task.freq)
    forecaster.fit(training_part(task, frame))
    found = forecaster.cross_validation(
        frame, n_windows=task.windows, step_size=task.h, use_fitted=True
    )
    quantiles = found.sort_values(["unique_id", "ds"]).filter(like=repr(model))
    return quantiles.to_numpy().reshape(-1, task.h, len(QUANTILES))


def ours(name: str, task: Task, frame: pd.DataFrame, seed: int, **overrides: Any) -> np.ndarray:
    settings = _settings(getattr(koss_plugins, name), task, frame, seed)
    return _backtest(build_ours(name, **settings | overrides), task, frame)


def nhits(task: Task, frame: pd.DataFrame, seed: int, **overrides: Any) -> np.ndarray:
    """Its stock layers, on a shorter schedule than its 1,000 steps of 1,024 windows."""
    own = {"scaler_type": "robust", "max_steps": 500, "windows_batch_size": 128}
    return _backtest(NHITS(**_settings(NHITS, task, frame, seed) | own | overrides), task, frame)
