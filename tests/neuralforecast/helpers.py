"""Small made-up panels, and quick fits on them."""

import numpy as np
import pandas as pd
from neuralforecast import NeuralForecast

from koss_plugins import KOSS
from tests.signals import INPUT_SIZE, LEARNING_FIT, LEARNING_INPUT_SIZE, H, rectified, season

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
LEARNING = {"h": 1, "input_size": LEARNING_INPUT_SIZE, "futr_exog_list": ["x"], **LEARNING_FIT}


def long_frame(**columns):
    """Each column is (series, time)."""
    series, steps = columns["y"].shape
    index = {
        "unique_id": np.repeat(np.arange(series), steps),
        "ds": np.tile(np.arange(steps), series),
    }
    return pd.DataFrame(index | {name: np.ravel(values) for name, values in columns.items()})


def panel(series=3, steps=300, noise=0.1, seed=0):
    random = np.random.default_rng(seed)
    waves = np.stack([10 * i + season(steps, 5 * i) for i in range(series)])
    return long_frame(y=waves + noise * random.normal(size=waves.shape))


def rectified_panel(series=3):
    """For a model with the settings `LEARNING`."""
    y, x = rectified(series)
    return long_frame(y=y, x=x)


def model(cls=KOSS, **settings):
    small = {"h": H, "input_size": INPUT_SIZE, "max_steps": 20, "windows_batch_size": 64}
    small["window_map"] = False  # it would take as long as these short fits; some tests ask for it
    if cls.MULTIVARIATE:
        small |= {"n_series": 3, "windows_batch_size": 24}
    return cls(**small | QUIET | {"alias": "forecast", "accelerator": "cpu"} | settings)


def _unfitted(frame, cls, settings):
    width = {"n_series": frame["unique_id"].nunique()} if cls.MULTIVARIATE else {}
    return NeuralForecast(models=[model(cls, **width | settings)], freq=1)


def fit(frame, cls=KOSS, static=None, val_size=0, **settings):
    forecaster = _unfitted(frame, cls, settings)
    forecaster.fit(frame, static_df=static, val_size=val_size)
    return forecaster


def backtest(frame, cls=KOSS, static=None, held_out=60, step_size=1, **settings):
    """Forecasts of the last `held_out` steps, from a model that was fitted before them."""
    forecaster = _unfitted(frame, cls, settings)
    return forecaster.cross_validation(
        frame, static, n_windows=None, test_size=held_out, step_size=step_size
    )


def mae(result, column="forecast"):
    return float((result[column] - result["y"]).abs().mean())


def learning_error(cls=KOSS, **settings):
    """Below `LEARNED` only if training works under these settings."""
    return mae(backtest(rectified_panel(), cls, **LEARNING | settings))
