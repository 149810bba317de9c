"""Timing and scoring contestants on tasks."""

import argparse
import dataclasses
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.field.contestants import CONTESTANTS
from benchmarks.field.metrics import score
from benchmarks.field.tasks import Task, cases, data_file, load, with_spikes
from benchmarks.fingerprint import Source
from benchmarks.models import parse_model, silence_hosts
from benchmarks.results import Row, collect


def measure(
    forecast: Callable[..., np.ndarray], warm_up: Row, folder: Path, task: Task, damage: str
) -> Row:
    """A small run goes first, so that imports, loading and compiling stay out of the time."""
    clean = load(folder, task)
    frame = with_spikes(task, clean) if damage == "spikes" else clean
    few = frame[frame["unique_id"].isin(frame["unique_id"].unique()[:2])]
    few = few.groupby("unique_id").tail(task.lookback + 3 * task.h)
    forecast(dataclasses.replace(task, windows=1), few, **warm_up)
    began = time.process_time()
    forecasts = forecast(task, frame)
    seconds = time.process_time() - began
    return score(cases(task, clean), forecasts, task.season) | {"seconds": seconds}


def run(options: argparse.Namespace, tasks: dict[str, Task]) -> pd.DataFrame:
    """A row for each model, task and seed."""

    def measure_key(model: str, task: str, damage: str, seed: int | None) -> Row:
        name, arguments = parse_model(model)
        contestant = CONTESTANTS[name]
        if contestant.seeded:
            arguments["seed"] = seed
        forecast = partial(contestant.forecast, **arguments)
        return measure(forecast, contestant.warm_up, options.data, tasks[task], damage)

    def sources(model: str, task: str, **_: Any) -> list[Source]:
        # A task's role changes no figure.
        protocol = repr(dataclasses.replace(tasks[task], role=""))
        own = CONTESTANTS[parse_model(model)[0]].sources
        return [measure, *own, protocol, data_file(options.data, tasks[task])]

    silence_hosts()
    keys = [
        {"model": model, "task": task, "damage": options.damage, "seed": seed}
        for model in options.models
        for seed in (options.seeds if CONTESTANTS[parse_model(model)[0]].seeded else [None])
        for task in tasks
    ]
    rows = collect(options, keys, measure_key, sources)
    return rows.assign(role=[tasks[name].role for name in rows["task"]])
