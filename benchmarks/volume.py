"""Forecasts without training, from one short series to 100,000, beside Chronos-2 and AutoETS.

    python -m benchmarks.volume

Each size runs in a process of its own, whose peak memory is reported.
"""

import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import pandas as pd
import torch

from benchmarks.measure import markdown, seconds
from benchmarks.models import QUIET, silence_hosts
from benchmarks.results import options_parser

HORIZON, PERIOD, MOST_SERIES, STEPS = 12, 12, 100_000, 200
SIZES = ((10_000, STEPS), (MOST_SERIES, STEPS), (10, 20_000), (10, 200_000))
SAMPLES = {"Chronos-2": 256, "AutoETS": 64}
_HOST = "from neuralforecast import NeuralForecast"
_FIRST_CALL = f"""{_HOST}
from neuralforecast.utils import AirPassengersDF
from koss_plugins import KOSS
forecaster = NeuralForecast([KOSS(h=12, **{QUIET}, %s)], freq="ME")
forecaster.fit(AirPassengersDF)
forecaster.predict()
"""


def monthly(series: int, steps: int) -> np.ndarray:
    """A season, a wandering level and noise."""
    random, shape = np.random.default_rng(0), (series, steps)
    season = random.standard_normal((series, PERIOD), "f4")[:, np.arange(steps) % PERIOD]
    level = random.standard_normal(shape, "f4").cumsum(1) / 4
    return 200 + 3 * season + level + random.standard_normal(shape, "f4")


def _timed(call: Callable[[], Any]) -> float:
    began = time.process_time()
    call()
    return time.process_time() - began


def _fitted(values: np.ndarray) -> Callable[[], Any]:
    from neuralforecast import NeuralForecast

    from koss_plugins import KOSS

    ids, times = (x.ravel() for x in np.indices(values.shape, np.int32))
    frame = pd.DataFrame({"unique_id": ids, "ds": times, "y": values.ravel()}, copy=False)
    forecaster = NeuralForecast([KOSS(HORIZON, max_steps=0, **QUIET)], freq=1)

    def fit_and_forecast() -> Any:
        forecaster.fit(frame)
        forecaster.predict()
        return forecaster

    return fit_and_forecast


def ours(series: int, steps: int) -> tuple[float, float]:
    """Seconds to fit and forecast, and gigabytes."""
    silence_hosts()
    _fitted(monthly(2, 50))()
    taken = _timed(_fitted(monthly(series, steps)))
    return taken, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def wide_stream() -> tuple[float, float]:
    """Seconds for one update of all the series, and gigabytes."""
    from koss_plugins.deploy import Stream

    silence_hosts()
    values = monthly(MOST_SERIES, 3)
    stream = Stream(_fitted(monthly(100, STEPS))(), series=range(MOST_SERIES))
    stream.extend(values[:, :2])
    taken = _timed(lambda: stream.update(values[:, 2]))
    return taken, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def peer(name: str) -> float:
    """Seconds for each series, from a sample."""
    values = monthly(SAMPLES[name], STEPS)
    if name == "AutoETS":
        from statsforecast.models import AutoETS

        def forecast(rows: np.ndarray) -> Any:
            return [AutoETS(PERIOD).forecast(y.astype(float), HORIZON) for y in rows]
    else:
        from chronos import BaseChronosPipeline

        pipeline = BaseChronosPipeline.from_pretrained("amazon/chronos-2", device_map="cpu")

        def forecast(rows: np.ndarray) -> Any:
            return pipeline.predict(rows[:, None], prediction_length=HORIZON, batch_size=64)

    forecast(values[:2])
    return _timed(lambda: forecast(values)) / len(values)


def _apart(threads: int, function: Callable[..., Any], *arguments: Any) -> Any:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, torch.set_num_threads, (threads,)) as process:
        return process.submit(function, *arguments).result()


def many_series(threads: int) -> list[list[str]]:
    rows = [["Model", "Series", "Steps", "Seconds", "Peak memory, GB", "Time over KOSS's"]]
    found = {size: _apart(threads, ours, *size) for size in SIZES}
    for size, (taken, memory) in found.items():
        rows.append(["KOSS", *(f"{n:,}" for n in size), f"{taken:.1f}", f"{memory:.1f}", ""])
    for name in SAMPLES:
        taken = MOST_SERIES * _apart(threads, peer, name)
        ratio = f"{taken / found[MOST_SERIES, STEPS][0]:.0f}x"
        rows.append([name, f"{MOST_SERIES:,}", str(STEPS), f"{taken:,.0f}", "", ratio])
    taken, memory = _apart(threads, wide_stream)
    return [
        *rows,
        ["`Stream.update`", f"{MOST_SERIES:,}", "1", f"{taken:.1f}", f"{memory:.1f}", ""],
    ]


def first_calls(threads: int) -> list[list[str]]:
    """The whole life of a process, by the clock."""

    def run(code: str, **environment: str) -> None:
        environment = {**os.environ, "OMP_NUM_THREADS": str(threads), **environment}
        subprocess.run(
            [sys.executable, "-c", code], env=environment, capture_output=True, check=True
        )

    def cold() -> None:
        with tempfile.TemporaryDirectory() as cache:
            run(_FIRST_CALL % "", NUMBA_CACHE_DIR=cache)

    calls = {
        "Importing NeuralForecast": lambda: run(_HOST),
        "And a fit and a forecast, `max_steps=0`": lambda: run(_FIRST_CALL % "max_steps=0"),
        "And a default fit and a forecast": lambda: run(_FIRST_CALL % ""),
        "The same, with no kernels cached": cold,
    }
    times = seconds(*calls.values(), rounds=3)
    rows = ([k, f"{t:.1f}", f"{t / times[0]:.2f}x"] for k, t in zip(calls, times, strict=True))
    return [["A fresh process", "Seconds", "Over the import"], *rows]


def main() -> None:
    parts = {"many": many_series, "first": first_calls}
    parser = options_parser(__doc__, "volume", data=False)
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=parts)
    options = parser.parse_args()
    for name in options.parts:
        print(markdown(parts[name](options.threads)), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
