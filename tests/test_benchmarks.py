"""The field suite's metrics and protocol, and the store of results."""

import argparse
import importlib
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import norm

from benchmarks import fingerprint as fingerprints
from benchmarks.field.contestants import CONTESTANTS
from benchmarks.field.metrics import score
from benchmarks.field.report import by_task, summarise
from benchmarks.field.running import run
from benchmarks.field.tasks import QUANTILES, Task, cases
from benchmarks.results import collect
from tests.neuralforecast.helpers import long_frame, panel

TASK = Task("made_up", "test", "D", season=2, h=2, windows=2, lookback=8)


def test_the_metrics_of_cases_worked_by_hand():
    """The scales are 4 and 3, from each history alone. The flat series is left out."""
    y = np.array([[0.0, 1, 4, 5, 6, 7, 0, 20], [3, 3, 3, 3, 3, 3, 9, 9]])
    found = cases(TASK, long_frame(y=y))
    assert [case.ahead["y"].tolist() for case in found] == [[6, 7], [0, 20], [3, 3], [9, 9]]
    mase = np.mean([0, 1 / 4, 6 / 3, 14 / 3])
    expected = {"sql": mase, "mase": mase, "coverage": 0.25}  # a point forecast's SQL is its MASE
    assert score(found, np.full((4, 2, 9), 6.0), TASK.season) == pytest.approx(expected)


def test_true_quantiles_cover_80_percent_and_have_the_known_loss():
    task = Task("noise", "test", "D", season=1, h=5000, windows=1, lookback=8)
    found = cases(task, long_frame(y=np.random.default_rng(0).normal(size=(4, 10_000))))
    quantiles = norm.ppf(QUANTILES)
    figures = score(found, np.broadcast_to(quantiles, (4, task.h, 9)), task.season)
    assert figures["coverage"] == pytest.approx(0.8, abs=0.01)
    assert figures["sql"] == pytest.approx(norm.pdf(quantiles).mean() * np.sqrt(np.pi), rel=0.02)


def test_a_forecast_with_nan_is_not_scored():
    with pytest.raises(ValueError, match="not finite"):
        score(cases(TASK, panel()), np.full((6, 2, 9), np.nan), TASK.season)


def test_the_summary_is_a_geometric_mean_of_means_over_seeds():
    columns = ["task", "model", "sql", "coverage"]
    values = [("a", "peer", 1, 0.8), ("b", "peer", 4, 0.8), ("b", "ours", 2, 0.9)]
    values += [("a", "ours", 7, 0.6), ("a", "ours", 9, 0.6)]
    rows = pd.DataFrame(values, columns=columns).assign(role="test", mase=1, seconds=3)
    found = summarise(by_task(rows, "peer")).loc["test", "ours"]
    assert found.tolist() == ["2.000", "8.00, a", "0.150", "0.60", "6.0"]


@pytest.fixture
def options(tmp_path):
    """Each test has a file of results of its own."""
    threads = torch.get_num_threads()
    return argparse.Namespace(data=tmp_path, results=tmp_path / "results.jsonl", threads=threads)


def test_a_run_on_a_ragged_panel_with_a_covariate(options):
    frame = panel(steps=120).query("ds >= 20 * unique_id")
    days = pd.to_timedelta(frame["ds"], unit="D")
    frame = frame.assign(ds=pd.Timestamp("2024-01-01") + days, x=frame["ds"] % 2)
    frame.to_csv(options.data / "made_up.csv", index=False)
    task = Task("made_up", "test", "D", season=1, h=4, windows=3, lookback=24, future=("x",))
    options.models, options.seeds, options.damage = ["KOSS(max_steps=0)"], [1], "clean"
    (row,) = run(options, {task.name: task}).to_dict("records")
    assert row["sql"] < row["mase"] < 0.7  # forecasts of another series or window score above 1


def test_only_our_rows_depend_on_our_models():
    def code(name):
        return "\n".join(
            x for source in CONTESTANTS[name].sources for x in fingerprints._parts(source)
        )

    assert "adapters/neuralforecast/base.py" in code("KOSS")
    assert f"torch {torch.__version__}".split("+")[0] in code("NHITS")
    for name in CONTESTANTS.keys() - {"KOSS", "TimePro"}:
        assert "koss_plugins" not in code(name)
        assert "adapters/" not in code(name)


@pytest.fixture
def is_measured(options, tmp_path, monkeypatch):
    """Edits a made-up benchmark, and says whether its row is then measured again."""
    package = tmp_path / "made_up"
    package.mkdir()
    files = {
        "__init__.py": "",
        "model.py": "RATE = 1\ndef fit():\n    return RATE\ndef unused():\n    return 1\n",
        "bench.py": "from made_up.model import fit\ndef measure():\n    return fit()\n"
        "def show():\n    return 1\n",
        "weights.bin": "1",
    }
    for name, text in files.items():
        (package / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(fingerprints, "_OWN_PACKAGES", ("made_up",))
    whole, measure = importlib.import_module("made_up"), importlib.import_module("made_up.bench")

    def check(name, old, new, whole_package=False):
        calls, sources = [], [measure.measure, *[whole] * whole_package]
        for text in (files[name], files[name].replace(old, new)):
            (package / name).write_text(text)
            fingerprints._parts.cache_clear()
            fingerprints._syntax.cache_clear()
            collect(
                options, [{"model": "a"}], lambda **_: calls.append(1) or {}, lambda **_: sources
            )
        return len(calls) == 2

    yield check
    for name in ("made_up", "made_up.model", "made_up.bench"):
        del sys.modules[name]


@pytest.mark.parametrize(
    ("name", "old", "new", "whole_package", "again"),
    [
        ("bench.py", "return fit()", "return -fit()", False, True),
        ("model.py", "RATE = 1", "RATE = 2", False, True),
        ("model.py", "return RATE", '"""Why."""\n    return RATE  # why', True, False),
        ("bench.py", "return 1", "return 2", False, False),
        ("model.py", "return 1", "return 2", False, False),
        ("model.py", "return 1", "return 2", True, True),
        ("weights.bin", "1", "2", False, False),
        ("weights.bin", "1", "2", True, True),
    ],
)
def test_a_row_is_reused_until_what_made_it_changes(
    is_measured, name, old, new, whole_package, again
):
    assert is_measured(name, old, new, whole_package) == again
