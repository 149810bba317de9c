"""What a search gains over the defaults, beside a random search, and what each stage was worth.

    python -m benchmarks.searching --data FOLDER

The searches run on Optuna, in this process, so that their processor time can be counted.
"""

import itertools
import time
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import optuna
import pandas as pd
from neuralforecast.losses.pytorch import MQLoss

import koss_plugins
from benchmarks.field import neural
from benchmarks.field.metrics import score
from benchmarks.field.tasks import QUANTILES, Task, cases, data_file, field_folder, load, read_tasks
from benchmarks.models import QUIET, silence_hosts
from benchmarks.results import Row, collect, options_parser

TRIALS = {"staged": 12, "random": 24}
RUN = ["model", "task", "seed"]


def search(
    model: str, task: Task, frame: pd.DataFrame, seed: int, method: str
) -> tuple[np.ndarray, list[Row]]:
    """The test forecasts of the configuration that a search chose, and its trials."""
    auto_class, trials = getattr(koss_plugins, f"Auto{model}"), []
    space = auto_class.get_default_config(task.h, "optuna", frame["unique_id"].nunique())
    fixed = {"futr_exog_list": list(task.future), "random_seed": seed, **QUIET}

    def note(study: optuna.Study, trial: optuna.trial.FrozenTrial) -> None:
        found = {name: trial.user_attrs.get(name) for name in ("stage", "start")}
        found |= trial.user_attrs.get("METRICS", {}) | {"score": trial.value}
        trials.append(found | {"values": trial.params, "until": time.process_time() - began})

    auto = auto_class(
        task.h,
        loss=MQLoss(quantiles=QUANTILES),
        config=lambda trial: space(trial) | fixed,
        search_alg=optuna.samplers.RandomSampler(seed) if method == "random" else None,
        num_samples=TRIALS[method],
        backend="optuna",
        callbacks=[note],
    )
    began = time.process_time()
    return neural._backtest(auto, task, frame), trials


def measure(
    folder: Path, tasks: dict[str, Task], model: str, task: str, seed: int, method: str
) -> Row:
    """The test SQL. The seconds are those of the trials, without the final fit."""
    chosen, frame = tasks[task], load(folder, tasks[task])
    if method == "default":
        return score(cases(chosen, frame), neural.ours(model, chosen, frame, seed), chosen.season)
    forecasts, trials = search(model, chosen, frame, seed, method)
    spent = {"seconds": trials[-1]["until"], "trials": trials}
    return score(cases(chosen, frame), forecasts, chosen.season) | spent


def by_run(rows: pd.DataFrame) -> pd.DataFrame:
    """Each search's test SQL over the default's, and its seconds."""
    sql, seconds = (rows.pivot(index=RUN, columns="method", values=x) for x in ("sql", "seconds"))
    ratios = sql.drop(columns="default").div(sql["default"], axis=0)
    return ratios.join(seconds.drop(columns="default").add_suffix("_seconds"))


def worth(searches: pd.Series) -> pd.DataFrame:
    """By stage, in percent of the validation loss that its trials had to beat.

    `gain` is the mean over all searches of what its kept changes saved. `least` and `most` are the
    extremes of all that it tried.
    """
    tables = []
    for trials in map(pd.DataFrame, searches):
        start = trials.loc[trials["start"]].reset_index()
        kept = trials.index.isin([*trials["start"], trials["score"].idxmin()])
        change = 100 * (trials["loss"] / start["loss"] - 1)
        tables.append(trials.assign(change=change, kept=kept, gain=-change * kept)[1:])
    stages = pd.concat(tables).groupby("stage", sort=False)
    found = stages.agg(trials=("kept", "size"), kept=("kept", "sum"), gain=("gain", "sum"))
    extremes = stages["change"].agg(least="min", most="max")
    return found.assign(gain=found["gain"] / len(searches)).join(extremes)


def report(rows: pd.DataFrame) -> None:
    runs = by_run(rows)
    print(runs.round(3).to_string())
    for model, own in runs.groupby("model"):
        means = np.exp(np.log(own.filter(list(TRIALS))).mean()).round(3).to_dict()
        print(f"\n{model}: test SQL over the default's, as a geometric mean: {means}")
        if set(TRIALS) <= set(own):
            is_half = 2 * own["staged_seconds"] <= own["random_seconds"]
            matches = (is_half & (own["staged"] <= own["random"])).sum()
            print(f"As good as the random search in half its time: {matches} of {len(own)}")
        staged = rows.query("model == @model and method == 'staged'")["trials"]
        if len(staged):
            print(worth(staged).round(1).to_string())


def main() -> None:
    parser = options_parser(__doc__, "searching")
    parser.add_argument("--models", nargs="+", default=["KOSS"], choices=["KOSS", "TimePro"])
    parser.add_argument("--tasks", nargs="+", help="names from tasks.csv; else all for development")
    parser.add_argument("--methods", nargs="+", default=list(TRIALS), choices=list(TRIALS))
    options = parser.parse_args()
    folder = field_folder(options.data)
    tasks = read_tasks(folder)
    names = options.tasks or [name for name, task in tasks.items() if task.role == "development"]
    if unknown := set(names) - set(tasks):
        parser.error(f"no task is named {sorted(unknown)}; choose from {list(tasks)}")
    silence_hosts()
    warnings.filterwarnings("ignore", "suggest_loguniform")  # the host calls it
    optuna.logging.set_verbosity(optuna.logging.WARNING)

    def sources(task: str, **_: Any) -> list[Any]:
        return [measure, koss_plugins, repr(tasks[task]), data_file(folder, tasks[task])]

    runs = itertools.product(options.models, names, options.seeds, ["default", *options.methods])
    keys = [dict(zip([*RUN, "method"], run, strict=True)) for run in runs]
    report(collect(options, keys, partial(measure, folder, tasks), sources))


if __name__ == "__main__":
    main()
