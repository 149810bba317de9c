"""Fitting a NeuralForecast model under the protocol, and its errors on one split."""

import time
from typing import Any

import numpy as np
from neuralforecast import NeuralForecast
from neuralforecast.tsdataset import TimeSeriesDataset
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.data import Dataset, Task

_VALUES_AT_ONCE = 2**25


def fit(model: Any, dataset: Dataset, damage: str = "clean") -> tuple[Any, float]:
    """The model fitted on the training part alone, and the processor seconds that took."""
    frame = dataset.frame(damage)
    forecaster = NeuralForecast(models=[model], freq=1)
    began = time.process_time()
    forecaster.fit(frame[frame["ds"] < dataset.validation_start])
    return forecaster.models[0], time.process_time() - began


def cutoffs(task: Task, dataset: Dataset, split: str) -> range:
    """The first row of each horizon in `split`."""
    start, end = {
        "validation": (dataset.validation_start, dataset.test_start),
        "test": (dataset.test_start, len(dataset.clean)),
    }[split]
    return range(start, end - task.horizon + 1, task.stride)


def host_forecasts(model: Any, task: Task, frame: Any, starts: range) -> np.ndarray:
    """What `cross_validation(use_fitted=True)` computes, without its frame of a row per value."""
    rows = frame["ds"].between(starts[0] - task.input_size, starts[-1] + task.horizon - 1)
    model.set_test_size(starts[-1] - starts[0] + task.horizon)
    forecasts = model.predict(TimeSeriesDataset.from_df(frame[rows])[0], step_size=task.stride)
    return forecasts.reshape(-1, len(starts), task.horizon)


def errors(forecast: Any, task: Task, dataset: Dataset, split: str) -> dict[str, Any]:
    """`forecast(starts)` gives (series, window, step). Real gaps in the truth are left out."""
    starts = cutoffs(task, dataset, split)
    truth = sliding_window_view(dataset.clean.T.astype(np.float32), task.horizon, axis=1)
    at_once = max(1, _VALUES_AT_ONCE // (len(truth) * task.horizon))
    sums = np.zeros((3, task.horizon))
    for first in range(0, len(starts), at_once):
        part = starts[first : first + at_once]
        actual = truth[:, part.start : part.stop : part.step]
        known = ~np.isnan(actual)
        error = np.where(known, forecast(part) - actual, 0)
        sums += [x.sum((0, 1), dtype=float) for x in (error**2, np.abs(error), known)]
    squared, absolute, count = sums
    thirds = zip(np.array_split(absolute, 3), np.array_split(count, 3), strict=True)
    return {
        f"{split}_mse": squared.sum() / count.sum(),
        f"{split}_mae": absolute.sum() / count.sum(),
        f"{split}_thirds": [total.sum() / n.sum() for total, n in thirds],
    }


def score(
    model: Any, task: Task, dataset: Dataset, split: str, damage: str = "clean"
) -> dict[str, Any]:
    frame = dataset.frame(damage)
    return errors(lambda starts: host_forecasts(model, task, frame, starts), task, dataset, split)
