"""Amazon's Chronos models, which are downloaded on first use and not trained."""

from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import torch

from benchmarks.field.tasks import QUANTILES, Case, Task, cases

CONTEXT, _BATCH = 2048, 32


@cache
def _pipeline(name: str) -> Any:
    from chronos import BaseChronosPipeline

    return BaseChronosPipeline.from_pretrained(name, device_map="cpu")


def _quantiles(name: str, task: Task, inputs: list[Any], found: list[Case]) -> np.ndarray:
    """Histories of like length share a batch, so that little time goes on padding."""
    order = np.argsort([len(case.history) for case in found], kind="stable")
    forecasts = np.empty((len(found), task.h, len(QUANTILES)))
    for batch in np.split(order, range(_BATCH, len(order), _BATCH)):
        quantiles, _ = _pipeline(name).predict_quantiles(
            [inputs[i] for i in batch], prediction_length=task.h, quantile_levels=QUANTILES
        )
        forecasts[batch] = np.stack(list(quantiles)).reshape(len(batch), task.h, -1)
    return forecasts


def _recent(column: pd.Series) -> torch.Tensor:
    return torch.tensor(column.to_numpy()[-CONTEXT:], dtype=torch.float32)


def _with_covariates(task: Task, found: list[Case]) -> list[dict[str, Any]]:
    return [
        {
            "target": _recent(history["y"]),
            "past_covariates": {name: _recent(history[name]) for name in task.future},
            "future_covariates": {name: _recent(ahead[name]) for name in task.future},
        }
        for history, ahead in found
    ]


def chronos_2(task: Task, frame: pd.DataFrame) -> np.ndarray:
    found = cases(task, frame)
    return _quantiles("amazon/chronos-2", task, _with_covariates(task, found), found)


def chronos_2_on_panels(task: Task, frame: pd.DataFrame) -> np.ndarray:
    """The series of each window inform each other, in the batches of 100 that its makers advise."""
    inputs = _with_covariates(task, cases(task, frame))
    forecasts = np.empty((len(inputs), task.h, len(QUANTILES)))
    for window in range(task.windows):
        quantiles, _ = _pipeline("amazon/chronos-2").predict_quantiles(
            inputs[window :: task.windows],
            prediction_length=task.h,
            quantile_levels=QUANTILES,
            cross_learning=True,
            batch_size=100,
        )
        forecasts[window :: task.windows] = np.stack(list(quantiles))[:, 0]
    return forecasts


def chronos_bolt_tiny(task: Task, frame: pd.DataFrame) -> np.ndarray:
    found = cases(task, frame)
    inputs = [_recent(case.history["y"]) for case in found]
    return _quantiles("amazon/chronos-bolt-tiny", task, inputs, found)
