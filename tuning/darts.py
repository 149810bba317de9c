"""Tuning a Darts model by backtest."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import ray.tune
from ray.tune.search.sample import Domain

from koss_plugins.adapters.darts.base import DartsAdapter
from koss_plugins.networks.validation import check_integer
from koss_plugins.tuning.judging import Origins, default_val_size, pooled, usual_changes
from koss_plugins.tuning.report import ProgressBar, plot_stages, trial_table
from koss_plugins.tuning.search import Options, run_search, trial_devices
from koss_plugins.tuning.spaces import defaults, distributions_of, search_space, stages
from koss_plugins.tuning.staging import StagedPlan

if TYPE_CHECKING:
    from darts import TimeSeries
    from matplotlib.figure import Figure


class Tuned(NamedTuple):
    """What a search found.

    Args:
        model: The best configuration, fitted on all of the data.
        trials: A row for each trial, with the values that it tried. `stage` names the one that it
            changed in the trial numbered `start`. `loss` is its validation loss, and `noise` is how
            far that may differ from its start's by chance. `score` is the loss plus the noise of
            each change from the first trial, and the lowest wins.
    """

    model: DartsAdapter
    trials: pd.DataFrame

    def plot(self) -> "Figure":
        """Each stage's losses against the values that it tried."""
        return plot_stages(self.trials)


class _Job(NamedTuple):
    cls: type[DartsAdapter]
    settings: dict[str, Any]
    series: list["TimeSeries"]
    covariates: dict[str, Any]
    val_size: int
    origins: Origins
    units: np.ndarray
    backtest: dict[str, Any]


def _backtest_losses(config: dict[str, Any], job: _Job) -> np.ndarray:
    settings = copy.deepcopy(job.settings) | config
    trainer = (settings.get("pl_trainer_kwargs") or {}) | trial_devices()
    # Trials would overwrite each other's files.
    apart = {"pl_trainer_kwargs": trainer, "save_checkpoints": False, "log_tensorboard": False}
    model = job.cls(**settings | apart)
    model.fit([series[: -job.val_size] for series in job.series], verbose=False, **job.covariates)
    scores = model.backtest(
        job.series,
        start=-job.origins.span,
        start_format="position",
        stride=job.origins.stride,
        retrain=False,
        reduction=None,
        verbose=False,
        **job.covariates | job.backtest,
    )
    by_series = [np.reshape(found, (job.origins.number, -1)).T for found in scores]
    losses = np.concatenate(by_series) / job.units[:, None]
    return pooled(losses, ~np.isnan(losses))  # a horizon may be wholly missing


def _as_list(series: Any, count: int = 1) -> list[Any]:
    return list(series) if isinstance(series, Sequence) else [series] * count


def tune(
    model: DartsAdapter,
    series: "TimeSeries | Sequence[TimeSeries]",
    past_covariates: "TimeSeries | Sequence[TimeSeries] | None" = None,
    future_covariates: "TimeSeries | Sequence[TimeSeries] | None" = None,
    *,
    val_size: int | None = None,
    num_samples: int = 12,
    metric: Callable[..., Any] | None = None,
    stride: int | None = None,
    space: dict[str, Domain] | None = None,
    optional: Iterable[str] = (),
    name: str | None = None,
    storage_path: str | None = None,
    cpus_per_trial: float | None = None,
    gpus_per_trial: float | None = None,
    time_budget: float | None = None,
    seed: int = 1,
    verbose: bool = True,
) -> Tuned:
    """Search in stages from `model`'s own settings, and fit the best on all of `series`.

    Each trial is fitted without the last `val_size` steps, and scored by a backtest on them. The
    model's settings stay unless a trial clearly beats them. Keep test data out of `series`.

    Args:
        model: A `KOSSModel` or `TimeProModel`. It gives the first trial, and stays as it is.
        series: The targets.
        past_covariates: As for `fit`.
        future_covariates: As for `fit`.
        val_size: Steps of each series that score the trials. None is about a fifth of the shortest.
        num_samples: The most trials to run.
        metric: A Darts metric that is better when lower. None is `mae`, or with a likelihood
            `mcrps`, with each component in units of its usual change.
        stride: Steps between the backtest's forecasts. None makes 4 to 64 of each series.
        space: Ray Tune samplers by argument name. None is `search_space`, with the lookback and
            the training steps if the model doesn't set them.
        optional: Further stages of that space, as for `search_space`.
        name: With a name, a search that was interrupted resumes when it is called again.
        storage_path: Where Ray keeps results. On a cluster, every node must reach it.
        cpus_per_trial: None shares the cluster's out.
        gpus_per_trial: A fraction lets trials share one. None shares the cluster's out.
        time_budget: Seconds after which the search ends.
        seed: The `random_state` of every trial, if the model has none.
        verbose: Whether to show progress.
    """
    from darts import metrics  # `DartsAdapter` has checked that the extra is installed

    if not isinstance(model, DartsAdapter):
        raise TypeError(f"model must be a KOSSModel or TimeProModel instance, got {model!r}")
    check_integer("num_samples", num_samples, 1)
    if stride is not None:
        check_integer("stride", stride, 1)
    targets = _as_list(series)
    given: dict[str, Any] = {
        "past_covariates": past_covariates,
        "future_covariates": future_covariates,
    }
    covariates = {k: _as_list(x, len(targets)) for k, x in given.items() if x is not None}
    ahead, shortest = model.output_chunk_shift + model.output_chunk_length, min(map(len, targets))
    room = shortest - ahead - model.min_input_chunk_length
    val_size = min(default_val_size(shortest, ahead), room) if val_size is None else val_size
    if not ahead <= val_size <= room:
        raise ValueError(
            f"val_size must hold a forecast ({ahead} steps) and leave the shortest series "
            f"({shortest} steps) a window to train on, got {val_size}"
        )

    cls, width = type(model), targets[0].n_components
    history = [part for one in targets for part in one.values(copy=False)[:-val_size].T]
    if space is None:
        size = model.model_params.get("input_chunk_length")
        optional = [optional] if isinstance(optional, str) else [*optional]
        optional += ["lookback"] * (size is None)
        optional += ["max_steps"] * (model.counts_steps and model.recipe.max_steps is None)
        space = search_space(cls, size, n_series=width, history=history, optional=optional)
        if size is None:  # Darts backtests no series that is shorter than a given lookback
            lookbacks = space[cls.lookback_argument].categories
            lookbacks[:] = [x for x in lookbacks if x is None or x <= shortest - val_size]
    settings = model.model_params.copy()
    if settings.get("random_state") is None:
        settings["random_state"] = seed
    own = defaults(cls, width) | settings
    if "lr" in (settings.get("optimizer_kwargs") or {}):  # it would override what is searched
        settings["optimizer_kwargs"] = rest = settings["optimizer_kwargs"].copy()
        settings["learning_rate"] = own["learning_rate"] = rest.pop("lr")
    if not (model.counts_steps or model.has_batch_size):
        own["batch_size"] = model.batch_size
    space = {key: _widened(sampler, own.get(key)) for key, sampler in space.items()}
    distributions = distributions_of(space)
    origins = Origins.within(val_size, ahead, len(history), stride)
    plan = StagedPlan(distributions, stages(cls, distributions), own, num_samples, origins)

    backtest = {
        "metric": metric or (metrics.mcrps if model.likelihood else metrics.mae),
        "metric_kwargs": {} if metric else {"component_reduction": None},
        "num_samples": 50 if model.likelihood else 1,
        "forecast_horizon": model.output_chunk_length,
    }
    units = np.ones(1) if metric else usual_changes(history)
    job = _Job(cls, settings, targets, covariates, val_size, origins, units, backtest)
    callbacks = [ProgressBar(num_samples)] if verbose else []
    run_config = ray.tune.RunConfig(name, storage_path, callbacks=callbacks, verbose=0)
    options = Options(run_config, None, cpus_per_trial, gpus_per_trial, time_budget)
    results = run_search(_backtest_losses, job, space, plan, num_samples, options)

    best = cls(**copy.deepcopy(settings) | results.get_best_result().config)
    if isinstance(series, Sequence):
        given = covariates
    return Tuned(best.fit(series, **given, verbose=verbose), trial_table(plan))


def _widened(sampler: Any, value: Any) -> Any:
    """`sampler`, or one that also holds the model's own value."""
    value = tuple(value) if isinstance(value, list) else value
    if value is None or not isinstance(sampler, Domain) or sampler.is_valid(value):
        return sampler
    sampler = copy.copy(sampler)
    if hasattr(sampler, "categories"):
        sampler.categories = [*sampler.categories, value]
    elif value > 0:
        sampler.lower, sampler.upper = min(sampler.lower, value), max(sampler.upper, value)
    return sampler
