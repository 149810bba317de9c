"""Forecast error under the protocol, through NeuralForecast.

    python -m benchmarks.accuracy --data FOLDER --models KOSS NHITS --tasks ETTh1 --seeds 1 2 3

Each result is appended to a file as it comes, and a rerun skips what the same code has made.
"""

import argparse
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd

from benchmarks import ridge
from benchmarks.data import DAMAGES, STANDARD, Dataset, Task, data_file, load, parse_task
from benchmarks.fingerprint import Source
from benchmarks.models import builder_for, package_if_ours, parse_model, silence_hosts
from benchmarks.results import collect, options_parser
from benchmarks.scoring import fit, score


def _measure(
    builder: Callable[..., Any],
    model: str,
    task: Task,
    dataset: Dataset,
    damage: str,
    seed: int,
    splits: list[str],
) -> dict[str, Any]:
    name, overrides = parse_model(model)
    fitted, seconds = fit(builder(name, task, dataset, seed, **overrides), dataset, damage)
    row = {"fit_s": seconds}
    for split in splits:
        row |= score(fitted, task, dataset, split, damage)
    return row


def run(
    options: argparse.Namespace,
    models: Sequence[str],
    tasks: Sequence[str],
    damages: Sequence[str] = ("clean",),
    splits: str = "validation test",
) -> pd.DataFrame:
    """A row for each combination, with the errors on each of `splits`."""

    def measure(model: str, task: str, damage: str, seed: int, splits: str) -> dict[str, Any]:
        chosen = parse_task(task)
        dataset = load(options.data, chosen)
        if model == "Ridge":
            return ridge.measure(chosen, dataset, damage, splits.split())
        return _measure(builder_for(model), model, chosen, dataset, damage, seed, splits.split())

    def sources(model: str, task: str, **_: Any) -> list[Source]:
        own = [ridge.measure] if model == "Ridge" else [_measure, builder_for(model)]
        chosen = parse_task(task)
        return [
            load,
            repr(chosen),
            data_file(options.data, chosen.name),
            *own,
            *package_if_ours(model),
        ]

    silence_hosts()
    runs = itertools.product(options.seeds, models, tasks, damages)
    keys = [
        {"model": model, "task": task, "damage": damage, "splits": splits}
        | {"seed": None if model == "Ridge" else seed}
        for seed, model, task, damage in runs
    ]
    return collect(options, keys, measure, sources)


def main() -> None:
    parser = options_parser(__doc__, "accuracy")
    parser.add_argument("--models", nargs="+", default=["KOSS"], help=parse_model.__doc__)
    parser.add_argument("--tasks", nargs="+", default=STANDARD, help=parse_task.__doc__)
    parser.add_argument("--damage", nargs="+", default=["clean"], choices=DAMAGES)
    parser.add_argument("--no-test", action="store_true", help="score the validation part alone")
    options = parser.parse_args()
    splits = "validation" if options.no_test else "validation test"
    rows = run(options, options.models, options.tasks, options.damage, splits=splits)
    figures = [*rows.filter(regex="_mse|_mae"), "fit_s"]
    print(
        rows.groupby(["task", "damage", "model"], sort=False)[figures].mean().round(4).to_string()
    )


if __name__ == "__main__":
    main()
