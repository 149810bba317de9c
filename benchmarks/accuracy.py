"""Forecast error under the protocol, through NeuralForecast's public API.

    python -m benchmarks.accuracy --data FOLDER --models KOSS NHITS --tasks ETTh1 --seeds 1 2 3

Each result is appended to a file as it comes, and a rerun skips what is there.
"""

import argparse
import ast
import itertools
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from neuralforecast import NeuralForecast

from benchmarks.data import DAMAGES, TASKS, Dataset, Task, load
from benchmarks.models import build, silence_hosts


def score(model: Any, task: Task, dataset: Dataset, damage: str, split: str) -> dict[str, float]:
    """Fit on the training part alone, then forecast every window of `split`."""
    frame = dataset.frame(damage)
    start, end = {
        "validation": (dataset.validation_start, dataset.test_start),
        "test": (dataset.test_start, len(dataset.clean)),
    }[split]
    forecaster = NeuralForecast(models=[model], freq=1)
    began = time.perf_counter()
    forecaster.fit(frame[frame["ds"] < dataset.validation_start])
    fitted = time.perf_counter()

    windows = (end - start - task.horizon) // task.stride + 1
    end = start + task.horizon + (windows - 1) * task.stride
    forecasts = forecaster.cross_validation(
        frame[frame["ds"] < end], n_windows=windows, step_size=task.stride, use_fitted=True
    )
    error = (
        forecasts["forecast"].to_numpy() - dataset.clean[forecasts["ds"], forecasts["unique_id"]]
    )
    return {
        "mse": float(np.mean(error**2)),
        "mae": float(np.mean(np.abs(error))),
        "fit_s": fitted - began,
        "score_s": time.perf_counter() - fitted,
    }


def parse_model(text: str) -> tuple[str, dict[str, Any]]:
    """`KOSS`, or `KOSS(n_layers=2)` to change arguments."""
    node = ast.parse(text, mode="eval").body
    if not isinstance(node, ast.Call):
        return text, {}
    return ast.unparse(node.func), {k.arg: ast.literal_eval(k.value) for k in node.keywords}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="the folder with the datasets")
    parser.add_argument("--models", nargs="+", default=["KOSS"], help=parse_model.__doc__)
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
    parser.add_argument("--damage", nargs="+", default=["clean"], choices=DAMAGES)
    parser.add_argument("--seeds", nargs="+", default=[1], type=int)
    parser.add_argument("--split", default="test", choices=["validation", "test"])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--results", type=Path, default=Path("benchmarks/results/accuracy.jsonl"))
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    silence_hosts()

    options.results.parent.mkdir(parents=True, exist_ok=True)
    options.results.touch()
    done = [json.loads(line) for line in options.results.read_text().splitlines()]
    runs = list(itertools.product(options.models, options.tasks, options.damage, options.seeds))
    rows = []
    for number, (model, name, damage, seed) in enumerate(runs, start=1):
        key = {"model": model, "task": name, "damage": damage, "seed": seed}
        key |= {"split": options.split, "threads": options.threads}
        row = next((row for row in done if key.items() <= row.items()), None)
        if row is None:
            task, (model_name, overrides) = TASKS[name], parse_model(model)
            dataset = load(options.data, task)
            built = build(model_name, task, dataset, seed, **overrides)
            row = key | score(built, task, dataset, damage, options.split)
            with options.results.open("a") as file:
                print(json.dumps(row), file=file)
        print(f"[{number}/{len(runs)}]", *key.values(), f"{row['mse']:.4f} / {row['mae']:.4f}")
        rows.append(row)

    groups = pd.DataFrame(rows).groupby(["task", "damage", "model"], sort=False)
    print(groups[["mse", "mae", "fit_s", "score_s"]].mean().round(4).to_string())


if __name__ == "__main__":
    main()
