"""Choosing the network that saved weights belong to."""

from typing import Any

from koss_plugins._saved.koss import SavedKOSS
from koss_plugins._saved.timepro import SavedTimePro
from koss_plugins._saved.windowed import LAST_FORMAT, WindowNetwork
from koss_plugins.networks import Network
from koss_plugins.networks.formats import saved_format

_EARLIER: dict[str, Any] = {"KOSS": SavedKOSS, "TimePro": SavedTimePro}


def network_for(saved: dict[str, Any], prefix: str, current: Network) -> Network:
    """The network for the weights in `saved` that start with `prefix`, built as `current` was."""
    config, shapes = current.config, current.shapes
    is_earlier = saved_format(saved, prefix) <= LAST_FORMAT
    if is_earlier == isinstance(current, WindowNetwork):
        return current
    network = _EARLIER[config.name](config, shapes) if is_earlier else config.build(shapes)
    return network.to(next(current.parameters())).train(current.training)
