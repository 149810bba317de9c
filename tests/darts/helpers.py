"""Small made-up series, and quick models of them."""

import numpy as np
import pandas as pd
from darts import TimeSeries

from tests.signals import INPUT_SIZE, LEARNING_FIT, LEARNING_INPUT_SIZE, H, rectified, season

TRAINER = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
LEARNING = {
    "input_chunk_length": LEARNING_INPUT_SIZE,
    "output_chunk_length": 1,
    "batch_size": 64,
    **LEARNING_FIT,
}


def as_series(rows, columns=None, dtype=np.float32, **options):
    """`rows` is (components, time)."""
    values = np.atleast_2d(rows).T.astype(dtype)
    times = pd.date_range("2024-01-01", periods=len(values), freq="h")
    return TimeSeries.from_times_and_values(times, values, columns=columns, **options)


def waves(steps=300, noise=0.1, seed=0, dtype=np.float32):
    rows = np.stack([10 * i + season(steps, 5 * i) for i in range(3)])
    rows += noise * np.random.default_rng(seed).normal(size=rows.shape)
    return as_series(rows, ["a", "b", "c"], dtype)


def rectified_series(dtype=np.float32):
    """A target and its future covariate, for a model with the settings `LEARNING`."""
    y, x = rectified(series=1, steps=600)
    return as_series(y, ["y"], dtype), as_series(x, ["x"], dtype)


def model(cls, trainer=None, **settings):
    small = {"input_chunk_length": INPUT_SIZE, "output_chunk_length": H, "random_state": 1}
    small["window_map"] = False  # it would take as long as these short fits; some tests ask for it
    small["batch_size"] = 24 if cls.config_class.multivariate else 64
    if "n_epochs" not in settings:
        small["max_steps"] = 20
    return cls(**small | settings, pl_trainer_kwargs=TRAINER | (trainer or {}))


def backtest(fitted, series, held_out=60, **options):
    """Every forecast of the last `held_out` steps."""
    settings = {"forecast_horizon": H, "retrain": False, "last_points_only": False} | options
    return fitted.historical_forecasts(
        series, start=len(series) - held_out, start_format="position", **settings
    )


def stacked(forecasts):
    return np.stack([forecast.values() for forecast in forecasts])


def mae(forecasts, truth):
    forecasts = [forecasts] if isinstance(forecasts, TimeSeries) else forecasts
    actual = stacked(truth.slice_intersect(forecast) for forecast in forecasts)
    return np.abs(stacked(forecasts) - actual)[~np.isnan(actual)].mean()


def learning_error(fitted, y, x, **options):
    """On `rectified_series`, it is below `LEARNED` only if gradients reached the weights."""
    return mae(backtest(fitted, y, future_covariates=x, forecast_horizon=1, **options), y)
