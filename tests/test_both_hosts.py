"""What holds across NeuralForecast and Darts."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from darts.utils.likelihood_models import QuantileRegression
from neuralforecast.losses.pytorch import MQLoss

import koss_plugins
from tests.darts import helpers as in_darts
from tests.neuralforecast import helpers as in_neuralforecast
from tests.signals import LEARNED, NOISE_FLOOR, H


@pytest.mark.parametrize("name", ["KOSS", "TimePro"])
def test_the_same_weights_and_window_give_the_same_forecast(name):
    random = np.random.default_rng(0)
    y, (past, future) = in_darts.waves(306).values().T, random.uniform(1, 2, size=(2, 306))
    y[1, 290:295] = np.nan
    static = pd.DataFrame({"size": [1.0, 5.0, 2.0]})
    own = {"dt_column": "p", "gain_bounds": (0.1, 0.9)} if name == "KOSS" else {}

    columns = {"p": np.tile(past, (3, 1)), "f": np.tile(future, (3, 1))}
    frame = in_neuralforecast.long_frame(y=y, available_mask=~np.isnan(y) * 1.0, **columns)
    lists = {"hist_exog_list": ["p"], "futr_exog_list": ["f"], "stat_exog_list": ["size"]}
    forecaster = in_neuralforecast.fit(
        frame.query("ds < 300"),
        getattr(koss_plugins, name),
        static.assign(unique_id=range(3)),
        loss=MQLoss(quantiles=[0.1, 0.5, 0.9]),
        **lists | own,
    )
    expected = forecaster.predict(futr_df=frame.query("ds >= 300")).iloc[:, 2:].to_numpy()

    likelihood = QuantileRegression([0.1, 0.5, 0.9])
    twin = in_darts.model(getattr(koss_plugins, f"{name}Model"), likelihood=likelihood, **own)
    series = in_darts.as_series(y[:, :300], static_covariates=static)
    twin.fit(series, in_darts.as_series(past, ["p"]), in_darts.as_series(future, ["f"]), epochs=1)
    twin.model.network.load_state_dict(forecaster.models[0].network.state_dict())
    found = twin.predict(H, predict_likelihood_parameters=True).values().reshape(H, 3, 3)
    np.testing.assert_allclose(found.swapaxes(0, 1).reshape(-1, 3), expected, atol=1e-5)


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "darts", None)
    monkeypatch.delitem(sys.modules, "koss_plugins.adapters.darts", raising=False)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[darts\]"'):
        _ = koss_plugins.KOSSModel


def test_two_processes_train_one_model(tmp_path):
    command = [sys.executable, "-m", "tests.distributed_fit", tmp_path]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[1], timeout=240)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert list(first) == ["KOSS", "TimePro", "KOSSModel", "TimeProModel"]
    for name, found in first.items():
        assert found["weights"] == second[name]["weights"]
        assert found["first_window"] != second[name]["first_window"]
        assert found["error"] < 1.4 * NOISE_FLOOR
        assert found["learning_error"] < LEARNED
