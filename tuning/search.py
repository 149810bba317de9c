"""Running a search on Ray Tune: resources, resuming and failures."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ray import tune
from ray.tune.search import ConcurrencyLimiter, Searcher
from ray.tune.search.variant_generator import parse_spec_vars
from ray.tune.utils.util import unflatten_dict

from koss_plugins.networks import DivergenceError
from koss_plugins.tuning.fingerprint import fingerprint
from koss_plugins.tuning.journal import Journal, key_of
from koss_plugins.tuning.resources import Share, cluster_nodes, share_of
from koss_plugins.tuning.staging import StagedPlan, Trial

type Objective = Callable[[dict[str, Any], Any], np.ndarray]
"""Takes a configuration and the data, and gives the `pooled` validation losses."""


def trial_devices() -> dict[str, Any]:
    """A trainer's arguments within a trial. One without a share of a GPU still sees them all."""
    has_gpu = tune.get_context().get_trial_resources().required_resources.get("GPU")
    return {"devices": 1} | ({} if has_gpu else {"accelerator": "cpu"})


def check_finite(losses: np.ndarray) -> np.ndarray:
    """The losses of a trial, unless it has diverged.

    Args:
        losses: Its validation losses.
    """
    if not np.isfinite(losses).all():
        raise DivergenceError(f"the validation loss is {losses.mean()}")
    return losses


def none_finished(trials: int, cause: Any) -> RuntimeError:
    """The error of a search that has no result.

    Args:
        trials: How many it ran.
        cause: Why the first of them failed, if any did.
    """
    cause = cause or "the time budget ran out first"
    return RuntimeError(f"none of the {trials} trials finished; the first cause: {cause}")


def _trial(
    config: dict[str, Any],
    objective: Objective,
    data: Any,
    searched: list[str],
    ended: dict[str, list[dict[str, Any]]],
) -> None:
    if reports := ended.get(key_of(config, searched)):
        for report in reports:  # a scheduler and the later stages then decide as they did before
            tune.report(report)
        return
    torch.set_num_threads(max(1, int(tune.get_context().get_trial_resources().head_cpus)))
    try:
        losses = check_finite(objective(config, data))
        loss, outcome = float(losses.mean()), {"losses": losses.tolist(), "failure": ""}
    except DivergenceError as error:  # raised, it would cost a new worker
        loss, outcome = math.inf, {"failure": str(error)}
    tune.report({"loss": loss, "final_loss": loss} | outcome)


class _StagedSearch(Searcher):
    """Hands Ray the trials of a plan."""

    def __init__(self, plan: StagedPlan) -> None:
        super().__init__("loss", "min")
        self.plan = plan
        self.trials: dict[str, Trial] = {}

    def set_search_properties(self, *_: Any, **__: Any) -> bool:
        return True

    def suggest(self, trial_id: str) -> Any:
        if (trial := self.plan.ask()) is None:
            return Searcher.FINISHED if self.plan.is_over else None
        self.trials[trial_id] = trial
        return unflatten_dict(trial.config)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        found = result or {}
        ending = found.get("losses"), found.get("failure", ""), found.get("time_total_s", math.nan)
        self.plan.tell(self.trials[trial_id], *ending)

    def save(self, checkpoint_path: str) -> None:
        """Ray wants a file. A search resumes from its journal instead."""
        Path(checkpoint_path).touch()


class _Results(tune.ResultGrid):
    """Results that know which trial the search chose."""

    chosen: Any

    def get_best_result(self, metric: str | None = None, *args: Any, **kwargs: Any) -> Any:
        return super().get_best_result(metric, *args, **kwargs) if metric else self.chosen


@dataclass
class Options:
    """Where and how trials run. What is None is chosen to suit the cluster.

    Args:
        run_config: Ray's, with the name and the storage of the search.
        scheduler: One of Ray's, to stop trials that fall behind.
        cpus: Of each trial.
        gpus: Of each trial.
        time_budget: Seconds after which the search ends.
    """

    run_config: Any = None
    scheduler: Any = None
    cpus: float | None = None
    gpus: float | None = None
    time_budget: float | None = None


def _judged(grid: tune.ResultGrid, staged: _StagedSearch | None) -> _Results:
    """Without a plan, the best is the finished trial with the lowest loss."""
    results = _Results(grid._experiment_analysis)
    scores = [(result.metrics or {}).get("final_loss", math.inf) for result in results]
    if min(scores, default=math.inf) == math.inf:
        causes = (result.error or (result.metrics or {}).get("failure") for result in results)
        raise none_finished(len(results), next(filter(None, causes), None))
    if staged is not None:
        trials = [staged.trials[ran.trial_id] for ran in grid._experiment_analysis.trials]
        scores = list(map(staged.plan.score, trials))
        for trial, result in zip(trials, results, strict=True):
            trial.failure = str(result.error or trial.failure)  # a searcher isn't told the error
    results.chosen = results[scores.index(min(scores))]
    return results


def run_search(
    objective: Objective,
    data: Any,
    space: dict[str, Any],
    searcher: Any,
    num_samples: int,
    options: Options,
) -> tune.ResultGrid:
    """The results, whose `get_best_result()` is the trial to keep.

    Args:
        objective: Runs one trial.
        data: Its second argument. It goes into Ray's object store once.
        space: Ray Tune samplers and fixed values by name.
        searcher: A `StagedPlan`, which is told how each trial ends, or one of Ray's searchers.
        num_samples: The most trials to run.
        options: Where and how they run.
    """
    staged, at_once = None, num_samples
    if isinstance(searcher, StagedPlan):
        at_once = searcher.most_at_once
        searcher = staged = _StagedSearch(searcher)

    _, samplers, grids = parse_spec_vars(space)
    searched = [path[0] for path, _ in (*samplers, *grids)]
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
    stored = {"objective": objective, "data": data, "searched": searched, "ended": ended}
    settings = tune.TuneConfig(
        metric="loss",
        mode="min",
        search_alg=searcher,
        scheduler=copy.deepcopy(options.scheduler),
        num_samples=num_samples,
        time_budget_s=options.time_budget,
        reuse_actors=True,  # a new worker spends longer importing than training
        trial_dirname_creator=lambda trial: trial.trial_id,  # Windows limits a path's length
    )
    trainable = tune.with_resources(tune.with_parameters(_trial, **stored), share._asdict())
    tuner = tune.Tuner(trainable, param_space=space, tune_config=settings, run_config=run_config)
    return _judged(tuner.fit(), staged)
