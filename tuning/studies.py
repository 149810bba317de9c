"""Running a search on Optuna, in this process."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import optuna
from neuralforecast.common._base_auto import OptunaOptions

from koss_plugins.tuning.search import check_finite, none_finished
from koss_plugins.tuning.staging import StagedPlan, held_or_middle

_LOSSES = ("loss", "valid_loss")  # a study's storage can't hold them, and the host adds them again


class _Planned(optuna.samplers.BaseSampler):
    """Gives the values of the planned trial that is running."""

    values: dict[str, Any]

    def infer_relative_search_space(self, study: Any, trial: Any) -> dict[str, Any]:
        return {}

    def sample_relative(self, study: Any, trial: Any, search_space: Any) -> dict[str, Any]:
        return {}

    def sample_independent(
        self, study: Any, trial: Any, param_name: str, param_distribution: Any
    ) -> Any:
        """A space that is a function can ask for what its first call didn't."""
        return held_or_middle(param_distribution, self.values, param_name)


def run_study(
    objective: Callable[[dict[str, Any]], np.ndarray],
    space: Callable[[optuna.Trial], dict[str, Any]],
    searcher: Any,
    options: OptunaOptions,
    **limits: Any,
) -> optuna.Study:
    """A study whose `best_trial` is the one to keep, with the attributes that the host reads.

    Args:
        objective: Takes a configuration, and gives its `pooled` validation losses.
        space: Gives the configuration of a trial.
        searcher: A `StagedPlan`, whose scores become the trials' values, or an Optuna sampler.
        options: The user's further arguments for the study.
        **limits: Arguments of `Study.optimize`.
    """
    failures, planned = [], _Planned()

    def losses_of(trial: optuna.Trial) -> np.ndarray:
        config = space(trial)
        trial.set_user_attr("ALL_PARAMS", {k: v for k, v in config.items() if k not in _LOSSES})
        try:
            losses = check_finite(objective(config))
        except Exception as error:  # Optuna keeps no trace of why a trial failed
            failures.append(str(error))
            raise
        trial.set_user_attr("METRICS", {"loss": float(losses.mean())})
        return losses

    def score_of(trial: optuna.Trial) -> float:
        step, began, losses, known = searcher.ask(), time.monotonic(), None, len(failures)
        planned.values = step.config
        trial.set_user_attr("stage", step.stage)
        trial.set_user_attr("start", searcher.trials.index(step.start or step))
        try:
            losses = losses_of(trial)
        finally:
            searcher.tell(step, losses, "".join(failures[known:]), time.monotonic() - began)
            if searcher.is_over:
                trial.study.stop()
        return searcher.score(step)

    is_staged = isinstance(searcher, StagedPlan)
    creation: dict[str, Any] = {"direction": "minimize"} | (options.create_study_kwargs or {})
    creation["sampler"] = planned if is_staged else searcher
    study = optuna.create_study(**creation)
    limits |= {"catch": (Exception,)} | (options.study_kwargs or {})
    if is_staged:
        limits["n_jobs"] = 1  # a trial may depend on the one before
        study.optimize(score_of, **limits)
    else:
        study.optimize(lambda trial: float(losses_of(trial).mean()), **limits)
    if failures and not study.get_trials(states=[optuna.trial.TrialState.COMPLETE]):
        raise none_finished(len(study.trials), failures[0])
    return study
