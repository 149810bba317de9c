"""Every fused kernel against its reference in float64."""

import importlib.util
import math
import os
import subprocess
import sys
from functools import partial

import pytest
import torch

from koss_plugins.ops import linear_scan
from tests.ops.cases import (
    assert_all_close,
    convert,
    filter_case,
    kalman_case,
    linear_case,
    values_and_grads,
)

CASES = {
    "linear": partial(linear_case, 3, 63, 5),
    "linear, one step": partial(linear_case, 2, 1, 7),
    "linear, one channel": partial(linear_case, 5, 19, 1),
    "linear, no channel axis": partial(linear_case, 3, 19, h0=False),
    "linear, two channel axes": partial(linear_case, 2, 9, 3, 4),
    "linear, wide": partial(linear_case, 1, 3, 1030),
    "linear, wide, one step": partial(linear_case, 2, 1, 21, h0=False),
    "linear, seasonal": partial(linear_case, 2, 3, 7, 3, h0=False),
    "kalman": partial(kalman_case, 2, 37, 9),
    "kalman, one step": partial(kalman_case, 2, 1, 3),
    "kalman, one channel": partial(kalman_case, 35, 6, 1, segment=4),
    "kalman, one state": partial(kalman_case, 1, 9, 3, state=1, hidden=2, segment=2),
    "kalman, closed loop": partial(kalman_case, 1, 19, 5, segment=1),
    "kalman, elapsed time": partial(kalman_case, 3, 23, 5, segment=5, dt=True),
    "kalman, long segment": partial(kalman_case, 1, 21, 4, segment=1000),
    "kalman, wide network": partial(kalman_case, 1, 5, 4, state=17, hidden=33, segment=2),
    "filter": partial(filter_case, 5, 30),
    "filter, one step": partial(filter_case, 3, 1),
    "filter, one window": partial(filter_case, 1, 12, periods=(1, 2, 50)),
    "filter, no period": partial(filter_case, 3, 9, periods=(), hidden=1),
    "filter, controls": partial(filter_case, 35, 17, controls=True),
}
TYPICAL = ["linear", "kalman, elapsed time", "filter, controls"]
# Too slow for Triton's interpreter.
LARGE = {
    "linear, long": partial(linear_case, 1, 16384, 3),
    "linear, medium": partial(linear_case, 9, 63, 500),
    "linear, many": partial(linear_case, 70, 42, 500),
    "kalman": partial(kalman_case, 9, 63, 500, state=8, hidden=8),
    "kalman, many": partial(kalman_case, 140, 5, 500, segment=2),
    "kalman, widest": partial(kalman_case, 2, 20, 9, state=32, hidden=64),
    "kalman, most states": partial(kalman_case, 2, 20, 9, state=128, hidden=16),
    "filter": partial(filter_case, 500, 336, periods=(24, 48, 168), controls=True),
}


def compare(case, kernel, dtype=torch.float32, tolerance=1e-5, layout=lambda tensor: tensor):
    (run, tensors), (backend, device) = case, kernel
    rounded = convert(tensors, dtype, device)
    expected = values_and_grads(run, "reference", convert(rounded, torch.float64, device))
    actual = values_and_grads(run, backend, {name: layout(t) for name, t in rounded.items()})
    assert_all_close(actual, expected, tolerance)


def skip_if_interpreted(kernel):
    if kernel == ("triton", "cpu"):
        pytest.skip("needs a GPU")


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, kernel):
    compare(CASES[name](), kernel)


@pytest.mark.parametrize("name", LARGE)
def test_large_inputs(name, kernel):
    skip_if_interpreted(kernel)
    compare(LARGE[name](), kernel)


def test_auto_takes_a_network_too_wide_for_triton():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    run, tensors = case = kalman_case(2, 20, 9, state=128, hidden=128)
    compare(case, ("auto", device))
    with pytest.raises(ValueError, match="backend 'triton'"):
        run("triton", **convert(tensors, torch.float32, device))


@pytest.mark.parametrize(
    ("shape", "decays"),
    [
        ((5, 7, 3), ()),
        ((5, 7, 3), (3,)),
        ((2, 7, 19), (2, 7, 1)),
        ((2, 7, 4, 3), (2, 7, 1, 3)),
        ((2, 3, 9, 2), (2,)),
        ((2, 3, 9, 3), (1, 3, 9, 1)),
        ((2, 3, 4, 2, 3), (2, 3, 4, 1, 3)),  # three channel axes that don't merge
        ((1, 2, 343, 3), (3,)),  # two strips on a CPU
    ],
    ids=str,
)
def test_broadcast_decays(shape, decays, kernel):
    run, tensors = linear_case(*shape)
    a = tensors["a"].flatten()[: math.prod(decays)].view(decays)
    compare((run, tensors | {"a": a}), kernel)


@pytest.mark.parametrize("channels", [3, 19])
@pytest.mark.parametrize("wanted", ["a", "b", "h0"])
def test_one_gradient_alone(wanted, channels, kernel):
    run, tensors = linear_case(2, 5, channels)
    fixed = convert(tensors, torch.float32, kernel[1])

    def partly(backend, **leaf):
        return run(backend, **convert(fixed, leaf[wanted].dtype, kernel[1]) | leaf)

    compare((partly, {wanted: tensors[wanted]}), kernel)


@pytest.mark.parametrize("channels", [1, 6, 16, 21, 1030])
def test_a_numba_scan_rounds_as_the_loop_does(channels):
    """So a series' result doesn't depend on how many others are scanned with it."""
    tensors = convert(linear_case(5, 9, channels)[1], torch.float32)
    assert linear_scan(**tensors).equal(linear_scan(**tensors, backend="reference"))


def test_numba_keeps_the_sign_of_a_lazily_negated_input():
    a, b = (torch.complex(x, x).conj().imag for x in torch.rand(2, 1, 1, 1))
    assert a.is_neg()
    h0 = a[:, 0]
    assert linear_scan(a, b, h0).equal(a * h0 + b)


def test_time_split_into_chunks(kernel, monkeypatch):
    if kernel[0] == "triton":
        monkeypatch.setattr("koss_plugins.ops._linear_scan.gpu._plan", lambda *_: (4, 4, 1, 8))
    run, tensors = linear_case(2, 37, 3)
    compare((run, tensors), kernel)
    compare((run, tensors | {"a": tensors["a"][:1, :, :1]}), kernel)


@pytest.mark.parametrize("kernel", ["triton"], indirect=True)
def test_kalman_scan_with_more_lanes_and_prefetching(kernel, monkeypatch):
    from koss_plugins.ops._kalman_scan import gpu

    monkeypatch.setattr(gpu, "VARIANT", gpu.Variant(lanes=32, prefetch=True))
    monkeypatch.setattr(gpu, "_CHUNK", 4)
    compare(kalman_case(2, 7, 17, segment=2, dt=True), kernel)


@pytest.mark.parametrize("name", TYPICAL)
def test_non_contiguous_input(name, kernel):
    compare(CASES[name](), kernel, layout=lambda t: torch.stack([t, t], dim=-1)[..., 0])


@pytest.mark.parametrize("name", TYPICAL)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 1e-2), (torch.float16, 1e-3)])
def test_half_precision(name, kernel, dtype, tolerance):
    compare(CASES[name](), kernel, dtype, tolerance)


def test_half_precision_keeps_the_state_in_float32(kernel):
    run, _ = linear_case(1, 1)
    ones = torch.ones(1, 600, dtype=torch.bfloat16, device=kernel[1])
    assert run(kernel[0], a=ones, b=ones)[0][0, -1] == 600  # a bfloat16 sum stalls at 256


@pytest.mark.parametrize("name", TYPICAL)
def test_autocast_changes_nothing(name, kernel):
    run, tensors = CASES[name]()
    tensors = convert(tensors, torch.float32, kernel[1])
    for backend in ("reference", kernel[0]):
        with torch.autocast(kernel[1], torch.bfloat16):
            mixed = run(backend, **tensors)
        assert all(torch.equal(*x) for x in zip(mixed, run(backend, **tensors), strict=True))


@pytest.mark.parametrize("name", TYPICAL)
def test_same_input_gives_the_same_bits(name, kernel):
    large = LARGE["linear, many" if name == "linear" else name.split(",")[0]]
    run, tensors = (CASES[name] if kernel == ("triton", "cpu") else large)()
    tensors = convert(tensors, torch.float32, kernel[1])
    first, second = (values_and_grads(run, kernel[0], tensors) for _ in range(2))
    assert_all_close(first, second, 0)


@pytest.mark.parametrize("name", TYPICAL)
def test_nan_is_not_hidden(name, kernel):
    run, tensors = CASES[name]()
    tensors = convert(tensors, torch.float32, kernel[1])
    tensors.pop("mask", None)
    tensors["b" if name == "linear" else "x"][0, 2] = torch.nan
    result = run(kernel[0], **tensors)[0]
    assert result[0, 2:].isnan().all()
    assert result[0, :2].isfinite().all()
    assert result[1:].isfinite().all()


def test_values_under_the_mask_are_never_read(kernel):
    run, tensors = filter_case(4, 12, controls=True)
    tensors = convert(tensors, torch.float32, kernel[1])
    damaged = tensors | {"x": tensors["x"].masked_fill(~tensors["mask"], torch.nan)}
    for backend in ("reference", kernel[0]):
        expected = values_and_grads(run, backend, tensors)
        assert_all_close(values_and_grads(run, backend, damaged), expected, 0)


def test_a_prior_at_its_limit_passes_no_gradient(kernel):
    run, tensors = filter_case(4, 12, controls=True)
    compare((run, tensors | {"x": tensors["x"] * 1000, "w1": tensors["w1"] / 1000}), kernel)


@pytest.mark.parametrize("name", TYPICAL)
def test_torch_compile_sees_one_graph(name, kernel):
    run, tensors = CASES[name]()
    tensors = convert(tensors, torch.float32, kernel[1])
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    expected = values_and_grads(run, kernel[0], tensors)
    assert_all_close(values_and_grads(compiled, kernel[0], tensors), expected, 0)


@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="triton is not installed")
@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests compile them")
@pytest.mark.parametrize("architecture", ["75", "90"])
def test_triton_kernels_compile_ahead_of_time(architecture):
    command = [sys.executable, "-m", "tests.ops.compile_ahead", architecture]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    output = subprocess.check_output(command, env=environment, text=True)
    cubins = {(op, name): int(size) for op, name, size in map(str.split, output.splitlines())}
    assert len(cubins) == 5
    assert min(cubins.values()) > 0
