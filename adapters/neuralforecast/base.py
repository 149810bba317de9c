"""The life of a NeuralForecast model: construction, registration, checks and fitting."""

import copy
from typing import Any, ClassVar

import torch
from neuralforecast.common._scalers import TemporalNorm
from neuralforecast.core import MODEL_FILENAME_DICT
from neuralforecast.tsdataset import TimeSeriesDataset
from torch import Tensor

from koss_plugins._saved.loading import network_for
from koss_plugins.adapters.checksum import Checksummed
from koss_plugins.adapters.devices import device_settings
from koss_plugins.adapters.limits import SERIES_PER_BATCH, inference_windows
from koss_plugins.adapters.neuralforecast.arguments import sort_arguments
from koss_plugins.adapters.neuralforecast.caller import (
    calling_forecaster,
    with_unscaled_controls,
)
from koss_plugins.adapters.neuralforecast.data_checks import (
    check_histories,
    check_scalers,
    check_targets,
    check_values,
)
from koss_plugins.adapters.neuralforecast.gaps import (
    mend_conformity_scores,
    unscored,
    with_gaps_marked,
)
from koss_plugins.adapters.neuralforecast.outputs import output_shapes
from koss_plugins.adapters.neuralforecast.translation import BatchTranslator
from koss_plugins.networks import NetworkConfig, Shapes
from koss_plugins.networks.filtering import FilterNetwork
from koss_plugins.networks.recipe import can_fuse, schedule


class NeuralForecastAdapter(Checksummed, BatchTranslator):
    """Runs a `Network` inside NeuralForecast. A subclass names its arguments and its config."""

    EXOGENOUS_CAT = True
    config_class: ClassVar[type[NetworkConfig]]
    lookback_argument, batch_argument = "input_size", "windows_batch_size"
    optimizer: Any
    loss: Any
    n_series: int
    lr_decay_steps: int
    trainer_kwargs: dict[str, Any]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """The host saves and loads only the classes in its table, and keeps its own there."""
        super().__init_subclass__(**kwargs)
        if not hasattr(cls, "config_class"):
            return
        for name in (cls.__name__.lower(), f"auto{cls.__name__.lower()}"):
            if issubclass(MODEL_FILENAME_DICT.get(name, cls), NeuralForecastAdapter):
                MODEL_FILENAME_DICT[name] = cls

    def __init__(self, **arguments: Any) -> None:
        config, recipe, host = sort_arguments(type(self).__name__, self.config_class, arguments)
        super().__init__(**host)
        self.network_config, self.recipe = config, recipe
        self.lr_decay_steps = int(self.lr_decay_steps)  # torch 2.16 refuses the host's 1e8
        features = self.hist_exog_size, self.futr_exog_size, self.stat_exog_size
        shapes = Shapes(self.input_size, self.h, *features, series=self.n_series)
        self._use(config.build(shapes._replace(**output_shapes(self.loss))))
        named = "input_size", "n_series", "inference_windows_batch_size", "accelerator", "devices"
        self._given = {name: arguments.get(name) for name in named}
        self._best: tuple[float, dict[str, Tensor]] | None = None

    def _use(self, network: Any) -> None:
        """The filters need raw values. A network of an earlier format keeps its scaler."""
        self.network, is_current = network, isinstance(network, FilterNetwork)
        timed = [*self.hist_exog_list, *self.futr_exog_list]
        features = 1 + sum(name not in self.cat_exog_list for name in timed)
        kind = "identity" if is_current else self.hparams.get("scaler_type", "identity")
        self.scaler = TemporalNorm(kind, dim=1, num_features=features)
        # A category keeps its random code, or the regression's coefficients would go stale.
        for name in ("hist", "futr", "stat"):
            getattr(self, f"{name}_cat_embeddings").requires_grad_(False)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        self._use(network_for(state_dict, f"{prefix}network.", self.network))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _take_width(self, dataset: Any) -> None:
        """Size a multivariate model's batches for the series of `dataset`."""
        if not self.MULTIVARIATE:
            return
        if not hasattr(dataset, "__len__"):
            raise ValueError(
                f"{type(self).__name__} needs all series in one process, and Spark spreads them "
                "over many; use KOSS, or collect the frame with toPandas()"
            )
        if self._given["n_series"] not in (None, series := len(dataset)):
            raise ValueError(f"n_series is {self.n_series}, but the data has {series} series")
        width = self.network_config.series_in_step(series)
        self.n_series = self.valid_batch_size = series
        self.batch_size, self.drop_last_loader = min(series, max(width, SERIES_PER_BATCH)), True
        self.windows_batch_size = self.recipe.windows_per_step(width)
        given = self._given["inference_windows_batch_size"]
        self.inference_windows_batch_size = given or inference_windows(series)

    def _as_given(self, dataset: Any, ahead: int) -> Any:
        """Undo what the host did to gaps and controls. The last `ahead` rows may be blank."""
        if isinstance(dataset, TimeSeriesDataset):
            check_scalers(calling_forecaster())
            check_targets(dataset, ahead)
            dataset = with_gaps_marked(dataset, self.hist_exog_list + self.futr_exog_list)
        return with_unscaled_controls(dataset, self.network_config.control_columns)

    def fit(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        return super().fit(self._as_given(dataset, 0), *args, **kwargs)

    def predict(
        self, dataset: Any, test_size: Any = None, step_size: int = 1, *args: Any, **kwargs: Any
    ) -> Any:
        given = self._as_given(dataset, self.test_size)
        forecasts = super().predict(given, test_size, step_size, *args, **kwargs)
        if (forecaster := calling_forecaster()) is None:
            return forecasts
        if forecaster._add_level:  # this backtest will size conformal intervals
            return unscored(forecasts, dataset, self.test_size, step_size, self.h)
        mend_conformity_scores(forecaster)
        return forecasts

    def simulate(self, *args: Any, **kwargs: Any) -> Any:
        """The host takes a loss's quantiles to be in rising order, and its own losses' aren't."""
        loss = self.loss
        if self.network.shapes.quantiles:
            self.loss = copy.deepcopy(loss)
            self.loss.quantiles.data = loss.quantiles.sort().values
        try:
            return super().simulate(*args, **kwargs)
        finally:
            self.loss = loss

    def _check_exog(self, dataset: Any) -> None:
        """The host calls this before each fit and each forecast."""
        super()._check_exog(dataset)
        self.trainer_kwargs |= device_settings(self._given)
        self._take_width(dataset)
        if isinstance(dataset, TimeSeriesDataset):
            covariates = self.hist_exog_list + self.futr_exog_list
            check_values(dataset, covariates, self.stat_exog_list, self.network_config)

    def on_predict_start(self) -> None:
        ahead = self.predict_horizon if self.test_size else 0
        check_histories(self.trainer.datamodule.dataset, ahead)

    def configure_optimizers(self) -> dict[str, Any]:
        """The recipe, but for the parts that the user asked the host for."""
        asked, own_schedule = self.optimizer, self.lr_scheduler is None and self.num_lr_decays <= 0
        fused = can_fuse(self.trainer.precision, self.device)
        self.optimizer = asked or (lambda params, **kw: self.recipe.optimizer(self, fused, **kw))
        try:
            chosen = super().configure_optimizers()
        finally:
            self.optimizer = asked
        if own_schedule:
            chosen["lr_scheduler"]["scheduler"] = schedule(chosen["optimizer"], self.max_steps)
        return chosen

    def on_validation_end(self) -> None:
        """With early stopping, remember the best weights. The host would keep the last."""
        score = self.trainer.callback_metrics.get(self.val_monitor)
        if self.early_stop_patience_steps <= 0 or self.trainer.sanity_checking or score is None:
            return
        if score < (self._best[0] if self._best else torch.inf):
            self._best = float(score), {k: v.clone() for k, v in self.state_dict().items()}

    def on_train_end(self) -> None:
        if self._best is not None:
            self.load_state_dict(self._best[1])
        self._best = None
