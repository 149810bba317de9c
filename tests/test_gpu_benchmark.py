"""The logic of `python -m benchmarks.gpu`, at tiny sizes and without a GPU.

Triton's interpreter needs minutes for the sections that train, so here those run on Numba.
"""

import importlib.util
import multiprocessing.dummy
from types import SimpleNamespace

import pytest
import torch

from benchmarks.gpu import __main__ as command
from benchmarks.gpu import sections
from benchmarks.gpu.contests import INTERPRETED, Row, report
from koss_plugins.ops._linear_scan import cpu

ON_NUMBA = INTERPRETED._replace(backend="numba")
interpreted = pytest.mark.skipif(
    torch.cuda.is_available() or importlib.util.find_spec("triton") is None,
    reason="needs Triton's interpreter",
)


@pytest.fixture(autouse=True)
def fresh_and_uncompiled(monkeypatch):
    """Tracing takes long, and the ops' and networks' own tests cover it."""
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    yield
    sections._jobs.cache_clear()


@interpreted
def test_the_command_prints_one_row_a_shape_under_the_interpreter(capsys):
    words = ["TimePro backtest", "KOSS step beside", "in KOSS", "linear_scan", "copy", "eager"]
    with pytest.raises(SystemExit) as stopped:
        command.main(["--interpret", "--sections", *words])
    assert not stopped.value.code
    tables = [text.splitlines() for text in capsys.readouterr().out.strip().split("\n\n")[1:]]
    assert {lines[0].split(" | ")[0][2:]: len(lines) - 2 for lines in tables} == {
        "Beside the CPU": 1,
        "Training step": 1,
        "kalman_scan's variants": 1,
        "linear_scan": 1,
        "linear_scan, forward alone": 1,
        "Copy": 1,
        "kalman_scan": 1,
        "observation_filter": 1,
    }


@pytest.mark.parametrize(
    "name", ["KOSS fit", "TimePro fit", "KOSS pretraining", "TimePro pretraining"]
)
def test_training_agrees_with_the_cpu_in_both_precisions(name):
    (row,) = sections.measure(name, ON_NUMBA)
    assert row.passed, row.cells
    assert {"float32, gradient gap", "16-mixed, gradient gap"} <= row.cells.keys()


@pytest.mark.parametrize(("name", "way"), [("KOSS backtest", "forward"), ("KOSS fit", "backward")])
def test_a_wrong_kernel_fails_its_row(name, way, monkeypatch):
    sections.prepare(name, ON_NUMBA)
    right = getattr(cpu, way)
    monkeypatch.setattr(cpu, way, lambda *args: [x if x is None else 1.2 * x for x in right(*args)])
    (row,) = sections.measure(name, ON_NUMBA)
    assert not row.passed
    assert "FAILED" in report([row])


def test_a_broken_section_costs_no_other_figure(monkeypatch):
    def broken(_):
        raise ImportError("no such peer")

    threads = SimpleNamespace(get_context=lambda _: multiprocessing.dummy)
    monkeypatch.setattr(command, "multiprocessing", threads)
    monkeypatch.setitem(sections.SECTIONS, "broken", broken)
    failed, step = command.run_in_processes(["broken", "TimePro step"], ON_NUMBA, [], limit=1e5)
    assert failed == Row("Failed", "broken", {"cause": "ImportError: no such peer"}, passed=False)
    assert list(step.cells) == ["ours", "ours, compiled", "eager reference"]
