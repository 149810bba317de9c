"""What the Triton kernels share: launching, and a few device functions."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Start `kernel(*args)` on the device that holds its first argument."""
    x: Tensor = args[0]
    if not (x.is_cuda or triton.knobs.runtime.interpret):
        raise ValueError(f"backend 'triton' needs CUDA tensors, got {x.device}; use 'auto'")
    with torch.cuda.device_of(x):
        kernel[grid](*args, **constants)


def contiguous(tensors: Any) -> list[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Read as float32, with 0 outside `mask`."""
    return tl.load(pointers, mask, 0).to(tl.float32)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    series = x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5 * (1 + x / 6)))))
    return tl.where(tl.abs(x) < 0.25, series, tl.exp(x) - 1)


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0.0, x)  # unlike `maximum`, this keeps a NaN
