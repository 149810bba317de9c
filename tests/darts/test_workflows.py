"""What a Darts user does with a built-in model."""

import numpy as np
import pandas as pd
import pytest
import torch
import torchmetrics
from darts import metrics
from darts.explainability import ShapExplainer
from darts.models import (
    ConformalNaiveModel,
    NaiveEnsembleModel,
    NaiveSeasonal,
    RegressionEnsembleModel,
)
from darts.utils.data import SequentialTorchTrainingDataset
from pytorch_lightning.callbacks import Callback, EarlyStopping, LambdaCallback

from koss_plugins import KOSSModel
from tests.darts.helpers import (
    LEARNING,
    TRAINER,
    as_series,
    backtest,
    learning_error,
    mae,
    model,
    rectified_series,
    stacked,
    waves,
)
from tests.signals import INPUT_SIZE, LEARNED, LEARNING_INPUT_SIZE, NOISE_FLOOR, PERIOD, H, season


@pytest.mark.parametrize("n", [2, H, 3 * H - 1])
def test_predict_continues_each_component(fitted, n):
    forecast = fitted.predict(n)
    assert forecast.start_time() == waves().time_index[240]
    np.testing.assert_allclose(forecast.values(), waves(noise=0)[240 : 240 + n].values(), atol=0.2)


def test_the_optimized_backtest_is_used_and_equals_the_loop(fitted, monkeypatch):
    looped = backtest(fitted, waves(), stride=11, enable_optimization=False)
    monkeypatch.setattr(fitted, "predict", None)
    optimized = backtest(fitted, waves(), stride=11)
    assert [f.start_time() for f in optimized] == [f.start_time() for f in looped]
    np.testing.assert_allclose(stacked(optimized), stacked(looped), atol=1e-5)


def test_backtest_and_residuals(cls, fitted):
    options = {"start": 0.8, "forecast_horizon": H, "retrain": False}
    assert fitted.backtest(waves(), metric=metrics.mae, **options) < 1.3 * NOISE_FLOOR
    assert fitted.residuals(waves(), **options).values().std() == pytest.approx(0.11, abs=0.02)
    y, x = rectified_series()
    learner = model(cls, **LEARNING).fit(y[:-60], future_covariates=x)
    options |= {"forecast_horizon": 1, "future_covariates": x}
    assert learner.backtest(y, metric=metrics.mae, **options) < LEARNED


def test_a_backtest_with_refits(cls):
    forecasts = backtest(model(cls, max_steps=3), waves(), stride=24, retrain=True)
    assert mae(forecasts, waves()) < 1.5 * NOISE_FLOOR
    found = learning_error(model(cls, **LEARNING), *rectified_series(), retrain=30)
    assert found < LEARNED


def test_later_values_and_the_batch_size_change_nothing(fitted):
    changed = waves()[:270].append_values(np.full((30, 3), 1e3, np.float32))
    before, after = (stacked(backtest(fitted, series))[:31] for series in (waves(), changed))
    np.testing.assert_array_equal(before, after)
    small = stacked(backtest(fitted, waves(), predict_kwargs={"batch_size": 7}))
    np.testing.assert_allclose(small[:31], before, atol=1e-5)


def test_the_seed_decides_every_bit(cls):
    y, x = rectified_series()
    first, again, other = (
        model(cls, random_state=s, **LEARNING).fit(y[:-1], future_covariates=x).predict(1)
        for s in (1, 1, 2)
    )
    assert first == again != other


def test_reordered_components_get_their_own_forecasts(fitted):
    reordered = fitted.predict(H, waves()[:240][["c", "a", "b"]])
    np.testing.assert_allclose(
        reordered[["a", "b", "c"]].values(), fitted.predict(H).values(), atol=1e-5
    )


def test_many_series_of_unequal_length(cls):
    truth = waves(noise=0)
    series = [waves()["a"][:200], waves()["b"][150:180], waves()["c"][20:280]]
    forecasts = model(cls, max_steps=60).fit(series).predict(H, series)
    for forecast, name, most in zip(forecasts, "abc", (0.1, 0.25, 0.1), strict=True):
        assert mae(forecast, truth[name]) < most


@pytest.mark.parametrize("kind", ["past", "future"])
def test_a_covariate_on_any_scale_explains_the_target(cls, kind):
    noise = np.random.default_rng(0).normal(size=901)
    target = as_series(noise[:-1])
    covariates = {f"{kind}_covariates": as_series(5e4 + 1e3 * np.roll(noise, -(kind == "past")))}
    settings = {"input_chunk_length": 8, "output_chunk_length": 1, "learning_rate": 5e-3}
    fitted = model(cls, max_steps=120, **settings).fit(target[:800], **covariates)
    assert mae(backtest(fitted, target, forecast_horizon=1, **covariates), target) < 0.3  # of 0.8


@pytest.mark.parametrize("layout", ["series", "components"])
def test_static_covariates_tell_series_apart(cls, layout):
    """Two series differ only in which way they jump after a flag."""
    flags = np.random.default_rng(0).normal(size=900)
    signs = pd.DataFrame({"sign": [1.0, -1.0]})
    target = as_series(np.outer([1, -1], np.roll(flags, 1)), static_covariates=signs)
    series = [target] if layout == "components" else [target["0"], target["1"]]
    settings = {"input_chunk_length": 8, "output_chunk_length": 1, "learning_rate": 0.01}
    fitted = model(cls, max_steps=150, **settings)
    fitted.fit(series, past_covariates=[as_series(flags)] * len(series))

    def error(given):
        options = {"forecast_horizon": 1, "past_covariates": as_series(flags)}
        return mae(backtest(fitted, given, **options), given)

    assert error(series[-1]) < 0.4  # of 0.8
    assert error(series[-1].with_static_covariates(-series[-1].static_covariates)) > error(
        series[-1]
    )


def test_static_covariates_can_be_left_out(cls, fitted):
    tagged = waves()[:240].with_static_covariates(pd.DataFrame({"size": [1.0, 2.0, 3.0]}))
    forecast = model(cls, use_static_covariates=False).fit(tagged).predict(H)
    np.testing.assert_array_equal(forecast.values(), fitted.predict(H).values())


def test_encoders_reach_the_network(cls):
    """A window of two steps can't tell the hour, but an encoder can."""
    target = as_series(np.sin(2 * np.pi * np.arange(600) / 24) ** 9 + 0.01 * season(600))
    settings = {"input_chunk_length": 2, "max_steps": 120, "learning_rate": 5e-3}
    target += as_series(0.3 * (-1.0) ** np.arange(600))
    plain, encoded = (
        mae(
            backtest(model(cls, add_encoders=encoders, **settings).fit(target[:500]), target),
            target,
        )
        for encoders in (None, {"cyclic": {"future": ["hour"]}})
    )
    assert encoded < 0.7 * plain


def test_steps_without_weight_teach_nothing(cls):
    """The weight hides two in three of the targets, which are 2 higher than the rest."""
    high = np.random.default_rng(0).random(900) < 2 / 3
    fitted = model(cls, max_steps=100, learning_rate=0.01)
    fitted.fit(as_series(2.0 * high), sample_weight=as_series(~high))
    assert stacked(backtest(fitted, as_series(2.0 * high))).mean() < 0.6


def test_a_shifted_output_chunk(cls):
    clock = {"future_covariates": as_series(season(300))}
    fitted = model(cls, output_chunk_shift=4).fit(waves()[:240], **clock)
    forecast = fitted.predict(H)
    assert forecast.start_time() == waves().time_index[244]
    assert mae(forecast, waves(noise=0)) < 0.08


def test_reversible_instance_norm_is_what_the_models_already_do(cls, fitted):
    flagged = model(cls, use_reversible_instance_norm=True).fit(waves()[:240])
    assert flagged.predict(H) == fitted.predict(H)
    near, far = (fitted.predict(H, waves()[:240] + shift).values() for shift in (1000, 2000))
    np.testing.assert_allclose(far - 1000, near, atol=1e-3)


def test_monte_carlo_dropout(fitted):
    spread = [
        fitted.predict(H, num_samples=20, mc_dropout=on).all_values().std(-1).mean()
        for on in (True, False)
    ]
    assert spread[0] > 1e-4
    assert spread[1] < 1e-5


def test_gridsearch_finds_the_window_that_holds_a_period(cls):
    series = waves()["a"]
    grid = {"input_chunk_length": [2, INPUT_SIZE], "output_chunk_length": [H], "max_steps": [10]}
    _, best, score = cls.gridsearch(
        grid | {"pl_trainer_kwargs": [TRAINER]},
        series[:240],
        val_series=series[240:252],
        metric=metrics.mae,
    )
    assert best["input_chunk_length"] == INPUT_SIZE
    assert score < 0.15


def test_the_learning_rate_finder_runs_into_divergence_and_leaves_no_trace(cls, tmp_path):
    unfitted = model(cls, trainer={"default_root_dir": tmp_path}, max_steps=40)
    found = unfitted.lr_find(waves(), min_lr=1e-5, max_lr=1e3, num_training=30).results
    assert found["loss"][-1] > 2 * found["loss"][3]
    assert not unfitted.model_created


def test_conformal_intervals(fitted):
    conformal = ConformalNaiveModel(fitted, quantiles=[0.1, 0.5, 0.9], cal_length=50)
    bounds = conformal.predict(H, waves(), predict_likelihood_parameters=True).values()
    assert (bounds[:, 2::3] - bounds[:, 0::3]).mean() == pytest.approx(2 * 1.28 * 0.1, rel=0.2)


def test_ensembles(cls):
    series, truth = waves()["b"][:240], waves(noise=0)["b"]
    naive = NaiveEnsembleModel([model(cls, max_steps=3), NaiveSeasonal(PERIOD)])
    members = [model(cls, max_steps=3), model(KOSSModel, max_steps=2)]
    learned = RegressionEnsembleModel(members, regression_train_n_points=96)
    for ensemble in (naive, learned):
        assert mae(ensemble.fit(series).predict(H), truth) < 0.1


def test_shap_values_point_at_the_lag_that_matters(cls):
    random, y = np.random.default_rng(0), np.zeros(400)
    for t in range(3, 400):
        y[t] = 0.9 * y[t - 3] + random.normal()
    series = as_series(y, ["y"])
    fitted = model(cls, input_chunk_length=4, output_chunk_length=1).fit(series)
    explainer = ShapExplainer(
        fitted, background_series=series[:16], batch_size=4096, shap_method="kernel"
    )
    values = explainer.explain(series[100:108]).get_explanation(1).to_dataframe()
    assert values.abs().mean().idxmax() == "y_target_lag-3"


def test_a_custom_dataset(cls):
    dataset = SequentialTorchTrainingDataset(
        waves()[:240], input_chunk_length=INPUT_SIZE, output_chunk_length=H
    )
    fitted = model(cls).fit_from_dataset(dataset)
    assert mae(backtest(fitted, waves()), waves()) < 1.3 * NOISE_FLOOR
    y, x = rectified_series()
    dataset = SequentialTorchTrainingDataset(
        y[:-60], future_covariates=x, input_chunk_length=LEARNING_INPUT_SIZE, output_chunk_length=1
    )
    assert learning_error(model(cls, **LEARNING).fit_from_dataset(dataset), y, x) < LEARNED


def test_validation_metrics_and_early_stopping(cls):
    stopper = EarlyStopping("val_MeanAbsoluteError", patience=1, min_delta=1.0)
    fitted = model(
        cls, {"callbacks": [stopper]}, n_epochs=9, torch_metrics=torchmetrics.MeanAbsoluteError()
    )
    fitted.fit(waves()[:240], val_series=waves()[240 - INPUT_SIZE :])
    logged = dict(fitted.trainer.callback_metrics)
    assert fitted.epochs_trained == 2
    expected = pytest.approx(mae(backtest(fitted, waves()), waves()), rel=1e-4)
    assert logged["val_loss"] == expected
    assert logged["val_MeanAbsoluteError"] == expected


RATE = KOSSModel.config_class.recipe.learning_rate


class Watcher(Callback):
    def on_train_end(self, trainer, module):
        self.optimizer, self.steps = trainer.optimizers[0], trainer.global_step


@pytest.mark.parametrize(
    ("settings", "steps", "kind", "first_rate", "last_rate"),
    [
        ({"max_steps": 4, "learning_rate": 0.01}, 4, torch.optim.AdamW, 0.01, 0),
        ({"n_epochs": 2, "optimizer_kwargs": {"lr": 0.02}}, 10, torch.optim.AdamW, 0.02, 0),
        ({"max_steps": 2, "optimizer_cls": torch.optim.SGD}, 2, torch.optim.SGD, RATE, 0),
        (
            {
                "n_epochs": 1,
                "lr_scheduler_cls": torch.optim.lr_scheduler.ExponentialLR,
                "lr_scheduler_kwargs": {"gamma": 0.5},
            },
            5,
            torch.optim.AdamW,
            RATE,
            RATE / 2,
        ),
    ],
)
def test_the_hosts_training_arguments_are_honoured(settings, steps, kind, first_rate, last_rate):
    watcher = Watcher()
    model(KOSSModel, {"callbacks": [watcher]}, **settings).fit(waves(), waves(seed=1))
    assert (watcher.steps, type(watcher.optimizer)) == (steps, kind)
    first, *others = watcher.optimizer.param_groups
    assert (first["initial_lr"], first["lr"]) == pytest.approx((first_rate, last_rate))
    if kind is torch.optim.AdamW:
        assert others[-1]["initial_lr"] < first_rate / 2  # the pretrained weights
        assert [first["weight_decay"], others[0]["weight_decay"]] == [0.01, 0]


def test_a_component_bounds_the_gain():
    floor = as_series(0.5 + np.arange(300) % 2 / 4, ["floor"])
    fitted = model(KOSSModel, max_steps=5, gain_bounds=("floor", 0.75))
    filters, seen = fitted.fit(waves(), past_covariates=floor).model.network.forecaster.filters, []
    filters.register_forward_hook(lambda *call: seen.append(call[2].seen.weight[0].numpy()))
    fitted.predict(H)
    assert (floor.values()[-INPUT_SIZE:] <= seen[0]).all()
    assert (seen[0] <= 0.75).all()


@pytest.mark.parametrize("steps", [0, None])
def test_koss_needs_no_lookback_and_takes_series_of_any_length(steps):
    series, truth = [waves()["a"][:280], waves()["b"][250:280]], waves(noise=0)
    fitted = KOSSModel(output_chunk_length=H, max_steps=steps, pl_trainer_kwargs=TRAINER).fit(
        series
    )
    for forecast, name, most in zip(fitted.predict(H, series), "ab", (0.06, 0.2), strict=True):
        assert mae(forecast, truth[name]) < most
    assert mae(backtest(fitted, waves()["c"], stride=H), waves()["c"]) < 1.3 * NOISE_FLOOR


def test_covariates_that_start_before_the_target_are_read_at_its_times():
    x = as_series(np.random.default_rng(0).normal(size=400))
    fitted = model(KOSSModel, max_steps=0).fit((3 * x)[57:300], future_covariates=x)
    assert mae(fitted.predict(H), 3 * x) < 0.3  # 2.4 without them


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hiden_size": 3}, "hiden_size"),
        ({"hidden_size": 0}, "hidden_size must be an integer from 1"),
        ({"input_chunk_length": 10**6}, "input_chunk_length must be an integer from 1 to 131072"),
        ({"n_epochs": 3, "max_steps": 9}, "give one"),
    ],
)
def test_a_bad_argument_is_refused_at_once(cls, settings, message):
    with pytest.raises(ValueError, match=message):
        model(cls, **settings)


def test_a_scaled_batch_size_reaches_the_next_fit(cls):
    fitted = cls(36, H, max_steps=2, pl_trainer_kwargs=TRAINER)
    found = fitted.scale_batch_size(waves(), init_val=2, max_trials=2, steps_per_trial=1)
    drawn = []
    fitted.trainer_params["callbacks"] = [
        LambdaCallback(on_train_start=lambda _, module: drawn.append(module.run.sampler))
    ]
    fitted.fit(waves())
    assert drawn[0].origins == found * drawn[0].width
