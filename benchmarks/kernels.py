"""The CPU kernels beside their eager references: forward plus backward, and forward alone.

python -m benchmarks.kernels
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from mambapy.pscan import pscan

from benchmarks.measure import Step, forward_and_backward, markdown, peak_megabytes, seconds
from tests.ops.cases import convert, filter_case, kalman_case, linear_case

_FILTER = partial(filter_case, periods=(24, 48, 144, 168), hidden=8)
_KALMAN = partial(kalman_case, state=8, hidden=8)
_LINEAR = partial(linear_case, h0=False)
CASES: list[tuple[str, Callable[..., Any], tuple[int, ...]]] = [
    ("linear_scan", _LINEAR, (27, 411, 200)),
    ("linear_scan", _LINEAR, (27, 411, 6)),
    # A seasonal filter scans (batch, cycles, period, filters).
    ("linear_scan", _LINEAR, (27, 59, 7, 3)),
    ("linear_scan", _LINEAR, (27, 18, 24, 3)),
    ("linear_scan", _LINEAR, (27, 3, 168, 3)),
    ("linear_scan", _LINEAR, (32, 42, 32, 16)),
    ("linear_scan", _LINEAR, (8, 336, 32, 16)),
    ("linear_scan", _LINEAR, (4, 4, 207, 32)),
    ("linear_scan", _LINEAR, (256, 720, 1, 1)),
    ("kalman_scan", _KALMAN, (128, 21, 32)),
    ("kalman_scan, segment 1", partial(_KALMAN, segment=1), (128, 21, 32)),
    ("kalman_scan, 16 states", partial(kalman_case, state=16, hidden=16), (16, 336, 64)),
    ("kalman_scan", _KALMAN, (256, 96, 3)),
    ("observation_filter", _FILTER, (256, 336)),
    ("observation_filter", _FILTER, (4096, 336)),
]
# Each is run at this shape, and at ten times its length.
LENGTHS = [
    ("linear_scan", _LINEAR, (8, 336, 64)),
    ("kalman_scan", _KALMAN, (16, 336, 32)),
    ("observation_filter", _FILTER, (256, 336)),
]


def step(case: Any, backend: str) -> Step:
    run, tensors = case
    return forward_and_backward(partial(run, backend), convert(tensors, torch.float32))


def forward_alone(case: Any, backend: str) -> Step:
    run, tensors = case
    return partial(run, backend, **convert(tensors, torch.float32))


def _mambapy(_: str, a: torch.Tensor, b: torch.Tensor) -> list[torch.Tensor]:
    return [pscan(a, b) if a.ndim == 4 else pscan(a[..., None], b[..., None])]


def main() -> None:
    header = ["op", "shape", "kernel ms", "vs eager", "vs mambapy", "forward alone vs eager"]
    rows = [[*header, "kernel MB", "eager MB"]]
    for name, make, shape in CASES:
        case = make(*shape)
        steps = [step(case, "numba"), step(case, "reference")]
        if name == "linear_scan":
            steps.append(step((_mambapy, case[1]), ""))
        ours, *others = seconds(*steps, rounds=15)
        ratios = [f"{other / ours:.1f}x" for other in others] + [""]
        kernel, eager = seconds(
            *(forward_alone(case, x) for x in ("numba", "reference")), rounds=15
        )
        ratios[2:] = [f"{eager / kernel:.1f}x"]
        memory = [f"{peak_megabytes(s):.1f}" for s in steps[:2]]
        rows.append([name, str(shape), f"{ours * 1e3:.2f}", *ratios, *memory])
    print(f"{torch.get_num_threads()} threads\n\n{markdown(rows)}\n")

    rows = [["op", "shape", "time at ten times the length"]]
    for name, make, (batch, length, *rest) in LENGTHS:
        steps = [step(make(batch, n, *rest), "numba") for n in (length, 10 * length)]
        short, long = seconds(*steps, rounds=15)
        rows.append([name, str((batch, length, *rest)), f"{long / short:.1f}x"])
    print(markdown(rows))


if __name__ == "__main__":
    main()
