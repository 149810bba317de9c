"""The Auto models, and `tune` for Darts."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from darts import metrics
from neuralforecast import NeuralForecast
from neuralforecast.losses.pytorch import MQLoss
from ray import tune as ray_tune

from koss_plugins import AutoKOSS, AutoTimePro, KOSSModel, TimePro
from koss_plugins.tuning import tune
from tests.darts import helpers as in_darts
from tests.neuralforecast.helpers import QUIET, fit, mae, panel
from tests.signals import INPUT_SIZE, NOISE_FLOOR, PERIOD, H

ROOT = Path(__file__).parents[2]
SMALL = {"input_size": INPUT_SIZE, "max_steps": 10, "accelerator": "cpu", **QUIET}
on_ray = pytest.mark.xdist_group("ray")


def small_config(cls, backend, **settings):
    config = cls.get_default_config(H, backend, 3)
    if backend == "optuna":
        return lambda trial: config(trial) | SMALL | settings
    return config | SMALL | settings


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
    auto = AutoGuarded(H, 3, config=config, num_samples=9, alias="forecast")
    forecaster = NeuralForecast([auto], freq=1)
    result = forecaster.cross_validation(frame, val_size=60)
    assert mae(result.drop(columns="y").merge(panel(steps=300 + H, noise=0))) < 0.07

    results = forecaster.models[0].results
    trials = results.get_dataframe()
    assert (len(trials), results.num_errors) == (9, 0)
    assert any(isinstance(lags, tuple) and PERIOD in lags for lags in trials["config/lags"])
    assert trials["final_loss"].isna().any()  # ASHA stopped some
    checks = {"val_size": 60, "val_check_steps": 4, "num_sanity_val_steps": 0}
    default = fit(frame.query("ds < 300"), TimePro, windows_batch_size=None, **checks).models[0]
    assert trials["final_loss"][0] == pytest.approx(default.valid_trajectories[-1][1], rel=1e-4)
    best = results.get_best_result()
    assert best.metrics["loss"] == trials["final_loss"].min()
    assert forecaster.models[0].model.learning_rate == best.config["learning_rate"]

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

    forecast, truth = forecaster.predict(), panel(steps=300 + H, noise=0)
    assert mae(forecast.merge(truth), f"{cls.__name__}-median") < NOISE_FLOOR
    paths = forecaster.simulate(n_paths=50).groupby(["unique_id", "ds"], as_index=False).mean()
    assert mae(paths.merge(truth), cls.__name__) < NOISE_FLOOR
    _, found = forecaster.explain(horizons=[0], explainer="InputXGradient", verbose=False)
    assert found[cls.__name__]["insample"].abs().sum() > 0
    forecaster.save(str(tmp_path), overwrite=True)
    assert NeuralForecast.load(str(tmp_path)).predict().equals(forecast)


@pytest.mark.parametrize("auto", [AutoKOSS, AutoTimePro])
def test_the_default_lookback_fits_a_short_series(auto, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    forecaster = NeuralForecast([auto(h=12, num_samples=1, backend="optuna")], freq=1)
    monkeypatch.setitem(auto.model_class.__init__.__kwdefaults__, "max_steps", 5)
    forecaster.fit(panel(steps=60))
    assert forecaster.models[0].model.input_size == 2048
    assert mae(forecaster.predict().merge(panel(steps=72, noise=0)), auto.__name__) < 0.1


def test_on_optuna_a_failure_ends_the_search_only_if_all_fail():
    def search(rates):
        def config(trial):
            return SMALL | {"learning_rate": trial.suggest_categorical("learning_rate", rates)}

        forecaster = NeuralForecast([AutoKOSS(H, config=config, backend="optuna")], freq=1)
        forecaster.fit(panel())
        return forecaster.models[0].model.learning_rate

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
    default = template.untrained_model().fit(history[:-held_out], val_series=history[-60:])
    options = {"start": len(history) - held_out, "forecast_horizon": 12, "retrain": False}
    score = default.backtest(history, start_format="position", metric=metrics.mae, **options)
    assert trials["score"][0] == pytest.approx(score, rel=1e-4)
    assert (tmp_path / "tuning.png").read_bytes().startswith(b"\x89PNG")


def test_a_list_of_files_is_tuned(tmp_path):
    panel().to_parquet(tmp_path, partition_cols=["unique_id"])
    config = {"max_steps": 2, "learning_rate": ray_tune.choice([1e-3]), "logger": False}
    auto = AutoTimePro(H, config=config | {"input_size": None}, num_samples=1, alias="forecast")
    forecaster = NeuralForecast([auto], freq=1)
    forecaster.fit(sorted(map(str, tmp_path.iterdir())))
    found = forecaster.predict(panel()).merge(panel(steps=300 + H, noise=0))
    assert (found["forecast"] - found["y"]).abs().mean() < 0.08
