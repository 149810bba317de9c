"""Where a model runs when its user hasn't said."""

from collections.abc import Mapping
from typing import Any

from koss_plugins.ops import prefers_cpu


def device_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """What to change in a trainer's arguments, of which the user has `given` these."""
    has_chosen = given.get("accelerator") not in (None, "auto")
    has_chosen |= given.get("devices") not in (None, "auto", 1)
    return {"accelerator": "cpu", "devices": 1} if not has_chosen and prefers_cpu() else {}
