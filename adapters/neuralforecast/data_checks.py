"""Refusing data that would give a wrong forecast without a word.

The host hides names and dates from a model, so errors point at a series by its sorted position.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from koss_plugins.adapters.limits import LARGEST_VALUE, SIZE_RULE, control_faults
from koss_plugins.adapters.neuralforecast.gaps import is_observed
from koss_plugins.networks import NetworkConfig


def _series(position: int) -> str:
    return f"the series at position {position} (counting from 0, in sorted order of ids)"


def _refuse_any(bad: Tensor, values: Tensor, dataset: Any, column: str, rule: str) -> None:
    if bad.any():
        row = int(bad.nonzero()[0])
        position = int(dataset.indptr.searchsorted(row, side="right")) - 1
        raise ValueError(
            f"column {column!r} holds {float(values[row]):g} in row "
            f"{row - dataset.indptr[position]} of {_series(position)}; {rule}"
        )


def check_values(
    dataset: Any, covariates: Sequence[str], static: Sequence[str], config: NetworkConfig
) -> None:
    """Observed rows hold no inf, and control columns are within their ranges."""

    def column(name: str) -> Tensor:
        return dataset.temporal[:, dataset.temporal_cols.get_loc(name)]

    mask = column("available_mask")
    _refuse_any((mask != 0) & (mask != 1), mask, dataset, "available_mask", "it must be 0 or 1")
    observed = mask > 0
    for name in (dataset.temporal_cols[dataset.y_idx], *covariates):
        too_large = observed & (column(name).abs() > LARGEST_VALUE)
        advice = f"{SIZE_RULE}, or have available_mask=0"
        _refuse_any(too_large, column(name), dataset, name, advice)
    for name in static:
        too_large = dataset.static[:, dataset.static_cols.get_loc(name)].abs() > LARGEST_VALUE
        if too_large.any():
            position = int(too_large.nonzero()[0])
            raise ValueError(f"static column {name!r} of {_series(position)}: {SIZE_RULE}")

    for name, bad, rule in control_faults(config, column):
        _refuse_any(observed & bad, column(name), dataset, name, rule)


def rows_ahead(dataset: Any, test_size: int) -> Tensor:
    """Which rows are among the last `test_size` of their series."""
    ends = torch.as_tensor(dataset.indptr).long()
    return ends[1:].repeat_interleave(ends.diff()) - torch.arange(int(ends[-1])) <= test_size


def check_targets(dataset: Any, test_size: int) -> None:
    """A `NeuralForecast` refuses a NaN on an observed row, but a model may be used without one."""
    name, target = dataset.temporal_cols[dataset.y_idx], dataset.temporal[:, dataset.y_idx]
    if target.isnan().any():
        is_blank = target.isnan() & is_observed(dataset) & ~rows_ahead(dataset, test_size)
        _refuse_any(is_blank, target, dataset, name, "set available_mask=0 there")


def check_scalers(forecaster: Any) -> None:
    """The host turns all values of a series into 0 if its scaler saw none, and forecasts NaN."""
    if forecaster is None or not forecaster.local_scaler_type:
        return
    is_unscaled = np.isnan(forecaster.scalers_[forecaster.target_col].stats_).any(1)
    if is_unscaled.any():
        raise ValueError(
            f"{_series(int(is_unscaled.argmax()))} has no observation in the part that "
            "local_scaler_type is fitted on; leave it out, as these models need no scaler"
        )


def check_histories(dataset: Any, ahead: int) -> None:
    """Each series has an observation before its last `ahead` rows, if it has any row there.

    Earlier cutoffs pass, as the host makes those for ragged data and for in-sample forecasts.
    """
    seen = torch.nn.functional.pad(is_observed(dataset).cumsum(0), (1, 0))
    borders = torch.as_tensor(dataset.indptr, dtype=torch.int64)
    first, cutoff = borders[:-1], (borders[1:] - ahead).maximum(borders[:-1])
    if (is_empty := (seen[cutoff] == seen[first]) & (cutoff > first)).any():
        position = int(is_empty.nonzero()[0])
        raise ValueError(
            f"{_series(position)} has no observation before its row "
            f"{int(cutoff[position] - first[position])}, so there is nothing to forecast from; "
            "leave the series out"
        )
