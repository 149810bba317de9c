"""Keeping missing targets out of what the host does around a model."""

import copy
import functools
from typing import Any

import numpy as np
import pandas as pd
import torch
from coreforecast.scalers import LocalMinMaxScaler, LocalRobustScaler, LocalStandardScaler
from neuralforecast import core
from torch import Tensor
from utilsforecast.processing import assign_columns


def let_scalers_skip_nan() -> None:
    """`local_scaler_type` would spread one NaN over its series. Complete data scales as before."""
    for name, scaler in {
        "standard": LocalStandardScaler,
        "minmax": LocalMinMaxScaler,
        "robust": functools.partial(LocalRobustScaler, "mad"),
        "robust-iqr": functools.partial(LocalRobustScaler, "iqr"),
    }.items():
        core._type2scaler[name] = functools.partial(scaler, skipna=True)


def is_observed(dataset: Any) -> Tensor:
    return dataset.temporal[:, dataset.temporal_cols.get_loc("available_mask")] > 0


def with_last_values(dataset: Any) -> Any:
    """A copy whose masked targets are the series' last observed one, or NaN before the first."""
    observed = is_observed(dataset)
    if observed.all():
        return dataset
    borders = torch.as_tensor(dataset.indptr).long()
    last = torch.where(observed, torch.arange(len(observed)), -1).cummax(0).values
    is_begun = last >= borders[:-1].repeat_interleave(borders.diff())
    dataset = copy.copy(dataset)
    dataset.temporal = dataset.temporal.clone()
    target = dataset.temporal[:, dataset.y_idx]
    target.copy_(torch.where(is_begun, target[last], torch.nan))
    return dataset


def unscored(forecasts: np.ndarray, dataset: Any, test_size: int, step: int, h: int) -> np.ndarray:
    """A backtest with NaN where nothing was observed, so that no conformity score is made up."""
    cutoffs = torch.arange(-test_size, 1 - h, step)[:, None]
    rows = torch.as_tensor(dataset.indptr[1:]).long()[:, None, None] + cutoffs + torch.arange(h)
    return np.where(is_observed(dataset)[rows].view(-1, 1).numpy(), forecasts, np.nan)


def mend_conformity_scores(forecaster: Any) -> None:
    """The host needs a score for each window and step, so the nearest real one stands in.

    It is looked for in the series' other windows, then at its other steps, then in other series.
    """
    if (scores := vars(forecaster).get("_cs_df")) is None:  # only `fit` sets it
        return
    shape = -1, forecaster.prediction_intervals.n_windows, forecaster.h
    for name in set(scores.columns) - {forecaster.id_col, forecaster.time_col, "cutoff"}:
        found = scores[name].to_numpy().reshape(shape)
        if not np.isnan(found).any():
            continue
        if np.isnan(found).all():
            raise ValueError("no target is observed in the windows that size conformal intervals")
        for axis in (1, 2, 0):
            lines = np.moveaxis(found, axis, 0)
            nearest = pd.DataFrame(lines.reshape(len(lines), -1)).ffill().bfill()
            found = np.moveaxis(nearest.to_numpy().reshape(lines.shape), 0, axis)
        forecaster._cs_df = scores = assign_columns(scores, name, found.ravel())
