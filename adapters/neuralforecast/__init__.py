"""Native NeuralForecast models."""

from koss_plugins.adapters.neuralforecast.models import KOSS

__all__ = ["KOSS"]
