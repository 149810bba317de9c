"""The latency of exported models and of a stream, and what a gain table costs and saves.

python -m benchmarks.deployment --data FOLDER
"""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

import numba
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
from benchmarks.scoring import errors
from koss_plugins.adapters.standalone import Inputs, open_fitted
from koss_plugins.deploy import Stream, export
from koss_plugins.deploy.causal import step
from koss_plugins.deploy.gain_table import use_gain_table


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


@numba.njit
def _compiled_loop(state: np.ndarray, rates: Any, seasons: Any, gains: Any, x: np.ndarray) -> None:
    for value in x:
        step(state, rates, seasons, gains, value, 1.0, 0.0, 1.0)


def streaming(data: Path, damage: str) -> list[list[str]]:
    task = dataclasses.replace(TASKS["traffic_20"], stride=29)
    dataset = load(data, task)
    frame = dataset.frame(damage)
    forecaster = NeuralForecast([build("KOSS", task, dataset, 1)], freq=1)
    forecaster.fit(frame[frame["ds"] < dataset.validation_start])
    values = torch.tensor(frame["y"].where(frame["available_mask"] > 0).to_numpy(np.float32))
    windows = values.view(dataset.clean.shape[1], -1).unfold(1, task.input_size, 1)
    x, rows = dataset.clean[:, 0].copy(), []
    for tabled in (False, True):
        stream, model = Stream(forecaster, gain_table=tabled), open_fitted(forecaster).standalone()
        window = model.window(Inputs(windows[:1, :1]))
        layer = model.network.filter
        if tabled:
            use_gain_table(model.network)

        def forecast(starts: range, model: Any = model) -> np.ndarray:
            y = windows[:, np.array(starts) - task.input_size]
            return model(Inputs(y.flatten(0, 1)[:, None])).view(*y.shape[:2], -1).numpy()

        update, again, compiled = seconds(
            lambda s=stream: [s.update(0.5) for _ in range(100)],
            lambda f=layer, w=window: f.causal(w.values[0], w.mask[0]),
            lambda s=stream: _compiled_loop(s._state, *s._weights, x),
        )
        found = errors(forecast, task, dataset, "test")
        times = f"{1e4 * update:.1f}", f"{1e6 * again:.0f}", f"{1e9 * compiled / len(x):.0f}"
        rows.append([damage, ("network", "table")[tabled], *times, f"{found['test_mae']:.5f}"])
    return rows


def main() -> None:
    options = options_parser(__doc__, "deployment").parse_args()
    torch.set_num_threads(options.threads)
    silence_hosts()
    head = ["data", "gain", "update, us", "window again, us", "compiled step, ns", "MAE"]
    print(markdown([head, *streaming(options.data, "spikes")]), flush=True)
    head = ["ms", "ONNX", "TorchScript", "torch.export", "eager reference", "eager kernels"]
    dataset = load(options.data, TASKS["ETTh1"])
    with tempfile.TemporaryDirectory() as folder:
        rows = [latencies(name, dataset, Path(folder)) for name in ("KOSS", "TimePro")]
    print(markdown([[*head, "NeuralForecast", "Darts"], *rows]))


if __name__ == "__main__":
    main()
