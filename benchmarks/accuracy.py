"""Forecast error under the protocol, through NeuralForecast.

    python -m benchmarks.accuracy --data FOLDER --models KOSS NHITS --tasks ETTh1 --seeds 1 2 3

Each result is appended to a file as it comes, and a rerun skips what is there.
"""

import argparse
import itertools
from collections.abc import Sequence
from typing import Any

import pandas as pd

from benchmarks import ridge
from benchmarks.data import DAMAGES, STANDARD, load, parse_task
from benchmarks.models import build, parse_model, silence_hosts
from benchmarks.results import collect, options_parser
from benchmarks.scoring import fit, score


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
        name, overrides = parse_model(model)
        fitted, seconds = fit(build(name, chosen, dataset, seed, **overrides), dataset, damage)
        row = {"fit_s": seconds}
        for split in splits.split():
            row |= score(fitted, chosen, dataset, split, damage)
        return row

    silence_hosts()
    runs = itertools.product(options.seeds, models, tasks, damages)
    keys = [
        {"model": model, "task": task, "damage": damage, "seed": seed, "splits": splits}
        for seed, model, task, damage in runs
    ]
    return collect(options, keys, measure)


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
