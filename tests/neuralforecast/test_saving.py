import copy
import inspect
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from neuralforecast import NeuralForecast
from neuralforecast.losses.pytorch import MQLoss

from koss_plugins import KOSS, TimePro
from tests.neuralforecast.helpers import fit, panel
from tests.signals import unusual_settings

HOST = {
    "h": 5,
    "input_size": 30,
    "windows_batch_size": 9,
    "hist_exog_list": ["x"],
    "scaler_type": "robust",
    "random_seed": 7,
}

RELOAD = """
import json, sys
import koss_plugins
from neuralforecast import NeuralForecast

getattr(koss_plugins, sys.argv[2])
forecaster = NeuralForecast.load(sys.argv[1])
model = forecaster.models[0]
settings = {**model.hparams, **vars(model.network_config), **vars(model.recipe)}
forecast = forecaster.predict().iloc[:, 2:].to_numpy().tolist()
print(json.dumps([type(model).__name__, settings, forecast], default=lambda x: type(x).__name__))
"""


def test_every_argument_survives_a_fresh_process(cls, tmp_path):
    settings = HOST | unusual_settings(cls) | ({"n_series": 3} if cls.MULTIVARIATE else {})
    for name, parameter in inspect.signature(cls).parameters.items():
        # One of TimePro's two branches has to stay.
        assert (
            name in ("loss", "host_arguments", "time_branch") or settings[name] != parameter.default
        )
    frame = panel().assign(x=lambda f: f["ds"] % 3 / 4, dt=lambda f: 60.0 + f["ds"] % 5)
    forecaster = fit(frame, cls, loss=MQLoss(level=[70]), **settings)
    forecaster.save(str(tmp_path), overwrite=True)

    output = subprocess.check_output([sys.executable, "-c", RELOAD, tmp_path, cls.__name__])
    name, loaded, forecast = json.loads(output.splitlines()[-1])
    assert name == cls.__name__
    assert {key: loaded[key] for key in settings} == settings
    np.testing.assert_allclose(forecast, forecaster.predict().iloc[:, 2:], rtol=1e-6)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_forecast_alike(cls, clone):
    forecaster = fit(panel(), cls, max_steps=3)
    assert clone(forecaster).predict().equals(forecaster.predict())


def test_timepro_without_its_time_branch_reloads(tmp_path):
    forecaster = fit(panel(), TimePro, time_branch=False, max_steps=3)
    forecaster.save(str(tmp_path), overwrite=True)
    assert NeuralForecast.load(str(tmp_path)).predict().equals(forecaster.predict())


def test_a_subclass_reloads_as_itself(tmp_path):
    class Mine(KOSS):
        pass

    fit(panel(), Mine, max_steps=1).save(str(tmp_path), overwrite=True)
    assert type(NeuralForecast.load(str(tmp_path)).models[0]) is Mine


def test_a_reloaded_model_trains_on_from_its_weights(tmp_path):
    fit(panel()).save(str(tmp_path), overwrite=True)
    forecaster = NeuralForecast.load(str(tmp_path))
    network = forecaster.models[0].network
    forecaster.fit(panel(noise=1.0))
    assert network.steps_trained == 40


def test_a_later_format_is_refused():
    model = KOSS(h=4, input_size=8)
    with pytest.raises(ValueError, match=r"saved in format 99.*upgrade"):
        model.load_state_dict(model.state_dict() | {"network._extra_state": torch.tensor(99)})


def test_damaged_weights_are_refused(cls, tmp_path):
    fit(panel(), cls, max_steps=0).models[0].save(str(path := tmp_path / "model.safetensors"))
    content = path.read_bytes()
    for first, count in ((len(content) // 2, len(content) // 2), (len(content) // 3, 8)):
        path.write_bytes(content[:first] + bytes(count) + content[first + count :])
        with pytest.raises(ValueError, match="the file is damaged"):
            cls.load(str(path))
