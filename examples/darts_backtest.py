"""A Darts backtest of both models on a series with a gap, and its plot.

python examples/darts_backtest.py
"""

import logging
import warnings

from darts import TimeSeries, concatenate, metrics
from matplotlib.figure import Figure
from neuralforecast.utils import AirPassengersDF

from koss_plugins import KOSSModel, TimeProModel

logging.disable(logging.INFO)
warnings.filterwarnings("ignore", module="pytorch_lightning|torch")

table = AirPassengersDF.copy()
table.loc[90:92, "y"] = float("nan")
series = TimeSeries.from_dataframe(table, "ds", "y")
START = len(series) - 36

figure = Figure(figsize=(9, 4), layout="constrained")
axes = figure.subplots()
axes.plot(series.time_index[-72:], series.values()[-72:], "k", label="Observed")
errors = {}
for cls in (KOSSModel, TimeProModel):
    model = cls(output_chunk_length=12, random_state=1)
    model.fit(series[:START], verbose=False)
    years = model.historical_forecasts(
        series,
        start=series.time_index[START],
        forecast_horizon=12,
        stride=12,
        retrain=False,
        last_points_only=False,
    )
    forecast = concatenate(years)
    errors[cls.__name__] = error = metrics.mae(series, forecast)
    axes.plot(forecast.time_index, forecast.values(), label=f"{cls.__name__} (MAE {error:.1f})")
    print(f"{cls.__name__:<13} MAE {error:5.1f}")

axes.set(title="Monthly airline passengers (Box and Jenkins)", ylabel="Thousands")
axes.legend()
figure.savefig("backtest.png", dpi=120)
print("Saved backtest.png")
