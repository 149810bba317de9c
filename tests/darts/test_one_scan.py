"""Without a lookback, historical forecasts scan each series once for all their origins."""

import numpy as np
import pytest
from darts.explainability import ShapExplainer
from darts.utils.likelihood_models import QuantileRegression

from koss_plugins import KOSSModel, TimeProModel
from tests.darts.helpers import backtest, model, stacked, waves
from tests.signals import H

STEPS, HELD_OUT = 120, 20
ENCODERS = {"add_encoders": {"cyclic": {"future": ["hour"], "past": ["dayofweek"]}}}
CASES = {
    "KOSS": (KOSSModel, {"likelihood": QuantileRegression([0.1, 0.5, 0.9])}),
    "KOSS with encoders and a shift": (KOSSModel, {"output_chunk_shift": 2, **ENCODERS}),
    "TimePro": (TimeProModel, {}),
}
COVARIATES = {"past_covariates": waves(seed=1)["a"], "future_covariates": waves(seed=2)["b"]}


@pytest.fixture(scope="module", params=CASES)
def fitted(request):
    cls, settings = CASES[request.param]
    found = model(cls, input_chunk_length=None, max_steps=5, **settings)
    found.fit(waves(90), **COVARIATES)
    found.model.network.window_map.percent.values = (30, 90)
    return found


def options(fitted):
    return COVARIATES | {"predict_likelihood_parameters": fitted.likelihood is not None}


def by_itself(fitted, series, forecast, **options):
    history = series[: series.get_index_at_point(forecast.start_time()) - fitted.output_chunk_shift]
    return fitted.predict(len(forecast), history, **options).values()


@pytest.mark.parametrize("stride", [1, 7])
def test_a_backtest_scans_once_and_equals_each_origin_by_itself(fitted, stride, scanned):
    series, given = waves(STEPS), options(fitted)
    found = backtest(fitted, series, HELD_OUT, stride=stride, **given)
    assert sum(scanned) <= 3 * STEPS
    for forecast in (found[0], found[1], found[-1]):
        alone = by_itself(fitted, series, forecast, **given)
        np.testing.assert_allclose(forecast.values(), alone, atol=1e-4)


def test_series_of_many_lengths_are_forecast_alike_in_small_batches(fitted):
    many = [waves(STEPS), waves(STEPS, seed=4)[30:], waves(70, seed=5), waves(STEPS, seed=6)]
    given = {k: x if isinstance(x, bool) else [x] * 4 for k, x in options(fitted).items()}
    settings = {"retrain": False, "last_points_only": False, "forecast_horizon": H}
    settings |= {"start": -12, "start_format": "position"}
    found = fitted.historical_forecasts(many, predict_kwargs={"batch_size": 5}, **settings, **given)
    for series, together in zip(many, found, strict=True):
        alone = fitted.historical_forecasts(series, **settings, **options(fitted))
        np.testing.assert_allclose(stacked(together), stacked(alone), atol=1e-4)


def test_no_later_value_changes_a_forecast(fitted):
    series = waves(STEPS)
    changed = series[:109].append(series[109:] - 1e4)
    found, expected = (backtest(fitted, x, HELD_OUT, **options(fitted)) for x in (changed, series))
    np.testing.assert_array_equal(stacked(found[:10]), stacked(expected[:10]))
    assert not np.allclose(found[10].values(), expected[10].values())


def test_forecasts_that_are_fed_back_read_all_the_history():
    series = waves(STEPS)
    fitted = model(KOSSModel, input_chunk_length=None, max_steps=0).fit(series)
    first = fitted.predict(H)
    found = fitted.predict(2 * H)
    expected = first.append(fitted.predict(H, series.append(first)))
    np.testing.assert_allclose(found.values(), expected.values(), atol=1e-4)
    for forecast in backtest(fitted, series, HELD_OUT, forecast_horizon=2 * H, stride=4):
        alone = by_itself(fitted, series, forecast)
        np.testing.assert_allclose(forecast.values(), alone, atol=1e-4)


def test_shap_asks_for_a_window():
    fitted = model(KOSSModel, input_chunk_length=None, max_steps=0).fit(waves(STEPS))
    with pytest.raises(ValueError, match="give the model an input_chunk_length"):
        ShapExplainer(fitted, background_series=waves(STEPS))


def test_samples_share_one_scan(scanned):
    likelihood = QuantileRegression([0.1, 0.5, 0.9])
    fitted = model(KOSSModel, input_chunk_length=None, max_steps=0, likelihood=likelihood)
    fitted.fit(waves(STEPS))
    scanned.clear()
    found = fitted.predict(H, num_samples=500)
    assert sum(scanned) == 3 * STEPS
    median = fitted.predict(H, predict_likelihood_parameters=True).values()[:, 1::3]
    np.testing.assert_allclose(found.median().values(), median, atol=0.05)
