"""The ops beside their peers and references. Shapes are (batch, time, channels)."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from benchmarks.gpu.contests import Job, Row, Setting, contest
from benchmarks.measure import Step, forward_and_backward, seconds
from koss_plugins.ops import linear_scan
from tests.ops.cases import assert_all_close, convert, filter_case, kalman_case

_TINY = (1, 3, 2)
_FORECASTING = [(128, 42, 80), (128, 720, 80), (128, 42, 800), (128, 336, 800), (1024, 96, 1024)]
_FILTERS = [(128, 336, 1), (128, 336, 6), (128, 14, 72)]
_LONG = (1, 16384, 64)
_PEERS = [
    ("accelerated_scan.scalar", "scan"),
    ("fla.ops.hgrn", "fused_recurrent_hgrn"),
    ("fla.ops.hgrn", "chunk_hgrn"),
]
_KALMAN = (1024, 42, 96)
# The fields of `Variant`. The first is the default, which the others must agree with.
_VARIANTS = {
    "16 lanes": {},
    "16, prefetching": {"prefetch": True},
    "32 in one warp": {"lanes": 32, "lanes_per_warp": 32},
    "32": {"lanes": 32},
    "64": {"lanes": 64},
    "64, prefetching": {"lanes": 64, "prefetch": True},
}


def _linear_scans(
    setting: Setting, shape: Sequence[int], peers: Sequence[tuple[str, str]]
) -> dict[str, tuple[Callable[..., Any], dict[str, torch.Tensor]]]:
    """Each peer gets its inputs in its own layout, so none pays for a conversion."""
    a, b = torch.rand(shape, device=setting.device), torch.randn(shape, device=setting.device)
    found = {"ours": (lambda a, b: [linear_scan(a, b, backend="triton")], {"a": a, "b": b})}
    for module, function in peers if setting.device == "cuda" else ():
        if importlib.util.find_spec(module.split(".")[0]) is None:
            continue
        scan = getattr(importlib.import_module(module), function)
        if function == "scan":
            inputs = {"a": a.mT.contiguous(), "b": b.mT.contiguous()}
            found[module] = lambda a, b, f=scan: [f(a, b)], inputs
        else:
            found[function] = lambda x, g, f=scan: f(x, g)[:1], {"x": b, "g": a.log()}
    return found


def linear(setting: Setting) -> Iterator[Job]:
    """`linear_scan` both ways, and forward alone at the sizes where launching takes the time.

    Args:
        setting: Where it runs.
    """
    for shape in [_TINY] if setting.is_tiny else [*_FILTERS, *_FORECASTING, _LONG]:
        scans = _linear_scans(setting, shape, _PEERS)
        steps = {name: forward_and_backward(*scan) for name, scan in scans.items()}
        yield contest(setting, "linear_scan", str(shape), steps)
        if shape in (_TINY, *_FILTERS, _FORECASTING[0]):
            steps = {name: partial(run, **tensors) for name, (run, tensors) in scans.items()}
            yield contest(setting, "linear_scan, forward alone", str(shape), steps)


def linear_beside_cuda(setting: Setting) -> Iterator[Job]:
    """This peer takes only powers of two, runs nvcc when imported, and evades a graph's capture.

    Args:
        setting: Where it runs.
    """
    shape = _TINY if setting.is_tiny else _LONG
    scans = _linear_scans(setting, shape, [("accelerated_scan.warp", "scan")])
    steps = {name: forward_and_backward(*scan) for name, scan in scans.items()}
    yield contest(setting, "linear_scan", str(shape), steps, has_graphs=False)


def copy(setting: Setting) -> Iterator[Job]:
    """The memory's bandwidth, which bounds a large `linear_scan`.

    Args:
        setting: Where it runs.
    """

    def job() -> Row:
        source, target = torch.rand(2, 8 if setting.is_tiny else 2**28, device=setting.device)
        (taken,) = seconds(partial(target.copy_, source))
        speed = f"{2 * source.nbytes / taken / 1e9:,.0f}"
        return Row("Copy", str(tuple(source.shape)), {"GB/s": speed})

    yield job


def _kalman_case(setting: Setting, shape: Sequence[int], states: int = 16, **options: Any) -> Any:
    shape = _TINY if setting.is_tiny else shape
    run, tensors = kalman_case(*shape, state=states, hidden=states, **options)
    label = ", ".join([str(shape), f"{states} states", *(f"{k}={v}" for k, v in options.items())])
    return label, run, convert(tensors, torch.float32, setting.device)


def _filter_case(setting: Setting, shape: Sequence[int], periods: tuple[int, ...]) -> Any:
    shape = _TINY[:2] if setting.is_tiny else shape
    run, tensors = filter_case(*shape, periods, hidden=8)
    return str(shape), run, convert(tensors, torch.float32, setting.device)


def _beside_references(setting: Setting, op: str, case: Any, *others: str) -> Job:
    label, run, tensors = case
    versions = {"ours": partial(run, "triton"), "eager reference": partial(run, "reference")}
    if "compiled reference" in others:
        versions["compiled reference"] = torch.compile(
            versions["eager reference"], dynamic=False, backend=setting.compiler
        )
    steps = {name: forward_and_backward(versions[name], tensors) for name in ("ours", *others)}
    return contest(setting, op, label, steps)


def beside_eager(setting: Setting) -> Iterator[Job]:
    """The two ops that hold a gain network, beside their eager references.

    Args:
        setting: Where they run.
    """
    for segment in () if setting.is_tiny else (1, 8, 32):
        case = _kalman_case(setting, _KALMAN, segment=segment)
        yield _beside_references(setting, "kalman_scan", case)
    case = _kalman_case(setting, (128, 21, 32), states=8)
    yield _beside_references(setting, "kalman_scan", case, "eager reference")
    for batch in (1,) if setting.is_tiny else (256, 16384):
        case = _filter_case(setting, (batch, 336), (24, 48, 144, 168))
        yield _beside_references(setting, "observation_filter", case, "eager reference")


def beside_compiled(op: str, setting: Setting) -> Iterator[Job]:
    """One of them beside its compiled reference. That unrolls time, so the window is short.

    Args:
        op: "kalman_scan" or "observation_filter".
        setting: Where it runs.
    """
    if op == "kalman_scan":
        case = _kalman_case(setting, _KALMAN)
    else:
        case = _filter_case(setting, (16384, 16), (4, 12))
    yield _beside_references(setting, op, case, "eager reference", "compiled reference")


def kalman_variants(shape: Sequence[int], states: int, setting: Setting) -> Iterator[Job]:
    """The variants of the Triton kernel. Each must first give the default's gradients.

    Args:
        shape: That of the input.
        states: How many states and gain units there are.
        setting: Where they run.
    """
    from koss_plugins.ops._kalman_scan import gpu  # not before the interpreter is switched on

    label, run, tensors = _kalman_case(setting, shape, states)
    both_ways = forward_and_backward(partial(run, "triton"), tensors)

    def under(variant: gpu.Variant) -> Step:
        def step() -> dict[str, torch.Tensor]:
            default, gpu.VARIANT = gpu.VARIANT, variant
            try:
                return dict(zip(tensors, both_ways(), strict=True))
            finally:
                gpu.VARIANT = default

        return step

    steps = {name: under(gpu.Variant(**fields)) for name, fields in _VARIANTS.items()}
    expected, *others = (step() for step in steps.values())
    for found in others:
        assert_all_close(found, expected, 1e-4)
    yield contest(setting, "kalman_scan's variants", label, steps)
