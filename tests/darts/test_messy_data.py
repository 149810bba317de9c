"""Data as it really comes: a right forecast, or an error that names the cause."""

import numpy as np
import pandas as pd
import pytest
from darts import TimeSeries
from darts.utils.likelihood_models import GaussianLikelihood

from koss_plugins import KOSSModel
from koss_plugins.networks import DivergenceError
from tests.darts.helpers import (
    LEARNING,
    as_series,
    backtest,
    learning_error,
    mae,
    model,
    rectified_series,
    stacked,
    waves,
)
from tests.signals import INPUT_SIZE, LEARNED, NOISE_FLOOR, H


def with_values(series, rows, columns, value):
    values = series.values()
    values[rows, columns] = value
    return series.with_values(values)


@pytest.mark.parametrize("likelihood", [None, GaussianLikelihood()], ids=["point", "gaussian"])
def test_nan_is_missing_everywhere(cls, likelihood):
    """Component b is also wholly missing from the first windows."""
    gappy = with_values(waves(), np.arange(300) % 50 >= 46, slice(None), np.nan)
    gappy = with_values(gappy, slice(100), 1, np.nan)
    covariate = with_values(waves(seed=1)["a"], slice(None, None, 7), 0, np.nan)
    given = {"past_covariates": covariate, "future_covariates": covariate}
    fitted = model(cls, likelihood=likelihood, max_steps=60)
    validation = {f"val_{name}": series for name, series in given.items()}
    fitted.fit(gappy[:240], val_series=gappy[200:], sample_weight="linear", **given, **validation)
    assert -1 < fitted.trainer.callback_metrics["val_loss"] < 0.2
    forecasts = backtest(fitted, gappy, predict_likelihood_parameters=bool(likelihood), **given)
    if likelihood:
        forecasts = [f[["a_mu", "b_mu", "c_mu"]] for f in forecasts]
    assert mae(forecasts, waves()) < 1.6 * NOISE_FLOOR
    y, x = rectified_series()
    gappy = with_values(y, np.arange(len(y)) % 50 >= 46, 0, np.nan)
    fitted = model(cls, likelihood=likelihood, **LEARNING | {"max_steps": 150, "periods": []})
    fitted.fit(gappy[:-60], future_covariates=x)
    options = {"forecast_horizon": 1, "predict_likelihood_parameters": bool(likelihood)}
    forecasts = backtest(fitted, gappy, future_covariates=x, **options)
    assert mae([f.univariate_component(0) for f in forecasts], y) < LEARNED


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_the_units_of_the_data_dont_matter(cls, fitted, scale):
    scaled = model(cls).fit(waves()[:240] * scale).predict(H).values() / scale
    np.testing.assert_allclose(scaled, fitted.predict(H).values(), atol=0.01)


def test_a_gaussian_on_a_tiny_scale(cls):
    tiny = model(cls, likelihood=GaussianLikelihood(), max_steps=50).fit(waves() * 1e-9)
    sigma = tiny.predict(H, predict_likelihood_parameters=True).values()[:, 1::2]
    assert sigma.mean() == pytest.approx(1e-10, rel=0.25)


def test_float64_near_1e9_with_unit_variation(cls, fitted):
    series = waves(dtype=np.float64) + 1e9
    for either in (model(cls).fit(series[:240]), fitted):
        assert mae(backtest(either, series), series) < 1.3 * NOISE_FLOOR
    y, x = (part + 1e9 for part in rectified_series(np.float64))
    assert learning_error(model(cls, **LEARNING).fit(y[:-60], future_covariates=x), y, x) < LEARNED


def test_integers_and_either_precision(cls, fitted):
    counts = (100 * waves().values()).astype(int)
    series = TimeSeries.from_values(counts, columns=["a", "b", "c"])
    double = model(cls).fit(series[:240])
    for either, given in ((double, series), (fitted, series), (double, series.astype("float32"))):
        assert mae(backtest(either, given), series) < 130 * NOISE_FLOOR
    y, x = (TimeSeries.from_values((100 * s.values()).astype(int)) for s in rectified_series())
    learner = model(cls, **LEARNING).fit(y[:-60], future_covariates=x)
    assert learning_error(learner, y, x) < 100 * LEARNED


def test_constant_and_all_zero_components(cls):
    rows = np.array([[0.0], [7.3], [-1e9]]).repeat(100, axis=1)
    forecast = model(cls).fit(as_series(rows)).predict(H)
    np.testing.assert_allclose(forecast.values().T, rows[:, :H], rtol=1e-5, atol=1e-12)


def test_a_history_shorter_than_the_window(fitted):
    forecast = fitted.predict(H, waves()[210:240])
    assert mae(forecast, waves(noise=0)) < 0.25


@pytest.mark.parametrize("value", [np.inf, -1e20])
def test_inf_is_refused_with_its_place(cls, fitted, value):
    bad = [waves(), with_values(waves(), 17, 2, value)]
    message = "component 'c' of series 1 holds .* at 2024-01-01 17:00"
    with pytest.raises(ValueError, match=message):
        model(cls).fit(bad)
    with pytest.raises(ValueError, match=message):
        fitted.predict(H, bad)
    with pytest.raises(ValueError, match=message):
        fitted.historical_forecasts(bad, retrain=False)
    with pytest.raises(ValueError, match="'c' of the past_covariates of series 1 holds"):
        model(cls).fit([waves()] * 2, past_covariates=bad)


def test_a_window_with_no_observation_is_refused(fitted):
    empty = with_values(waves(), slice(250, 250 + INPUT_SIZE), 1, np.nan)
    message = "component 'b' of series 0 has no observation in the 36 steps up to 2024-01-12 21"
    with pytest.raises(ValueError, match=message):
        backtest(fitted, empty)
    with pytest.raises(ValueError, match=message):
        fitted.predict(H, empty[: 250 + INPUT_SIZE])
    assert np.isfinite(stacked(backtest(fitted, empty, stride=7))).all()


def test_reordered_covariates_are_refused_by_name(cls):
    static = pd.DataFrame({"size": [1.0], "age": [2.0]})
    target = waves()["a"].with_static_covariates(static)
    fitted = model(cls, max_steps=1).fit(target, past_covariates=waves())
    with pytest.raises(ValueError, match=r"'b' has another place in the past_cov.*'a', 'b', 'c'"):
        fitted.predict(H, past_covariates=waves()[["b", "a", "c"]])
    with pytest.raises(ValueError, match="'age' has another place in the static_covariates"):
        fitted.predict(H, target.with_static_covariates(static[["age", "size"]]))
    renamed = waves().with_columns_renamed(["a", "b"], ["x", "y"])
    assert fitted.predict(H, past_covariates=renamed) == fitted.predict(H)


def test_control_columns_are_checked():
    steps = as_series(np.where(np.arange(300) == 30, -1, 1), ["dt"])
    with pytest.raises(ValueError, match=r"'dt' .* series 0 holds -1 at 2024-01-02 06.*negative"):
        model(KOSSModel, dt_column="dt").fit(waves(), past_covariates=steps)
    with pytest.raises(ValueError, match=r"control columns \['step'\] must be components"):
        model(KOSSModel, dt_column="step").fit(waves(), past_covariates=steps)


def test_a_diverging_fit_stops_with_advice(cls):
    with pytest.raises(DivergenceError, match="Lower learning_rate"):
        model(cls, learning_rate=100.0).fit(waves())
