"""Training batches as the recipe wants them, from one of Darts' datasets."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from darts.utils.data import ShiftedTorchTrainingDataset, TorchTrainingDataset
from darts.utils.data.torch_datasets._data_module import TorchDataModule
from darts.utils.data.torch_datasets.utils import (
    TorchTrainingBatch,
    TorchTrainingSample,
    _batch_collate_fn_train,
)
from torch import Tensor
from torch.utils.data import DataLoader

from koss_plugins._shapes import Float
from koss_plugins.layers.normalisation import Standardised, standardise
from koss_plugins.networks.recipe import magnification

_BY_COMPONENT = ("past_target", "future_target", "sample_weight")


@dataclass(slots=True)
class ZoomedBatch(TorchTrainingBatch):
    zoom: Float[Tensor, "batch 1 components"] | None = None
    """How much to enlarge each series in the loss."""


def _zooms(dataset: ShiftedTorchTrainingDataset) -> Float[np.ndarray, "series components"]:
    frames = []
    for series in dataset.series:
        values = torch.tensor(series.all_values(copy=False)[..., 0].T)
        frames.append(standardise(values, ~values.isnan())[1:])
    shift, scale = (torch.stack(part) for part in zip(*frames, strict=True))
    return magnification(Standardised(shift, shift, scale))[..., 0].numpy()


def _one_component(sample: TorchTrainingSample, at: slice) -> TorchTrainingSample:
    """What has one column, or one static row, for all components stays as it is."""
    arrays = {name: getattr(sample, name) for name in _BY_COMPONENT}
    changes = {k: x[:, at] for k, x in arrays.items() if x is not None and x.shape[1] > 1}
    if sample.static_covariates is not None and len(sample.static_covariates) > 1:
        changes["static_covariates"] = sample.static_covariates[at]
    return sample.replace(**changes)


class TrainingWindows(TorchTrainingDataset):
    """Pairs each window with its series' zoom. Given `draws`, an epoch is that many random ones.

    With `one_component`, each is of one random component: a univariate network learns more from
    many dates than from many components at one date.
    """

    def __init__(self, windows: Any, draws: int | None, one_component: bool) -> None:
        super().__init__()
        self.windows, self.draws, self.one_component = windows, draws, one_component
        self.components = windows[0].past_target.shape[1]
        self.zooms = np.ones((1, self.components), np.float32)
        if isinstance(windows, ShiftedTorchTrainingDataset):
            self.zooms = _zooms(windows)

    def __len__(self) -> int:
        return self.draws or len(self.windows)

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[Any]:
        count, at = len(self.windows), slice(None)
        if self.draws:
            # Processes that share a seed get different indices, and so different windows.
            indices = (torch.randint(2**62, (len(indices),)) + torch.tensor(indices)).tolist()
        found = []
        for index in indices:
            component, window = divmod(index % (count * self.components), count)
            sample = self.windows[window]
            if self.one_component:
                at = slice(component, component + 1)
                sample = _one_component(sample, at)
            found.append((sample, self.zooms[window * len(self.zooms) // count, at]))
        return found


def _collate(pairs: list[tuple[TorchTrainingSample, np.ndarray]]) -> ZoomedBatch:
    samples, zooms = zip(*pairs, strict=True)
    batch = _batch_collate_fn_train(list(samples))
    fields = {name: getattr(batch, name) for name in batch.__dataclass_fields__}
    return ZoomedBatch(**fields, zoom=torch.from_numpy(np.stack(zooms))[:, None])


class WindowFeed(TorchDataModule):
    """Darts' data module, with `TrainingWindows` and epochs of `steps` steps if that is given."""

    def __init__(
        self, stock: TorchDataModule, batch_size: int, steps: int | None, one_component: bool
    ) -> None:
        options = stock.dataloader_kwargs | {"shuffle": stock.shuffle}
        super().__init__(stock.train_dataset, stock.val_dataset, None, batch_size, None, options)
        self.steps, self.one_component = steps, one_component

    def train_dataloader(self) -> DataLoader:
        options = self.dataloader_kwargs
        if options["collate_fn"] is not _batch_collate_fn_train or options.get("sampler"):
            return super().train_dataloader()  # the user's own way with the dataset's own samples
        draws = self.steps and self.steps * self.batch_size
        windows = TrainingWindows(self.train_dataset, draws, self.one_component)
        options = options | {"collate_fn": _collate, "shuffle": self.shuffle}
        return DataLoader(windows, self.batch_size, **options)


def calibration_batch(windows: Any, most: int) -> TorchTrainingBatch:
    """Windows in a random order that every process of a distributed fit agrees on."""
    drawn = np.random.default_rng(0).choice(len(windows), min(most, len(windows)), replace=False)
    return _batch_collate_fn_train([windows[int(index)] for index in drawn])
