"""Training a `WindowNetwork` in the host's own step, on one origin to each window."""

from contextlib import suppress
from typing import Any

import torch
from neuralforecast.losses.pytorch import MAE
from neuralforecast.tsdataset import TimeSeriesLoader
from torch import Tensor

from koss_plugins.adapters.limits import SAMPLE_POINTS, calibration_windows
from koss_plugins.adapters.neuralforecast.base import NeuralForecastAdapter
from koss_plugins.adapters.neuralforecast.lazy_windows import LazyWindows, NoWindowsError
from koss_plugins.adapters.neuralforecast.outputs import has_units
from koss_plugins.layers.normalisation import standardise
from koss_plugins.networks import Forecast, Window
from koss_plugins.networks.monitor import FitMonitor
from koss_plugins.networks.objective import magnification, objective, spectral_term
from koss_plugins.networks.windowed import WindowNetwork


class WindowTraining(LazyWindows, NeuralForecastAdapter):
    network: WindowNetwork

    # The host's step passes one tensor along. These wait here for a later part of the same step.
    _series_zoom: Tensor | None = None
    _zoom: Tensor | None = None
    _wants_truth = False
    _truth: tuple[Tensor, Tensor] | None = None
    _penalty: Tensor | None = None

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.monitor = FitMonitor()
        drawn = self.network_config.series_in_step(self.n_series)
        # A threshold of availability is a statement about all the series together.
        if drawn < self.n_series and not (
            self.min_insample_fraction or self.min_outsample_fraction
        ):
            self.batch_size, self.drop_last_loader = drawn, True
            self.valid_batch_size = self.n_series  # a larger batch would be dropped as incomplete

    def setup(self, stage: str) -> None:
        """Calibrate on the training part, once. A later `fit` carries on from the weights."""
        if stage == "fit":
            self.train()
            self.monitor = FitMonitor()
            if not self.network.calibrated:
                self.network.calibrate(*self._training_sample(self.trainer.datamodule.dataset))
                if self.trainer.world_size > 1:  # DDP would align the tensors, but not the periods
                    state = self.trainer.strategy.broadcast(self.network.state_dict())
                    self.network.load_state_dict(state)

    def on_train_end(self) -> None:
        if self._best is None:
            self.monitor.check_end(has_units(self.loss))
        super().on_train_end()

    def _sample_windows(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        windows = super()._sample_windows(*args, **kwargs)
        if self._series_zoom is not None:
            drawn = kwargs["final_condition"][kwargs["w_idxs"]]
            self._zoom = kwargs["windows_temporal"].repeated(self._series_zoom)[drawn]
            self._zoom = self._zoom.view(len(drawn), 1, -1)
            windows["temporal"][:, :, 0] *= self._zoom
        return windows

    def _parse_windows(self, batch: dict[str, Any], windows: dict[str, Any]) -> tuple[Any, ...]:
        parts = super()._parse_windows(batch, windows)
        if self._wants_truth:
            target, mask, weight = parts[2], parts[3], windows.get("sample_weight")
            mask = mask if weight is None else mask * weight
            self._truth = target, self.loss._compute_weights(target, mask)
        return parts

    def _forecast(self, window: Window) -> Forecast:
        if self._zoom is None:
            forecast = self.network(window)
        else:  # only the loss is to see it
            zoom = self._zoom.mT
            forecast = self.network(window._replace(values=window.values / zoom))
            forecast = forecast._replace(
                location=forecast.location * zoom, unit=forecast.unit * zoom
            )
        if self.training:
            self.monitor.check_step(forecast)
        self._penalty = forecast.penalty if self.training else None
        if self._truth is not None:
            target, weights = self._truth
            spectral = spectral_term((forecast.location.mT - target) * weights)
            self._penalty = forecast.penalty + self.network_config.spectral_loss * spectral
        return forecast

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        """A batch may hold only series that begin after the training part. Others then stand in."""
        try:
            return self._train_on(batch, batch_idx)
        except NoWindowsError:
            dataset = self.trainer.datamodule.dataset
            for other in TimeSeriesLoader(dataset, batch_size=self.batch_size, shuffle=True):
                with suppress(NoWindowsError):
                    other = self.transfer_batch_to_device(other, self.device, 0)
                    return self._train_on(other, batch_idx)
            raise

    def _train_on(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        if has_units(self.loss) and self.scaler.scaler_type in (None, "identity"):
            training_part = batch["temporal"][..., : -(self.val_size + self.test_size) or None]
            mask = training_part[:, batch["temporal_cols"].get_loc("available_mask")] > 0
            self._series_zoom = magnification(standardise(training_part[:, batch["y_idx"]], mask))
        self._wants_truth = isinstance(self.loss, MAE) and self.network_config.spectral_loss > 0
        try:
            loss = super().training_step(batch, batch_idx)
            self.monitor.losses.append(self.train_trajectories[-1][1])
            assert self._penalty is not None
            return objective(loss, self._penalty, has_units(self.loss))
        finally:
            self._series_zoom = self._zoom = self._truth = self._penalty = None
            self._wants_truth = False

    @torch.no_grad()
    def _training_sample(self, dataset: Any) -> tuple[Window, Tensor, Tensor, float]:
        """The arguments of `Network.calibrate`."""
        width = len(dataset.temporal_cols)
        series = max(self.batch_size, self.n_series, SAMPLE_POINTS // (width * dataset.max_size))
        batch = next(iter(TimeSeriesLoader(dataset, batch_size=series, shuffle=True)))
        batch = self.transfer_batch_to_device(batch, self.device, 0)
        every, static, static_cols, usable, _, columns = self.training_windows(batch)
        most = calibration_windows((self.input_size + self.h) * width, self.n_series)
        drawn = torch.randperm(len(usable))[:most]
        windows = self._sample_windows(every, static, static_cols, columns, drawn, usable)
        sample = self.network_batch(windows, batch["y_idx"])
        available = (
            len(usable) * self.n_series * self.step_size * len(dataset) / len(batch["temporal"])
        )
        return self._to_window(sample), sample["y"].mT, sample["mask"].mT > 0, available
