"""What NeuralForecast does around a network, as tensor operations that can be exported."""

import copy
from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch
from coreforecast.scalers import LocalBoxCoxScaler
from torch import Tensor
from torch.nn.functional import pad

from koss_plugins.adapters.neuralforecast.outputs import distribution_parameters, to_output
from koss_plugins.adapters.standalone import Inputs, Layout, Standalone
from koss_plugins.networks import Forecast, Window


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


class Frozen(Standalone):
    """Holds the forecaster's scalers, and a copy of the adapter for its embeddings and its loss."""

    def __init__(self, forecaster: Any, model: Any, layout: Layout, rows: list[int]) -> None:
        super().__init__(model.network.for_export(), layout, torch.float32, model.reads_all)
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

    def _columns(self, inputs: Inputs) -> dict[str, Tensor]:
        """Each input by name, as (batch, series, time), behind the forecaster's scalers."""
        layout, found = self.layout, {self.target: inputs.y}
        for names, x in ((layout.past, inputs.past), (layout.future, inputs.future)):
            found |= {} if x is None else zip(names, x.unbind(2), strict=True)
        if inputs.static is not None:
            found |= zip(layout.static, inputs.static[..., None].unbind(2), strict=True)
        scalers = self.scalers | self.static_scalers
        return {k: scalers[k].transform(x) if k in scalers else x for k, x in found.items()}

    def window(self, inputs: Inputs) -> Window:
        model, columns, steps = self._model[0], self._columns(inputs), inputs.y.shape[-1]

        def covariates(kind: str, length: int | None = None) -> Any:
            if not (names := getattr(model, f"{kind}_exog_list")):
                return None
            return model.embedded(
                kind, torch.stack([columns[k][..., :length] for k in names], -1)
            ).mT

        static, y = covariates("stat"), columns[self.target]
        timed = covariates("hist", steps), covariates("futr")
        return model.with_controls(
            Window(y, ~y.isnan(), *timed, None if static is None else static[..., 0])
        )

    def unscale(self, values: Tensor) -> Tensor:
        scaler = self.scalers.get(self.target)
        return values if scaler is None else scaler.inverse(values.flatten(2)).view_as(values)

    def _by_series(self, output: Tensor | Sequence[Tensor]) -> Tensor:
        """From the host's (windows, time, series, ...), or a distribution's parameters as that."""
        x = output if isinstance(output, Tensor) else torch.stack(list(output), -1)
        return (x[..., None] if x.ndim == 3 else x.flatten(3)).transpose(1, 2)

    def _output(self, forecast: Forecast) -> Any:
        loss = self._model[0].loss
        output = loss.domain_map(to_output(forecast, loss))
        if loss.is_distribution_output:
            output = distribution_parameters(output, forecast.location.mT, forecast.unit.mT, loss)
        return output

    def outputs(self, forecast: Forecast) -> Tensor:
        return self.unscale(self._by_series(self._output(forecast)))

    def draws(self, forecast: Forecast, count: int) -> Tensor | None:
        loss = self._model[0].loss
        if not loss.is_distribution_output:
            return None
        return loss.sample(self._output(forecast), count)[0].transpose(1, 2)


class FrozenWithScaler(Frozen):
    """A network of formats 1 to 3 sits behind `scaler_type`, so it needs the host's own batch."""

    def _batch(self, inputs: Inputs) -> dict[str, Any]:
        model, layout, columns = self._model[0], self.layout, self._columns(inputs)
        static = [columns.pop(name).flatten(0, 1) for name in layout.static]
        columns["available_mask"] = 1.0 - inputs.y.isnan().float()
        length = layout.input_size + layout.horizon
        temporal = torch.stack([pad(x, (0, length - x.shape[-1])) for x in columns.values()], -1)
        if not model.MULTIVARIATE:
            temporal = temporal.flatten(0, 1)[:, None]
        windows = {
            "temporal": temporal.permute(0, 2, 3, 1).contiguous(),
            "temporal_cols": pd.Index(list(columns)),
            "static": torch.cat(static, 1) if static else None,
            "static_cols": pd.Index(layout.static),
        }
        return model.network_batch(model.clear_missing(windows), y_idx=0)

    def forward(self, inputs: Inputs) -> Tensor:
        model = self._model[0]
        output = model.loss.domain_map(model(self._batch(inputs)))
        if model.loss.is_distribution_output:
            output = model._distribution_args(output, y_idx=0)
        else:
            output = model._inv_normalization(output, y_idx=0)
        found = self._by_series(output)
        return self.unscale(found.reshape(-1, self.layout.series, *found.shape[2:]))
