"""Scaled quantile loss, MASE and coverage, as fev-bench defines them."""

import numpy as np
import pandas as pd
from utilsforecast import losses

from benchmarks.field.tasks import QUANTILES, Case


def seasonal_scales(cases: list[Case], season: int) -> np.ndarray:
    """The mean absolute difference at lag `season` over each history."""
    histories = (case.history["y"].to_numpy() for case in cases)
    return np.array([np.abs(y[season:] - y[:-season]).mean() for y in histories])


def score(cases: list[Case], forecasts: np.ndarray, season: int) -> dict[str, float]:
    """`forecasts` is (case, step, quantile). A case whose scale is 0 is left out."""
    if not np.isfinite(forecasts).all():
        raise ValueError("a forecast is not finite")  # the means below would skip it
    scales = seasonal_scales(cases, season)
    kept = scales > 0
    truth = np.stack([case.ahead["y"] for case in cases])[kept] / scales[kept, None]
    scaled = forecasts[kept] / scales[kept, None, None]
    names = [f"q{quantile}" for quantile in QUANTILES]
    table = pd.DataFrame(scaled.reshape(-1, len(names)), columns=names)
    table = table.assign(unique_id=0, y=truth.ravel())
    interval = table.rename(columns={"q0.1": "model-lo-80", "q0.9": "model-hi-80"})
    return {
        "sql": 2 * losses.mqloss(table, {"model": names}, np.array(QUANTILES))["model"].item(),
        "mase": losses.mae(table, ["q0.5"])["q0.5"].item(),
        "coverage": losses.coverage(interval, ["model"], 80)["model"].item(),
    }
