"""Each kind of covariate must carry information that the history lacks."""

import numpy as np
import pandas as pd
import pytest
from neuralforecast.losses.pytorch import MQLoss

from tests.neuralforecast.helpers import backtest, fit, long_frame, mae, panel
from tests.signals import H

TRAINED = {"max_steps": 150, "learning_rate": 5e-3}
BRIEFLY = TRAINED | {"max_steps": 70}  # the decoder reads a future covariate directly


def noise(shape=(3, 800), seed=0):
    return np.random.default_rng(seed).normal(size=shape)


@pytest.mark.parametrize(("shift", "scale"), [(0, 1), (4e4, 3e3)])
def test_a_future_covariate_of_any_scale(cls, shift, scale):
    frame = long_frame(y=noise(), driver=shift + scale * noise())
    assert mae(backtest(frame, cls, futr_exog_list=["driver"], **BRIEFLY)) < 0.4  # 0.8 without


def test_a_historic_covariate(cls):
    frame = long_frame(y=np.roll(noise(), H, axis=1), leader=noise())
    assert mae(backtest(frame, cls, hist_exog_list=["leader"], **TRAINED)) < 0.4


@pytest.mark.parametrize("level", [0, 50], ids=["adding", "multiplying"])
def test_intervals_widen_where_a_historic_covariate_is_no_longer_known(cls, level):
    effect = np.roll(noise(), 3, axis=1) + 0.05 * noise(seed=1)
    frame = long_frame(y=level * np.exp(effect / 5) if level else effect, leader=noise())
    settings = {"hist_exog_list": ["leader"], "loss": MQLoss(level=[80]), "input_size": None}
    found = backtest(frame, cls, held_out=100, max_steps=0, **settings)
    low, high, is_known = (
        found["forecast-lo-80"],
        found["forecast-hi-80"],
        found.eval("ds - cutoff <= 3"),
    )
    widths = (high - low).groupby(is_known).mean()
    assert widths[True] < widths[False] / 5
    assert found["y"].between(low, high).groupby(is_known).mean().between(0.7, 0.9).all()


def test_a_categorical_covariate(cls):
    kind = np.random.default_rng(0).integers(3, size=(3, 800))
    frame = long_frame(y=np.array([0.0, 2, -1])[kind], kind=np.array(["a", "b", "c"])[kind])
    categories = {"cat_exog_list": ["kind"], "categorical_cardinalities": {"kind": 3}}
    assert mae(backtest(frame, cls, futr_exog_list=["kind"], **categories, **BRIEFLY)) < 0.4


def test_a_static_covariate(cls):
    """Series are random walks whose drift is too faint to read from a short window."""
    drift = np.tile([0.5, -0.5], 4)
    frame = long_frame(y=1e4 + (noise((8, 500)) + drift[:, None]).cumsum(1))
    static = pd.DataFrame({"unique_id": range(8), "drift": 1000 * drift})
    blind = mae(backtest(frame, cls, h=12, input_size=3, **TRAINED))
    informed = mae(
        backtest(frame, cls, static, h=12, input_size=3, stat_exog_list=["drift"], **TRAINED)
    )
    assert informed < 0.9 * blind


def test_predict_reads_futr_df(cls):
    forecaster = fit(
        long_frame(y=noise(), driver=noise()), cls, futr_exog_list=["driver"], **BRIEFLY
    )
    future = forecaster.make_future_dataframe().assign(driver=noise(3 * H, seed=1))
    assert np.corrcoef(forecaster.predict(futr_df=future)["forecast"], future["driver"])[0, 1] > 0.9


def test_a_covariate_that_never_varied_in_training_is_ignored(cls):
    forecaster = fit(panel().assign(flag=0.0), cls, futr_exog_list=["flag"])
    future = forecaster.make_future_dataframe()
    off, on = (forecaster.predict(futr_df=future.assign(flag=v))["forecast"] for v in (0.0, 1e6))
    assert off.equals(on)


def test_windows_without_weight_teach_nothing(cls):
    """After step 400 the driver's effect is reversed, and those rows have no weight."""
    driver, early = noise(), np.arange(800) < 400
    frame = long_frame(
        y=driver * (2 * early - 1), driver=driver, sample_weight=np.tile(early, (3, 1))
    )
    forecaster = fit(
        frame.astype({"sample_weight": float}), cls, futr_exog_list=["driver"], **BRIEFLY
    )
    future = forecaster.make_future_dataframe().assign(driver=noise(3 * H, seed=1))
    forecast = forecaster.predict(
        frame.query("ds < 400"), futr_df=future.assign(ds=future["ds"] - 400)
    )
    assert np.corrcoef(forecast["forecast"], future["driver"])[0, 1] > 0.8
