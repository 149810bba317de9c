"""Opening the weights that earlier releases saved."""

from typing import Any

import torch
from torch import Tensor

FORMAT_VERSION = 2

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


def migrate(saved: dict[str, Any], prefix: str, fresh: dict[str, Tensor]) -> None:
    """Bring `saved` to the current format. `fresh` is the state of a new network like it."""
    version = int(saved.get(f"{prefix}_extra_state", FORMAT_VERSION))
    if version > FORMAT_VERSION:
        raise ValueError(
            f"this model was saved in format {version}, and this release of koss_plugins reads up "
            f"to format {FORMAT_VERSION}; upgrade the package"
        )
    if version == 1:
        for name, value in fresh.items():
            if name.startswith(_NEW_IN_2):
                saved.setdefault(prefix + name, torch.zeros_like(value))
            elif name in ("restraint", "lag_windows.lags"):
                saved.setdefault(prefix + name, value.clone())
