"""A fitted KOSS, one observation at a time."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from koss_plugins.adapters.limits import LARGEST_VALUE, SIZE_RULE
from koss_plugins.adapters.standalone import History, Inputs, first_step_read, open_fitted
from koss_plugins.networks import KOSSNetwork

LONGEST_INTERVAL = 10**6  # steps
_NO_COVARIATES: Mapping[str, Any] = {}


class Estimate(NamedTuple):
    value: float
    """The filtered value. It is NaN until the first observation."""
    gain: float
    """How far the observation was believed, from 0 to 1."""
    innovation: float
    """The observation less what was expected, in its own units. NaN if it is missing."""


class Stream:
    """Filters one series causally, in constant time and memory, and forecasts it on request.

    Args:
        model: A fitted `KOSSModel`, or a `NeuralForecast` with a fitted `KOSS`.
        name: Which of a `NeuralForecast`'s models, if it has more than one of ours.
        series: The series' id. A saved state holds it, and a `local_scaler_type` needs it.
        static: The series' static covariates by name, if the model has any.
    """

    def __init__(
        self,
        model: Any,
        *,
        name: str | None = None,
        series: Any = None,
        static: Mapping[str, Any] = _NO_COVARIATES,
    ) -> None:
        self._model = open_fitted(model, name).standalone(None if series is None else [series])
        network, self.layout = self._model.network, self._model.layout
        self._model.check_is_current()
        if not isinstance(network, KOSSNetwork):
            raise ValueError(
                "only KOSS can be streamed, a series at a time; export TimePro instead"
            )
        if len(self.layout.series_names or ()) > 1:
            raise ValueError("each series has a scaler of its own, so pass series=")
        self._typical_dt = float(network.typical_dt)
        self._dt_column, self._bounds = network.config.dt_column, network.config.gain_bounds
        self._fixed_bounds = not any(isinstance(bound, str) for bound in self._bounds)
        self._columns = [*self.layout.past, *self.layout.future]
        self._static = self._numbers(static, self.layout.static)
        self._rows = np.full((self.layout.input_size, 1 + len(self._columns)), np.nan)
        self._count = 0
        weights = (x.double().numpy().tobytes() for x in network.state_dict().values())
        self._model_id = hashlib.sha256(b"".join(weights)).hexdigest()
        self._series_id = f"{series} {self._static}"
        self._estimate(self._rows[:1].T)  # compile now, not in real time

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

    def _row(
        self, value: float | None, dt: float | None, covariates: Mapping[str, Any]
    ) -> tuple[int, list[float]]:
        """How many rows on an update lies, and that row."""
        x = self._number("the value", value)
        if self._dt_column is not None:
            dt = covariates.get(self._dt_column, self._typical_dt) if dt is None else dt
            covariates = {**covariates, self._dt_column: dt}
        row = self._numbers(covariates, self._columns) if covariates or self._columns else []
        steps = 1.0 if dt is None else dt / self._typical_dt
        if not 0 <= steps <= LONGEST_INTERVAL:
            raise ValueError(f"dt must be from 0 to {LONGEST_INTERVAL:,} usual steps, got {dt}")
        if not self._fixed_bounds:
            found = (row[self._columns.index(b)] if isinstance(b, str) else b for b in self._bounds)
            lower, upper = (side if math.isnan(x) else x for side, x in enumerate(found))
            if not 0 <= lower <= upper <= 1:
                raise ValueError(f"gain bounds must keep 0 <= lower <= upper <= 1: {lower, upper}")
        # A model of regular data counts its periods in rows, so skipped rows are missing ones.
        return 1 if dt is None or self._dt_column else max(1, round(steps)), [x, *row]

    def _inputs(self, columns: np.ndarray, ahead: np.ndarray | None = None) -> Inputs:
        """Of one series, from the value and the covariates as (columns, time)."""
        past, known = np.split(columns[1:], [len(self.layout.past)])
        parts = (
            columns[0],
            past,
            known if ahead is None else np.hstack([known, ahead]),
            self._static,
        )
        tensors: Any = (
            torch.tensor(x, dtype=self._model.dtype)[None] if len(x) else None for x in parts
        )
        return Inputs(*tensors)

    def _history(self, columns: np.ndarray) -> History:
        return History(self._model, [None], pd.RangeIndex(columns.shape[1]), self._inputs(columns))

    def _latest(self) -> np.ndarray:
        return np.roll(self._rows, -self._count, axis=0).T

    @torch.no_grad()
    def _estimate(self, columns: np.ndarray) -> Estimate:
        inputs, _ = self._history(columns).windows(torch.tensor([columns.shape[1]]))
        return Estimate(*self._model.estimates(inputs, 1).flatten().tolist())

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
        rows, row = self._row(value, dt, covariates)
        size = len(self._rows)
        self._rows[(self._count + np.arange(min(rows, size))) % size] = np.nan
        self._count += rows
        self._rows[(self._count - 1) % size] = row
        read = self._count - first_step_read(self._count - 1, size)
        return self._estimate(self._latest()[:, -read:])

    @torch.no_grad()
    def filter(
        self,
        values: Iterable[float | None],
        dt: Iterable[float] | None = None,
        covariates: Mapping[str, Iterable[Any]] = _NO_COVARIATES,
    ) -> pd.DataFrame:
        """What a new stream would return for each of `values`, all at once."""
        x = list(values)
        columns = {name: list(column) for name, column in covariates.items()}
        intervals = [None] * len(x) if dt is None else list(dt)
        if not x or any(len(column) != len(x) for column in (intervals, *columns.values())):
            raise ValueError("values can't be empty, and dt and each covariate must be as long")
        counts, rows = zip(
            *(
                self._row(x[t], intervals[t], {name: column[t] for name, column in columns.items()})
                for t in range(len(x))
            ),
            strict=True,
        )
        own = np.cumsum(counts) - 1
        expanded = np.full((own[-1] + 1, self._rows.shape[1]), np.nan)
        expanded[own] = rows
        found = self._history(expanded.T).estimates()[:, 0, own].T.numpy()
        index = values.index if isinstance(values, pd.Series) else None
        return pd.DataFrame(found, index, list(Estimate._fields), dtype=float)

    @torch.no_grad()
    def forecast(self, future: Mapping[str, Sequence[Any]] = _NO_COVARIATES) -> pd.DataFrame:
        """The host's forecast from the latest window, a row for each step ahead.

        `future` holds each future covariate's values over the horizon.
        """
        layout = self.layout
        self._model.check_outputs()
        rows = self._latest()
        if np.isnan(rows[0]).all():
            raise ValueError(f"the last {layout.input_size} steps hold no observation")
        if {name: len(x) for name, x in future.items()} != dict.fromkeys(
            layout.future, layout.horizon
        ):
            raise ValueError(f"future must hold {layout.horizon} values of each of {layout.future}")
        ahead = [[self._number(name, x) for x in future[name]] for name in layout.future]
        inputs = self._inputs(rows, np.reshape(ahead, (-1, layout.horizon)))
        tensors: Any = (x if x is None else x[None] for x in inputs)
        steps = pd.RangeIndex(1, layout.horizon + 1, name="step") + layout.shift
        return pd.DataFrame(self._model(Inputs(*tensors))[0, 0].numpy(), steps, layout.outputs)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the state, without the model. A crash while writing leaves the older file."""
        partial = Path(f"{path}.partial")
        with partial.open("wb") as file:
            np.savez(
                file,
                rows=self._rows,
                count=self._count,
                model=self._model_id,
                series=self._series_id,
            )
        partial.replace(path)

    def restore(self, path: str | PathLike[str]) -> None:
        """Carry on from a state that a stream of the same model and series saved."""
        with np.load(path) as saved:
            if saved.get("model") != self._model_id or saved["rows"].shape != self._rows.shape:
                raise ValueError(f"{path} is not the state of a stream of this model")
            if saved["series"] != self._series_id:
                raise ValueError(
                    f"{path} is the state of another series: its id and static covariates are "
                    f"{saved['series']}, and this stream's are {self._series_id}"
                )
            self._rows, self._count = saved["rows"], int(saved["count"])
