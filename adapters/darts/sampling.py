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
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from koss_plugins._shapes import Float
from koss_plugins.adapters.limits import calibration_windows
from koss_plugins.layers.normalisation import Standardised, standardise
from koss_plugins.networks import Shapes
from koss_plugins.networks.objective import magnification

_BY_COMPONENT = ("past_target", "future_target", "sample_weight")
_ZOOMS_AT_ONCE = 2**20  # values


@dataclass(slots=True)
class ZoomedBatch(TorchTrainingBatch):
    zoom: Float[Tensor, "batch 1 components"] | None = None
    """How much to enlarge each series in the loss."""


def _zooms(dataset: ShiftedTorchTrainingDataset) -> Float[np.ndarray, "series components"]:
    frames, arrays = [], [series.all_values(copy=False)[..., 0] for series in dataset.series]
    at_once = max(1, _ZOOMS_AT_ONCE // max(array.size for array in arrays))
    for first in range(0, len(arrays), at_once):
        part = [torch.tensor(array) for array in arrays[first : first + at_once]]
        values = pad_sequence(part, batch_first=True, padding_value=torch.nan).mT
        frames.append(standardise(values, ~values.isnan())[1:])
    shift, scale = (torch.cat(part) for part in zip(*frames, strict=True))
    return magnification(Standardised(shift, shift, scale))[..., 0].numpy()


def _with_components(sample: TorchTrainingSample, at: slice | np.ndarray) -> TorchTrainingSample:
    """What has one column, or one static row, for all components stays as it is."""
    arrays = {name: getattr(sample, name) for name in _BY_COMPONENT}
    changes = {k: x[:, at] for k, x in arrays.items() if x is not None and x.shape[1] > 1}
    if sample.static_covariates is not None and len(sample.static_covariates) > 1:
        changes["static_covariates"] = sample.static_covariates[at]
    return sample.replace(**changes)


class TrainingWindows(TorchTrainingDataset):
    """Pairs each window with its series' zoom. Given `draws`, an epoch is that many random ones.

    Given `width`, each is of that many random components: a network learns more from many dates
    than from many components at one date.
    """

    def __init__(self, windows: Any, draws: int | None, width: int | None) -> None:
        super().__init__()
        self.windows, self.draws, self.width = windows, draws, width
        self.components = windows[0].past_target.shape[1]
        self.zooms = np.ones((1, self.components), np.float32)
        if isinstance(windows, ShiftedTorchTrainingDataset):
            self.zooms = _zooms(windows)

    def __len__(self) -> int:
        return self.draws or len(self.windows)

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[Any]:
        count = len(self.windows)
        at: slice | np.ndarray = slice(None)
        if self.draws:
            # Processes that share a seed get different indices, and so different windows.
            indices = (torch.randint(2**62, (len(indices),)) + torch.tensor(indices)).tolist()
        found = []
        for index in indices:
            window = index % count
            sample = self.windows[window]
            if self.width:
                at = torch.randperm(self.components)[: self.width].numpy()
                sample = _with_components(sample, at)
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
        self, stock: TorchDataModule, batch_size: int, steps: int | None, width: int | None
    ) -> None:
        options = stock.dataloader_kwargs | {"shuffle": stock.shuffle}
        super().__init__(stock.train_dataset, stock.val_dataset, None, batch_size, None, options)
        self.steps, self.width = steps, width

    def train_dataloader(self) -> DataLoader:
        options = self.dataloader_kwargs
        if options["collate_fn"] is not _batch_collate_fn_train or options.get("sampler"):
            return super().train_dataloader()  # the user's own way with the dataset's own samples
        draws = self.steps and self.steps * self.batch_size
        windows = TrainingWindows(self.train_dataset, draws, self.width)
        options = options | {"collate_fn": _collate, "shuffle": self.shuffle}
        return DataLoader(windows, self.batch_size, **options)


def calibration_batch(windows: Any, shapes: Shapes) -> TorchTrainingBatch:
    """Windows in a random order that every process of a distributed fit agrees on."""
    width = 2 + shapes.past_features + shapes.future_features
    most = calibration_windows((shapes.input_size + shapes.horizon) * width, shapes.series)
    drawn = np.random.default_rng(0).choice(len(windows), min(most, len(windows)), replace=False)
    return _batch_collate_fn_train([windows[int(index)] for index in drawn])
