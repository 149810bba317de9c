"""Refusing data that would give a wrong forecast without a word. NaN is missing, and passes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from darts import TimeSeries

from koss_plugins.adapters.limits import LARGEST_VALUE, SIZE_RULE, control_faults
from koss_plugins.networks import NetworkConfig

type Names = dict[str, list[str]]

_COVARIATES = ("past_covariates", "future_covariates")


def covariate_names(dataset: Any, position: int = 0) -> Names:
    """The columns of each kind of covariate, as far as a dataset tells."""
    names = {}
    for kind in _COVARIATES:
        if getattr(dataset, kind, None) is not None:
            names[kind] = list(map(str, getattr(dataset, kind)[position].components))
    if getattr(dataset, "uses_static_covariates_covariates", False):
        static = dataset.series[position].static_covariates
        if static is None:
            raise ValueError(f"series {position} has no static covariates, but series 0 has")
        names["static_covariates"] = list(map(str, static.columns))
    return names


def _check_order(kind: str, position: int, found: list[str], expected: list[str]) -> None:
    """Columns are read by position. Other names may stand in, but a known one may not move."""
    if found == expected:
        return
    moved = [n for at, n in enumerate(found) if n in expected and expected[at : at + 1] != [n]]
    if moved:
        raise ValueError(
            f"{moved[0]!r} has another place in the {kind} of series {position} than in training: "
            f"got {found}, but the model reads {expected}"
        )


def _refuse_any(bad: np.ndarray, series: TimeSeries, where: str, rule: str) -> None:
    if bad.any():
        row, component, sample = np.argwhere(bad)[0]
        value = series.all_values(copy=False)[row, component, sample]
        raise ValueError(
            f"component {series.components[component]!r} of {where} holds {value:g} at "
            f"{series.time_index[row]}; {rule}"
        )


def _check_controls(config: NetworkConfig, covariates: list[TimeSeries], position: int) -> None:
    homes = {name: series for series in covariates for name in series.components}
    if absent := set(config.control_columns.values()) - homes.keys():
        raise ValueError(
            f"the control columns {sorted(absent)} must be components of past_covariates or "
            f"future_covariates, which for series {position} hold {list(homes)}"
        )
    columns = {name: homes[name][name] for name in config.control_columns.values()}
    shared, *_ = columns.values()
    for column in columns.values():
        shared = shared.slice_intersect(column)
    columns = {name: column.slice_intersect(shared) for name, column in columns.items()}
    for name, bad, rule in control_faults(config, lambda n: torch.tensor(columns[n].all_values())):
        _refuse_any(bad.numpy(), columns[name], f"the covariates of series {position}", rule)


def check_dataset(dataset: Any, expected: Names, config: NetworkConfig) -> None:
    """Check the series behind one of Darts' own datasets."""
    kinds = [kind for kind in _COVARIATES if getattr(dataset, kind, None) is not None]
    for position, target in enumerate(getattr(dataset, "series", ())):
        covariates = {kind: getattr(dataset, kind)[position] for kind in kinds}
        parts = {f"the {kind} of series {position}": s for kind, s in covariates.items()}
        for where, series in ({f"series {position}": target} | parts).items():
            too_large = np.abs(series.all_values(copy=False)) > LARGEST_VALUE
            _refuse_any(too_large, series, where, f"{SIZE_RULE}, or NaN where missing")
        names = covariate_names(dataset, position)
        for kind, found in names.items():
            _check_order(kind, position, found, expected.get(kind, found))
        if "static_covariates" in names:
            static = target.static_covariates_values(copy=False)
            if (np.abs(static) > LARGEST_VALUE).any():
                raise ValueError(f"static covariates of series {position}: {SIZE_RULE}")
        if config.control_columns:
            _check_controls(config, list(covariates.values()), position)


def check_histories(
    series: Sequence[TimeSeries], input_size: int | None, bounds: np.ndarray | None, stride: int
) -> None:
    """Each window to forecast from holds an observation of every component."""
    for position, one in enumerate(series):
        missing = np.isnan(one.all_values(copy=False)[..., 0])
        if not missing.any():
            continue
        first, last = (len(one), len(one)) if bounds is None else bounds[position]
        ends = np.arange(first, last + 1, stride or 1)
        seen = np.pad((~missing).cumsum(0), ((1, 0), (0, 0)))
        empty = seen[ends] == seen[np.maximum(ends - (input_size or len(one)), 0)]
        if empty.any():
            window, component = np.argwhere(empty)[0]
            span = f"in the {input_size} steps " if input_size else ""
            advice = "raise input_chunk_length or" if input_size else "start later, or"
            raise ValueError(
                f"component {one.components[component]!r} of series {position} has no observation "
                f"{span}up to {one.time_index[ends[window] - 1]}, so there is nothing to forecast "
                f"from; {advice} leave the series out"
            )
