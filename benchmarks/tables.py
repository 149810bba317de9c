"""The accuracy tables of docs/benchmarks.md. They share one file of results, and resume from it.

python -m benchmarks.tables TABLE --data FOLDER
"""

import argparse

import numpy as np
import pandas as pd

from benchmarks.accuracy import run
from benchmarks.data import STANDARD
from benchmarks.measure import show
from benchmarks.models import PEERS
from benchmarks.results import options_parser

OURS = ["KOSS", "TimePro"]
ERRORS = ["test_mse", "test_mae"]


def cells(rows: pd.DataFrame, index: str, columns: str) -> pd.DataFrame:
    """Test MSE / MAE, as means over the seeds."""
    means = rows.groupby([index, columns], sort=False)[ERRORS].mean()
    text = means.apply(lambda row: "{:.3f} / {:.3f}".format(*row), axis=1)
    return text.unstack().loc[rows[index].unique(), rows[columns].unique()]


def standard(options: argparse.Namespace) -> None:
    peers = ["Ridge", *PEERS]
    rows = run(options, [*OURS, *peers], STANDARD)
    ours = rows[rows["model"].isin(OURS)]
    show(cells(rows, "task", "model"))
    logs = np.log(rows.groupby(["task", "model"], sort=False)[ERRORS].mean())

    def best(models: list[str]) -> pd.DataFrame:
        """For each task, the model with the least product of the two errors."""
        among = logs[logs.index.isin(models, level="model")]
        return among.loc[among.sum(axis=1).groupby("task", sort=False).idxmin()].droplevel("model")

    ratios = best(OURS) - best(peers)
    ratios.loc["geometric mean"] = ratios.mean()
    show(np.exp(ratios).round(4))
    show(np.exp((logs - best(peers)).groupby("model", sort=False).mean()).round(3))
    thirds = pd.DataFrame(
        ours["test_thirds"].tolist(), pd.MultiIndex.from_frame(ours[["task", "model"]])
    )
    text = (
        thirds.groupby(["task", "model"])
        .mean()
        .apply(lambda r: " / ".join(f"{x:.3f}" for x in r), axis=1)
    )
    show(text.unstack().loc[STANDARD])


def damage(options: argparse.Namespace) -> None:
    models = [*OURS, "NHITS", "PatchTST", "XLinear"]
    rows = run(options, models, ["traffic_20", "ETTh1", "epf_DE"], ["clean", "gaps", "spikes"])
    errors = rows.pivot_table("test_mae", ["task", "damage"], "model", sort=False)
    rise = errors / errors.xs("clean", level="damage") - 1
    risen = rise.loc[errors.index].map(lambda x: f" ({x:+.1%})" if x else "")
    show(errors.map("{:.3f}".format) + risen)
    real = run(options, ["NHITS", "PatchTST"], ["beijing_pm25"], ["clean", "unmasked"])
    show(cells(pd.concat([run(options, OURS, ["beijing_pm25"]), real]), "damage", "model"))


def faults(options: argparse.Namespace) -> None:
    """Peers behind an outlier filter, and damage that our models don't train on."""
    peers, tasks = ["NHITS", "XLinear"], ["traffic_20", "ETTh1"]
    filtered = run(options, peers, tasks, ["filtered spikes"])
    rows = pd.concat([filtered, run(options, [*OURS, *peers], tasks, ["stuck"])])
    errors = rows.pivot_table("test_mae", ["task", "damage"], "model", sort=False)
    show(errors[[*OURS, *peers]].map("{:.3f}".format, na_action="ignore").fillna(""))


def timepro(options: argparse.Namespace) -> None:
    changes = ["variable_branch=False", "time_branch=False", "fusion='concat'"]
    # The window map hears the other series too, so it is left out where the states are compared.
    without_map = ["", *(f", {change}" for change in changes)]
    models = ["TimePro", *(f"TimePro(window_map=False{change})" for change in without_map)]
    show(cells(run(options, models, ["los_speed", "traffic_20"]), "model", "task"))


def main() -> None:
    tables = {f.__name__: f for f in (standard, damage, faults, timepro)}
    parser = options_parser(__doc__, "accuracy")
    parser.add_argument("table", choices=tables)
    options = parser.parse_args()
    tables[options.table](options)


if __name__ == "__main__":
    main()
