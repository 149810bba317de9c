"""Tune a Darts model in stages, on this machine or on the cluster at `RAY_ADDRESS`.

python examples/tuning.py
"""

import logging
import warnings

from darts import TimeSeries, metrics
from neuralforecast.utils import AirPassengersDF

from koss_plugins import KOSSModel
from koss_plugins.tuning import tune

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module="pytorch_lightning|torch")

VALIDATION = 24
series = TimeSeries.from_dataframe(AirPassengersDF, "ds", "y")
history, held_out = series[:-12], series[-12:]

template = KOSSModel(output_chunk_length=12, max_steps=30, random_state=1)
tuned = tune(template, history, val_size=VALIDATION, num_samples=6)

print(tuned.trials.drop(columns=["seconds", "failure"]).round(4).to_string(index=False))
print(f"MAE over 1960: {metrics.mae(held_out, tuned.model.predict(12, verbose=False)):.1f}")
tuned.plot().savefig("tuning.png", dpi=120)
print("Saved tuning.png")
