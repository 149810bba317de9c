"""KOSS at its defaults: no lookback, a pretrained start, and a fit that does no harm."""

import numpy as np
import pytest
import torch
from neuralforecast import NeuralForecast
from neuralforecast.losses.pytorch import MSE, RMSE, DistributionLoss, MQLoss
from neuralforecast.utils import AirPassengersDF

from koss_plugins import KOSS
from koss_plugins.training import Fit
from tests.neuralforecast.helpers import LEARNING, backtest, fit, long_frame, mae, panel
from tests.signals import NOISE_FLOOR, H, rectified, season

DEFAULTS = {"input_size": None, "max_steps": None, "windows_batch_size": 256, "window_map": True}
UNTRAINED = DEFAULTS | {"max_steps": 0}


def network(forecaster):
    return forecaster.models[0].network


@pytest.mark.parametrize("steps", [0, None])
def test_a_horizon_is_enough_to_beat_seasonal_naive_by_half(steps):
    y = AirPassengersDF["y"].to_numpy()
    found = backtest(long_frame(y=y[None]), h=12, held_out=36, **DEFAULTS | {"max_steps": steps})
    assert mae(found) < 0.6 * np.abs(y[found["ds"]] - y[found["ds"] - 12]).mean()


def test_series_of_one_value_or_a_few_need_no_option():
    frame = panel(4, steps=60)
    frame = frame[frame["ds"] >= np.array([0, 46, 57, 59])[frame["unique_id"]]]
    found = fit(frame, loss=MQLoss(level=[80]), **DEFAULTS).predict().merge(panel(4, 66, noise=0))
    assert (found["forecast-median"] - found["y"]).abs().max() < 3.5
    assert (found["forecast-hi-80"] - found["forecast-lo-80"]).min() > 0.1


@pytest.mark.parametrize(("lookback", "oldest"), [(30, 30), (2048, 2048)])
def test_the_lookback_is_honoured_exactly(lookback, oldest):
    frame = panel(1, steps=2100)
    forecaster = fit(frame, **UNTRAINED | {"input_size": lookback})
    before, inside, outside = (
        forecaster.predict(frame.assign(y=frame["y"] + 0.3 * (frame["ds"] == 2100 - age)))
        for age in (0, oldest, oldest + 1)
    )
    assert outside.equals(before)
    assert not inside.equals(before)


@pytest.mark.parametrize("periods", [(), (7,), (12,), (17,), (24, 168), (7, 365)], ids=str)
def test_periods_are_found_under_trend_noise_and_gaps(periods):
    random, t = np.random.default_rng(0), np.arange(1400)
    y = 0.01 * t + random.normal(size=(6, 1400))
    for period in periods:
        y += 1.5 * random.normal(size=(6, period))[:, t % period]
    frame = long_frame(y=y, available_mask=1.0 * (random.random(y.shape) > 0.1))
    assert network(fit(frame, **UNTRAINED)).periods.values == periods


def test_given_periods_stand_and_each_fit_looks_afresh():
    assert network(fit(panel(), periods=[24, 5], max_steps=0)).periods.values == (5, 24)
    forecaster = fit(panel(), max_steps=2)
    forecaster.fit(
        long_frame(y=np.random.default_rng(0).normal(size=(3, 7))[:, np.arange(300) % 7])
    )
    assert network(forecaster).periods.values == (7,)


@pytest.mark.parametrize("effect", ["adds", "multiplies"])
def test_a_promotion_is_learned_from_little_data_without_training(effect):
    random = np.random.default_rng(0)
    promoted, level = random.random((6, 120)) < 0.1, np.geomspace(10, 1000, 6)[:, None]
    truth = level + 400 * promoted if effect == "adds" else level * (1 + 2 * promoted)
    y = truth + 0.05 * level * random.normal(size=truth.shape)
    frame = long_frame(y=y, promoted=1.0 * promoted)
    found = backtest(frame, held_out=40, futr_exog_list=["promoted"], **UNTRAINED)
    error = found["forecast"] / truth[found["unique_id"], found["ds"]] - 1
    assert error[promoted[found["unique_id"], found["ds"]]].abs().mean() < 0.05
    assert error.abs().mean() < 0.03


@pytest.mark.parametrize("strength", [0, 30])
def test_covariates_that_move_together_or_hardly_ever_give_finite_forecasts(strength):
    random = np.random.default_rng(0)
    price = np.geomspace(1, 1e4, 64)[:, None] * (1 + (random.random((64, 600)) < 0.003).cumsum(1))
    frame = long_frame(y=random.poisson(2, price.shape), price=price, again=2 * price)
    forecaster = fit(frame.query("ds < 594"), futr_exog_list=["price", "again"], **UNTRAINED)
    network(forecaster).drivers.regression.strength.fill_(strength)
    assert forecaster.predict(futr_df=frame.query("ds >= 594"))["forecast"].between(0, 6).all()


def test_each_series_gets_its_own_coefficient_whatever_one_wild_value_says():
    random = np.random.default_rng(0)
    x = random.normal(size=(4, 400))
    truth = np.array([[2.0], [-2], [0], [1]]) * x
    y = truth + 0.1 * random.normal(size=x.shape)
    y[0, 150] = 1e5
    found = backtest(long_frame(y=y, x=x), futr_exog_list=["x"], **UNTRAINED)
    assert mae(found) < 0.3  # one coefficient for all gives 1


@pytest.mark.parametrize(
    ("series", "loss"),
    [(1, MQLoss(level=[80])), (8, DistributionLoss("Normal", level=[80]))],
    ids=["quantiles", "normal"],
)
def test_intervals_hold_their_level_on_little_data(series, loss):
    def coverage(seed):
        y = 100 + 15 * season(600) + 5 * np.random.default_rng(seed).normal(size=(series, 600))
        found = backtest(long_frame(y=y), held_out=360, step_size=H, loss=loss, **DEFAULTS)
        return found["y"].between(found["forecast-lo-80"], found["forecast-hi-80"]).mean()

    # One short series leaves much to chance.
    assert np.mean([coverage(seed) for seed in range(max(1, 3 // series))]) == pytest.approx(
        0.8, abs=0.05
    )


def test_a_fit_that_learns_its_data_by_heart_widens_its_intervals(monkeypatch):
    monkeypatch.setattr(Fit, "_best_share", lambda *_: 1.0)
    y = 10 + np.random.default_rng(0).normal(size=(1, 420))
    settings = DEFAULTS | {
        "h": 12,
        "max_steps": 100,
        "window_map": False,
        "loss": MQLoss(level=[80]),
    }
    found = backtest(long_frame(y=y), held_out=300, step_size=12, **settings)
    assert found["y"].between(found["forecast-lo-80"], found["forecast-hi-80"]).mean() > 0.65


@pytest.mark.parametrize("loss", [RMSE, lambda: DistributionLoss("Normal")], ids=["RMSE", "Normal"])
@pytest.mark.parametrize("pattern", [[0], [3, 9, 4, 4, 0]], ids=["zeros", "periodic"])
def test_data_without_noise_is_continued(loss, pattern):
    y = np.resize(pattern, (1, 100 + H)) * 1.0
    found = fit(long_frame(y=y[:, :100]), loss=loss(), **DEFAULTS | {"max_steps": 20}).predict()
    np.testing.assert_allclose(found["forecast"], y[0, 100:], atol=0.1)


def test_a_poisson_rate_may_be_far_below_one():
    y = np.random.default_rng(0).poisson(0.1, (20, 300))
    found = fit(long_frame(y=y), loss=DistributionLoss("Poisson"), **UNTRAINED).predict()
    assert found["forecast"].mean() == pytest.approx(0.1, abs=0.05)


def test_the_loss_decides_between_the_median_and_the_mean():
    frame = long_frame(y=np.random.default_rng(0).lognormal(0, 1, (20, 400)))
    assert fit(frame, **DEFAULTS).predict()["forecast"].mean() == pytest.approx(1, abs=0.2)
    mean = fit(frame, loss=MSE(), **DEFAULTS).predict()["forecast"].mean()
    assert mean == pytest.approx(np.exp(0.5), abs=0.2)


def test_what_was_never_negative_stays_so_unless_a_scaler_made_it_so():
    counts = np.random.default_rng(0).poisson(0.5 * (1 + season(200)), (5, 200))
    found = fit(long_frame(y=counts), loss=MQLoss(level=[90]), **UNTRAINED).predict()
    assert found.filter(like="forecast").min(axis=None) == 0
    falling = long_frame(y=np.linspace(1, 0, 100)[None])
    assert fit(falling, **UNTRAINED).predict()["forecast"].max() < 0


@pytest.mark.parametrize("steps", [70, None])
def test_training_that_does_harm_is_undone(steps):
    """The rule that the training part teaches is reversed in the newest values."""
    y, x = rectified(series=40)
    frame = long_frame(y=y * np.where(np.arange(300) < 270, 1, -1), x=x)
    start, fitted = (fit(frame, **LEARNING | {"max_steps": n}) for n in (0, steps))
    future = start.make_future_dataframe().assign(x=1.0)
    assert fitted.predict(futr_df=future).equals(start.predict(futr_df=future))
    # A default fit ends there, and given steps are all taken.
    model = fitted.models[0]
    assert len(model.train_trajectories) == (steps or -(-model.max_steps // 2))


def test_the_newest_values_reach_the_model_after_the_check(monkeypatch):
    newest, take_step = [], Fit.take_step

    def watched(self, batch):
        step = take_step(self, batch)
        newest.append(float(step.draw.target.max()))
        return step

    monkeypatch.setattr(Fit, "take_step", watched)
    fit(long_frame(y=np.arange(100.0)[None]), max_steps=10)
    assert (max(newest[:5]), max(newest[5:])) == (89, 99)


def test_the_length_of_a_default_fit_follows_the_data():
    recipe = KOSS(h=1).recipe
    assert recipe.steps_for(100) < recipe.steps_for(10**5) < recipe.steps_for(10**9) <= 500


def test_optimizer_kwargs_reach_the_default_optimizer(cls):
    used = []

    class Watched(cls):
        def on_train_start(self):
            used.extend(self.trainer.optimizers)

    fit(panel(), Watched, max_steps=1, optimizer_kwargs={"betas": (0.5, 0.6)})
    assert isinstance(used[0], torch.optim.AdamW)
    assert used[0].param_groups[0]["betas"] == (0.5, 0.6)


def test_a_list_of_files_trains_as_a_frame_does(tmp_path):
    frame = panel()
    frame.to_parquet(tmp_path, partition_cols=["unique_id"])
    forecaster = NeuralForecast([fit(frame, max_steps=0, input_size=None).models[0]], freq=1)
    forecaster.fit(sorted(map(str, tmp_path.iterdir())))
    assert mae(forecaster.predict(frame).merge(panel(steps=306, noise=0))) < NOISE_FLOOR
