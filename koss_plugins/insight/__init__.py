"""What a fitted model learned, as tidy tables that each have a plot."""

from koss_plugins.insight.describing import Insight, describe
from koss_plugins.insight.horizon import horizon_errors

__all__ = ["Insight", "describe", "horizon_errors"]
