"""The latency of exported models and of a stream.

python -m benchmarks.deployment --data FOLDER
"""

import dataclasses
import itertools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from darts import TimeSeries
from neuralforecast import NeuralForecast

import koss_plugins
from benchmarks.data import TASKS, load
from benchmarks.measure import markdown, seconds
from benchmarks.models import build, silence_hosts
from benchmarks.results import options_parser
from koss_plugins.adapters.standalone import Inputs, open_fitted
from koss_plugins.deploy import Stream, export


def latencies(name: str, dataset: Any, folder: Path) -> list[str]:
    """Milliseconds for one window: of one series for KOSS, and of seven for TimePro."""
    task, width = TASKS["ETTh1"], 1 if name == "KOSS" else 7
    dataset = dataclasses.replace(dataset, clean=dataset.clean[:1000, :width])
    forecaster = NeuralForecast([build(name, task, dataset, 1, max_steps=5)], freq=1)
    forecaster.fit(dataset.frame())
    series = TimeSeries.from_values(dataset.clean.astype(np.float32))
    in_darts = getattr(koss_plugins, f"{name}Model")(task.input_size, task.horizon, max_steps=5)
    in_darts.fit(series, verbose=False)
    for suffix in (".onnx", ".pt2", ".pt"):
        export(forecaster, folder / f"model{suffix}")
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(folder / "model.onnx", settings)
    program = torch.export.load(folder / "model.pt2").module()
    script = torch.jit.load(folder / "model.pt")
    kernels, reference = (open_fitted(forecaster).standalone() for _ in range(2))
    for module in reference.modules():
        module.backend = "reference"
    y = torch.tensor(series.values()[-task.input_size :].T)[None]
    window = kernels.window(Inputs(y))
    with torch.no_grad():
        times = seconds(
            lambda: session.run(None, {"y": y.numpy()}),
            lambda: script(y),
            lambda: program(y),
            lambda: reference.network(window),
            lambda: kernels.network(window),
            forecaster.predict,
            lambda: in_darts.predict(task.horizon, verbose=False),
        )
    return [name, *(f"{1e3 * taken:.2f}" for taken in times)]


def streaming(dataset: Any, lookback: int | None) -> list[str]:
    """Milliseconds for a stream whose window is full."""
    dataset = dataclasses.replace(dataset, clean=dataset.clean[:3072, :1])
    model = build("KOSS", TASKS["ETTh1"], dataset, 1, input_size=lookback, max_steps=0)
    forecaster = NeuralForecast([model], freq=1)
    forecaster.fit(dataset.frame())
    stream, values = Stream(forecaster), itertools.cycle(dataset.clean[:, 0])
    for _ in range(model.input_size):
        stream.update(next(values))
    times = seconds(lambda: stream.update(next(values)), stream.forecast, forecaster.predict)
    return [str(model.input_size), *(f"{1e3 * taken:.1f}" for taken in times)]


def main() -> None:
    options = options_parser(__doc__, "deployment").parse_args()
    torch.set_num_threads(options.threads)
    silence_hosts()
    dataset = load(options.data, TASKS["ETTh1"])
    head = ["Lookback", "`update`, ms", "`forecast`, ms", "NeuralForecast's `predict`, ms"]
    print(markdown([head, *(streaming(dataset, size) for size in (336, None))]), flush=True)
    head = ["ms", "ONNX", "TorchScript", "torch.export", "eager reference", "eager kernels"]
    with tempfile.TemporaryDirectory() as folder:
        rows = [latencies(name, dataset, Path(folder)) for name in ("KOSS", "TimePro")]
    print(markdown([[*head, "NeuralForecast", "Darts"], *rows]))


if __name__ == "__main__":
    main()
