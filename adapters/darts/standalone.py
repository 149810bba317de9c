"""A fitted Darts model, apart from Darts."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from darts import TimeSeries
from darts.utils.ts_utils import series2seq
from torch import Tensor

from koss_plugins.adapters.darts.data_checks import check_dataset
from koss_plugins.adapters.darts.module import DartsModule
from koss_plugins.adapters.standalone import Fitted, History, Inputs, Layout, Standalone
from koss_plugins.networks import Forecast, Window


class _Standalone(Standalone):
    def __init__(self, module: DartsModule) -> None:
        shapes, names = module.network.shapes, module.names
        widths = shapes.past_features, shapes.future_features, shapes.static_features
        covariates: dict[str, Any] = {
            kind: names.get(f"{kind}_covariates", [str(i) for i in range(width)])
            for kind, width in zip(("past", "future", "static"), widths, strict=True)
        }
        outputs = ["forecast"] if module.likelihood is None else module.likelihood.parameter_names
        sizes = shapes.input_size, module.output_chunk_length, shapes.series
        layout = Layout(*sizes, list(outputs), shift=module.output_chunk_shift, **covariates)
        dtype = torch.promote_types(module.dtype, torch.float32)
        super().__init__(module.network, layout, dtype)
        self._module = [module]  # in a list, so that an export doesn't trace into Lightning

    def window(self, inputs: Inputs) -> Window:
        return self._module[0].window_of(*inputs)

    def outputs(self, forecast: Forecast) -> Tensor:
        module = self._module[0]
        prediction = module.prediction(forecast)
        if module.likelihood is not None:
            prediction = module.likelihood.predict_likelihood_parameters(prediction).view_as(
                prediction
            )
        return prediction.transpose(1, 2).to(self.dtype)


class HostFitted(Fitted):
    def __init__(self, model: Any, name: str | None) -> None:
        if model.model is None:
            raise ValueError("the model has not been fitted")
        self.model, self.train_losses = model, model.model.train_losses
        self.lookback_argument = model.lookback_argument

    def standalone(self, series: list[Any] | None = None) -> Standalone:
        return _Standalone(self.model.model.for_export())

    def histories(
        self, data: Any = None, past_covariates: Any = None, future_covariates: Any = None
    ) -> list[History]:
        model, trained_on = self.model, self.model.training_series
        if data is None and trained_on is None:
            raise ValueError("the model keeps its data only if that is one series; pass the series")
        targets = series2seq(trained_on if data is None else data)
        past, future = (
            series2seq(given) if given is not None or kept is None else [kept] * len(targets)
            for given, kept in (
                (past_covariates, model.past_covariate_series),
                (future_covariates, model.future_covariate_series),
            )
        )
        if model.encoders is not None and model.encoders.encoding_available:
            past, future = model.generate_fit_encodings(targets, past, future)
        sources = {"past_covariates": past, "future_covariates": future}
        for kind, given in sources.items():
            if (given is not None) != getattr(model, f"uses_{kind}"):
                raise ValueError(f"pass {kind} if, and only if, the model was fitted with them")
        tagged = {"uses_static_covariates_covariates": model.uses_static_covariates}
        as_dataset = SimpleNamespace(series=targets, **sources, **tagged)
        check_dataset(as_dataset, model.model.names, model.network_config)
        if trained_on is not None and len(targets) == 1:
            times, last = targets[0].time_index, trained_on.end_time()
            self.held_out = int((times > last).sum()) if last in times else 0

        standalone, found = self.standalone(), []
        for position, target in enumerate(targets):
            names = [
                c if len(targets) == 1 else f"{c} of series {position}" for c in target.components
            ]
            covariates = (s and _beside(s[position], target) for s in sources.values())
            static = target.static_covariates_values() if standalone.layout.static else None
            inputs: Any = _rows(target.values()), *covariates, static
            sized: Any = (
                x
                if x is None
                else torch.as_tensor(x).to(standalone.dtype).expand(len(names), *x.shape[1:])
                for x in inputs
            )
            found.append(History(standalone, names, target.time_index, Inputs(*sized)))
        return found


def _rows(values: np.ndarray) -> np.ndarray:
    return np.array(values.T)


def _beside(covariates: TimeSeries, target: TimeSeries) -> np.ndarray:
    """(1, components, time), at the target's times."""
    return _rows(covariates.to_dataframe().reindex(target.time_index).to_numpy())[None]
