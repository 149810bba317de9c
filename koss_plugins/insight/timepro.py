"""TimePro's tables: which series act together, and which delays matter."""

from typing import Any

import pandas as pd
import torch
from torch import Tensor

from koss_plugins.adapters.standalone import History
from koss_plugins.insight.watching import inputs_of, spaced
from koss_plugins.layers.hyper_state_block import LagWeights
from koss_plugins.layers.mixing import Alignment, Mixing
from koss_plugins.networks.rows import Rows

MOST_SERIES = 2000
_MOST_WINDOWS = 128
_MOST_ROWS = 4_000_000
_STEPS_AT_ONCE, _MOST_STEPS = 2**15, 2**21


def _correlation(mixing: Mixing, inputs: tuple[Any, ...], picked: list[int]) -> Tensor:
    """`S` at the last step, from what it makes of a signal from each picked series."""
    X, _, mask, panel = inputs[:4]
    X, has_begun = (panel.together(x)[:, -1].flatten(0, 1)[:, None] for x in (X, mask.cummax(1)[0]))
    sources = torch.eye(panel.series)[:, picked].repeat(len(X) // panel.series, 1)[:, None]
    S, _ = mixing(X, sources.to(X), has_begun, Alignment(panel.series, 0 * panel.delay))
    return S[:, 0].unflatten(0, (-1, panel.series))


def weights_at(history: History, ends: Tensor, picked: list[int]) -> dict[str, Tensor]:
    """For each window, the mean over the blocks at the last step of its history.

    "correlation" is (windows, series, source), and "lag_weights" (windows, series, signal, lag).
    """
    model, network = history.model, history.model.network
    mixings = [module for module in network.modules() if isinstance(module, Mixing)]
    branches = [module for module in network.modules() if isinstance(module, LagWeights)]
    found: dict[str, list[Tensor]] = {"correlation": [], "lag_weights": []}
    length = min(model.layout.input_size, int(ends.max()))
    for part in ends.split(max(1, _STEPS_AT_ONCE // (length * len(history.names)))):
        rows = Rows.of(model.window(history.windows(part)))
        with inputs_of(mixings) as mixed, inputs_of(branches) as lagged:
            network.run_blocks(rows)
        S = [_correlation(*pair, picked) for pair in zip(mixings, mixed, strict=True)]
        last = (rows.panel.together(U)[:, -1] for (U,) in lagged)
        w = [branch.weights(U) for branch, U in zip(branches, last, strict=True)]
        w = [each.unflatten(-1, (-1, len(network.forecaster.lags))) for each in w]
        for kind, by_block in zip(found, (S, w), strict=True):
            found[kind] += [torch.stack(by_block).mean(0)[:, picked]] if by_block else []
    return {kind: torch.cat(parts) for kind, parts in found.items() if parts}


def _tables_of(history: History, chosen: set[Any], rows: int) -> dict[str, pd.DataFrame]:
    picked = [at for at, name in enumerate(history.names) if name in chosen]
    if len(picked) > MOST_SERIES:
        raise ValueError(f"pass series= with at most {MOST_SERIES:,} of the {len(picked):,} series")
    names, steps = [history.names[at] for at in picked], len(history.times)
    length = min(history.model.layout.input_size, steps)
    most = min(
        _MOST_WINDOWS, rows // len(picked) ** 2, _MOST_STEPS // (length * len(history.names))
    )
    ends = spaced(min(length, (steps + 1) // 2), steps, max(2, most))
    tables = {}
    for kind, weights in weights_at(history, ends, picked).items():
        axes: dict[str, Any] = {"series": names, "source": names}
        if kind == "lag_weights":
            lags = history.model.network.forecaster.lags.tolist()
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
