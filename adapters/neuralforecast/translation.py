"""From the host's batch to a `Window`, and from a `Forecast` back to the host."""

from contextlib import suppress
from typing import Any

import torch
from neuralforecast.common._base_model import BaseModel
from neuralforecast.losses.pytorch import MAE
from neuralforecast.tsdataset import TimeSeriesLoader
from torch import Tensor

from koss_plugins.adapters.limits import SAMPLE_POINTS, calibration_windows, check_finite
from koss_plugins.adapters.neuralforecast.lazy_windows import LazyWindows, NoWindowsError
from koss_plugins.adapters.neuralforecast.outputs import distribution_frame, has_units, to_output
from koss_plugins.layers.normalisation import standardise
from koss_plugins.networks import Network, NetworkConfig, Window
from koss_plugins.networks.monitor import FitMonitor
from koss_plugins.networks.objective import magnification, objective, spectral_term


class BatchTranslator(LazyWindows, BaseModel):
    """Lets the host's own training, validation and prediction steps drive a `Network`."""

    network: Network
    network_config: NetworkConfig
    monitor: FitMonitor

    # The host's steps pass one tensor along. These wait here for a later part of the same step.
    _series_zoom: Tensor | None = None
    _zoom: Tensor | None = None
    _wants_truth = False
    _truth: tuple[Tensor, Tensor] | None = None
    _penalty: Tensor | None = None
    _frame: tuple[Tensor, Tensor] | None = None

    def clear_missing(self, windows: dict[str, Any]) -> dict[str, Any]:
        """Clear what lies under the mask, before a scaler or a loss can meet a NaN there.

        `temporal` is (windows, time, columns, series), and the target is the first column.
        """
        temporal, columns = windows["temporal"], windows["temporal_cols"]
        mask = temporal[:, :, columns.get_loc("available_mask"), None]
        # No loss should hold a series to a forecast from a history that is wholly missing.
        mask[:, self.input_size :] *= mask[:, : self.input_size].amax(1, keepdim=True)
        missing = (mask == 0) | temporal.isnan()
        if not self.training:
            # A forecast may use its horizon's covariates whether or not the target was seen.
            # In training those rows may be the host's padding.
            missing[:, self.input_size :, 1:] = ~temporal[:, self.input_size :, 1:].isfinite()
        return windows | {"temporal": temporal.masked_fill_(missing, 0), "missing": missing}

    def _sample_windows(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        windows = self.clear_missing(super()._sample_windows(*args, **kwargs))
        if self._series_zoom is not None:
            drawn = kwargs["final_condition"][kwargs["w_idxs"]]
            self._zoom = kwargs["windows_temporal"].repeated(self._series_zoom)[drawn]
            self._zoom = self._zoom.view(len(drawn), 1, -1)
            windows["temporal"][:, :, 0] *= self._zoom
        return windows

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

    def _parse_windows(self, batch: dict[str, Any], windows: dict[str, Any]) -> tuple[Any, ...]:
        parts = super()._parse_windows(batch, windows)
        if self._wants_truth:
            target, mask, weight = parts[2], parts[3], windows.get("sample_weight")
            mask = mask if weight is None else mask * weight
            self._truth = target, self.loss._compute_weights(target, mask)
        return parts

    def network_batch(self, windows: dict[str, Any], y_idx: int) -> dict[str, Any]:
        """Scaled and split, as the host's steps hand windows to `forward`, with their futures."""
        parts = self._parse_windows({"y_idx": y_idx}, self._normalization(windows, y_idx))
        names = "insample_y", "insample_mask", "y", "mask", "hist_exog", "futr_exog", "stat_exog"
        return dict(zip(names, parts, strict=True))

    def _to_window(self, batch: dict[str, Any]) -> Window:
        def by_series(x: Tensor | None) -> Tensor | None:
            if x is None:
                return None
            return x.permute(0, 3, 1, 2) if self.MULTIVARIATE else x.mT[:, None]

        values, static = batch["insample_y"].mT, batch["stat_exog"]
        past, future = by_series(batch["hist_exog"]), by_series(batch["futr_exog"])
        if static is not None:
            static = static.reshape(-1, values.shape[1], static.shape[-1])
            static = static.expand(values.shape[0], -1, -1)
        window = Window(values, batch["insample_mask"].mT > 0, past, future, static)
        numeric = (  # these come first
            [name for name in names if name not in self.cat_exog_list]
            for names in (self.hist_exog_list, self.futr_exog_list)
        )
        return window.with_controls(self.network_config.control_columns, *numeric)

    def forward(self, windows_batch: dict[str, Any]) -> Tensor:
        window = self._to_window(windows_batch)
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
        elif self._trainer is not None and self.trainer.predicting:
            check_finite(forecast.location)
        self._penalty = forecast.penalty if self.training else None
        if self._truth is not None:
            target, weights = self._truth
            spectral = spectral_term((forecast.location.mT - target) * weights)
            self._penalty = forecast.penalty + self.network_config.spectral_loss * spectral
        if self.loss.is_distribution_output:
            self._frame = forecast.location.mT, forecast.unit.mT
        return to_output(forecast, self.loss)

    def _get_loc_scale(self, y_idx: int, add_channel_dim: bool = False) -> tuple[Tensor, Tensor]:
        """The first call after `forward` places a distribution, so it gets the network's frame."""
        loc, scale = super()._get_loc_scale(y_idx, add_channel_dim)
        if self._frame is None:
            return loc, scale
        (location, unit), self._frame = self._frame, None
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
