"""A search whose trials cost next to nothing: `python -m tests.tuning.toy FOLDER`."""

import json
import math
import os
import sys
import time
from pathlib import Path

import numpy as np
import ray
import torch
from ray import tune

from koss_plugins.networks import DivergenceError
from koss_plugins.tuning.judging import Origins
from koss_plugins.tuning.search import Options, run_search, trial_devices
from koss_plugins.tuning.spaces import distributions_of
from koss_plugins.tuning.staging import StagedPlan

SPACE = {"first": tune.uniform(0, 1), "second": tune.choice(["plain", "best", "nan", "diverge"])}


def objective(config, folder):
    # Workers start at different times, and the first would take every trial.
    Path(folder, f"{os.getpid()}.worker").touch()
    while len(list(Path(folder).glob("*.worker"))) < 2:
        time.sleep(0.1)
    started = time.time()
    time.sleep(0.5)
    note = {"node": ray.get_runtime_context().get_node_id(), "threads": torch.get_num_threads()}
    note["devices"] = trial_devices()
    with Path(folder, "trials.jsonl").open("a") as file:
        print(json.dumps(config | note | {"from": started, "to": time.time()}), file=file)
    if config["second"] == "diverge":
        raise DivergenceError("NaN")
    loss = config["first"] + {"plain": 1, "best": 0.1, "nan": math.nan}[config["second"]]
    return np.full((4, 4), loss)


def plan(num_samples):
    baseline = {"first": 0.9, "second": "plain"}
    return StagedPlan(distributions_of(SPACE), list(SPACE), baseline, num_samples, Origins(4, 1, 1))


def search(folder, staged, trial=objective):
    options = Options(tune.RunConfig("toy", str(folder), verbose=0))
    return run_search(trial, str(folder), SPACE, staged, staged.num_samples, options)


def trials(folder):
    path = Path(folder, "trials.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


if __name__ == "__main__":
    from tests.tuning import toy

    toy.search(sys.argv[1], toy.plan(13))
