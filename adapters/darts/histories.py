"""Forecasting in Darts: one scan of a series for all its origins, and one for all samples."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch
from darts.utils.data import SequentialTorchInferenceDataset
from darts.utils.data.torch_datasets.utils import PLModuleInput, TorchInferenceBatch
from torch import Tensor

from koss_plugins.adapters.darts.module import DartsModule
from koss_plugins.adapters.darts.panels import whole_series
from koss_plugins.layers.time_axis import at
from koss_plugins.networks import Forecast
from koss_plugins.networks.window import joined, mapped

_PLACE = "place"


class Histories(SequentialTorchInferenceDataset):
    """For a model that reads all of a history. A sample holds one step, and says where it lies."""

    is_predicted = False
    """Whether the samples go to a `PredictingModule`. Nothing else can read them."""

    def ends(self, position: int) -> range:
        """Where the histories of a series end, counted back from its own end."""
        if self.bounds is None:
            return range(1)
        first, last = (int(end) - len(self.series[position]) for end in self.bounds[position])
        return range(first, last + 1, self.stride)

    def __getitem__(self, index: int) -> Any:
        if not self.is_predicted:
            raise ValueError(
                "SHAP values belong to the lags of a window, so give the model an "
                "input_chunk_length, or use koss_plugins.insight.explain"
            )
        sample, place = super().__getitem__(index), (index, 0)
        if self.bounds is not None:
            position, end = self._find_list_index(index, self.cum_lengths, self.bounds, self.stride)
            place = position, int(end - self.bounds[position, 0]) // self.stride
        sample.series_schema[_PLACE] = place
        return sample


class PredictingModule(DartsModule):
    input_chunk_length: int
    _distinct: int | None = None
    """The rows of a batch, where Darts repeats them to draw samples from the same forecasts."""
    _known: Forecast | None = None

    def on_predict_start(self) -> None:
        super().on_predict_start()
        self._scanned: dict[int, Forecast] = {}
        self.network.shows_progress = self.trainer.progress_bar_callback is not None

    def on_predict_end(self) -> None:
        super().on_predict_end()
        self._scanned, self.network.shows_progress = {}, False

    def predict_step(self, batch: TorchInferenceBatch, *args: Any, **kwargs: Any) -> Any:
        if self._trainer is None or not self.trainer.predicting:  # as when SHAP calls
            return super().predict_step(batch, *args, **kwargs)
        dataset, lookback = self.trainer.predict_dataloaders.dataset, self.input_chunk_length
        is_fed_back = not self.pred_n <= self.pred_roll_size == self.output_chunk_length
        self._distinct = None if is_fed_back or self.pred_mc_dropout else len(batch.past_target)
        try:
            if isinstance(dataset, Histories):
                places = [schema.pop(_PLACE) for schema in batch.series_schema]
                if self._distinct:
                    self._known = self._from_one_scan(dataset, places)
                else:
                    batch = self._with_histories(batch, dataset, places)
                    self.input_chunk_length = batch.past_target.shape[1]
            return super().predict_step(batch, *args, **kwargs)
        finally:
            self._distinct, self._known, self.input_chunk_length = None, None, lookback

    def check_window(self, x: PLModuleInput) -> None:
        if self._known is None:
            super().check_window(x)

    def forecast(self, x_in: PLModuleInput) -> Forecast:
        if self._distinct is None:
            return super().forecast(x_in)
        if self._known is None:
            self._known = self.network(self.to_window(x_in).part(slice(self._distinct)))
        copies = len(x_in.past_target) // self._distinct
        return mapped(self._known, lambda x: x.repeat(copies, *[1] * (x.ndim - 1)))

    def _whole(self, dataset: Histories, positions: Sequence[int], ahead: int) -> list[Any]:
        found = whole_series(self, dataset, positions, ahead)
        return [x if x is None else x.to(self.device) for x in found]

    def _from_one_scan(self, dataset: Histories, places: list[tuple[int, int]]) -> Forecast:
        """A series is scanned at its first sample, with the others that have its origins."""
        asked = {
            position: [origin for _, origin in group]
            for position, group in itertools.groupby(places, lambda place: place[0])
        }
        self._scanned = {k: found for k, found in self._scanned.items() if k in asked}
        groups = defaultdict(list)
        for position in asked:
            if position not in self._scanned:
                groups[dataset.ends(position)].append(position)
        for ends, positions in groups.items():
            window = self.series_of(*self._whole(dataset, positions, self.network.shapes.horizon))
            origins = [window.mask.shape[-1] - 1 + end for end in ends]
            found = self.network.backtest(window, origins, self.output_chunk_shift)
            for row, position in enumerate(positions):
                own = slice(row * len(ends), (row + 1) * len(ends))
                self._scanned[position] = mapped(found, itemgetter(own))
        return joined([mapped(self._scanned[k], itemgetter(i)) for k, i in asked.items()], axis=0)

    def _with_histories(
        self, batch: TorchInferenceBatch, dataset: Histories, places: list[tuple[int, int]]
    ) -> TorchInferenceBatch:
        """Forecasts that are fed back push out as many of the oldest steps, so those are blank."""
        values, past, future, _ = self._whole(dataset, [position for position, _ in places], 0)
        ends = values.new_tensor([dataset.ends(k)[origin] for k, origin in places]).long()
        steps = ends[:, None] + torch.arange(-self.pred_n, values.shape[-1], device=ends.device)

        def cut(x: Tensor | None) -> Tensor | None:
            if x is None:
                return None
            found = at(x.flatten(1, -2).mT, steps)
            return found.masked_fill(steps[..., None] < 0, torch.nan).to(batch.past_target)

        return batch.replace(
            past_target=cut(values),
            past_covariates=cut(past),
            historic_future_covariates=cut(future),
        )
