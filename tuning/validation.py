"""Fitting one trial in NeuralForecast, and scoring each of its validation forecasts."""

import copy
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pytorch_lightning as pl
import torch
from neuralforecast.losses.pytorch import MQLoss
from neuralforecast.tsdataset import TimeSeriesDataModule
from ray import tune
from torch import Tensor

from koss_plugins.adapters.neuralforecast.data_checks import rows_ahead
from koss_plugins.adapters.neuralforecast.training import training_values
from koss_plugins.tuning.judging import Origins, pooled

_QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
_REPORTS = 5  # to a scheduler, in one trial


def training_parts(dataset: Any, held_out: int) -> Iterable[Tensor]:
    """The earlier targets of each series, with NaN where missing.

    Args:
        dataset: The host's, in memory or in files.
        held_out: Steps to leave off the end of each series.
    """
    for series in map(dataset.__getitem__, range(len(dataset))):
        rows = series["temporal"][:, :-held_out]
        seen = rows[series["temporal_cols"].get_loc("available_mask")] > 0
        yield torch.where(seen, rows[series["y_idx"]], torch.nan)


def without_test_part(dataset: Any, test_size: int) -> Any:
    """A copy in which the test part is blank.

    Args:
        dataset: The host's.
        test_size: Steps at the end of each series. A dataset of files has none.
    """
    if not test_size:
        return dataset
    blanked = copy.copy(dataset)
    blanked.temporal = dataset.temporal.masked_fill(rows_ahead(dataset, test_size)[:, None], 0)
    return blanked


class Validation(NamedTuple):
    """What the trials of a search share.

    Args:
        model_class: `KOSS` or `TimePro`.
        dataset: The host's.
        val_size: Steps of each series that score a trial.
        test_size: Steps after those, which no trial uses.
        origins: The forecasts that are scored.
        units: What each series is divided by before it is scored.
        is_watched: Whether a fit validates as it goes, as early stopping and schedulers need.
    """

    model_class: Any
    dataset: Any
    val_size: int
    test_size: int
    origins: Origins
    units: np.ndarray
    is_watched: bool

    def losses(self, config: dict[str, Any], reports: bool = False) -> np.ndarray:
        """Fit a model, and give its `pooled` validation losses.

        Args:
            config: The model's arguments.
            reports: Whether to tell a Ray scheduler how the fit goes.
        """
        settings: dict[str, Any] = {"num_sanity_val_steps": 0} | copy.deepcopy(config) | _QUIET
        settings["callbacks"] = [*settings.get("callbacks", ()), _AtOrigins(self.origins)]
        if reports:
            settings["callbacks"].append(_Reporter())
            settings.setdefault("val_check_steps", max(1, self._steps(config) // _REPORTS))
        model = self.model_class(**settings)
        watched = self.val_size * self.is_watched
        model.fit(self.dataset, val_size=watched, test_size=self._held_out - watched)
        return self._score(model)

    @property
    def _held_out(self) -> int:
        return self.val_size + self.test_size

    def _steps(self, config: dict[str, Any]) -> int:
        usual = self.model_class.config_class.recipe.steps_for
        return config.get("max_steps") or usual(training_values(self.dataset, self._held_out))

    def _score(self, model: Any) -> np.ndarray:
        """The host's own validation, as only that takes every loss and every kind of dataset."""
        loss = model.valid_loss
        if loss.is_distribution_output:  # a likelihood has no unit to divide by
            loss = MQLoss(quantiles=loss.quantiles.tolist())
        cases = _Cases(loss, self.units, self.origins.number, model.MULTIVARIATE)
        model.valid_loss, model.test_size = cases.recorder(), self.test_size
        # One device, so that the forecasts come in order.
        own = {"callbacks": [_AtOrigins(self.origins)], "devices": 1, "strategy": "auto"}
        trainer = pl.Trainer(**model.trainer_kwargs | own)
        with model._bounded_batches(self.dataset, self.origins.span, self.origins.stride):
            data = TimeSeriesDataModule(self.dataset, valid_batch_size=model.valid_batch_size)
            trainer.validate(model, datamodule=data, verbose=False)
        return pooled(cases.losses, cases.weights)


class _AtOrigins(pl.Callback):
    """The host would validate at every step. In training, `step_size` keeps its own meaning."""

    def __init__(self, origins: Origins) -> None:
        self.origins = origins

    def on_validation_start(self, trainer: pl.Trainer, module: Any) -> None:
        self.in_training = module.val_size, module.step_size
        module.val_size, module.step_size = self.origins.span, self.origins.stride

    def on_validation_end(self, trainer: pl.Trainer, module: Any) -> None:
        module.val_size, module.step_size = self.in_training


class _Reporter(pl.Callback):
    """Tells Ray the host's validation loss, and how far the fit has come."""

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        percent = 100 * trainer.global_step // max(1, trainer.max_steps)
        if 0 < percent < 100:
            loss = float(trainer.callback_metrics["ptl/val_loss"])
            tune.report({"loss": loss, "percent": percent})


class _Cases:
    """The loss and the weight of each forecast, by series and origin. The host keeps only means."""

    def __init__(self, loss: Any, units: np.ndarray, origins: int, multivariate: bool) -> None:
        self.loss, self.units = loss, units
        self.losses, self.weights = np.zeros((2, len(units), origins))
        self.order = (
            ((series, origin) for origin, series in np.ndindex(origins, len(units)))
            if multivariate
            else np.ndindex(len(units), origins)
        )

    def recorder(self) -> Any:
        """A stand-in for the loss. It has the same class, as the host goes by that."""
        stand_in = copy.copy(self.loss)
        stand_in.__class__ = type("Recorder", (type(self.loss),), {"__call__": self._record})
        return stand_in

    def _record(self, mask: Tensor, **values: Tensor) -> Tensor:
        """Tensors are (windows, steps, series, ...)."""
        for window, column in np.ndindex(mask.shape[0], mask.shape[2]):
            case, part = next(self.order), np.s_[window, None, :, column, None]
            scaled = {name: x[part] / self.units[case[0]] for name, x in values.items()}
            self.losses[case] = float(self.loss(**scaled, mask=mask[part]))
            self.weights[case] = float(mask[part].sum())
        return self.loss(**values, mask=mask)
