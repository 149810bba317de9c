"""Search spaces and staged searches, on Ray Tune. `tune` loads Darts when it is first used."""

import importlib
from typing import TYPE_CHECKING, Any

from koss_plugins.tuning.spaces import search_space

if TYPE_CHECKING:
    from koss_plugins.tuning.darts import tune as tune

__all__ = ["search_space"]


def __getattr__(name: str) -> Any:
    if name != "tune":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.darts").tune
