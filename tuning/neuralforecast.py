"""NeuralForecast Auto models, with the staged search built in."""

import copy
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import optuna
import pandas as pd
import torch
from neuralforecast.common._base_auto import BaseAuto, OptunaOptions, RayOptions
from neuralforecast.losses.pytorch import MAE
from ray import tune
from torch import nn

from koss_plugins.adapters.neuralforecast import KOSS, TimePro
from koss_plugins.adapters.neuralforecast.caller import with_unscaled_controls
from koss_plugins.adapters.signatures import named_arguments
from koss_plugins.networks.validation import check_integer
from koss_plugins.tuning import configs
from koss_plugins.tuning.judging import Origins, default_val_size, usual_changes
from koss_plugins.tuning.report import trial_table
from koss_plugins.tuning.search import Options, run_search, trial_devices
from koss_plugins.tuning.spaces import LAST_STAGES, defaults, is_grid, search_space, stages
from koss_plugins.tuning.staging import StagedPlan, baseline_of
from koss_plugins.tuning.studies import run_study
from koss_plugins.tuning.validation import Validation, training_parts, without_test_part


def _losses_on_ray(
    config: dict[str, Any], data: tuple[Validation, bool, dict[str, Any] | None]
) -> np.ndarray:
    """No scheduler may stop the baseline, as the other trials have to beat it."""
    validation, has_scheduler, baseline = data
    is_baseline = baseline is not None and baseline.items() <= config.items()
    return validation.losses(config | trial_devices(), has_scheduler and not is_baseline)


class StagedAuto(BaseAuto):
    """Searches in stages, unless the user brings a `search_alg`.

    Args:
        h: Steps to forecast.
        loss: The training loss. None is MAE.
        config: The space to search. None is `get_default_config`.
        backend: "ray" or "optuna".
        n_series: Number of series in the data, for a multivariate model.
        **host_arguments: The other arguments of the host's Auto models.
    """

    model_class: ClassVar[Any]
    config: Any
    trials: pd.DataFrame | None = None
    """After a staged search, a row for each trial, as `Tuned.trials` has."""

    def __init__(
        self,
        h: int,
        loss: nn.Module | None,
        config: Any,
        backend: str,
        n_series: int | None = None,
        **host_arguments: Any,
    ) -> None:
        check_integer("h", h, 1)
        check_integer("num_samples", host_arguments["num_samples"], 1)
        given = self.get_default_config(h, backend, n_series) if config is None else config
        whole = given if n_series is None else configs.fixed(given, n_series=n_series)
        loss = MAE() if loss is None else loss
        super().__init__(self.model_class, h, loss, config=whole, backend=backend, **host_arguments)
        self.n_series, self.has_own_config = n_series or 1, config is None
        self.scales_series = host_arguments["valid_loss"] is None
        asked = host_arguments["ray_options"] or RayOptions()
        self.cpus, self.gpus = asked.cpus, asked.gpus  # the host would give a trial every CPU

        # A wrong argument shows now, and the host learns of the control columns.
        baseline = self._baseline_model()
        self.control_columns = baseline.network_config.control_columns
        if self.control_columns and "hist_exog_list" not in configs.distributions(self.config):
            self.config = configs.fixed(self.config, hist_exog_list=baseline.hist_exog_list)

    @classmethod
    def get_default_config(cls, h: int, backend: str, n_series: int | None = None) -> Any:
        """The model's `search_space`, with the lookback and the training steps as its last stages.

        Args:
            h: Steps to forecast. The space is the same for all.
            backend: "ray" for a dictionary, or "optuna" for a function of a trial.
            n_series: Number of series in the data, for `AutoTimePro`.
        """
        config: dict[str, Any] = search_space(
            cls.model_class, n_series=n_series or 1, optional=LAST_STAGES
        )
        config |= {"n_series": n_series} if cls.model_class.MULTIVARIATE else {}
        return cls._ray_config_to_optuna(config) if backend == "optuna" else config

    def _baseline_model(self) -> Any:
        usual = defaults(self.model_class, self.n_series)
        settings = configs.at(self.config, baseline_of(configs.distributions(self.config), usual))
        with torch.random.fork_rng(devices=[]):
            return self.model_class(**copy.deepcopy(settings))

    def fit(
        self, dataset: Any, val_size: int = 0, test_size: int = 0, *args: Any, **kwargs: Any
    ) -> Any:
        """Search, and then fit the best configuration.

        Args:
            dataset: The host's.
            val_size: Steps of each series that score the trials. 0 is about a fifth of a series.
            test_size: Steps after those, which no trial sees.
            *args: The host's other arguments.
            **kwargs: The same, by name.
        """
        dataset = with_unscaled_controls(dataset, self.control_columns)
        baseline = self._baseline_model()
        baseline._check_exog(dataset)
        self.n_series = baseline.n_series
        if not val_size and hasattr(dataset, "max_size"):  # one on Spark has none
            lengths = np.diff(getattr(dataset, "indptr", [0, dataset.max_size]))
            val_size = default_val_size(int(np.median(lengths)) - test_size, self.h)
        return super().fit(dataset, val_size, test_size, *args, **kwargs)

    def _prepare(self, dataset: Any, val_size: int, test_size: int) -> tuple[Any, Validation]:
        """The config for this data, and what its trials are scored on."""
        config, history = self.config, training_parts(dataset, val_size + test_size)
        if self.has_own_config:  # the number of series may be new
            own = self.get_default_config(self.h, self.backend, self.n_series)
            config = configs.fixed(own, h=self.h, loss=self.loss, valid_loss=self.valid_loss)
        if hasattr(dataset, "temporal"):  # one of files may not fit in memory
            history = list(history)
            lookback = self._baseline_model().input_size
            config = configs.suited_to(config, self.model_class, lookback, history)
        return config, Validation(
            self.model_class,
            without_test_part(dataset, test_size),
            val_size,
            test_size,
            Origins.within(val_size, self.h, len(dataset)),
            usual_changes(history) if self.scales_series else np.ones(len(dataset)),
            is_watched=bool(self.refit_with_val or self.ray_options.scheduler),
        )

    def _plan(self, config: Any, origins: Origins) -> StagedPlan:
        found = configs.distributions(config)
        usual = defaults(self.model_class, self.n_series)
        return StagedPlan(found, stages(self.model_class, found), usual, self.num_samples, origins)

    def _tune_model(
        self, dataset: Any, val_size: int, test_size: int, search_alg: Any, **_: Any
    ) -> tune.ResultGrid:
        (config, validation), plan = self._prepare(dataset, val_size, test_size), None
        if search_alg is None and not any(map(is_grid, config.values())):
            search_alg = plan = self._plan(config, validation.origins)
        run_config, scheduler = self.ray_options.run_config, self.ray_options.scheduler
        options = Options(
            run_config or tune.RunConfig(callbacks=self.callbacks, verbose=int(self.verbose)),
            scheduler,
            self.cpus,
            self.gpus,
            self.time_budget,
        )
        data = validation, scheduler is not None, plan and plan.trials[0].config
        results = run_search(_losses_on_ray, data, config, search_alg, self.num_samples, options)
        self.trials = plan and trial_table(plan)
        return results

    def _optuna_tune_model(self, dataset: Any, search_alg: Any, **arguments: Any) -> optuna.Study:
        if arguments["distributed_config"] is not None:  # its validation part is on other machines
            return super()._optuna_tune_model(dataset=dataset, search_alg=search_alg, **arguments)
        config, validation = self._prepare(dataset, arguments["val_size"], arguments["test_size"])
        sampler = (self.optuna_options.create_study_kwargs or {}).get("sampler", search_alg)
        plan = self._plan(config, validation.origins) if sampler is None else None
        study = run_study(
            validation.losses,
            config,
            plan or sampler,
            self.optuna_options,
            n_trials=self.num_samples,
            timeout=self.time_budget,
            callbacks=self.callbacks,
            show_progress_bar=self.verbose,
        )
        self.trials = plan and trial_table(plan)
        return study

    def _fit_model(self, cls_model: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        return super()._fit_model(cls_model, copy.deepcopy(config), *args, **kwargs)

    def simulate(self, *args: Any, **kwargs: Any) -> Any:
        """Sample paths from the best model.

        Args:
            *args: Those of the host's `simulate`.
            **kwargs: The same, by name.
        """
        return self.model.simulate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        """Forecast with the best model, and keep its explanations.

        Args:
            *args: Those of the host's `predict`.
            **kwargs: The same, by name.
        """
        forecasts = super().predict(*args, **kwargs)
        self.explanations = self.model.explanations
        return forecasts


class AutoKOSS(StagedAuto):
    """`KOSS`, tuned on validation data. It keeps the defaults unless a trial clearly beats them.

    After a fit, `trials` has a row for each trial, and `results` is Ray's or Optuna's own record.

    Args:
        h: Steps to forecast.
        loss: The training loss, any of NeuralForecast's. None is MAE.
        valid_loss: What scores a trial, in the units of the data. None is `loss`, with each series
            in units of its usual change. A distribution is scored by its quantile loss.
        config: What to search and what to fix. None is `get_default_config`; to fix or add
            arguments, change what that returns.
        search_alg: One of the backend's search algorithms. None is the staged search.
        num_samples: The most trials to run.
        time_budget: Seconds after which the search ends.
        refit_with_val: Whether the final fit leaves the validation part out, as a trial does.
        verbose: Whether to show the search's progress.
        alias: The name of the forecast's column.
        backend: "ray", or "optuna" to run every trial in this process.
        callbacks: The backend's callbacks.
        ray_options: Resources of a trial, a scheduler, and the name and storage of the search.
        optuna_options: Further arguments for Optuna's study.
    """

    model_class = KOSS

    def __init__(
        self,
        h: int,
        loss: nn.Module | None = None,
        valid_loss: nn.Module | None = None,
        config: dict[str, Any] | Callable[[optuna.Trial], dict[str, Any]] | None = None,
        search_alg: Any = None,
        num_samples: int = 12,
        time_budget: float | None = None,
        refit_with_val: bool = False,
        verbose: bool = False,
        alias: str | None = None,
        backend: str = "ray",
        callbacks: list[Any] | None = None,
        ray_options: RayOptions | None = None,
        optuna_options: OptunaOptions | None = None,
    ) -> None:
        super().__init__(**named_arguments(locals()))


class AutoTimePro(StagedAuto):
    """`TimePro`, tuned on validation data. It keeps the defaults unless one is clearly beaten.

    After a fit, `trials` has a row for each trial, and `results` is Ray's or Optuna's own record.

    Args:
        h: Steps to forecast.
        n_series: Number of series in the data. None takes any number.
        loss: The training loss, any of NeuralForecast's. None is MAE.
        valid_loss: What scores a trial, as for `AutoKOSS`.
        config: What to search and what to fix. None is `get_default_config`.
        search_alg: One of the backend's search algorithms. None is the staged search.
        num_samples: The most trials to run.
        time_budget: Seconds after which the search ends.
        refit_with_val: Whether the final fit leaves the validation part out, as a trial does.
        verbose: Whether to show the search's progress.
        alias: The name of the forecast's column.
        backend: "ray", or "optuna" to run every trial in this process.
        callbacks: The backend's callbacks.
        ray_options: Resources of a trial, a scheduler, and the name and storage of the search.
        optuna_options: Further arguments for Optuna's study.
    """

    model_class = TimePro

    def __init__(
        self,
        h: int,
        n_series: int | None = None,
        loss: nn.Module | None = None,
        valid_loss: nn.Module | None = None,
        config: dict[str, Any] | Callable[[optuna.Trial], dict[str, Any]] | None = None,
        search_alg: Any = None,
        num_samples: int = 12,
        time_budget: float | None = None,
        refit_with_val: bool = False,
        verbose: bool = False,
        alias: str | None = None,
        backend: str = "ray",
        callbacks: list[Any] | None = None,
        ray_options: RayOptions | None = None,
        optuna_options: OptunaOptions | None = None,
    ) -> None:
        super().__init__(**named_arguments(locals()))
