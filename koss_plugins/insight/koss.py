"""KOSS's tables: what its filter believed, and what its derivative lets through."""

import math
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from koss_plugins.adapters.standalone import History
from koss_plugins.insight.watching import batches, spaced
from koss_plugins.layers.normalisation import standardise

_SPECTRUM_WINDOWS = 2048
_PROBE_LENGTH = 257


def _passes(history: History, ends: Tensor) -> Tensor:
    """The filtered value, the forward pass's gain and its prior: (3, series, window, time)."""
    model, network = history.model, history.model.network
    window = model.window(history.windows(ends)[0])
    raw = standardise(window.values, window.mask)
    x, mask = raw.values.flatten(0, 1), window.mask.flatten(0, 1)
    causal = network.filter.causal(x, mask, *network.filter_controls(window))
    prior = (causal.values - causal.gain * causal.innovation).view_as(raw.values)
    seen = network.filtered(window)[0]
    filtered = model.unscale(seen.shift + seen.scale * seen.values)
    filtered = torch.where(window.mask.any(-1, keepdim=True), filtered, torch.nan)
    found = filtered, causal.gain.view_as(prior), model.unscale(raw.shift + raw.scale * prior)
    return torch.stack(found).transpose(1, 2)


def _filter_table(history: History) -> pd.DataFrame:
    """Windows overlap by half, and each step is taken from the one in which it is late."""
    y, size = history.inputs.y, history.model.layout.input_size
    steps, half = y.shape[-1], max(1, size // 2)
    ends = torch.arange(steps, 0, -half).flip(0).clamp(min=min(size, steps)).unique()
    passes = torch.cat([_passes(history, part) for part in batches(history, ends)], dim=2)
    rows = torch.arange(steps)
    window = torch.searchsorted(ends, rows, right=True)
    filtered, gain, prior = passes[:, :, window, rows - ends[window] + size]
    columns = {"observed": y, "filtered": filtered, "gain": gain, "innovation": y - prior}
    index = pd.MultiIndex.from_product([history.names, history.times], names=["series", "time"])
    return pd.DataFrame({k: x.flatten().numpy() for k, x in columns.items()}, index).reset_index()


def _spectrum_table(histories: list[History]) -> pd.DataFrame:
    """The derivative acts on tokens, so a cycle shorter than two of them reaches it as an alias."""
    network, size = histories[0].model.network, histories[0].model.layout.input_size
    power = torch.zeros(size // 2 + 1)
    for history in histories[:_SPECTRUM_WINDOWS]:
        steps = len(history.times)
        most = max(1, _SPECTRUM_WINDOWS // (len(histories) * len(history.names)))
        window = history.model.window(history.windows(spaced(min(size, steps), steps, most))[0])
        tapered = network.filtered(window)[0].values * torch.hann_window(size)
        power += torch.fft.rfft(tapered).abs().square().sum((0, 1))

    cycles = np.arange(1, len(power)) / size
    frequency = 2 * math.pi * cycles * network.tokeniser.patches.length
    alias = np.abs((frequency + math.pi) % (2 * math.pi) - math.pi).clip(min=1e-3)
    middle = _PROBE_LENGTH // 2
    weights = network.blocks[0].derivative.as_matrix(_PROBE_LENGTH)[middle].numpy()
    response = np.sin(np.outer(alias, np.arange(_PROBE_LENGTH) - middle)) @ weights
    share = (power[1:] / power[1:].sum().clamp(min=1e-30)).numpy()
    columns = {"period": 1 / cycles, "frequency": frequency, "power": share}
    return pd.DataFrame(columns | {"pass_band": (response / alias).clip(0, 1)})


def tables(histories: list[History], chosen: set[Any]) -> dict[str, pd.DataFrame]:
    filtered = pd.concat(map(_filter_table, histories))
    filtered = filtered[filtered["series"].isin(chosen)].reset_index(drop=True)
    return {"filter": filtered, "spectrum": _spectrum_table(histories)}
