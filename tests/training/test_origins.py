"""What a draw may hold."""

import pytest
import torch

from koss_plugins.networks import Window
from koss_plugins.training import Panel, Sampler

STEPS, STARTS = 200, torch.tensor([0, 0, 120, 190])


def numbered_panel():
    """Each value is 1,000 times its series plus its step."""
    steps = torch.arange(STEPS).expand(4, 1, -1)
    values = 1000.0 * torch.arange(4)[:, None, None] + steps
    mask = (steps >= STARTS[:, None, None]) & (steps % 17 != 5)
    return Panel(Window(values, mask, future=-values[:, :, None]))


def draws(part="all", **settings):
    sampler = Sampler(**{"horizon": 10, "lookback": 48, "origins": 64} | settings)
    generator = torch.Generator().manual_seed(0)
    return [sampler.draw(numbered_panel(), part, generator) for _ in range(30)]


def targets(found):
    return torch.cat([draw.target[draw.weight > 0] for draw in found]).long()


@pytest.mark.parametrize("settings", [{}, {"whole_horizon": True}, {"shift": 3}], ids=str)
def test_each_target_lies_its_steps_after_its_origin(settings):
    for window, (origins, steps, _), target, weight, _ in draws(**settings):
        assert window.values.shape[-1] == 48
        assert settings.get("shift", 0) < steps.min() <= steps.max() <= 10
        known = -window.future[:, 0, 0].gather(1, (origins + steps).flatten(1)).view_as(target)
        assert known[weight > 0].equal(target[weight > 0])
        assert (target[weight > 0] % 1000 % 17 != 5).all()


def test_held_out_values_are_never_trained_on_before_the_check():
    border = numbered_panel().borders(10)[1]
    assert border.tolist() == [180, 180, 190, 197]
    earlier, held_out, every = (targets(draws(part)) for part in ("earlier", "held out", "all"))
    assert (earlier % 1000 < border[earlier // 1000]).all()
    assert (held_out % 1000 >= border[held_out // 1000]).all()
    assert every[every % 1000 == STEPS - 1].unique().tolist() == [199, 1199, 2199, 3199]


def test_a_stride_and_a_limit_on_the_origins_are_kept():
    found = draws(stride=5, most_origins=4, whole_horizon=True)
    first_steps = torch.cat([draw.target[..., 0][draw.weight[..., 0] > 0] for draw in found])
    assert (first_steps % 1000).unique().tolist() == [180, 185, 190, 195]
