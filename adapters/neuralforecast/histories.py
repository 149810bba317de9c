"""Reading all of a history, in one scan for all the windows that the host cuts from it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from koss_plugins.adapters.limits import SAMPLE_POINTS
from koss_plugins.adapters.neuralforecast.base import NeuralForecastAdapter
from koss_plugins.networks import Forecast, Window
from koss_plugins.networks.filtering import FilterNetwork
from koss_plugins.networks.window import mapped


class HistoryAdapter(NeuralForecastAdapter):
    """Without `input_size` the host's windows only say which forecasts it wants, and when."""

    network: Any
    input_size: int
    valid_batch_size: int
    _scanned: Forecast | None = None
    _asked: Tensor | None = None

    @property
    def reads_all(self) -> bool:
        return self._given["input_size"] is None and isinstance(self.network, FilterNetwork)

    def predict(
        self, dataset: Any, test_size: Any = None, step_size: int = 1, *args: Any, **kwargs: Any
    ) -> Any:
        self._take_width(dataset)
        lookback = self.input_size
        if self.reads_all:  # an explanation takes gradients through the host's own windows
            is_explained = kwargs.get("explainer_config") is not None
            self.input_size = max(2, int(dataset.max_size) - self.test_size) if is_explained else 1
        try:
            with self._bounded_batches(dataset, self.test_size, step_size):
                return super().predict(dataset, test_size, step_size, *args, **kwargs)
        finally:
            self.input_size, self.network.shows_progress = lookback, False

    def on_predict_start(self) -> None:
        super().on_predict_start()
        self.network.shows_progress = self.trainer.progress_bar_callback is not None

    @contextmanager
    def _bounded_batches(self, dataset: Any, steps: int, stride: int) -> Iterator[None]:
        """All the forecasts of a batch of series are held at once."""
        windows, asked = 1 + max(0, steps - self.h) // stride, self.valid_batch_size
        points = windows * (self.input_size + self.h) * len(dataset.temporal_cols)
        if not self.MULTIVARIATE:
            self.valid_batch_size = max(1, min(asked, SAMPLE_POINTS // points))
        try:
            yield
        finally:
            self.valid_batch_size, self._scanned, self._asked = asked, None, None

    def whole_series(self, batch: dict[str, Any], temporal: Tensor, ahead: int = 0) -> Window:
        """A batch row for each series. The last `ahead` steps give only future covariates."""
        columns, steps = batch["temporal_cols"], temporal.shape[-1] - ahead
        mask = temporal.mT[:, :steps, [columns.get_loc("available_mask")]] > 0

        def covariates(kind: str, x: Any, columns: Any) -> Tensor | None:
            if not (names := getattr(self, f"{kind}_exog_list")):
                return None
            return self.embedded(kind, x[..., columns.get_indexer(names)])

        whole = {
            "insample_y": torch.where(mask, temporal.mT[:, :steps, [batch["y_idx"]]], 0),
            "insample_mask": mask,
            "hist_exog": covariates("hist", temporal.mT[:, :steps], columns),
            "futr_exog": covariates("futr", temporal.mT, columns),
            "stat_exog": covariates("stat", batch.get("static"), batch.get("static_cols")),
        }
        return self._to_window(whole, multivariate=False)

    def _create_windows(self, batch: dict[str, Any], step: str) -> Any:
        self._scanned = self._asked = None
        if self.reads_all and (step == "val" or (step == "predict" and self.input_size == 1)):
            self._scanned = self._backtest(batch, step)
        return super()._create_windows(batch, step)

    def _backtest(self, batch: dict[str, Any], step: str) -> Forecast:
        temporal, length = batch["temporal"], batch["temporal"].shape[-1] - self.test_size
        size, stride = max(self.test_size, self.h), getattr(self, "predict_step_size", 1)
        if step == "val":
            length, size, stride = length - self.val_size, self.val_size, self.step_size
        lead = max(0, 1 - length)  # an origin before the first row
        origins = range(lead + length - 1, lead + length + size - self.h, stride)
        end = origins[-1] + 1 + self.h - lead
        window = self.whole_series(batch, pad(temporal, (lead, end - temporal.shape[-1])), self.h)
        if self.MULTIVARIATE:
            window = window.map(lambda x: x.flatten(0, 1)[None])
        return self.network.backtest(window, origins)

    def _sample_windows(
        self,
        windows_temporal: Tensor,
        static: Any,
        static_cols: Any,
        temporal_cols: Any,
        w_idxs: Tensor,
        final_condition: Tensor,
        sample_weight: Any = None,
    ) -> dict[str, Any]:
        self._asked = final_condition[w_idxs]
        columns = static, static_cols, temporal_cols
        return super()._sample_windows(
            windows_temporal, *columns, w_idxs, final_condition, sample_weight
        )

    def forecast(self, windows_batch: dict[str, Any]) -> Forecast:
        if self._scanned is None:
            return super().forecast(windows_batch)
        return mapped(self._scanned, lambda x: x[self._asked])
