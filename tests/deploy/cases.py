"""Fitted models with every kind of input, the raw inputs of one window, and the host's forecast."""

import functools
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from darts.utils.likelihood_models import GaussianLikelihood
from neuralforecast import NeuralForecast
from neuralforecast.losses.pytorch import DistributionLoss, MQLoss

from koss_plugins import KOSS, KOSSModel, TimePro, TimeProModel
from tests.darts import helpers as in_darts
from tests.neuralforecast import helpers as in_neuralforecast
from tests.signals import INPUT_SIZE, H

RANDOM = np.random.default_rng(0)
Y = 5 + in_darts.waves(306).values().T.astype(float)
Y[1, 290:294] = np.nan
DT, KNOWN = RANDOM.uniform(30, 90, size=(2, 306))
DAY = RANDOM.choice(["holiday", "workday"], 306)
SIZE = np.array([1.0, 5.0, 2.0])
PAST, SPAN = slice(300 - INPUT_SIZE, 300), slice(300 - INPUT_SIZE, 306)


class Case(NamedTuple):
    model: Any
    inputs: dict[str, np.ndarray]
    """Each is (1, series, ...)."""
    expected: np.ndarray
    """(series, horizon, outputs)"""


def _inputs(future, dtype):
    shared = {"past": DT[None, PAST], "future": np.stack(future)[:, SPAN]}
    inputs = {"y": Y[:, PAST]} | {name: np.stack([x] * 3) for name, x in shared.items()}
    return {k: x[None].astype(dtype) for k, x in (inputs | {"static": SIZE[:, None]}).items()}


def frame():
    columns = {"dt": DT, "known": KNOWN, "day": DAY}
    tiled = {name: np.tile(x, (3, 1)) for name, x in columns.items()}
    y = np.nan_to_num(Y, nan=15)
    return in_neuralforecast.long_frame(y=y, available_mask=~np.isnan(Y) * 1.0, **tiled)


def _of_neuralforecast(cls, local_scaler, columns, **settings):
    model = in_neuralforecast.model(
        cls,
        hist_exog_list=["dt"],
        futr_exog_list=["day", "known"],
        stat_exog_list=["size"],
        cat_exog_list=["day"],
        categorical_cardinalities={"day": 2},
        **settings,
    )
    scalers = {"local_scaler_type": local_scaler, "local_static_scaler_type": "standard"}
    forecaster = NeuralForecast([model], freq=1, **scalers)
    forecaster.fit(frame().query("ds < 300"), pd.DataFrame({"unique_id": range(3), "size": SIZE}))
    if forecaster.models[0].network.extrapolation is None:  # with it, a fit leaves the map out
        forecaster.models[0].network.window_map.percent.values = (30, 90)
    found = forecaster.predict(futr_df=frame().query("ds >= 300")).iloc[:, columns]
    inputs = _inputs([1.0 + (DAY == "workday"), KNOWN], np.float32)
    return Case(forecaster, inputs, found.to_numpy().reshape(3, H, -1))


def darts_data(dtype):
    static = pd.DataFrame({"size": SIZE})
    return {
        "series": in_darts.as_series(Y[:, :300], dtype=dtype, static_covariates=static),
        "past_covariates": in_darts.as_series(DT, ["dt"], dtype),
        "future_covariates": in_darts.as_series(KNOWN, ["known"], dtype),
    }


def _of_darts(cls, dtype, **settings):
    model = in_darts.model(cls, **settings).fit(**darts_data(dtype))
    model.model.network.window_map.percent.values = (30, 90)
    found = model.predict(H, predict_likelihood_parameters=model.likelihood is not None).values()
    return Case(model, _inputs([KNOWN], dtype), found.reshape(H, 3, -1).swapaxes(0, 1))


@functools.cache
def case(name):
    if name == "KOSS":
        settings = {"loss": MQLoss(level=[80]), "scaler_type": "robust", "dt_column": "dt"}
        return _of_neuralforecast(KOSS, "standard", slice(2, None), **settings)
    if name == "TimePro":
        settings = {"loss": DistributionLoss("Normal", return_params=True), "scaler_type": "revin"}
        return _of_neuralforecast(TimePro, None, slice(-2, None), **settings)
    if name == "KOSSModel":
        return _of_darts(
            KOSSModel, np.float64, likelihood=GaussianLikelihood(), gain_bounds=(0.1, 1)
        )
    return _of_darts(TimeProModel, np.float32, differencing=True)


# TorchScript is the quickest to write, for as long as torch has it.
QUICK = ".pt" if hasattr(torch.jit, "trace") else ".pt2"


def loaded(path):
    return torch.jit.load(path) if path.suffix == ".pt" else torch.export.load(path).module()
