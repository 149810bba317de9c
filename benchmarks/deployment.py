"""The latency of a stream and of exported models, beside the host's own `predict`.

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
from neuralforecast import NeuralForecast

from benchmarks.data import TASKS, Dataset, load
from benchmarks.measure import Step, markdown, seconds
from benchmarks.models import build, silence_hosts
from benchmarks.results import options_parser
from koss_plugins.deploy import Stream, export

STEPS, WIDTHS = 3072, {"KOSS": 1, "TimePro": 7}


def fitted(name: str, dataset: Dataset, **settings: Any) -> tuple[NeuralForecast, np.ndarray]:
    """With the values as (series, time)."""
    dataset = dataclasses.replace(dataset, clean=dataset.clean[:STEPS, : WIDTHS[name]])
    forecaster = NeuralForecast([build(name, TASKS["ETTh1"], dataset, 1, **settings)], freq=1)
    forecaster.fit(dataset.frame())
    return forecaster, dataset.clean.T.astype(np.float32)


def streaming(forecaster: NeuralForecast, values: np.ndarray, history: int) -> Step:
    """An update and a forecast, after so many values."""
    stream = Stream(forecaster, series=list(range(len(values))))
    stream.extend(values[:, np.arange(history) % values.shape[1]])
    coming = itertools.cycle(values.T)
    return lambda: (stream.update(next(coming)), stream.forecast())


def exported(forecaster: NeuralForecast, values: np.ndarray, form: Any, path: Path) -> Step:
    layout = export(forecaster, path, form=form)
    inputs = {"y": values[None, :, -layout.input_size :].copy()}
    if form == "step":
        stream = Stream(forecaster, series=list(range(len(values))))
        stream.extend(values[:, :-1])
        inputs["state"] = stream.state[None]
    if path.suffix == ".onnx":
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(path, settings)
        return lambda: session.run(None, inputs)
    module = torch.jit.load(path) if path.suffix == ".pt" else torch.export.load(path).module()
    tensors = [torch.from_numpy(x) for x in inputs.values()]
    return torch.no_grad()(lambda: module(*tensors))


def compare(label: str, forecaster: NeuralForecast, steps: dict[str, Step]) -> list[list[str]]:
    host, *times = seconds(forecaster.predict, *steps.values(), rounds=9)
    return [
        [label, name, f"{1e3 * taken:.2f}", f"{1e3 * host:.1f}", f"{host / taken:.1f}x"]
        for name, taken in zip(steps, times, strict=True)
    ]


def main() -> None:
    parser = options_parser(__doc__, "deployment")
    parser.add_argument("--models", nargs="+", default=list(WIDTHS), choices=WIDTHS)
    parser.add_argument("--formats", nargs="*", default=[".onnx", ".pt2"], help="or .pt")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    silence_hosts()
    dataset = load(options.data, TASKS["ETTh1"])
    rows = [["Model", "Call", "ms", "The host's `predict`, ms", "Speed over the host's"]]
    with tempfile.TemporaryDirectory() as folder:
        for name, (lookback, form) in itertools.product(
            options.models, ((None, "step"), (336, "window"))
        ):
            forecaster, values = fitted(name, dataset, input_size=lookback)
            steps = {
                f"Stream, after {count:,} values": streaming(forecaster, values, count)
                for count in ((10, 10**6 // len(values)) if form == "step" else ())
            }
            for suffix in options.formats:
                path = Path(folder, f"model{suffix}")
                steps[f"The {form} form, `{suffix}`"] = exported(forecaster, values, form, path)
            rows += compare(
                name + (f", lookback {lookback}" if lookback else ""), forecaster, steps
            )
    print(markdown(rows))


if __name__ == "__main__":
    main()
