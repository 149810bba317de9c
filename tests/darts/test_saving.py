"""Every loader, with safe loading left on.

To add the files of a new format version: `python -m tests.darts.test_saving`.
"""

import inspect
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from darts.utils.likelihood_models import QuantileRegression

import koss_plugins
from koss_plugins import KOSSModel, TimeProModel
from koss_plugins._saved.koss import SavedKOSS
from koss_plugins.networks import KOSSNetwork
from koss_plugins.networks.formats import FORMAT_VERSION
from tests.darts.helpers import (
    LEARNING,
    as_series,
    backtest,
    learning_error,
    mae,
    model,
    rectified_series,
    waves,
)
from tests.signals import LEARNED, NOISE_FLOOR, H, unusual_settings

SAVED = Path(__file__).parent / "saved"
RELOAD = """
import json, sys
import koss_plugins

found = {}
for name in ("KOSSModel", "TimeProModel"):
    cls = getattr(koss_plugins, name)
    path, place = f"{sys.argv[1]}/{name}.pt", {"model_name": name, "work_dir": sys.argv[1]}
    loaded = cls.load(path)
    data = loaded.training_series, loaded.past_covariate_series
    blank = lambda: cls(**loaded.model_params | {"save_checkpoints": False})
    models = [loaded, cls.load_from_checkpoint(**place, best=False), blank(), blank()]
    models[2].load_weights(path)
    models[3].load_weights_from_checkpoint(**place, best=False)
    forecasts = [m.predict(5, *data, predict_likelihood_parameters=True) for m in models]
    network = loaded.model.network
    settings = loaded.model_params | vars(loaded.model.recipe) | vars(network.config)
    found[name] = settings, [forecast.values().tolist() for forecast in forecasts]
print(json.dumps([found, sorted({"neuralforecast", "ray"} & sys.modules.keys())], default=str))
"""


def test_every_argument_survives_every_loader_in_a_fresh_process(tmp_path):
    covariates = as_series([np.arange(300) % 3 / 4, 60 + np.arange(300) % 5], ["x", "dt"])
    chunks = {"input_chunk_length": 30, "output_chunk_length": 5, "output_chunk_shift": 2}
    expected = {}
    for cls in (KOSSModel, TimeProModel):
        name = cls.__name__
        settings = unusual_settings(cls) | chunks | {"use_static_covariates": False}
        for argument, parameter in inspect.signature(cls.__init__).parameters.items():
            # One of TimePro's two branches has to stay.
            exempt = argument in ("self", "host_arguments", "time_branch")
            assert exempt or settings[argument] != parameter.default
        place = {"model_name": name, "work_dir": str(tmp_path), "save_checkpoints": True}
        fitted = model(cls, likelihood=QuantileRegression([0.2, 0.5, 0.8]), **settings, **place)
        fitted.fit(waves(), past_covariates=covariates).save(str(tmp_path / f"{name}.pt"))
        expected[name] = settings, fitted.predict(5, predict_likelihood_parameters=True).values()

    output = subprocess.check_output([sys.executable, "-c", RELOAD, tmp_path])
    found, other_imports = json.loads(output.splitlines()[-1])
    assert other_imports == []
    for name, (settings, forecast) in expected.items():
        loaded, forecasts = found[name]
        assert {key: loaded[key] for key in settings} == settings
        np.testing.assert_allclose(forecasts, [forecast] * 4, rtol=1e-6)


@pytest.mark.parametrize("clean", [False, True])
def test_saving_a_loaded_model_keeps_its_weights(cls, fitted, tmp_path, clean):
    first, second = str(tmp_path / "first.pt"), str(tmp_path / "second.pt")
    fitted.save(first)
    refitted = model(cls, max_steps=1).fit(waves(seed=5))
    refitted.save(second)
    refitted.load_weights(first)
    for loaded in (cls.load(first), refitted):
        loaded.save(second, clean=clean)
        assert cls.load(second).predict(H, waves()) == fitted.predict(H, waves())


def test_an_unfitted_model_inherits_no_weights_from_the_file_it_replaces(cls, fitted, tmp_path):
    path = str(tmp_path / "model.pt")
    fitted.save(path)
    model(cls).save(path)
    assert not cls.load(path).model_created


def test_damaged_weights_are_refused(cls, fitted, tmp_path):
    fitted.save(path := str(tmp_path / "model.pt"))
    weights = Path(f"{path}.ckpt")
    content, start = weights.read_bytes(), weights.stat().st_size // 8
    weights.write_bytes(content[:start] + bytes(1000) + content[start + 1000 :])
    for load in (cls.load, model(cls).load_weights):
        with pytest.raises(ValueError, match="the file is damaged"):
            load(path)


def test_a_subclass_reloads_as_itself(tmp_path):
    Mine(36, H, max_steps=1).fit(waves(), verbose=False).save(str(tmp_path / "mine.pt"))
    assert type(KOSSModel.load(str(tmp_path / "mine.pt"))) is Mine


class Mine(KOSSModel):
    pass


def test_resuming_from_a_checkpoint(cls, tmp_path):
    place = {"model_name": "run", "work_dir": str(tmp_path)}
    first = model(cls, n_epochs=1, save_checkpoints=True, **place)
    steps = first.fit(waves()[:240]).trainer.global_step
    resumed = cls.load_from_checkpoint(**place, best=False).fit(waves()[:240], epochs=3)
    assert (resumed.epochs_trained, resumed.trainer.global_step) == (3, 3 * steps)
    assert isinstance(resumed.model.train_criterion, torch.nn.L1Loss)
    assert mae(backtest(resumed, waves()), waves()) < 1.3 * NOISE_FLOOR

    (y, x), place["model_name"] = rectified_series(), "learning"
    by_epochs = {name: value for name, value in LEARNING.items() if name != "max_steps"}
    first = model(cls, n_epochs=1, save_checkpoints=True, **by_epochs | place)
    assert learning_error(first.fit(y[:-60], future_covariates=x), y, x) > LEARNED
    resumed = cls.load_from_checkpoint(**place, best=False)
    assert learning_error(resumed.fit(y[:-60], future_covariates=x, epochs=9), y, x) < LEARNED


def test_fitting_a_checkpoint_of_an_earlier_koss_starts_a_new_network(tmp_path, monkeypatch):
    shutil.copytree(SAVED / "run-2", tmp_path / "run-2")
    monkeypatch.chdir(tmp_path)
    loaded = KOSSModel.load_from_checkpoint("run-2", ".", best=False)
    assert isinstance(loaded.model.network, SavedKOSS)
    assert isinstance(loaded.fit(waves()[:240], epochs=2).model.network, KOSSNetwork)
    assert mae(loaded.predict(H), waves()) < 0.5


def test_fine_tuning_moves_only_what_is_unfrozen(cls, tmp_path):
    y, x = rectified_series()
    base = model(cls, **LEARNING | {"max_steps": 1}).fit(y, future_covariates=x)
    base.save(str(tmp_path / "base.pt"))
    layer = "network.drivers."
    tuned = model(cls, **LEARNING, enable_finetuning={"unfreeze": [f"{layer}*"]})
    tuned.load_weights(str(tmp_path / "base.pt"))
    tuned.fit(y, future_covariates=x)
    before = dict(base.model.named_parameters())
    moved = {name for name, p in tuned.model.named_parameters() if not p.equal(before[name])}
    assert moved == {name for name in before if name.startswith(layer)}


def released_data():
    wobble = np.sin(np.arange(120) ** 2.0)
    values = waves(120, noise=0).values().T + wobble / 3
    values[:, 110] = np.nan
    static = pd.DataFrame({"size": [1.0, 2.0, 4.0]})
    return {
        "series": as_series(values, ["a", "b", "c"], static_covariates=static),
        "past_covariates": as_series(wobble, ["x"]),
    }


def tiny(cls):
    sizes = {"hidden_size": 4, "state_size": 2, "head_size": 4, "max_steps": 80}
    return model(cls, likelihood=QuantileRegression([0.1, 0.5, 0.9]), **sizes)


def released_forecast(fitted):
    return fitted.predict(H, **released_data(), predict_likelihood_parameters=True).values()


def test_a_released_model_forecasts_as_it_did_also_when_saved_again(cls, tmp_path):
    paths = sorted(SAVED.glob(f"{cls.__name__}-*.pt"))
    assert SAVED / f"{cls.__name__}-{FORMAT_VERSION}.pt" in paths
    for path in paths:
        weights_only = tiny(cls)
        weights_only.load_weights(str(path))
        cls.load(str(path)).save(again := str(tmp_path / "again.pt"))
        for loaded in (cls.load(str(path)), weights_only, cls.load(again)):
            expected = np.loadtxt(path.with_suffix(".txt"))
            np.testing.assert_allclose(released_forecast(loaded), expected, atol=1e-4)


if __name__ == "__main__":
    SAVED.mkdir(exist_ok=True)
    for name in ("KOSSModel", "TimeProModel"):
        fitted = tiny(getattr(koss_plugins, name)).fit(**released_data())
        fitted.work_dir = "darts_logs"  # the default holds this machine's path
        fitted.save(str(SAVED / f"{name}-{FORMAT_VERSION}.pt"), clean=True)
        np.savetxt(SAVED / f"{name}-{FORMAT_VERSION}.txt", released_forecast(fitted), fmt="%.6f")
