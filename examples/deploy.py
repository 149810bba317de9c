"""Export a fitted KOSS to ONNX, and run it as a stream.

python examples/deploy.py
"""

import logging
import warnings

import numpy as np
import onnxruntime
from neuralforecast import NeuralForecast
from neuralforecast.utils import AirPassengersDF

from koss_plugins import KOSS
from koss_plugins.deploy import Stream, export

logging.disable(logging.WARNING)
warnings.filterwarnings("ignore", module="pytorch_lightning|neuralforecast|torch|copyreg")

quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
forecaster = NeuralForecast([KOSS(h=12, **quiet)], freq="ME")
forecaster.fit(AirPassengersDF)
expected = forecaster.predict()["KOSS"].to_numpy()
history = AirPassengersDF["y"].to_numpy(np.float32)

# The file needs only ONNX Runtime. It takes a value as (batch, series, 1), and the state so far.
layout = export(forecaster, "koss.onnx", form="step")
session = onnxruntime.InferenceSession("koss.onnx")
state = np.zeros((1, 1, layout.state_size), np.float32)
for value in history:
    exported, state = session.run(None, {"y": np.full((1, 1, 1), value), "state": state})
print(f"ONNX differs from the host by at most {np.abs(exported.ravel() - expected).max():.1e}")

stream = Stream(forecaster)
stream.extend(history)
streamed = stream.forecast()["forecast"].to_numpy()
stream.save("stream.npz")

# After a restart: a normal month, a missing one, and a typing error.
stream = Stream(forecaster)
stream.restore("stream.npz")
for value in (445, None, 4600):
    estimate = stream.update(value)
    print(f"observed {value!s:>5}   estimate {estimate.value:6.1f}   gain {estimate.gain:.2f}")
