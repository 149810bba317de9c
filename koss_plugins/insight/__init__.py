"""Why a forecast is what it is, and whether to trust it, as tidy tables that each have a plot."""

from koss_plugins.insight.describing import describe
from koss_plugins.insight.explaining import explain
from koss_plugins.insight.horizon import horizon_errors
from koss_plugins.insight.tables import Insight

__all__ = ["Insight", "describe", "explain", "horizon_errors"]
