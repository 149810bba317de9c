"""The references against their equations, written out literally, and against closed forms."""

import pytest
import torch

from koss_plugins.ops import linear_scan
from tests.ops.cases import filter_case, kalman_case, linear_case


def dense_koss(t, segment):
    """One channel at a time, with A_K and B_K as full matrices."""
    batch, steps, channels = t["x"].shape
    identity = torch.eye(t["A"].shape[1], dtype=torch.float64)
    ones = identity.diagonal()
    y = torch.zeros_like(t["x"])
    for b in range(batch):
        for d in range(channels):
            h = s = 0 * ones
            for i in range(steps):
                s = h if i % segment == 0 else s
                x, dx = t["x"][b, i, d], t["dx"][b, i, d]
                innovation = x - t["predictor"][d] @ s
                hidden = (t["w1"] @ torch.cat([innovation[None], s]) + t["b1"]).relu()
                K = torch.diag(torch.sigmoid(t["w2"] @ hidden + t["b2"]))
                A = torch.linalg.matrix_exp(t["dt"][b, i] * torch.diag(t["A"][d])) - identity
                C = torch.diag(t["C"][d])
                A_K = (A - K @ C @ A) @ (identity + K @ C)
                B_K = -(A - K @ C @ A) @ K
                h = h + A_K @ h + B_K @ (ones * x) + K @ (ones * dx)
                y[b, i, d] = t["readout"][d] @ h + t["skip"][d] * x
    return y


@pytest.mark.parametrize("segment", [1, 4, 16])
def test_kalman_scan_equals_the_dense_matrix_equation(segment):
    run, tensors = kalman_case(2, 19, 3, segment=segment, dt=True)
    (y,) = run("reference", **tensors)
    torch.testing.assert_close(y, dense_koss(tensors, segment), rtol=1e-11, atol=1e-11)


def test_leaving_out_dt_means_a_regular_grid():
    for run, tensors in (kalman_case(2, 9, 3), filter_case(2, 9)):
        regular = run("reference", **tensors, dt=torch.ones(2, 9))
        torch.testing.assert_close(run("reference", **tensors), regular)


def test_linear_scan_sums_a_geometric_series():
    h = linear_scan(torch.tensor(0.5), torch.ones(2, 10, 3), torch.full((2, 3), 4.0))
    expected = 2 + 2 * 0.5 ** torch.arange(1.0, 11)
    torch.testing.assert_close(h, expected[None, :, None].expand(2, 10, 3))


def test_filter_follows_its_equations():
    periods = (2, 5)
    run, t = filter_case(1, 30, periods=periods, controls=True)
    x, mask, dt, lower, upper = (t[name][0] for name in ("x", "mask", "dt", "lower", "upper"))
    level_decay, trend_decay, growth, level_share, trend_share, spread_share = t["rates"]
    level, trend, spread, filtered, gains = 0.0, 0.0, 1.0, [], []
    for i in range(30):
        trend = trend * (-trend_decay * dt[i]).exp()
        level = level * (-level_decay * dt[i]).exp() + dt[i] * trend
        spread = spread + growth * dt[i]
        earlier = [filtered[i - p] if i >= p else 0.0 for p in periods]
        prior = level + t["mix"][i] @ torch.tensor(earlier, dtype=torch.float64)
        gain = innovation = 0.0
        if mask[i]:
            innovation = x[i] - prior
            hidden = (t["w1"] @ torch.stack([innovation, spread]) + t["b1"]).relu()
            gain = lower[i] + (upper[i] - lower[i]) * (t["w2"][0] @ hidden + t["b2"][0]).sigmoid()
            level = level + level_share * gain * innovation
            trend = trend + trend_share * gain * innovation / (1 + dt[i])
            spread = (1 - spread_share) * spread + spread_share * innovation.abs()
        filtered.append(float(prior + gain * innovation))
        gains.append(float(gain))
    result = run("reference", **t)
    assert result.values[0].tolist() == pytest.approx(filtered, abs=1e-12)
    assert result.gain[0].tolist() == pytest.approx(gains, abs=1e-12)


def test_filter_carries_a_season_over_a_gap():
    run, tensors = filter_case(1, 40, periods=(8,))
    x = torch.sin(torch.arange(40.0, dtype=torch.float64) * torch.pi / 4)[None]
    mask = (torch.arange(40) < 16)[None]
    tensors |= {"x": x, "mix": torch.ones(40, 1), "rates": torch.zeros(6)}
    result = run("auto", **tensors, mask=mask, lower=torch.ones(1, 40))
    torch.testing.assert_close(result.values, x)
    assert torch.equal(result.gain, mask.double())


@pytest.mark.parametrize("backend", ["reference", "numba"])
@pytest.mark.parametrize(
    "case",
    [
        linear_case(2, 5, 3),
        kalman_case(2, 5, 2, state=2, hidden=3, segment=2, dt=True),
        filter_case(2, 6, periods=(2, 3), hidden=3, controls=True),
    ],
    ids=["linear", "kalman", "filter"],
)
def test_gradcheck(case, backend):
    run, tensors = case
    leaves = [t.clone().requires_grad_(t.is_floating_point()) for t in tensors.values()]
    assert torch.autograd.gradcheck(
        lambda *values: tuple(run(backend, **dict(zip(tensors, values, strict=True)))), leaves
    )
