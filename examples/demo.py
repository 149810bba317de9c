"""Forecast the last year of the airline passengers series, which NeuralForecast ships.

python examples/demo.py [plot.png]
"""

import logging
import sys
import warnings

from matplotlib.figure import Figure
from neuralforecast import NeuralForecast
from neuralforecast.utils import AirPassengersDF

from koss_plugins import KOSS

logging.disable(logging.INFO)
warnings.filterwarnings("ignore", module="pytorch_lightning|neuralforecast")

history, held_out = AirPassengersDF[:-12], AirPassengersDF[-12:]

model = KOSS(h=12, logger=False, enable_progress_bar=False, enable_model_summary=False)
forecaster = NeuralForecast(models=[model], freq="ME")
forecaster.fit(history)

forecasts = {
    "KOSS": forecaster.predict()["KOSS"].to_numpy(),
    "Seasonal naive": history["y"].to_numpy()[-12:],
}
figure = Figure(figsize=(9, 4), layout="constrained")
axes = figure.subplots()
axes.plot(AirPassengersDF["ds"][-60:], AirPassengersDF["y"][-60:], "k", label="Observed")
print("Mean absolute error over 1960, in thousands of passengers")
for name, forecast in forecasts.items():
    error = abs(forecast - held_out["y"]).mean()
    print(f"  {name:<15}{error:5.1f}")
    axes.plot(held_out["ds"], forecast, label=f"{name} (MAE {error:.1f})")

axes.set(title="Monthly airline passengers (Box and Jenkins)", ylabel="Thousands")
axes.legend()
path = sys.argv[1] if len(sys.argv) > 1 else "demo.png"
figure.savefig(path, dpi=120)
print(f"Saved {path}")
