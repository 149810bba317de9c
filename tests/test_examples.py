"""The examples, as users run them. tests/tuning runs the one that needs Ray."""

import logging
import re
import runpy
import warnings
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs an example in an empty folder, and gives its variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["example"])
    with warnings.catch_warnings():
        yield lambda name: runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")
    logging.disable(logging.NOTSET)


def is_png(path):
    return Path(path).read_bytes().startswith(b"\x89PNG")


def test_the_demo_beats_seasonal_naive_and_leaves_only_its_picture(run, capsys):
    first_table = run("demo")["first_table"]
    printed = capsys.readouterr().out
    ours, naive = map(float, re.findall(r"\d+\.\d", printed)[:2])
    assert ours < naive
    assert int(re.search(r"95% interval holds (\d+)", printed)[1]) >= 9
    assert [path.name for path in Path().iterdir()] == ["demo.png"]
    assert is_png("demo.png")

    table = first_table((ROOT / "README.md").read_text(encoding="utf-8"))
    assert "Chronos-2" in table
    assert printed.endswith(f"{table}\n")
    assert len(printed.removesuffix(f"{table}\n").splitlines()) < 10
    two_tables = "Text\n\n| [A](a.md) | B |\n|---|---|\n| `long` | **1** |\n\n| C |\n|---|\n"
    assert first_table(two_tables) == "  A     B\n  long  1"


def test_the_pipeline(run):
    result = run("pipeline")["result"]
    assert (result["KOSS-median"] - result["y"]).abs().mean() < 25
    assert (result["KOSS-lo-80"] < result["KOSS-hi-80"]).all()


def test_demand(run):
    names = run("demand")
    scores, plan = names["scores"], names["plan"]
    assert (scores["KOSS"] < scores["last week"]).all()
    assert scores["inside"].between(0.7, 0.99).all()
    assert plan.filter(like="KOSS").min(axis=None) >= 0
    assert names["totals"]["mean"].sum() == pytest.approx(names["totals"]["sold"].sum(), rel=0.07)


def test_the_darts_backtest(run):
    assert max(run("darts_backtest")["errors"].values()) < 43  # a tenth of the level
    assert is_png("backtest.png")


def test_insight_finds_the_planted_spikes(run):
    names = run("insight")
    doubted = names["insights"]["koss"]["filter"].dropna().nsmallest(3, "gain")
    assert set(doubted["time"]) == set(names["hours"][[1030, 1095, 1170]])
    assert sum(map(is_png, Path().glob("*.png"))) == 13


def test_deploy(run):
    names = run("deploy")
    for found in (names["exported"].ravel(), names["streamed"]):
        np.testing.assert_allclose(found, names["expected"], rtol=1e-5)
    assert names["estimate"].value < 550  # the typing error was 4,600
