"""What to search for each model, and in which order."""

import dataclasses
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from optuna.distributions import BaseDistribution
from ray import tune
from ray.tune.search.optuna import OptunaSearch
from ray.tune.search.sample import Domain

import koss_plugins
from koss_plugins.layers.lags import lag_strengths, longest_automatic
from koss_plugins.layers.mixing import MOST_EXACT
from koss_plugins.layers.periods import autocorrelation, find_periods
from koss_plugins.networks import KOSSConfig, TimeProConfig
from koss_plugins.networks.filtering import LONGEST_HISTORY
from koss_plugins.networks.validation import check_choice, check_integer

LAST_STAGES = ("lookback", "max_steps")
"""Optional in a space of one's own. A search adds those that the user hasn't set."""

_ORDER = {
    KOSSConfig: ("omega_cutoff", "gain_hidden_size", "learning_rate", "batch"),
    TimeProConfig: ("lags", "state_size", "rank", "learning_rate", "batch"),
}
_OPTIONAL = {KOSSConfig: ("segment_length", "gain_l2", *LAST_STAGES), TimeProConfig: LAST_STAGES}
_MOST_WINDOWS = 4096
_RATE_RANGE = (1 / 3, 10 / 3)  # times the default
_LONGER_TRAINING = 3
_SHORTEST_LOOKBACK = 8
_USUAL_VALUES = 20_000  # of a training part that hasn't been seen


class FromData(list[Any]):
    """Choices that were made without data. A search that has the data makes them again."""


def _choice(values: Iterable[Any], is_provisional: bool) -> Domain:
    sampler = tune.choice(list(dict.fromkeys(values)))
    if is_provisional:
        sampler.categories = FromData(sampler.categories)
    return sampler


def is_grid(value: Any) -> bool:
    """Whether a space asks for a `grid_search`.

    Args:
        value: One of the space's values.
    """
    return isinstance(value, dict) and "grid_search" in value


def distributions_of(space: dict[str, Any]) -> dict[str, BaseDistribution]:
    """The samplers of a space in Optuna's form. A nested one is named "outer/inner".

    Args:
        space: Ray Tune samplers, grids and fixed values by name.
    """
    return OptunaSearch.convert_search_space({k: v for k, v in space.items() if not is_grid(v)})


def _host_name(model: Any, name: str) -> str:
    return {"batch": model.batch_argument, "lookback": model.lookback_argument}.get(name, name)


def _default_batch(config: Any, n_series: int) -> int:
    return config.recipe.windows_per_step(config().series_in_step(n_series))


def _lags(input_size: int, history: Sequence[Any] | None) -> list[Any]:
    """The model's own pick, the latest steps, and shorter and longer picks from the data."""
    candidates: list[Any] = ["auto", min(8, input_size)]
    if history is None:
        return [*candidates, min(32, input_size)]
    span = min(2 * input_size, max(map(len, history)))
    rows = [torch.tensor(np.asarray(series, float)) for series in history[:_MOST_WINDOWS]]
    most = _MOST_WINDOWS // len(rows)
    cut = [x.unfold(0, span, max(1, span // 4))[-most:] for x in rows if len(x) >= span]
    windows = torch.cat(cut)[np.random.default_rng(0).permutation(sum(map(len, cut)))]
    r = autocorrelation(windows, ~windows.isnan())
    longest = min(longest_automatic(input_size), span - 1)
    if longest > 0:
        strength = lag_strengths(windows[:, None], ~windows[:, None].isnan(), longest)[0]
        ranked = (strength.argsort(descending=True) + 1).tolist()
        candidates += [tuple(ranked[:count]) for count in (4, 8, 32)]
        candidates.append(tuple(sorted({1, *find_periods(r, longest, 4)})))
    return candidates


def _lookbacks(input_size: int | None, history: Sequence[Any] | None) -> list[int | None]:
    """Parts of the whole history, or multiples of a given lookback."""
    if input_size is None:
        length = LONGEST_HISTORY if history is None else statistics.median_low(map(len, history))
        shorter = (min(length, LONGEST_HISTORY) // part for part in (4, 2))
        return [*(size for size in shorter if size >= _SHORTEST_LOOKBACK), None]
    room = math.inf if history is None else max(map(len, history)) / 2
    scaled = (max(1, int(input_size * factor)) for factor in (0.5, 2, 4))
    return [*sorted({input_size, *(size for size in scaled if size <= room)})]


def search_space(
    model: Any,
    input_size: int | None = None,
    *,
    n_series: int = 1,
    history: Sequence[Any] | None = None,
    optional: Iterable[str] = (),
) -> dict[str, Domain]:
    """Ray Tune samplers by argument name, in the order of the stages. Each holds the default.

    Args:
        model: One of our four classes, or its name. It decides the names of the host's arguments.
        input_size: The model's lookback. None is all the history.
        n_series: For TimePro, the series in a window.
        history: The training part of each series, with NaN where missing. TimePro's lag candidates
            come from its autocorrelation, and the lookbacks and training steps suit its size.
        optional: Further stages: "lookback", "max_steps", and for KOSS "segment_length" and
            "gain_l2".
    """
    model = getattr(koss_plugins, model) if isinstance(model, str) else model
    config, optional = model.config_class, [optional] if isinstance(optional, str) else [*optional]
    for name in optional:
        check_choice("an optional stage", name, _OPTIONAL[config])
    if input_size is not None:
        check_integer("input_size", input_size, 1)

    batch, rate = _default_batch(config, n_series), config.recipe.learning_rate
    steps = config.recipe.steps_for(_USUAL_VALUES if history is None else sum(map(len, history)))
    lookbacks = _lookbacks(input_size, history) if "lookback" in optional else [input_size]
    samplers = {
        "omega_cutoff": tune.loguniform(0.1, math.pi),
        "gain_hidden_size": tune.choice([4, 8, 16, 32]),
        "segment_length": tune.choice([8, 16, 24, 32]),
        "gain_l2": tune.choice([0.0, 1e-5, 1e-4, 1e-3]),
        "state_size": tune.choice([8, 16, 32, 64, 128]),
        "learning_rate": tune.loguniform(*(rate * factor for factor in _RATE_RANGE)),
        "batch": tune.choice([batch // 2, batch, 2 * batch]),
        "lookback": _choice(lookbacks, history is None and input_size is None),
        "max_steps": _choice([0, None, _LONGER_TRAINING * steps], history is None),
    }
    if config.multivariate:
        samplers["lags"] = _choice(_lags(lookbacks[0] or LONGEST_HISTORY, history), history is None)
    if n_series > MOST_EXACT:  # up to there it matters little
        samplers["rank"] = tune.choice([4, 8, 16, 32])
    names = [*_ORDER[config], *(name for name in _OPTIONAL[config] if name in optional)]
    return {_host_name(model, name): samplers[name] for name in names if name in samplers}


def stages(model: Any, names: Iterable[str]) -> list[str]:
    """Arguments in the model's order of search. Those that it doesn't list come last.

    Args:
        model: One of our four classes.
        names: The arguments, as its host names them.
    """
    config = model.config_class
    known = [_host_name(model, name) for name in (*_ORDER[config], *_OPTIONAL[config])]
    return sorted(names, key=lambda name: known.index(name) if name in known else len(known))


def defaults(model: Any, n_series: int) -> dict[str, Any]:
    """The default of each hyperparameter, by its name in the host.

    Args:
        model: One of our four classes.
        n_series: For TimePro, the series in a window.
    """
    config = model.config_class
    named = {model.batch_argument: _default_batch(config, n_series), model.lookback_argument: None}
    return dataclasses.asdict(config()) | dataclasses.asdict(config.recipe) | named
