"""Gain bounds and elapsed time, given as columns."""

import numpy as np
import pytest
import torch
from neuralforecast import NeuralForecast

from koss_plugins import KOSS
from koss_plugins.layers.gains import AdaptiveFilters
from tests.neuralforecast.helpers import backtest, fit, long_frame, mae, model, panel


@pytest.fixture
def filter_passes(monkeypatch):
    """The gains that the observations get, in each run of the real filters."""
    passes, forward = [], AdaptiveFilters.forward

    def recorded(*args):
        found = forward(*args)
        passes.append(found.seen.weight[found.seen.weight > 0])
        return found

    monkeypatch.setattr(AdaptiveFilters, "forward", recorded)
    return passes


def test_constant_bounds_confine_the_gain(filter_passes):
    fit(panel(), gain_bounds=(0.2, 0.6))
    gains = torch.cat(filter_passes)
    assert 0.2 <= gains.min() < gains.max() <= 0.6


@pytest.mark.parametrize("scaler", ["identity", "standard", "revin"])
@pytest.mark.parametrize(
    "listed", [{}, {"hist_exog_list": ["other", "bound"]}], ids=["alone", "listed"]
)
def test_a_column_sets_the_bounds_at_each_step(filter_passes, scaler, listed):
    frame = panel().assign(other=1.0, bound=lambda frame: np.where(frame["ds"] % 4, 0.7, 0.1))
    fit(frame, gain_bounds=("bound", "bound"), scaler_type=scaler, max_steps=2, **listed).predict()
    expected = torch.tensor(frame["bound"][300 - 36 : 300].tolist()).expand(3, -1)
    torch.testing.assert_close(filter_passes[-1], expected.flatten())


def test_elapsed_time_counts_in_typical_steps():
    def forecast(unit, late_step):
        walks = long_frame(y=np.random.default_rng(0).normal(size=(3, 300)).cumsum(1))
        frame = walks.assign(dt=lambda frame: unit * (1.0 + frame["ds"] % 2))
        forecaster = fit(frame, dt_column="dt", gain_bounds=(0, 0.5), max_steps=5)
        frame.loc[frame["ds"] == 297, "dt"] = unit * late_step
        return forecaster.predict(frame)["forecast"]

    np.testing.assert_allclose(forecast(3600, 2), forecast(1, 2), atol=1e-4)
    assert np.abs(forecast(1, 20) - forecast(1, 2)).max() > 1e-2


@pytest.mark.parametrize(
    ("settings", "value", "message"),
    [
        ({"dt_column": "control"}, -1.0, "time step can't be negative"),
        ({"gain_bounds": ("control", 1)}, 1.5, "0 <= lower <= upper <= 1"),
        ({"gain_bounds": ("control", 0.6)}, 0.7, "0 <= lower <= upper <= 1"),
        ({"gain_bounds": (0.4, "control")}, 0.3, "0 <= lower <= upper <= 1"),
        ({"gain_bounds": ("half", "control")}, 0.3, "0 <= lower <= upper <= 1"),
    ],
)
def test_impossible_values_are_refused(settings, value, message):
    frame = panel().assign(control=0.5, half=0.5)
    frame.loc[605, "control"] = value
    with pytest.raises(ValueError, match=f"'control' .* row 5 of .* position 2 .*{message}"):
        fit(frame, **settings)


def test_a_missing_column_is_named():
    with pytest.raises(Exception, match=r"'night'.* not found"):
        fit(panel(), gain_bounds=("night", 1))


@pytest.mark.parametrize("scaler", ["standard", "minmax", "robust-iqr"])
def test_the_hosts_local_scaler_leaves_control_columns_alone(scaler):
    random = np.random.default_rng(0)
    frame = panel().assign(
        dt=lambda f: (1 + f["unique_id"]) * random.choice([0, 40, 80, 120], len(f)),
        most=random.choice([0.5, 1.0], 900),
    )
    seen = []

    class Watched(KOSS):
        def _to_window(self, batch, multivariate):
            seen.append(super()._to_window(batch, multivariate))
            return seen[-1]

    watched = model(Watched, dt_column="dt", gain_bounds=(0, "most"), max_steps=1)
    forecaster = NeuralForecast([watched], freq=1, local_scaler_type=scaler)
    forecaster.fit(frame)
    assert forecaster.models[0].network.typical_dt == pytest.approx(120, rel=1e-4)
    forecaster.predict()
    last = frame.groupby("unique_id").tail(36)
    np.testing.assert_allclose(seen[-1].dt.flatten(), last["dt"], atol=1e-3)
    np.testing.assert_array_equal(seen[-1].gain_upper.flatten(), last["most"])
    forecaster.predict_insample(step_size=6)
    np.testing.assert_allclose(seen[-1].dt[-1, 0, 6:], last["dt"][-36:-6], atol=1e-3)


@pytest.mark.parametrize("scaler", ["identity", "robust"])
def test_true_time_steps_make_an_irregular_series_predictable(scaler):
    random = np.random.default_rng(0)
    dt = random.uniform(20, 180, size=(3, 500))
    frame = long_frame(y=np.sin(dt.cumsum(1) / 600) + 0.002 * random.normal(size=dt.shape), dt=dt)
    settings = {"h": 2, "input_size": 16, "max_steps": 60, "scaler_type": scaler}
    by_rows = mae(backtest(frame, **settings))
    by_time = mae(backtest(frame, dt_column="dt", futr_exog_list=["dt"], **settings))
    assert by_time < by_rows / 4
