"""A fitted NeuralForecast model, apart from NeuralForecast."""

import copy
from typing import Any

import numpy as np
import pandas as pd
import torch
from coreforecast.grouped_array import GroupedArray
from neuralforecast.tsdataset import TimeSeriesDataset
from torch.nn.functional import pad
from utilsforecast import processing

from koss_plugins.adapters.neuralforecast.base import NeuralForecastAdapter
from koss_plugins.adapters.neuralforecast.frozen import Frozen, FrozenWithScaler
from koss_plugins.adapters.neuralforecast.outputs import is_implicit
from koss_plugins.adapters.standalone import Fitted, History, Inputs, Layout, Outlook, Standalone
from koss_plugins.networks.filtering import FilterNetwork

_MASK = "available_mask"


class HostFitted(Fitted):
    def __init__(self, forecaster: Any, name: str | None) -> None:
        inner = {repr(m): getattr(m, "model", m) for m in forecaster.models}
        ours = {k: m for k, m in inner.items() if isinstance(m, NeuralForecastAdapter)}
        if not forecaster._fitted:
            raise ValueError("the forecaster has not been fitted")
        if name not in ours and (name is not None or len(ours) != 1):
            raise ValueError(f"name must be one of our models in the forecaster: {list(ours)}")
        self.forecaster, self.model = forecaster, ours[name or next(iter(ours))]
        self.train_losses = [loss for _, loss in self.model.train_trajectories]
        self.lookback_argument = self.model.lookback_argument

    def _outputs(self) -> list[str]:
        loss = self.model.loss
        if is_implicit(loss) or getattr(loss, "distribution", None) == "ISQF":
            return []
        names = loss.param_names if loss.is_distribution_output else loss.output_names
        return [name.removeprefix("-").removeprefix("_") or "forecast" for name in names]

    def standalone(self, series: list[Any] | None = None) -> Standalone:
        forecaster, model, rows, names = self.forecaster, self.model, [], None
        if getattr(forecaster, "scalers_", None):
            count = len(forecaster.scalers_[forecaster.target_col].stats_)
            ids = list(getattr(forecaster, "uids", range(count)))
            row_of = {name: row for row, name in enumerate(ids)}
            if unknown := [name for name in series or () if name not in row_of]:
                raise ValueError(f"the forecaster has no scaler for the series {unknown[:10]}")
            rows = [row_of[name] for name in series] if series else list(range(count))
            names = [str(ids[row]) for row in rows]
        vocabularies = forecaster.categorical_vocab_.items()
        layout = Layout(
            model.input_size,
            model.h,
            len(rows) or model.n_series,
            self._outputs(),
            [name for name in model.hist_exog_list if name not in model.futr_exog_list],
            list(model.futr_exog_list),
            list(model.stat_exog_list),
            names,
            {k: list(map(str, codes)) for k, codes in vocabularies if k in model.cat_exog_list},
        )
        kind = Frozen if isinstance(model.network, FilterNetwork) else FrozenWithScaler
        return kind(forecaster, model, layout, rows)

    def _raw_dataset(self, df: Any, static_df: Any) -> tuple[Any, list[Any], Any]:
        host = self.forecaster
        if df is not None:
            encoded = (x if x is None else host._encode_categoricals(x) for x in (df, static_df))
            dataset, ids, _, times = TimeSeriesDataset.from_df(
                *encoded, host.id_col, host.time_col, host.target_col
            )
            return dataset, list(ids), _times_like(times, df[host.time_col])
        if not hasattr(host, "dataset"):
            raise ValueError("the forecaster was saved without its data; pass the frame")
        dataset = copy.deepcopy(host.dataset)
        whole = np.array([0, dataset.n_groups])
        for values, columns, scalers, borders in (
            (dataset.temporal, dataset.temporal_cols, host.scalers_, dataset.indptr),
            (dataset.static, dataset.static_cols, host.static_scalers_, whole),
        ):
            for name, scaler in scalers.items():
                column = values[:, columns.get_loc(name)]
                scaled = GroupedArray(column.contiguous().numpy(), borders)
                column.copy_(torch.from_numpy(scaler.inverse_transform(scaled)))
        self.held_out = self.model.val_size + self.model.test_size
        return dataset, list(host.uids), _times_like(host.ds, host.last_dates)

    def histories(self, data: Any = None, static_df: Any = None) -> list[History]:
        dataset, ids, times = self._raw_dataset(data, static_df)
        self.model._check_exog(dataset)
        shared = None if getattr(self.forecaster, "scalers_", None) else self.standalone()
        observed = dataset.temporal[:, dataset.temporal_cols.get_loc(_MASK), None] > 0
        temporal, borders = torch.where(observed, dataset.temporal, torch.nan), dataset.indptr
        everyone = list(range(len(ids)))
        found = []
        for group in [everyone] if self.model.MULTIVARIATE else [[i] for i in everyone]:
            names = [ids[i] for i in group]
            model = shared or self.standalone(names)
            longest = max(group, key=lambda i: borders[i + 1] - borders[i])
            axis = times[borders[longest] : borders[longest + 1]]
            parts = (temporal[borders[i] : borders[i + 1]].T for i in group)
            values = torch.stack(
                [pad(x, (len(axis) - x.shape[1], 0), value=torch.nan) for x in parts]
            )
            past, future = (
                values[:, dataset.temporal_cols.get_indexer(kind)] if kind else None
                for kind in (model.layout.past, model.layout.future)
            )
            static = None
            if model.layout.static:
                static = dataset.static[group][
                    :, dataset.static_cols.get_indexer(model.layout.static)
                ]
            inputs = Inputs(values[:, dataset.y_idx], past, future, static)
            found.append(History(model, names, axis, inputs))
        return found

    def outlooks(
        self, data: Any = None, static_df: Any = None, futr_df: Any = None
    ) -> list[Outlook]:
        host, histories = self.forecaster, self.histories(data, static_df)
        keys, horizon = [host.id_col, host.time_col], self.model.h
        rows, names = host.make_future_dataframe(data, horizon), histories[0].model.layout.future
        if names and futr_df is None:
            raise ValueError(f"pass futr_df, with the coming values of {names}")
        if names:
            expected = len(rows)
            rows = processing.join(rows, host._encode_categoricals(futr_df), keys)
            if len(rows) != expected:
                raise ValueError("futr_df must have each row of make_future_dataframe(), once")
        times = _times_like(processing.to_numpy(rows[keys[1:]])[:, 0], rows[host.time_col])
        values = torch.tensor(processing.to_numpy(rows[names]).astype("f4")) if names else None
        ids = pd.Index(rows[host.id_col].to_list()[::horizon])
        found = []
        for history in histories:
            own = horizon * ids.get_indexer(history.names)[:, None] + np.arange(horizon)
            found.append(
                Outlook(history, times[own[0]], values if values is None else values[own].mT)
            )
        return found


def _times_like(times: np.ndarray, column: Any) -> pd.Index:
    """The host keeps times without their zone."""
    zone = getattr(column.dtype, "tz", None) or getattr(column.dtype, "time_zone", None)
    return pd.Index(times) if zone is None else pd.to_datetime(times, utc=True).tz_convert(zone)
