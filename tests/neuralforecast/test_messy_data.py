"""Data as it really comes: a right forecast, or an error that names the cause."""

import numpy as np
import pytest
from neuralforecast import NeuralForecast
from neuralforecast.losses.pytorch import DistributionLoss
from neuralforecast.models import NLinear
from neuralforecast.tsdataset import TimeSeriesDataset
from neuralforecast.utils import PredictionIntervals

from koss_plugins import prepare_frame
from koss_plugins.insight import describe, horizon_errors
from koss_plugins.networks import DivergenceError
from tests.neuralforecast.helpers import QUIET, backtest, fit, long_frame, mae, model, panel
from tests.signals import H


def with_gaps(frame, filler):
    hidden = (frame["ds"] % 50 >= 44) | ((frame["unique_id"] == 1) & (frame["ds"] < 100))
    frame = frame.assign(x=frame["y"].shift(-1, fill_value=0.0), available_mask=1.0 - hidden)
    frame.loc[hidden, ["y", "x"]] = filler
    return frame


@pytest.mark.parametrize("settings", [{}, {"scaler_type": "revin"}, {"loss": "Normal"}], ids=str)
def test_what_lies_under_the_mask_changes_nothing(cls, settings):
    forecasts = []
    for filler in (0.0, 1e30, np.nan, np.inf):
        loss = {"loss": DistributionLoss("Normal")} if "loss" in settings else {}
        frame = with_gaps(panel(), filler)
        forecaster = fit(frame, cls, hist_exog_list=["x"], max_steps=5, **settings | loss)
        forecasts.append(forecaster.predict()["forecast"])
    assert forecasts[0].notna().all()
    assert all(forecast.equals(forecasts[0]) for forecast in forecasts)


@pytest.mark.parametrize("lookback", [None, 48])
@pytest.mark.parametrize("scaler", [None, "standard"])
def test_a_blank_price_on_a_masked_row_is_not_taken_for_0(lookback, scaler):
    random = np.random.default_rng(0)
    price, deal = random.uniform(9, 11, (1, 300)), random.random((1, 300)) < 0.3
    y = 100 - 5 * price + 10 * deal + 0.1 * random.normal(size=(1, 300))
    frame = long_frame(y=y, price=price, deal=1.0 * deal, available_mask=np.ones((1, 300)))
    frame.loc[296, ["y", "price", "deal", "available_mask"]] = np.nan, np.nan, 0, 0
    settings = {"futr_exog_list": ["price", "deal"], "input_size": lookback, "max_steps": 0}
    forecaster = NeuralForecast([model(**settings)], freq=1, local_scaler_type=scaler)
    found = forecaster.cross_validation(frame, n_windows=1).set_index("ds")["forecast"]
    assert 44 < found[296] < 56  # what the prices that were seen give, without a deal


@pytest.mark.parametrize("scaler", ["standard", "robust", "robust-iqr", "minmax", "boxcox"])
def test_a_series_that_the_hosts_scaler_never_saw_is_refused(scaler):
    frame = panel().assign(y=lambda x: x["y"] + 5)
    frame["available_mask"] = 1.0 - ((frame["unique_id"] == 1) & (frame["ds"] < 285))
    forecaster = NeuralForecast([model(max_steps=0)], freq=1, local_scaler_type=scaler)
    with pytest.raises(ValueError, match=r"position 1 .* no observation .* local_scaler_type"):
        forecaster.cross_validation(frame, n_windows=4, step_size=H)


def test_a_model_by_itself_refuses_a_nan_that_is_not_masked():
    frame = panel()
    dataset = TimeSeriesDataset.from_df(frame.assign(y=frame["y"].where(frame["ds"] != 200)))[0]
    for call in (model().fit, model().predict):
        with pytest.raises(ValueError, match=r"nan in row 200 .* available_mask=0"):
            call(dataset)


def test_gaps_are_bridged(cls):
    result = backtest(with_gaps(panel(), np.nan), cls, max_steps=100).dropna(subset="y")
    assert mae(result) < 0.11  # 0.08 is the noise


def test_a_series_that_is_wholly_missing_from_some_windows_spoils_no_interval(cls):
    loss = DistributionLoss("Normal", return_params=True)
    forecast = fit(with_gaps(panel(), np.nan), cls, loss=loss, max_steps=80).predict()
    assert forecast["forecast-scale"].between(0.05, 0.4).all()


def test_a_prepared_frame_suits_the_hosts_scalers_and_built_in_models(cls):
    gappy = with_gaps(panel(), np.nan).dropna().query("ds < 290")[["unique_id", "ds", "y"]]

    def forecast(models, scaler, **options):
        forecaster = NeuralForecast(models, freq=1, local_scaler_type=scaler)
        forecaster.fit(prepare_frame(gappy.assign(y=gappy["y"] + 5), 1, **options))
        return forecaster.predict().merge(panel(noise=0).assign(y=lambda x: x["y"] + 5))

    for scaler in ("standard", "robust", "boxcox"):
        assert mae(forecast([model(cls, max_steps=2)], scaler)) < 0.1
    # torch 2.16 refuses the host's default schedule.
    both = [model(cls), NLinear(H, 12, max_steps=2, num_lr_decays=1, **QUIET)]
    found = forecast(both, "boxcox", fill={"y": "previous"})
    assert mae(found) < 0.12
    assert found["NLinear"].notna().all()


@pytest.mark.parametrize("fill", [{}, {"y": "previous"}], ids=["NaN", "filled"])
def test_a_missing_target_is_never_scored(cls, fill):
    frame = panel(steps=400)
    gappy = prepare_frame(frame[np.random.default_rng(0).random(1200) > 0.3], 1, fill=fill)
    forecaster = NeuralForecast([model(cls, max_steps=0, input_size=120)], freq=1)
    forecaster.fit(gappy, prediction_intervals=PredictionIntervals(n_windows=20))
    found = forecaster.predict(level=[80])
    width = (found["forecast-hi-80"] - found["forecast-lo-80"]).mean()
    assert width == pytest.approx(2 * 1.28 * 0.1, rel=0.2)
    if not fill:
        result = backtest(gappy, cls, step_size=H, max_steps=0)
        scored = horizon_errors(result)["horizon"]["count"].sum()
        assert scored == gappy.query("ds >= 340")["available_mask"].sum()


def test_a_diverging_fit_stops_with_advice(cls):
    with pytest.raises(DivergenceError, match="Lower learning_rate"):
        fit(panel(), cls, learning_rate=100.0)


def test_integers(cls):
    frame = panel().assign(y=lambda frame: (100 * frame["y"]).astype(int))
    assert mae(backtest(frame, cls)) < 11


def test_the_filter_rejects_spikes():
    clean, random = panel(steps=600), np.random.default_rng(1)
    spikes = random.choice([-5, 0, 5], len(clean), p=[0.015, 0.97, 0.015])
    frame = clean.assign(y=clean["y"] + spikes)
    filters_alone = {"held_out": 120, "max_steps": 100, "window_map": False}

    def error(**settings):
        result = backtest(frame, **filters_alone, **settings)
        return mae(result.drop(columns="y").merge(clean))

    undamaged = mae(backtest(clean, **filters_alone))
    assert error() - undamaged < (error(gain_bounds=(1, 1)) - undamaged) / 2


@pytest.mark.parametrize("scale", [2.0**-30, 2.0**30])
def test_the_units_of_the_data_dont_matter(cls, scale):
    frame = panel()
    scaled = fit(frame.assign(y=frame["y"] * scale), cls).predict()["forecast"] / scale
    np.testing.assert_allclose(scaled, fit(frame, cls).predict()["forecast"], atol=1e-3)


@pytest.mark.parametrize("others_vary", [False, True])
def test_constant_and_all_zero_series(cls, others_vary):
    y = np.array([[0.0], [7.3], [-1e9]]).repeat(100, axis=1)
    y[2] *= 1 + others_vary * np.sin(np.arange(100)) / 2
    forecast = fit(long_frame(y=y), cls).predict()["forecast"].to_numpy().reshape(3, H)
    np.testing.assert_allclose(forecast[:2], y[:2, :H], rtol=1e-5, atol=1e-12)
    assert np.isfinite(forecast).all()


def test_a_history_shorter_than_the_window(cls):
    frame = panel()
    forecast = fit(frame, cls, max_steps=100).predict(frame.query("ds >= 282"))
    truth = panel(steps=300 + H, noise=0).query("ds >= 300")["y"].to_numpy()
    np.testing.assert_allclose(forecast["forecast"], truth, atol=0.45)


def test_ragged_series(cls):
    frame = panel().query("unique_id != 1 or ds >= 200")
    assert mae(backtest(frame, cls, max_steps=60)) < 0.11


@pytest.mark.parametrize("column", ["y", "x"])
@pytest.mark.parametrize("value", [np.inf, -1e20])
def test_inf_is_refused_with_its_place(cls, column, value):
    frame = panel().assign(x=0.5)
    forecaster = fit(frame, cls, hist_exog_list=["x"], max_steps=1)
    frame.loc[300 + 17, column] = value
    message = rf"column '{column}' holds .* in row 17 of the series at position 1"
    with pytest.raises(ValueError, match=message):
        forecaster.predict(frame)
    with pytest.raises(ValueError, match=message):
        fit(frame, cls, hist_exog_list=["x"])


def test_a_discontinued_series_stays_at_its_last_value_and_one_with_none_is_refused(cls):
    frame = panel()
    forecaster = fit(frame, cls, max_steps=1)
    ended = prepare_frame(frame.query("unique_id != 2 or ds < 200"), 1)
    found = forecaster.predict(ended).merge(panel(steps=300 + H, noise=0))
    np.testing.assert_allclose(found.query("unique_id == 2")["forecast"], frame["y"][799], 1e-6)
    assert mae(found.query("unique_id < 2")) < 0.1
    with pytest.raises(ValueError, match=r"position 2 .* no observation before its row 300"):
        forecaster.predict(frame.assign(available_mask=1.0 * (frame["unique_id"] < 2)))


def test_a_spike_is_rejected_although_training_had_none():
    """The two spikes share a phase, so the window must hold more than three cycles."""
    frame = panel(steps=600)
    trained_on_clean_data = fit(frame, input_size=120, max_steps=60)
    spiked = frame.assign(y=frame["y"] + 8 * frame["ds"].isin([570, 594]))
    clean, damaged = (trained_on_clean_data.predict(f)["forecast"] for f in (frame, spiked))
    assert (damaged - clean).abs().max() < 0.1


def test_a_level_shift_is_followed():
    frame = panel(steps=600)
    trained_on_clean_data = fit(frame, max_steps=200)
    shifted = frame.assign(y=frame["y"] + 8 * (frame["ds"] >= 594))
    table = describe(trained_on_clean_data, shifted)["filter"].query("time >= 596")
    assert (table["filtered"] - table["observed"]).abs().max() < 0.5


def test_forecasts_follow_level_shifts_among_spikes():
    random = np.random.default_rng(0)
    level = (6 * random.normal(size=(3, 900)) * (random.random((3, 900)) < 0.01)).cumsum(1)
    spikes = random.choice([-6, 0, 6], (3, 900), p=[0.01, 0.98, 0.01])
    y = level + spikes + 0.1 * random.normal(size=(3, 900))
    forecaster = fit(long_frame(y=y), max_steps=150)
    steps = np.arange(40)
    ends = np.stack([6.0 * (steps >= 35), 6.0 * (steps == 38), 6.0 * (steps == 39)])
    forecast = forecaster.predict(long_frame(y=ends + 0.1 * random.normal(size=(3, 40))))
    np.testing.assert_allclose(forecast.groupby("unique_id")["forecast"].mean(), [6, 0, 0], atol=1)


def test_a_recurring_peak_is_kept():
    y = 8.0 * (np.arange(400) % 12 == 5) + 0.1 * np.random.default_rng(0).normal(size=(3, 400))
    peaks = backtest(long_frame(y=y), max_steps=150).query("y > 4")
    np.testing.assert_allclose(peaks["forecast"], 8, atol=0.5)
