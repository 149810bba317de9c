"""KOSS in a NeuralForecast pipeline, beside a built-in model, with covariates and intervals.

python examples/pipeline.py
"""

import logging
import warnings

from neuralforecast import NeuralForecast
from neuralforecast.losses.pytorch import MQLoss
from neuralforecast.models import NHITS
from neuralforecast.utils import AirPassengersPanel, AirPassengersStatic

from koss_plugins import KOSS, prepare_frame

logging.disable(logging.INFO)
warnings.filterwarnings("ignore", module="pytorch_lightning|neuralforecast|torch")

# Some months are absent, as in real data. Without `prepare_frame` the host would close the gaps.
sales = AirPassengersPanel[["unique_id", "ds", "y"]].drop(index=[30, 31, 77, 200])
frame = prepare_frame(sales, freq="ME", fill={"y": "previous"})  # NHITS can't take NaN
frame["summer"] = frame["ds"].dt.month.between(6, 8).astype(float)

shared = {
    "h": 12,
    "futr_exog_list": ["summer"],
    "stat_exog_list": ["airline1"],
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
models = [
    NHITS(
        **shared,
        loss=MQLoss(level=[80]),
        input_size=24,
        max_steps=100,
        windows_batch_size=64,
        scaler_type="robust",
    ),
    KOSS(**shared, loss=MQLoss(level=[80])),
]
forecaster = NeuralForecast(models=models, freq="ME")
result = forecaster.cross_validation(frame, AirPassengersStatic, n_windows=4, step_size=12)

for name in ("NHITS", "KOSS"):
    error = (result[f"{name}-median"] - result["y"]).abs().mean()
    inside = result["y"].between(result[f"{name}-lo-80"], result[f"{name}-hi-80"]).mean()
    print(f"{name:<6} MAE {error:5.1f}   inside the 80% interval: {inside:.0%}")
