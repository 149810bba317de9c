"""A model saved by a release opens in every later one, and forecasts as it did.

To add the files of a new format version: `python -m tests.neuralforecast.test_released_models`.
"""

from pathlib import Path

import numpy as np
import pytest
import torch
from neuralforecast import NeuralForecast
from neuralforecast.losses.pytorch import MQLoss

import koss_plugins
from koss_plugins.deploy import Stream, export
from koss_plugins.insight import describe
from koss_plugins.networks.filtering import FilterNetwork
from koss_plugins.networks.formats import FORMAT_VERSION
from tests.deploy.cases import QUICK, loaded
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


def holding(model, steps=0):
    forecaster = NeuralForecast(models=[model], freq=1)
    forecaster.models[0].trainer_kwargs["max_steps"] = steps  # with 0, `fit` only takes in the data
    forecaster.fit(frame())
    return forecaster


def released(cls, version):
    path = SAVED / f"{cls.__name__}-{version}"
    return cls.load(str(path.with_suffix(".safetensors"))), np.loadtxt(path.with_suffix(".txt"))


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_released_model_forecasts_as_it_did_also_when_saved_again(cls, version, tmp_path):
    model, expected = released(cls, version)
    model.save(again := str(tmp_path / "again.safetensors"))
    for opened in (model, cls.load(again)):
        np.testing.assert_allclose(holding(opened).predict().iloc[:, 2:], expected, atol=1e-4)


def test_an_earlier_model_exports_and_a_fit_starts_a_new_network(cls, tmp_path):
    model, expected = released(cls, 3)
    forecaster = holding(model)
    layout = export(forecaster, tmp_path / f"model{QUICK}")
    rows = frame().query(f"ds >= {120 - layout.input_size}")
    y, *past = (
        torch.tensor(x.to_numpy("f4")).view(-1, layout.series, layout.input_size)
        for x in (rows["y"].where(rows["available_mask"] > 0), *(rows[k] for k in layout.past))
    )
    found = loaded(tmp_path / f"model{QUICK}")(y, torch.stack(past, 2))
    np.testing.assert_allclose(found.flatten(0, 2), expected, atol=1e-4)
    for use in (Stream, describe):
        with pytest.raises(ValueError, match="to stream or describe it, fit it again"):
            use(forecaster)
    refitted = holding(model, steps=5)
    assert isinstance(refitted.models[0].network, FilterNetwork)
    np.testing.assert_allclose(refitted.predict().iloc[:, 2], expected[:, 0], atol=1)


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
