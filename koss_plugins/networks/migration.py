"""Opening the weights that earlier releases saved."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

FORMAT_VERSION = 4

# Each of these adds nothing to a forecast while it is zero.
_NEW_IN_2 = (
    "gaps.",
    "extrapolation.",
    "head.recent.",
    "head.scale",
    "head.deeper.",
    "head.stretch.",
    "head.echo.",
)
_NEW_IN_3 = ("head.decoder.",)


def saved_format(saved: dict[str, Any], prefix: str) -> int:
    """The format of the network whose weights in `saved` start with `prefix`."""
    version = int(saved.get(f"{prefix}_extra_state", FORMAT_VERSION))
    if version > FORMAT_VERSION:
        raise ValueError(
            f"this model was saved in format {version}, and this release of koss_plugins reads up "
            f"to format {FORMAT_VERSION}; upgrade the package"
        )
    return version


def migrate(saved: dict[str, Any], prefix: str, fresh: dict[str, Tensor]) -> None:
    """Bring a window network's weights up to date. `fresh` is the state of a new one like it."""
    version = saved_format(saved, prefix)
    if version < 3:
        saved.setdefault(f"{prefix}head.loudness_range", torch.tensor([-4.0, 4.0]))
    absent = (_NEW_IN_2 if version < 2 else ()) + (_NEW_IN_3 if version < 3 else ())
    for name, value in fresh.items():
        if name.startswith(absent):
            saved.setdefault(prefix + name, torch.zeros_like(value))
        elif version == 1 and name in ("restraint", "lag_windows.lags"):
            saved.setdefault(prefix + name, value.clone())


def migrate_optimizer(network: nn.Module, optimizer: Any, saved: dict[str, Any]) -> None:
    """Give the weights that a checkpoint of format 2 lacks a place in its optimizer's state."""
    new = {id(weight) for name, weight in network.named_parameters() if name.startswith(_NEW_IN_3)}
    unused = itertools.count(-1, -1)
    for group, old in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        if len(old["params"]) == sum(id(weight) not in new for weight in group["params"]):
            kept = iter(old["params"])
            old["params"] = [next(unused if id(w) in new else kept) for w in group["params"]]
