"""Which periods are proposed."""

import torch

from koss_plugins.training.seasonality import calendar, first_periods, steadiest, strengths


def proposed(period, longest=336):
    torch.manual_seed(0)
    angle = 2 * torch.pi * torch.arange(3000) / period + 7 * torch.rand(4, 1)
    x = angle.sin() + 0.3 * torch.randn(4, 3000)
    return first_periods(strengths(x, x.isfinite(), longest), calendar(3000, longest))


def test_a_repeat_of_the_period_or_a_near_miss_is_not_proposed():
    assert proposed(96) == [96]


def test_a_period_off_the_calendar_is_proposed():
    assert 31 in proposed(31)


def test_a_faint_season_on_a_random_walk_shows_in_the_means_by_phase():
    torch.manual_seed(0)
    walk, usual = torch.randn(1, 8000).cumsum(1), calendar(8000, 2048)
    x = walk + 0.7 * (2 * torch.pi * torch.arange(8000) / 24).sin()
    assert steadiest(x, x.isfinite(), usual) == [24]
    assert steadiest(walk, x.isfinite(), usual) == []


def test_a_short_series_is_not_taken_for_hours():
    assert calendar(95, 2048) == [4, 12, 52, 5, 7, 24]
