"""What the Triton kernels share: launching, and a few device functions."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Start a kernel on the device that holds its first argument.

    Args:
        kernel: A `triton.jit` function.
        grid: How many programs to start along each axis.
        *args: The kernel's arguments, of which the first is a tensor.
        **constants: Triton's options, such as `num_warps`.
    """
    x: Tensor = args[0]
    if not (x.is_cuda or triton.knobs.runtime.interpret):
        raise ValueError(f"backend 'triton' needs CUDA tensors, got {x.device}; use 'auto'")
    if x.is_cuda and x.get_device() != torch.cuda.current_device():
        with torch.cuda.device_of(x):
            kernel[grid](*args, **constants)
    else:
        kernel[grid](*args, **constants)


def contiguous(tensors: Any) -> list[Any]:
    """Tensors as the kernels index them.

    Args:
        tensors: Tensors, or None, which stays as it is.
    """
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Read as float32.

    Args:
        pointers: Where to read.
        mask: Which of them are valid. The others give 0.
    """
    return tl.load(pointers, mask, 0).to(tl.float32)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    """`exp(x) - 1`, which stays exact near 0.

    Args:
        x: A float32 block.
    """
    series = x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5 * (1 + x / 6)))))
    return tl.where(tl.abs(x) < 0.25, series, tl.exp(x) - 1)


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    """Unlike `maximum`, this keeps a NaN.

    Args:
        x: A float32 block.
    """
    return tl.where(x < 0, 0.0, x)
