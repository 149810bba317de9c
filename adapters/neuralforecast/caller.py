"""What a `NeuralForecast` object does to the data, and tells no model about.

A model is handed no reference to that object, so it is looked for among the callers. Its names
are read without defaults, so that a change in the host is an error and not a wrong forecast.
"""

import copy
import inspect
from typing import Any

import numpy as np
import torch
from coreforecast.grouped_array import GroupedArray
from neuralforecast import NeuralForecast


def _caller() -> dict[str, Any]:
    """The local names of the nearest method of a `NeuralForecast` that is running."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            names = frame.f_locals
            if isinstance(names.get("self"), NeuralForecast):
                return names
        frame = frame.f_back
    return {}


def with_unscaled_controls(dataset: Any, columns: dict[str, str]) -> Any:
    """A copy of `dataset` in which `local_scaler_type` is undone for the control columns."""
    caller = _caller() if columns else {}
    scalers = caller["self"].scalers_ if caller and caller["self"].local_scaler_type else {}
    done: set[str] = getattr(dataset, "unscaled_columns", set())
    wanted = set(columns.values()) & scalers.keys() - done
    if not wanted:
        return dataset
    dataset = copy.copy(dataset)
    dataset.temporal, dataset.unscaled_columns = dataset.temporal.clone(), done | wanted
    for name in wanted:
        scaler, at = scalers[name], dataset.temporal_cols.get_loc(name)
        if len(scaler.stats_) != dataset.n_groups:  # in-sample forecasts come in groups
            scaler = scaler.take(np.isin(caller["self"].uids, caller["uids"]).nonzero()[0])
        scaled = GroupedArray(dataset.temporal[:, at].contiguous().numpy(), dataset.indptr)
        values = scaler.inverse_transform(scaled)
        # The round trip in float32 must not push a value that was at its limit over it.
        if name == columns.get("dt"):
            values[(values < 0) & (values > -1e-6 * np.nanmax(values))] = 0
        else:
            values = values.astype(float).round(5)
        dataset.temporal[:, at] = torch.from_numpy(values)
    return dataset


def calling_forecaster() -> Any:
    """None if the model is being used by itself."""
    return _caller().get("self")
