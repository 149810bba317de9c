"""Compile every Triton kernel for one NVIDIA architecture, without a GPU: give it as 75 or 90.

It is a program of its own, because a process that interprets kernels can't compile them.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from koss_plugins.ops import _gpu
from tests.ops.cases import convert, filter_case, kalman_case, linear_case, values_and_grads


class Target:
    """As much of a driver as compiling needs."""

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(kernel, grid, *args, **constants):
    compiled = kernel.warmup(*args, grid=grid, **constants)
    assert compiled.metadata.shared <= 64 * 1024  # what an sm_75 card offers
    print(kernel.fn.__module__.split(".")[-2], kernel.fn.__name__, len(compiled.asm["cubin"]))


def with_shared_decays(run, tensors):
    return run, tensors | {"a": tensors["a"][..., :1]}


triton.runtime.driver.set_active(Target())
_gpu.launch = compile_only
# Compiling is slow. Each architecture takes every other case, and so meets every kernel.
CASES = [
    (linear_case(64, 4, 512, h0=False), torch.bfloat16),
    (with_shared_decays(*linear_case(1, 4096, 32)), torch.float32),
    (kalman_case(2, 21, 32, state=8, hidden=8), torch.float16),
    (kalman_case(2, 21, 5, dt=True), torch.float32),
    (filter_case(3, 20, periods=()), torch.float32),
    (filter_case(3, 20, periods=(1, 7), controls=True), torch.float32),
    (kalman_case(2, 21, 5, state=128, hidden=16), torch.bfloat16),
]
for (run, tensors), dtype in CASES[sys.argv[1] == "90" :: 2]:
    values_and_grads(run, "triton", convert(tensors, dtype))
