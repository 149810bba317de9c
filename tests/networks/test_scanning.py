"""However a history is cut up, each origin gets the forecast that it would get by itself."""

import functools

import pytest
import torch

from koss_plugins.layers.filters import Ahead
from koss_plugins.networks import KOSSConfig, TimeProConfig, scanning
from koss_plugins.networks.estimates import estimates, update
from koss_plugins.networks.scanning import Origins, Part
from tests.networks.helpers import HORIZON, INPUT_SIZE, random_window, shaken

CONFIGS = {
    "KOSS": KOSSConfig(segment_length=5),
    "irregular KOSS": KOSSConfig(
        n_layers=2, derivative="wavelet", dt_column="dt", gain_bounds=(0.1, "top")
    ),
    "TimePro": TimeProConfig(n_layers=2, bounds="increasing"),
    "TimePro on changes": TimeProConfig(differencing=True, instance_norm=False, lags=[1, 7]),
}
ORIGINS = [0, 2, 8, 9, 15, 16, INPUT_SIZE - 1]


@functools.cache
def case(name, series=3):
    window, shapes = random_window(series=series, dtype=torch.float64)
    window.mask[:, 2, :9] = window.mask[0, :, :2] = False
    window.values[:, 1] = window.values[:, 1].abs().cumsum(-1)
    if "irregular" in name:
        dt = window.future[:, :, 0].abs()
        window = window._replace(
            dt=dt[..., :INPUT_SIZE],
            dt_ahead=dt[..., INPUT_SIZE:],
            gain_upper=0.6 + 0.4 * torch.rand_like(window.values),
        )
    return shaken(CONFIGS[name], shapes, window).requires_grad_(False), window


@pytest.fixture(params=CONFIGS)
def name(request):
    with torch.no_grad():
        yield request.param


def assert_same(found, expected):
    torch.testing.assert_close(found.quantiles(), expected.quantiles())
    torch.testing.assert_close(found[:3], expected[:3])


@pytest.mark.parametrize("skipped", [0, 2])
def test_one_scan_gives_each_origin_the_forecast_of_its_own_history(name, skipped):
    network, window = case(name)
    together = network.backtest(window, ORIGINS, skipped)
    for at, origin in enumerate(ORIGINS):
        own = window.stretch(0, origin + 1).map(torch.clone)
        for x in filter(torch.is_tensor, (own.future[..., origin + 1 :], own.dt_ahead)):
            x[..., :skipped] = torch.nan
        assert_same(scanning.mapped(together, lambda x, at=at: x[at :: len(ORIGINS)]), network(own))


def test_training_sees_the_forecasts_of_a_backtest(name):
    network, window = case(name)
    steps = torch.arange(1, 1 + HORIZON).expand(2, len(ORIGINS), -1)
    ahead = Ahead(torch.tensor(ORIGINS).expand(2, -1)[..., None], steps)
    assert_same(network(window, ahead), network.backtest(window, ORIGINS))


@pytest.mark.parametrize("origin", [1, 8, 20])
def test_nothing_after_an_origin_changes_its_forecast(name, origin):
    network, window = case(name)
    changed = window.map(torch.clone)
    changed.values[..., origin + 1 :] *= -1e6
    changed.past[..., origin + 1 :] += 5
    changed.mask[..., origin + 1 :] ^= True
    origins = [origin, INPUT_SIZE - 1]
    found, expected = (network.backtest(x, origins).quantiles()[::2] for x in (changed, window))
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("stretch", [1, 7])
def test_a_long_history_is_forecast_alike_in_stretches(name, stretch, monkeypatch):
    network, window = case(name)
    whole = network.backtest(window, ORIGINS)
    monkeypatch.setattr(scanning, "_STEPS_AT_ONCE", 1)
    monkeypatch.setattr(scanning, "_FORECASTS_AT_ONCE", 1)
    monkeypatch.setattr(scanning, "_SHORTEST_STRETCH", stretch)
    assert len(scanning._stretches(Part(window), scanning.Pools())) >= 4
    assert_same(network.backtest(window, ORIGINS), whole)


@pytest.mark.parametrize("model", ["KOSS", "TimePro"])
@torch.no_grad()
def test_a_wide_panel_is_forecast_alike_in_parts(model, monkeypatch):
    network, window = case(model, 60)
    whole = network.backtest(window, ORIGINS)
    monkeypatch.setattr(scanning, "_STEPS_AT_ONCE", 800)
    monkeypatch.setattr(scanning, "_FORECASTS_AT_ONCE", 400)
    assert [len(parts) for parts in network._in_parts(Part(window), HORIZON)] == [4, 4]
    assert_same(network.backtest(window, ORIGINS), whole)
    state = network.new_state(window)
    for first, last in ((0, 11), (11, 12), (12, INPUT_SIZE)):
        network.sweep(window.stretch(first, last), Origins([], 0), None, state, advances=True)
    found = network.backtest(window.stretch(INPUT_SIZE, INPUT_SIZE), [-1], state=state)
    assert_same(found, network(window))


def test_a_state_takes_the_steps_one_by_one(name):
    network, window = case(name)
    state, expected = network.new_state(window), estimates(network, window)
    for step in range(INPUT_SIZE):
        found = update(network, window.stretch(step, step + 1), state)
        wanted = tuple(x[..., step, None] for x in expected)
        torch.testing.assert_close(tuple(found), wanted, equal_nan=True)
    found = network.backtest(window.stretch(INPUT_SIZE, INPUT_SIZE), [-1], state=state)
    assert_same(found, network(window))
