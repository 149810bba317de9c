"""Each likelihood lands on the right component and scale."""

import numpy as np
import pytest
from darts.utils.likelihood_models import torch as families

from koss_plugins import KOSSModel
from tests.darts.helpers import as_series, backtest, model, stacked
from tests.signals import LONG_INPUT_SIZE, PERIOD, SCALES, H, mixed_scales, season

LEVELS = [0.05, 0.1, 0.5, 0.9, 0.95]


@pytest.mark.parametrize("kind", ["quantiles", "gaussian"])
def test_intervals_cover_components_of_very_different_scales(cls, kind):
    series = as_series(mixed_scales())
    quantile = kind == "quantiles"
    likelihood = families.QuantileRegression(LEVELS) if quantile else families.GaussianLikelihood()
    fitted = model(cls, likelihood=likelihood, max_steps=150, input_chunk_length=LONG_INPUT_SIZE)
    fitted.fit(series[:-900])
    found = stacked(backtest(fitted, series, 900, stride=H, predict_likelihood_parameters=True))
    found = found.reshape(900, 3, -1)
    if not quantile:
        np.testing.assert_allclose(found[..., 1].mean(0), SCALES[:, 0], rtol=0.15)
        found = found[..., :1] + found[..., 1:] * [-1.645, -1.282, 0, 1.282, 1.645]
    below = (series.values()[-900:, :, None] < found).mean(0)
    np.testing.assert_allclose(below[:, 3] - below[:, 1], 0.8, atol=0.05)
    np.testing.assert_allclose(below[:, 4] - below[:, 0], 0.9, atol=0.05)
    assert (np.diff(found) >= 0).all()


RANDOM = np.random.default_rng(0)
RATE = np.array([[10], [400]]) * (1 + 0.7 * season(606))
SHARE = 0.5 + np.array([[0.3], [-0.3]]) * season(606)


@pytest.mark.parametrize(
    ("name", "mean", "draws"),
    [
        ("Laplace", RATE, RANDOM.laplace(RATE, 0.05 * RATE)),
        ("Gumbel", RATE, RANDOM.normal(RATE, 0.05 * RATE)),
        ("Cauchy", RATE, RANDOM.normal(RATE, 0.05 * RATE)),
        ("Poisson", RATE, RANDOM.poisson(RATE)),
        ("NegativeBinomial", RATE, RANDOM.poisson(RATE)),
        *[
            (name, RATE, RANDOM.gamma(100, RATE / 100))
            for name in ("Gamma", "LogNormal", "Weibull", "Exponential")
        ],
        ("HalfNormal", RATE, np.abs(RANDOM.normal(0, RATE * np.sqrt(np.pi / 2)))),
        ("Geometric", RATE, RANDOM.poisson(RATE)),
        ("Beta", SHARE, RANDOM.beta(100 * SHARE, 100 * (1 - SHARE))),
        ("ContinuousBernoulli", SHARE, SHARE),
        ("Dirichlet", SHARE, SHARE),
        ("Bernoulli", SHARE > 0.51, SHARE > 0.51),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_family_finds_the_mean_through_gaps(name, mean, draws):
    gappy = np.where(np.arange(600) % 17 == 3, np.nan, draws[:, :600])
    likelihood = getattr(families, f"{name}Likelihood")()
    fitted = model(KOSSModel, likelihood=likelihood, max_steps=30).fit(as_series(gappy))
    # One noisy window leaves too much to chance. These all end at the same point of the season.
    histories = [as_series(gappy[:, :end]) for end in range(600, 300, -3 * PERIOD)]
    samples = [one.all_values() for one in fitted.predict(H, histories, num_samples=120)]
    centre = (np.median if name == "Cauchy" else np.mean)(samples, axis=(0, -1)).T
    level = np.maximum(mean.mean(1), mean[:, 600:].mean(1))
    assert (np.abs(centre - mean[:, 600:]).mean(1) / level).max() < 0.2
