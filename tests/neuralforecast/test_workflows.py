"""The host's less common workflows."""

import numpy as np
import pytest
from neuralforecast import NeuralForecast
from neuralforecast.common._model_checks import _run_model_tests
from neuralforecast.losses.pytorch import MAE, DistributionLoss, MQLoss
from neuralforecast.models import HINT

from tests.neuralforecast.helpers import (
    LEARNING,
    QUIET,
    backtest,
    fit,
    long_frame,
    mae,
    model,
    panel,
    rectified_panel,
)
from tests.signals import LEARNED, NOISE_FLOOR, H, season


def test_the_hosts_own_checks(cls):
    settings = {"h": 7, "input_size": 28, "max_steps": 2, "start_padding_enabled": True, **QUIET}
    _run_model_tests(
        cls,
        settings
        | {"windows_batch_size": 8, "val_check_steps": 2, "loss": MAE(), "valid_loss": MAE()},
    )


def test_a_validation_frame_scores_as_the_same_rows_held_out(cls):
    frame = panel()
    forecaster = NeuralForecast([model(cls)], freq=1)
    forecaster.fit(frame.query("ds < 240"), val_df=frame.query("ds >= 240"))
    _, loss = forecaster.models[0].valid_trajectories[-1]
    assert loss == pytest.approx(mae(backtest(frame, cls)), rel=1e-4)


def test_cross_validation_past_the_models_horizon(cls):
    forecaster = NeuralForecast([model(cls)], freq=1)
    result = forecaster.cross_validation(panel(), n_windows=2, h=2 * H + 1, refit=True)
    assert len(result) == 3 * 2 * (2 * H + 1)
    assert mae(result) < 1.4 * NOISE_FLOOR
    forecaster = NeuralForecast([model(cls, **LEARNING | {"max_steps": 150})], freq=1)
    result = forecaster.cross_validation(rectified_panel(), n_windows=1, h=2 * H + 1, refit=True)
    assert mae(result) < LEARNED


@pytest.mark.parametrize("loss", ["quantiles", "normal"])
def test_simulated_paths_have_the_noise_of_the_data(cls, loss):
    made = (
        MQLoss(quantiles=[0.02, 0.1, 0.5, 0.9, 0.98])
        if loss == "quantiles"
        else DistributionLoss("Normal")
    )
    paths = fit(panel(), cls, loss=made, max_steps=80).simulate(n_paths=200, seed=0)
    by_step = paths.groupby(["unique_id", "ds"])["forecast"]
    truth = panel(steps=300 + H, noise=0).query("ds >= 300")["y"]
    np.testing.assert_allclose(by_step.mean(), truth, atol=0.2)
    assert by_step.std().mean() == pytest.approx(0.1, rel=0.25)


def test_explanations_point_at_the_lag_that_matters(cls):
    random, y = np.random.default_rng(0), np.zeros((3, 400))
    for t in range(5, 400):
        y[:, t] = 0.9 * y[:, t - 5] + random.normal(size=3)
    forecaster = fit(long_frame(y=y), cls, h=1, input_size=8, scaler_type="standard")
    forecast, found = forecaster.explain(explainer="InputXGradient", verbose=False)
    attributions = found["forecast"]["insample"][..., 0]
    assert forecast["forecast"].equals(forecaster.predict()["forecast"])
    by_lag = attributions.abs().movedim(4, 0).flatten(1).mean(1)
    assert int(by_lag.argmax()) == 8 - 5


def test_hierarchical_forecasts_add_up(cls):
    parts = 10 + np.stack([season(306), 2 * season(306, 3)])
    S = np.array([[1, 1], [1, 0], [0, 1]])
    noisy = S @ (parts[:, :300] + 0.1 * np.random.default_rng(0).normal(size=(2, 300)))
    base = model(cls, loss=DistributionLoss("Normal", level=[80], num_samples=200))
    forecaster = NeuralForecast([HINT(H, S, base, "BottomUp", alias="forecast")], freq=1)
    forecaster.fit(long_frame(y=noisy))
    total, *bottom = forecaster.predict()["forecast"].to_numpy().reshape(3, H)
    np.testing.assert_allclose(total, sum(bottom), rtol=1e-5)
    np.testing.assert_allclose(bottom, parts[:, 300:], atol=0.3)
