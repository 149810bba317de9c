"""The life of a NeuralForecast model: construction, registration, checks and fitting."""

from typing import Any, ClassVar

import torch
from neuralforecast.core import MODEL_FILENAME_DICT
from neuralforecast.tsdataset import TimeSeriesDataset
from torch import Tensor

from koss_plugins.adapters.neuralforecast.arguments import sort_arguments
from koss_plugins.adapters.neuralforecast.caller import (
    is_scoring_conformity,
    with_unscaled_controls,
)
from koss_plugins.adapters.neuralforecast.data_checks import (
    check_histories,
    check_targets,
    check_values,
)
from koss_plugins.adapters.neuralforecast.outputs import output_shapes
from koss_plugins.adapters.neuralforecast.translation import BatchTranslator
from koss_plugins.networks import NetworkConfig, Shapes
from koss_plugins.networks.recipe import can_fuse, schedule


class NeuralForecastAdapter(BatchTranslator):
    """Runs a `Network` inside NeuralForecast. A subclass names its arguments and its config."""

    EXOGENOUS_CAT = True
    config_class: ClassVar[type[NetworkConfig]]
    lookback_argument, batch_argument = "input_size", "windows_batch_size"
    host_defaults: ClassVar[dict[str, Any]] = {}
    optimizer: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """The host saves and loads only the classes in its table, and keeps its own there."""
        super().__init_subclass__(**kwargs)
        if not hasattr(cls, "config_class"):
            return
        for name in (cls.__name__.lower(), f"auto{cls.__name__.lower()}"):
            if issubclass(MODEL_FILENAME_DICT.get(name, cls), NeuralForecastAdapter):
                MODEL_FILENAME_DICT[name] = cls

    def __init__(self, **arguments: Any) -> None:
        arguments = self.host_defaults | arguments
        config, recipe, host = sort_arguments(type(self).__name__, self.config_class, arguments)
        super().__init__(**host)
        self.network_config, self.recipe = config, recipe
        features = self.hist_exog_size, self.futr_exog_size, self.stat_exog_size
        shapes = Shapes(self.input_size, self.h, *features, series=self.n_series)
        self.network = config.build(shapes._replace(**output_shapes(self.loss)))
        self._best: tuple[float, dict[str, Tensor]] | None = None

    def fit(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dataset, TimeSeriesDataset):
            check_targets(dataset, 0, sizes_intervals=False)
        dataset = with_unscaled_controls(dataset, self.network_config.control_columns)
        return super().fit(dataset, *args, **kwargs)

    def predict(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        check_targets(dataset, self.test_size, is_scoring_conformity())
        dataset = with_unscaled_controls(dataset, self.network_config.control_columns)
        return super().predict(dataset, *args, **kwargs)

    def _check_exog(self, dataset: Any) -> None:
        super()._check_exog(dataset)
        if self.MULTIVARIATE and dataset.n_groups != self.n_series:
            raise ValueError(
                f"n_series is {self.n_series}, but the data has {dataset.n_groups} series"
            )
        if isinstance(dataset, TimeSeriesDataset):
            covariates = self.hist_exog_list + self.futr_exog_list
            check_values(dataset, covariates, self.stat_exog_list, self.network_config)

    def on_predict_start(self) -> None:
        last = self.predict_horizon if self.test_size else 0
        steps_from_end = torch.arange(self.test_size, last - 1, -self.predict_step_size)
        check_histories(self.trainer.datamodule.dataset, self.input_size, steps_from_end)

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
