"""Keeping missing targets out of what the host does around a model."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from utilsforecast.processing import assign_columns


def is_observed(dataset: Any) -> Tensor:
    return dataset.temporal[:, dataset.temporal_cols.get_loc("available_mask")] > 0


def _latest(dataset: Any, is_wanted: Tensor) -> Tensor:
    """The last wanted row of its series up to each row, or -1."""
    borders = torch.as_tensor(dataset.indptr).long()
    last = torch.where(is_wanted, torch.arange(len(is_wanted)), -1).cummax(0).values
    return torch.where(last >= borders[:-1].repeat_interleave(borders.diff()), last, -1)


def with_gaps_marked(dataset: Any, covariates: Sequence[str]) -> Any:
    """A copy whose masked targets are the series' last observed one, or NaN before the first.

    The host turns a NaN on a masked row into 0. That is a blank again where the series has never
    had a real 0 in that covariate, so a flag stays off and a price doesn't drop to nothing.
    """
    observed = is_observed(dataset)
    if observed.all():
        return dataset
    dataset = copy.copy(dataset)
    dataset.temporal = dataset.temporal.clone()
    target, last = dataset.temporal[:, dataset.y_idx], _latest(dataset, observed)
    target.copy_(torch.where(last >= 0, target[last], torch.nan))
    for name in dataset.temporal_cols.intersection(covariates):
        column = dataset.temporal[:, dataset.temporal_cols.get_loc(name)]
        is_zero = column == 0
        column.masked_fill_(is_zero & (_latest(dataset, is_zero & observed) < 0), torch.nan)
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
