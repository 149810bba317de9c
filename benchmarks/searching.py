"""The staged search beside a random one, what each hyperparameter is worth, and throughput.

python -m benchmarks.searching --data FOLDER --seeds 1 2 3
"""

import itertools
import tempfile
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import ray
from neuralforecast import NeuralForecast
from neuralforecast.common._base_auto import RayOptions
from ray import tune
from ray.tune.search.basic_variant import BasicVariantGenerator

import koss_plugins
from benchmarks.data import TASKS, load
from benchmarks.models import QUIET, silence_hosts
from benchmarks.results import collect, options_parser
from koss_plugins.tuning import search_space

DATASETS = ["national_illness", "epf_NP", "beijing_pm25"]
STEPS, RANDOM_TRIALS, STAGED_TRIALS, MOST_VALIDATION = 100, 24, 16, 1000


def search(options: Any, model: str, task: str, seed: int, method: str) -> dict[str, Any]:
    """`method` is "staged", "random", or "one at a time" for the random search on one core."""
    chosen, dataset = TASKS[task], load(options.data, TASKS[task])
    val_size = min(MOST_VALIDATION, dataset.test_start - dataset.validation_start)
    frame = dataset.frame().query(f"ds < {dataset.validation_start + val_size}")
    width = {"n_series": dataset.clean.shape[1]} if model == "TimePro" else {}
    history = dataset.clean[: dataset.validation_start].T
    space = search_space(model, chosen.input_size, history=history, **width)
    fixed = {"input_size": chosen.input_size, "max_steps": STEPS, "random_seed": seed, **QUIET}
    at_once = int(method == "one at a time")
    random = BasicVariantGenerator(random_state=seed, max_concurrent=at_once)
    with tempfile.TemporaryDirectory() as folder:
        auto = getattr(koss_plugins, f"Auto{model}")(
            chosen.horizon,
            config=space | fixed | {"futr_exog_list": list(dataset.covariates)},
            search_alg=None if method == "staged" else random,
            num_samples=STAGED_TRIALS if method == "staged" else RANDOM_TRIALS,
            ray_options=RayOptions(tune.RunConfig(storage_path=folder, verbose=0), cpus=1),
            **width,
        )
        forecaster = NeuralForecast([auto], freq=1)
        forecaster.fit(frame, val_size=val_size)
        trials = forecaster.models[0].results.get_dataframe()
    # A worker's first trial also loads the kernels, so it is left out of the throughput.
    warm = trials[trials.duplicated("pid")]
    ends, spent = pd.to_datetime(warm["date"], format="%Y-%m-%d_%H-%M-%S"), warm["time_total_s"]
    windows = trials["config/windows_batch_size"] * np.minimum(trials["training_iteration"] / 5, 1)
    return {
        "loss": float(trials["final_loss"].min()),
        "first_loss": float(trials["final_loss"][0]),
        "trial_s": float(trials["time_total_s"].sum()),
        "windows": float(windows.sum() * STEPS),
        "trials_per_minute": 60
        * len(warm)
        / (ends.max() - (ends - pd.to_timedelta(spent, "s")).min()).total_seconds(),
        "tried": {name: trials[f"config/{name}"].map(str).tolist() for name in space},
        "losses": trials["final_loss"].tolist(),
    }


def worth(row: pd.Series) -> pd.Series:
    """From a random search: the span of each hyperparameter's effect on the loss, in percent.

    The effects are fitted together, with a range of numbers cut in three.
    """
    tried = pd.DataFrame(row["tried"])
    for name in tried.columns.intersection(["omega_cutoff", "learning_rate"]):
        tried[name] = pd.qcut(tried[name].astype(float), 3, labels=False).astype(str)
    levels, loss = pd.get_dummies(tried, prefix_sep="=", dtype=float), np.log(row["losses"])
    fit = np.linalg.lstsq(levels[np.isfinite(loss)], loss[np.isfinite(loss)] - np.median(loss))[0]
    return 100 * pd.Series(fit, levels.columns).groupby(lambda name: name.split("=")[0]).agg(np.ptp)


def main() -> None:
    parser = options_parser(__doc__, "searching")
    parser.add_argument("--models", nargs="+", default=["KOSS"], choices=["KOSS", "TimePro"])
    parser.add_argument("--tasks", nargs="+", default=DATASETS, choices=TASKS)
    parser.add_argument("--methods", nargs="+", default=["staged", "random"], help=search.__doc__)
    options = parser.parse_args()
    silence_hosts()
    ray.init(include_dashboard=False, log_to_driver=False)
    runs = itertools.product(options.models, options.seeds, options.tasks, options.methods)
    keys = [dict(zip(("model", "seed", "task", "method"), run, strict=True)) for run in runs]
    rows = collect(options, keys, partial(search, options), lambda **_: [search, koss_plugins])
    figures = ["loss", "first_loss", "trial_s", "windows", "trials_per_minute"]
    print(
        rows.set_index(["model", "task", "seed", "method"])[figures]
        .sort_index()
        .round(4)
        .to_string()
    )
    for model, random in rows.query("method == 'random'").groupby("model"):
        spans = random.apply(worth, axis=1).groupby(random["task"]).mean()
        print(model, spans.round(1).to_string(), sep="\n")


if __name__ == "__main__":
    main()
