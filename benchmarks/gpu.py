"""The GPU tests, then the GPU benchmark as one table. Times are forward plus backward.

    python -m benchmarks.gpu

It needs torch, Triton, NumPy and pytest, and no host. Peers are timed if they can be imported.
Each section compiles in a process of its own while the tests run, and is then timed alone.
"""

import importlib
import importlib.util
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from benchmarks.measure import (
    Step,
    as_cuda_graph,
    forward_and_backward,
    markdown,
    peak_megabytes,
    seconds,
)
from koss_plugins.networks import KOSSConfig, NetworkConfig, Shapes, TimeProConfig, Window
from koss_plugins.ops import linear_scan
from tests.ops.cases import convert, filter_case, kalman_case

HEADER = ["what", "shape", "contestant", "eager, us", "as a CUDA graph, us", "peak MB", "note"]
TESTS = [
    "tests/ops/test_kernels.py",
    "tests/ops/test_derivative.py",
    "tests/networks/test_both.py",
]
# (batch, time, channels)
LINEAR_SHAPES = [
    (128, 42, 80),
    (128, 720, 80),
    (128, 42, 800),
    (128, 336, 800),
    (1024, 96, 1024),
    (1, 16384, 64),
]
# Contestants that run side by side: (what, shape, their steps, a note from each's graph time).
Contest = tuple[str, tuple[int, ...], dict[str, Step], Callable[[float], str]]


def linear_peers() -> Iterator[tuple[str, Callable[..., Any], bool]]:
    """Each as `scan(a, b)`, and whether it wants time last. None pays for a change of layout."""
    for module, function in (
        ("accelerated_scan.scalar", "scan"),
        ("accelerated_scan.warp", "scan"),
        ("fla.ops.hgrn", "fused_recurrent_hgrn"),
        ("fla.ops.hgrn", "chunk_hgrn"),
    ):
        try:
            scan = getattr(importlib.import_module(module), function)
        except (ImportError, OSError, RuntimeError) as error:  # the warp scan compiles on import
            print(f"not timing {module}: {error}", file=sys.stderr)
            continue
        if function == "scan":
            yield module, lambda a, b, scan=scan: [scan(a, b)], True
        else:
            yield function, lambda a, b, scan=scan: scan(b, a)[:1], False


def linear_contests() -> Iterator[Contest]:
    peers = list(linear_peers())
    for shape in LINEAR_SHAPES:
        a, b = torch.rand(shape, device="cuda"), torch.randn(shape, device="cuda")
        steps = {"ours": forward_and_backward(lambda a, b: [linear_scan(a, b)], {"a": a, "b": b})}
        for name, scan, time_last in peers:
            if name.endswith("warp") and shape[1].bit_count() > 1:
                continue  # powers of two only
            inputs = (a.mT.contiguous(), b.mT.contiguous()) if time_last else (a.log(), b)
            steps[name] = forward_and_backward(scan, dict(zip("ab", inputs, strict=True)))
        moved = 8 * a.nbytes  # read a, b, write h; read a, h, dh, write da, db
        yield "linear_scan", shape, steps, lambda s, moved=moved: f"{moved / s / 1e9:.0f} GB/s"
    source, target = torch.rand(2, 2**28, device="cuda")
    steps = {"torch": partial(target.copy_, source)}
    yield "copy", (2**28,), steps, lambda s: f"{2 * source.nbytes / s / 1e9:.0f} GB/s"


def fused_contest(what: str, case: Any, *others: str) -> Contest:
    run, tensors = case[0], convert(case[1], torch.float32, "cuda")
    versions = {"ours": partial(run, "triton"), "eager reference": partial(run, "reference")}
    versions["compiled reference"] = torch.compile(versions["eager reference"], dynamic=False)
    steps = {name: forward_and_backward(versions[name], tensors) for name in ("ours", *others)}
    batch, length, *_ = shape = tuple(tensors["x"].shape)
    return what, shape, steps, lambda s: f"{batch * length / s / 1e6:.1f} M tokens/s"


def kalman_contests() -> Iterator[Contest]:
    case = partial(kalman_case, 1024, 42, 96, state=16, hidden=16)
    yield fused_contest("kalman_scan", case(), "eager reference", "compiled reference")
    for segment in (1, 8, 32):
        yield fused_contest(f"kalman_scan, segment {segment}", case(segment=segment))
    default = kalman_case(128, 21, 32, state=8, hidden=8)
    yield fused_contest("kalman_scan, 8 states", default, "eager reference")


def filter_contests() -> Iterator[Contest]:
    # Compiling the reference unrolls time, which limits that comparison to a short window.
    short = filter_case(16384, 32, (6, 24), hidden=8)
    yield fused_contest("observation_filter", short, "eager reference", "compiled reference")
    for batch in (256, 16384):
        case = filter_case(batch, 336, (24, 48, 144, 168), hidden=8)
        yield fused_contest("observation_filter", case, "eager reference")


NETWORKS = {
    "KOSS": (KOSSConfig(), 128, Shapes(336, 96)),
    "TimePro": (TimeProConfig(), 8, Shapes(336, 96, series=862)),
}


def training_step(config: NetworkConfig, batch: int, shapes: Shapes, compiled: bool) -> Step:
    span = torch.arange(shapes.input_size + shapes.horizon)
    y = torch.sin(span * torch.pi / 12) + torch.randn(batch, shapes.series, len(span))
    values, target = y.split([shapes.input_size, shapes.horizon], -1)
    network = replace(config, backend="reference").build(shapes)
    network.calibrate(Window(values, values.isfinite()), target, target.isfinite())
    state, network = network.state_dict(), config.build(shapes).cuda()
    network.load_state_dict(state)
    window, target = Window(values.cuda(), values.isfinite().cuda()), target.cuda()
    optimizer = torch.optim.AdamW(network.parameters(), fused=True, capturable=True)
    model = torch.compile(network, fullgraph=True) if compiled else network

    def step() -> None:
        optimizer.zero_grad()
        forecast = model(window)
        ((forecast.location - target).abs().mean() + forecast.penalty).backward()
        optimizer.step()

    return step


def network_contests(name: str) -> Iterator[Contest]:
    config, batch, shapes = NETWORKS[name]
    steps = {
        "ours": training_step(config, batch, shapes, compiled=False),
        "ours, compiled": training_step(config, batch, shapes, compiled=True),
        "reference ops": training_step(replace(config, backend="reference"), batch, shapes, False),
    }
    yield f"{name} training step", (batch, shapes.series, shapes.input_size), steps, lambda _: ""


SECTIONS = [
    linear_contests,
    kalman_contests,
    filter_contests,
    *(partial(network_contests, name) for name in NETWORKS),
]


@cache
def prepared(section: int) -> list[Contest]:
    contests = list(SECTIONS[section]())
    for _, _, steps, _ in contests:
        for step in steps.values():
            step()
    torch.cuda.empty_cache()
    return contests


def prepare(section: int) -> None:
    prepared(section)


def time_section(section: int) -> list[list[str]]:
    rows = []
    for what, shape, steps, note in prepared(section):
        eager = seconds(*steps.values())
        memory = [peak_megabytes(step) for step in steps.values()]
        for (name, step), wall, peak in zip(steps.items(), eager, memory, strict=True):
            # This one launches on the default stream, which a graph can't capture.
            (device,) = [wall] if name.endswith("warp") else seconds(as_cuda_graph(step))
            graph = "" if name.endswith("warp") else f"{device * 1e6:,.0f}"
            rows.append([what, str(shape), name, f"{wall * 1e6:,.0f}", graph, f"{peak:,.0f}"])
            rows[-1].append(note(device))
        torch.cuda.empty_cache()
    return rows


def time_first_call(name: str) -> list[list[str]]:
    """In a fresh process, with nothing in Triton's cache."""
    with tempfile.TemporaryDirectory() as empty:
        os.environ["TRITON_CACHE_DIR"] = empty
        step = training_step(*NETWORKS[name], compiled=False)
        began = time.perf_counter()
        step()
        torch.cuda.synchronize()
    return [[f"{name} first step", "", "ours", "", "", "", f"{time.perf_counter() - began:.1f} s"]]


def run_tests(*arguments: str) -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-k", "not numba", *arguments]
    return subprocess.call(command) == 0


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA GPU")
    began, context = time.perf_counter(), multiprocessing.get_context("spawn")
    workers = [ProcessPoolExecutor(1, context) for _ in SECTIONS]
    compiling = [worker.submit(prepare, section) for section, worker in enumerate(workers)]
    passed = run_tests(*TESTS, *(["-n", "6"] if importlib.util.find_spec("xdist") else []))
    errors = [future.exception() for future in compiling]

    jobs = [(worker, time_section, i) for i, worker in enumerate(workers) if errors[i] is None]
    jobs += [(ProcessPoolExecutor(1, context), time_first_call, name) for name in NETWORKS]
    rows = [HEADER]
    for worker, job, argument in jobs:
        with worker:
            future = worker.submit(job, argument)
            errors.append(future.exception())
            rows += [] if errors[-1] else future.result()
    passed &= run_tests("tests/ops/test_huge_tensors.py")  # last, as it fills the GPU

    for error in filter(None, errors):
        print(error.__cause__ or error, file=sys.stderr)
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}\n\n{markdown(rows)}\n")
    print(f"tests {'passed' if passed else 'FAILED'}; {time.perf_counter() - began:.0f} s in all")
    sys.exit(not passed or any(errors))


if __name__ == "__main__":
    main()
