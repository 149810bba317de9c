"""Running a search on Ray Tune: resources, early stopping, resuming and failures."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import pytorch_lightning as pl
import torch
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import ConcurrencyLimiter, Searcher
from ray.tune.search.optuna import OptunaSearch
from ray.tune.search.sample import Domain

from koss_plugins.networks import DivergenceError
from koss_plugins.tuning.fingerprint import fingerprint
from koss_plugins.tuning.journal import Journal, key_of
from koss_plugins.tuning.resources import Share, cluster_nodes, share_of
from koss_plugins.tuning.spaces import is_grid
from koss_plugins.tuning.staging import StagedSampler

Objective: TypeAlias = Callable[[dict[str, Any], Any, "Reporter"], float]
"""Takes a configuration, the data and a callback for the trainer, and gives the final loss."""

CHECKS = 5  # validations in a trial


class Reporter(pl.Callback):
    """Tells Ray each validation loss. ASHA stops only a trial that also tells its progress."""

    def __init__(self, metric: str, stoppable: bool) -> None:
        self.metric, self.stoppable = metric, stoppable
        self.losses: list[float] = []

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if trainer.sanity_checking:
            return
        self.losses.append(float(trainer.callback_metrics[self.metric]))
        percent = 100 * trainer.global_step // max(1, int(trainer.estimated_stepping_batches))
        if percent < 100:
            progress = {"percent": percent} if self.stoppable else {}
            tune.report({"loss": self.losses[-1]} | progress)


def trial_devices() -> dict[str, Any]:
    """A trainer's arguments within a trial. One without a share of a GPU still sees them all."""
    has_gpu = tune.get_context().get_trial_resources().required_resources.get("GPU")
    return {"devices": 1} | ({} if has_gpu else {"accelerator": "cpu"})


def _trial(
    config: dict[str, Any],
    objective: Objective,
    data: Any,
    metric: str,
    baseline: dict[str, Any],
    searched: list[str],
    ended: dict[str, list[dict[str, Any]]],
) -> None:
    if reports := ended.get(key_of(config, searched)):
        for report in reports:  # ASHA and the later stages then decide as they did before
            tune.report(report)
        return
    torch.set_num_threads(max(1, int(tune.get_context().get_trial_resources().head_cpus)))
    # The baseline always runs to its end, so that the winner has beaten it there.
    reporter = Reporter(metric, stoppable=not baseline.items() <= config.items())
    try:
        loss, failure = objective(config, data, reporter), ""
    except DivergenceError as error:  # raised, it would cost a new worker
        loss, failure = math.inf, str(error)
    if not (failure or math.isfinite(loss)):
        loss, failure = math.inf, f"the validation loss is {loss}"
    tune.report({"loss": loss, "final_loss": loss, "failure": failure})


class StagedSearch(OptunaSearch):
    """Holds a stage back until the one before it has ended."""

    def __init__(self, sampler: StagedSampler) -> None:
        super().__init__(sampler=sampler)

    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        return None if self._sampler.must_wait(self._ot_study) else super().suggest(trial_id)

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        """Only a trial's end counts."""

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        final = result and {"loss": result.get("final_loss", math.inf)}
        super().on_trial_complete(trial_id, final, error)


@dataclass
class Options:
    """Where and how trials run. What is None is chosen to suit the cluster."""

    run_config: Any = None
    scheduler: Any = None
    cpus: float | None = None
    gpus: float | None = None
    time_budget: float | None = None


def _raise_if_none_finished(results: tune.ResultGrid) -> None:
    if any(math.isfinite((result.metrics or {}).get("final_loss", math.inf)) for result in results):
        return
    causes = (result.error or (result.metrics or {}).get("failure") for result in results)
    cause = next(filter(None, causes), "the time budget ran out first")
    raise RuntimeError(f"none of the {len(results)} trials finished; the first cause: {cause}")


def run_search(
    objective: Objective,
    data: Any,
    metric: str,
    space: dict[str, Any],
    searcher: Any,
    num_samples: int,
    options: Options,
) -> tune.ResultGrid:
    """The results, whose best is the best of the trials that ran to their end.

    `metric` is the name under which the host logs its validation loss. A `StagedSampler` as
    `searcher` brings ASHA with it; any other is one of Ray's.
    """
    baseline, at_once, scheduler = {}, num_samples, copy.deepcopy(options.scheduler)
    if isinstance(searcher, StagedSampler):
        baseline, num_samples = searcher.baseline, len(searcher)
        at_once = 1 + searcher.stage_of.count(1)
        asha = {"grace_period": 100 // CHECKS, "max_t": 100, "reduction_factor": 3}
        scheduler, searcher = scheduler or ASHAScheduler("percent", **asha), StagedSearch(searcher)

    searched = [
        name for name, value in space.items() if isinstance(value, Domain) or is_grid(value)
    ]
    run_config, ended = copy.copy(options.run_config), {}
    if run_config.name:  # other data or another space must not resume it
        run_config.name += f"-{fingerprint([data, space])}"
        journal = Journal(run_config, searched)
        run_config.callbacks, ended = [*(run_config.callbacks or ()), journal], journal.read()

    nodes = cluster_nodes(at_once)
    asked = options.cpus, options.gpus
    share = Share._make(
        x if y is None else y for x, y in zip(share_of(nodes, at_once), asked, strict=True)
    )
    if isinstance(searcher, Searcher) and not isinstance(searcher, ConcurrencyLimiter):
        # Without a limit, Ray would wait for each trial to start before it asks for the next.
        searcher = ConcurrencyLimiter(searcher, max(1, min(at_once, share.at_once(nodes))))
    stored = {"objective": objective, "data": data, "metric": metric, "baseline": baseline}
    trainable = tune.with_parameters(_trial, **stored, searched=searched, ended=ended)
    settings = tune.TuneConfig(
        metric="loss",
        mode="min",
        search_alg=searcher,
        scheduler=scheduler,
        num_samples=num_samples,
        time_budget_s=options.time_budget,
        reuse_actors=True,  # a new worker spends longer importing than training
        trial_dirname_creator=lambda trial: trial.trial_id,  # Windows limits a path's length
    )
    trainable = tune.with_resources(trainable, share._asdict())
    tuner = tune.Tuner(trainable, param_space=space, tune_config=settings, run_config=run_config)
    results = tuner.fit()
    _raise_if_none_finished(results)
    results._experiment_analysis.default_metric = "final_loss"
    return results
