"""The layers that deal with gaps and irregular time, and the checks on a fit."""

import pytest
import torch

from koss_plugins.layers.extrapolation import Extrapolation
from koss_plugins.layers.gaps import GapFiller
from koss_plugins.networks import Shapes, TimeProConfig, Window
from koss_plugins.networks.monitor import DivergenceError, FitMonitor


@pytest.mark.parametrize("length", [1, 2, 60, 1500])
def test_a_gap_is_filled_from_the_season_and_the_rest_is_left(length):
    t = torch.arange(length + 1.0)
    x, mask = torch.sin(t[:-1] * torch.pi / 6)[None], (t[:-1] % 30 < 20)[None]
    filler = GapFiller(length)
    filler.calibrate(torch.cos(t * torch.pi / 6), share=1)
    filled = filler(x * mask, mask)
    assert filled[mask].equal(x[mask])
    torch.testing.assert_close(filled, x, atol=0.03, rtol=0)


def test_the_fits_extrapolate_a_parabola_through_uneven_steps_and_gaps():
    torch.manual_seed(0)
    dt, ahead = 0.3 + torch.rand(5, 20).double(), 0.3 + torch.rand(5, 3).double()
    time = torch.cat([dt, ahead], 1).cumsum(1)
    truth, mask = 1 + time - 0.05 * time**2, (torch.arange(20) != 18).expand(5, -1)
    layer = Extrapolation().double()
    history = torch.where(mask, truth[:, :20], 99), mask, dt, ahead
    by_rows = torch.zeros_like(ahead)
    layer.calibrate(lambda: float((layer(by_rows, *history) - truth[:, 20:]).abs().mean().log()))
    torch.testing.assert_close(layer(by_rows, *history), truth[:, 20:], atol=0.01, rtol=0)


def test_more_data_means_less_restraint():
    values = torch.randn(8, 1, 12)
    found = []
    for available in (10, 2400, 4800, 10**6):
        network = TimeProConfig().build(Shapes(12, 4))
        network.calibrate(
            Window(values, values < 9), values[..., :4], values[..., :4] < 9, available
        )
        found.append(float(network.restraint))
    assert found == pytest.approx([0.8, 0.3, 0.075, 0.02])


def end_of_fit(losses, has_units=True, farthest=1.0):
    monitor = FitMonitor()
    monitor.losses, monitor.farthest = losses, farthest
    monitor.check_end(has_units)


def test_a_loss_that_stays_high_is_divergence_but_wild_batches_are_not():
    with pytest.raises(DivergenceError, match=r"rose from 1 to 3.*Lower learning_rate"):
        end_of_fit([1.0] * 5 + [3.0] * 60)
    with pytest.raises(DivergenceError):
        end_of_fit([-1.0] * 5 + [0.0] * 60, has_units=False)
    end_of_fit([1e-4] * 5 + [1e-3] * 60, farthest=0.01)  # noise-free data, and a sound fit
    end_of_fit([1.0] + [100.0, 0.5] * 30)
