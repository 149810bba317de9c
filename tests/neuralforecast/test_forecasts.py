"""The main job: fit, predict and cross-validate."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from neuralforecast import NeuralForecast
from neuralforecast.utils import PredictionIntervals

from koss_plugins import KOSS
from tests.neuralforecast.helpers import (
    LEARNING,
    backtest,
    fit,
    learning_error,
    long_frame,
    mae,
    model,
    panel,
    rectified_panel,
)
from tests.signals import LEARNED, LEARNING_FIT, NOISE_FLOOR, PERIOD, H, season


def future_truth(steps=H):
    return panel(steps=300 + steps, noise=0).query("ds >= 300")["y"].to_numpy()


def test_cross_validation_comes_near_the_noise(cls):
    assert mae(backtest(panel(), cls)) < 1.3 * NOISE_FLOOR
    assert learning_error(cls) < LEARNED


@pytest.mark.parametrize("steps", [H, 3 * H - 1])
def test_predict_continues_each_series(cls, steps):
    forecast = fit(panel(), cls).predict(h=steps)
    np.testing.assert_allclose(forecast["forecast"], future_truth(steps), atol=0.2)


def test_training_learns_what_no_linear_map_can(cls):
    y = np.full((3, 600), [[0.2], [0.3], [0.7]])
    for t in range(1, 600):
        y[:, t] = 3.9 * y[:, t - 1] * (1 - y[:, t - 1])
    settings = {"h": 1, "input_size": 12, "learning_rate": 5e-3}
    linear = mae(backtest(long_frame(y=y), cls, max_steps=1, **settings))
    assert mae(backtest(long_frame(y=y), cls, max_steps=250, **settings)) < 0.6 * linear


def test_the_period_is_found_in_the_training_part_alone():
    frame = panel()
    late = frame["ds"] >= 150
    frame.loc[late, "y"] = 50 * np.sin(2 * np.pi * frame["ds"][late] / 7)
    periods = fit(frame, val_size=150, max_steps=1).models[0].network.periods.values
    assert periods == (PERIOD,)


@pytest.mark.parametrize(
    "scaler", ["standard", "revin", "robust", "minmax", "minmax1", "invariant"]
)
def test_every_scaler(cls, scaler):
    assert mae(backtest(panel(), cls, scaler_type=scaler)) < 1.4 * NOISE_FLOOR
    assert learning_error(cls, scaler_type=scaler) < LEARNED


@pytest.mark.parametrize(
    "settings",
    [
        {"derivative": "wavelet"},
        {"segment_length": 1, "n_layers": 2},
        {"hidden_size": 8, "head_size": 32},
        {"backend": "reference", "max_steps": 3},
        {"optimizer": torch.optim.SGD, "optimizer_kwargs": {"momentum": 0.9}},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_options_keep_the_accuracy(settings):
    assert mae(backtest(panel(), **settings)) < 1.4 * NOISE_FLOOR
    rate = {"learning_rate": 0.03} if "optimizer" in settings else {}
    assert learning_error(**settings | LEARNING_FIT | rate) < LEARNED


@pytest.mark.parametrize(
    "settings",
    [{"precision": "bf16-mixed"}, {"dataloader_kwargs": {"num_workers": 2}, "max_steps": 3}],
    ids=["bf16", "workers"],
)
def test_trainer_options_keep_the_accuracy(cls, settings):
    assert mae(backtest(panel(), cls, **settings)) < 1.4 * NOISE_FLOOR
    if "dataloader_kwargs" in settings:  # or every step, being an epoch, would start new workers
        settings = {"dataloader_kwargs": {"num_workers": 2, "persistent_workers": True}}
    assert learning_error(cls, **settings) < LEARNED


def test_the_seed_decides_every_bit(cls):
    first, again, other = (
        backtest(rectified_panel(), cls, random_seed=s, **LEARNING)["forecast"] for s in (1, 1, 2)
    )
    assert first.equals(again)
    assert not first.equals(other)


def test_values_after_a_cutoff_never_change_its_forecast(cls):
    frame = panel()
    changed = frame.assign(y=frame["y"].where(frame["ds"] < 270, 1e3))
    before, after = (backtest(f, cls).query("cutoff < 270")["forecast"] for f in (frame, changed))
    assert before.equals(after)


def test_the_inference_batch_size_changes_nothing(cls):
    small, large = (backtest(panel(), cls, inference_windows_batch_size=n) for n in (7, -1))
    np.testing.assert_allclose(small["forecast"], large["forecast"], atol=1e-5)


@pytest.mark.parametrize("refit", [True, 2])
def test_cross_validation_with_refits(cls, refit):
    forecaster = NeuralForecast(models=[model(cls, max_steps=5)], freq=1)
    result = forecaster.cross_validation(panel(), n_windows=3, step_size=H, refit=refit)
    assert mae(result) < 1.5 * NOISE_FLOOR
    forecaster = NeuralForecast(models=[model(cls, **LEARNING)], freq=1)
    result = forecaster.cross_validation(rectified_panel(), n_windows=3, refit=refit)
    assert mae(result) < LEARNED


def test_in_sample_forecasts():
    result = fit(panel()).predict_insample(step_size=H)
    assert result["forecast"].notna().all()
    assert mae(result.query("cutoff >= 36")) < 1.3 * NOISE_FLOOR
    result = fit(rectified_panel(), **LEARNING).predict_insample()
    assert mae(result.query("cutoff >= 36")) < LEARNED


def test_conformal_intervals(cls):
    forecaster = NeuralForecast(models=[model(cls)], freq=1)
    forecaster.fit(panel(), prediction_intervals=PredictionIntervals(n_windows=10))
    result = forecaster.predict(level=[80])
    width = (result["forecast-hi-80"] - result["forecast-lo-80"]).mean()
    assert width == pytest.approx(2 * 1.28 * 0.1, rel=0.3)


def test_polars_and_dates_give_the_same_forecast(cls):
    frame = panel()
    dated = frame.assign(ds=pd.Timestamp("2024-01-01") + pd.to_timedelta(frame["ds"], unit="h"))
    forecaster = NeuralForecast(models=[model(cls)], freq="1h")
    forecaster.fit(pl.from_pandas(dated))
    assert (
        forecaster.predict()["forecast"].to_list() == fit(frame, cls).predict()["forecast"].tolist()
    )


def test_early_stopping_restores_the_best_weights(cls):
    frame = long_frame(y=np.random.default_rng(0).normal(size=(3, 120)) + season(120))
    settings = {"early_stop_patience_steps": 3, "val_check_steps": 10, "learning_rate": 0.02}
    forecaster = fit(frame, cls, val_size=30, max_steps=300, **settings)
    losses = [loss for step, loss in forecaster.models[0].valid_trajectories if step]
    assert losses[-1] > 1.002 * min(losses)  # twenty times the tolerance below
    result = forecaster.cross_validation(frame, n_windows=30 - H + 1, use_fitted=True)
    assert mae(result) == pytest.approx(min(losses), rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "optimizer", "last_rate"),
    [
        ({}, torch.optim.AdamW, 0),
        ({"num_lr_decays": 2}, torch.optim.AdamW, 0.25e-3),
        ({"optimizer": torch.optim.RMSprop}, torch.optim.RMSprop, 0),
        (
            {
                "lr_scheduler": torch.optim.lr_scheduler.ExponentialLR,
                "lr_scheduler_kwargs": {"gamma": 0.5},
            },
            torch.optim.AdamW,
            1e-3 / 16,
        ),
    ],
)
def test_the_hosts_training_arguments_are_honoured(settings, optimizer, last_rate):
    used = []

    class Watched(KOSS):
        def on_train_end(self):
            used.extend(self.trainer.optimizers)

    fit(panel(), Watched, max_steps=4, learning_rate=1e-3, **settings)
    assert type(used[0]) is optimizer
    group = used[0].param_groups[0]  # the pretrained weights start from a share of the rate
    assert group["lr"] / group["initial_lr"] == pytest.approx(last_rate / 1e-3)
