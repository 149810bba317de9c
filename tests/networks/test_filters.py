"""The filters and the derivative, against their equations."""

import math

import pytest
import torch

from koss_plugins.layers.derivative import Derivative
from koss_plugins.layers.filters import (
    Ahead,
    Bank,
    Memory,
    NextStep,
    Observations,
    SeasonalMemory,
    track,
)
from koss_plugins.layers.quantiles import SCORES, expectation, interpolation
from koss_plugins.layers.time_axis import WHOLE


def test_a_filter_is_the_weighted_mean_of_what_it_has_seen():
    torch.manual_seed(0)
    x, decay = torch.randn(2, 40, 1).double(), torch.rand(2, 40, 3).double() / 2 + 0.5
    weight = torch.rand_like(x) * (torch.arange(40)[:, None] % 7 < 4)
    kept = decay.log().cumsum(1)
    weights = (kept[:, :, None] - kept[:, None]).exp() * weight[:, None]
    weights = weights * torch.ones(40, 40).tril()[..., None]
    expected = (weights * x[:, None]).sum(2) / weights.sum(2)
    torch.testing.assert_close(track(Observations(x, weight), decay).now, expected)


def test_a_filter_holds_its_value_through_a_long_gap():
    x, weight = torch.full((1, 5000, 1), 3.0), torch.zeros(1, 5000, 1)
    weight[:, 0] = 1
    torch.testing.assert_close(track(Observations(x, weight), torch.tensor([0.01])).now, x)


def bank(x, periods):
    seen = Observations(x, torch.ones_like(x))

    def memory(count):
        return Memory(torch.linspace(0.3, 0.9, count).to(x), seen.weight)

    seasonal = SeasonalMemory(memory(3), memory(3), memory(2))
    return Bank(seen, torch.full_like(x[:, :1], -5), memory(6), [seasonal] * 2, periods)


def test_a_forecast_one_step_ahead_is_the_one_that_was_scored():
    x = torch.randn(2, 60, 1, generator=torch.Generator().manual_seed(0))
    filters, origins = bank(x, (4, 12)), torch.arange(59).expand(2, -1)[..., None]
    scored, ahead = (
        torch.cat(filters.forecasts(view)[0], -1)
        for view in (NextStep(), Ahead(origins, torch.ones_like(origins)))
    )
    torch.testing.assert_close(ahead[:, :, 0], scored[:, 1:])


def test_a_season_with_its_residual_continues_a_pattern_on_a_new_level():
    pattern = torch.tensor([0.0, 3, -1, 5, 2]).repeat(24).double()
    x = (pattern + 10 * (torch.arange(120) >= 100))[None, :, None]
    ahead = Ahead(torch.tensor([[[104]]]), torch.arange(1, 13)[None, None])
    seasons = bank(x, (5,)).forecasts(ahead)[0][1][0, 0]
    # The slowest season has taken in a tenth of the step, and the fastest residual all of it.
    torch.testing.assert_close(seasons[:, 2], pattern[105:117] + 1.12, atol=0.01, rtol=0)
    torch.testing.assert_close(seasons[:, 10], pattern[105:117] + 11.1, atol=0.06, rtol=0)


def test_a_year_of_days_keeps_both_the_weekdays_and_the_dates():
    year = bank(torch.zeros(1, 20, 1), (7, 365)).seasons[1]
    assert (year.period, year.exact_period, year.neighbour) == (364, 365, 7)


@pytest.mark.parametrize("kind", ["spectral", "wavelet"])
def test_the_derivative_is_one_sided_and_exact_on_a_line(kind):
    line = 0.7 * torch.arange(80.0)[None, :, None]
    found = Derivative(kind, 0.8)(torch.where(line < 42, line, -line), WHOLE)
    torch.testing.assert_close(found[0, 30:60, 0], torch.full((30,), 0.7))


@pytest.mark.parametrize("cutoff", [0.2, 0.8])
@pytest.mark.parametrize("share", [0.25, 0.5, 1.0])
def test_the_derivative_has_the_methods_pass_band(cutoff, share):
    w = share * cutoff
    angle = w * torch.arange(600.0).double()[None, :, None]
    found = Derivative("spectral", cutoff)(torch.cat([angle.cos(), angle.sin()], -1), WHOLE)
    assert found[0, -1].norm() / w == pytest.approx(math.exp(-(share**2) / 2), abs=0.08)


def test_the_quantiles_and_the_mean_of_a_normal_distribution_are_exact():
    knots, levels = 2 + 3 * torch.tensor(SCORES), [0.001, 0.05, 0.3, 0.5, 0.99]
    expected = 2 + 3 * torch.special.ndtri(torch.tensor(levels))
    torch.testing.assert_close(knots @ interpolation(levels), expected, atol=1e-4, rtol=0)
    assert float(knots @ expectation()) == pytest.approx(2, abs=1e-4)
