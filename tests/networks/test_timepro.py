from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import layer_norm, softplus

from koss_plugins.layers.hyper_state_block import Recurrence
from koss_plugins.layers.lags import LagEcho, LagWindows, echoes
from koss_plugins.layers.normalisation import standardise
from koss_plugins.layers.patches import Patches
from koss_plugins.networks import TimeProConfig
from tests.networks.helpers import gradients, random_window, shaken

seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)
SMALL = TimeProConfig(
    hidden_size=5, state_size=3, rank=2, lags=[1, 4, 9], patch_length=4, n_layers=2
)


def full_correlation(mixing, X):
    if hasattr(mixing, "Ws"):
        return torch.softmax(X @ mixing.Ws.weight.T @ X.T / X.shape[1] ** 0.5, dim=1)
    return torch.softmax(mixing.read(X), dim=1) @ torch.softmax(mixing.write(X), dim=0).T


def decay(recurrence, X):
    return torch.exp(-softplus(recurrence.step(X)) * recurrence.log_rate.exp())


def literal_block(block, tokens, raw, ends, lags):
    """One window, step by step. `tokens` is (time, variables, size), `raw` (variables, steps)."""
    variable, time, fusion = block.variable, block.time, block.fusion
    factors = [torch.cat([f.weight, f.bias[:, None]], dim=1) for f in fusion.factors]
    Wfuse = torch.einsum("ri,rj,or->ijo", *factors, fusion.projection.weight).flatten(0, 1)
    Hvar = Htime = 0
    outputs = []
    for X, end in zip(tokens, ends, strict=True):
        S = full_correlation(variable.mixing, X)
        torch.testing.assert_close(S.sum(1), torch.ones_like(S[0]))
        Hvar = decay(variable.recurrence, X) * Hvar + S @ X @ variable.Wg.weight.T
        U = torch.stack([signal[:, abs(end - lag)] for signal in (raw, S @ raw) for lag in lags], 1)
        w = torch.softmax(U @ time.Wlag.weight.T + 10 * time.preference, dim=1)
        Htime = decay(time.recurrence, X) * Htime + (w * U) @ time.B.weight.T
        one = torch.ones_like(X[:, :1])
        outer = torch.cat([Hvar, one], 1)[:, :, None] * torch.cat([Htime, one], 1)[:, None, :]
        out = outer.flatten(1) @ Wfuse + fusion.projection.bias
        outputs.append(layer_norm(X + out, X.shape[1:], block.norm.weight, block.norm.bias))
    return torch.stack(outputs)


@pytest.mark.parametrize("series", [1, 4, 51], ids=["alone", "exact", "low-rank"])
def test_the_network_equals_its_literal_equations(series):
    window, shapes = random_window(series=series, dtype=torch.float64)
    network = shaken(SMALL, shapes, window)
    history = standardise(window.values, window.mask)
    history = history._replace(values=network.gaps(history.values, window.mask))
    tokens, ahead = network.tokeniser(history.values, window)
    tokens = network.context(tokens, history.values, network.head.loudness(history)).transpose(1, 2)
    raw = torch.nn.functional.pad(history.values, (0, 8))  # the horizon's values are unknown
    ends = range(2, 39, 4)  # the cutoff, 30, is a border
    for block in network.blocks:
        pairs = zip(tokens, raw, strict=True)
        tokens = torch.stack([literal_block(block, X, x, ends, SMALL.lags) for X, x in pairs])
    expected = network.head(
        history, tokens.transpose(1, 2).flatten(2), torch.tensor(SMALL.lags), ahead
    )
    torch.testing.assert_close(network(window)[:3], expected[:3], rtol=1e-10, atol=1e-10)


@seeded
@given(st.integers(1, 60), st.integers(1, 20), st.integers(0, 20))
def test_a_lag_window_holds_no_later_value(input_size, patch_length, horizon):
    patches = Patches(patch_length, input_size, horizon)
    steps = torch.arange(1.0, input_size + 1)[None, None]  # each value is its own step
    lagged = LagWindows(input_size, patches, input_size)(steps, steps > 0)
    ends = torch.arange(1, patches.count + 1)[:, None] * patch_length - patches.padding
    expected = ends + 1 - torch.arange(1, input_size + 1)
    assert torch.equal(lagged.reflected[:, 0], expected < 1)
    expected = torch.where(expected < 1, 2 - expected, expected)
    assert torch.equal(lagged.values[0, :, 0], torch.where(expected > input_size, 0, expected))


@seeded
@given(st.integers(0, 2**31), st.sampled_from([1.0, 1e3, 1e10]))
def test_decays_stay_within_0_and_1(seed, scale):
    torch.manual_seed(seed)
    recurrence = Recurrence(4, 6, "auto")
    for weight in recurrence.parameters():
        weight.data.normal_(std=scale)
    found = recurrence.decay(torch.randn(3, 7, 2, 4))
    assert ((found >= 0) & (found <= 1)).all()


def test_the_echo_reads_each_horizon_step_at_its_lags():
    echo = LagEcho(size=1, lags=2)
    echo.pull.bias.data = torch.tensor([1.0, 10.0])
    history, first = torch.tensor([1.0, 2, 4]), torch.tensor([8.0, 16])
    pulled = torch.tensor([(4 - 8) + 10 * (1 - 8), (8 - 16) + 10 * (2 - 16)])
    torch.testing.assert_close(
        echo(torch.zeros(1, 1), echoes(history[None], first[None], torch.tensor([1, 3])))[0],
        0.3 * pulled,
    )


def test_gradient_checkpointing_saves_memory_and_changes_nothing():
    window, shapes = random_window()
    results, sizes = [], []
    for checkpointing in (False, True):
        torch.manual_seed(0)
        config = TimeProConfig(gradient_checkpointing=checkpointing, n_layers=4, dropout=0)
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
