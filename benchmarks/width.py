"""How a TimePro training step grows with the number of series, and iTransformer's beside it.

python -m benchmarks.width
"""

import pandas as pd
import torch

from benchmarks.data import TASKS, Dataset
from benchmarks.measure import Step, markdown, peak_megabytes, seconds
from benchmarks.models import builder_for, silence_hosts

WINDOWS = 1


def training_step(name: str, task: str, series: int) -> Step:
    """Forward, backward and an update, on random windows, with as many for each model."""
    shape = Dataset(torch.empty(0, series).numpy(), pd.DataFrame(), 0, 0)
    model = builder_for(name)(name, TASKS[task], shape, seed=1)
    optimizer = torch.optim.AdamW(model.parameters())
    y = torch.randn(WINDOWS, model.input_size, series)
    batch = {"insample_y": y, "insample_mask": torch.ones_like(y)}
    batch |= dict.fromkeys(("hist_exog", "futr_exog", "stat_exog"))

    def step() -> None:
        model(batch).abs().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def main() -> None:
    silence_hosts()
    runs = [("TimePro", "los_speed", series) for series in (100, 1000, 10_000)]
    runs += [
        (name, task, 862) for task in ("los_speed", "ETTh1") for name in ("TimePro", "iTransformer")
    ]
    steps = [training_step(*run) for run in runs]
    rows = [["model", "lookback, horizon", "series", "step, ms", "peak MB"]]
    for (name, task, series), step, taken in zip(runs, steps, seconds(*steps), strict=True):
        sizes = f"{TASKS[task].input_size}, {TASKS[task].horizon}"
        rows.append(
            [name, sizes, f"{series:,}", f"{taken * 1e3:.0f}", f"{peak_megabytes(step):.0f}"]
        )
    print(f"{torch.get_num_threads()} threads, {WINDOWS} windows a step\n\n{markdown(rows)}")


if __name__ == "__main__":
    main()
