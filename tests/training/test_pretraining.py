"""The command that remakes the pretrained weights."""

import sys

import numpy as np
import pytest
import torch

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


def test_the_seed_decides_the_weights_and_every_one_trains(tmp_path, monkeypatch):
    def weights(length, seed):
        arguments = ["--length", length, "--seed", seed, "--output", tmp_path]
        monkeypatch.setattr(sys, "argv", ["pretraining", *map(str, arguments)])
        pretraining.main()
        return [torch.load(tmp_path / f"{name}.pt") for name in ("KOSS", "TimePro")]

    monkeypatch.setattr(pretraining, "_WARMUP_STEPS", 1)  # or half precision would hide a step
    monkeypatch.setattr(torch, "set_flush_denormal", lambda _: None)  # it would outlast the test
    runs = weights(0, 0), weights(3e-4, 0), weights(3e-4, 0), weights(3e-4, 1)
    for start, first, again, other in zip(*runs, strict=True):
        torch.testing.assert_close(first, again, atol=0, rtol=0)
        assert not any(first[name].equal(x[name]) for name in first for x in (start, other))
