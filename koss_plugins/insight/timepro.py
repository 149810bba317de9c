"""TimePro's tables: which series act together, and which delays matter."""

from typing import Any

import pandas as pd
import torch
from torch import Tensor

from koss_plugins.adapters.standalone import History
from koss_plugins.insight.watching import batches, inputs_of, spaced

MOST_SERIES = 2000
_MOST_WINDOWS = 128
_MOST_ROWS = 4_000_000


def weights_at(history: History, ends: Tensor, picked: list[int]) -> dict[str, Tensor]:
    """For each window, the mean over the blocks at the last token of its history.

    "correlation" is (windows, series, source), and "lag_weights" (windows, series, signal, lag).
    """
    model, network = history.model, history.model.network
    token = -(-model.layout.input_size // network.tokeniser.patches.length) - 1
    mixings = [block.variable.mixing for block in network.blocks if block.variable is not None]
    branches = [block.time for block in network.blocks if block.time is not None]
    sources = torch.zeros(len(history.names), len(picked))
    sources[picked, range(len(picked))] = 1
    found: dict[str, list[Tensor]] = {"correlation": [], "lag_weights": []}
    for part in batches(history, ends):
        with inputs_of(mixings) as mixed, inputs_of(branches) as lagged:
            network(model.window(history.windows(part)[0]))
        S = [m(X[:, token], sources) for m, (X, _) in zip(mixings, mixed, strict=True)]
        w = [b.weights(U[:, token]) for b, (_, U) in zip(branches, lagged, strict=True)]
        w = [each.unflatten(-1, (-1, len(network.lag_windows.lags))) for each in w]
        for kind, by_block in zip(found, (S, w), strict=True):
            found[kind] += [torch.stack(by_block).mean(0)[:, picked]] if by_block else []
    return {kind: torch.cat(parts) for kind, parts in found.items() if parts}


def _tables_of(history: History, chosen: set[Any], rows: int) -> dict[str, pd.DataFrame]:
    picked = [at for at, name in enumerate(history.names) if name in chosen]
    if len(picked) > MOST_SERIES:
        raise ValueError(f"pass series= with at most {MOST_SERIES:,} of the {len(picked):,} series")
    names, steps = [history.names[at] for at in picked], len(history.times)
    most = max(2, min(_MOST_WINDOWS, rows // len(picked) ** 2))
    ends = spaced(min(history.model.layout.input_size, steps), steps, most)
    tables = {}
    for kind, weights in weights_at(history, ends, picked).items():
        axes: dict[str, Any] = {"series": names, "source": names}
        if kind == "lag_weights":
            lags = history.model.network.lag_windows.lags.tolist()
            axes = {"series": names, "signal": ["own", "mixed"][: weights.shape[2]], "lag": lags}
        timed = {"time": history.times[ends.numpy() - 1]} | axes
        for key, labels, x in (
            (kind, axes, weights.mean(0)),
            (f"{kind}_over_time", timed, weights),
        ):
            index = pd.MultiIndex.from_product(list(labels.values()), names=list(labels))
            tables[key] = pd.DataFrame({"weight": x.flatten().numpy()}, index).reset_index()
    return tables


def tables(histories: list[History], chosen: set[Any]) -> dict[str, pd.DataFrame]:
    parts = [_tables_of(history, chosen, _MOST_ROWS // len(histories)) for history in histories]
    return {key: pd.concat([part[key] for part in parts], ignore_index=True) for key in parts[0]}
