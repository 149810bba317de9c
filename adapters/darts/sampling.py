"""Batches from a training dataset of the user's own, whose series are out of sight."""

from typing import Any

import numpy as np
from darts.utils.data.torch_datasets._data_module import TorchDataModule
from darts.utils.data.torch_datasets.utils import (
    TorchTrainingBatch,
    _batch_collate_fn_train,
)
from torch.utils.data import DataLoader, RandomSampler

from koss_plugins.adapters.limits import calibration_windows
from koss_plugins.networks import Shapes


class WindowFeed(TorchDataModule):
    """Darts' data module, with epochs of `steps` random batches if that is given."""

    def __init__(self, stock: TorchDataModule, batch_size: int, steps: int | None) -> None:
        options = stock.dataloader_kwargs | {"shuffle": stock.shuffle}
        self.random_draws: dict[str, Any] = {}
        if steps and not options.get("sampler"):
            sampler = RandomSampler(stock.train_dataset, True, steps * batch_size)
            self.random_draws = {"sampler": sampler, "shuffle": False}
        super().__init__(stock.train_dataset, stock.val_dataset, None, batch_size, None, options)

    def train_dataloader(self) -> DataLoader:
        options = self.dataloader_kwargs | {"shuffle": self.shuffle} | self.random_draws
        return DataLoader(self.train_dataset, self.batch_size, **options)


def calibration_batch(windows: Any, shapes: Shapes) -> TorchTrainingBatch:
    """Windows in a random order that every process of a distributed fit agrees on."""
    width = 2 + shapes.past_features + shapes.future_features
    most = calibration_windows((shapes.input_size + shapes.horizon) * width, shapes.series)
    drawn = np.random.default_rng(0).choice(len(windows), min(most, len(windows)), replace=False)
    return _batch_collate_fn_train([windows[int(index)] for index in drawn])
