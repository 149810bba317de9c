"""A Darts fit and backtest of ETTh1, beside TSMixer and TiDE trained to their best validation loss.

python -m benchmarks.darts_speed --data FOLDER
"""

import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from darts import TimeSeries, models
from pytorch_lightning.callbacks import EarlyStopping

import koss_plugins
from benchmarks.data import TASKS, data_file, load
from benchmarks.fingerprint import Source
from benchmarks.models import package_if_ours, parse_model, silence_hosts
from benchmarks.results import collect, options_parser
from benchmarks.scoring import errors

TASK = TASKS["ETTh1"]
_NORMALISED = "(use_reversible_instance_norm=True)"
MODELS = ["KOSSModel", "KOSSModel(max_steps=0)", "TimeProModel", "TSMixerModel", "TiDEModel"]
MODELS += [f"TSMixerModel{_NORMALISED}", f"TiDEModel{_NORMALISED}"]


class BestEpoch(EarlyStopping):
    """Keeps the best weights, and the time spent on training steps until then."""

    def __init__(self) -> None:
        super().__init__("val_loss", patience=3)
        self.spent = 0.0

    def on_train_epoch_start(self, *_: Any) -> None:
        self.began = time.process_time()

    def on_validation_start(self, trainer: Any, _: Any) -> None:
        self.spent += 0 if trainer.sanity_checking else time.process_time() - self.began

    def _run_early_stopping_check(self, trainer: Any) -> None:
        super()._run_early_stopping_check(trainer)
        if self.wait_count == 0:
            state = trainer.lightning_module.state_dict()
            self.best = self.spent, {name: x.clone() for name, x in state.items()}


def measure(folder: Path, model: str, seed: int) -> dict[str, Any]:
    dataset = load(folder, TASK)
    series = TimeSeries.from_values(dataset.clean.astype(np.float32))
    train = series[: dataset.validation_start]
    name, settings = parse_model(model)
    settings |= {"input_chunk_length": TASK.input_size, "output_chunk_length": TASK.horizon}
    if hasattr(koss_plugins, name):
        began = time.process_time()
        fitted = getattr(koss_plugins, name)(**settings, random_state=seed).fit(
            train, verbose=False
        )
        seconds = time.process_time() - began
    else:
        best = BestEpoch()
        trainer = {"callbacks": [best]}
        fitted = getattr(models, name)(**settings, random_state=seed, pl_trainer_kwargs=trainer)
        validation = series[dataset.validation_start - TASK.input_size : dataset.test_start]
        fitted.fit(train, val_series=validation, verbose=False)
        seconds, weights = best.best
        fitted.model.load_state_dict(weights)

    def backtest(starts: range) -> np.ndarray:
        window = {"start": starts[0], "forecast_horizon": TASK.horizon, "verbose": False}
        found = fitted.historical_forecasts(series, retrain=False, last_points_only=False, **window)
        return np.stack([forecast.values().T for forecast in found], axis=1)

    began = time.process_time()
    row = {"fit_s": seconds} | errors(backtest, TASK, dataset, "test")
    return row | {"backtest_s": time.process_time() - began}


def main() -> None:
    parser = options_parser(__doc__, "darts")
    parser.add_argument("--models", nargs="+", default=MODELS)
    options = parser.parse_args()
    silence_hosts()

    def sources(model: str, **_: Any) -> list[Source]:
        return [measure, data_file(options.data, TASK.name), *package_if_ours(model)]

    keys = [{"model": model, "seed": seed} for model in options.models for seed in options.seeds]
    rows = collect(options, keys, partial(measure, options.data), sources)
    rows = rows.groupby("model", sort=False)
    print(f"\n{torch.get_num_threads()} threads")
    print(rows[["test_mse", "test_mae", "fit_s", "backtest_s"]].mean().round(3).to_string())


if __name__ == "__main__":
    main()
