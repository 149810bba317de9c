"""Fitting and pretraining, free of any host."""

from koss_plugins.training.fit import Fit
from koss_plugins.training.objective import Criterion, Scored
from koss_plugins.training.origins import Panel, Sampler

__all__ = ["Criterion", "Fit", "Panel", "Sampler", "Scored"]
