"""A fitted KOSS, one observation at a time."""

import math
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from koss_plugins.adapters.limits import LARGEST_VALUE, SIZE_RULE
from koss_plugins.adapters.standalone import Inputs, open_fitted
from koss_plugins.deploy.causal import STEPS, Weights, filter_series, step
from koss_plugins.deploy.gain_table import use_gain_table
from koss_plugins.networks import KOSSNetwork

LONGEST_INTERVAL = 10**6  # steps
_NO_COVARIATES: Mapping[str, Any] = {}


class Estimate(NamedTuple):
    value: float
    """The filtered value. It is NaN until the first observation."""
    gain: float
    """How far the observation was believed, from 0 to 1."""
    innovation: float
    """The observation less what was expected, in its own units."""


class Stream:
    """Filters one series causally, in constant time and memory, and forecasts it on request.

    Args:
        model: A fitted `KOSSModel`, or a `NeuralForecast` with a fitted `KOSS`.
        name: Which of a `NeuralForecast`'s models, if it has more than one of ours.
        series: The series' id, if the forecaster has a `local_scaler_type`.
        static: The series' static covariates by name, if the model has any.
        gain_table: Whether a table stands in for the filter's gain network.
    """

    def __init__(
        self,
        model: Any,
        *,
        name: str | None = None,
        series: Any = None,
        static: Mapping[str, Any] = _NO_COVARIATES,
        gain_table: bool = False,
    ) -> None:
        self._model = open_fitted(model, name).standalone(None if series is None else [series])
        network, self.layout = self._model.network, self._model.layout
        if not isinstance(network, KOSSNetwork):
            raise ValueError("only KOSS has a filter to stream; export TimePro instead")
        if len(self.layout.series_names or ()) > 1:
            raise ValueError("each series has a scaler of its own, so pass series=")
        if gain_table:
            use_gain_table(network)
        self._filter, self._typical_dt = network.filter, float(network.typical_dt)
        self._dt_column, self._bounds = network.config.dt_column, network.config.gain_bounds
        self._fixed_bounds = not any(isinstance(bound, str) for bound in self._bounds)
        self._columns = [*self.layout.past, *self.layout.future]
        self._static = self._numbers(static, self.layout.static)
        self._weights = Weights.of(self._filter, self.layout.input_size)
        self._state = self._weights.initial_state()
        self._rows = np.full((self.layout.input_size, 1 + len(self._columns)), np.nan)
        self._count = 0
        step(
            self._state.copy(), *self._weights, 0.0, 1.0, 0.0, 1.0
        )  # compile now, not in real time

    def _numbers(self, given: Mapping[str, Any], names: Sequence[str]) -> list[float]:
        if given.keys() != set(names):
            raise ValueError(f"expected the covariates {list(names)}, got {list(given)}")
        return [self._number(name, given[name]) for name in names]

    def _number(self, name: str, value: Any) -> float:
        if known := self.layout.categories.get(name):
            return known.index(str(value)) + 1.0 if str(value) in known else 0.0
        number = math.nan if value is None or value is pd.NA else float(value)
        if abs(number) > LARGEST_VALUE:
            raise ValueError(f"{name} is {number:g}; {SIZE_RULE}, or None where missing")
        return number

    def _controls(
        self, dt: float | None, covariates: Mapping[str, Any]
    ) -> tuple[int, float, float, float, list[float]]:
        """The rows that an update fills, their time step, the gain's bounds, and the covariates."""
        if self._dt_column is not None:
            dt = covariates.get(self._dt_column, self._typical_dt) if dt is None else dt
            covariates = {**covariates, self._dt_column: dt}
        row = self._numbers(covariates, self._columns) if covariates or self._columns else []
        steps = 1.0 if dt is None else dt / self._typical_dt
        if not 0 <= steps <= LONGEST_INTERVAL:
            raise ValueError(f"dt must be from 0 to {LONGEST_INTERVAL:,} usual steps, got {dt}")
        lower, upper = self._bounds
        if not self._fixed_bounds:
            found = (row[self._columns.index(b)] if isinstance(b, str) else b for b in self._bounds)
            lower, upper = (side if math.isnan(x) else x for side, x in enumerate(found))
            if not 0 <= lower <= upper <= 1:
                raise ValueError(f"gain bounds must keep 0 <= lower <= upper <= 1: {lower, upper}")
        # A model of regular data counts its periods in rows, so skipped rows are missing ones.
        rows = 1 if dt is None or self._dt_column else max(1, round(steps))
        return rows, steps / rows, float(lower), float(upper), row

    def update(
        self,
        value: float | None,
        dt: float | None = None,
        covariates: Mapping[str, Any] = _NO_COVARIATES,
    ) -> Estimate:
        """Take in the next observation. If it is refused, the stream is as it was.

        Args:
            value: None or NaN if it is missing.
            dt: The time since the last update: in the unit of the model's `dt_column`, or without
                one in steps. None is the usual step.
            covariates: This step's value of each past and future covariate, by name.
        """
        x = self._number("the value", value)
        rows, elapsed, lower, upper, row = self._controls(dt, covariates)
        state, (rates, seasons, gains), ring = self._state, self._weights, self._rows
        for _ in range(rows - 1):
            step(state, rates, seasons, gains, math.nan, elapsed, lower, upper)
            ring[self._count % len(ring)] = np.nan
            self._count += 1
        if row:
            ring[self._count % len(ring), 1:] = row
        ring[self._count % len(ring), 0] = x
        self._count += 1
        return Estimate(*step(state, rates, seasons, gains, x, elapsed, lower, upper))

    @torch.no_grad()
    def filter(
        self,
        values: Iterable[float | None],
        dt: Iterable[float] | None = None,
        covariates: Mapping[str, Iterable[Any]] = _NO_COVARIATES,
    ) -> pd.DataFrame:
        """What a new stream would return for each of `values`, all at once."""
        x = [self._number("a value", value) for value in values]
        columns = {name: list(column) for name, column in covariates.items()}
        intervals = [None] * len(x) if dt is None else list(dt)
        if not x or any(len(column) != len(x) for column in (intervals, *columns.values())):
            raise ValueError("values can't be empty, and dt and each covariate must be as long")
        controls = [
            self._controls(interval, {name: column[t] for name, column in columns.items()})[:4]
            for t, interval in enumerate(intervals)
        ]
        counts, *per_row = torch.tensor(controls, dtype=torch.float64).T
        own = counts.long().cumsum(0) - 1
        expanded = torch.full((int(own[-1]) + 1,), torch.nan, dtype=torch.float64)
        expanded[own] = torch.tensor(x, dtype=torch.float64)
        repeated = (column.repeat_interleave(counts.long()) for column in per_row)
        found = filter_series(self._filter, self.layout.input_size, expanded, *repeated)
        return pd.DataFrame(
            {
                name: column[own].numpy()
                for name, column in zip(Estimate._fields, found, strict=True)
            },
            index=values.index if isinstance(values, pd.Series) else None,
        )

    @torch.no_grad()
    def forecast(self, future: Mapping[str, Sequence[Any]] = _NO_COVARIATES) -> pd.DataFrame:
        """The host's forecast from the latest window, a row for each step ahead.

        `future` holds each future covariate's values over the horizon.
        """
        layout = self.layout
        self._model.check_outputs()
        rows = np.roll(self._rows, -self._count, axis=0).T
        if np.isnan(rows[0]).all():
            raise ValueError(f"the last {layout.input_size} steps hold no observation")
        if {name: len(x) for name, x in future.items()} != dict.fromkeys(
            layout.future, layout.horizon
        ):
            raise ValueError(f"future must hold {layout.horizon} values of each of {layout.future}")
        ahead = [[self._number(name, x) for x in future[name]] for name in layout.future]
        past, known = np.split(rows[1:], [len(layout.past)])
        parts = (
            rows[0],
            past,
            np.hstack([known, np.reshape(ahead, (-1, layout.horizon))]),
            self._static,
        )
        tensors: Any = (
            torch.tensor(x, dtype=self._model.dtype)[None, None] if len(x) else None for x in parts
        )
        steps = pd.RangeIndex(1, layout.horizon + 1, name="step") + layout.shift
        return pd.DataFrame(self._model(Inputs(*tensors))[0, 0].numpy(), steps, layout.outputs)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the state, without the model. A crash while writing leaves the older file."""
        partial = Path(f"{path}.partial")
        with partial.open("wb") as file:
            np.savez(file, state=self._state, rows=self._rows, **self._weights._asdict())
        partial.replace(path)

    def restore(self, path: str | PathLike[str]) -> None:
        """Carry on from a state that a stream of the same model saved."""
        with np.load(path) as saved:
            own = self._weights._asdict().items()
            same = all(
                name in saved
                and saved[name].shape == x.shape
                and np.allclose(saved[name], x, atol=1e-6)
                for name, x in own
            )
            if not same or saved["rows"].shape != self._rows.shape:
                raise ValueError(f"{path} is not the state of a stream of this model")
            self._state, self._rows = saved["state"], saved["rows"]
        self._count = int(self._state[STEPS])
