"""Explain a forecast of made-up sales, and look inside both models. Saves a plot of each table.

python examples/insight.py
"""

import logging
import warnings

import numpy as np
import pandas as pd
from neuralforecast import NeuralForecast
from neuralforecast.losses.pytorch import MQLoss

from koss_plugins import KOSS, TimePro, prepare_frame
from koss_plugins.insight import describe, explain, horizon_errors

logging.disable(logging.INFO)
warnings.filterwarnings("ignore", module="pytorch_lightning|neuralforecast|torch")

quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
random = np.random.default_rng(0)

# A shop sells more at weekends, on warm days, and under a promotion. One figure is mistyped.
days = pd.date_range("2024-02-05", periods=514)
shop = pd.DataFrame({"unique_id": "ice cream", "ds": days, "promotion": random.random(514) < 0.12})
weather = np.convolve(random.normal(size=523), 0.7 ** np.arange(10), "valid")
shop["temperature"] = 13 - 8 * np.cos(days.day_of_year * 2 * np.pi / 365) + 3 * weather
shop["y"] = 100 + 0.05 * shop.index + 20 * (days.day_of_week >= 5) + random.normal(0, 4, 514)
shop["y"] += 30 * shop["promotion"] + 3 * (shop["temperature"] - 15).clip(0)
shop.loc[470, "y"] /= 10
known = ["promotion", "temperature"]
model = KOSS(14, loss=MQLoss(level=[80, 95]), futr_exog_list=known, max_steps=0, **quiet)
planner = NeuralForecast([model], freq="D")
planner.fit(shop[:500])
plan = explain(planner, futr_df=shop[500:])
print(plan)

# Two gauges lie six hours downstream of a third. One of them has spikes and an outage.
hours = pd.date_range("2025-03-01", periods=1200, freq="h")
rain = np.convolve(random.normal(size=1230), 0.85 ** np.arange(25), "valid")
river = 20 + 3 * np.sin(np.arange(1206) * np.pi / 12) + 0.6 * rain
gauges = {"upstream": 2 * river[6:], "bridge": river[:-6], "harbour": river[:-6] + 5}
table = pd.DataFrame(gauges, hours.rename("ds")) + 0.2 * random.normal(size=(1200, 3))
table.loc[hours[[1030, 1095, 1170]], "bridge"] += [14, -12, 11]
table.loc[hours[1120:1134], "bridge"] = np.nan
frame = prepare_frame(table.reset_index().melt("ds", var_name="unique_id", value_name="y"), "h")

shared = {"h": 12, "input_size": 96, "max_steps": 40, "loss": MQLoss(level=[80]), **quiet}
forecaster = NeuralForecast([KOSS(**shared), TimePro(**shared)], freq="h")
backtest = forecaster.cross_validation(frame, n_windows=200)

latest = frame[frame["ds"] >= hours[960]]
insights = {
    "shop": plan,
    "koss": describe(forecaster, latest, name="KOSS", series=["bridge"], held_out=211),
    "timepro": describe(forecaster, name="TimePro"),
    "both": horizon_errors(backtest),
}
print(insights["koss"])
for subject, insight in insights.items():
    for name in insight:
        insight.plot(name).savefig(f"{subject}_{name}.png", dpi=100)
        print(f"Saved {subject}_{name}.png")
