"""KOSS's tables: what its filters believed, and what its derivative lets through."""

import math
from typing import Any

import numpy as np
import pandas as pd
import torch

from koss_plugins.adapters.standalone import History
from koss_plugins.insight.watching import spaced
from koss_plugins.layers.normalisation import standardise
from koss_plugins.layers.time_axis import WHOLE

_SPECTRUM_WINDOWS = 2048
_IMPULSE_LENGTH = 2048


def _filter_table(history: History) -> pd.DataFrame:
    filtered, gain, innovation = history.estimates(history.model.lookback)
    columns = {
        "observed": history.inputs.y,
        "filtered": filtered,
        "gain": gain,
        "innovation": innovation,
    }
    index = pd.MultiIndex.from_product([history.names, history.times], names=["series", "time"])
    return pd.DataFrame({k: x.flatten().numpy() for k, x in columns.items()}, index).reset_index()


def _spectrum_table(histories: list[History]) -> pd.DataFrame:
    model = histories[0].model
    size = min(model.layout.input_size, max(len(history.times) for history in histories))
    power = torch.zeros(size // 2 + 1)
    for history in histories[:_SPECTRUM_WINDOWS]:
        steps = len(history.times)
        most = max(1, min(_SPECTRUM_WINDOWS, steps) // (len(histories) * len(history.names)))
        y = history.windows(spaced(min(size, steps), steps, most)).y[..., -size:]
        tapered = standardise(y, ~y.isnan()).values * torch.hann_window(size)
        power += torch.fft.rfft(tapered).abs().square().sum((0, 1))

    cycles = np.arange(1, len(power)) / size
    frequency, impulse = 2 * math.pi * cycles, torch.eye(_IMPULSE_LENGTH, 1)[None]
    kernel = model.network.forecaster.filters.derivative(impulse, WHOLE).flatten().numpy()
    response = np.abs(np.exp(-1j * np.outer(frequency, np.arange(_IMPULSE_LENGTH))) @ kernel)
    share = (power[1:] / power[1:].sum().clamp(min=1e-30)).numpy()
    columns = {"period": 1 / cycles, "frequency": frequency, "power": share}
    return pd.DataFrame(columns | {"pass_band": (response / frequency).clip(0, 1)})


def tables(histories: list[History], chosen: set[Any]) -> dict[str, pd.DataFrame]:
    filtered = pd.concat(map(_filter_table, histories))
    filtered = filtered[filtered["series"].isin(chosen)].reset_index(drop=True)
    return {"filter": filtered, "spectrum": _spectrum_table(histories)}
