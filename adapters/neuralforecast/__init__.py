"""Native NeuralForecast models."""

from koss_plugins.adapters.neuralforecast.models import KOSS, TimePro

__all__ = ["KOSS", "TimePro"]
