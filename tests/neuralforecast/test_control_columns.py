"""Gain bounds and elapsed time, given as columns."""

import numpy as np
import pytest
import torch

from koss_plugins.layers.filter import ObservationFilter
from tests.neuralforecast.helpers import fit, panel


@pytest.fixture
def filter_passes(monkeypatch):
    """Every result of the real filter, as it runs."""
    passes, causal = [], ObservationFilter.causal

    def recorded(*args):
        passes.append(causal(*args))
        return passes[-1]

    monkeypatch.setattr(ObservationFilter, "causal", recorded)
    return passes


def test_constant_bounds_confine_the_gain(filter_passes):
    fit(panel(), gain_bounds=(0.2, 0.6))
    gains = torch.cat([result.gain for result in filter_passes])
    assert 0.2 <= gains.min() < gains.max() <= 0.6


@pytest.mark.parametrize("scaler", ["identity", "standard", "revin"])
@pytest.mark.parametrize(
    "listed", [{}, {"hist_exog_list": ["other", "bound"]}], ids=["alone", "listed"]
)
def test_a_column_sets_the_bounds_at_each_step(filter_passes, scaler, listed):
    frame = panel().assign(other=1.0, bound=lambda frame: np.where(frame["ds"] % 4, 0.7, 0.1))
    fit(frame, gain_bounds=("bound", "bound"), scaler_type=scaler, max_steps=2, **listed).predict()
    expected = torch.tensor(frame["bound"][300 - 36 : 300].tolist()).expand(3, -1)
    torch.testing.assert_close(filter_passes[-1].gain, torch.cat([expected, expected.flip(1)]))


def test_elapsed_time_counts_in_typical_steps():
    def forecast(unit, late_step):
        frame = panel().assign(dt=lambda frame: unit * (1.0 + frame["ds"] % 2))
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
