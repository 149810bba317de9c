"""Sorting a constructor's arguments among the network, the recipe and the host."""

import dataclasses
import difflib
import inspect
import sys
from typing import Any

import pytorch_lightning as pl
from neuralforecast.common._base_model import BaseModel
from neuralforecast.losses.pytorch import MAE

from koss_plugins.adapters.limits import SERIES_PER_BATCH, inference_windows
from koss_plugins.networks import NetworkConfig, Recipe
from koss_plugins.networks.filtering import LONGEST_HISTORY
from koss_plugins.networks.validation import check_choice, check_integer

_RECIPE = ("learning_rate", "max_steps", "windows_batch_size", "weight_decay")
_HOST = {*inspect.signature(BaseModel).parameters, *inspect.signature(pl.Trainer).parameters}
_HOST_DEFAULTS = {
    "valid_loss": None,
    "batch_size": SERIES_PER_BATCH,
    "valid_batch_size": None,
    "start_padding_enabled": True,
}
_SCALERS = (None, "identity", "standard", "revin", "robust", "minmax", "minmax1", "invariant")


def sort_arguments(
    model: str, config_class: type[NetworkConfig], arguments: dict[str, Any]
) -> tuple[NetworkConfig, Recipe, dict[str, Any]]:
    """Check every argument now. The host would let a misspelt one through until `fit`."""
    own = [field.name for field in dataclasses.fields(config_class)]
    known = sorted({*own, *_RECIPE, *_HOST})
    for name in arguments.keys() - known:
        hint = "".join(f"; did you mean {m!r}?" for m in difflib.get_close_matches(name, known, 1))
        raise TypeError(f"{model} has no argument {name!r}{hint}")

    config = config_class(**{name: arguments[name] for name in own})
    recipe = dataclasses.replace(config.recipe, **{name: arguments[name] for name in _RECIPE})
    steps = recipe.steps_for(sys.maxsize)
    host: dict[str, Any] = _HOST_DEFAULTS | {
        "val_check_steps": max(1, min(100, steps)),
        "gradient_clip_val": recipe.gradient_clip,
    }
    host |= {name: value for name, value in arguments.items() if name in _HOST}
    host["max_steps"] = steps
    if host["input_size"] is None:
        host["input_size"] = LONGEST_HISTORY
    _check_host_arguments(host)
    series = host["n_series"] = host.get("n_series") or 1
    host["windows_batch_size"] = recipe.windows_per_step(config.series_in_step(series))
    host.setdefault("inference_windows_batch_size", inference_windows(series))
    if host["loss"] is None:
        host["loss"] = MAE()  # a default in the signature would be shared by all instances

    # As covariates, control columns reach the model by every route that the host has.
    past, future = (list(host.get(name) or ()) for name in ("hist_exog_list", "futr_exog_list"))
    controls = dict.fromkeys(config.control_columns.values())
    if categorical := controls.keys() & set(host.get("cat_exog_list") or ()):
        raise ValueError(f"cat_exog_list can't hold the control columns {sorted(categorical)}")
    host["hist_exog_list"] = past + [name for name in controls if name not in past + future]
    return config, recipe, host


def _check_host_arguments(host: dict[str, Any]) -> None:
    for name in ("h", "batch_size", "val_check_steps", "step_size"):
        check_integer(name, host.get(name, 1), 1)
    if host.get("n_series") is not None:
        check_integer("n_series", host["n_series"], 1)
    if host["input_size"] != -1:  # the host's way to ask for 3 * h
        check_integer("input_size", host["input_size"], 1)
    check_choice("scaler_type", host.get("scaler_type"), _SCALERS)
    if host.get("exclude_insample_y"):
        raise ValueError("exclude_insample_y must be False: forecasts start from the history")
    for name in ("hist_exog_list", "futr_exog_list", "stat_exog_list"):
        if isinstance(host.get(name), str):
            raise ValueError(f"{name} must be a list of column names, got {host[name]!r}")
