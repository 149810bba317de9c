"""Predicting an aircraft's next plot: KOSS, a tuned Kalman filter, and an LSTM.

python -m benchmarks.tracking --data FOLDER
"""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from neuralforecast import NeuralForecast
from neuralforecast.losses.pytorch import MAE, RMSE
from numpy.lib.stride_tricks import sliding_window_view
from scipy.optimize import minimize
from torch import nn

from benchmarks.fingerprint import Source
from benchmarks.models import QUIET, package_if_ours, silence_hosts
from benchmarks.results import collect, options_parser
from benchmarks.tracks import WARM_UP, Track, read_flights, simulate
from koss_plugins import KOSS

Predictor = Callable[[list[Track]], np.ndarray]
"""Gives (plots, 2): each track's plots after its warm-up, from those before and its own time."""
STEPS = 1000


def windows(tracks: list[Track], field: str) -> np.ndarray:
    """(windows, ..., WARM_UP + 1)"""
    cut = (sliding_window_view(getattr(track, field), WARM_UP + 1, axis=0) for track in tracks)
    return np.concatenate(list(cut))


def distances(predict: Predictor, tracks: list[Track], field: str = "true") -> np.ndarray:
    return np.linalg.norm(predict(tracks) - windows(tracks, field)[..., -1], axis=1)


def koss(train: list[Track], seed: int, squared: bool) -> Predictor:
    """Each coordinate is a series. To predict, each window is one."""

    def frame(parts: list[tuple[np.ndarray, np.ndarray]]) -> pd.DataFrame:
        lengths = [len(dt) for dt, _ in parts]
        columns = zip(("dt", "y"), map(np.concatenate, zip(*parts, strict=True)), strict=True)
        index = {"unique_id": np.repeat(np.arange(len(parts)), lengths)}
        return pd.DataFrame(
            index | {"ds": np.concatenate(list(map(np.arange, lengths))), **dict(columns)}
        )

    timing = {"dt_column": "dt", "futr_exog_list": ["dt"], "loss": RMSE() if squared else MAE()}
    model = KOSS(1, WARM_UP, max_steps=STEPS, random_seed=seed, **timing, **QUIET)
    forecaster = NeuralForecast([model], freq=1)
    forecaster.fit(frame([(track.dt, axis) for track in train for axis in track.measured.T]))

    def predict(tracks: list[Track]) -> np.ndarray:
        pairs = zip(windows(tracks, "dt"), windows(tracks, "measured"), strict=True)
        rows = frame([(dt, axis) for dt, both in pairs for axis in both])
        forecaster.models[0].valid_batch_size = 1024
        ahead = rows["ds"] == WARM_UP
        found = forecaster.predict(rows[~ahead], futr_df=rows[ahead].drop(columns="y"))
        return found["KOSS"].to_numpy().reshape(-1, 2)

    return predict


def _kalman(tracks: list[Track], order: int, log_noise: float, log_decay: float) -> np.ndarray:
    """The highest derivative is a damped random walk. Only the ratio of the two noises matters."""
    dt, measured = torch.tensor(windows(tracks, "dt")), torch.tensor(windows(tracks, "measured"))
    drift = torch.eye(order + 1, dtype=dt.dtype)[1:, :-1].clone()
    drift[-1, -1] = -np.exp(log_decay)
    # Van Loan's block matrix gives the transition and its noise, on a grid of intervals.
    block = torch.block_diag(-drift, drift.T)
    block[order - 1, -1] = np.exp(log_noise)
    intervals, index = (dt * 10).round().clamp(max=3000).unique(return_inverse=True)
    exact = torch.linalg.matrix_exp(block * intervals[:, None, None] / 10)
    moves = exact[:, order:, order:].mT
    noises = moves @ exact[:, :order, order:]
    rest = dt - intervals[index] / 10

    state = dt.new_zeros(len(dt), order, 2)
    state[:, 0] = measured[..., 0]
    spread = torch.diag(dt.new_tensor([1, 1e4, 1e2][:order])).expand(len(dt), -1, -1)
    for t in range(1, WARM_UP + 1):
        move = moves[index[:, t]]
        state, spread = move @ state, move @ spread @ move.mT + noises[index[:, t]]
        state[:, 0] += rest[:, t, None] * state[:, 1]
        if t < WARM_UP:
            gain = spread[:, :, :1] / (spread[:, :1, :1] + 1)
            state = state + gain * (measured[:, None, :, t] - state[:, :1])
            spread = spread - gain * spread[:, :1]
    return state[:, 0].numpy()


def kalman(train: list[Track], seed: int, squared: bool) -> Predictor:
    """The better of a constant-velocity and a Singer model, with fitted noise and decay."""
    sample = train[:: max(1, len(train) // 40)]

    def fitted(order: int) -> tuple[float, Predictor]:
        def cost(theta: np.ndarray) -> float:
            found = distances(lambda t: _kalman(t, order, *theta), sample, "measured")
            return float(np.nan_to_num(np.mean(found ** (1 + squared)), nan=np.inf))

        start = min(itertools.product(range(-14, 5, 3), (-7, -4)), key=cost)
        limits = {"bounds": [(-20, 10), (-12, -3 + squared)], "options": {"maxfev": 60}}
        best = minimize(cost, start, method="Nelder-Mead", **limits)
        return best.fun, lambda tracks: _kalman(tracks, order, *best.x)

    return min(map(fitted, (2, 3)), key=lambda pair: pair[0])[1]


class _LSTM(nn.Module):
    """Reads both coordinates' velocities, and corrects the last one."""

    def __init__(self, size: int = 160) -> None:
        super().__init__()
        self.lstm, self.output = nn.LSTM(6, size, batch_first=True), nn.Linear(size, 2)

    def forward(self, dt: torch.Tensor, measured: torch.Tensor) -> torch.Tensor:
        velocity = (measured[..., :-1].diff() / dt[:, None, 1:-1]).mT
        speed = velocity.norm(dim=2, keepdim=True).mean(1, keepdim=True) + 1
        change = velocity.diff(dim=1, prepend=velocity[:, :1])
        intervals = torch.stack([dt[:, 1:-1], dt[:, 2:]], dim=2).log() - 2
        states, _ = self.lstm(torch.cat([velocity / speed, 5 * change / speed, intervals], dim=2))
        ahead = velocity[:, -1] + 0.2 * speed[:, 0] * self.output(states[:, -1])
        return measured[..., -2] + dt[:, -1:] * ahead


def lstm(train: list[Track], seed: int, squared: bool) -> Predictor:
    def tensors(tracks: list[Track]) -> list[torch.Tensor]:
        return [torch.tensor(windows(tracks, field)).float() for field in ("dt", "measured")]

    torch.manual_seed(seed)
    network, (dt, measured) = _LSTM(), tensors(train)
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=STEPS)
    for drawn in torch.randint(len(dt), (STEPS, 64)):
        error = network(dt[drawn], measured[drawn]) - measured[drawn, :, -1]
        optimizer.zero_grad()
        (error.square().mean().sqrt() if squared else error.abs().mean()).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()
        schedule.step()
    return lambda tracks: network(*tensors(tracks)).detach().numpy()


def measure(
    contestant: Callable[..., Predictor], folder: Path, tracks: str, seed: int, split: str
) -> dict[str, Any]:
    real = tracks == "adsb_calfire"
    random = np.random.default_rng(0)
    every = read_flights(folder) if real else simulate(500, "dropout" in tracks, random)
    first, second = int(0.7 * len(every)), int(0.8 * len(every))
    predict = contestant(every[:first], seed, squared=not real)
    found = distances(predict, every[second:] if split == "test" else every[first:second])
    figures = {
        "rmse": np.sqrt(np.mean(found**2)),
        "mean": found.mean(),
        "median": np.median(found),
    }
    return {name: float(value) for name, value in figures.items()}


def main() -> None:
    parser = options_parser(__doc__, "tracking")
    contestants = {"KOSS": koss, "Kalman": kalman, "LSTM": lstm}
    parser.add_argument("--models", nargs="+", default=list(contestants), choices=contestants)
    parser.add_argument("--tracks", nargs="+", default=["radar", "radar, dropout", "adsb_calfire"])
    parser.add_argument("--split", default="test", choices=["validation", "test"])
    options = parser.parse_args()
    silence_hosts()

    def measure_key(model: str, **key: Any) -> dict[str, Any]:
        return measure(contestants[model], options.data, **key)

    def sources(model: str, **_: Any) -> list[Source]:
        return [measure, contestants[model], *package_if_ours(model)]

    runs = itertools.product(options.tracks, options.models, options.seeds)
    keys = [
        {"tracks": t, "model": m, "seed": None if m == "Kalman" else s, "split": options.split}
        for t, m, s in runs
    ]
    rows = collect(options, keys, measure_key, sources).groupby(["tracks", "model"], sort=False)
    print(rows[["rmse", "mean", "median"]].mean().round(1).to_string())


if __name__ == "__main__":
    main()
