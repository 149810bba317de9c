"""Bringing the weights of formats 1 and 2 up to format 3."""

from typing import Any

import torch
from torch import Tensor

from koss_plugins.networks.formats import saved_format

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
