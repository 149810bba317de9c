"""The command that remakes the pretrained weights."""

import sys

import numpy as np
import pytest
import torch

from koss_plugins.networks import KOSSConfig, TimeProConfig
from koss_plugins.training import pretraining
from koss_plugins.training.synthetic import Generator
from koss_plugins.training.synthetic_panels import PanelGenerator


@pytest.mark.parametrize("kind", [Generator, PanelGenerator])
def test_made_up_series_are_finite_and_start_observed(kind):
    generator = kind(0)
    for sample in (generator.sample(2000) for _ in range(60)):
        assert np.isfinite(sample.values).all()
        assert sample.mask[:, 0].all()
        assert len(sample.values) % sample.series == 0


@pytest.mark.parametrize(
    ("config", "stage"),
    [(KOSSConfig(), pretraining.KOSS_STAGES[0]), (TimeProConfig(), pretraining.TIMEPRO_STAGES[0])],
    ids=["KOSS", "TimePro"],
)
def test_the_seed_decides_the_weights_and_every_one_trains(config, stage):
    def weights(steps, seed):
        stages = [stage._replace(steps=steps)]
        return dict(pretraining.pretrain(config.forecaster, stages, seed).named_parameters())

    start, first, again, other = weights(0, 0), weights(4, 0), weights(4, 0), weights(4, 1)
    torch.testing.assert_close(first, again, atol=0, rtol=0)
    assert not any(first[name].equal(x[name]) for name in first for x in (start, other))


def test_the_command_starts_timepro_from_the_koss_that_it_made(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["pretraining", "--length", "0", "--output", str(tmp_path)])
    monkeypatch.setattr(torch, "set_flush_denormal", lambda _: None)  # it would outlast the test
    pretraining.main()
    koss, timepro = (torch.load(tmp_path / f"{name}.pt") for name in ("KOSS", "TimePro"))
    assert timepro["decoder.hidden.weight"].equal(koss["decoder.hidden.weight"])
