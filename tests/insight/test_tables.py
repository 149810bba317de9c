"""The tables show planted structure, under the user's own names and times."""

import io
import itertools

import numpy as np
import pandas as pd
import polars as pl
import pytest
from darts.utils.likelihood_models import QuantileRegression
from matplotlib.text import Text
from neuralforecast import NeuralForecast

from koss_plugins import KOSSModel, TimePro, TimeProModel
from koss_plugins.insight import describe, horizon_errors
from tests.darts import helpers as in_darts
from tests.deploy.cases import case
from tests.neuralforecast.helpers import backtest, fit, long_frame, model, panel
from tests.signals import PERIOD, H, season

NAMES = ["a$b_1", "c$d$e", "_f"]
TIMES = pd.date_range("2024-03-20", periods=400, freq="h", tz="Europe/Berlin")


def drawn_text(figure):
    """What is printed, which would have no dollar signs left if it were taken for a formula."""
    figure.savefig(io.BytesIO())
    texts = (t._preprocess_math(t.get_text()) for t in figure.findobj(Text))
    return {text for text, is_formula in texts if not is_formula}


def spiked():
    y = in_darts.waves(400).values().T
    y[1, 350] += 8
    y[1, 375:380] = np.nan
    return y


@pytest.fixture(scope="module", params=["neuralforecast", "darts"])
def koss(request):
    if request.param == "darts":
        series = in_darts.as_series(spiked(), NAMES)
        return describe(in_darts.model(KOSSModel, max_steps=150).fit(series)), series.time_index
    frame = long_frame(y=np.nan_to_num(spiked()), available_mask=~np.isnan(spiked()) * 1.0)
    frame = frame.assign(unique_id=np.repeat(NAMES, 400), ds=TIMES[frame["ds"]])
    scaled = model(max_steps=150, scaler_type="minmax")
    forecaster = NeuralForecast([scaled], freq="h", local_scaler_type="standard")
    forecaster.fit(frame)
    return describe(forecaster), TIMES


def test_the_filter_table_shows_a_spike_and_a_gap(koss):
    insight, times = koss
    rows = insight["filter"].query("series == 'c$d$e'").reset_index()
    truth = 10 + season(400, 5)
    assert rows["time"].tolist() == times.tolist()
    np.testing.assert_allclose(rows["observed"], spiked()[1], atol=1e-4)
    assert rows.dropna()["gain"].idxmin() == 350
    assert rows["gain"][350] < 0.2
    assert rows["innovation"][350] == pytest.approx(8, abs=1)
    assert (rows["gain"][375:380] == 0).all()
    assert (rows["filtered"] - truth).abs().max() < 0.8


def test_the_filter_plot_marks_the_spike(koss):
    figure = koss[0].plot("filter", series=["c$d$e"])
    (marks,) = (line for line in figure.axes[0].lines if line.get_label() == "distrusted")
    assert max(marks.get_ydata()) == pytest.approx(spiked()[1, 350], abs=1e-4)
    assert set(NAMES) <= drawn_text(koss[0].plot("filter"))


def test_the_spectrum_shows_the_period_and_the_pass_band(koss):
    table = koss[0]["spectrum"]
    assert table["period"][table["power"].idxmax()] == pytest.approx(PERIOD)
    # The one-sided filter: a first difference, through two smoothers with this pole.
    delay, pole = np.exp(-1j * table["frequency"]), 0.1577
    response = (1 - delay) * ((1 - pole) / (1 - pole * delay)) ** 2
    np.testing.assert_allclose(table["pass_band"], response.abs() / table["frequency"], atol=0.002)
    assert "period, in time steps" in drawn_text(koss[0].plot("spectrum"))


@pytest.mark.parametrize("host", ["neuralforecast", "darts"])
def test_timepro_shows_a_driver_and_a_delay(host):
    """The first series repeats itself after 9 steps, and the others follow it after 4."""
    random, driver = np.random.default_rng(0), np.zeros(2004)
    for t in range(9, 2004):
        driver[t] = 0.6 * driver[t - 9] + random.normal()
    y = np.stack([3 * driver[4:], driver[:-4], driver[:-4]]) + 0.1 * random.normal(size=(3, 2000))
    settings = {"lags": [2, 4, 9, 13], "max_steps": 250, "patch_length": 8}
    if host == "darts":
        sizes = {"input_chunk_length": 24, "output_chunk_length": 4}
        fitted = in_darts.model(TimeProModel, **sizes | settings).fit(in_darts.as_series(y, NAMES))
    else:
        frame = long_frame(y=y).assign(unique_id=np.repeat(NAMES, 2000))
        fitted = fit(frame, TimePro, input_size=24, h=4, **settings)
    insight = describe(fitted)

    heard = insight["correlation"].set_index(["series", "source"])["weight"].unstack()
    np.testing.assert_allclose(heard.sum(axis=1), 1, atol=1e-5)
    assert heard.loc[NAMES[1:]].idxmax(axis=1).tolist() == [NAMES[0]] * 2
    own = insight["lag_weights"].query("signal == 'own'").groupby("lag")["weight"].mean()
    assert own.idxmax() == 9
    for name, keys in (("correlation", ["series", "source"]), ("lag_weights", ["series", "lag"])):
        overall, timed = (
            insight[n].groupby(keys)["weight"].mean() for n in (name, f"{name}_over_time")
        )
        np.testing.assert_allclose(overall, timed, atol=1e-5)
        assert set(NAMES) <= drawn_text(insight.plot(name))
    assert set(NAMES) <= drawn_text(insight.plot("correlation_over_time"))
    assert "9" in drawn_text(insight.plot("lag_weights_over_time"))


def test_two_hundred_series_have_a_low_rank_matrix_and_readable_plots():
    forecaster = fit(panel(200, 60), TimePro, max_steps=1, windows_batch_size=2, rank=3)
    insight = describe(forecaster)
    matrix = insight["correlation"]["weight"].to_numpy().reshape(200, 200)
    np.testing.assert_allclose(matrix.sum(1), 1, atol=1e-4)
    last = insight["correlation_over_time"].query("time == 59")["weight"].to_numpy()
    assert np.linalg.matrix_rank(last.reshape(200, 200), tol=1e-5) == 3
    for name in ("correlation", "lag_weights"):
        figure = insight.plot(name)
        figure.savefig(io.BytesIO())
        boxes = [label.get_window_extent() for label in figure.axes[0].get_yticklabels()]
        assert len(boxes) >= 20
        assert not any(a.overlaps(b) for a, b in itertools.pairwise(boxes))
    two = describe(forecaster, series=[7, 3])["correlation"]
    np.testing.assert_allclose(two["weight"], matrix[np.ix_([3, 7], [3, 7])].ravel(), atol=1e-6)
    with pytest.raises(ValueError, match=r"no series \['x'\]"):
        describe(forecaster, series="x")


@pytest.mark.parametrize("name", ["KOSS", "TimePro", "KOSSModel", "TimeProModel"])
def test_models_with_every_kind_of_covariate(name):
    insight = describe(case(name).model)
    if "filter" in insight:
        rows = insight["filter"].dropna()
        assert (rows["filtered"] - rows["observed"]).abs().mean() < 0.1
    else:
        assert insight["correlation"]["weight"].sum() == pytest.approx(3)


def test_error_by_thirds_of_a_cross_validation_frame():
    frame = backtest(panel(), max_steps=1)
    frame = frame.assign(planted=frame["y"] + frame["ds"] - frame["cutoff"], **{"planted-hi-80": 0})
    frame.loc[frame["ds"] == 250, "y"] = np.nan
    for given in (frame.sample(frac=1, random_state=0), pl.from_pandas(frame)):
        insight = horizon_errors(given)
        table = insight["horizon"].query("model == 'planted' and series == 1")
        assert table["third"].tolist() == ["first", "middle", "last"]
        np.testing.assert_allclose(
            table[["mae", "mse"]], [[1.5, 2.5], [3.5, 12.5], [5.5, 30.5]], 1e-5
        )
        assert table["count"].tolist() == [108] * 3
    assert set(insight["horizon"]["model"]) == {"forecast", "planted"}
    assert {"planted", "5.5"} <= drawn_text(insight.plot("horizon"))


def test_error_by_thirds_of_a_darts_backtest():
    series = in_darts.waves()
    ramp = np.arange(1, H + 1, dtype="f4")[:, None]
    forecasts = [series[t : t + H].with_values(series[t : t + H].values() + ramp) for t in (9, 50)]
    one, many = horizon_errors(forecasts, series), horizon_errors([forecasts] * 2, [series] * 2)
    np.testing.assert_allclose(one["horizon"].query("series == 'b'")["mae"], [1.5, 3.5, 5.5], 1e-5)
    assert many["horizon"]["series"].iloc[-1] == "c of series 1"
    with pytest.raises(ValueError, match="last_points_only=False"):
        horizon_errors(series, series)


def test_a_darts_backtest_of_quantiles_is_scored_by_its_median():
    series, likelihood = in_darts.waves(), QuantileRegression([0.1, 0.5, 0.9])
    fitted = in_darts.model(KOSSModel, likelihood=likelihood, max_steps=0).fit(series)
    found = in_darts.backtest(fitted, series, 12, predict_likelihood_parameters=True)
    medians = [x[[f"{name}_q0.500" for name in "abc"]] for x in found]
    insight = horizon_errors(found, series)
    assert insight["horizon"]["mae"].mean() == pytest.approx(in_darts.mae(medians, series))
    assert "mean absolute error by third" in str(insight)
    with pytest.raises(ValueError, match="neither the series' nor their quantiles"):
        horizon_errors([x[list(x.components[:4])] for x in found], series)
