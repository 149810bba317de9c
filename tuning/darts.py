"""Tuning a Darts model by backtest."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import ray.tune
from ray.tune.search.optuna import OptunaSearch
from ray.tune.search.sample import Domain

from koss_plugins.adapters.darts.base import DartsAdapter
from koss_plugins.networks.validation import check_integer
from koss_plugins.tuning.report import ProgressBar, plot_stages, trial_table
from koss_plugins.tuning.search import Options, Reporter, run_search, trial_devices
from koss_plugins.tuning.spaces import defaults, search_space, stages
from koss_plugins.tuning.staging import StagedSampler

if TYPE_CHECKING:
    from darts import TimeSeries
    from matplotlib.figure import Figure

_MOST_FORECASTS = 200  # of a series, in a backtest at the automatic stride


class Tuned(NamedTuple):
    model: DartsAdapter
    """The best configuration, fitted on all of the data."""
    trials: pd.DataFrame
    """A row for each trial: its stage, status, score, seconds, and the values that it tried."""

    def plot(self) -> "Figure":
        """Each stage's scores against the values that it varied."""
        return plot_stages(self.trials)


class _Job(NamedTuple):
    cls: type[DartsAdapter]
    settings: dict[str, Any]
    series: list["TimeSeries"]
    covariates: dict[str, Any]
    val_size: int
    backtest: dict[str, Any]


def _backtest_score(config: dict[str, Any], job: _Job, reporter: Reporter) -> float:
    settings = copy.deepcopy(job.settings) | config
    trainer = settings.get("pl_trainer_kwargs") or {}
    trainer |= {"callbacks": [*trainer.get("callbacks", ()), reporter], "num_sanity_val_steps": 0}
    trainer |= trial_devices()
    # Trials would overwrite each other's files.
    apart = {"pl_trainer_kwargs": trainer, "save_checkpoints": False, "log_tensorboard": False}
    model = job.cls(**settings | apart)

    start = job.val_size + model.input_chunk_length
    model.fit(
        [series[: -job.val_size] for series in job.series],
        val_series=[series[-min(start, len(series)) :] for series in job.series],
        verbose=False,
        **job.covariates,
        **{f"val_{kind}": covariates for kind, covariates in job.covariates.items()},
    )
    scores = model.backtest(
        job.series,
        start=-job.val_size,
        start_format="position",
        retrain=False,
        reduction=np.nanmean,  # a horizon may be wholly missing
        verbose=False,
        **job.covariates | job.backtest,
    )
    return float(np.nanmean(scores))


def _as_list(series: Any, count: int = 1) -> list[Any]:
    return list(series) if isinstance(series, Sequence) else [series] * count


def tune(
    model: DartsAdapter,
    series: "TimeSeries | Sequence[TimeSeries]",
    past_covariates: "TimeSeries | Sequence[TimeSeries] | None" = None,
    future_covariates: "TimeSeries | Sequence[TimeSeries] | None" = None,
    *,
    val_size: int | None = None,
    num_samples: int = 10,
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

    Each trial is fitted without the last `val_size` steps, and scored by a backtest on them. Keep
    test data out of `series`.

    Args:
        model: A `KOSSModel` or `TimeProModel`. It gives the first trial, and stays as it is.
        val_size: None is a fifth of the shortest series, and at least one output chunk.
        num_samples: The most trials to run.
        metric: A Darts metric that is better when lower. None is `mae`, or with a likelihood
            `crps`.
        stride: Steps between the backtest's forecasts. None makes about 200 of each series.
        space: Ray Tune samplers by argument name. None is `search_space` with the `optional`
            stages.
        name: With a name, a search that was interrupted resumes when it is called again.
        storage_path: Where Ray keeps results. On a cluster, every node must reach it.
        time_budget: Seconds after which the search ends.
        seed: Decides the candidates, and the `random_state` if the model has none.
    """
    from darts import metrics  # `DartsAdapter` has checked that the extra is installed

    if not isinstance(model, DartsAdapter):
        raise TypeError(f"model must be a KOSSModel or TimeProModel instance, got {model!r}")
    check_integer("num_samples", num_samples, 1)
    targets = _as_list(series)
    given: dict[str, Any] = {
        "past_covariates": past_covariates,
        "future_covariates": future_covariates,
    }
    covariates = {k: _as_list(x, len(targets)) for k, x in given.items() if x is not None}
    ahead, shortest = model.output_chunk_shift + model.output_chunk_length, min(map(len, targets))
    val_size = max(ahead, shortest // 5) if val_size is None else val_size
    if not ahead <= val_size <= shortest - ahead - model.min_input_chunk_length:
        raise ValueError(
            f"val_size must hold a forecast ({ahead} steps) and leave the shortest series "
            f"({shortest} steps) a window to train on, got {val_size}"
        )

    cls, width = type(model), targets[0].n_components
    if space is None:
        history = [part for one in targets for part in one.values(copy=False)[:-val_size].T]
        size = model.model_params.get("input_chunk_length")
        space = search_space(cls, size, n_series=width, history=history, optional=optional)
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
    distributions = OptunaSearch.convert_search_space(space)
    sampler = StagedSampler(distributions, stages(cls, distributions), own, num_samples, seed)

    backtest = {
        "metric": metric or (metrics.crps if model.likelihood else metrics.mae),
        "num_samples": 50 if model.likelihood else 1,
        "forecast_horizon": model.output_chunk_length,
        "stride": stride or max(1, (val_size - ahead) // _MOST_FORECASTS),
    }
    callbacks = [ProgressBar(len(sampler))] if verbose else []
    run_config = ray.tune.RunConfig(name, storage_path, callbacks=callbacks, verbose=0)
    options = Options(run_config, None, cpus_per_trial, gpus_per_trial, time_budget)
    job = _Job(cls, settings, targets, covariates, val_size, backtest)
    results = run_search(_backtest_score, job, "val_loss", space, sampler, num_samples, options)

    best = cls(**copy.deepcopy(settings) | results.get_best_result().config)
    if isinstance(series, Sequence):
        given = covariates
    return Tuned(best.fit(series, **given, verbose=verbose), trial_table(results, sampler))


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
