"""Random arguments for the three recurrences, as flat dictionaries of float64 tensors."""

from functools import partial

import torch

from koss_plugins.ops import (
    FilterDynamics,
    GainNetwork,
    StateSpace,
    kalman_scan,
    linear_scan,
    observation_filter,
)


def _samplers(seed):
    options = {"generator": torch.Generator().manual_seed(seed), "dtype": torch.float64}
    return partial(torch.randn, **options), partial(torch.rand, **options)


def _network(normal, inputs, hidden, outputs, scale):
    return {
        "w1": normal(hidden, inputs) * scale / inputs**0.5,
        "b1": normal(hidden) * scale,
        "w2": normal(outputs, hidden) * scale / hidden**0.5,
        "b2": normal(outputs) * scale,
    }


def linear_case(*shape, h0=True, seed=0):
    normal, uniform = _samplers(seed)
    tensors = {"a": 1 - uniform(shape) ** 3, "b": normal(shape)}
    if h0:
        tensors["h0"] = normal(shape[0], *shape[2:])
    return (lambda backend, **t: (linear_scan(**t, backend=backend),)), tensors


def kalman_case(batch, time, channels, state=4, hidden=6, segment=16, dt=False, scale=1.0, seed=0):
    normal, uniform = _samplers(seed)
    tensors = {
        "x": normal(batch, time, channels),
        "dx": normal(batch, time, channels),
        "A": -(normal(channels, state) * scale - 1.5).clamp(max=20).exp(),
        "C": 0.9 * (normal(channels, state) * scale).tanh(),
        "predictor": normal(channels, state) * scale / state,
        "readout": normal(channels, state) * scale,
        "skip": normal(channels),
        **_network(normal, 1 + state, hidden, state, scale),
    }
    if dt:
        tensors["dt"] = 3 * uniform(batch, time)

    def run(backend, x, dx, dt=None, segment=segment, **t):
        system = StateSpace(*(t[name] for name in StateSpace._fields))
        network = GainNetwork(*(t[name] for name in GainNetwork._fields))
        return (
            kalman_scan(x, dx, system, network, dt=dt, segment_length=segment, backend=backend),
        )

    return run, tensors


def filter_case(batch, time, periods=(3, 7), hidden=6, controls=False, scale=1.0, seed=0):
    normal, uniform = _samplers(seed)
    tensors = {
        "x": normal(batch, time),
        "rates": (normal(6) * scale - 1).sigmoid(),
        "mix": (normal(time, len(periods) + 1) * scale).softmax(1)[:, 1:],
        **_network(normal, 2, hidden, 1, scale),
    }
    if controls:
        tensors["mask"] = uniform(batch, time) > 0.3
        tensors["dt"] = 3 * uniform(batch, time)
        tensors["lower"] = 0.4 * uniform(batch, time)
        tensors["upper"] = 1 - 0.4 * uniform(batch, time)

    def run(backend, x, rates, mix, w1, b1, w2, b2, **controls):
        dynamics, network = FilterDynamics(rates, mix, periods), GainNetwork(w1, b1, w2, b2)
        return observation_filter(x, dynamics, network, **controls, backend=backend)

    return run, tensors


def convert(tensors, dtype, device="cpu"):
    return {
        name: tensor.to(device, dtype if tensor.is_floating_point() else None)
        for name, tensor in tensors.items()
    }


def values_and_grads(run, backend, tensors):
    """Every result, and every gradient of a fixed random weighting of the results."""
    leaves = {name: t.detach().requires_grad_(t.is_floating_point()) for name, t in tensors.items()}
    results = run(backend, **leaves)
    normal, _ = _samplers(1)
    # Halves hold these weights exactly, so that every precision sees the same ones.
    weights = [(normal(r.shape) * 8).round().div(8).to(r) for r in results]
    names = [name for name, leaf in leaves.items() if leaf.requires_grad]
    grads = torch.autograd.grad(
        results, [leaves[name] for name in names], weights, materialize_grads=True
    )
    return {f"result {i}": r.detach() for i, r in enumerate(results)} | dict(
        zip(names, grads, strict=True)
    )


def assert_all_close(actual, expected, tolerance):
    """Each tensor's error, relative to its own norm, is within `tolerance`."""
    assert actual.keys() == expected.keys()
    for name, truth in expected.items():
        assert actual[name].shape == truth.shape, name
        error = (actual[name].to(truth) - truth).norm()
        assert error <= tolerance * truth.norm(), f"{name}: {error / truth.norm():.2e}"
