"""From the host's batch to a `Window`, and from a `Forecast` back to the host."""

from typing import Any

import torch
from neuralforecast.common._base_model import BaseModel
from torch import Tensor

from koss_plugins.adapters.limits import check_finite
from koss_plugins.adapters.neuralforecast.outputs import distribution_frame, to_output
from koss_plugins.networks import Forecast, Network, NetworkConfig, Window
from koss_plugins.networks.filtering import FilterNetwork


class BatchTranslator(BaseModel):
    """Lets the host's own steps drive a `Network`."""

    network: Network
    network_config: NetworkConfig

    _frame: tuple[Tensor, Tensor] | None = None
    """The host's steps pass one tensor on from `forward`, so a distribution's place waits here."""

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
        return self.clear_missing(super()._sample_windows(*args, **kwargs))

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

    def _forecast(self, window: Window) -> Forecast:
        return self.network(window)

    def forward(self, windows_batch: dict[str, Any]) -> Tensor:
        forecast = self._forecast(self._to_window(windows_batch))
        if self._trainer is not None and self.trainer.predicting:
            check_finite(forecast.location)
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
        return distribution_frame(
            location, unit * scale, self.loss, isinstance(self.network, FilterNetwork)
        )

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
