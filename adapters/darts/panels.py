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
    sources: Sequence[TimeSeries], targets: Sequence[TimeSeries], dtype: torch.dtype
) -> Float[Tensor, "batch components time"]:
    """Each source at the times of its target, with the targets' ends together."""
    length = max(map(len, targets))
    found = np.full((len(targets), sources[0].n_components, length), np.nan)
    for row, source, target in zip(found, sources, targets, strict=True):
        values = source.random_component_values(copy=False).T
        lead = (
            0
            if source is target
            else n_steps_between(target.start_time(), source.start_time(), target.freq)
        )
        first, last = max(0, -lead), min(len(target), len(source) - lead)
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


def series_panel(module: DartsModule, dataset: Any, chosen: Sequence[int]) -> Panel:
    targets = [dataset.series[i] for i in chosen]
    dtype = torch.promote_types(module.dtype, torch.float32)
    past, future, weight = (
        None if source is None else _beside([source[i] for i in chosen], targets, dtype)
        for source in (dataset.past_covariates, dataset.future_covariates, dataset.sample_weight)
    )
    static = None
    if dataset.uses_static_covariates_covariates:
        static = torch.tensor(np.stack([one.static_covariates_values() for one in targets])).to(
            dtype
        )
    past, future = (x if x is None else x[:, None] for x in (past, future))
    return _panel(
        module, module.series_of(_beside(targets, targets, dtype), past, future, static), weight
    )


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
