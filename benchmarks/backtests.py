"""A backtest of ETTh1 at each of its last 2,000 origins, beside a stock model of each host.

python -m benchmarks.backtests --data FOLDER
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from darts import TimeSeries
from darts.models import NHiTSModel
from neuralforecast import NeuralForecast
from neuralforecast.models import NHITS

from benchmarks.data import TASKS, Dataset, load
from benchmarks.measure import markdown, seconds
from benchmarks.models import QUIET, silence_hosts
from benchmarks.results import options_parser
from koss_plugins import KOSS, KOSSModel, TimePro, TimeProModel

ORIGINS, HORIZON, LOOKBACK, TRAINING = 2000, 96, 720, 8640
LENGTH = TRAINING + ORIGINS + HORIZON - 1


def in_neuralforecast(model: Any, dataset: Dataset) -> Callable[[], Any]:
    frame, forecaster = dataset.frame(), NeuralForecast([model], freq=1)
    forecaster.fit(frame[frame["ds"] < TRAINING])
    return lambda: forecaster.cross_validation(frame, n_windows=ORIGINS, use_fitted=True)


def in_darts(model: Any, dataset: Dataset) -> Callable[[], Any]:
    series = TimeSeries.from_values(dataset.clean.astype(np.float32))
    model.fit(series[:TRAINING], verbose=False)
    options = {"retrain": False, "last_points_only": False, "verbose": False}
    return lambda: model.historical_forecasts(
        series, start=TRAINING, forecast_horizon=HORIZON, **options
    )


def main() -> None:
    """Ours have their default fit. How long a peer was trained doesn't change its time."""
    options = options_parser(__doc__, "backtests").parse_args()
    torch.set_num_threads(options.threads)
    silence_hosts()
    dataset = load(options.data, TASKS["ETTh1"])
    dataset = dataclasses.replace(dataset, clean=dataset.clean[:LENGTH])
    contests = {
        in_neuralforecast: {
            "NHITS, lookback 720": NHITS(HORIZON, LOOKBACK, max_steps=1, **QUIET),
            "KOSS": KOSS(HORIZON, **QUIET),
            "KOSS, `max_steps=0`": KOSS(HORIZON, max_steps=0, **QUIET),
            "TimePro": TimePro(HORIZON, **QUIET),
            "KOSS, lookback 720": KOSS(HORIZON, LOOKBACK, **QUIET),
        },
        in_darts: {
            "`NHiTSModel`, lookback 720": NHiTSModel(
                LOOKBACK, HORIZON, pl_trainer_kwargs={"max_steps": 1}
            ),
            "`KOSSModel`": KOSSModel(None, HORIZON),
            "`TimeProModel`": TimeProModel(None, HORIZON),
        },
    }
    rows = [["Model", "Seconds", "Speed over the peer's"]]
    for prepare, models in contests.items():
        times = seconds(*(prepare(model, dataset) for model in models.values()), rounds=3)
        rows += [
            [k, f"{t:.2f}", f"{times[0] / t:.2f}x"] for k, t in zip(models, times, strict=True)
        ]
    print(markdown(rows))


if __name__ == "__main__":
    main()
