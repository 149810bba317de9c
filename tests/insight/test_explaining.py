"""The parts of a forecast add up to the host's, and recover what was planted."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from darts.utils.likelihood_models import QuantileRegression
from neuralforecast import NeuralForecast
from neuralforecast.losses.pytorch import MQLoss

from koss_plugins import KOSS, KOSSModel, TimePro
from koss_plugins.insight import explain
from tests.darts import helpers as in_darts
from tests.deploy import cases
from tests.insight.test_tables import NAMES, drawn_text
from tests.neuralforecast.helpers import QUIET, fit, long_frame, panel

DAYS, H, LIFT, SLOPE = 500, 14, 30.0, 0.1
TIMES = pd.date_range("2024-01-01", periods=DAYS + H, tz="Europe/Berlin")
WEEK = np.array([-6.0, -4, -2, 0, 2, 7, 3])[np.arange(DAYS + H) % 7]
RANDOM = np.random.default_rng(0)
PROMOTION = 1.0 * (RANDOM.random((3, DAYS + H)) < 0.15)
PROMOTION[:, [DAYS + 2, DAYS + 9]] = 1
TEMPERATURE = RANDOM.normal(15, 7, (3, DAYS + H))
HEAT = 1.5 * (TEMPERATURE - 15).clip(0)
SALES = 100 + SLOPE * np.arange(DAYS + H) + WEEK + LIFT * PROMOTION + HEAT
SALES += RANDOM.normal(size=SALES.shape)
SALES[1, DAYS - 20] += 150


def assert_adds_up(parts):
    total = parts.drop(columns=["series", "time", "forecast"]).sum(axis=1)
    np.testing.assert_allclose(total, parts["forecast"], rtol=1e-12, atol=1e-12)


@pytest.fixture(scope="module", params=[KOSS, TimePro])
def shop(request):
    frame = long_frame(y=SALES, promotion=PROMOTION, temperature=TEMPERATURE)
    frame = frame.assign(unique_id=np.repeat(NAMES, DAYS + H), ds=TIMES[frame["ds"]])
    settings = {"futr_exog_list": ["promotion", "temperature"], "loss": MQLoss(level=[50, 80])}
    forecaster = NeuralForecast([request.param(H, max_steps=20, **settings, **QUIET)], freq="D")
    forecaster.fit(frame[frame["ds"] < TIMES[DAYS]])
    coming = frame[frame["ds"] >= TIMES[DAYS]].sample(frac=1, random_state=0)
    return forecaster, coming, explain(forecaster, futr_df=coming, usual={"temperature": 15})


def by_series(table, column):
    return np.stack([table[table["series"] == name][column].dropna() for name in NAMES])


def test_the_parts_add_up_to_the_hosts_forecast(shop):
    forecaster, coming, insight = shop
    expected, parts = forecaster.predict(futr_df=coming), insight["parts"]
    assert_adds_up(parts)
    assert parts["series"].tolist() == expected["unique_id"].tolist()
    assert parts["time"].tolist() == expected["ds"].tolist()
    np.testing.assert_allclose(parts["forecast"], expected.filter(like="median").iloc[:, 0], 1e-5)
    fan = insight["fan"].dropna(subset="forecast")
    np.testing.assert_allclose(fan[["q0.1", "q0.9"]], expected.filter(like="-80"), 1e-5)


def test_the_parts_recover_what_was_planted(shop):
    parts = shop[2]["parts"]
    planted = {
        "effect of promotion": (LIFT * PROMOTION[:, DAYS:], 1.5),
        "effect of temperature": (HEAT[:, DAYS:], 1.5),
        "season of 7": (WEEK[DAYS:], 1),
        "level": (100 + SLOPE * (DAYS - 1), 2),
        "trend": (SLOPE * np.arange(1, 1 + H), 1),
        "other": (0, 1),
    }
    for name, (truth, tolerance) in planted.items():
        assert np.abs(by_series(parts, name) - truth).max() < tolerance, name


def test_the_plots_show_the_parts_the_intervals_and_the_spike(shop):
    insight = shop[2]
    assert {*NAMES, "effect of promotion", "season of 7"} <= drawn_text(insight.plot("parts"))
    figure = insight.plot("fan", series=[NAMES[1]])
    assert {"50%", "80%", NAMES[1]} <= drawn_text(figure)
    (marks,) = (line for line in figure.axes[0].lines if line.get_label() == "distrusted")
    assert marks.get_ydata() == pytest.approx([SALES[1, DAYS - 20]])


def test_it_prints_as_words_and_shows_its_tables_in_a_notebook(shop):
    insight = shop[2]
    text, page = " ".join(str(insight).split()), insight._repr_html_()
    assert f"distrusted 1 of 210 observed values, most of all {NAMES[1]} at 2025-04-25" in text
    assert "effect of promotion" in text
    assert len(text) < 500
    assert page.count("<table") == 2


def test_what_is_missing_is_named(shop):
    forecaster, coming, _ = shop
    with pytest.raises(ValueError, match=r"pass futr_df.*promotion"):
        explain(forecaster)
    with pytest.raises(ValueError, match="each row of make_future_dataframe"):
        explain(forecaster, futr_df=coming[1:])
    with pytest.raises(ValueError, match="usual names 'price'"):
        explain(forecaster, futr_df=coming, usual={"price": 1})


@pytest.mark.parametrize("name", ["KOSS", "TimePro", "KOSSModel", "TimeProModel"])
def test_models_with_every_kind_of_covariate(name):
    fitted, _, expected = cases.case(name)
    coming = {} if "Model" in name else {"futr_df": cases.frame().query("ds >= 300")}
    insight = explain(fitted, **coming)
    assert_adds_up(insight["parts"])
    assert ("effect of dt" in insight["parts"]) == (name != "KOSS")  # there it is the time step
    is_drawn = name in ("TimePro", "KOSSModel")
    tolerance = 0.15 * expected[..., 1].max() if is_drawn else 1e-4
    np.testing.assert_allclose(insight["parts"]["forecast"], expected[..., 0].ravel(), 0, tolerance)
    if is_drawn:
        fan = insight["fan"].dropna(subset="forecast")
        spread = (fan["q0.9"] - fan["q0.1"]) / 2.563
        np.testing.assert_allclose(spread, expected[..., 1].ravel(), rtol=0.15)


def test_a_past_covariate_acts_after_its_delay_in_darts():
    rain = RANDOM.normal(size=403)
    level = in_darts.as_series(50 + 4 * rain[:-3] + 0.1 * RANDOM.normal(size=400), ["river"])
    settings = {"input_chunk_length": None, "max_steps": 0, "output_chunk_shift": 1}
    fitted = in_darts.model(KOSSModel, likelihood=QuantileRegression([0.1, 0.5, 0.9]), **settings)
    fitted.fit(level, past_covariates=in_darts.as_series(rain[3:], ["rain"]))
    parts = explain(fitted, usual={"rain": 0})["parts"]
    expected = fitted.predict(6, predict_likelihood_parameters=True)
    assert parts["time"].tolist() == expected.time_index.tolist()
    np.testing.assert_allclose(parts["forecast"], expected.values()[:, 1], atol=1e-4)
    np.testing.assert_allclose(parts["effect of rain"], [*4 * rain[-2:], 0, 0, 0, 0], atol=0.3)


def test_short_series_of_a_polars_frame_and_a_point_loss():
    frame = pl.from_pandas(panel().query("unique_id == 0 or ds > 297 - unique_id"))
    forecaster = fit(frame, input_size=None, max_steps=0)
    insight = explain(forecaster, frame)
    assert_adds_up(insight["parts"])
    np.testing.assert_allclose(
        insight["parts"]["forecast"], forecaster.predict()["forecast"], 0, 1e-4
    )
    assert list(insight["fan"]) == ["series", "time", "observed", "gain", "forecast"]
    assert "forecast" in drawn_text(insight.plot("fan"))
