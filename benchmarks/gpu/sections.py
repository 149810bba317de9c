"""The command's sections, in the order in which they are timed."""

from collections.abc import Callable, Iterator
from functools import cache, partial

import torch

from benchmarks.gpu import scans, training_steps, workflows
from benchmarks.gpu.contests import Job, Row, Setting

Section = Callable[[Setting], Iterator[Job]]


def _for_each_network(title: str, section: Callable[..., Iterator[Job]]) -> dict[str, Section]:
    return {f"{name} {title}": partial(section, name) for name in training_steps.NETWORKS}


SECTIONS: dict[str, Section] = {
    **_for_each_network("fit", workflows.fit),
    **_for_each_network("backtest", workflows.backtest),
    **_for_each_network("pretraining", workflows.pretraining),
    **_for_each_network("step", training_steps.beside_eager),
    **_for_each_network("step beside the compiled reference", training_steps.beside_compiled),
    "kalman_scan's variants": partial(scans.kalman_variants, (1024, 42, 96), 16),
    "kalman_scan's variants in KOSS": partial(scans.kalman_variants, (12, 336, 32), 8),
    "linear_scan": scans.linear,
    "linear_scan beside CUDA": scans.linear_beside_cuda,
    "copy": scans.copy,
    "compiled kalman_scan": partial(scans.beside_compiled, "kalman_scan"),
    "compiled observation_filter": partial(scans.beside_compiled, "observation_filter"),
    "eager references": scans.beside_eager,
    **_for_each_network("first step", training_steps.first_step),
}


@cache
def _jobs(name: str, setting: Setting) -> list[Job]:
    return list(SECTIONS[name](setting))


def prepare(name: str, setting: Setting) -> None:
    """Compile a section, and work out the CPU's results. Others may use the device meanwhile.

    Args:
        name: The section's.
        setting: Where it runs.
    """
    _jobs(name, setting)
    torch.cuda.empty_cache()


def measure(name: str, setting: Setting) -> list[Row]:
    """Time a section, which is prepared first if this process hasn't done so.

    Args:
        name: The section's.
        setting: Where it runs.
    """
    return [job() for job in _jobs(name, setting)]
