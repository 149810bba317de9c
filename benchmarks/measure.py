"""Time and peak memory, on a CPU or a GPU, and a plain table to report them in."""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

Step = Callable[[], Any]


def forward_and_backward(run: Callable[..., Sequence[Tensor]], tensors: dict[str, Tensor]) -> Step:
    """One pass each way through `run(**tensors)`, to the gradient of every input.

    Args:
        run: A function that returns a sequence of tensors.
        tensors: Its arguments, by name.
    """
    upstream: list[Tensor] = []

    def step() -> Any:
        leaves = {name: t.detach().requires_grad_() for name, t in tensors.items()}
        results = run(**leaves)
        if not upstream:
            upstream.extend(map(torch.randn_like, results))
        return torch.autograd.grad(results, list(leaves.values()), upstream, allow_unused=True)

    return step


def _timed(step: Step, repeats: int) -> float:
    on_gpu = torch.cuda.is_initialized()
    began = time.perf_counter()
    for _ in range(repeats):
        step()
    if on_gpu:
        torch.cuda.synchronize()
    return (time.perf_counter() - began) / repeats


def once(step: Step) -> float:
    """The seconds of a single call.

    Args:
        step: The work, which gets no warm-up.
    """
    return _timed(step, 1)


def seconds(*steps: Step, rounds: int = 5) -> list[float]:
    """The median time of each step. They take turns, so that drift in the machine hits all.

    Args:
        *steps: The contestants.
        rounds: How many turns each gets, of about 30 ms.
    """
    for step in steps:
        _timed(step, 1)
    repeats = [max(1, min(200, int(0.03 / _timed(step, 1)))) for step in steps]
    samples = [[_timed(*pair) for pair in zip(steps, repeats, strict=True)] for _ in range(rounds)]
    return [statistics.median(times) for times in zip(*samples, strict=True)]


def as_cuda_graph(step: Step) -> Step:
    """The same work without the cost of launching it from Python.

    Args:
        step: Work on a GPU that never waits for the device.
    """
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def peak_megabytes(step: Step, warm_up: bool = True) -> float:
    """The most memory that a step holds beyond what was there before. On a CPU it needs Linux.

    Args:
        step: The work.
        warm_up: Whether to run it once before, so that what it keeps doesn't count.
    """
    if warm_up:
        step()
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return (torch.cuda.max_memory_allocated() - before) / 1e6

    def resident(field: str) -> float:
        (kilobytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
        return int(kilobytes) * 1024 / 1e6

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = resident("VmRSS")
    step()
    return resident("VmHWM") - before


def markdown(rows: Sequence[Sequence[object]]) -> str:
    """A table as text.

    Args:
        rows: The header, and then the other rows.
    """
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def show(table: Any) -> None:
    """Print a pandas table as Markdown.

    Args:
        table: A data frame, whose index becomes the first columns.
    """
    rows = table.astype(object).reset_index().to_numpy().tolist()
    print(f"\n{markdown([[*(name or '' for name in table.index.names), *table.columns], *rows])}\n")
