"""The Auto models, and `tune` for Darts."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from darts import metrics
from darts.utils.likelihood_models import QuantileRegression
from neuralforecast import NeuralForecast
from neuralforecast.common._base_auto import RayOptions
from neuralforecast.losses.pytorch import MAE, DistributionLoss, MQLoss
from ray import tune as ray_tune
from ray.tune.schedulers import ASHAScheduler

from koss_plugins import KOSS, AutoKOSS, AutoTimePro, KOSSModel, TimePro
from koss_plugins.networks import Recipe
from koss_plugins.tuning import tune
from tests.darts import helpers as in_darts
from tests.neuralforecast.helpers import QUIET, backtest, mae, panel
from tests.signals import INPUT_SIZE, NOISE_FLOOR, PERIOD, H

ROOT = Path(__file__).parents[2]
SMALL = {"input_size": INPUT_SIZE, "max_steps": 10, "accelerator": "cpu", **QUIET}
on_ray = pytest.mark.xdist_group("ray")


def small_config(cls, backend, **settings):
    config = cls.get_default_config(H, backend, 3)
    if backend == "optuna":
        return lambda trial: config(trial) | SMALL | settings
    return config | SMALL | settings


def scaled_error(frame, cls, val_size, stride, **settings):
    """The MAE of a plain model's backtest, with each series in units of its earlier changes."""
    found = backtest(frame, cls, held_out=val_size, step_size=stride, **settings)
    changes = frame.assign(y=frame.groupby("unique_id")["y"].diff().abs())
    units = changes[changes["ds"] <= frame["ds"].max() - val_size].groupby("unique_id")["y"].mean()
    return ((found["forecast"] - found["y"]).abs() / found["unique_id"].map(units)).mean()


def unequal(frame):
    return frame.assign(y=frame["y"] * 3.0 ** frame["unique_id"])


class Guarded(TimePro):
    def fit(self, dataset, **sizes):
        is_trial = sizes["val_size"] > 0
        assert not is_trial or dataset.temporal.max() < 1e3, "a trial was given test data"
        return super().fit(dataset, **sizes)


class AutoGuarded(AutoTimePro):
    model_class = Guarded


@on_ray
def test_an_auto_model_on_ray(cluster, tmp_path):
    frame = panel(steps=300 + H)
    frame.loc[frame["ds"] >= 300, "y"] = 1e6
    config = small_config(AutoTimePro, "ray", max_steps=20)
    asha = ASHAScheduler("percent", max_t=100, grace_period=20, reduction_factor=3)
    options = RayOptions(scheduler=asha)
    auto = AutoGuarded(H, 3, config=config, num_samples=6, alias="forecast", ray_options=options)
    forecaster = NeuralForecast([auto], freq=1)
    result = forecaster.cross_validation(frame, val_size=60)
    assert mae(result.drop(columns="y").merge(panel(steps=300 + H, noise=0))) < 0.07

    results, trials = forecaster.models[0].results, forecaster.models[0].trials
    assert (len(results), len(trials), results.num_errors) == (6, 6, 0)
    assert any(isinstance(lags, tuple) and PERIOD in lags for lags in trials["lags"])
    assert set(trials["status"]) == {"finished", "stopped"}
    default = scaled_error(frame.query("ds < 300"), TimePro, 60, 1, windows_batch_size=None)
    assert trials["loss"][0] == pytest.approx(default, rel=1e-4)
    best, winner = results.get_best_result(), trials.loc[trials["score"].idxmin()]
    assert best.metrics["final_loss"] == winner["loss"]
    assert forecaster.models[0].model.learning_rate == winner["learning_rate"]

    forecaster.save(str(tmp_path), overwrite=True)
    history = frame.query("ds < 300")
    assert NeuralForecast.load(str(tmp_path)).predict(history).equals(forecaster.predict(history))


@pytest.mark.parametrize("cls", [AutoKOSS, AutoTimePro])
def test_an_auto_model_on_optuna(cls, tmp_path):
    loss, width = MQLoss(quantiles=[0.1, 0.5, 0.9]), [3] * (cls is AutoTimePro)
    config = small_config(cls, "optuna")
    auto = cls(H, *width, loss=loss, config=config, num_samples=4, backend="optuna")
    forecaster = NeuralForecast([auto], freq=1)
    forecaster.fit(panel(), val_size=30)
    trials = forecaster.models[0].results.trials
    assert trials[0].params["learning_rate"] == cls.model_class.config_class.recipe.learning_rate
    first = "lags" if width else "omega_cutoff"
    assert {k for k, v in trials[1].params.items() if v != trials[0].params[k]} == {first}
    assert trials[3].params[first] == min(trials[:3], key=lambda t: t.value).params[first]
    assert forecaster.models[0].trials["score"].tolist() == [trial.value for trial in trials]

    forecast, truth = forecaster.predict(), panel(steps=300 + H, noise=0)
    assert mae(forecast.merge(truth), f"{cls.__name__}-median") < NOISE_FLOOR
    paths = forecaster.simulate(n_paths=50).groupby(["unique_id", "ds"], as_index=False).mean()
    assert mae(paths.merge(truth), cls.__name__) < NOISE_FLOOR
    _, found = forecaster.explain(horizons=[0], explainer="InputXGradient", verbose=False)
    assert found[cls.__name__]["insample"].abs().sum() > 0
    forecaster.save(str(tmp_path), overwrite=True)
    assert NeuralForecast.load(str(tmp_path)).predict().equals(forecast)


def tuned_on_optuna(frame, config, val_size=0, cls=AutoKOSS, **arguments):
    forecaster = NeuralForecast([cls(H, config=config, backend="optuna", **arguments)], freq=1)
    forecaster.fit(frame, val_size=val_size)
    return forecaster.models[0]


@pytest.mark.parametrize("auto", [AutoKOSS, AutoTimePro])
def test_the_default_lookback_fits_a_short_series(auto, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    forecaster = NeuralForecast([auto(h=12, num_samples=1, backend="optuna")], freq=1)
    monkeypatch.setattr(Recipe, "steps_for", lambda *_: 5)
    forecaster.fit(panel(steps=60))
    assert forecaster.models[0].model.input_size == 2048
    assert mae(forecaster.predict().merge(panel(steps=72, noise=0)), auto.__name__) < 0.1
    searched = forecaster.models[0].results.trials[0].distributions
    assert searched["input_size"].choices == (11, 22, None)  # of the 45 steps before validation


def test_a_clear_gain_is_kept_and_a_slight_one_is_not():
    def config(trial):
        cutoff = trial.suggest_float("omega_cutoff", 1.4, 1.6)
        periods = trial.suggest_categorical("periods", [(PERIOD,), ()])
        return SMALL | {"max_steps": 0, "omega_cutoff": cutoff, "periods": periods}

    auto = tuned_on_optuna(panel(), config, num_samples=12)
    trials = auto.trials
    assert trials["stage"].tolist() == ["baseline", *["omega_cutoff"] * 3, "periods"]
    assert trials["loss"][1:4].min() < trials["loss"][0]
    assert auto.model.network_config.omega_cutoff == 1.5
    assert auto.model.network_config.periods == (PERIOD,)


def test_series_count_alike_unless_a_validation_loss_is_given():
    frame, settings = unequal(panel()), SMALL | {"max_steps": 0}
    val_size = H + 2 * 63  # 64 origins, two steps apart
    scaled, raw = (
        tuned_on_optuna(frame, lambda _: settings, val_size, valid_loss=loss).trials["loss"][0]
        for loss in (None, MAE())
    )
    plain = {"max_steps": 0, "windows_batch_size": 256}
    assert scaled == pytest.approx(scaled_error(frame, KOSS, val_size, 2, **plain), rel=1e-4)
    expected = mae(backtest(frame, held_out=val_size, step_size=2, **plain))
    assert raw == pytest.approx(expected, rel=1e-4)


def test_a_distribution_is_scored_by_its_quantiles():
    levels = {"quantiles": [0.1, 0.5, 0.9]}
    normal, quantiles = (
        tuned_on_optuna(panel(), lambda _: SMALL | {"max_steps": 0}, loss=loss).trials["loss"][0]
        for loss in (DistributionLoss("Normal", **levels), MQLoss(**levels))
    )
    assert normal == pytest.approx(quantiles, rel=0.1)


def test_on_optuna_a_failure_ends_the_search_only_if_all_fail():
    def search(rates):
        def config(trial):
            return SMALL | {"learning_rate": trial.suggest_categorical("learning_rate", rates)}

        return tuned_on_optuna(panel(), config).model.learning_rate

    assert search([1e-3, 1e3]) == 1e-3
    with pytest.raises(RuntimeError, match=r"none of the 2 trials.*Lower learning_rate"):
        search([1e3, 1e4])


def test_bad_arguments_and_data_are_refused_before_any_trial():
    with pytest.raises(TypeError, match="did you mean 'hidden_size'"):
        AutoKOSS(H, config={"input_size": 8, "hiden_size": ray_tune.choice([4, 8])})
    with pytest.raises(ValueError, match="holds inf"):
        NeuralForecast([AutoKOSS(H)], freq=1).fit(panel().assign(y=np.inf))
    with pytest.raises(ValueError, match="val_size must hold a forecast"):
        tune(in_darts.model(KOSSModel), in_darts.waves(), val_size=290)
    with pytest.raises(TypeError, match="instance"):
        tune(KOSSModel, in_darts.waves())


@on_ray
def test_the_darts_example(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(ROOT / "examples/tuning.py"), run_name="__main__")
    (best, trials), template, history = names["tuned"], names["template"], names["history"]
    assert not template.model_created
    assert trials["stage"][:2].tolist() == ["baseline", "omega_cutoff"]
    winner = trials.loc[trials["score"].idxmin()]
    assert best.model_params["omega_cutoff"] == winner["omega_cutoff"]
    assert best.training_series == history

    held_out = names["VALIDATION"]
    default = template.untrained_model().fit(history[:-held_out])
    options = {"start": len(history) - held_out, "forecast_horizon": 12, "retrain": False}
    error = default.backtest(history, start_format="position", metric=metrics.mae, **options)
    unit = np.abs(np.diff(history[:-held_out].values(), axis=0)).mean()
    assert trials["loss"][0] == pytest.approx(error / unit, rel=1e-4)
    assert (tmp_path / "tuning.png").read_bytes().startswith(b"\x89PNG")


@on_ray
def test_darts_scores_a_likelihood_on_series_of_unequal_length(cluster):
    settings = {"input_chunk_length": None, "output_chunk_shift": 2, "max_steps": 0}
    model = in_darts.model(KOSSModel, likelihood=QuantileRegression(), **settings)
    series = [in_darts.waves(), in_darts.waves(100), in_darts.waves(seed=1)]
    trials = tune(model, series, num_samples=1, verbose=False).trials
    changes = np.abs(np.diff(series[0].values(), axis=0)).mean()
    assert 0.05 < trials["loss"][0] * changes < 0.1  # that of the noise alone is 0.056


@on_ray
def test_a_list_of_files_is_tuned(cluster, tmp_path):
    panel().to_parquet(tmp_path, partition_cols=["unique_id"])
    config = {"max_steps": 2, "learning_rate": ray_tune.choice([1e-3]), "logger": False}
    auto = AutoTimePro(H, config=config | {"input_size": None}, num_samples=1, alias="forecast")
    forecaster = NeuralForecast([auto], freq=1)
    forecaster.fit(sorted(map(str, tmp_path.iterdir())))
    found = forecaster.predict(panel()).merge(panel(steps=300 + H, noise=0))
    assert (found["forecast"] - found["y"]).abs().mean() < 0.08
