"""NeuralForecast Auto models, with the staged search built in."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import optuna
import torch
from neuralforecast.common._base_auto import BaseAuto, OptunaOptions, RayOptions
from neuralforecast.losses.pytorch import MAE
from ray import tune
from ray.tune.search.optuna import OptunaSearch
from ray.tune.search.sample import Domain
from torch import nn

from koss_plugins.adapters.neuralforecast import KOSS, TimePro
from koss_plugins.adapters.neuralforecast.caller import with_unscaled_controls
from koss_plugins.adapters.neuralforecast.data_checks import rows_ahead
from koss_plugins.adapters.neuralforecast.training import training_values
from koss_plugins.adapters.signatures import named_arguments
from koss_plugins.networks.filtering import LONGEST_HISTORY
from koss_plugins.networks.validation import check_integer
from koss_plugins.tuning.search import CHECKS, Options, Reporter, run_search, trial_devices
from koss_plugins.tuning.spaces import (
    UnseenLags,
    defaults,
    is_grid,
    lag_candidates,
    search_space,
    stages,
)
from koss_plugins.tuning.staging import StagedSampler

_QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}


def _validation_loss(config: dict[str, Any], data: tuple[Any, ...], reporter: Reporter) -> float:
    cls, dataset, val_size, test_size = data
    steps = config.get("max_steps", cls.config_class.recipe.max_steps)
    if steps is None:
        steps = cls.config_class.recipe.steps_for(training_values(dataset, val_size + test_size))
    settings = {"val_check_steps": max(1, steps // CHECKS), "num_sanity_val_steps": 0}
    settings |= copy.deepcopy(config) | _QUIET | trial_devices()
    settings["callbacks"] = [*settings.get("callbacks", ()), reporter]
    model = cls(**settings).fit(dataset, val_size=val_size, test_size=test_size)
    restores_best = model.early_stop_patience_steps > 0
    return min(reporter.losses) if restores_best else reporter.losses[-1]


def _without_test_part(dataset: Any, test_size: int) -> Any:
    if not test_size:  # a dataset of files has none
        return dataset
    blanked = copy.copy(dataset)
    blanked.temporal = dataset.temporal.masked_fill(rows_ahead(dataset, test_size)[:, None], 0)
    return blanked


def _training_parts(dataset: Any, held_out: int) -> list[torch.Tensor]:
    seen = dataset.temporal[:, dataset.temporal_cols.get_loc("available_mask")] > 0
    values = torch.where(seen, dataset.temporal[:, dataset.y_idx], torch.nan)
    lengths = torch.as_tensor(dataset.indptr).diff().tolist()
    return [series[: max(0, len(series) - held_out)] for series in values.split(lengths)]


class StagedAuto(BaseAuto):
    """Searches in stages, unless the user brings a `search_alg`."""

    model_class: ClassVar[Any]
    config: Any
    optuna_options: Any
    failures: list[str]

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
        fixed = {} if n_series is None else {"n_series": n_series}
        given = self.get_default_config(h, backend, n_series) if config is None else config
        whole = (lambda trial: given(trial) | fixed) if callable(given) else given | fixed
        loss = MAE() if loss is None else loss
        super().__init__(self.model_class, h, loss, config=whole, backend=backend, **host_arguments)
        self.n_series, self.has_own_config = n_series or 1, config is None
        asked = host_arguments["ray_options"] or RayOptions()
        self.cpus, self.gpus = asked.cpus, asked.gpus  # the host would give a trial every CPU

        # A wrong argument shows now, and the host learns of the control columns.
        baseline = self._baseline_model()
        self.control_columns = baseline.network_config.control_columns
        if self.control_columns and "hist_exog_list" not in self._sampler(self.config).baseline:
            self._update_config(hist_exog_list=baseline.hist_exog_list)

    @classmethod
    def get_default_config(cls, h: int, backend: str, n_series: int | None = None) -> Any:
        """The model's `search_space`, with all the history as its lookback."""
        return cls._config_for(backend, n_series, None)

    @classmethod
    def _config_for(cls, backend: str, n_series: int | None, history: Any) -> Any:
        space = search_space(cls.model_class, n_series=n_series or 1, history=history)
        config = (
            space
            | {"input_size": None}
            | ({"n_series": n_series} if cls.model_class.MULTIVARIATE else {})
        )
        return cls._ray_config_to_optuna(config) if backend == "optuna" else config

    def _update_config(self, changes: Any = None, **values: Any) -> None:
        old = self.config
        if callable(old):
            self.config = lambda trial: (old if changes is None else changes)(trial) | values
        else:
            self.config = (old if changes is None else changes) | values

    def _sampler(self, config: Any) -> StagedSampler:
        if callable(config):
            trial = _scratch_trial()
            config(trial)
            distributions = trial.distributions
        else:
            samplers = {k: v for k, v in config.items() if isinstance(v, Domain)}
            distributions = OptunaSearch.convert_search_space(samplers)
        order = stages(self.model_class, distributions)
        baseline = defaults(self.model_class, self.n_series)
        return StagedSampler(distributions, order, baseline, self.num_samples)

    def _baseline_model(self) -> Any:
        if callable(self.config):
            settings = self.config(optuna.trial.FixedTrial(self._sampler(self.config).baseline))
        else:
            grids = {k: v["grid_search"][0] for k, v in self.config.items() if is_grid(v)}
            settings = self.config | grids | self._sampler(self.config).baseline
        with torch.random.fork_rng(devices=[]):
            return self.model_class(**copy.deepcopy(settings))

    def fit(
        self, dataset: Any, val_size: int = 0, test_size: int = 0, *args: Any, **kwargs: Any
    ) -> Any:
        dataset = with_unscaled_controls(dataset, self.control_columns)
        baseline = self._baseline_model()
        baseline._check_exog(dataset)
        self.n_series = baseline.n_series
        if hasattr(dataset, "temporal"):  # one of files is not in memory
            self._suit_config_to(_training_parts(dataset, (val_size or self.h) + test_size))
        return super().fit(dataset, val_size, test_size, *args, **kwargs)

    def _suit_config_to(self, history: list[torch.Tensor]) -> None:
        if self.has_own_config:
            fixed = {"h": self.h, "loss": self.loss, "valid_loss": self.valid_loss}
            width = self.n_series if self.MULTIVARIATE else None
            self._update_config(self._config_for(self.backend, width, history), **fixed)
        elif isinstance(self.config, dict) and isinstance(self.config.get("lags"), UnseenLags):
            size = self.config["input_size"] or LONGEST_HISTORY
            size = min(getattr(size, "categories", [getattr(size, "lower", size)]))
            self._update_config(lags=lag_candidates(size if size > 0 else 3 * self.h, history))

    def _tune_model(
        self, dataset: Any, val_size: int, test_size: int, search_alg: Any, config: Any, **_: Any
    ) -> tune.ResultGrid:
        if search_alg is None and not any(map(is_grid, config.values())):
            search_alg = self._sampler(config)
        run_config = self.ray_options.run_config
        options = Options(
            run_config or tune.RunConfig(callbacks=self.callbacks, verbose=int(self.verbose)),
            self.ray_options.scheduler,
            self.cpus,
            self.gpus,
            self.time_budget,
        )
        data = self.model_class, _without_test_part(dataset, test_size), val_size, test_size
        return run_search(
            _validation_loss, data, "ptl/val_loss", config, search_alg, self.num_samples, options
        )

    def _optuna_tune_model(self, dataset: Any, search_alg: Any, **arguments: Any) -> optuna.Study:
        if search_alg is None:
            search_alg = self._sampler(arguments["config"])
            arguments["num_samples"] = len(search_alg)
        dataset = _without_test_part(dataset, arguments["test_size"])
        asked, self.failures = self.optuna_options, []
        tolerant = {"catch": (Exception,)} | (asked.study_kwargs or {})
        self.optuna_options = dataclasses.replace(asked, study_kwargs=tolerant)
        try:
            study = super()._optuna_tune_model(dataset=dataset, search_alg=search_alg, **arguments)
        finally:
            self.optuna_options = asked
        if self.failures and not study.get_trials(states=[optuna.trial.TrialState.COMPLETE]):
            raise RuntimeError(
                f"none of the {len(study.trials)} trials finished; the first cause: "
                f"{self.failures[0]}"
            )
        return study

    def _fit_model(self, cls_model: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return super()._fit_model(cls_model, copy.deepcopy(config), *args, **kwargs)
        except Exception as error:  # Optuna keeps no trace of why a trial failed
            self.failures = [*getattr(self, "failures", ()), str(error)]
            raise

    def simulate(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.simulate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        forecasts = super().predict(*args, **kwargs)
        self.explanations = self.model.explanations
        return forecasts


def _scratch_trial() -> optuna.Trial:
    """A trial that only serves to record what a config function asks for."""
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    optuna.logging.set_verbosity(level)
    return study.ask()


class AutoKOSS(StagedAuto):
    """`KOSS`, tuned on validation data. The arguments are those of the host's own Auto models.

    Args:
        config: None is `search_space(KOSS)`, with no `input_size`.
            To fix or add arguments, change what `get_default_config` returns.
        search_alg: None is the staged search, in which the default configuration is a candidate.
        num_samples: The most trials to run.
    """

    model_class = KOSS

    def __init__(
        self,
        h: int,
        loss: nn.Module | None = None,
        valid_loss: nn.Module | None = None,
        config: dict[str, Any] | Callable[[optuna.Trial], dict[str, Any]] | None = None,
        search_alg: Any = None,
        num_samples: int = 10,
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
    """`TimePro`, tuned on validation data. `AutoKOSS` describes the arguments."""

    model_class = TimePro

    def __init__(
        self,
        h: int,
        n_series: int | None = None,
        loss: nn.Module | None = None,
        valid_loss: nn.Module | None = None,
        config: dict[str, Any] | Callable[[optuna.Trial], dict[str, Any]] | None = None,
        search_alg: Any = None,
        num_samples: int = 10,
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
