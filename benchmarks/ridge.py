"""The simplest peer: one closed-form linear map on mean-centred windows."""

import time
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.data import Dataset, Task, apply_damage
from benchmarks.scoring import errors

PENALTIES = (1e-4, 1e-3, 1e-2, 0.1, 1.0)  # per window; validation picks one


def measure(task: Task, dataset: Dataset, damage: str, splits: list[str]) -> dict[str, Any]:
    began, size = time.process_time(), task.input_size
    values = apply_damage(dataset.clean, damage, np.random.default_rng(0))[0].T
    moments = np.zeros((size, size + task.horizon))
    for series in values[:, : dataset.validation_start]:
        windows = sliding_window_view(series, size + task.horizon)
        centred = windows - windows[:, :size].mean(1, keepdims=True)
        moments += centred[:, :size].T @ centred / (len(windows) * len(values))
    seconds = time.process_time() - began

    def score(penalty: float, split: str) -> dict[str, Any]:
        weights = np.linalg.solve(moments[:, :size] + penalty * np.eye(size), moments[:, size:])

        def forecast(starts: range) -> np.ndarray:
            x = sliding_window_view(values, size, axis=1)[:, np.array(starts) - size]
            mean = x.mean(-1, keepdims=True)
            return (x - mean) @ weights + mean

        return errors(forecast, task, dataset, split)

    best = min(PENALTIES, key=lambda penalty: score(penalty, "validation")["validation_mse"])
    return {"fit_s": seconds} | {k: v for split in splits for k, v in score(best, split).items()}
