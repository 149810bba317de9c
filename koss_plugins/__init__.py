"""State-space forecasters for NeuralForecast and Darts, on one fused scan core.

Names load lazily, so that a host is imported only when one of its classes is asked for.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from koss_plugins.adapters.darts import KOSSModel as KOSSModel
    from koss_plugins.adapters.darts import TimeProModel as TimeProModel
    from koss_plugins.adapters.frames import prepare_frame
    from koss_plugins.adapters.neuralforecast import KOSS, TimePro
    from koss_plugins.tuning.neuralforecast import AutoKOSS, AutoTimePro

# The Darts classes are left out, or `import *` would need that extra.
__all__ = ["KOSS", "AutoKOSS", "AutoTimePro", "TimePro", "prepare_frame"]

_HOMES = {
    "KOSS": "adapters.neuralforecast",
    "TimePro": "adapters.neuralforecast",
    "AutoKOSS": "tuning.neuralforecast",
    "AutoTimePro": "tuning.neuralforecast",
    "KOSSModel": "adapters.darts",
    "TimeProModel": "adapters.darts",
    "prepare_frame": "adapters.frames",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
