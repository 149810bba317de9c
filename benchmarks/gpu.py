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
from benchmarks.steps import calibrated, training_step
from koss_plugins.networks import KOSSConfig, NetworkConfig, Shapes, TimeProConfig
from koss_plugins.ops import linear_scan
from tests.ops.cases import convert, filter_case, kalman_case

HEADER = ["what", "shape", "contestant", "eager, us", "as a CUDA graph, us", "peak MB", "note"]
TESTS = [
    "tests/ops/test_kernels.py",
    "tests/ops/test_derivative.py",
    "tests/networks/test_both.py",
]
# (batch, time, channels)
FORECASTING = [(128, 42, 80), (128, 720, 80), (128, 42, 800), (128, 336, 800), (1024, 96, 1024)]
LONG = (1, 16384, 64)
PEERS = [
    ("accelerated_scan.scalar", "scan"),
    ("fla.ops.hgrn", "fused_recurrent_hgrn"),
    ("fla.ops.hgrn", "chunk_hgrn"),
]
# It takes only powers of two, and runs nvcc when imported.
CUDA_PEER = ("accelerated_scan.warp", "scan")
COMPILE_SECONDS = 240
# Contestants that run side by side: (what, shape, their steps, a note from each one's best time).
Contest = tuple[str, tuple[int, ...], dict[str, Step], Callable[[float], str]]


def linear_contests(
    shapes: list[tuple[int, int, int]], peers: list[tuple[str, str]]
) -> Iterator[Contest]:
    """Each peer gets its inputs in its own layout, so none pays for a conversion."""
    for shape in shapes:
        a, b = torch.rand(shape, device="cuda"), torch.randn(shape, device="cuda")
        steps = {"ours": forward_and_backward(lambda a, b: [linear_scan(a, b)], {"a": a, "b": b})}
        for module, function in peers:
            if importlib.util.find_spec(module.split(".")[0]) is None:
                continue
            scan = getattr(importlib.import_module(module), function)
            if function == "scan":
                inputs = {"a": a.mT.contiguous(), "b": b.mT.contiguous()}
                steps[module] = forward_and_backward(lambda a, b, f=scan: [f(a, b)], inputs)
            else:
                inputs = {"x": b, "g": a.log()}
                steps[function] = forward_and_backward(lambda x, g, f=scan: f(x, g)[:1], inputs)
        moved = 8 * a.nbytes  # read a, b, write h; read a, h, dh, write da, db
        yield "linear_scan", shape, steps, lambda s, moved=moved: f"{moved / s / 1e9:.0f} GB/s"


def copy_contests() -> Iterator[Contest]:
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


KALMAN = partial(kalman_case, 1024, 42, 96, state=16, hidden=16)


def eager_contests() -> Iterator[Contest]:
    for segment in (1, 8, 16, 32):
        others = ["eager reference"] * (segment == 16)
        yield fused_contest(f"kalman_scan, segment {segment}", KALMAN(segment=segment), *others)
    default = kalman_case(128, 21, 32, state=8, hidden=8)
    yield fused_contest("kalman_scan, 8 states", default, "eager reference")
    for batch in (256, 16384):
        case = filter_case(batch, 336, (24, 48, 144, 168), hidden=8)
        yield fused_contest("observation_filter", case, "eager reference")


def compiled_contests(op: str) -> Iterator[Contest]:
    # Compiling the reference unrolls time, which limits the filter to a short window.
    case = KALMAN() if op == "kalman_scan" else filter_case(16384, 16, (4, 12), hidden=8)
    yield fused_contest(op, case, "compiled reference")


NETWORKS = {
    "KOSS": (KOSSConfig(), 128, Shapes(336, 96)),
    "TimePro": (TimeProConfig(), 8, Shapes(336, 96, series=64)),
}


def network_step(config: NetworkConfig, batch: int, shapes: Shapes, compiled: bool) -> Step:
    return training_step(*calibrated(config, batch, shapes, "cuda"), compiled)


def network_contests(name: str) -> Iterator[Contest]:
    config, batch, shapes = NETWORKS[name]
    steps = {
        "ours": network_step(config, batch, shapes, compiled=False),
        "ours, compiled": network_step(config, batch, shapes, compiled=True),
        "reference ops": network_step(replace(config, backend="reference"), batch, shapes, False),
    }
    yield f"{name} training step", (batch, shapes.series, shapes.input_size), steps, lambda _: ""


SECTIONS = {
    "linear_scan": partial(linear_contests, [*FORECASTING, LONG], PEERS),
    "linear_scan beside CUDA": partial(linear_contests, [LONG], [CUDA_PEER]),
    "copy": copy_contests,
    "eager references": eager_contests,
    "compiled kalman_scan": partial(compiled_contests, "kalman_scan"),
    "compiled observation_filter": partial(compiled_contests, "observation_filter"),
    **{name: partial(network_contests, name) for name in NETWORKS},
}


@cache
def prepared(section: str) -> list[Contest]:
    contests = list(SECTIONS[section]())
    for _, _, steps, _ in contests:
        for step in steps.values():
            step()
    torch.cuda.empty_cache()
    return contests


def prepare(section: str) -> None:
    prepared(section)


def time_section(section: str) -> list[list[str]]:
    rows = []
    for what, shape, steps, note in prepared(section):
        eager = seconds(*steps.values())
        memory = [peak_megabytes(step) for step in steps.values()]
        for (name, step), wall, peak in zip(steps.items(), eager, memory, strict=True):
            # This one launches on the default stream, which a graph can't capture.
            (device,) = [wall] if name.endswith("warp") else seconds(as_cuda_graph(step))
            graph = "" if name.endswith("warp") else f"{device * 1e6:,.0f}"
            rows.append([what, str(shape), name, f"{wall * 1e6:,.0f}", graph, f"{peak:,.0f}"])
            rows[-1].append(note(min(wall, device)))
        torch.cuda.empty_cache()
    return rows


def time_first_call(name: str) -> list[list[str]]:
    """In a fresh process, with nothing in Triton's cache."""
    with tempfile.TemporaryDirectory() as empty:
        os.environ["TRITON_CACHE_DIR"] = empty
        step = network_step(*NETWORKS[name], compiled=False)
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
    began, new_worker = time.perf_counter(), partial(multiprocessing.get_context("spawn").Pool, 1)

    def progress(*message: object) -> None:
        print(f"[{time.perf_counter() - began:.0f} s]", *message, file=sys.stderr, flush=True)

    workers = {section: new_worker() for section in SECTIONS}
    compiling = {name: worker.apply_async(prepare, [name]) for name, worker in workers.items()}
    passed = run_tests(*TESTS, *(["-n", "4"] if importlib.util.find_spec("xdist") else []))
    rows = [HEADER]
    for section, job in compiling.items():
        job.wait(max(0, began + COMPILE_SECONDS - time.perf_counter()))
        if not job.ready():
            workers.pop(section).terminate()
            rows.append([section, "", "", "", "", "", f"not compiled in {COMPILE_SECONDS} s"])
        progress(section, "compiled" if job.ready() else "dropped")

    jobs = [(time_section, section) for section in workers]
    for function, name in jobs + [(time_first_call, name) for name in NETWORKS]:
        with workers.pop(name, None) or new_worker() as worker:
            try:
                found = worker.apply_async(function, [name]).get(timeout=90)
            except Exception as error:  # a broken peer shouldn't cost the other figures
                progress(error.__cause__ or repr(error))
                found, passed = [[name, "", "", "", "", "", "failed"]], False
        progress(*found)
        rows += found
    passed &= run_tests("tests/ops/test_huge_tensors.py")  # last, as it fills the GPU

    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}\n\n{markdown(rows)}\n")
    progress("all passed" if passed else "FAILED")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
