"""KOSS's network: what it may read, and what its pretrained weights do."""

from dataclasses import replace

import pytest
import torch

from koss_plugins.networks import KOSSConfig, Shapes, TimeProConfig, Window
from koss_plugins.networks.pretrained import FOLDER, pretrained_weights
from tests.networks.helpers import random_window, shaken


def test_an_exported_network_takes_any_batch_size():
    network, values = KOSSConfig(periods=[2]).build(Shapes(4, 2)).eval(), torch.randn(6, 1, 4)

    class Plain(torch.nn.Module):
        def forward(self, y):
            return self.network(Window(y, y < 9)).location

    plain = Plain()
    plain.network = network.for_export()
    any_batch = ({0: torch.export.Dim.DYNAMIC},)
    exported = torch.export.export(plain, (values[:2],), dynamic_shapes=any_batch).module()
    for batch in range(1, 7):
        torch.testing.assert_close(
            exported(values[:batch]), plain(values[:batch]), atol=1e-4, rtol=0
        )


def test_the_network_runs_on_each_kernel(kernel):
    backend, device = kernel
    values = torch.randn(1, 1, 7, generator=torch.Generator().manual_seed(0)).to(device)
    found, expected = (
        KOSSConfig(periods=[3], backend=name, hidden_size=4)
        .build(Shapes(7, 2))
        .to(device)
        .eval()(Window(values, values < 9))
        for name in (backend, "reference")
    )
    torch.testing.assert_close(found.location, expected.location, atol=1e-4, rtol=0)


def test_a_value_with_a_greatest_gain_of_0_reaches_no_filter():
    window, shapes = random_window(dtype=torch.float64)
    upper = torch.ones_like(window.values).index_fill(-1, torch.tensor([20, 29]), 0)
    window = window._replace(mask=window.mask | True, gain_upper=upper)
    network = shaken(KOSSConfig(gain_bounds=(0, "upper")), shapes, window)
    seen = []
    network.forecaster.filters.register_forward_hook(lambda *call: seen.append(call[2].bank))
    network(window)
    levels, season = seen[0].levels.now, seen[0].seasons[0].states.now
    assert levels[:, [20, 29]].equal(levels[:, [19, 28]])
    assert season[:, [20, 29]].equal(season[:, [17, 26]])


def test_a_gain_that_isnt_pretrained_is_one_half_until_the_warm_up_ends():
    window, shapes = random_window()
    network, held = shaken(KOSSConfig(n_layers=2, gain_warmup_steps=2), shapes, window), []
    for _ in range(3):
        network.count_step()
        gains = (block.network().gain(torch.randn(4, 9)) for block in network.forecaster.blocks)
        held.append([bool((gain == 0.5).all()) for gain in gains])
    assert held == [[False, True], [False, True], [False, False]]


def test_gain_l2_penalises_the_gain_networks():
    network = KOSSConfig(gain_l2=0.5).build(Shapes(8, 2))
    (block,) = network.forecaster.blocks
    size = block.w1.square().sum() + block.w2.square().sum()
    torch.testing.assert_close(network.penalty(), 0.5 * size)


def seasonal_error(config):
    torch.manual_seed(0)
    t = torch.arange(132.0)
    truth = 0.05 * t + torch.randn(200, 1, 12)[..., t.long() % 12]
    values = (truth + 0.3 * torch.randn_like(truth))[..., :120]
    network = replace(config, periods=[12]).build(Shapes(120, 12)).eval()
    return (
        (network(Window(values, values.isfinite())).location.detach() - truth[..., 120:])
        .abs()
        .mean()
    )


@pytest.mark.parametrize(
    "sizes",
    [
        {"hidden_size": 50},
        {"state_size": 20, "gain_hidden_size": 16},
        {"head_size": 200},
        {"n_layers": 3},
    ],
    ids=str,
)
def test_a_larger_network_starts_from_the_same_forecasts(sizes):
    torch.testing.assert_close(seasonal_error(KOSSConfig(**sizes)), seasonal_error(KOSSConfig()))


@pytest.mark.parametrize(
    "sizes",
    [{}, {"hidden_size": 8}, {"state_size": 1, "gain_hidden_size": 2}, {"head_size": 16}],
    ids=str,
)
def test_the_pretrained_start_halves_the_error_of_seasonal_naive_at_any_size(sizes):
    assert seasonal_error(KOSSConfig(**sizes)) < 0.3  # a copy of the last year errs by 0.6


def test_the_weights_are_small_and_whole():
    assert sum(path.stat().st_size for path in FOLDER.iterdir()) < 2e6
    for config in (KOSSConfig(), TimeProConfig()):
        shapes = {name: weight.shape for name, weight in config.forecaster().named_parameters()}
        assert {name: x.shape for name, x in pretrained_weights(config.name).items()} == shapes


@pytest.mark.parametrize("level", [0, 30, 1000, 1e6])
def test_untrained_intervals_suit_noise_at_any_distance_from_0(level):
    y = level + torch.randn(100, 1, 120, generator=torch.Generator().manual_seed(0)).double()
    network = KOSSConfig().build(Shapes(120, 12, extras=2, quantiles=(0.1, 0.9))).eval()
    width = network(Window(y, y.isfinite())).quantiles().diff().mean().item()
    assert width == pytest.approx(2.56, rel=0.12)


def test_a_period_past_the_lookback_is_refused():
    with pytest.raises(ValueError, match="periods must be at most the lookback, 8"):
        KOSSConfig(periods=[12]).build(Shapes(8, 2))
