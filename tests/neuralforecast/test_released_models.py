"""A model saved by a release opens in every later one, and forecasts as it did.

To add the files of a new format version: `python -m tests.neuralforecast.test_released_models`.
"""

from pathlib import Path

import numpy as np
import pytest
from neuralforecast import NeuralForecast
from neuralforecast.losses.pytorch import MQLoss

import koss_plugins
from koss_plugins.networks.migration import FORMAT_VERSION
from tests.neuralforecast.helpers import fit, panel

SAVED = Path(__file__).parent / "saved"


def frame():
    plain = panel(steps=120, noise=0)
    wobble = np.sin(plain["ds"] ** 2.0)
    return plain.assign(
        y=plain["y"] + wobble / 3,
        x=wobble,
        dt=1 + plain["ds"] % 3 / 4,
        available_mask=(plain["ds"] != 110) * 1.0,
    )


def forecast(model):
    forecaster = NeuralForecast(models=[model], freq=1)
    forecaster.models[0].trainer_kwargs["max_steps"] = 0  # so that `fit` only takes in the data
    forecaster.fit(frame())
    return forecaster.predict().iloc[:, 2:].to_numpy()


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_released_model_forecasts_as_it_did(cls, version):
    path = SAVED / f"{cls.__name__}-{version}"
    found = forecast(cls.load(str(path.with_suffix(".safetensors"))))
    np.testing.assert_allclose(found, np.loadtxt(path.with_suffix(".txt")), atol=1e-4)


def test_a_model_of_the_first_format_trains_on(cls):
    model = cls.load(str(SAVED / f"{cls.__name__}-1.safetensors"))
    model.trainer_kwargs["max_steps"] = 5
    forecaster = NeuralForecast(models=[model], freq=1)
    forecaster.fit(frame())
    assert forecaster.models[0].network.head.stretch.weight.any()
    expected = np.loadtxt(SAVED / f"{cls.__name__}-1.txt")
    np.testing.assert_allclose(forecaster.predict().iloc[:, 2:], expected, atol=0.1)


if __name__ == "__main__":
    SAVED.mkdir(exist_ok=True)
    for name in ("KOSS", "TimePro"):
        tiny = {"hidden_size": 4, "state_size": 2, "head_size": 4, "max_steps": 80}
        tiny |= {"dt_column": "dt"} if name == "KOSS" else {}
        settings = {"hist_exog_list": ["x"], "loss": MQLoss(level=[80]), **tiny}
        forecaster = fit(frame(), getattr(koss_plugins, name), **settings)
        path = SAVED / f"{name}-{FORMAT_VERSION}"
        forecaster.models[0].save(str(path.with_suffix(".safetensors")))
        np.savetxt(path.with_suffix(".txt"), forecaster.predict().iloc[:, 2:], fmt="%.6f")
