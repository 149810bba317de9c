"""How TimePro's default fit and its forecast grow with the number of series, in NeuralForecast.

python -m benchmarks.width
"""

import resource
import time

import numpy as np
import pandas as pd
from neuralforecast import NeuralForecast

from benchmarks.measure import markdown
from benchmarks.models import QUIET, silence_hosts
from koss_plugins import TimePro

SERIES, DAYS, HORIZON = (500, 5000), 730, 28


def sales(series: int) -> pd.DataFrame:
    random, (ids, days) = np.random.default_rng(0), np.indices((series, DAYS))
    rate = random.lognormal(2, 1, (series, 1)) * random.uniform(0.5, 1.5, 7)[days % 7]
    y = random.poisson(rate).ravel()
    return pd.DataFrame({"unique_id": ids.ravel(), "ds": days.ravel(), "y": y})


def main() -> None:
    silence_hosts()
    rows: list[list[object]] = [["Series", "Steps", "`fit`, s", "`predict`, s", "Peak memory, GB"]]
    for series in SERIES:  # in rising order, as the peak is that of the whole process
        frame, forecaster = sales(series), NeuralForecast([TimePro(HORIZON, **QUIET)], freq=1)
        began = time.process_time()
        forecaster.fit(frame)
        fitted = time.process_time()
        forecaster.predict()
        times = (f"{x:.1f}" for x in (fitted - began, time.process_time() - fitted))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        steps = len(forecaster.models[0].train_trajectories)
        rows.append([f"{series:,}", steps, *times, f"{peak:.1f}"])
    print(markdown(rows))


if __name__ == "__main__":
    main()
