"""Fitting the window map."""

import torch

from koss_plugins.networks import KOSSConfig, Shapes, Window
from koss_plugins.training import Panel, Sampler
from koss_plugins.training.window_map import fit_window_map

PERIOD, HORIZON = 50, 4


def fitted(values):
    network = KOSSConfig(periods=(PERIOD,)).build(Shapes(2048, HORIZON)).eval()
    sampler = Sampler(horizon=HORIZON, lookback=2048, origins=64, width=1)
    panel = Panel(Window(values, values.isfinite()))
    assert fit_window_map(network, panel, sampler.shortened([PERIOD]), "all", 50, afresh=True)
    network.window_map.percent.values = (70, 0)
    return network


def test_a_lag_that_training_never_reached_has_no_effect():
    values = torch.randn(4, 1, 8 * PERIOD, generator=torch.Generator().manual_seed(0))
    window_map = fitted(values[..., : 3 * PERIOD]).window_map
    lags = 1 + torch.arange(7)  # of one to seven cycles
    for weights in (window_map.inputs.weight.T[lags], window_map.outputs.weight[1 + lags]):
        assert weights.any(1).tolist() == 2 * [True] + 5 * [False]


def test_origins_leave_no_hole_in_a_long_stretch_and_have_all_their_lags(monkeypatch):
    draws, draw = [], Sampler.draw

    def watched(sampler, *arguments):
        found = draw(sampler, *arguments)
        draws.extend([found] * (sampler.lookback > 2 * PERIOD))  # not those of newcomers
        return found

    monkeypatch.setattr(Sampler, "draw", watched)
    fitted(torch.arange(4000.0).view(1, 1, -1))
    times = torch.cat([x.target[x.weight > 0] for x in draws])
    assert times.histc(40, 2000, 4000).min() > 0.005 * len(times)
    assert min(int(x.ahead.origins.min()) for x in draws) >= 7 * PERIOD - 1
