"""Fitting a network's window map, on inputs that are worked out once."""

import copy
import dataclasses
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from koss_plugins._shapes import Bool, Float
from koss_plugins.layers.window_map import MapInputs, WindowMap
from koss_plugins.networks.filtering import FilterNetwork
from koss_plugins.networks.rows import Rows, for_each_series
from koss_plugins.training.origins import Draw, Panel, Part, Sampler

_FEWEST_VALUES, _SHORTEST_FIT = 500, 50
_STEPS_PER_STEP, _VALUES_PER_STEP, _FEWEST_STEPS = 12, 40, 300
_BATCH, _RATE, _WEIGHT_DECAY = 192, 0.012, 0.02
_ORIGINS_PER_DRAW, _PANEL_WIDTH = 4096, 64
_USES, _MOST_INPUTS = 3, 2**25  # of each example, and in all of them
_STRETCH, _RECENCY = 2048, 0.7  # the steps over which a window's origins are spread
_NEWCOMER_EVERY = 6  # draws
_LARGEST_WEIGHT = 50.0


class _Examples(NamedTuple):
    context: Float[Tensor, "origins context"]
    steps: Float[Tensor, "origins steps features"]
    target: Float[Tensor, "origins steps"]
    weight: Float[Tensor, "origins steps"]


def map_steps(steps: int, values: int) -> int:
    """The map's steps, in a fit of so many on so many values."""
    if values < _FEWEST_VALUES or steps < _SHORTEST_FIT:
        return 0
    return min(_STEPS_PER_STEP * steps, max(_FEWEST_STEPS, values // _VALUES_PER_STEP))


def newcomers(network: FilterNetwork, sampler: Sampler) -> Sampler | None:
    """Draws histories as short as those of a new series."""
    length = network.window_map.newcomer(network.periods.values)
    return dataclasses.replace(sampler, lookback=length, depth=0.95) if length > 1 else None


def _spread_out(network: FilterNetwork, sampler: Sampler) -> Sampler:
    """The map runs no scan, so a long window costs little. Its origins then don't come in
    clumps, and each has all the lags that a forecast will have."""
    window_map, periods = network.window_map, network.periods.values
    lookback, warm_up = window_map.reach(periods) + _STRETCH, window_map.window(periods) // 2
    return dataclasses.replace(
        sampler, lookback=lookback, depth=_STRETCH / lookback, warm_up=warm_up, recency=_RECENCY
    )


def _examples(network: FilterNetwork, draw: Draw) -> _Examples:
    rows, (scans, series) = Rows.of(draw.window), draw.window.values.shape[:2]
    ahead = rows.counted(for_each_series(draw.ahead, series))
    inputs, frame = network.map_inputs(rows, network.recent(rows), ahead)
    target, weight = (
        x.unflatten(0, (scans, -1)).transpose(1, 2).flatten(0, 1)
        for x in (draw.target, draw.weight)
    )
    # As in the host's loss, an error counts by its size against the series' usual change.
    size = frame.scale / (draw.usual_change.flatten(0, 1)[..., None] + 1e-30)
    weight = weight * size.clamp(max=_LARGEST_WEIGHT) * ~frame.is_flat
    target = torch.where(weight > 0, (target - frame.shift) / frame.scale, 0)
    return _Examples._make(x[weight.any(-1)].float().cpu() for x in (*inputs, target, weight))


@torch.no_grad()
def _gather(
    network: FilterNetwork, panel: Panel, sampler: Sampler, part: Part, origins: int
) -> _Examples | None:
    width = _PANEL_WIDTH if network.config.multivariate else 1
    sampler = dataclasses.replace(
        sampler, origins=min(origins, _ORIGINS_PER_DRAW), width=width, whole_horizon=False
    )
    short, generator = newcomers(network, sampler), torch.Generator().manual_seed(0)
    sampler = _spread_out(network, sampler)
    found: list[_Examples] = []
    for number in range(math.ceil(origins / sampler.origins) + 1):
        source = short if short and number % _NEWCOMER_EVERY == 1 else sampler
        if sum(x.steps.numel() for x in found) < _MOST_INPUTS and (
            draw := source.draw(panel, part, generator)
        ):
            found.append(_examples(network, draw))
    examples = _Examples._make(map(torch.cat, zip(*found, strict=True))) if found else None
    return examples if examples and len(examples.weight) else None


@torch.no_grad()
def _reset(learner: WindowMap, is_used: Bool[Tensor, " features"]) -> None:
    """A lag that the training part is too short for must have no effect once it comes in reach."""
    for layer in learner.modules():
        if isinstance(layer, nn.Linear):
            layer.reset_parameters()
    learner.inputs.weight.mul_(is_used)
    learner.outputs.weight.zero_()
    learner.outputs.bias.zero_()


def fit_window_map(
    network: FilterNetwork, panel: Panel, sampler: Sampler, part: Part, steps: int, afresh: bool
) -> bool:
    """Minimises the absolute error, on the CPU. False if that part has nothing to learn from."""
    examples = _gather(network, panel, sampler, part, steps * _BATCH // _USES)
    if examples is None:
        return False
    learner = copy.deepcopy(network.window_map).cpu().float().requires_grad_()
    context, features, target, weight = examples
    with torch.random.fork_rng([]), torch.enable_grad():
        torch.default_generator.manual_seed(0)  # every process of a distributed fit must agree
        if afresh:
            _reset(learner, is_used=(features != 0)[weight > 0].any(0))
        optimizer = torch.optim.AdamW(learner.parameters(), weight_decay=_WEIGHT_DECAY, fused=True)
        for step, chosen in enumerate(torch.randint(len(target), (steps, _BATCH))):
            rate = _RATE * (1 if afresh else 0.4) * min((step + 1) / 30, 1 - step / steps)
            optimizer.param_groups[0]["lr"] = rate
            errors = learner(MapInputs(context[chosen], features[chosen])) - target[chosen]
            (errors.abs() * weight[chosen]).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    network.window_map.load_state_dict(dict(learner.named_parameters()), strict=False)
    return True
