"""Timing contestants side by side, and the rows that come of it."""

import traceback
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from benchmarks.measure import Step, as_cuda_graph, markdown, once, peak_megabytes, seconds
from koss_plugins.ops import Backend


class Setting(NamedTuple):
    """Where the command runs."""

    device: str = "cuda"
    backend: Backend = "auto"
    compiler: str = "inductor"
    is_tiny: bool = False
    """Tiny sizes, each timed once, check the command's logic and measure nothing."""


INTERPRETED = Setting("cpu", "triton", "aot_eager", is_tiny=True)


class Row(NamedTuple):
    table: str
    label: str
    cells: dict[str, str]
    passed: bool = True


# What is left to do for a row once its kernels are compiled. It gets the device to itself.
Job = Callable[[], Row]


def _device_microseconds(step: Step) -> str:
    try:
        return f"{1e6 * seconds(as_cuda_graph(step))[0]:,.0f}"
    except RuntimeError:  # the eager time is still worth having
        traceback.print_exc()
        return "no graph"


def contest(
    setting: Setting, table: str, label: str, steps: dict[str, Step], has_graphs: bool = True
) -> Job:
    """Compile some steps now, and time them later.

    On a GPU each cell is "eager us / us as a CUDA graph; peak MB".

    Args:
        setting: Where they run.
        table: The title of the row's table.
        label: The row's first cell.
        steps: The contestants, by the names of their columns.
        has_graphs: Whether a CUDA graph can hold their work.
    """
    for step in steps.values():
        step()

    def job() -> Row:
        times = map(once, steps.values()) if setting.is_tiny else seconds(*steps.values())
        cells = {name: f"{1e6 * taken:,.0f}" for name, taken in zip(steps, times, strict=True)}
        if setting.device == "cuda":
            peaks = {name: peak_megabytes(step) for name, step in steps.items()}
            for name, step in steps.items():
                cells[name] += f" / {_device_microseconds(step)}" if has_graphs else ""
                cells[name] += f"; {peaks[name]:,.0f}"
            torch.cuda.empty_cache()
        return Row(table, label, cells)

    return job


def report(rows: Iterable[Row]) -> str:
    """Markdown tables, with one line for each label.

    Args:
        rows: Those that share a table and a label share a line, where the first of a cell counts.
    """
    tables: dict[str, dict[str, dict[str, str]]] = {}
    for row in rows:
        line = tables.setdefault(row.table, {}).setdefault(row.label, {})
        line |= {name: cell for name, cell in row.cells.items() if name not in line}
    texts = []
    for title, lines in tables.items():
        columns = list(dict.fromkeys(name for line in lines.values() for name in line))
        body = [[label, *(line.get(name, "") for name in columns)] for label, line in lines.items()]
        texts.append(markdown([[title, *columns], *body]))
    return "\n\n".join(texts)
