"""A training step of each network. Shapes are (batch, series, lookback)."""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from unittest import mock

from benchmarks.gpu.contests import Job, Row, Setting, contest
from benchmarks.measure import Step, once
from benchmarks.steps import calibrated, training_step
from koss_plugins.networks import KOSSConfig, Shapes, TimeProConfig
from koss_plugins.ops import Backend
from koss_plugins.ops._linear_scan import reference

NETWORKS = {"KOSS": KOSSConfig(), "TimePro": TimeProConfig()}
_BATCHES = {"KOSS": (128, 1), "TimePro": (8, 64)}
_LOOKBACK, _HORIZON = 336, 96
_COMPILABLE_LOOKBACK = 48  # compiling the reference unrolls the KOSS block over time


def _step(
    name: str, setting: Setting, lookback: int, backend: Backend, is_compiled: bool = False
) -> tuple[str, Step]:
    (batch, series), horizon = _BATCHES[name], _HORIZON
    if setting.is_tiny:
        batch, series, lookback, horizon = 1, min(series, 2), 4, 2
    config, shapes = replace(NETWORKS[name], backend=backend), Shapes(lookback, horizon)
    parts = calibrated(config, batch, shapes._replace(series=series), setting.device)
    step = training_step(*parts, setting.compiler if is_compiled else None)
    return f"{name} {batch, series, lookback}", step


def beside_eager(name: str, setting: Setting) -> Iterator[Job]:
    """On our kernels, eager and compiled, beside the same network on the reference ops.

    Args:
        name: The network's.
        setting: Where it runs.
    """
    label, ours = _step(name, setting, _LOOKBACK, setting.backend)
    steps = {
        "ours": ours,
        "ours, compiled": _step(name, setting, _LOOKBACK, setting.backend, is_compiled=True)[1],
        "eager reference": _step(name, setting, _LOOKBACK, "reference")[1],
    }
    yield contest(setting, "Training step", label, steps)


def beside_compiled(name: str, setting: Setting) -> Iterator[Job]:
    """Beside the compiled reference, whose `linear_scan` takes log2(time) rounds, as in an export.

    Args:
        name: The network's.
        setting: Where it runs.
    """
    label, ours = _step(name, setting, _COMPILABLE_LOOKBACK, setting.backend)
    _, compiled = _step(name, setting, _COMPILABLE_LOOKBACK, "reference", is_compiled=True)

    def by_doubling() -> None:
        with mock.patch.object(reference, "linear_scan", reference.by_doubling):
            compiled()

    steps = {"ours": ours, "compiled reference": by_doubling}
    yield contest(setting, "Training step", label, steps)


def first_step(name: str, setting: Setting) -> Iterator[Job]:
    """With nothing in Triton's cache. The process must not have run a kernel yet.

    Args:
        name: The network's.
        setting: Where it runs.
    """
    label, step = _step(name, setting, _LOOKBACK, setting.backend)

    def job() -> Row:
        with (
            tempfile.TemporaryDirectory() as empty,
            mock.patch.dict(os.environ, TRITON_CACHE_DIR=empty),
        ):
            return Row("Training step", label, {"first step, s": f"{once(step):.1f}"})

    yield job
