"""State-space forecasters for NeuralForecast, on one fused scan core.

Names load lazily, so that a host is imported only when one of its classes is asked for.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from koss_plugins.adapters.neuralforecast import KOSS, TimePro

__all__ = ["KOSS", "TimePro"]

_HOMES = dict.fromkeys(__all__, "koss_plugins.adapters.neuralforecast")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
