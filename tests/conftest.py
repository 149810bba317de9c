import gc
import importlib.util
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already share the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
# The hosts hold millions of objects, and the usual threshold has them walked all the time.
gc.set_threshold(200_000)


@pytest.fixture(params=["numba", "triton"])
def kernel(request):
    """A fused back end and its device. Without a GPU, Triton's interpreter runs the kernels."""
    if importlib.util.find_spec(request.param) is None:
        pytest.skip(f"{request.param} is not installed")
    on_gpu = request.param == "triton" and torch.cuda.is_available()
    return request.param, "cuda" if on_gpu else "cpu"


@pytest.fixture
def torch_threads():
    """`torch.set_num_threads`, undone after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def scanned(monkeypatch):
    """How many values each scan of a network reads."""
    from koss_plugins.networks.filtering import FilterNetwork

    sizes, scan = [], FilterNetwork.scan

    def counted(network, rows):
        sizes.append(rows.mask.numel())
        return scan(network, rows)

    monkeypatch.setattr(FilterNetwork, "scan", counted)
    return sizes
