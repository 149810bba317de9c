"""What a training step sees and minimises, in both hosts."""

import numpy as np
import pandas as pd
import pytest
import torch
from darts import concatenate
from neuralforecast.losses.pytorch import MAE, MSE

import koss_plugins
from koss_plugins import KOSS, TimePro, TimeProModel
from koss_plugins.networks.timepro import TimeProNetwork
from koss_plugins.training.objective import _spectral_term
from tests.darts import helpers as in_darts
from tests.neuralforecast import helpers as in_neuralforecast
from tests.signals import INPUT_SIZE, LEARNED, NOISE_FLOOR, H, season


def test_the_spectral_term_moves_only_the_gradient_and_at_any_scale():
    torch.manual_seed(0)
    errors, gradients = torch.randn(3, 7, 2, requires_grad=True), []
    for scale in (1e-9, 1, 1e12, 0):
        term = _spectral_term(scale * errors)
        assert term.item() == pytest.approx(0, abs=1e-6)
        gradients += torch.autograd.grad(term, errors)
    assert gradients[1].any()
    torch.testing.assert_close(gradients[:3], [gradients[1]] * 3)
    assert not gradients[3].any()


def neuralforecast_forecast(name, absolute, **settings):
    settings |= in_neuralforecast.LEARNING | {"h": 3, "loss": MAE() if absolute else MSE()}
    frame, cls = in_neuralforecast.rectified_panel(), getattr(koss_plugins, name)
    return in_neuralforecast.backtest(frame, cls, **settings | {"max_steps": 30})[
        "forecast"
    ].to_numpy()


def darts_forecast(name, absolute, **settings):
    settings |= in_darts.LEARNING | {"output_chunk_length": 3, "max_steps": 30}
    loss, (y, x) = (
        torch.nn.L1Loss() if absolute else torch.nn.MSELoss(),
        in_darts.rectified_series(),
    )
    fitted = in_darts.model(getattr(koss_plugins, f"{name}Model"), loss_fn=loss, **settings)
    return fitted.fit(y[:-3], future_covariates=x).predict(3).values()


@pytest.mark.parametrize("name", ["KOSS", "TimePro"])
@pytest.mark.parametrize("forecast", [neuralforecast_forecast, darts_forecast])
@pytest.mark.parametrize("absolute", [True, False])
def test_the_spectral_loss_applies_to_the_absolute_error_alone(name, forecast, absolute):
    plain, spectral = (forecast(name, absolute, spectral_loss=share) for share in (0, 0.5))
    assert np.array_equal(plain, spectral) != absolute


@pytest.mark.parametrize("cls", [KOSS, TimePro])
def test_a_loss_that_weighs_its_steps_gets_every_step_in_order(cls):
    seen = []

    class Watched(MAE):
        def __call__(self, y, y_hat, mask, y_insample):
            seen.append(y[mask.all(1)[:, 0]].diff(dim=1))
            return super().__call__(y, y_hat, mask, y_insample)

    frame = in_neuralforecast.long_frame(y=np.arange(300.0)[None])
    in_neuralforecast.fit(
        frame, cls, h=20, max_steps=2, loss=Watched(horizon_weight=np.arange(20.0))
    )
    rises = torch.cat(seen)
    assert rises.shape[1] == 19
    torch.testing.assert_close(rises, rises[:, :1].expand_as(rises), rtol=1e-3, atol=0)


@pytest.mark.parametrize("host", ["neuralforecast", "darts"])
def test_a_wide_panel_trains_on_random_series_and_forecasts_all(host, monkeypatch):
    """Each series' level is ten times its static feature, which shows that they stay together."""
    ids, seen, forward = np.arange(11), [], TimeProNetwork.forward
    y = 10 * ids[:, None] + season(206, ids[:, None])
    y += 0.1 * np.random.default_rng(0).normal(size=y.shape)

    def watched(network, window, ahead=None):
        if network.training:
            level = window.values.nansum(-1) / window.mask.sum(-1)
            assert (level / 10).round().equal(window.static[..., 0])
            seen.append(window.static[..., 0])
        return forward(network, window, ahead)

    monkeypatch.setattr(TimeProNetwork, "forward", watched)
    static = pd.DataFrame({"id": ids * 1.0})
    if host == "darts":
        fitted = in_darts.model(TimeProModel, series_per_step=4)
        fitted.fit(in_darts.as_series(y[:, :-H], static_covariates=static))
        found = fitted.predict(H).values().T
    else:
        frame, static = in_neuralforecast.long_frame(y=y[:, :-H]), static.assign(unique_id=ids)
        fitted = in_neuralforecast.fit(
            frame, TimePro, static, val_size=H, series_per_step=4, stat_exog_list=["id"]
        )
        assert fitted.models[0].metrics["valid_loss"] < 2 * NOISE_FLOOR
        found = fitted.predict()["forecast"].to_numpy().reshape(-1, H)
    assert {step.shape[1] for step in seen} == {4}
    assert torch.cat(seen).unique().tolist() == ids.tolist()
    assert np.abs(found - y[:, -H:]).mean() < 1.4 * NOISE_FLOOR

    monkeypatch.undo()
    if host == "darts":
        y, x = in_darts.rectified_series()
        y = concatenate([y.with_columns_renamed("y", f"y{i}") for i in ids], axis="component")
        fitted = in_darts.model(TimeProModel, series_per_step=4, **in_darts.LEARNING)
        error = in_darts.learning_error(fitted.fit(y[:-60], future_covariates=x), y, x)
    else:
        frame, settings = in_neuralforecast.rectified_panel(len(ids)), in_neuralforecast.LEARNING
        result = in_neuralforecast.backtest(frame, TimePro, series_per_step=4, **settings)
        error = in_neuralforecast.mae(result)
    assert error < LEARNED


@pytest.mark.parametrize(("cls", "width"), [(KOSS, "batch_size"), (TimePro, "series_per_step")])
def test_series_that_begin_after_the_training_part_stop_no_step(cls, width):
    y = season(126, np.arange(9)[:, None])
    frame = in_neuralforecast.long_frame(y=y[:, :-H])
    frame["available_mask"] = 1.0 * ((frame["unique_id"] == 0) | (frame["ds"] >= 120 - INPUT_SIZE))
    fitted = in_neuralforecast.fit(frame, cls, val_size=INPUT_SIZE, max_steps=20, **{width: 2})
    assert len(fitted.models[0].train_trajectories) == 20
    found = fitted.predict()["forecast"].to_numpy().reshape(-1, H)
    assert np.abs(found - y[:, -H:]).mean() < NOISE_FLOOR


def test_a_rare_event_is_learned_for_every_step_of_a_long_horizon():
    random = np.random.default_rng(0)
    promotion = (random.random((3, 700)) < 0.03) * 1.0
    y = season(700) + 2 * promotion + 0.1 * random.normal(size=promotion.shape)
    frame = in_neuralforecast.long_frame(y=y, promotion=promotion)
    settings = {"h": 48, "futr_exog_list": ["promotion"], "max_steps": 100}
    result = in_neuralforecast.backtest(frame, KOSS, held_out=148, **settings)
    promoted = result[promotion[result["unique_id"], result["ds"]] == 1]
    assert in_neuralforecast.mae(promoted) < 0.5  # a quarter of its effect
