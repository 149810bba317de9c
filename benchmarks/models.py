"""The contestants, set up for a task."""

import ast
import logging
import warnings
from typing import Any

from neuralforecast import models as peers

import koss_plugins
from benchmarks.data import Dataset, Task
from benchmarks.variants import VARIANTS
from koss_plugins.adapters.neuralforecast.lazy_windows import LazyWindows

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


def parse_model(text: str) -> tuple[str, dict[str, Any]]:
    """`KOSS`, or `KOSS(n_layers=2)` to change arguments."""
    node = ast.parse(text, mode="eval").body
    if not isinstance(node, ast.Call):
        return text, {}
    return ast.unparse(node.func), {k.arg: ast.literal_eval(k.value) for k in node.keywords}


def build(name: str, task: Task, dataset: Dataset, seed: int, **overrides: Any) -> Any:
    series = dataset.clean.shape[1]
    settings: dict[str, Any] = {"h": task.horizon, "input_size": task.input_size, **QUIET}
    if name in PEERS:
        stock = getattr(peers, name)
        model = type(name, (LazyWindows, stock), {})
        windows = (8 if series > 100 else 32) if stock.MULTIVARIATE else 128
        settings |= PEERS[name] | {"max_steps": 1000, "windows_batch_size": windows}
        settings["inference_windows_batch_size"] = 8 * windows
    else:
        model = getattr(koss_plugins, name)
    if model.MULTIVARIATE:
        settings["n_series"] = series
    if model.EXOGENOUS_FUTR:
        settings["futr_exog_list"] = list(dataset.covariates)
    variant = overrides.pop("variant", None)
    built = model(**settings | overrides, random_seed=seed, alias="forecast")
    if variant:
        VARIANTS[variant](built.network)
    return built
