"""The plan of a search and the judging of its trials, on made-up losses."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from koss_plugins import KOSS, TimePro
from koss_plugins.tuning import search_space
from koss_plugins.tuning.judging import Origins, default_val_size, noise, pooled, usual_changes
from koss_plugins.tuning.report import trial_table
from koss_plugins.tuning.spaces import LAST_STAGES, defaults, distributions_of, stages
from koss_plugins.tuning.staging import StagedPlan

ORIGINS = Origins(number=8, stride=6, horizon=6)


def run(loss_of, num_samples=12, cls=KOSS):
    space = distributions_of(search_space(cls, n_series=60, optional=LAST_STAGES))
    plan = StagedPlan(space, stages(cls, space), defaults(cls, 60), num_samples, ORIGINS)
    while trial := plan.ask():
        plan.tell(trial, np.broadcast_to(loss_of(trial.config), (8, 8)))
    assert plan.is_over
    return plan


def trials_by_stage(plan):
    return trial_table(plan)[1:].groupby("stage", sort=False).size().to_dict()


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(1, 60), st.sampled_from([KOSS, TimePro]))
def test_a_plan_starts_at_the_defaults_and_repeats_nothing(num_samples, cls):
    rising = iter(2.0 ** np.arange(num_samples))  # so every stage shows an effect
    plan = run(lambda _: next(rising), num_samples, cls)
    assert plan.trials[0].config.items() <= defaults(cls, 60).items()
    assert len({tuple(trial.config.values()) for trial in plan.trials}) == num_samples
    searched = list(trials_by_stage(plan))
    assert searched == stages(cls, searched)


def test_a_stage_without_effect_passes_its_trials_on():
    def by_rate(config):
        return 1 + abs(np.log(config["learning_rate"] / 0.02))

    idle, busy = trials_by_stage(run(lambda _: 1.0, 24)), trials_by_stage(run(by_rate, 24))
    assert sum(idle.values()) < 23 == sum(busy.values())
    assert busy["omega_cutoff"] == idle["omega_cutoff"] == 2
    assert busy["learning_rate"] > 3 * idle["learning_rate"]
    assert run(by_rate, 24).best.config["learning_rate"] == pytest.approx(0.02, rel=0.1)


def test_twelve_trials_reach_every_stage_and_combine_their_gains():
    def loss_of(config):
        return 0.8 ** ((config["omega_cutoff"] < 0.2) + (config["input_size"] == 512))

    plan = run(loss_of)
    assert len(trials_by_stage(plan)) == 6
    assert plan.best.loss == pytest.approx(0.64)


def test_a_stage_waits_for_the_one_before():
    space = distributions_of(search_space(KOSS))
    plan = StagedPlan(space, list(space), defaults(KOSS, 1), 5, ORIGINS)
    baseline, first = plan.ask(), plan.ask()
    plan.tell(first, np.ones((8, 8)))
    assert plan.ask() is None
    plan.tell(baseline, None, "no memory")
    assert plan.ask().start is first
    assert trial_table(plan)["status"].tolist() == ["failed", "finished"]


def test_chance_seldom_displaces_the_default():
    """Series and dates each have their own luck, of a tenth of the loss, in every trial."""
    random = np.random.default_rng(0)

    def by_chance(_):
        return 1 + 0.1 * (random.normal(size=(8, 1)) + random.normal(size=8))

    plans = [run(by_chance) for _ in range(40)]
    assert sum(plan.best is plan.trials[0] for plan in plans) >= 30
    assert sum(min(t.loss for t in plan.trials) == plan.trials[0].loss for plan in plans) <= 10


def test_the_noise_grows_as_the_evidence_shrinks():
    start = np.ones((1, 8))
    steady, erratic = start - 0.1, start - 0.8 * np.eye(1, 8)
    assert noise(start, steady, ORIGINS) < 0.1 < noise(start, erratic, ORIGINS)
    overlapping = ORIGINS._replace(stride=1)
    assert noise(start, erratic, overlapping) > 1.5 * noise(start, erratic, ORIGINS)
    assert noise(start[:, :1], steady[:, :1], Origins(1, 1, 6)) > 0.1


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 100), st.integers(2, 200), st.integers(1, 5000))
def test_the_default_validation_has_several_origins(horizon, horizons, series):
    length = horizon * horizons + 6
    val_size = default_val_size(length, horizon)
    origins = Origins.within(val_size, horizon, series)
    assert origins.span <= val_size <= length / 2
    assert 4 <= origins.number <= 64


def test_pooling_keeps_the_weighted_mean():
    random = np.random.default_rng(0)
    losses, weights = random.random((100, 4)), random.integers(0, 3, (100, 4))
    found = pooled(np.where(weights > 0, losses, np.nan), weights)
    assert found.shape == (32, 4)
    assert found.mean() == pytest.approx(np.average(losses, weights=weights))
    with pytest.raises(ValueError, match="no observed value"):
        pooled(losses, 0 * weights)


def test_a_series_without_changes_takes_the_others_unit():
    assert usual_changes([[0, 2, np.nan, 0], [5, 5], [], [0, 4]]).tolist() == [2, 3, 3, 4]
    assert usual_changes([[5, 5]]).tolist() == [1]
