"""Whether the GPU kernels can run here, and saying so when they can't."""

import functools
import importlib.util
import warnings

import torch

_HAS_TRITON = importlib.util.find_spec("triton") is not None


@functools.cache
def _launch_fault(device: torch.device) -> str:
    """Triton builds a C module on first use, and may not know the card. Only trying tells."""
    try:
        from koss_plugins.ops._linear_scan import gpu

        ones = torch.ones(1, 2, 1, dtype=torch.float32, device=device)
        gpu.forward((ones, ones, None), ())
    except Exception as error:
        return f"can't start ({type(error).__name__}: {str(error).strip().splitlines()[:1]})"
    return ""


def triton_fault(device: torch.device) -> str:
    """Why Triton's kernels can't run on a device, or nothing if they can.

    Args:
        device: The one to try.
    """
    if not _HAS_TRITON:
        return "needs the triton package"
    if device.type != "cuda":
        return "needs CUDA"
    return "" if torch.compiler.is_compiling() else _launch_fault(device)


@functools.cache
def _announce(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def announce(message: str) -> None:
    """A warning that comes once in a process.

    Args:
        message: Its text.
    """
    if not torch.compiler.is_compiling():
        _announce(message)


def prefers_cpu() -> bool:
    """Whether there is a GPU that a host would pick, but on which the scans can't run."""
    if not torch.cuda.is_available():
        return torch.backends.mps.is_available()
    if fault := triton_fault(torch.device("cuda")):
        announce(f"Triton {fault}, so the model runs on the CPU, unless you name an accelerator")
    return bool(fault)
