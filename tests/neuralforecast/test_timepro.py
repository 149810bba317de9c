import numpy as np
import pandas as pd
import pytest
import torch
from neuralforecast import NeuralForecast

from koss_plugins import TimePro
from tests.neuralforecast.helpers import QUIET, backtest, fit, long_frame, mae, panel
from tests.signals import H, season


def test_a_driver_explains_its_followers():
    driver = np.random.default_rng(0).normal(size=3000)
    frame = long_frame(y=np.stack([driver, np.roll(driver, 7), np.roll(driver, 24)]))
    static = pd.DataFrame(np.eye(3), columns=list("abc")).assign(unique_id=range(3))
    settings = {"stat_exog_list": list("abc"), "held_out": 300, "max_steps": 800, "input_size": 48}

    def followers_error(**ablation):
        return mae(backtest(frame, TimePro, static, **settings | ablation).query("unique_id > 0"))

    # Alone, a follower is white noise, which no amount of training predicts.
    assert followers_error() < 0.5 * followers_error(variable_branch=False, max_steps=20)


def planted_delays(delays=(7, 24), steps=2000):
    y = np.random.default_rng(0).normal(size=(3, steps))
    for t in range(max(delays), steps):
        y[:, t] += sum(0.45 * y[:, t - delay] for delay in delays)
    return long_frame(y=y)


@pytest.mark.parametrize("delays", [(7, 24), (3, 31)])
def test_automatic_lags_find_planted_delays(delays):
    network = fit(planted_delays(delays), TimePro, input_size=96, max_steps=1).models[0].network
    assert sorted(network.forecaster.lags[:2].tolist()) == list(delays)


def test_lag_weights_find_planted_delays():
    forecaster = fit(planted_delays(), TimePro, input_size=96, lags=30, max_steps=40)
    branch, seen = forecaster.models[0].network.forecaster.blocks[0].time.lagged, []
    branch.register_forward_pre_hook(lambda _, args: seen.append(branch.weights(args[0])))
    forecaster.cross_validation(planted_delays(), n_windows=100, use_fitted=True)
    by_lag = torch.cat(seen).unflatten(-1, (2, 30)).sum(-2).mean((0, 1))
    assert sorted((by_lag.topk(2).indices + 1).tolist()) == [7, 24]


@pytest.mark.parametrize("series", [4, 60])
def test_renaming_series_changes_no_forecast(series):
    frame = panel(series, steps=100)
    forecaster = fit(frame, TimePro, windows_batch_size=4)
    names = np.random.default_rng(0).permutation(series)
    renamed = forecaster.predict(frame.assign(unique_id=names[frame["unique_id"]]))
    expected = forecaster.predict(frame)["forecast"].to_numpy().reshape(series, H)
    found = renamed["forecast"].to_numpy().reshape(series, H)[names]
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("series", [1, 2, 1025])
def test_any_number_of_series(series):
    forecast = fit(panel(series, 80), TimePro, max_steps=3, windows_batch_size=None).predict()
    truth = panel(series, 80 + H, noise=0).query("ds >= 80")["y"].to_numpy()
    assert np.abs(forecast["forecast"] - truth).mean() < 0.1


def test_a_horizon_is_enough_for_any_number_of_series_of_any_lengths(tmp_path):
    frame = panel(5).query("unique_id != 3 or ds >= 250")
    forecaster = NeuralForecast([TimePro(H, max_steps=2, alias="forecast", **QUIET)], freq=1)
    forecaster.fit(frame)
    forecaster.save(str(tmp_path), overwrite=True)
    for fitted in (forecaster, NeuralForecast.load(str(tmp_path))):
        for series in (5, 2, 70):
            found = fitted.predict(panel(series)).merge(panel(series, 300 + H, noise=0))
            assert (len(found), mae(found) < 0.06) == (series * H, True)


def test_automatic_lags_find_the_delay_between_series():
    driver = np.random.default_rng(0).normal(size=1000)
    frame = long_frame(y=np.stack([driver, np.roll(driver, 29)]))
    assert (
        fit(frame, TimePro, input_size=96, max_steps=0).models[0].network.forecaster.lags[0] == 29
    )


def test_untrained_it_believes_a_jump_of_the_whole_panel_sooner_than_one_series_glitch():
    random = np.random.default_rng(0)
    shared = random.normal(size=300).cumsum() * 0.3
    y = 50 + shared + 0.3 * random.normal(size=(12, 300))
    forecaster = fit(long_frame(y=y), TimePro, input_size=None, max_steps=0)
    moves = []
    for struck in (12, 1):
        jump = 4.0 * np.outer(np.arange(12) < struck, np.arange(300) == 299)
        moves.append(forecaster.predict(long_frame(y=y + jump))["forecast"][0] - y[0, -1])
    assert moves[0] > 2  # half of it, at once
    assert moves[1] < moves[0] / 2


def test_a_wrong_n_series_is_refused_with_both_counts():
    with pytest.raises(ValueError, match="n_series is 5, but the data has 3 series"):
        fit(panel(), TimePro, n_series=5)
    with pytest.raises(ValueError, match="n_series is 3, but the data has 2 series"):
        fit(panel(), TimePro, max_steps=1).predict(panel(2))


@pytest.mark.parametrize(
    "settings",
    [
        {"variable_branch": False},
        {"time_branch": False},
        {"fusion": "concat"},
        {"gradient_checkpointing": True},
        {"instance_norm": False},
        {"lags": [1, 12, 36]},
        {"precision": "bf16-mixed"},
        {"scaler_type": "robust"},
    ],
    ids=str,
)
def test_options_keep_the_accuracy(settings):
    frame = panel().assign(y=lambda frame: frame["y"] - 10 * frame["unique_id"])
    assert mae(backtest(frame, TimePro, **settings)) < 0.11


def test_differencing_follows_a_steep_trend_over_a_gap():
    truth = long_frame(y=np.array([[1.0], [-2], [5]]) * np.arange(306) + season(306))
    frame = truth.query("ds < 300")
    forecaster = fit(frame, TimePro, differencing=True)
    future = truth.query("ds >= 300")["y"].to_numpy()
    np.testing.assert_allclose(forecaster.predict()["forecast"], future, atol=0.2)
    gappy = frame.assign(available_mask=(frame["ds"] != 299) * 1.0)
    np.testing.assert_allclose(forecaster.predict(gappy)["forecast"], future, atol=1)


@pytest.mark.parametrize(
    ("name", "value", "allowed"),
    [
        ("n_series", 0, "at least 1"),
        ("lags", "all", "'auto'"),
        ("lags", 0, "from 1 to 1024"),
        ("lags", [], "from 1 to 1024"),
        ("lags", [3, 0], "at least 1"),
        ("lags", [3, 9], "from 1 to input_size=8"),
        ("rank", 0, "from 1 to 1024"),
        ("fusion", "sum", "('outer', 'concat')"),
        ("differencing", "yes", "(True, False)"),
    ],
)
def test_a_bad_argument_is_refused_with_its_name_and_range(name, value, allowed):
    with pytest.raises(ValueError, match=f"^{name}") as error:
        TimePro(**{"h": 4, "input_size": 8, "n_series": 2, name: value})
    assert allowed in str(error.value)
