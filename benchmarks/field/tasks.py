"""The tasks of the field suite, and the cases that each is cut into."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.data import draw_spikes

QUANTILES = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]


@dataclass(frozen=True)
class Task:
    """A row of tasks.csv. The last `windows` runs of `h` steps of every series are forecast."""

    name: str
    role: str
    freq: str
    season: int
    h: int
    windows: int
    lookback: int
    future: tuple[str, ...] = ()


class Case(NamedTuple):
    """The rows of one series before a cutoff, and the `h` rows after it."""

    history: pd.DataFrame
    ahead: pd.DataFrame


def field_folder(data: Path) -> Path:
    """The suite's files lie in the folder of all data, or in its `field`."""
    return data / "field" if (data / "field").is_dir() else data


def read_tasks(folder: Path) -> dict[str, Task]:
    rows = pd.read_csv(folder / "tasks.csv", keep_default_na=False).to_dict("records")
    return {row["name"]: Task(**row | {"future": tuple(row["future"].split())}) for row in rows}


def data_file(folder: Path, task: Task) -> Path:
    for path in sorted(folder.glob(f"{task.name}.csv*")):
        return path
    raise FileNotFoundError(f"{folder} has no {task.name}.csv; set --data")


def load(folder: Path, task: Task) -> pd.DataFrame:
    frame = pd.read_csv(data_file(folder, task), parse_dates=["ds"])
    frame = frame.astype(dict.fromkeys(["y", *task.future], float))
    return frame.sort_values(["unique_id", "ds"], ignore_index=True)


def drop_last(frame: pd.DataFrame, steps: int) -> pd.DataFrame:
    return frame[frame.groupby("unique_id").cumcount(ascending=False) >= steps]


def training_part(task: Task, frame: pd.DataFrame) -> pd.DataFrame:
    return drop_last(frame, task.h * task.windows)


def cases(task: Task, frame: pd.DataFrame, steps_from_end: list[int] | None = None) -> list[Case]:
    """By series, then by cutoff. The cutoffs are the task's own unless others are given."""
    steps = steps_from_end or range(task.h * task.windows, 0, -task.h)
    return [
        Case(series.iloc[:-step], series.iloc[-step:].iloc[: task.h])
        for _, series in frame.groupby("unique_id")
        for step in steps
    ]


def with_spikes(task: Task, frame: pd.DataFrame) -> pd.DataFrame:
    spread = training_part(task, frame).groupby("unique_id")["y"].std()
    spikes = draw_spikes((len(frame),), np.random.default_rng(0))
    return frame.assign(y=frame["y"] + spikes * frame["unique_id"].map(spread))
