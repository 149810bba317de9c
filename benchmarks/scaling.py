"""Each call of each host on small and large data, beside the host's fastest comparable model.

python -m benchmarks.scaling
"""

import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from darts import TimeSeries
from darts import models as darts_models
from neuralforecast import NeuralForecast
from neuralforecast import models as neuralforecast_models

import koss_plugins
from benchmarks.data import Dataset
from benchmarks.measure import peak_megabytes
from benchmarks.models import QUIET, package_if_ours, silence_hosts
from benchmarks.results import collect, options_parser

STEPS, HORIZON, WINDOWS = 20, 24, 10


class Case(NamedTuple):
    series: int
    length: int
    input_size: int
    joint: bool = False
    """Whether the series are the variables of one multivariate series."""


CASES = {
    "one short series": Case(1, 200, 48),
    "1,000 series": Case(1000, 300, 96),
    "10,000 series": Case(10_000, 300, 96),
    "86 variables": Case(86, 1000, 96, joint=True),
    "862 variables": Case(862, 1000, 96, joint=True),
    "lookback 819": Case(4, 2000, 819),
    "lookback 8,192": Case(4, 20_000, 8192),
}
# Ours and its peer, for separate series and for joint ones. Linear models are left out.
MODELS = {
    "NeuralForecast": [("KOSS", "NHITS"), ("TimePro", "XLinear")],
    "Darts": [("KOSSModel", "TiDEModel"), ("TimeProModel", "TSMixerModel")],
}


def _neuralforecast(name: str, case: Case, values: np.ndarray) -> dict[str, Callable[[], Any]]:
    cls = getattr(koss_plugins, name, None) or getattr(neuralforecast_models, name)
    sizes = (
        {"n_series": case.series, "windows_batch_size": 8}
        if case.joint
        else {"windows_batch_size": 128}
    )
    frame = Dataset(values, pd.DataFrame(), 0, 0).frame()
    host = NeuralForecast(
        [cls(HORIZON, case.input_size, max_steps=STEPS, **sizes, **QUIET)], freq=1
    )
    return {
        "fit": lambda: host.fit(frame, use_init_models=True),
        "predict": host.predict,
        "backtest": lambda: host.cross_validation(frame, n_windows=WINDOWS, use_fitted=True),
    }


def _darts(name: str, case: Case, values: np.ndarray) -> dict[str, Callable[[], Any]]:
    parts = [values] if case.joint else list(values.T)
    series = [TimeSeries.from_values(part) for part in parts]
    settings: dict[str, Any] = {"batch_size": 8 if case.joint else 128}
    if hasattr(koss_plugins, name):
        cls, settings["max_steps"] = getattr(koss_plugins, name), STEPS
    else:
        cls, settings["pl_trainer_kwargs"] = getattr(darts_models, name), {"max_steps": STEPS}
    fitted = []
    start = {"start": -HORIZON - WINDOWS + 1, "start_format": "position", "retrain": False}
    return {
        "fit": lambda: fitted.append(
            cls(case.input_size, HORIZON, **settings).fit(series, verbose=False)
        ),
        "predict": lambda: fitted[-1].predict(HORIZON, series, verbose=False),
        "backtest": lambda: fitted[-1].historical_forecasts(
            series, forecast_horizon=HORIZON, verbose=False, **start
        ),
    }


def measure(host: str, case: str, model: str) -> dict[str, float]:
    make = _darts if host == "Darts" else _neuralforecast

    def calls(sizes: Case) -> dict[str, Callable[[], Any]]:
        noise = np.random.default_rng(0).normal(size=(sizes.length, sizes.series))
        return make(
            model, sizes, (noise + np.sin(np.arange(sizes.length) / 4)[:, None]).astype("f4")
        )

    for call in calls(Case(2, 90, 24, CASES[case].joint)).values():
        call()  # loads the kernels
    row, found = {}, calls(CASES[case])

    def timed() -> None:
        for name, call in found.items():
            began = time.process_time()
            call()
            row[f"{name}_s"] = time.process_time() - began

    return {"peak_mb": peak_megabytes(timed, warm_up=False)} | row


def import_seconds(statement: str) -> float:
    code = f"import time; t = time.process_time(); {statement}; print(time.process_time() - t)"
    return float(subprocess.check_output([sys.executable, "-c", code]).split()[-1])


def main() -> None:
    parser = options_parser(__doc__, "scaling", data=False)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    options = parser.parse_args()
    silence_hosts()
    keys = [
        {"host": host, "case": case, "model": model}
        for host, pairs in MODELS.items()
        for case in options.cases
        for model in pairs[CASES[case].joint]
    ]
    rows = collect(options, keys, measure, lambda model, **_: [measure, *package_if_ours(model)])
    rows = rows.drop(columns=["threads", "code"])
    print(rows.round(2).to_string(index=False))
    for source in (
        "koss_plugins KOSS",
        "neuralforecast.models NHITS",
        "koss_plugins KOSSModel",
        "darts.models TiDEModel",
    ):
        statement = "from {} import {}".format(*source.split())
        print(f"{statement}: {import_seconds(statement):.1f} s")


if __name__ == "__main__":
    main()
