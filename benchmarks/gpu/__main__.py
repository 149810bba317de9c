"""The GPU tests, whole workflows beside the CPU's, and timings with one row a shape.

    python -m benchmarks.gpu [--sections WORD ...] [--minutes N] [--interpret]

It needs torch, Triton, Numba, NumPy and pytest, and no host; pretraining needs SciPy and tqdm too.
Peers are timed if they can be imported. Each section compiles in a process of its own while the
tests run, and is then timed alone.
"""

import argparse
import importlib.util
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Sequence

import torch

from benchmarks.gpu.contests import INTERPRETED, Row, Setting, report
from benchmarks.gpu.sections import SECTIONS, measure, prepare
from koss_plugins.ops._devices import triton_fault

TESTS = [
    "tests/ops/test_kernels.py",
    "tests/ops/test_derivative.py",
    "tests/networks/test_both.py",
]
HUGE_TESTS = ["tests/ops/test_huge_tensors.py"]
# Shares of the time limit. What isn't done by then is dropped, so the tables are still printed.
COMPILED_BY, TIMED_BY, TESTED_BY, ONE_SECTION = 0.5, 0.88, 0.96, 0.15
LEGEND = (
    "Timings are: eager us / us as a CUDA graph; peak MB. Both ways, in float32, unless marked."
)
_BEGAN = time.perf_counter()


def _left(deadline: float) -> float:
    return max(0, _BEGAN + deadline - time.perf_counter())


def _progress(*message: object) -> None:
    print(f"[{time.perf_counter() - _BEGAN:.0f} s]", *message, file=sys.stderr, flush=True)


def _failure(name: str, cause: str) -> Row:
    return Row("Failed", name, {"cause": cause}, passed=False)


def run_tests(paths: Sequence[str], timeout: float, workers: int = 0) -> list[Row]:
    """A row if they fail.

    Args:
        paths: The tests' files.
        timeout: The seconds that they get.
        workers: How many processes run them, if pytest-xdist is installed.
    """
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-k", "not numba", *paths]
    command += ["-n", str(workers)] if importlib.util.find_spec("xdist") else []
    try:
        code = subprocess.call(command, timeout=timeout)
    except subprocess.TimeoutExpired:
        return [_failure(", ".join(paths), "out of time")]
    return [_failure(", ".join(paths), f"pytest's exit status is {code}")] if code else []


def run_in_processes(
    names: Sequence[str], setting: Setting, tests: Sequence[str], limit: float
) -> list[Row]:
    """Compile all sections at once, beside the tests, and then time each by itself.

    Args:
        names: The sections.
        setting: Where they run.
        tests: The paths of the tests, if any.
        limit: The seconds that the whole command may take.
    """
    workers = {name: multiprocessing.get_context("spawn").Pool(1) for name in names}
    compiling = {name: workers[name].apply_async(prepare, [name, setting]) for name in names}
    rows = run_tests(tests, _left(COMPILED_BY * limit), workers=4) if tests else []
    for name, job in compiling.items():
        job.wait(_left(COMPILED_BY * limit))
        if not job.ready():
            workers.pop(name).terminate()
            rows.append(_failure(name, f"not compiled in {COMPILED_BY * limit:.0f} s"))

    for name, worker in workers.items():
        with worker:
            try:
                compiling[name].get()
                timing = worker.apply_async(measure, [name, setting])
                found = timing.get(min(_left(TIMED_BY * limit), ONE_SECTION * limit))
            except Exception as error:  # a broken peer shouldn't cost the other figures
                _progress(error.__cause__ or repr(error))
                found = [_failure(name, f"{type(error).__name__}: {error}".splitlines()[0])]
        _progress(f"{name}\n{report(found)}")
        rows += found
    return rows


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--sections",
        nargs="+",
        metavar="WORD",
        help=f"only those with such a word in their names, and no tests: {'; '.join(SECTIONS)}",
    )
    parser.add_argument(
        "--minutes", type=float, default=10, help="the time limit; unfinished sections fail"
    )
    parser.add_argument(
        "--interpret",
        action="store_true",
        help="check the logic without a GPU: tiny sizes under Triton's interpreter, and no tests",
    )
    options = parser.parse_args(arguments)
    names = [name for name in SECTIONS if any(word in name for word in options.sections or [""])]
    if not names:
        parser.error(f"no section has any of {options.sections} in its name")

    if options.interpret:
        os.environ["TRITON_INTERPRET"] = "1"
        heading = "Triton's interpreter, whose times mean nothing"
        rows = [row for name in names for row in measure(name, INTERPRETED)]
    elif not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA GPU; --interpret checks its logic without one")
    elif fault := triton_fault(torch.device("cuda")):
        sys.exit(f"Triton {fault}")
    else:
        os.environ["OMP_NUM_THREADS"] = "1"  # of the many processes
        heading = f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n\n{LEGEND}"
        limit = 60 * options.minutes
        rows = run_in_processes(names, Setting(), [] if options.sections else TESTS, limit)
        if not options.sections:  # last, as they fill the GPU
            rows += run_tests(HUGE_TESTS, _left(TESTED_BY * limit))

    print(f"\n{heading}\n\n{report(rows)}\n")
    passed = all(row.passed for row in rows)
    _progress("all passed" if passed else "FAILED")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
