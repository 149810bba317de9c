"""The package as users get it: built, installed away from the checkout, and run."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LINKED = ("adapters", "tuning")
MAIN_JOB = """
import sys
sys.path.insert(0, sys.argv[1])
import koss_plugins.adapters
from koss_plugins import TimePro
from neuralforecast import NeuralForecast
from neuralforecast.utils import AirPassengersDF

assert koss_plugins.adapters.__file__.startswith(sys.argv[1])
model = TimePro(h=12, max_steps=20, logger=False)
result = NeuralForecast(models=[model], freq="ME").cross_validation(AirPassengersDF)
assert (result["TimePro"] - result["y"]).abs().mean() < 30
"""


def run(*command, cwd):
    return subprocess.check_output(list(map(str, command)), cwd=cwd, text=True)


def sources(folder):
    return {path.relative_to(folder) for path in folder.rglob("*.py")}


@pytest.mark.parametrize("route", ["wheel", "git", "no links"])
def test_an_installed_copy_is_whole_and_runs(route, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("koss_plugins", *LINKED):
        skipped = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / folder, source / folder, symlinks=True, ignore=skipped)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip, offline = (
        (sys.executable, "-m", "pip"),
        ("--no-deps", "--no-build-isolation", "--no-index"),
    )
    if route == "no links":  # as git checks them out on Windows
        for link in (source / "koss_plugins" / folder for folder in LINKED):
            link.unlink()
            link.write_text(f"../{link.name}")
        package = source
    elif route == "wheel":
        run(*pip, "wheel", *offline, source, cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
    else:
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
        for step in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
            run("git", *step, cwd=source)
        package = f"git+{source.as_uri()}"
    run(*pip, "install", *offline, "--target", site, package, cwd=tmp_path)

    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"koss_plugins"}
    assert (site / "koss_plugins/py.typed").exists()
    assert len(list(site.glob("koss_plugins/networks/weights/*.pt"))) == 2
    linked = {folder / path for folder in LINKED for path in sources(ROOT / folder)}
    assert sources(site / "koss_plugins") == sources(ROOT / "koss_plugins") | linked
    if route == "wheel":  # the other routes have just been shown to hold the same files
        run(sys.executable, "-c", MAIN_JOB, site, cwd=tmp_path)
