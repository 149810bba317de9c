"""What the filters make of each value as it comes."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from koss_plugins._shapes import Float
from koss_plugins.layers.carry import State
from koss_plugins.layers.filters import Ahead
from koss_plugins.layers.time_axis import at
from koss_plugins.networks.filtering import FilterNetwork, Scan
from koss_plugins.networks.scanning import Origins
from koss_plugins.networks.window import Window

_PLAUSIBLE = 3.0  # standard deviations


class Estimates(NamedTuple):
    """Before a series' first value there is no estimate, and its gain is 0."""

    value: Float[Tensor, "batch series time"]
    gain: Float[Tensor, "batch series time"]
    prior: Float[Tensor, "batch series time"]
    """The forecast from the step before."""


def _expected(network: FilterNetwork, scan: Scan, ahead: Ahead) -> Float[Tensor, "rows origins 2"]:
    """The next step's median, or NaN without a history, and its standard deviation."""
    found = network.distribution(scan, ahead)
    median = torch.where(found.has_seen, found.limits.clip(found.median), torch.nan)
    return torch.cat([median, found.scale.to(median.dtype)], -1)[:, :, 0]


def _gain(scan: Scan, ahead: Ahead) -> Float[Tensor, "rows origins 1"]:
    return at(scan.scanned.filtered.seen.weight, scan.rows.counted(ahead).origins[..., 0])


def _combined(window: Window, expected: Tensor, gain: Tensor) -> Estimates:
    (prior, scale), gain = expected.unbind(-1), gain * window.mask
    prior = torch.where(prior.isnan() & window.mask, window.values, prior)
    innovation = torch.where(window.mask, window.values - prior, 0)
    # A share of a wild value is still wild, so one that is doubted counts as a plausible one.
    limit = torch.where(gain < 0.5, _PLAUSIBLE * scale, torch.inf)
    return Estimates(prior + gain * innovation.clamp(-limit, limit), gain, prior)


def estimates(network: FilterNetwork, window: Window) -> Estimates:
    """Of every step, each as it was seen at its own time."""

    def read(scan: Scan, ahead: Ahead) -> Tensor:
        expected = _expected(network, scan, ahead)
        return torch.cat([expected, _gain(scan, ahead).to(expected.dtype)], -1)

    found = network.sweep(window, Origins(range(window.mask.shape[-1]), 1), read)
    expected = torch.nn.functional.pad(found[..., :2], (0, 0, 1, -1), value=torch.nan)
    return _combined(window, expected, found[..., 2])


def latest_gains(
    network: FilterNetwork, window: Window, steps: int
) -> Float[Tensor, "batch series steps"]:
    """Of the last so many steps, or all if there are fewer."""
    origins = range(window.mask.shape[-1])[-steps:]
    return network.sweep(window, Origins(origins, 0), _gain)[..., 0] * window.mask[..., -steps:]


def update(network: FilterNetwork, window: Window, state: State) -> Estimates:
    """Move `state` on by a window of one step, whose future holds one step more."""
    before = window.stretch(0, 0)
    expected = network.sweep(before, Origins([-1], 1), partial(_expected, network), state)
    gain = network.sweep(window, Origins([0], 0), _gain, state, advances=True)
    return _combined(window, expected, gain[..., 0].to(expected.dtype))
