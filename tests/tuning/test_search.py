"""The search itself, on a real Ray."""

import subprocess
import sys
import time

import pytest

from koss_plugins.tuning.report import trial_table
from tests.tuning import toy
from tests.tuning.conftest import ONLY_LOOPBACK

pytestmark = [pytest.mark.usefixtures("cluster"), pytest.mark.xdist_group("ray")]


@pytest.fixture(scope="module")
def resumed(cluster, tmp_path_factory):
    """A search that was killed halfway and called again, and the trials that had run by then."""
    folder = tmp_path_factory.mktemp("search")
    with subprocess.Popen([sys.executable, "-m", "tests.tuning.toy", folder]) as first:
        while len(toy.trials(folder)) < 6:
            assert first.poll() is None
            time.sleep(0.05)
        killed = time.time()
        first.kill()
    # The result of a trial that has only just ended may not have reached the search.
    finished = [trial for trial in toy.trials(folder) if trial["to"] < killed - 0.4]
    plan = toy.plan(13)
    results = toy.search(folder, plan)
    return results, finished, toy.trials(folder), trial_table(plan)


def test_a_killed_search_resumes_without_repeating_finished_trials(resumed):
    results, finished, every, _ = resumed
    tried = [(trial["first"], trial["second"]) for trial in every]
    assert len(finished) >= 3
    assert all(tried.count((trial["first"], trial["second"])) == 1 for trial in finished)
    assert len(set(tried)) == len(results) == 13


def test_a_stage_starts_from_the_best_of_the_one_before(resumed):
    results, _, every, table = resumed
    assert table["stage"].tolist() == ["baseline", *["first"] * 6, *["second"] * 3, *["first"] * 3]
    first = [trial for trial in every if trial["second"] == "plain"]
    second = [trial for trial in every if trial["second"] != "plain"]
    best = min(trial["first"] for trial in first)
    assert set(table.query("stage == 'second'")["first"]) == {best}
    assert min(trial["from"] for trial in second) > max(trial["to"] for trial in first)
    assert results.get_best_result().config == {"first": best, "second": "best"}


def test_trials_that_diverge_dont_end_the_search(resumed):
    table = resumed[3]
    assert table["trial"].tolist() == list(range(13))
    failed = table.query("status == 'failed'").set_index("second")["failure"]
    assert len(failed) == 2
    assert "Lower learning_rate" in failed["diverge"]
    assert "the validation loss is nan" in failed["nan"]


@pytest.mark.skipif(not ONLY_LOOPBACK, reason="a second node would look a name up on the network")
def test_trials_run_on_both_nodes(resumed):
    assert len({trial["node"] for trial in resumed[2]}) == 2
    assert {trial["threads"] for trial in resumed[2]} == {1}


def test_a_trial_without_a_share_of_a_gpu_is_held_to_the_cpu(resumed):
    assert all(trial["devices"] == {"devices": 1, "accelerator": "cpu"} for trial in resumed[2])


def crash(config, folder):
    raise MemoryError("no room for the batch")


def test_if_every_trial_fails_the_error_gives_the_cause(tmp_path):
    with pytest.raises(RuntimeError, match=r"(?s)none of the 1 trials.*no room for the batch"):
        toy.search(tmp_path, toy.plan(1), crash)
