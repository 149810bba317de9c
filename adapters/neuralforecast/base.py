"""What every NeuralForecast class of this package shares."""

from typing import Any, ClassVar

import torch
from neuralforecast.common._base_model import BaseModel
from neuralforecast.core import MODEL_FILENAME_DICT
from neuralforecast.tsdataset import TimeSeriesDataset, TimeSeriesLoader
from torch import Tensor

from koss_plugins.adapters.neuralforecast.arguments import sort_arguments
from koss_plugins.adapters.neuralforecast.data_checks import check_histories, check_values
from koss_plugins.adapters.neuralforecast.lazy_windows import LazyWindows
from koss_plugins.adapters.neuralforecast.outputs import count_extras, distribution_frame, has_units, to_output
from koss_plugins.networks import NetworkConfig, Shapes, Window
from koss_plugins.networks.recipe import objective

# Bounds on the look at the training data that comes before the first step.
_CALIBRATION_WINDOWS = 16384
_CALIBRATION_POINTS = 2**24


class NeuralForecastAdapter(LazyWindows, BaseModel):
    """Runs a `Network` inside NeuralForecast. A subclass names its arguments and its config."""

    EXOGENOUS_CAT = True
    config_class: ClassVar[type[NetworkConfig]]
    optimizer: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """The host saves and loads only the classes in its table, and keeps its own there."""
        super().__init_subclass__(**kwargs)
        for name in (cls.__name__.lower(), f"auto{cls.__name__.lower()}"):
            if issubclass(MODEL_FILENAME_DICT.get(name, cls), NeuralForecastAdapter):
                MODEL_FILENAME_DICT[name] = cls

    def __init__(self, **arguments: Any) -> None:
        config, recipe, host = sort_arguments(type(self).__name__, self.config_class, arguments)
        super().__init__(**host)
        self.network_config, self.recipe = config, recipe
        features = self.hist_exog_size, self.futr_exog_size, self.stat_exog_size
        shapes = Shapes(self.input_size, self.h, *features, count_extras(self.loss), self.n_series)
        self.network = config.build(shapes)
        # The host's `forward` can return one tensor only. These wait here for the next step of it.
        self._penalty: Tensor | None = None
        self._frame: tuple[Tensor, Tensor] | None = None
        self._best: tuple[float, dict[str, Tensor]] | None = None

    # From the host's batch to a window, and back.

    def _sample_windows(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Clear what lies under the mask, before a scaler or a loss can meet a NaN there."""
        windows = super()._sample_windows(*args, **kwargs)
        temporal, columns = windows["temporal"], windows["temporal_cols"]
        masked = temporal[:, :, columns.get_loc("available_mask"), None] == 0
        missing = masked | temporal.isnan()
        if not self.training:
            # A forecast may use its horizon's covariates whether or not the target was seen.
            # In training those rows may be the host's padding.
            missing[:, self.input_size :] = ~temporal[:, self.input_size :].isfinite()
        return windows | {"temporal": temporal.masked_fill_(missing, 0), "missing": missing}

    def _normalization(self, windows: dict[str, Any], y_idx: int) -> dict[str, Any]:
        """Keep control columns from the scaler, and mark missing covariates as NaN after it."""
        columns, temporal = windows["temporal_cols"], windows["temporal"]
        controls = [columns.get_loc(name) for name in self.network_config.control_columns.values()]
        unscaled = temporal[:, :, controls]
        temporal = super()._normalization(windows, y_idx)["temporal"]
        temporal[:, :, controls] = unscaled
        for name in self._get_temporal_exogenous_cols(columns):
            at = columns.get_loc(name)
            temporal[:, :, at].masked_fill_(windows["missing"][:, :, at], torch.nan)
        return windows

    def _to_window(self, batch: dict[str, Any]) -> Window:
        def by_series(x: Tensor | None) -> Tensor | None:
            if x is None:
                return None
            return x.permute(0, 3, 1, 2) if self.MULTIVARIATE else x.mT[:, None]

        values, static = batch["insample_y"].mT, batch["stat_exog"]
        past, future = by_series(batch["hist_exog"]), by_series(batch["futr_exog"])
        if static is not None:
            static = static.expand(len(values), -1, -1) if self.MULTIVARIATE else static[:, None]
        controls = {}
        for x, names in ((past, self.hist_exog_list), (future, self.futr_exog_list)):
            numeric = [name for name in names if name not in self.cat_exog_list]  # these come first
            for field, name in self.network_config.control_columns.items():
                if x is not None and name in numeric:
                    controls[field] = x[:, :, numeric.index(name), : self.input_size]
        return Window(values, batch["insample_mask"].mT > 0, past, future, static, **controls)

    def forward(self, windows_batch: dict[str, Any]) -> Tensor:
        forecast = self.network(self._to_window(windows_batch))
        if self.training:
            self._penalty = forecast.penalty
        if self.loss.is_distribution_output:
            self._frame = forecast.location.mT, forecast.unit.mT
        return to_output(forecast, self.loss)

    def _get_loc_scale(self, y_idx: int, add_channel_dim: bool = False) -> tuple[Tensor, Tensor]:
        """The first call after `forward` places a distribution, so it gets the network's frame."""
        loc, scale = super()._get_loc_scale(y_idx, add_channel_dim)
        if self._frame is None:
            return loc, scale
        (location, unit), self._frame = self._frame, None
        # An explainer passes several copies of the batch at once.
        loc, scale = (x.repeat(len(location) // len(x), 1, 1) for x in (loc, scale))
        location = self.scaler.inverse_transform(location, x_shift=loc, x_scale=scale)
        return distribution_frame(location, unit * scale, self.loss)

    def predict_step(self, batch: dict[str, Any], batch_idx: int) -> Any:
        """Past `h`, the host misplaces a last round of fewer than `h` steps. Make it whole."""
        short = self.n_predicts * self.h - self.test_size
        if self.n_predicts == 1 or short <= 0:
            return super().predict_step(batch, batch_idx)
        batch["temporal"] = torch.nn.functional.pad(batch["temporal"], (0, short), value=torch.nan)
        batch["temporal"][:, batch["temporal_cols"].get_loc("available_mask"), -short:] = 0
        self.test_size += short
        try:
            return super().predict_step(batch, batch_idx)
        finally:
            self.test_size -= short

    # Checks on the data.

    def _check_exog(self, dataset: Any) -> None:
        super()._check_exog(dataset)
        if self.MULTIVARIATE and dataset.n_groups != self.n_series:
            raise ValueError(f"n_series is {self.n_series}, but the data has {dataset.n_groups} series")
        if isinstance(dataset, TimeSeriesDataset):
            covariates = self.hist_exog_list + self.futr_exog_list
            check_values(dataset, covariates, self.stat_exog_list, self.network_config)

    def on_predict_start(self) -> None:
        last = self.predict_horizon if self.test_size else 0
        steps_from_end = torch.arange(self.test_size, last - 1, -self.predict_step_size)
        check_histories(self.trainer.datamodule.dataset, self.input_size, steps_from_end)

    # Training.

    def setup(self, stage: str) -> None:
        """Calibrate on the training part, once. A later `fit` carries on from the weights."""
        if stage != "fit" or self.network.calibrated:
            return
        self.train()
        dataset = self.trainer.datamodule.dataset
        width = len(dataset.temporal_cols)
        series = max(self.batch_size, _CALIBRATION_POINTS // (width * dataset.max_size))
        batch = next(iter(TimeSeriesLoader(dataset, batch_size=series, shuffle=True)))
        batch = self.transfer_batch_to_device(batch, self.device, 0)
        every, static, static_cols, usable, _, columns = self._create_windows(batch, "train")
        points = (self.input_size + self.h) * width * self.n_series
        count = max(1, min(_CALIBRATION_WINDOWS // self.n_series, _CALIBRATION_POINTS // points))
        drawn = torch.randperm(len(usable))[:count]
        with torch.no_grad():
            windows = self._sample_windows(every, static, static_cols, columns, drawn, usable)
            parts = self._parse_windows(batch, self._normalization(windows, batch["y_idx"]))
        names = "insample_y", "insample_mask", "y", "mask", "hist_exog", "futr_exog", "stat_exog"
        sample = dict(zip(names, parts, strict=True))
        self.network.calibrate(self._to_window(sample), sample["y"].mT, sample["mask"].mT > 0)

    def configure_optimizers(self) -> dict[str, Any]:
        """The recipe, but for the parts that the user asked the host for."""
        asked, own_schedule = self.optimizer, self.lr_scheduler is None and self.num_lr_decays <= 0
        # Lightning can't clip the scaled gradients of a fused optimizer.
        fused = self.trainer.precision == "32-true" and self.device.type in ("cpu", "cuda")
        self.optimizer = asked or (lambda params, **_: self.recipe.optimizer(self, fused))
        try:
            chosen = super().configure_optimizers()
        finally:
            self.optimizer = asked
        if own_schedule:
            chosen["lr_scheduler"]["scheduler"] = self.recipe.schedule(chosen["optimizer"])
        return chosen

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        loss = super().training_step(batch, batch_idx)
        penalty, self._penalty = self._penalty, None
        assert penalty is not None
        return objective(loss, penalty, has_units(self.loss))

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
