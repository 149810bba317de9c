"""A fitted NeuralForecast model, apart from NeuralForecast."""

import copy
from typing import Any

import numpy as np
import pandas as pd
import torch
from coreforecast.grouped_array import GroupedArray
from coreforecast.scalers import LocalBoxCoxScaler
from neuralforecast.tsdataset import TimeSeriesDataset
from torch import Tensor
from torch.nn.functional import pad

from koss_plugins.adapters.neuralforecast.base import NeuralForecastAdapter
from koss_plugins.adapters.neuralforecast.outputs import is_implicit
from koss_plugins.adapters.standalone import Fitted, History, Inputs, Layout, Standalone
from koss_plugins.networks import Window

_MASK = "available_mask"


class _LocalScaler:
    """The host's `local_scaler_type` of one column, on (batch, series, time)."""

    def __init__(self, scaler: Any, rows: Any) -> None:
        self.is_power = isinstance(scaler, LocalBoxCoxScaler)
        stats = torch.tensor(scaler.stats_[rows], dtype=torch.float32)
        self.first, second = stats[:, :1], stats[:, 1:]
        self.scale = torch.where(second.abs() < torch.finfo().eps, 1, second)
        self.is_log = self.first.abs() < 1e-6
        self.power = torch.where(self.is_log, 1, self.first)

    def transform(self, x: Tensor) -> Tensor:
        if self.is_power:
            return torch.where(self.is_log, x.log(), (x**self.power - 1) / self.power)
        return (x - self.first) / self.scale

    def inverse(self, z: Tensor) -> Tensor:
        if self.is_power:
            base = z * self.power + 1
            return torch.where(self.is_log, z.exp(), base.sign() * base.abs() ** (1 / self.power))
        return z * self.scale + self.first


def _frozen_copy(model: Any) -> Any:
    """A copy that shares no layer with `model`, and has no network."""
    model = copy.copy(model)
    scaler = copy.copy(model.scaler)
    scaler.x_shift = scaler.x_scale = model._forecast = None  # of the last batch, with its graph
    model._modules = copy.deepcopy(model._modules | {"network": None, "scaler": scaler})
    return model.cpu().float().eval().requires_grad_(False)


class _Standalone(Standalone):
    """Builds the host's own batch, and lets a copy of the adapter do the rest."""

    def __init__(self, forecaster: Any, model: Any, layout: Layout, rows: list[int]) -> None:
        super().__init__(model.network.for_export(), layout, torch.float32)
        model = _frozen_copy(model)
        model.network = self.network
        for module in model.modules():
            if isinstance(module, torch.nn.Embedding):  # the host does this at each look-up
                module.weight[0] = module.weight[1:].mean(0)
        model._lookup_embedding = lambda embedding, codes: embedding(codes)
        self._model = [model]  # in a list, so that an export doesn't trace into Lightning

        controls = model.network_config.control_columns.values()
        self.target = forecaster.target_col
        scalers = getattr(forecaster, "scalers_", {}).items()
        self.scalers = {k: _LocalScaler(s, rows) for k, s in scalers if k not in controls}
        static = getattr(forecaster, "static_scalers_", {}).items()
        self.static_scalers = {name: _LocalScaler(scaler, [0]) for name, scaler in static}

    def _batch(self, inputs: Inputs) -> dict[str, Any]:
        model, layout = self._model[0], self.layout
        ahead = (0, layout.horizon)
        columns = {
            self.target: pad(inputs.y, ahead),
            _MASK: pad(1.0 - inputs.y.isnan().float(), ahead),
        }
        if inputs.past is not None:
            columns |= zip(layout.past, pad(inputs.past, ahead).unbind(2), strict=True)
        if inputs.future is not None:
            columns |= zip(layout.future, inputs.future.unbind(2), strict=True)
        for name in columns.keys() & self.scalers.keys():
            columns[name] = self.scalers[name].transform(columns[name])
        temporal = torch.stack(list(columns.values()), dim=-1)
        if not model.MULTIVARIATE:
            temporal = temporal.flatten(0, 1)[:, None]

        static = None
        if inputs.static is not None:
            named = zip(
                layout.static, inputs.static.flatten(0, 1)[..., None].unbind(1), strict=True
            )
            own = self.static_scalers
            static = torch.cat([own[k].transform(x) if k in own else x for k, x in named], dim=1)
        windows = {
            "temporal": temporal.permute(0, 2, 3, 1).contiguous(),
            "temporal_cols": pd.Index(list(columns)),
            "static": static,
            "static_cols": pd.Index(layout.static),
        }
        return model.network_batch(model.clear_missing(windows), y_idx=0)

    def window(self, inputs: Inputs) -> Window:
        model = self._model[0]
        return model._to_window(self._batch(inputs), model.MULTIVARIATE)

    def _by_series(self, x: Tensor) -> Tensor:
        """From the host's (windows, time, series, outputs)."""
        return x.transpose(1, 2).reshape(-1, self.layout.series, *x.shape[1::2])

    def _locally_unscaled(self, x: Tensor) -> Tensor:
        scaler = self.scalers.get(self.target)
        return x if scaler is None else scaler.inverse(x.flatten(2)).view_as(x)

    def unscale(self, values: Tensor) -> Tensor:
        raw = self._model[0]._inv_normalization(values.mT, y_idx=0)
        return self._locally_unscaled(self._by_series(raw[..., None]))[..., 0]

    def forward(self, inputs: Inputs) -> Tensor:
        model = self._model[0]
        output = model.loss.domain_map(model(self._batch(inputs)))
        if not model.loss.is_distribution_output:
            forecast = model._inv_normalization(output, y_idx=0)
            forecast = forecast if forecast.ndim == 4 else forecast[..., None]
            return self._locally_unscaled(self._by_series(forecast))
        parameters = torch.stack(model.loss.scale_decouple(output, *model._get_loc_scale(0)), -1)
        return self._locally_unscaled(self._by_series(parameters.flatten(3)))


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
            if unknown := [name for name in series or () if name not in ids]:
                raise ValueError(f"the forecaster has no scaler for the series {unknown}")
            rows = [ids.index(name) for name in series] if series else list(range(count))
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
        return _Standalone(forecaster, model, layout, rows)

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


def _times_like(times: np.ndarray, column: Any) -> pd.Index:
    """The host keeps times without their zone."""
    zone = getattr(column.dtype, "tz", None) or getattr(column.dtype, "time_zone", None)
    return pd.Index(times) if zone is None else pd.to_datetime(times, utc=True).tz_convert(zone)
