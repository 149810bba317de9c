"""Without a lookback, the host's backtests scan each series once for all their origins."""

import numpy as np
import pandas as pd
import pytest
from neuralforecast import NeuralForecast
from neuralforecast.losses.pytorch import DistributionLoss, MQLoss

from koss_plugins import KOSS, TimePro
from koss_plugins.networks.filtering import LONGEST_HISTORY
from tests.neuralforecast.helpers import fit, panel
from tests.signals import H, season

STEPS, HELD_OUT = 120, 20
STATIC = pd.DataFrame({"unique_id": range(3), "size": [1.0, 5.0, 2.0]})
COVARIATES = {"hist_exog_list": ["past"], "futr_exog_list": ["known"], "stat_exog_list": ["size"]}
LOSSES = {KOSS: MQLoss(level=[80]), TimePro: DistributionLoss("Normal", return_params=True)}


def frame():
    """One series starts late, and one has a gap among the origins."""
    rows = panel(steps=STEPS)
    past, known = np.random.default_rng(1).normal(size=(2, len(rows)))
    is_gap = (rows["unique_id"] == 0) & rows["ds"].between(103, 106)
    rows = rows.assign(y=rows["y"] + known, past=past, known=known, available_mask=1.0 - is_gap)
    return rows.query("unique_id != 1 or ds >= 50")


@pytest.fixture(scope="module", params=[KOSS, TimePro])
def forecaster(request):
    settings = {"input_size": None, "loss": LOSSES[request.param], "max_steps": 5, **COVARIATES}
    fitted = fit(frame().query("ds < 90"), request.param, STATIC, **settings)
    fitted.models[0].network.window_map.percent.values = (30, 90)
    return fitted


def backtest(forecaster, rows, step_size=1):
    options = {"n_windows": None, "test_size": HELD_OUT, "step_size": step_size}
    return forecaster.cross_validation(rows, STATIC, use_fitted=True, **options)


def exact(found):
    """A distribution's other columns come from samples."""
    return found.filter(regex="^forecast-(loc|scale)" if "forecast-loc" in found else "^forecast")


def assert_as_by_itself(forecaster, found, cutoff):
    rows = frame()
    coming = rows[rows["ds"].between(cutoff + 1, cutoff + H)]
    alone = forecaster.predict(rows[rows["ds"] <= cutoff], STATIC, coming)
    np.testing.assert_allclose(exact(found[found["cutoff"] == cutoff]), exact(alone), atol=1e-4)


@pytest.mark.parametrize("step_size", [1, 7])
def test_a_backtest_scans_once_and_equals_each_origin_by_itself(forecaster, step_size, scanned):
    found = backtest(forecaster, frame(), step_size)
    assert sum(scanned) <= 3 * STEPS
    for cutoff in (99, 106, 113):
        assert_as_by_itself(forecaster, found, cutoff)


def test_no_later_value_changes_a_forecast(forecaster):
    rows = frame()
    later = 1e4 * (rows["ds"] > 108)
    changed = rows.assign(y=rows["y"] - later, past=rows["past"] + later)
    found, expected = (backtest(forecaster, x).query("cutoff <= 108") for x in (changed, rows))
    np.testing.assert_array_equal(exact(found), exact(expected))


def test_forecasts_in_the_sample_scan_once_too(scanned):
    rows = panel(steps=STEPS).query("unique_id != 1 or ds >= 50")
    forecaster = fit(rows, input_size=None, max_steps=0)
    scanned.clear()
    found = forecaster.predict_insample()
    assert sum(scanned) <= 3 * (STEPS + 1)
    assert found["forecast"].notna().all()
    for cutoff in (50, 51, 113):
        alone = forecaster.predict(rows[rows["ds"] <= cutoff])["forecast"]
        np.testing.assert_allclose(found[found["cutoff"] == cutoff]["forecast"], alone, atol=1e-4)


@pytest.mark.parametrize("cls", [KOSS, TimePro])
def test_the_validation_loss_is_that_of_a_backtest(cls):
    rows = panel(steps=STEPS)
    forecaster = fit(rows, cls, val_size=HELD_OUT, input_size=None, max_steps=2)
    loss = forecaster.models[0].valid_trajectories[-1][1]
    found = forecaster.cross_validation(rows, n_windows=None, test_size=HELD_OUT, use_fitted=True)
    assert loss == pytest.approx((found["forecast"] - found["y"]).abs().mean(), rel=1e-3)


@pytest.mark.parametrize("is_shown", [True, False])
def test_a_long_scan_has_a_bar_if_the_host_has_one(is_shown, monkeypatch, capsys):
    monkeypatch.setattr("koss_plugins.networks.scanning.PROGRESS_AFTER", 0)
    fit(panel(), input_size=None, max_steps=0, enable_progress_bar=is_shown).predict()
    assert ("Scanning" in capsys.readouterr().err) == is_shown


def test_a_loaded_model_still_reads_all_of_a_long_history(tmp_path):
    rows = panel(series=1, steps=LONGEST_HISTORY + 500)
    fit(rows, input_size=None, max_steps=0).save(str(tmp_path))
    forecaster = NeuralForecast.load(str(tmp_path))
    expected = season(len(rows) + H)[-H:]
    rows["available_mask"] = 1.0 * (rows["ds"] < 300)  # further back than any training window
    assert np.corrcoef(forecaster.predict(rows)["forecast"], expected)[0, 1] > 0.9
