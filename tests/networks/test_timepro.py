"""TimePro's network: its equations, and what links its series."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import softplus

from koss_plugins.layers.filters import Ahead
from koss_plugins.layers.hyper_state_block import Recurrence, Signals
from koss_plugins.layers.lags import lag_windows, lags_ahead
from koss_plugins.layers.mixing import Alignment
from koss_plugins.layers.time_axis import WHOLE, Trail
from koss_plugins.networks import KOSSConfig, Shapes, TimeProConfig, Window
from tests.networks.helpers import gradients, random_window, shaken

seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)
SMALL = TimeProConfig(hidden_size=5, state_size=3, rank=2, lags=[1, 4, 9], n_layers=2)


def full_correlation(mixing, X):
    if len(X) <= 50:
        return torch.softmax(mixing.read(X) @ mixing.write(X).T / X.shape[1] ** 0.5, dim=1)
    writes = 10 * (mixing.write(X) / 10).tanh()
    return torch.softmax(mixing.read(X), dim=1) @ torch.softmax(writes, dim=0).T


def advanced(recurrence, H, X, drive):
    decay, usual = (
        torch.exp(-softplus(step) * recurrence.log_rate.exp())
        for step in (recurrence.step(X), recurrence.step.bias)
    )
    return decay * H + (1 - usual) * drive


def literal_block(block, tokens, signals, lags):
    """One panel, step by step. Tensors are (time, series, ...)."""
    variable, time, fusion = block.variable, block.time, block.fusion
    factors = [
        torch.cat([fusion.variable.weight, fusion.offset[:, None]], 1),
        torch.cat([fusion.time.weight, torch.ones_like(fusion.offset)[:, None]], 1),
    ]
    Wfuse = torch.einsum("ri,rj,or->ijo", *factors, fusion.projection.weight).flatten(0, 1)
    Hvar = Htime = 0
    seen, outputs = [torch.zeros_like(signals[0])] * max(lags), []
    for X, z in zip(tokens, signals, strict=True):
        S = full_correlation(variable.mixing, X)
        torch.testing.assert_close(S.sum(1), torch.ones_like(S[0]))
        heard = (S - S.diag().diag()) @ z / (1.05 - S.diag()[:, None])
        agreement = variable.agreement(torch.cat([heard, heard.abs(), (heard * z).tanh()], 1))
        Hvar = advanced(variable.recurrence, Hvar, X, S @ X @ variable.Wg.weight.T + agreement)

        seen.append(torch.stack([z[:, 0], heard[:, 0]], 1))
        U = torch.stack([seen[-lag][:, signal] for signal in (0, 1) for lag in lags], 1)
        w = torch.softmax(time.lagged.Wlag(U) + time.lagged.preference, dim=1)
        drive = time.Wx(X) + (w * U) @ time.lagged.B.weight.T * U.shape[1] ** 0.5
        Htime = advanced(time.recurrence, Htime, X, drive)

        one = torch.ones_like(X[:, :1])
        outer = torch.cat([Hvar, one], 1)[:, :, None] * torch.cat([Htime, one], 1)[:, None, :]
        out = outer.flatten(1) @ Wfuse + fusion.projection.bias
        outputs.append(X + out / (1 + out.square().mean(1, keepdim=True) / 4).sqrt())
    return torch.stack(outputs)


@pytest.mark.parametrize("series", [1, 4, 51], ids=["alone", "exact", "low-rank"])
def test_the_block_equals_its_literal_equations(series):
    window, shapes = random_window(series=series, dtype=torch.float64)
    block = shaken(SMALL, shapes, window).forecaster.blocks[0]
    X, z = (torch.randn(series, 20, size).double() for size in (5, 2))
    panel = Alignment(series, torch.zeros(series, 1, dtype=torch.int64))
    signals = Signals(z, torch.ones_like(z[..., :1]), panel, WHOLE)
    found, _ = block(X, signals, torch.tensor(SMALL.lags))
    expected = literal_block(block, X.transpose(0, 1), z.transpose(0, 1), SMALL.lags)
    torch.testing.assert_close(found.transpose(0, 1), expected, rtol=1e-7, atol=1e-7)


@seeded
@given(st.integers(1, 40), st.integers(1, 12))
def test_a_lag_holds_no_later_value(length, horizon):
    x, lags = torch.arange(1.0, length + 1)[None, :, None], torch.arange(1, length + 1)
    assert lag_windows(Trail(x), lags)[0].equal((x[0] + 1 - lags).clamp(min=0))
    steps = torch.arange(1, horizon + 1)
    found = lags_ahead(Trail(x), lags, Ahead(torch.tensor([[[length // 2]]]), steps[None, None]))
    expected = (length // 2 + 1 + steps[:, None] - lags).clamp(min=0)
    assert found[0, 0].equal(1.0 * expected * (expected <= length // 2 + 1))


@seeded
@given(st.integers(0, 2**31), st.sampled_from([1.0, 1e3, 1e10]))
def test_decays_stay_within_0_and_1(seed, scale):
    torch.manual_seed(seed)
    recurrence = Recurrence(4, 6)
    for weight in recurrence.parameters():
        weight.data.normal_(std=scale)
    found = recurrence.decay(recurrence.step(torch.randn(3, 7, 4)))
    assert ((found >= 0) & (found <= 1)).all()


def test_gradient_checkpointing_saves_memory_and_changes_nothing():
    window, shapes = random_window()
    results, sizes = [], []
    for checkpointing in (False, True):
        torch.manual_seed(0)
        config = TimeProConfig(gradient_checkpointing=checkpointing, n_layers=8, dropout=0)
        network, saved = shaken(config, shapes, window).train(), []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor, saved=saved: saved.append(tensor.numel()) or tensor, lambda t: t
        ):
            results.append(gradients(network, window))
        sizes.append(sum(saved))
    torch.testing.assert_close(*results)
    assert sizes[1] < sizes[0] / 2


@pytest.mark.parametrize("variable_branch", [True, False])
def test_only_the_variable_branch_links_series(variable_branch):
    window, shapes = random_window()
    network = shaken(replace(SMALL, variable_branch=variable_branch), shapes, window)
    changed = window.values.clone()
    changed[:, 0] = changed[:, 0].flip(-1)
    before, after = network(window).location, network(window._replace(values=changed)).location
    assert torch.equal(before[:, 1:], after[:, 1:]) != variable_branch


@pytest.mark.parametrize("series", [20, 100], ids=["exact", "low-rank"])
@pytest.mark.parametrize(("is_shared", "ratio"), [(True, 0.92), (False, 1.03)])
def test_untrained_it_gains_by_a_shared_season_and_doesnt_lose_without(series, is_shared, ratio):
    torch.manual_seed(0)
    season = torch.randn(200 // series, 1 if is_shared else series, 12)[..., torch.arange(48) % 12]
    values = 20 + season[..., :36] + torch.randn(200 // series, series, 36)
    errors = []
    for config in (TimeProConfig(periods=[12]), KOSSConfig(periods=[12])):
        network = config.build(Shapes(36, 12, series=series)).eval()
        found = network(Window(values, values.isfinite())).location.detach()
        errors.append((found - 20 - season[..., 36:]).abs().mean())
    assert errors[0] < ratio * errors[1]
