"""A fitted Darts model, apart from Darts."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import torch
from darts import TimeSeries
from darts.utils.ts_utils import series2seq
from darts.utils.utils import generate_index
from torch import Tensor

from koss_plugins.adapters.darts.data_checks import check_dataset
from koss_plugins.adapters.darts.likelihoods import has_units
from koss_plugins.adapters.darts.module import DartsModule
from koss_plugins.adapters.standalone import Fitted, History, Inputs, Layout, Outlook, Standalone
from koss_plugins.networks import Forecast, Window


class _Standalone(Standalone):
    def __init__(self, module: DartsModule, reads_all: bool) -> None:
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
        super().__init__(module.network, layout, dtype, reads_all)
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

    def draws(self, forecast: Forecast, count: int) -> Tensor | None:
        module = self._module[0]
        if has_units(module.likelihood):  # a point forecast, or quantiles
            return None
        drawn = module.likelihood.sample(module.prediction(forecast).repeat(count, 1, 1, 1))
        return drawn.unflatten(0, (count, -1)).permute(1, 3, 2, 0)


class HostFitted(Fitted):
    def __init__(self, model: Any, name: str | None) -> None:
        if model.model is None:
            raise ValueError("the model has not been fitted")
        self.model, self.train_losses = model, model.model.train_losses
        self.lookback_argument = model.lookback_argument

    def standalone(self, series: list[Any] | None = None) -> Standalone:
        return _Standalone(self.model.model.for_export(), self.model.reads_all)

    def _sources(
        self, data: Any, past_covariates: Any, future_covariates: Any, encode: Callable[..., Any]
    ) -> SimpleNamespace:
        """The series and their covariates, as one of Darts' datasets holds them."""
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
            past, future = encode(targets, past, future)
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
        return as_dataset

    def histories(
        self, data: Any = None, past_covariates: Any = None, future_covariates: Any = None
    ) -> list[History]:
        encode = self.model.generate_fit_encodings
        return self._histories(self._sources(data, past_covariates, future_covariates, encode))

    def outlooks(
        self, data: Any = None, past_covariates: Any = None, future_covariates: Any = None
    ) -> list[Outlook]:
        horizon, shift = self.model.output_chunk_length, self.model.output_chunk_shift
        encode = partial(self.model.generate_fit_predict_encodings, horizon)
        sources, found = self._sources(data, past_covariates, future_covariates, encode), []
        for position, history in enumerate(self._histories(sources)):
            target, future = sources.series[position], None
            times = generate_index(target.end_time(), None, 1 + shift + horizon, target.freq)
            times = times[-horizon:]
            if sources.future_covariates is not None:
                known = sources.future_covariates[position]
                if known.end_time() < times[-1]:
                    raise ValueError(
                        f"future_covariates must reach {times[-1]}, but end at {known.end_time()}"
                    )
                future = _for_each(_at_times(known, times), history.inputs.y)
            found.append(Outlook(history, times, future))
        return found

    def _histories(self, sources: SimpleNamespace) -> list[History]:
        standalone, targets, found = self.standalone(), sources.series, []
        for position, target in enumerate(targets):
            names = [
                c if len(targets) == 1 else f"{c} of series {position}" for c in target.components
            ]
            y, times = torch.tensor(target.values().T, dtype=standalone.dtype), target.time_index
            timed = (
                source and _at_times(source[position], times)
                for source in (sources.past_covariates, sources.future_covariates)
            )
            static = target.static_covariates_values() if standalone.layout.static else None
            covariates = (x if x is None else _for_each(x, y) for x in (*timed, static))
            found.append(History(standalone, names, times, Inputs(y, *covariates)))
        return found


def _for_each(covariates: np.ndarray, y: Tensor) -> Tensor:
    """With a row for each series of `y`."""
    return torch.tensor(covariates, dtype=y.dtype).expand(len(y), *covariates.shape[1:])


def _at_times(covariates: TimeSeries, times: pd.Index) -> np.ndarray:
    """(1, components, time)"""
    return covariates.to_dataframe().reindex(times).to_numpy().T[None]
