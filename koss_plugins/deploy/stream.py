"""A fitted model that takes its series one step at a time."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from tqdm.auto import tqdm

from koss_plugins.adapters.standalone import History, Inputs, open_fitted
from koss_plugins.deploy.readings import Reader
from koss_plugins.deploy.replay import Replay
from koss_plugins.layers.carry import flattened, has_begun, unflattened
from koss_plugins.networks.estimates import update
from koss_plugins.networks.scanning import PROGRESS_AFTER, Origins

_NO_COVARIATES: Mapping[str, Any] = {}
_MOST_REPLAYED = 2048  # steps forecast; with more, the arithmetic outweighs the calls
_VALUES_AT_ONCE = 2**21


class Estimate(NamedTuple):
    """What an update gives. In a stream of many series each field is an array, in their order.

    Args:
        value: The filtered value. It is NaN until the first observation.
        gain: How far the observation was believed, from 0 to 1.
        innovation: The observation less what was expected, in its own units. NaN if it is missing.
    """

    value: Any
    gain: Any
    innovation: Any


class Stream:
    """Holds the model's whole state, so that no value is read twice.

    Args:
        model: A fitted `KOSSModel` or `TimeProModel`, or a fitted `NeuralForecast`.
        name: Which of a `NeuralForecast`'s models, if it has more than one of ours.
        series: The series' id, or a list of ids for many series that are updated together. A saved
            state holds them, and a `local_scaler_type` needs them. TimePro needs the list.
        static: The static covariates by name, if the model has any.
    """

    def __init__(
        self,
        model: Any,
        *,
        name: str | None = None,
        series: Any = None,
        static: Mapping[str, Any] = _NO_COVARIATES,
    ) -> None:
        is_many = pd.api.types.is_list_like(series) and not isinstance(series, tuple)
        self.series = pd.Index(series, name="series") if is_many else None
        if self.series is not None and (self.series.has_duplicates or self.series.empty):
            raise ValueError("series must name at least one series, and each of them once")
        ids = list(series) if is_many else None if series is None else [series]
        self._model = open_fitted(model, name).standalone(ids)
        self._model.check_is_current()
        network, self.layout = self._model.network, self._model.layout
        if ids is None and len(self.layout.series_names or ()) > 1:
            raise ValueError("each series has a scaler of its own, so pass series=")
        if not is_many and network.config.mixes_series and network.width.values[0] > 1:
            raise ValueError("TimePro's series inform each other, so pass a list as series=")

        self._reader = reader = Reader(self._model, self.series)
        self._static = reader.table(static, self.layout.static, None)[..., 0]
        # What a step and a forecast read lies in fixed places, as a replay needs it to.
        self._step = self._blank(1 + len(reader.timed), 2)
        self._ahead = self._blank(1 + len(reader.timed), self.layout.horizon)
        self._state = network.new_state(self._model.window(self._inputs(self._step, 1)))
        self._is_replayed = reader.count * (self.layout.horizon + 8) <= _MOST_REPLAYED
        self._update = self._prepared(self._run_update, self._step)

        weights = (x.double().numpy().tobytes() for x in network.state_dict().values())
        self._model_id = hashlib.sha256(b"".join(weights)).hexdigest()
        self._series_id = f"{ids if is_many else series} {self._static.ravel().tolist()}"

    def _blank(self, columns: int, steps: int) -> Tensor:
        return torch.full((self._reader.count, columns, steps), torch.nan, dtype=self._model.dtype)

    def _inputs(self, table: Tensor, steps: int) -> Inputs:
        """From (series, the value and the covariates, time), of which `steps` are history."""
        y, past, future = table[None].split([1, len(self.layout.past), len(self.layout.future)], 2)
        static = torch.tensor(self._static[None], dtype=table.dtype)
        others = (x if x.shape[2] else None for x in (past[..., :steps], future, static))
        return Inputs(y[:, :, 0, :steps], *others)

    def _prepared(self, function: Callable[[], Tensor], table: Tensor) -> Callable[[], Tensor]:
        if not self._is_replayed:
            return torch.no_grad()(function)
        before = flattened(self._state)
        replay = Replay(function, [table, *self._state.values()])
        self._set_state(before)
        return replay

    def _set_state(self, flat: Tensor) -> None:
        for dtype, x in unflattened(flat, self._state).items():
            self._state[dtype].copy_(x)

    def _run_update(self) -> Tensor:
        model, inputs = self._model, self._inputs(self._step, 1)
        return model.in_units(update(model.network, model.window(inputs), self._state), inputs.y)

    def _run_forecast(self) -> Tensor:
        model, network = self._model, self._model.network
        window = model.window(self._inputs(self._ahead, 0))
        found = model.outputs(network.backtest(window, [-1], state=self._state))
        return torch.where(has_begun(self._state)[..., None, None], found, torch.nan)

    @cached_property
    def _forecast(self) -> Callable[[], Tensor]:
        self._model.check_outputs()
        return self._prepared(self._run_forecast, self._ahead)

    @torch.no_grad()
    def _advance(self, table: Tensor) -> None:
        """On a copy, so that Ctrl-C leaves the stream as it was."""
        model, size = self._model, max(1, _VALUES_AT_ONCE // len(table))
        state = {dtype: x.clone() for dtype, x in self._state.items()}
        for part in tqdm(table.split(size, -1), "Scanning", delay=PROGRESS_AFTER, leave=False):
            window = model.window(self._inputs(part, part.shape[-1]))
            model.network.sweep(window, Origins([], 0), None, state, advances=True)
        for dtype, x in state.items():
            self._state[dtype].copy_(x)

    def _skip(self, steps: int) -> None:
        if steps > 16:
            self._advance(self._blank(self._step.shape[1], 1).expand(-1, -1, steps))
            return
        self._step.fill_(torch.nan)
        for _ in range(steps):
            self._update()

    def update(
        self, value: Any, dt: Any = None, covariates: Mapping[str, Any] = _NO_COVARIATES
    ) -> Estimate:
        """Take in the next observation. If it is refused, the stream is as it was.

        Args:
            value: None or NaN if it is missing. For many series it is an array in their order, or
                a pandas Series with their ids as its index.
            dt: The time since the last update: in the unit of the model's `dt_column`, or without
                one in steps. None is the usual step.
            covariates: This step's value of each past and future covariate, by name. For many
                series each is given as `value` is, or as one number for all.
        """
        table, rows = self._reader.steps(value, dt, covariates, None)
        if rows is not None:
            self._skip(int(rows[0]) - 1)
        self._step.numpy()[..., :1] = table
        found = self._update().numpy().reshape(3, -1)
        return Estimate._make(found[:, 0].tolist() if self.series is None else found.copy())

    def _history(self, values: Any, dt: Any, covariates: Mapping[str, Any]) -> tuple[Tensor, Any]:
        """With a missing row for each skipped step, and where the given ones lie."""
        if self.series is None and not hasattr(values, "__len__"):
            values = list(values)
        steps = len(values) if isinstance(values, pd.DataFrame) else np.shape(values)[-1]
        if not steps:
            raise ValueError("values can't be empty")
        table, rows = self._reader.steps(values, dt, covariates, steps)
        if rows is None:
            return torch.from_numpy(table).to(self._model.dtype), slice(None)
        own, found = rows.cumsum() - 1, self._blank(table.shape[1], rows.sum())
        found.numpy()[..., own] = table
        return found, own

    def extend(
        self, values: Any, dt: Any = None, covariates: Mapping[str, Any] = _NO_COVARIATES
    ) -> None:
        """Take in many steps at once, such as the history before the first update.

        Args:
            values: Oldest first. For many series they are an array of (series, steps), or a
                DataFrame with a column for each id.
            dt: As for `update`, for each step.
            covariates: By name. Each is given as `values` is, or as one row for all series.
        """
        self._advance(self._history(values, dt, covariates)[0])

    @torch.no_grad()
    def filter(
        self, values: Any, dt: Any = None, covariates: Mapping[str, Any] = _NO_COVARIATES
    ) -> pd.DataFrame:
        """What a new stream would return for each step, all at once. This one stays as it is.

        Args:
            values: As for `extend`.
            dt: As for `extend`.
            covariates: As for `extend`.
        """
        table, own = self._history(values, dt, covariates)
        inputs: Any = (x if x is None else x[0] for x in self._inputs(table, table.shape[-1]))
        found = History(self._model, [], pd.Index([]), Inputs(*inputs)).estimates(None)[..., own]
        is_labelled = isinstance(values, pd.Series | pd.DataFrame)
        steps = values.index if is_labelled else pd.RangeIndex(found.shape[-1])
        columns = list(Estimate._fields)
        return pd.DataFrame(found.flatten(1).T.numpy(), self._index(steps), columns, dtype=float)

    def _index(self, steps: pd.Index) -> pd.Index:
        return steps if self.series is None else pd.MultiIndex.from_product([self.series, steps])

    @cached_property
    def _axes(self) -> tuple[pd.Index, pd.Index]:
        steps = pd.RangeIndex(1, self.layout.horizon + 1, name="step") + self.layout.shift
        return self._index(steps), pd.Index(self.layout.outputs)

    def forecast(self, future: Mapping[str, Sequence[Any]] = _NO_COVARIATES) -> pd.DataFrame:
        """The forecast after the latest update, with a row for each series and step ahead.

        Among many series, one that has had no observation gets NaN.

        Args:
            future: Each future covariate's values over the horizon, given as for `extend`.
        """
        layout, run = self.layout, self._forecast
        if future or layout.future:
            ahead = self._reader.table(future, layout.future, layout.horizon)
            self._ahead.numpy()[:, 1 + len(layout.past) :] = ahead
        found = run().numpy().reshape(-1, len(layout.outputs))
        if np.isnan(found[0, 0]) and not has_begun(self._state).any():
            raise ValueError("the steps so far hold no observation")
        return pd.DataFrame(found, *self._axes, copy=True)

    @property
    def state(self) -> np.ndarray:
        """A copy, as (series, state_size). An exported step can carry on from it."""
        return flattened(self._state)[0].to(self._model.dtype).numpy()

    def save(self, path: str | PathLike[str]) -> None:
        """Write the state, without the model. A crash while writing leaves the older file.

        Args:
            path: The file to write.
        """
        partial = Path(f"{path}.partial")
        with partial.open("wb") as file:
            np.savez(file, state=self.state, model=self._model_id, series=self._series_id)
        partial.replace(path)

    def restore(self, path: str | PathLike[str]) -> None:
        """Carry on from a saved state.

        Args:
            path: What a stream of the same model and series saved.
        """
        with np.load(path) as saved:
            if saved.get("model") != self._model_id or "state" not in saved:
                raise ValueError(f"{path} is not the state of a stream of this model")
            if saved["series"] != self._series_id:
                raise ValueError(
                    f"{path} is the state of another series: its id and static covariates are "
                    f"{saved['series']!s:.200}, and this stream's are {self._series_id:.200}"
                )
            self._set_state(torch.from_numpy(saved["state"])[None])
