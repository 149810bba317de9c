"""Native Darts models."""

from koss_plugins._extras import require

require("darts", "darts")

from koss_plugins.adapters.darts.models import KOSSModel, TimeProModel  # noqa: E402

__all__ = ["KOSSModel", "TimeProModel"]
