"""What holds for each network, on the GPU if there is one."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import pad

from koss_plugins.layers.periods import autocorrelation, find_periods
from koss_plugins.networks import KOSSConfig, TimeProConfig, Window
from tests.networks.helpers import gradients, random_window, shaken

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")


@pytest.fixture(
    params=[
        KOSSConfig(dropout=0),
        TimeProConfig(dropout=0, mixing_dropout=0),
    ],
    ids=["KOSS", "TimePro"],
)
def config(request):
    return request.param


@pytest.fixture
def network_and_window(config):
    window, shapes = random_window(device=DEVICE)
    return shaken(config, shapes, window).train(), window


def assert_same_gradients(actual, expected, tolerance=1e-4):
    for found, truth in zip(actual, expected, strict=True):
        assert (found - truth).norm() <= tolerance * truth.norm()


def test_kernels_and_reference_agree_and_reach_every_weight(config, network_and_window):
    network, window = network_and_window
    reference = replace(config, backend="reference").build(network.shapes).to(DEVICE)
    reference.load_state_dict(network.state_dict())
    expected = gradients(reference, window)
    assert_same_gradients(gradients(network, window), expected)
    assert all(gradient.any() for gradient in expected)


def test_a_step_compiles_as_one_graph(network_and_window):
    network, window = network_and_window
    # On a CPU, Inductor would need a C++ compiler.
    backend = "inductor" if DEVICE == "cuda" else "aot_eager"
    compiled = torch.compile(network, fullgraph=True, backend=backend)
    assert_same_gradients(gradients(compiled, window), gradients(network, window))


@needs_gpu
def test_a_step_replays_as_a_cuda_graph(network_and_window):
    network, window = network_and_window
    with torch.cuda.stream(torch.cuda.Stream()):
        gradients(network, window)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = gradients(network, window)
    window.values.normal_()
    graph.replay()
    assert_same_gradients(captured, gradients(network, window))


@needs_gpu
def test_weights_from_a_gpu_forecast_alike_on_a_cpu(config, network_and_window):
    network, window = network_and_window
    copy = replace(config, backend="reference").build(network.shapes)
    copy.load_state_dict(network.state_dict())
    on_cpu = window._make(None if x is None else x.cpu() for x in window)
    torch.testing.assert_close(
        copy(on_cpu).location, network(window).location.cpu(), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_keeps_a_float32_forecast(network_and_window, dtype):
    network, window = network_and_window
    window = window._replace(values=window.values + 1e4)  # where a half can't tell 1 from 0
    with torch.autocast(DEVICE, dtype):
        mixed = network(window).location
    torch.testing.assert_close(mixed, network(window).location, atol=0.1, rtol=0)


def test_forecasts_follow_a_shift_of_the_data(config):
    window, shapes = random_window(dtype=torch.float64)
    network = shaken(config, shapes, window)
    # Seasons are scaled where 0 is near, as sales do, so both copies lie far from it.
    near, far = (network(window._replace(values=window.values + x)).location for x in (1e7, 1e9))
    torch.testing.assert_close(far - 1e9, near - 1e7, atol=1e-4, rtol=0)


def test_reordering_series_reorders_forecasts(config):
    window, shapes = random_window(series=60)
    network, order = shaken(config, shapes, window), torch.randperm(60)
    shuffled = window._make(None if x is None else x[:, order] for x in window)
    torch.testing.assert_close(network(shuffled).location, network(window).location[:, order])


def test_padding_and_the_rest_of_the_batch_change_nothing(config):
    window, shapes = random_window(dtype=torch.float64)
    window.mask[0, :, :11] = False
    network = shaken(config, shapes, window)
    padded = Window(*(pad(x, (37, 0)) for x in window[:4]), window.static)
    torch.testing.assert_close(network(padded.part(slice(1)))[0], network(window)[0][:1])


def test_only_linear_layers_decay(network_and_window):
    network, _ = network_and_window
    groups = network.config.recipe.optimizer(network).param_groups
    names = {id(weight): name for name, weight in network.named_parameters()}
    decays = {names[id(w)]: group["weight_decay"] > 0 for group in groups for w in group["params"]}
    assert decays.keys() == set(names.values())
    assert {name.rpartition(".")[2] for name in decays if decays[name]} == {"weight"}


@pytest.mark.parametrize(("periods", "expected"), [((), ()), ((24,), (24, 48, 72, 96))])
def test_periods_are_found_under_trend_noise_and_gaps(periods, expected):
    torch.manual_seed(0)
    t = torch.arange(200.0) + torch.randint(1000, (300, 1))
    x = 0.1 * t + torch.randn(300, 200) + sum(torch.sin(2 * torch.pi * t / p) for p in periods)
    assert find_periods(autocorrelation(x, torch.rand(300, 200) > 0.3), 100, 4) == expected
