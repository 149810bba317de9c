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


def chronos_2(task: Task, frame: pd.DataFrame) -> np.ndarray:
    found = cases(task, frame)
    inputs = [
        {
            "target": _recent(history["y"]),
            "past_covariates": {name: _recent(history[name]) for name in task.future},
            "future_covariates": {name: _recent(ahead[name]) for name in task.future},
        }
        for history, ahead in found
    ]
    return _quantiles("amazon/chronos-2", task, inputs, found)


def chronos_bolt_tiny(task: Task, frame: pd.DataFrame) -> np.ndarray:
    found = cases(task, frame)
    inputs = [_recent(case.history["y"]) for case in found]
    return _quantiles("amazon/chronos-bolt-tiny", task, inputs, found)
