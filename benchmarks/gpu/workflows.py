"""A whole fit, a backtest and a short pretraining, each checked against the CPU's result."""

import importlib.util
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from benchmarks.gpu import networks
from benchmarks.gpu.contests import Job, Row, Setting
from benchmarks.gpu.networks import Place, Sizes

_PRECISIONS = {"float32": False, "16-mixed": True}
# The distance from the CPU's forecasts, as a share of how far the work moved those. Work that does
# nothing gives 1. Training magnifies rounding, and a backtest doesn't.
_TRAINING_GAP, _BACKTEST_GAP = 0.25, 1e-3
_GRADIENT_GAP = 0.02  # rounding can flip the sign of an error, and so of its gradient
_STRIDE = 23  # between the origins at which trained weights are compared
_TINY = Sizes(2, 16, 5, 2, origins=2, steps=2, pretraining_steps=1, pretraining_length=12)


def _places(name: str, setting: Setting) -> tuple[Place, dict[str, Place], Sizes]:
    config = networks.CONFIGS[name]
    on_cpu = replace(config, backend="numba" if importlib.util.find_spec("numba") else "reference")
    checked = Place(setting.device, replace(config, backend=setting.backend))
    places = {key: checked._replace(is_mixed=is_mixed) for key, is_mixed in _PRECISIONS.items()}
    return Place("cpu", on_cpu), places, _TINY if setting.is_tiny else Sizes()


def _watched(run: Callable[[Place], Any], place: Place) -> tuple[Any, Tensor | None, float]:
    """The result, the gradient of the first update if there is any, and the seconds."""
    first: list[Tensor] = []

    def keep(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not first:
            weights = (weight for group in optimizer.param_groups for weight in group["params"])
            first.append(torch.cat([w.grad.flatten() for w in weights if w.grad is not None]))

    with register_optimizer_step_pre_hook(keep):
        began = time.perf_counter()
        found = run(place)
        if place.device == "cuda":
            torch.cuda.synchronize()
        return found, first[0].cpu() if first else None, time.perf_counter() - began


def _checked(
    label: str,
    run: Callable[[Place], Any],
    forecasts: Callable[[Any], Tensor],
    start: Tensor,
    tolerance: float,
    cpu: Place,
    places: dict[str, Place],
) -> Job:
    """`forecasts` come of what `run` gives, and `start` are those before the work.

    A fit may rightly keep nothing of its training, so the first gradient is compared too.
    """
    result, true_gradient, _ = _watched(run, cpu)
    expected = forecasts(result)
    moved = (expected - start).norm() + 1e-4 * expected.norm()
    if cpu.device != places["float32"].device:
        run(places["float32"])  # compiles the kernels

    def job() -> Row:
        cells, passed = {}, True
        for precision, place in places.items():
            found, gradient, taken = _watched(run, place)
            cells[f"{precision}, s"] = f"{taken:.2f}"
            gaps = {"forecast": ((forecasts(found) - expected).norm() / moved, tolerance)}
            if true_gradient is not None:
                gap = (gradient - true_gradient).norm() / true_gradient.norm()
                gaps["gradient"] = gap, _GRADIENT_GAP
            for what, (gap, most) in gaps.items():
                verdict = "" if gap <= most else f" FAILED, above {most:g}"
                cells[f"{precision}, {what} gap"] = f"{gap:.1e}{verdict}"
                passed &= not verdict
        return Row("Beside the CPU", label, cells, passed)

    return job


def fit(name: str, setting: Setting) -> Iterator[Job]:
    """Calibration, training, the held-out check and the window map.

    Args:
        name: The network's.
        setting: Where it runs.
    """
    cpu, places, sizes = _places(name, setting)

    def forecasts(network: Any) -> Tensor:
        return networks.backtest(cpu, sizes, networks.copied(network, cpu), _STRIDE)

    label, start = f"{name}, a fit of {sizes.steps} steps", forecasts(networks.fit(cpu, sizes, 0))
    run = partial(networks.fit, sizes=sizes, steps=sizes.steps)
    yield _checked(label, run, forecasts, start, _TRAINING_GAP, cpu, places)


def backtest(name: str, setting: Setting) -> Iterator[Job]:
    """Of a network that the CPU has fitted. The move is that from the panel's mean.

    Args:
        name: The network's.
        setting: Where it runs.
    """
    cpu, places, sizes = _places(name, setting)
    fitted = networks.fit(cpu, sizes, 0 if setting.is_tiny else sizes.steps)
    copies = {place: networks.copied(fitted, place) for place in (cpu, *places.values())}

    def run(place: Place) -> Tensor:
        return networks.backtest(place, sizes, copies[place])

    label = f"{name}, a backtest of {sizes.origins} origins"
    start = networks.made_up(sizes).values.mean()
    yield _checked(label, run, lambda found: found, start, _BACKTEST_GAP, cpu, places)


def pretraining(name: str, setting: Setting) -> Iterator[Job]:
    """The first steps from random weights.

    Args:
        name: The network's.
        setting: Where it runs.
    """
    cpu, places, sizes = _places(name, setting)
    network, steps = networks.fit(cpu, sizes, 0), sizes.pretraining_steps

    def forecasts(forecaster: torch.nn.Module) -> Tensor:
        return networks.backtest(cpu, sizes, networks.with_weights(network, forecaster), _STRIDE)

    label = f"{name}, pretraining of {steps} steps"
    start = forecasts(networks.pretrain(cpu, sizes, 0))
    run = partial(networks.pretrain, sizes=sizes, steps=steps)
    yield _checked(label, run, forecasts, start, _TRAINING_GAP, cpu, places)
