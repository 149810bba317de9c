import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad

from koss_plugins.ops import linear_scan, spectral_derivative
from koss_plugins.ops._backend import resolve
from tests.ops.cases import filter_case, kalman_case, linear_case


@pytest.mark.parametrize(
    ("case", "change", "message"),
    [
        (linear_case(2, 5, 3), {"a": torch.ones(2, 4, 3)}, r"a must have shape \(2, 5, 3\)"),
        (linear_case(2, 5, 3), {"a": torch.ones(1, 2, 5, 3)}, r"a must have shape \(2, 5, 3\)"),
        (linear_case(2, 5, 3), {"a": torch.ones(3, device="meta")}, "a must be on cpu"),
        (linear_case(2, 5, 3), {"h0": torch.ones(3)}, r"h0 must have shape \(2, 3\)"),
        (linear_case(2, 5, 3), {"h0": torch.ones(2, 3, device="meta")}, "h0 must be on cpu"),
        (linear_case(2, 0, 3), {}, "time >= 1"),
        (linear_case(2, 5), {"b": torch.ones(2, 5).long()}, "floating-point"),
        (kalman_case(2, 5, 3), {"dx": torch.ones(2, 5, 4)}, "dx must have shape"),
        (kalman_case(2, 5, 3), {"C": torch.ones(3, 5)}, "system.C must have shape"),
        (kalman_case(2, 5, 3), {"w2": torch.ones(6, 4)}, "network.w2 must have shape"),
        (kalman_case(2, 5, 3), {"segment": 0}, "segment_length must be at least 1"),
        (filter_case(2, 5), {"mask": torch.ones(2, 5)}, "mask must be a boolean"),
        (filter_case(2, 5), {"mix": torch.ones(4, 2)}, "dynamics.mix must have shape"),
        (filter_case(2, 5, periods=(0,)), {}, "periods must be at least 1"),
    ],
)
def test_bad_arguments_are_named(case, change, message):
    run, tensors = case
    with pytest.raises((ValueError, TypeError), match=message):
        run("auto", **tensors | change)


def test_bad_cutoff_and_backend_are_named():
    x = torch.ones(2, 5)
    with pytest.raises(ValueError, match="cutoff must be positive"):
        spectral_derivative(x, 0)
    with pytest.raises(ValueError, match=r"backend must be one of .*'numba'"):
        linear_scan(x, x, backend="cuda")


def test_auto_picks_by_device():
    assert resolve("auto", torch.ones(1)) == "numba"
    assert resolve("auto", torch.ones(1, device="meta")) == "reference"
    if torch.cuda.is_available():
        assert resolve("auto", torch.ones(1, device="cuda")) == "triton"


def test_an_empty_batch_gives_an_empty_result():
    for run, tensors in (linear_case(0, 5, 3), kalman_case(0, 5, 3), filter_case(0, 5)):
        assert run("auto", **tensors)[0].shape[:2] == (0, 5)


def test_second_derivatives_are_refused_not_wrong():
    a = torch.rand(2, 5, requires_grad=True)
    with pytest.raises(RuntimeError, match="backend='reference'"):
        torch.autograd.grad(linear_scan(a, a).sum(), a, create_graph=True)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_forward_derivative_is_refused_not_dropped():
    x = torch.rand(2, 5)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        linear_scan(x, forward_ad.make_dual(x, x))


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_a_tensor_without_data_never_reaches_a_kernel():
    with FakeTensorMode(), pytest.raises((ValueError, RuntimeError), match="data"):
        linear_scan(torch.rand(2, 5), torch.rand(2, 5))
