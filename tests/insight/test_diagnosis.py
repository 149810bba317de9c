"""Each sign is found in a fit that is made to fail that way, and its advice mends that fit."""

import numpy as np
import pytest
from neuralforecast.losses.pytorch import MQLoss

from koss_plugins import KOSS, KOSSModel, TimePro
from koss_plugins.insight import describe
from koss_plugins.training import Fit
from tests.darts import helpers as in_darts
from tests.insight.test_tables import drawn_text
from tests.neuralforecast.helpers import fit, long_frame, mae

T = np.arange(900)


def wave(period, noise, series=3):
    angle = 2 * np.pi * np.cumsum(np.broadcast_to(1 / period, 900))
    return np.sin(angle) + noise * np.random.default_rng(0).normal(size=(series, 900))


def diagnosed(y, held_out=200, cls=KOSS, **settings):
    """The advice for each sign that is found, and the error on the held-out steps."""
    frame, settings = long_frame(y=y), {"h": 24, "input_size": 48, "max_steps": 60} | settings
    forecaster = fit(frame[frame["ds"] < y.shape[1] - held_out], cls, **settings)
    table = describe(forecaster, frame, held_out=held_out)["diagnosis"].query("found")
    error = mae(forecaster.cross_validation(frame, n_windows=held_out - 24, use_fitted=True))
    return dict(zip(table["sign"], table["advice"], strict=True)), error


@pytest.mark.parametrize("cls", [KOSS, TimePro])
@pytest.mark.parametrize("kind", ["wave", "walk", "noise"])
def test_a_sound_fit_shows_no_sign(cls, kind):
    noise = np.random.default_rng(1).normal(size=(8, 900))
    y = {"wave": wave(24.0, 0.2), "walk": noise.cumsum(1), "noise": noise}[kind]
    assert diagnosed(y, cls=cls)[0] == {}


def test_a_cycle_that_changed_its_length_shifts_the_phase():
    y = wave(np.where(T < 450, 24.0, 20.0), 0.1)
    signs, error = diagnosed(y, held_out=450)
    assert "steps late" in signs["phase shift"]
    signs, mended = diagnosed(y[:, 450:], held_out=150)
    assert signs == {}
    assert mended < error / 5


@pytest.fixture
def unchecked(monkeypatch):
    """A fit's own check undoes most such training. This is for when chance misleads it."""
    monkeypatch.setattr(Fit, "_best_share", lambda _, trials: max(trials))
    monkeypatch.setattr("koss_plugins.training.fit._SETBACK", np.inf)
    monkeypatch.setattr("koss_plugins.training.fit._check_convergence", lambda _: None)


@pytest.mark.usefixtures("unchecked")
def test_a_long_fit_on_a_short_series_overfits():
    """Its noise happens to repeat itself in the training part, and never again."""
    noise = 0.5 * np.random.default_rng(0).normal(size=330)
    noise[:180] = np.resize(noise[:41], 180)
    y, settings = wave(24.0, 0, series=1)[:, :330] + noise, {"held_out": 150, "learning_rate": 0.02}
    settings |= {"cls": TimePro, "lags": 48, "periods": (24,)}
    signs, error = diagnosed(y, max_steps=200, **settings)
    assert "Lower max_steps" in signs["overfitting"]
    signs, mended = diagnosed(y, max_steps=0, **settings)
    assert signs == {}
    assert mended < 0.92 * error


def test_a_high_rate_makes_the_loss_spike():
    signs, error = diagnosed(wave(24.0, 0.2), learning_rate=0.3, max_steps=100)
    assert "Lower learning_rate" in signs["unstable loss"]
    signs, mended = diagnosed(wave(24.0, 0.2), learning_rate=0.005, max_steps=100)
    assert signs == {}
    assert mended < error


def test_a_window_shorter_than_the_period_gives_a_flat_forecast():
    y = (T % 120 < 15) + wave(np.inf, 0.05)
    signs, error = diagnosed(y, held_out=240, input_size=24)
    assert "Raise input_size to 480" in signs["flat forecast"]
    signs, mended = diagnosed(y, held_out=240, input_size=480)
    assert signs == {}
    assert mended < error / 2


def test_it_reports_the_coverage_and_the_gains_of_a_backtest():
    """The noise grows at the very end, where no forecast could have known of it."""
    y = wave(24.0, 0.1)
    y[:, 876:] += 0.5 * np.random.default_rng(2).normal(size=(3, 24))
    frame, settings = long_frame(y=y), {"h": 24, "input_size": None, "loss": MQLoss(level=[80])}
    forecaster = fit(frame.query("ds < 870"), max_steps=0, **settings)
    insight = describe(forecaster, frame, held_out=30)
    rows = forecaster.cross_validation(frame, n_windows=7, use_fitted=True)
    coverage = rows["y"].between(rows["forecast-lo-80"], rows["forecast-hi-80"]).mean()
    naive = rows.assign(forecast=y[rows["unique_id"], rows["ds"] - 24])
    gain = 1 - mae(rows, "forecast-median") / mae(naive)
    np.testing.assert_allclose(insight["skill"]["value"], [coverage, gain, 0], atol=0.005)
    assert insight["diagnosis"].query("found")["sign"].tolist() == ["narrow intervals"]
    finding = f"The 80% interval covers {coverage:.0%}."
    assert finding in " ".join(str(insight).split())
    assert finding in drawn_text(insight.plot("skill"))
    assert any(text.startswith(finding) for text in drawn_text(insight.plot("diagnosis")))


def test_data_that_is_too_short_to_judge_says_so():
    insight = describe(fit(long_frame(y=wave(24.0, 0.1)[:, :9]), max_steps=0))
    assert "too short" in str(insight)
    assert not insight["diagnosis"]["found"].any()
    for name in insight:
        assert drawn_text(insight.plot(name))


def test_darts_tells_what_was_held_out_and_gets_its_own_names():
    series = in_darts.as_series((T % 120 < 15) + wave(np.inf, 0.05))
    fitted = in_darts.model(KOSSModel, input_chunk_length=24, output_chunk_length=24)
    fitted.fit(series[:660])
    seen, unseen = (describe(fitted, data) for data in (None, series))
    measures = [i["diagnosis"].set_index("sign")["measure"]["overfitting"] for i in (seen, unseen)]
    assert np.isnan(measures).tolist() == [True, False]
    assert any("input_chunk_length to 480" in text for text in drawn_text(unseen.plot("diagnosis")))
