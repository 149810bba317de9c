"""From the host's batch to a `Window`, and from a `Forecast` back to the host."""

from typing import Any

import torch
from neuralforecast.common._base_model import BaseModel
from torch import Tensor

from koss_plugins.adapters.limits import check_finite
from koss_plugins.adapters.neuralforecast.outputs import distribution_parameters, placed, to_output
from koss_plugins.networks import Forecast, Network, NetworkConfig, Window
from koss_plugins.networks.bounds import Limits
from koss_plugins.networks.filtering import FilterNetwork


class BatchTranslator(BaseModel):
    """Lets the host's own steps drive a `Network`."""

    network: Network
    network_config: NetworkConfig

    _limits: Limits | None = None
    _forecast: Forecast | None = None
    """The host's steps pass one tensor on from `forward`, so the whole forecast waits here."""

    def clear_missing(self, windows: dict[str, Any]) -> dict[str, Any]:
        """Clear what lies under the mask, before a scaler or a loss can meet a NaN there.

        `temporal` is (windows, time, columns, series), and the target is the first column.
        """
        temporal, columns = windows["temporal"], windows["temporal_cols"]
        mask = temporal[:, :, columns.get_loc("available_mask"), None]
        if self._trainer is not None and self.trainer.predicting:
            # A window that lies wholly in a gap starts from the last value before it.
            is_empty = mask[:, : self.input_size, 0].amax(1) == 0
            mask[:, 0, 0] += is_empty & temporal[:, 0, 0].isfinite()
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

    def _to_window(self, batch: dict[str, Any], multivariate: bool) -> Window:
        def by_series(x: Tensor | None) -> Tensor | None:
            if x is None:
                return None
            return x.permute(0, 3, 1, 2) if multivariate else x.mT[:, None]

        values, static = batch["insample_y"].mT, batch["stat_exog"]
        past, future = by_series(batch["hist_exog"]), by_series(batch["futr_exog"])
        if static is not None:
            static = static.reshape(-1, values.shape[1], static.shape[-1])
            static = static.expand(values.shape[0], -1, -1)
        return self.with_controls(
            Window(values, batch["insample_mask"].mT > 0, past, future, static)
        )

    def with_controls(self, window: Window) -> Window:
        numeric = (  # these come first
            [name for name in names if name not in self.cat_exog_list]
            for names in (self.hist_exog_list, self.futr_exog_list)
        )
        return window.with_controls(self.network_config.control_columns, *numeric)

    def embedded(self, kind: str, x: Tensor) -> Tensor:
        """The covariates of a kind, along the last axis, with vectors in place of categories."""
        names, categories = (getattr(self, f"{kind}_{x}_list") for x in ("exog", "cat_exog"))
        x = torch.where(x.isinf(), torch.nan, x)
        if categories:
            is_code = torch.tensor([name in categories for name in names], device=x.device)
            x = torch.where(is_code & x.isnan(), 0, x)
        return self._embed_stream(x, names, categories, getattr(self, f"{kind}_cat_embeddings"))

    def forecast(self, windows_batch: dict[str, Any]) -> Forecast:
        return self.network(self._to_window(windows_batch, self.MULTIVARIATE))

    def forward(self, windows_batch: dict[str, Any]) -> Tensor:
        forecast = self.forecast(windows_batch)
        if self._trainer is not None and self.trainer.predicting:
            check_finite(forecast.location)
        self._forecast = forecast
        return to_output(forecast, self.loss)

    def _inv_normalization(self, y_hat: Tensor, y_idx: int) -> Tensor:
        """The first call after `forward` is given its output, unless that is a distribution."""
        if self._forecast is not None and not self.loss.is_distribution_output:
            y_hat, self._forecast = placed(y_hat, self._forecast, self.loss), None
        return super()._inv_normalization(y_hat, y_idx)

    def _distribution_args(self, output: tuple[Tensor, ...], y_idx: int) -> tuple[Tensor, ...]:
        """A distribution is placed by the network's forecast, and not by the scaler alone."""
        assert self._forecast is not None
        (location, unit, _, self._limits), self._forecast = self._forecast, None
        loc, scale = self._get_loc_scale(y_idx)
        location = self.scaler.inverse_transform(location.mT, x_shift=loc, x_scale=scale)
        is_mean = isinstance(self.network, FilterNetwork)
        return distribution_parameters(output, location, unit.mT * scale, self.loss, is_mean)

    def _predict_step_direct_batch(self, *args: Any, **kwargs: Any) -> Tensor:
        """A distribution's mean and quantiles keep the bounds. Its parameters come last."""
        found = super()._predict_step_direct_batch(*args, **kwargs)
        if self._limits is None:
            return found
        values, parameters = found.transpose(1, 2).tensor_split([1 + len(self.loss.quantiles)], -1)
        return torch.cat([self._limits.clip(values), parameters], -1).transpose(1, 2)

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
