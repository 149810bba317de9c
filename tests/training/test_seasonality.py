"""Which periods are proposed."""

import torch

from koss_plugins.training.seasonality import first_periods, strengths


def proposed(period, longest=336):
    torch.manual_seed(0)
    angle = 2 * torch.pi * torch.arange(3000) / period + 7 * torch.rand(4, 1)
    x = angle.sin() + 0.3 * torch.randn(4, 3000)
    return first_periods(strengths(x, x.isfinite(), longest))


def test_a_repeat_of_the_period_or_a_near_miss_is_not_proposed():
    assert proposed(96) == [96]


def test_a_period_off_the_calendar_is_proposed():
    assert 31 in proposed(31)
