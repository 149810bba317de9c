"""The command that remakes the pretrained weights."""

import numpy as np
import torch

from koss_plugins.networks import KOSSConfig
from koss_plugins.training.pretraining import pretrain
from koss_plugins.training.synthetic import Generator


def test_made_up_series_are_finite_and_start_observed():
    generator = Generator(0)
    for sample in (generator.sample(2000) for _ in range(60)):
        assert np.isfinite(sample.values).all()
        assert sample.mask[:, 0].all()


def test_the_seed_decides_the_weights_and_every_one_trains():
    def weights(steps, seed):
        return pretrain(KOSSConfig().forecaster, steps, seed).state_dict()

    start, first, again, other = weights(0, 0), weights(3, 0), weights(3, 0), weights(3, 1)
    torch.testing.assert_close(first, again, atol=0, rtol=0)
    assert not any(first[name].equal(x[name]) for name in first for x in (start, other))
