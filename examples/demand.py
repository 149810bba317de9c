"""A four-week demand plan for a made-up shop, with prices, promotions and public holidays.

pip install holidays
python examples/demand.py
"""

import logging
import warnings

import holidays
import numpy as np
import pandas as pd
from neuralforecast import NeuralForecast
from neuralforecast.losses.pytorch import MSE, MQLoss

from koss_plugins import KOSS, prepare_frame

logging.disable(logging.INFO)
warnings.filterwarnings("ignore", module="pytorch_lightning|neuralforecast|torch")

H, DAYS = 28, pd.date_range("2024-01-01", "2025-12-31")
CLOSED = DAYS.isin(pd.to_datetime(list(holidays.country_holidays("DE", years=[2024, 2025]))))
random = np.random.default_rng(0)


def item(kind: str, number: int, rate: float, days: int) -> pd.DataFrame:
    """As a till exports it: no row on a day without a sale, and no flag without a promotion."""
    promoted = np.repeat(random.random(len(DAYS)) < 0.1, 7)[: len(DAYS)]
    price = np.where(promoted, random.choice([2.8, 3.2], len(DAYS)), 4.0)
    weekday = np.array([0.8, 0.8, 0.9, 1, 1.3, 1.8, 0.4])[DAYS.dayofweek]
    sold = random.poisson(rate * weekday * (4 / price) ** 2 * (1 + 0.3 * promoted) * ~CLOSED)
    columns = {"y": sold, "price": price, "promoted": np.where(promoted, 1, np.nan)}
    return pd.DataFrame({"unique_id": f"{kind} {number}", "ds": DAYS, **columns}).tail(days)


kinds = {"steady": (30, len(DAYS)), "intermittent": (0.3, len(DAYS)), "new": (20, H + 10)}
rows = pd.concat(item(kind, n, *kinds[kind]) for kind in kinds for n in range(6))

# Here a day without a figure is a day without a sale. Leave out `fill` where it is unknown.
frame = prepare_frame(rows.assign(y=rows["y"].replace(0, np.nan)), "D", fill={"y": 0})
frame["holiday"] = frame["ds"].isin(DAYS[CLOSED]).astype(float)
history, future = frame[frame["ds"] < DAYS[-H]], frame[frame["ds"] >= DAYS[-H]]

shared = {"h": H, "futr_exog_list": ["price", "promoted", "holiday"], "logger": False}
shared |= {"enable_progress_bar": False, "enable_model_summary": False}
# Quantiles say how much to stock. Only means add up, so totals get a model of their own.
models = [KOSS(**shared, loss=MQLoss(level=[80])), KOSS(**shared, loss=MSE(), alias="mean")]
forecaster = NeuralForecast(models, freq="D")
forecaster.fit(history)
plan = forecaster.predict(futr_df=future.drop(columns=["y", "available_mask"])).merge(future)

last_week = history.groupby("unique_id")["y"].apply(lambda y: np.resize(y.tail(7), H)).explode()
plan["kind"] = plan["unique_id"].str.split().str[0]
errors = {
    "KOSS": (plan["KOSS-median"] - plan["y"]).abs(),
    "last week": (last_week.to_numpy(float) - plan["y"]).abs(),
    "inside": plan["y"].between(plan["KOSS-lo-80"] - 0.5, plan["KOSS-hi-80"] + 0.5),
}
scores = pd.DataFrame(errors).groupby(plan["kind"]).mean()
print("Mean absolute error, and the share of days inside the 80% interval, in whole units")
print(scores.round(2))

totals = plan.groupby("kind")[["y", "mean", "KOSS-median"]].sum()
totals.columns = ["sold", "mean", "median"]
print("\nUnits in the four weeks. The medians of rare sales are 0, and so is their sum")
print(totals.round())
