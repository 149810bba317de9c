"""The time of `fit` on ETTh1 beside NHITS, both at their defaults, with and without lazy windows.

python -m benchmarks.fit_speed --data FOLDER
"""

import argparse
import time
from pathlib import Path

import torch
from neuralforecast import NeuralForecast
from neuralforecast.common._base_model import BaseModel
from neuralforecast.models import NHITS

from benchmarks.data import TASKS, load
from benchmarks.measure import markdown
from benchmarks.models import QUIET, silence_hosts
from koss_plugins import KOSS
from koss_plugins.adapters.neuralforecast.lazy_windows import LazyWindows


class KOSSWithCopiedWindows(KOSS):
    def _create_windows(self, batch: dict, step: str) -> tuple:
        """Pays for the host's copy of every window, as a built-in model does."""
        BaseModel._create_windows(self, batch, step)
        return super()._create_windows(batch, step)


class NHITSWithLazyWindows(LazyWindows, NHITS):
    pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="the folder with the datasets")
    task = TASKS["ETTh1"]
    dataset = load(parser.parse_args().data, task)
    frame = dataset.frame().query("ds < @dataset.validation_start")
    silence_hosts()

    def fit_seconds(model: type, **settings: int) -> float:
        built = model(h=task.horizon, input_size=task.input_size, **QUIET, **settings)
        began = time.perf_counter()
        NeuralForecast(models=[built], freq=1).fit(frame)
        return time.perf_counter() - began

    fit_seconds(KOSS, max_steps=1)  # the first call on a machine compiles the kernels
    times = {}
    for model in (KOSS, KOSSWithCopiedWindows, NHITSWithLazyWindows, NHITS):
        times[model.__name__] = fit_seconds(model)
        print(model.__name__, f"{times[model.__name__]:.1f} s", flush=True)
    rows = [[name, f"{s:.1f}", f"{times['NHITS'] / s:.1f}x"] for name, s in times.items()]
    print(f"\n{torch.get_num_threads()} threads\n")
    print(markdown([["model", "fit, s", "vs NHITS"], *rows]))


if __name__ == "__main__":
    main()
