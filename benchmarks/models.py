"""The contestants, set up for a task."""

import ast
import logging
import warnings
from collections.abc import Callable
from typing import Any

from neuralforecast import models as peers

import koss_plugins
from benchmarks.data import Dataset, Task
from benchmarks.fingerprint import Source
from benchmarks.lazy_windows import LazyWindows

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}

# Each peer takes 1,000 steps of the MAE loss, on lazily cut windows.
PEERS: dict[str, dict[str, Any]] = {
    "NHITS": {"scaler_type": "standard"},
    "PatchTST": {"hidden_size": 16, "n_heads": 4, "linear_hidden_size": 128, "learning_rate": 1e-3},
    "iTransformer": {"hidden_size": 128, "d_ff": 128, "learning_rate": 5e-4},
    "TSMixerx": {},
    "XLinear": {},
}


def silence_hosts() -> None:
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    warnings.filterwarnings("ignore", "val_check_steps is greater than max_steps")
    warnings.filterwarnings("ignore", "Found null values in", module="mlforecast")


def parse_model(text: str) -> tuple[str, dict[str, Any]]:
    """`KOSS`, or `KOSS(n_layers=2)` to change arguments."""
    name, bracket, rest = text.partition("(")
    keywords = ast.parse(f"model({rest}", mode="eval").body.keywords if bracket else []
    return name, {k.arg: ast.literal_eval(k.value) for k in keywords}


def is_ours(name: str) -> bool:
    return name in dir(koss_plugins)


def package_if_ours(model: str) -> list[Source]:
    """What a model's result depends on besides the benchmark's own code."""
    return [koss_plugins] if is_ours(parse_model(model)[0]) else []


def build_ours(name: str, forecaster: Any = None, **arguments: Any) -> Any:
    """`forecaster` stands in for KOSS's pretrained one."""
    model = getattr(koss_plugins, name)(**arguments)
    if forecaster is not None:
        model.network.forecaster = forecaster
    return model


def _settings(model: Any, task: Task, dataset: Dataset, seed: int) -> dict[str, Any]:
    settings: dict[str, Any] = {"h": task.horizon, "input_size": task.input_size, **QUIET}
    if model.MULTIVARIATE:
        settings["n_series"] = dataset.clean.shape[1]
    if model.EXOGENOUS_FUTR:
        settings["futr_exog_list"] = list(dataset.covariates)
    return settings | {"random_seed": seed, "alias": "forecast"}


def build(name: str, task: Task, dataset: Dataset, seed: int, **overrides: Any) -> Any:
    settings = _settings(getattr(koss_plugins, name), task, dataset, seed)
    return build_ours(name, **settings | overrides)


def build_peer(name: str, task: Task, dataset: Dataset, seed: int, **overrides: Any) -> Any:
    stock = getattr(peers, name)
    windows = (8 if dataset.clean.shape[1] > 100 else 32) if stock.MULTIVARIATE else 128
    settings = _settings(stock, task, dataset, seed) | PEERS[name]
    settings |= {"max_steps": 1000, "windows_batch_size": windows}
    settings["inference_windows_batch_size"] = 8 * windows
    peer = type(name, (LazyWindows, stock), {})(**settings | overrides)
    peer.lr_decay_steps = int(peer.lr_decay_steps)  # torch 2.16 refuses the host's 1e8
    return peer


def builder_for(model: str) -> Callable[..., Any]:
    return build if is_ours(parse_model(model)[0]) else build_peer
