"""A fit, a backtest and a pretraining without a host, on any device.

Random numbers come from the CPU and dropout is off, so only rounding sets two devices apart.
"""

from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from koss_plugins.networks import KOSSConfig, Shapes, TimeProConfig, Window
from koss_plugins.networks.filtering import FilterNetwork
from koss_plugins.networks.pretrained import start_from
from koss_plugins.networks.recipe import schedule
from koss_plugins.training import Criterion, Fit, Panel, Sampler, Scored

CONFIGS = {"KOSS": KOSSConfig(dropout=0), "TimePro": TimeProConfig(dropout=0, mixing_dropout=0)}


class Sizes(NamedTuple):
    series: int = 7
    length: int = 3000
    lookback: int = 336
    horizon: int = 96
    origins: int = 1000
    steps: int = 100
    pretraining_steps: int = 40
    pretraining_length: int | None = None
    """None takes the real mix of calendars, and a number a few series of that length."""


class Place(NamedTuple):
    """A network's config, and where and how it runs."""

    device: str
    config: Any
    is_mixed: bool = False

    def autocast(self) -> torch.autocast:
        # Cached halves of the weights would outlast an optimizer's step.
        return torch.autocast(self.device, torch.float16, self.is_mixed, cache_enabled=False)


def made_up(sizes: Sizes) -> Window:
    """A panel with gaps, whose series share a daily peak and a wandering level."""
    normal = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    shape = 1, sizes.series, sizes.length + sizes.origins
    angle = torch.arange(shape[-1]) * torch.pi / 12
    shared = angle.sin().relu() ** 3 * (2 + (angle / 7).sin()) + 0.03 * normal(shape[-1]).cumsum(0)
    values = 10 + (1 + 0.2 * normal(sizes.series, 1)) * shared + 0.2 * normal(shape)
    return Window(values, normal(shape) > -2)


def _absolute_error(found: Scored) -> Tensor:
    errors = (found.forecast.location - found.target).abs()
    return (errors * found.weight).sum() / found.weight.sum()


def fit(place: Place, sizes: Sizes, steps: int) -> FilterNetwork:
    """On the first `sizes.length` values, as a host's trainer drives it."""
    config, recipe = place.config, place.config.recipe
    torch.manual_seed(0)
    series = sizes.series if config.multivariate else 1
    network = config.build(Shapes(sizes.lookback, sizes.horizon, series=series)).to(place.device)
    panel = Panel(made_up(sizes).map(lambda x: x[..., : sizes.length])).to(place.device)
    panel, width = panel if config.multivariate else panel.apart(), config.series_in_step(series)
    origins = width * min(recipe.windows_per_step(width), sizes.origins)
    sampler = Sampler(horizon=sizes.horizon, lookback=sizes.lookback, origins=origins, width=width)

    run = Fit(network, network, panel, sampler, Criterion(_absolute_error, True, is_absolute=True))
    run.begin(steps, seed=0)
    optimizer = recipe.optimizer(network, fused=not place.is_mixed)
    rates = schedule(optimizer, steps)
    scaler = torch.GradScaler(place.device, enabled=place.is_mixed)
    for step in range(1, 1 + steps):
        with place.autocast():
            loss = run.take_step(panel).loss
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(network.parameters(), recipe.gradient_clip)
        scaler.step(optimizer)
        scaler.update()
        rates.step()
        run.after_update(step)
    return network.eval()


def copied(network: FilterNetwork, place: Place) -> FilterNetwork:
    found = place.config.build(network.shapes)
    found.load_state_dict(network.state_dict())
    return found.to(place.device).eval()


@torch.no_grad()
def backtest(place: Place, sizes: Sizes, network: FilterNetwork, stride: int = 1) -> Tensor:
    """The forecasts from the origins after the training part, in one scan."""
    window = made_up(sizes).map(lambda x: x[..., sizes.length - sizes.lookback :].to(place.device))
    origins = range(sizes.lookback, sizes.lookback + sizes.origins, stride)
    with place.autocast():
        return network.backtest(window, origins).location.cpu()


def pretrain(place: Place, sizes: Sizes, steps: int) -> torch.nn.Module:
    """The first steps from random weights. The forecaster ends on the CPU."""
    from koss_plugins.training import pretraining, synthetic  # these alone need SciPy and tqdm

    stages = pretraining.TIMEPRO_STAGES if place.config.multivariate else pretraining.KOSS_STAGES
    stage, calendars, rand = stages[0]._replace(steps=steps), synthetic.CALENDARS, torch.rand
    if length := sizes.pretraining_length:
        stage = stage._replace(values=length)
        calendars = (calendars[0]._replace(periods=(4,), lengths=(length, length)),)

    def make(**changes: Any) -> Any:
        """A forecaster takes no halves, so it is kept from autocast, as it is in a network."""
        found = place.config.forecaster(**changes)
        found.forward = torch.autocast(place.device, enabled=False)(found.forward)
        return found

    def drawn_on_cpu(*shape: Any, device: Any = None, **options: Any) -> Tensor:
        return rand(*shape, **options).to(device)

    with (
        # As in a fit, autocast covers the forward pass alone.
        mock.patch.object(pretraining, "_loss", place.autocast()(pretraining._loss)),
        mock.patch.object(torch, "rand", drawn_on_cpu),
        mock.patch.object(torch.cuda, "is_available", return_value=place.device == "cuda"),
        mock.patch.object(synthetic, "CALENDARS", calendars),
        mock.patch.object(pretraining, "tqdm", partial(pretraining.tqdm, disable=True)),
    ):
        return pretraining.pretrain(make, [stage], seed=0)


def with_weights(network: FilterNetwork, forecaster: torch.nn.Module) -> FilterNetwork:
    """The network, now holding what `pretrain` gave."""
    start_from(network.forecaster, dict(forecaster.named_parameters()))
    return network
