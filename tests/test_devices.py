"""Machines other than this one, with stand-ins for their devices."""

import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import koss_plugins
from koss_plugins import KOSS, KOSSModel
from koss_plugins.ops import _devices, linear_scan
from koss_plugins.ops._backend import resolve, run_kernel
from tests.darts.helpers import TRAINER, waves
from tests.neuralforecast.helpers import fit, panel
from tests.signals import H


def on(device):
    class Elsewhere(torch.Tensor):
        """Says that it is on `device`, until it is copied to the CPU."""

        is_cpu, is_cuda = False, device == "cuda"

        def cpu(self):
            return self.as_subclass(torch.Tensor)

    Elsewhere.device = torch.device(device)
    return lambda x: x.as_subclass(Elsewhere)


@pytest.fixture(autouse=True)
def fresh_process():
    for once in (_devices._announce, _devices._launch_fault):
        once.cache_clear()


@pytest.mark.parametrize(
    ("device", "has_triton", "cause"),
    [
        ("mps", True, "needs CUDA"),
        ("cuda", False, "needs the triton"),
        ("cuda", True, "can't start"),
    ],
)
def test_without_working_triton_scans_take_the_cpu_kernels_and_say_so_once(
    device, has_triton, cause, monkeypatch
):
    if cause == "can't start" and torch.cuda.is_available():
        pytest.skip("here it can")
    monkeypatch.setattr(_devices, "_HAS_TRITON", has_triton)
    a, b = torch.rand(2, 2, 9, 3).requires_grad_()
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        found = linear_scan(*map(on(device), (a, b)))
        linear_scan(*map(on(device), (a, b)))
    assert [cause in str(warning.message) for warning in said] == [True]
    expected = linear_scan(a, b, backend="reference")
    torch.testing.assert_close(found.cpu(), expected)
    torch.testing.assert_close(*(torch.autograd.grad(x.cpu().sum(), a) for x in (found, expected)))


def test_a_float64_network_scans_in_float32_on_a_gpu(kernel, monkeypatch):
    monkeypatch.setattr(_devices, "_launch_fault", lambda _: "")
    monkeypatch.setattr(_devices, "_HAS_TRITON", True)
    a, b = torch.rand(2, 2, 9, 3, dtype=torch.float64, device=kernel[1])
    assert resolve(KOSSModel(None, H).network_config.scans, on("cuda")(b)) == "triton"
    (found,) = run_kernel("linear_scan", kernel[0], (a, b, None))
    torch.testing.assert_close(found, linear_scan(a, b, backend="reference"), atol=1e-5, rtol=0)


def test_on_a_mac_a_model_takes_the_cpu_unless_told_otherwise(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    model = fit(panel(), accelerator="auto", max_steps=1).models[0]
    assert model.trainer_kwargs["accelerator"] == "cpu"
    quiet = {k: v for k, v in TRAINER.items() if k != "accelerator"}
    darts = KOSSModel(36, H, max_steps=1, pl_trainer_kwargs=quiet).fit(waves())
    assert darts.trainer._accelerator_connector._accelerator_flag == "cpu"
    chosen = KOSS(H, accelerator="mps")
    chosen._check_exog(fit(panel(), max_steps=0).dataset)
    assert chosen.trainer_kwargs["accelerator"] == "mps"


def test_kernels_run_where_no_cache_can_be_written(tmp_path):
    """A file stands where each cache folder would be, which stops even the root user."""
    ops = Path(koss_plugins.__file__).parent
    skipped = shutil.ignore_patterns("__pycache__", "adapters", "tuning", "networks")
    copy = shutil.copytree(ops, tmp_path / "koss_plugins", ignore=skipped)
    for folder in [copy, *(path for path in copy.rglob("*") if path.is_dir())]:
        (folder / "__pycache__").touch()
    (home := tmp_path / "home").touch()
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("NUMBA", "XDG"))}
    program = (
        "import torch, koss_plugins.ops as o; x = torch.ones(1, 3); print(o.linear_scan(x, x))"
    )
    found = subprocess.check_output(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment | {"HOME": str(home)}
    )
    assert b"1., 2., 3." in found


def test_no_module_imports_a_private_part_of_torch_at_load_time():
    for path in Path(koss_plugins.__file__).parents[1].glob("[akt]*/**/*.py"):
        if "tests" not in path.parts:
            lines = path.read_text().splitlines()
            assert not any(x.startswith(("from torch._", "import torch._")) for x in lines), path
