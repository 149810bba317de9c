"""Look inside both models, on made-up sensors with planted faults. Saves a plot of each table.

python examples/insight.py
"""

import logging
import warnings

import numpy as np
import pandas as pd
from neuralforecast import NeuralForecast

from koss_plugins import KOSS, TimePro, prepare_frame
from koss_plugins.insight import describe, horizon_errors

logging.disable(logging.INFO)
warnings.filterwarnings("ignore", module="pytorch_lightning|neuralforecast|torch")

# Two gauges lie six hours downstream of a third. One of them has spikes and an outage.
random, hours = np.random.default_rng(0), pd.date_range("2025-03-01", periods=1200, freq="h")
rain = np.convolve(random.normal(size=1230), 0.85 ** np.arange(25), "valid")
river = 20 + 3 * np.sin(np.arange(1206) * np.pi / 12) + 0.6 * rain
gauges = {"upstream": 2 * river[6:], "bridge": river[:-6], "harbour": river[:-6] + 5}
table = pd.DataFrame(gauges, hours.rename("ds")) + 0.2 * random.normal(size=(1200, 3))
table.loc[hours[[1030, 1095, 1170]], "bridge"] += [14, -12, 11]
table.loc[hours[1120:1134], "bridge"] = np.nan
frame = prepare_frame(table.reset_index().melt("ds", var_name="unique_id", value_name="y"), "h")

shared = {"h": 12, "input_size": 96, "max_steps": 100, "logger": False}
shared |= {"enable_progress_bar": False, "enable_model_summary": False}
forecaster = NeuralForecast([KOSS(**shared), TimePro(**shared)], freq="h")
backtest = forecaster.cross_validation(frame, n_windows=200)

latest = frame[frame["ds"] >= hours[960]]
insights = {
    "koss": describe(forecaster, latest, name="KOSS", series=["bridge"], held_out=211),
    "timepro": describe(forecaster, name="TimePro"),
    "both": horizon_errors(backtest),
}
print("The observations that KOSS distrusted most")
print(
    insights["koss"]["filter"]
    .dropna()
    .nsmallest(3, "gain")
    .to_string(index=False, float_format="%.2f")
)
for model, insight in insights.items():
    for name in insight:
        insight.plot(name).savefig(f"{model}_{name}.png", dpi=100)
        print(f"Saved {model}_{name}.png")
