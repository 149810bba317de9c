"""What planners and engineers bring, with both models at their defaults."""

import signal

import numpy as np
import pytest
from darts.utils.likelihood_models import GaussianLikelihood
from neuralforecast.losses.pytorch import MSE, DistributionLoss, IQLoss, MQLoss
from pytorch_lightning import Callback

from koss_plugins import KOSS, KOSSModel, TimePro, TimeProModel
from tests.darts import helpers as in_darts
from tests.neuralforecast.helpers import backtest, fit, long_frame, mae
from tests.signals import H

DEFAULTS = {"max_steps": None, "windows_batch_size": None, "window_map": True}
UNTRAINED = {"max_steps": 0, "input_size": None}
each_model = pytest.mark.parametrize("cls", [KOSS, TimePro])


def random():
    return np.random.default_rng(0)


def forecasts(forecaster, y=None, **options):
    found = forecaster.predict(None if y is None else long_frame(y=y), **options)
    return found.filter(like="forecast").to_numpy().reshape(-1, H, found.shape[1] - 2)


def meters():
    return 900 + (random().exponential(3, (3, 200)) * (random().random((3, 200)) < 0.4)).cumsum(1)


@each_model
@pytest.mark.parametrize(
    "loss", [MQLoss(level=[90]), DistributionLoss("Normal"), IQLoss()], ids=["MQ", "Normal", "IQ"]
)
def test_sales_stay_at_0_or_above_and_a_meter_doesnt_fall(cls, loss):
    sales, readings = random().poisson(0.4, (3, 200)), meters()
    levels = {} if isinstance(loss, MQLoss) else {"level": [90]}
    least = forecasts(fit(long_frame(y=sales), cls, loss=loss, **UNTRAINED), **levels).min()
    assert least == 0 or (least > 0 and isinstance(loss, IQLoss))  # its own layers are untrained
    found = forecasts(fit(long_frame(y=readings), cls, loss=loss, **UNTRAINED), **levels)
    assert (found[:, 0] >= readings[:, -1:].astype("f4")).all()
    assert (np.diff(found, axis=1) >= 0).all()
    assert (found[:, -1].max(-1) > readings[:, -1] + 3).all()


@pytest.mark.parametrize("cls", [KOSSModel, TimeProModel])
def test_darts_samples_keep_the_bounds(cls):
    def samples(y, **settings):
        model = in_darts.model(cls, max_steps=0, likelihood=GaussianLikelihood(), **settings)
        return model.fit(in_darts.as_series(y)).predict(H, num_samples=200).all_values()

    sales = random().poisson(0.4, (3, 200))
    assert samples(sales).min() == 0
    assert samples(sales, bounds=None).min() < -0.5
    assert (np.diff(samples(meters()), axis=0) >= 0).all()


def test_one_return_lifts_the_floor_of_its_own_series_alone():
    y = random().poisson(0.4, (40, 400))
    y[0, 390] = -1
    found = forecasts(fit(long_frame(y=y), loss=MQLoss(level=[95]), **UNTRAINED))
    assert found[1:].min() == 0
    crossing = 0.2 * np.arange(100.0, -5, -1)[None]
    assert forecasts(fit(long_frame(y=crossing[:, :90]), **UNTRAINED), crossing).max() < -0.8


def test_a_mild_spell_puts_no_floor_under_temperatures():
    y = 6 * np.cos(np.arange(700) * 2 * np.pi / 100 + np.arange(3)[:, None]) + 3
    falling = y[:1, 498:532]
    assert falling.min() > 0
    assert forecasts(fit(long_frame(y=y), max_steps=0), falling).min() < -0.5


@pytest.mark.parametrize(
    ("bounds", "least", "most"),
    [((1, 2.5), 1, 2.5), ((None, 2.5), None, 2.5), ((2, None), 2, None)],
)
def test_given_bounds_stand(bounds, least, most):
    y = random().normal(2, 2, (2, 100))
    found = forecasts(fit(long_frame(y=y), loss=MQLoss(level=[90]), bounds=bounds, max_steps=2))
    assert found.min() == least if least else found.min() < 0
    assert found.max() == most if most else found.max() > 4


def test_a_meter_can_be_named_as_one_and_other_bounds_are_refused():
    y = meters()
    y[:, 100] -= 50
    assert (
        forecasts(fit(long_frame(y=y), bounds="increasing", **UNTRAINED))[:, 0, 0]
        >= y[:, -1] - 1e-3
    ).all()
    for bounds in ("positive", (2, 1), (0,), ("0", None)):
        with pytest.raises(ValueError, match=r"^bounds"):
            KOSS(h=1, bounds=bounds)


@each_model
def test_the_mean_of_sparse_demand_after_a_window_of_zeros(cls):
    y = 20.0 * (random().random((30, 400)) < 0.04)
    forecaster = fit(long_frame(y=y), cls, loss=MSE(), input_size=24)
    assert forecasts(forecaster, 0 * y).mean() == pytest.approx(0.8, abs=0.2)


def test_an_interval_after_a_flat_window_is_as_wide_as_what_followed_such_windows():
    y = 20.0 * (random().random((30, 400)) < 0.04)
    forecaster = fit(
        long_frame(y=y), loss=MQLoss(quantiles=[0.5, 0.99]), input_size=24, max_steps=0
    )
    median, top = forecasts(forecaster, 0 * y).mean((0, 1))
    assert median == 0
    assert 10 < top < 40  # a sale is 20, and the fit's one factor for the spread applies here too


@each_model
def test_a_plant_that_restarts_follows_its_covariate(cls):
    is_on = 1.0 * ((np.arange(600) + 37 * np.arange(4)[:, None]) % 150 < 70)
    frame = long_frame(y=is_on * random().normal(50, 3, is_on.shape), is_on=is_on)
    found = backtest(frame, cls, held_out=150, futr_exog_list=["is_on"], max_steps=0)
    restarts = is_on[found["unique_id"], found["ds"]] > is_on[found["unique_id"], found["cutoff"]]
    assert found["forecast"][restarts].mean() == pytest.approx(50, rel=0.1)


@each_model
@pytest.mark.parametrize("age", [1, 3])
def test_one_wild_value_is_not_carried_forward(cls, age):
    y = random().poisson([[0.1], [0.1], [6]], (3, 200)) * 1.0
    forecaster = fit(long_frame(y=y), cls, loss=MQLoss(level=[80]), **UNTRAINED)
    for struck in (1, 2):
        wild = y.copy()
        wild[struck, -age] = 5e4
        median, low, high = forecasts(forecaster, wild).mean(1).T
        np.testing.assert_allclose(median, [0, 0, 6], atol=1.5)
        assert high.max() < 20
        assert high[2] - low[2] > 3


@each_model
def test_a_new_item_with_one_week_of_history_beats_seasonal_naive(cls):
    week = np.array([1, 0.9, 1, 1.2, 1.7, 2, 0])[np.arange(330) % 7]
    y = random().poisson(np.linspace(15, 50, 8)[:, None] * week)
    forecaster = fit(long_frame(y=y[:, :260]), cls, input_size=56, **DEFAULTS)
    ours, naive = [], []
    for end in range(260, 320, 5):
        history, truth = y[:, end - 7 : end], y[:, end : end + H]
        ours.append(forecasts(forecaster, history)[..., 0] - truth)
        naive.append(history[:, :H] - truth)
    assert np.abs(ours).mean() < np.abs(naive).mean()


@each_model
def test_simulated_paths_have_the_spread_of_the_quantiles(cls):
    frame = long_frame(y=random().normal(50, 5, (3, 400)))
    paths = fit(frame, cls, loss=MQLoss(), **UNTRAINED).simulate(n_paths=400, seed=0)["forecast"]
    assert paths.quantile(0.85) - paths.quantile(0.15) == pytest.approx(2 * 1.036 * 5, rel=0.12)


def test_the_window_map_learns_what_the_filters_cant_and_is_dropped_where_it_adds_nothing():
    y = np.full((3, 900), [[0.2], [0.3], [0.7]])
    for t in range(1, 900):
        y[:, t] = 3.9 * y[:, t - 1] * (1 - y[:, t - 1])
    settings = {"h": 1, "input_size": 24, "max_steps": 60, "learning_rate": 1e-6}
    errors = [mae(backtest(long_frame(y=y), window_map=x, **settings)) for x in (True, False)]
    assert errors[0] < 0.7 * errors[1]
    walks = fit(long_frame(y=random().normal(size=(3, 900)).cumsum(1)), **DEFAULTS)
    assert walks.models[0].network.window_map.percent.values[0] <= 30


@pytest.mark.parametrize("cls", [KOSSModel, TimeProModel])
def test_after_an_interrupted_darts_fit_the_model_forecasts_and_saves(cls, tmp_path):
    class Interrupt(Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 3:
                raise KeyboardInterrupt

    series, model = in_darts.waves(), in_darts.model(cls, {"callbacks": [Interrupt()]})
    handler = signal.getsignal(signal.SIGINT)  # Lightning leaves the signal ignored
    with pytest.raises((SystemExit, KeyboardInterrupt)):
        model.fit(series[:-H])
    signal.signal(signal.SIGINT, handler)
    assert in_darts.mae(model.predict(H), series) < 0.15
    model.save(str(tmp_path / "model.pt"), clean=True)
