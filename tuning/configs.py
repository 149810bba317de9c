"""An Auto model's config, which is a dictionary for Ray and a function of a trial for Optuna."""

from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from ray import tune
from ray.tune.utils.util import merge_dicts, unflatten_dict

from koss_plugins.tuning.spaces import (
    LAST_STAGES,
    FromData,
    distributions_of,
    is_grid,
    search_space,
)


def fixed(config: Any, **values: Any) -> Any:
    """A config with further arguments.

    Args:
        config: Of either kind.
        **values: The arguments, which replace those of the same name.
    """
    return (lambda trial: config(trial) | values) if callable(config) else config | values


def distributions(config: Any) -> dict[str, BaseDistribution]:
    """What a config searches, by name.

    Args:
        config: Of either kind.
    """
    if not callable(config):
        return distributions_of(config)
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    trial = optuna.create_study(sampler=optuna.samplers.RandomSampler(0)).ask()
    optuna.logging.set_verbosity(level)
    config(trial)
    return trial.distributions


def at(config: Any, values: dict[str, Any]) -> dict[str, Any]:
    """The model's arguments in one trial. A grid gives its first value.

    Args:
        config: Of either kind.
        values: One for each of its `distributions`.
    """
    if callable(config):
        return config(optuna.trial.FixedTrial(values))
    grids = {name: value["grid_search"][0] for name, value in config.items() if is_grid(value)}
    return merge_dicts(config | grids, unflatten_dict(values))


class _WithChoices:
    """An Optuna trial that has other choices in place of those that were made without data."""

    def __init__(self, trial: optuna.Trial, space: dict[str, Any]) -> None:
        self._trial, self._space = trial, space

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trial, name)

    def suggest_categorical(self, name: str, choices: Any) -> Any:
        if isinstance(choices, FromData) and name in self._space:
            choices = self._space[name].categories
        return self._trial.suggest_categorical(name, choices)


def _with_choices(config: Any, space: dict[str, tune.search.sample.Domain]) -> Any:
    if callable(config):
        return lambda trial: config(_WithChoices(trial, space))
    provisional = (
        n for n in space if isinstance(getattr(config.get(n), "categories", 0), FromData)
    )
    return config | {name: space[name] for name in provisional}


def suited_to(config: Any, model: Any, lookback: int, history: Sequence[Any]) -> Any:
    """A config in which the choices that depend on data are made from this data.

    Args:
        config: Of either kind.
        model: `KOSS` or `TimePro`.
        lookback: That of the first trial.
        history: The training part of each series.
    """
    space = search_space(model, history=history, optional=LAST_STAGES)
    searched: Any = distributions(_with_choices(config, space)).get("input_size")
    sizes = getattr(searched, "choices", None) or [getattr(searched, "low", None)]
    shortest = min(size for size in (lookback, *sizes) if size and size > 0)  # no lag may exceed it
    return _with_choices(config, space | search_space(model, shortest, history=history))
