"""The life of a Darts model: construction, checks, fitting and saving."""

import dataclasses
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pytorch_lightning as pl
from darts import TimeSeries
from darts.models.forecasting.torch_forecasting_model import (
    MixedCovariatesTorchModel,
)
from darts.utils.data import SequentialTorchInferenceDataset, SequentialTorchTrainingDataset
from darts.utils.serialization import add_safe_globals
from torch import nn

from koss_plugins.adapters.darts.data_checks import check_dataset, check_histories
from koss_plugins.adapters.darts.histories import Histories
from koss_plugins.adapters.darts.module import DartsModule
from koss_plugins.adapters.devices import device_settings
from koss_plugins.adapters.limits import SAMPLE_POINTS, inference_windows
from koss_plugins.networks import NetworkConfig, Recipe
from koss_plugins.networks.base import LONGEST_WINDOW
from koss_plugins.networks.filtering import LONGEST_HISTORY
from koss_plugins.networks.validation import check_integer

_RECIPE = ("learning_rate", "weight_decay", "max_steps")
_EPOCH_STEPS = 100
# These leave the meaning of the weights as it is, so `load_weights` lets them differ.
_TRAINING_ONLY = (
    "periods",
    "bounds",
    "window_map",
    "dropout",
    "mixing_dropout",
    "spectral_loss",
    "series_per_step",
    "gain_l2",
    "backend",
    "gradient_checkpointing",
)


class DartsAdapter(MixedCovariatesTorchModel):
    """Runs a `Network` inside Darts. A subclass names its arguments and its config."""

    config_class: ClassVar[type[NetworkConfig]]
    module_class: ClassVar[type[DartsModule]]
    lookback_argument, batch_argument = "input_chunk_length", "batch_size"
    model: Any
    trainer: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Darts' loaders refuse a class that they haven't been told of."""
        super().__init_subclass__(**kwargs)
        if hasattr(cls, "config_class"):
            add_safe_globals([cls, cls.config_class])

    def __init__(self, **arguments: Any) -> None:
        if arguments["input_chunk_length"] is None:
            arguments["input_chunk_length"] = LONGEST_HISTORY
        own = [field.name for field in dataclasses.fields(self.config_class)]
        self.settings = {name: arguments[name] for name in own}
        self.recipe_settings = {name: arguments[name] for name in _RECIPE}
        self._check_arguments(arguments)

        trainer = arguments.get("pl_trainer_kwargs") or {}
        self.counts_steps = not (
            "n_epochs" in arguments or {"max_epochs", "max_steps"} & {*trainer}
        )
        if not self.counts_steps and arguments["max_steps"] != self.config_class.recipe.max_steps:
            raise ValueError("max_steps and n_epochs both set the length of training; give one")
        if self.counts_steps:
            arguments["n_epochs"] = math.ceil(self.recipe.steps_for(sys.maxsize) / _EPOCH_STEPS)
        super().__init__(**self._extract_torch_model_params(**arguments))

        # The networks normalise each window themselves, and know which outputs to shift back.
        module = self._extract_pl_module_params(**arguments)
        self.pl_module_params = {"loss_fn": nn.L1Loss()} | module
        self.pl_module_params.pop("use_reversible_instance_norm", None)
        rate = {"lr": self.recipe.learning_rate}
        self.pl_module_params["optimizer_kwargs"] = rate | (module.get("optimizer_kwargs") or {})
        self._considers_static_covariates = arguments["use_static_covariates"]

    def _check_arguments(self, arguments: dict[str, Any]) -> None:
        config, _ = self.network_config, self.recipe
        for name in ("input_chunk_length", "output_chunk_length"):
            check_integer(name, arguments[name], 1, LONGEST_WINDOW)
        check_integer("output_chunk_shift", arguments["output_chunk_shift"], 0, LONGEST_WINDOW)
        check_integer("batch_size", arguments.get("batch_size", 1), 1)
        wanted = arguments.get("use_reversible_instance_norm")
        if wanted and not getattr(config, "instance_norm", True):
            raise ValueError("use_reversible_instance_norm contradicts instance_norm=False")

    @property
    def has_batch_size(self) -> bool:
        """Whether the user, or `scale_batch_size`, has set one."""
        return "batch_size" in self.model_params

    @staticmethod
    def _init_trainer(trainer_params: dict[str, Any], max_epochs: int | None = None) -> pl.Trainer:
        settings = trainer_params | device_settings(trainer_params)
        return MixedCovariatesTorchModel._init_trainer(settings, max_epochs)

    @property
    def network_config(self) -> NetworkConfig:
        return self.config_class(**self.settings)

    @property
    def recipe(self) -> Recipe:
        return dataclasses.replace(self.config_class.recipe, **self.recipe_settings)

    @property
    def supports_static_covariates(self) -> bool:
        return True

    @property
    def reads_all(self) -> bool:
        return self.model_params.get("input_chunk_length") is None

    @property
    def min_input_chunk_length(self) -> int:
        return 1 if self.reads_all else self.input_chunk_length

    def generate_predict_encodings(self, *args: Any, **kwargs: Any) -> Any:
        """Darts would encode the times of one input chunk only."""
        if self.reads_all:
            return self.generate_fit_predict_encodings(*args, **kwargs)
        return super().generate_predict_encodings(*args, **kwargs)

    def _create_model(self, train_sample: Any) -> DartsModule:
        own_optimizer = "optimizer_cls" not in self.pl_module_params
        module = self.module_class(
            self.config_class,
            self.settings,
            self.recipe_settings,
            own_optimizer,
            **self.pl_module_params,
        )
        return module.double() if train_sample.past_target.dtype == np.float64 else module

    def _build_train_dataset(self, series: Sequence[TimeSeries], **sources: Any) -> Any:
        """A series that is shorter than the window is padded with missing values."""
        ahead = self.output_chunk_shift + self.output_chunk_length
        histories = [len(one) - ahead for one in series]
        if not 0 < min(histories) < self.min_input_chunk_length:
            return super()._build_train_dataset(series, **sources)
        lengths = {"input_chunk_length": (min(histories), self.input_chunk_length)}
        return SequentialTorchTrainingDataset(series, **sources, **self._chunks() | lengths)

    def _build_inference_dataset(self, n: int, series: Sequence[TimeSeries], **sources: Any) -> Any:
        """A history shorter than the window is a gap at its start."""
        lengths = {"input_chunk_length": (1, 1 if self.reads_all else self.input_chunk_length)}
        kind = Histories if self.reads_all else SequentialTorchInferenceDataset
        dataset = kind(series, n=n, **sources, **self._chunks() | lengths)
        check_dataset(dataset, self.model.names, self.network_config)
        lookback = None if self.reads_all else self.input_chunk_length
        check_histories(dataset.series, lookback, dataset.bounds, dataset.stride)
        return dataset

    def _chunks(self) -> dict[str, Any]:
        return {
            "output_chunk_length": self.output_chunk_length,
            "output_chunk_shift": self.output_chunk_shift,
            "use_static_covariates": self.uses_static_covariates,
        }

    def _setup_for_predict(self, n: int, dataset: Any, **options: Any) -> dict[str, Any]:
        if isinstance(dataset, Histories):
            dataset.is_predicted = True
        if self.model is not None and not (options.get("batch_size") or self.has_batch_size):
            options["batch_size"] = inference_windows(self.model.n_targets)
            if isinstance(dataset, Histories):
                points = self.model.n_targets * max(map(len, dataset.series))
                options["batch_size"] = max(1, min(options["batch_size"], SAMPLE_POINTS // points))
        return super()._setup_for_predict(n, dataset, **options)

    def save(self, path: str | None = None, clean: bool = False) -> None:
        """As for any Darts model, but the weights are always those that the model now has."""
        if self.model is None and path is not None:
            Path(f"{path}.ckpt").unlink(missing_ok=True)
        in_trainer = self.trainer is not None and self.trainer.lightning_module is self.model
        if self.model is not None and not in_trainer and not self.load_ckpt_path:
            self.trainer = self._init_trainer({"accelerator": "cpu", "logger": False})
            self.trainer.strategy.connect(self.model)
        super().save(path and str(path), clean)

    @property
    def _ckpt_skipped_params(self) -> list[str]:
        return [*super()._ckpt_skipped_params, *_RECIPE, *_TRAINING_ONLY]
