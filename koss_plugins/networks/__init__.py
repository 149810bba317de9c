"""The forecasters as plain `nn.Module`s, free of any host."""

from koss_plugins.networks.base import Network, NetworkConfig
from koss_plugins.networks.koss import KOSSConfig, KOSSNetwork
from koss_plugins.networks.recipe import DivergenceError, Recipe
from koss_plugins.networks.timepro import TimeProConfig, TimeProNetwork
from koss_plugins.networks.window import Forecast, Shapes, Window

__all__ = [
    "DivergenceError",
    "Forecast",
    "KOSSConfig",
    "KOSSNetwork",
    "Network",
    "NetworkConfig",
    "Recipe",
    "Shapes",
    "TimeProConfig",
    "TimeProNetwork",
    "Window",
]
