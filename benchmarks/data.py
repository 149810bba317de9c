"""The benchmark tasks: loading, splitting, scaling and damaging their data."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

DAMAGES = ("clean", "gaps", "spikes", "filtered spikes", "stuck", "unmasked")


@dataclass(frozen=True)
class Task:
    name: str
    input_size: int
    horizon: int
    stride: int
    split: tuple[int, int, int] | None = None  # None is 70 / 10 / 20%
    target: str | None = None  # the other columns are then future covariates
    columns: tuple[str, ...] | None = None  # None is all of them


TASKS = {
    task.name: task
    for task in (
        Task("ETTh1", 336, 96, 1, split=(8640, 2880, 2880)),
        Task("ETTh2", 336, 96, 1, split=(8640, 2880, 2880)),
        Task("ETTm1", 336, 96, 7, split=(34560, 11520, 11520)),
        Task("weather", 336, 96, 13),
        Task("traffic_20", 336, 96, 5),
        Task("los_speed", 96, 12, 1),
        Task("national_illness", 104, 24, 1),
        Task("epf_NP", 168, 24, 1, target="OT"),
        Task("epf_DE", 168, 24, 1, target="OT"),
        Task("beijing_pm25", 168, 24, 1, columns=("pm2.5",)),
        Task("exchange_rate", 96, 96, 1),
        Task("electricity", 336, 96, 1),
        Task("traffic", 336, 96, 1),
    )
}
STANDARD = list(TASKS)[:8]


def parse_task(text: str) -> Task:
    """`ETTh1`, or `ETTh1:96:720` for another lookback and horizon, then a stride if not 1."""
    name, *sizes = text.split(":")
    if name not in TASKS or len(sizes) not in (0, 2, 3):
        raise ValueError(f"a task is NAME or NAME:LOOKBACK:HORIZON, with a name of {list(TASKS)}")
    if not sizes:
        return TASKS[name]
    input_size, horizon, stride = map(int, (*sizes, 1)[:3])
    return replace(TASKS[name], input_size=input_size, horizon=horizon, stride=stride)


@dataclass(frozen=True)
class Dataset:
    """Z-scored on the training part. Arrays are (time, series), with NaN at real gaps."""

    clean: np.ndarray
    covariates: pd.DataFrame
    validation_start: int
    test_start: int

    def frame(self, damage: str = "clean", seed: int = 0) -> pd.DataFrame:
        """NeuralForecast's long format. Gaps are masked and forward-filled."""
        values, mask = apply_damage(self.clean, damage, np.random.default_rng(seed))
        steps, series = values.shape
        columns = {
            "unique_id": np.repeat(np.arange(series), steps),
            "ds": np.tile(np.arange(steps), series),
            "y": values.T.ravel(),
            "available_mask": mask.T.ravel().astype(float),
        }
        return pd.DataFrame(columns | {k: np.tile(v, series) for k, v in self.covariates.items()})


def data_file(folder: Path, name: str) -> Path:
    """`name.csv` with a header, or `name.txt` without one. Either may be compressed."""
    paths = sorted([*folder.glob(f"{name}.csv*"), *folder.glob(f"{name}.txt*")])
    if not paths:
        raise FileNotFoundError(f"{folder} has no {name}.csv or {name}.txt; set --data")
    return paths[0]


def read_table(folder: Path, name: str) -> pd.DataFrame:
    path = data_file(folder, name)
    if ".txt" in path.suffixes:
        return pd.read_csv(path, sep=r"[\s,]+", header=None, engine="python")
    table = pd.read_csv(path, encoding_errors="replace")
    return table.drop(columns="date", errors="ignore")


def load(folder: Path, task: Task) -> Dataset:
    table = read_table(folder, task.name)
    table = table[list(task.columns or table.columns)].astype(float)
    rows = len(table)
    train, test = int(0.7 * rows), int(0.2 * rows)
    train, validation, test = task.split or (train, rows - train - test, test)
    if rows < train + validation + test:
        raise ValueError(f"{task.name} has too few rows ({rows})")
    table = table[: train + validation + test]
    table = (table - table[:train].mean()) / table[:train].std(ddof=0)
    targets = table[[task.target]] if task.target else table
    return Dataset(
        targets.to_numpy(), table.drop(columns=targets.columns), train, train + validation
    )


def draw_spikes(shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    """What to add to each value, in standard deviations."""
    sizes = random.choice([-1, 1], shape) * random.uniform(4, 8, shape)
    return sizes * (random.random(shape) < 0.03)


def filter_outliers(values: np.ndarray) -> np.ndarray:
    """A Hampel filter on z-scores. Its window trails, so that no forecast sees past its cutoff."""
    median = pd.DataFrame(values).rolling(5, min_periods=1).median().to_numpy()
    return np.where(np.abs(values - median) > 3, median, values)


def apply_damage(
    clean: np.ndarray, damage: str, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The damaged values, and where they were observed.

    "stuck" passes the forward-filled runs of "gaps" off as data, and "unmasked" the real gaps.
    """
    observed = ~np.isnan(clean)
    if damage in ("gaps", "stuck"):
        for start, series in np.argwhere(random.random(clean.shape) < 0.018):
            observed[start : start + random.integers(1, 25), series] = False
    values = pd.DataFrame(clean).where(observed).ffill().fillna(0).to_numpy()
    if damage in ("spikes", "filtered spikes"):
        values = values + draw_spikes(clean.shape, random)
    if damage == "filtered spikes":
        values = filter_outliers(values)
    return values, observed | (damage in ("stuck", "unmasked"))
