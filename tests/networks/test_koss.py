from dataclasses import replace

import pytest
import torch

from koss_plugins.layers.derivative import Derivative
from koss_plugins.networks import KOSSConfig
from koss_plugins.ops import spectral_derivative, wavelet_derivative
from tests.networks.helpers import random_window, shaken


def test_the_blocks_gain_is_one_half_until_the_warm_up_ends():
    window, shapes = random_window()
    network = shaken(KOSSConfig(gain_warmup_steps=2), shapes, window).train()
    block, gains = network.blocks[0], []
    block.register_forward_pre_hook(
        lambda _, args: gains.append(block.network(args[1]).gain(torch.randn(4, 9)))
    )
    for _ in range(3):
        network(window)
    assert [bool((gain == 0.5).all()) for gain in gains] == [True, True, False]


def test_gain_l2_penalises_both_gain_networks():
    window, shapes = random_window()
    config = KOSSConfig(gain_warmup_steps=0, dropout=0)
    plain = shaken(config, shapes, window).train()
    penalised = replace(config, gain_l2=0.5).build(shapes)
    penalised.load_state_dict(plain.state_dict())
    networks = plain.filter.network(), plain.blocks[0].network(torch.tensor(1))
    size = sum(n.w1.square().sum() + n.w2.square().sum() for n in networks)

    def penalty(network):
        torch.manual_seed(0)  # for the drill
        return network(window).penalty

    torch.testing.assert_close(penalty(penalised) - penalty(plain), 0.5 * size)


def test_nothing_sees_a_value_that_the_filter_rejects():
    """Swapping two rejected values keeps the window's mean and scale, and so the forecast."""
    window, shapes = random_window(dtype=torch.float64)
    upper = torch.ones_like(window.values).index_fill(-1, torch.tensor([10, 29]), 0)
    window = window._replace(mask=torch.ones_like(window.mask), gain_upper=upper)
    network = shaken(KOSSConfig(gain_bounds=(0, "upper")), shapes, window)
    with torch.no_grad():
        network.filter.rates[5] = -100  # a spread that doesn't follow the innovations
    swapped = window.values.clone()
    swapped[..., [10, 29]] = swapped[..., [29, 10]]
    torch.testing.assert_close(network(window._replace(values=swapped))[0], network(window)[0])


@pytest.mark.parametrize("length", [1, 14, 300, 800])
def test_the_derivative_layer_equals_the_ops(length):
    x = torch.randn(2, length, 3, generator=torch.Generator().manual_seed(0))
    close = {"atol": 1e-4, "rtol": 0}
    expected = spectral_derivative(x, 0.8, dim=1), wavelet_derivative(x, dim=1)
    torch.testing.assert_close(Derivative(length, "spectral", 0.8)(x), expected[0], **close)
    torch.testing.assert_close(Derivative(length, "wavelet", 0.8)(x), expected[1], **close)
