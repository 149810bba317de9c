"""The training data of one of Darts' datasets as a `training.Panel`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from darts import TimeSeries
from darts.utils.data import ShiftedTorchTrainingDataset
from darts.utils.data.torch_datasets._data_module import TorchDataModule
from darts.utils.utils import n_steps_between
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.data import DataLoader

from koss_plugins._shapes import Float
from koss_plugins.adapters.darts.module import DartsModule
from koss_plugins.adapters.limits import SAMPLE_POINTS, SERIES_PER_BATCH
from koss_plugins.networks import Window
from koss_plugins.training import Panel


def _beside(
    sources: Sequence[TimeSeries], targets: Sequence[TimeSeries], dtype: torch.dtype, ahead: int = 0
) -> Float[Tensor, "batch components time"]:
    """Each source at the times of its target and `ahead` more, with the targets' ends together."""
    length = max(map(len, targets))
    found = np.full((len(targets), sources[0].n_components, length + ahead), np.nan)
    for row, source, target in zip(found, sources, targets, strict=True):
        values = source.random_component_values(copy=False).T
        lead = (
            0
            if source is target
            else n_steps_between(target.start_time(), source.start_time(), target.freq)
        )
        first, last = max(0, -lead), min(len(target) + ahead, len(source) - lead)
        start = length - len(target)
        row[:, start + first : start + max(first, last)] = values[
            :, lead + first : lead + max(first, last)
        ]
    return torch.from_numpy(found).to(dtype)


def _panel(module: DartsModule, window: Window, weight: Tensor | None) -> Panel:
    """Where the model and the loss allow it, each component is drawn by itself."""
    panel = Panel(window, None if weight is None else weight.expand_as(window.values))
    is_separable = module.has_plain_loss() and not module.network.config.multivariate
    return panel.apart() if is_separable else panel


def whole_series(
    module: DartsModule, dataset: Any, chosen: Sequence[int], ahead: int = 0
) -> tuple[Tensor, Any, Any, Any]:
    """What `module.series_of` takes. The future covariates run on for `ahead` steps."""
    targets = [dataset.series[i] for i in chosen]
    dtype = torch.promote_types(module.dtype, torch.float32)
    past, future = (
        source and _beside([source[i] for i in chosen], targets, dtype, steps)[:, None]
        for source, steps in ((dataset.past_covariates, 0), (dataset.future_covariates, ahead))
    )
    static = None
    if dataset.uses_static_covariates_covariates:
        static = torch.tensor(np.stack([x.static_covariates_values() for x in targets])).to(dtype)
    return _beside(targets, targets, dtype), past, future, static


def series_panel(module: DartsModule, dataset: Any, chosen: Sequence[int]) -> Panel:
    window, weight = module.series_of(*whole_series(module, dataset, chosen)), None
    if dataset.sample_weight is not None:
        weights, targets = ([x[i] for i in chosen] for x in (dataset.sample_weight, dataset.series))
        weight = _beside(weights, targets, window.values.dtype)
    return _panel(module, window, weight)


def batch_panel(module: DartsModule, batch: Any) -> Panel:
    """Each sample of a user's own dataset counts as a short series."""
    window, target = module.to_window(batch), module.with_skipped_steps(batch.future_target.mT)
    past = None if window.past is None else pad(window.past, (0, target.shape[-1]), value=torch.nan)
    values = torch.cat([window.values, target], -1)
    weight = batch.sample_weight
    if weight is not None:
        weight = pad(weight.mT, (values.shape[-1] - weight.shape[1], 0), mode="replicate")
    return _panel(module, module.series_of(values, past, window.future, window.static), weight)


def has_whole_series(stock: TorchDataModule) -> bool:
    """Whether the samples are those that the series imply, and are drawn in Darts' own way."""
    is_stock = type(stock.train_dataset).__module__ == ShiftedTorchTrainingDataset.__module__
    return is_stock and not stock.dataloader_kwargs.get("sampler")


class PanelFeed(TorchDataModule):
    """Gives each of an epoch's `steps` the training series, or of very many a random part."""

    def __init__(self, stock: TorchDataModule, module: DartsModule, steps: int) -> None:
        options = stock.dataloader_kwargs | {"shuffle": stock.shuffle}
        sets = stock.train_dataset, stock.val_dataset
        super().__init__(*sets, None, stock.batch_size, None, options)
        self.module, self.steps, self.count = module, steps, len(stock.train_dataset.series)
        shapes = module.network.shapes
        width = shapes.series * (2 + shapes.past_features + shapes.future_features)
        most = max(1, SAMPLE_POINTS // (width * max(map(len, stock.train_dataset.series))))
        chosen = np.linspace(0, self.count - 1, min(most, self.count)).round().astype(int).tolist()
        self.sample, self.sampled = series_panel(module, stock.train_dataset, chosen), len(chosen)

    def _next(self, _: Any) -> Panel:
        if self.sampled == self.count:
            return self.sample
        chosen = torch.randint(self.count, (min(self.sampled, SERIES_PER_BATCH),)).tolist()
        return series_panel(self.module, self.train_dataset, chosen)

    def train_dataloader(self) -> DataLoader:
        processes = self.trainer.world_size if self.trainer else 1
        return DataLoader(range(self.steps * processes), collate_fn=self._next)  # type: ignore[arg-type]
