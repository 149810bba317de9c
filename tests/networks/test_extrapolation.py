"""Extrapolation in true time."""

import torch

from koss_plugins.layers.extrapolation import Extrapolation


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
