"""Point, quantile and distribution outputs, each on the right series and scale."""

import numpy as np
import pytest
import torch
from neuralforecast.losses import pytorch as losses

from koss_plugins import KOSS, TimePro
from koss_plugins.adapters.neuralforecast.outputs import distribution_parameters
from tests.neuralforecast.helpers import backtest, fit, long_frame, mae, panel
from tests.signals import LONG_INPUT_SIZE, SCALES, mixed_scales, season


def coverage(result, level):
    inside = result["y"].between(result[f"forecast-lo-{level}"], result[f"forecast-hi-{level}"])
    return inside.groupby(result["unique_id"]).mean()


@pytest.mark.parametrize("loss", [losses.MSE, losses.RMSE, losses.HuberLoss, losses.SMAPE])
def test_point_losses(loss):
    frame = panel().assign(y=lambda frame: frame["y"] + 5)
    assert mae(backtest(frame, loss=loss())) < 0.11


def test_a_single_quantile():
    result = backtest(panel(), loss=losses.QuantileLoss(0.9), max_steps=100)
    assert (result["y"] < result["forecast_ql0.9"]).mean() == pytest.approx(0.9, abs=0.06)


INTERVALS = {
    "MQLoss": lambda: losses.MQLoss(level=[80, 90]),
    "Normal": lambda: losses.DistributionLoss("Normal", level=[80, 90], num_samples=300),
    "StudentT": lambda: losses.DistributionLoss("StudentT", level=[80, 90], num_samples=300),
    "ISQF": lambda: losses.DistributionLoss("ISQF", level=[80, 90], num_samples=200, num_pieces=2),
    "GMM": lambda: losses.GMM(n_components=2, level=[80, 90], num_samples=300),
}


# Only with several series does the host's layout of outputs depend on the family.
@pytest.mark.parametrize(
    ("cls", "loss"), [(KOSS, "MQLoss"), (KOSS, "Normal"), *((TimePro, name) for name in INTERVALS)]
)
def test_intervals_cover_series_of_very_different_scales(cls, loss):
    result = backtest(
        long_frame(y=mixed_scales()),
        cls,
        held_out=900,
        step_size=6,
        loss=INTERVALS[loss](),
        input_size=LONG_INPUT_SIZE,
        # The host samples ISQF 10,000 times for each target, and its tails are slow to learn.
        **{"max_steps": 300, "windows_batch_size": 8} if loss == "ISQF" else {"max_steps": 150},
    )
    for level in (80, 90):
        np.testing.assert_allclose(coverage(result, level), level / 100, atol=0.05)


def test_a_distribution_under_a_scaler_and_a_point_validation_loss(cls):
    settings = {"valid_loss": losses.MAE(), "scaler_type": "robust", "max_steps": 100}
    normal = losses.DistributionLoss("Normal", return_params=True)
    forecaster = fit(long_frame(y=mixed_scales()), cls, val_size=60, loss=normal, **settings)
    spread = forecaster.predict().groupby("unique_id")["forecast-scale"].mean()
    np.testing.assert_allclose(spread, SCALES[:, 0], rtol=0.3)
    validation_error = forecaster.models[0].valid_trajectories[-1][1]
    assert validation_error == pytest.approx(0.85 * SCALES.mean(), rel=0.25)


def test_quantiles_never_cross():
    result = backtest(panel(), loss=losses.MQLoss(quantiles=[0.9, 0.1, 0.5]), max_steps=1)
    assert (result["forecast-lo-80"] <= result["forecast-median"]).all()
    assert (result["forecast-median"] <= result["forecast-hi-80"]).all()


def test_implicit_quantiles(cls):
    frame = long_frame(y=mixed_scales())
    forecaster = fit(frame, cls, loss=losses.IQLoss(), max_steps=200, input_size=LONG_INPUT_SIZE)
    result = forecaster.predict(quantiles=[0.1, 0.9])
    width = (
        (result["forecast_ql0.9"] - result["forecast_ql0.1"]).groupby(result["unique_id"]).mean()
    )
    np.testing.assert_allclose(width, 2 * 1.28 * SCALES[:, 0], rtol=0.35)


@pytest.mark.parametrize(
    "loss",
    [
        lambda: losses.DistributionLoss("Poisson"),
        lambda: losses.DistributionLoss("NegativeBinomial"),
        lambda: losses.DistributionLoss("Tweedie", rho=1.5),
        lambda: losses.PMM(n_components=2),
        lambda: losses.NBMM(n_components=2),
    ],
    ids=["Poisson", "NegativeBinomial", "Tweedie", "PMM", "NBMM"],
)
def test_count_distributions_find_the_rate(cls, loss):
    rate = np.array([[10], [40], [400]]) * (1 + 0.7 * season(606))
    counts = np.random.default_rng(0).poisson(rate[:, :600])
    forecast = fit(long_frame(y=counts), cls, loss=loss(), max_steps=60).predict()["forecast"]
    assert np.abs(forecast / rate[:, 600:].ravel() - 1).mean() < 0.2


@pytest.mark.parametrize("level", [0.2, 5.0, 4e4])
def test_the_first_output_multiplies_a_mean_of_counts(level):
    """Saved weights were trained under these links, whatever the host's own are."""
    raw = torch.tensor([-3.0, 0.0, 2.0]).view(1, 3, 1)
    location, unit = torch.full_like(raw, level), torch.full_like(raw, level / 100)
    tweedie = losses.DistributionLoss("Tweedie", rho=1.5)
    log_mean, _ = distribution_parameters(tweedie.domain_map(raw), location, unit, tweedie)
    np.testing.assert_allclose(log_mean.exp(), level * (1 + raw.exp()) / 2, rtol=1e-3)
    earlier, _ = distribution_parameters(tweedie.domain_map(raw), location, unit, tweedie, False)
    np.testing.assert_allclose(earlier, log_mean.clamp(min=0), atol=1e-5)

    mixture = losses.NBMM(n_components=1)
    output = mixture.domain_map(torch.cat([raw, 0 * raw], -1))
    count, odds = distribution_parameters(output, location, unit, mixture)
    expected = level * torch.nn.functional.softplus(raw) / np.log(2)
    np.testing.assert_allclose((count * odds / (1 - odds))[..., 0], expected, rtol=1e-3)
    np.testing.assert_allclose(count, (1 + level / np.log(2)) / np.log(2), rtol=1e-3)


def test_bernoulli(cls):
    events = np.tile(season(306) > 0.1, (3, 1))
    loss = losses.DistributionLoss("Bernoulli")
    forecast = fit(long_frame(y=events[:, :300] * 1.0), cls, loss=loss, max_steps=100).predict()
    np.testing.assert_allclose(forecast["forecast"], events[:, 300:].ravel(), atol=0.1)
