"""What to search for each model, and in which order."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from ray import tune
from ray.tune.search.sample import Categorical, Domain

import koss_plugins
from koss_plugins.layers.lags import lag_strengths, longest_automatic
from koss_plugins.layers.mixing import MOST_EXACT
from koss_plugins.layers.periods import autocorrelation, find_periods
from koss_plugins.networks import KOSSConfig, TimeProConfig
from koss_plugins.networks.filtering import LONGEST_HISTORY
from koss_plugins.networks.validation import check_choice, check_integer

_TRAINING = ("learning_rate", "batch")
_ORDER = {
    KOSSConfig: [("omega_cutoff",), ("gain_hidden_size",), _TRAINING],
    TimeProConfig: [("lags",), ("state_size", "rank"), _TRAINING],
}
_OPTIONAL = {KOSSConfig: ("segment_length", "gain_l2", "lookback"), TimeProConfig: ("lookback",)}
_MOST_WINDOWS = 4096
_RATE_RANGE = (1 / 10, 10 / 3)  # times the default


class UnseenLags(Categorical):
    """Lag candidates that were made without data. A search that has the data replaces them."""


def is_grid(value: Any) -> bool:
    return isinstance(value, dict) and "grid_search" in value


def _host_name(model: Any, name: str) -> str:
    return {"batch": model.batch_argument, "lookback": model.lookback_argument}.get(name, name)


def _default_batch(config: Any, n_series: int) -> int:
    return config.recipe.windows_per_step(config().series_in_step(n_series))


def lag_candidates(input_size: int, history: Sequence[Any] | None) -> Categorical:
    """The model's own pick, the latest steps, and shorter and longer picks from the data."""
    candidates: list[Any] = ["auto", min(8, input_size)]
    if history is None:
        return UnseenLags(list(dict.fromkeys([*candidates, min(32, input_size)]))).uniform()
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
    return tune.choice(list(dict.fromkeys(candidates)))


def search_space(
    model: Any,
    input_size: int | None = None,
    *,
    n_series: int = 1,
    history: Sequence[Any] | None = None,
    optional: Iterable[str] = (),
) -> dict[str, Domain]:
    """Ray Tune samplers by argument name, most important first. Each holds the model's default.

    Args:
        model: One of our four classes, or its name. It decides the names of the host's arguments.
        input_size: The lookback, if one is given. The "lookback" stage needs it.
        n_series: For TimePro, the series in a window.
        history: The training part of each series, with NaN where missing. TimePro's lag candidates
            come from its autocorrelation, and lookbacks that don't fit it are left out.
        optional: Further stages: "lookback", and for KOSS "segment_length" and "gain_l2".
    """
    model = getattr(koss_plugins, model) if isinstance(model, str) else model
    config, optional = model.config_class, [optional] if isinstance(optional, str) else [*optional]
    for name in optional:
        check_choice("an optional stage", name, _OPTIONAL[config])
    if input_size is not None or "lookback" in optional:
        check_integer("input_size", input_size, 1)
    lookbacks = [input_size or LONGEST_HISTORY]
    if "lookback" in optional:
        room = math.inf if history is None else max(map(len, history)) / 2
        scaled = (max(1, int(lookbacks[0] * factor)) for factor in (0.5, 2, 4))
        lookbacks = sorted({*lookbacks, *(size for size in scaled if size <= room)})

    batch, rate = _default_batch(config, n_series), config.recipe.learning_rate
    samplers = {
        "omega_cutoff": tune.loguniform(0.1, math.pi),
        "gain_hidden_size": tune.choice([4, 8, 16, 32]),
        "segment_length": tune.choice([8, 16, 24, 32]),
        "gain_l2": tune.choice([0.0, 1e-5, 1e-4, 1e-3]),
        "state_size": tune.choice([8, 16, 32, 64, 128]),
        "learning_rate": tune.loguniform(*(rate * factor for factor in _RATE_RANGE)),
        "batch": tune.choice([batch // 2, batch, 2 * batch]),
        "lookback": tune.choice(lookbacks),
    }
    if config.multivariate:
        samplers["lags"] = lag_candidates(lookbacks[0], history)
    if n_series > MOST_EXACT:  # up to there it matters little
        samplers["rank"] = tune.choice([4, 8, 16, 32])
    names = [*(name for stage in _ORDER[config] for name in stage), *optional]
    return {_host_name(model, name): samplers[name] for name in names if name in samplers}


def stages(model: Any, names: Iterable[str]) -> list[tuple[str, ...]]:
    """`names` in the model's order of search. Those that it doesn't list share a last stage."""
    config, names = model.config_class, list(names)
    known = [*_ORDER[config], *((name,) for name in _OPTIONAL[config])]
    named = [[_host_name(model, name) for name in stage] for stage in known]
    rest = [name for name in names if not any(name in stage for stage in named)]
    found = (tuple(name for name in stage if name in names) for stage in (*named, rest))
    return [stage for stage in found if stage]


def defaults(model: Any, n_series: int) -> dict[str, Any]:
    config = model.config_class
    training = dataclasses.asdict(config.recipe)
    training[model.batch_argument] = _default_batch(config, n_series)
    return dataclasses.asdict(config()) | training
