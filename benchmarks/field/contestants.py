"""The contestants by name, and what each one's result depends on."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import koss_plugins
from benchmarks.field import boosting, neural, pretrained, statistical
from benchmarks.fingerprint import Source


class Contestant(NamedTuple):
    forecast: Callable[..., np.ndarray]
    """From a task and its frame to (case, step, quantile)."""
    sources: list[Source]
    seeded: bool
    """Whether `forecast` takes a seed. The others run once for all seeds."""
    warm_up: dict[str, Any]
    """Arguments that shorten a first, untimed run."""


def _peer(forecast: Callable[..., np.ndarray], seeded: bool = False, **warm_up: Any) -> Contestant:
    return Contestant(forecast, [forecast], seeded, warm_up)


def _ours(name: str) -> Contestant:
    sources = [neural.ours, koss_plugins]
    return Contestant(partial(neural.ours, name), sources, True, {"max_steps": 2})


CONTESTANTS = {
    "Chronos-2": _peer(pretrained.chronos_2),
    "Chronos-2 on panels": _peer(pretrained.chronos_2_on_panels),
    "KOSS": _ours("KOSS"),
    "TimePro": _ours("TimePro"),
    "Chronos-Bolt tiny": _peer(pretrained.chronos_bolt_tiny),
    "NHITS": _peer(neural.nhits, seeded=True, max_steps=2),
    "LightGBM": _peer(boosting.lightgbm, n_estimators=2),
    "AutoETS": _peer(statistical.auto_ets),
    "SeasonalNaive": _peer(statistical.seasonal_naive),
}
