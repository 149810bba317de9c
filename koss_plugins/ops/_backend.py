"""Choosing a back end for a call, and joining its kernels to autograd and `torch.compile`.

A kernel module, `<op>/cpu.py` or `<op>/gpu.py`, has three functions over an op's tensors (None
where one is left out) and its integer options:

    allocate(inputs, options)                           -> empty outputs
    forward(inputs, options)                            -> outputs
    backward(inputs, outputs, grads, wanted, options)   -> a gradient for each wanted input

Outputs past the op's results are private to the module, and have no entry in `grads`.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any, Literal, get_args

import torch
from torch import Tensor
from torch.autograd import forward_ad

from koss_plugins.ops._devices import announce, triton_fault

type Backend = Literal["auto", "fastest", "reference", "numba", "triton"]
type Inputs = Sequence[Tensor | None]

_KERNEL_FILES = {"numba": "cpu", "triton": "gpu"}


def is_exporting() -> bool:
    """Whether a graph is being recorded that has to run without this package."""
    # Under torch 2.11, the first is also true while `torch.compile` traces.
    exporting = torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
    return exporting or torch.jit.is_tracing()


def resolve(backend: str, x: Tensor, beyond_triton: str = "") -> str:
    """The back end that runs an op.

    Args:
        backend: The one that was asked for.
        x: The op's main input, whose device and precision decide.
        beyond_triton: A limit of the Triton kernel that the call is past, in words, if any.
    """
    if backend not in ("auto", "fastest", "reference", "numba", "triton"):
        raise ValueError(f"backend must be one of {get_args(Backend.__value__)}, got {backend!r}")
    if is_exporting() or x.numel() == 0:
        return "reference"
    if x.dtype == torch.float64 and backend != "fastest":
        beyond_triton = "takes float32, bfloat16 and float16"
    if backend in ("auto", "fastest"):
        if x.is_cpu or x.is_meta:
            return "numba" if x.is_cpu else "reference"
        if fault := beyond_triton or triton_fault(x.device):
            announce(f"Triton {fault}, so scans are copied to the CPU and back, which is slower")
        return "numba" if fault else "triton"
    if backend == "numba" and not x.is_cpu:
        raise ValueError(f"backend 'numba' needs CPU tensors, got {x.device}; use 'auto'")
    is_gpu_call = backend == "triton" and x.is_cuda
    fault = beyond_triton or (triton_fault(x.device) if is_gpu_call else "")
    if backend == "triton" and fault:
        raise ValueError(f"backend 'triton' {fault}; use 'auto'")
    return backend


def padded(size: int, at_least: int = 1) -> int:
    """The power of two that holds a size, as Triton's blocks need.

    Args:
        size: How many elements the block must hold.
        at_least: The smallest block, itself a power of two.
    """
    block = at_least
    while block < size:
        block *= 2
    return block


def state_dtype(dtype: torch.dtype) -> torch.dtype:
    """The precision of a state, which is never a half.

    Args:
        dtype: That of the inputs.
    """
    return torch.float64 if dtype == torch.float64 else torch.float32


def cast(tensors: Sequence[Any], dtype: torch.dtype) -> list[Any]:
    """Tensors in one precision. Even an idle `.to` shows at small sizes.

    Args:
        tensors: Tensors, or None, which stays as it is.
        dtype: The precision to give them.
    """
    return [x if x is None or x.dtype == dtype else x.to(dtype) for x in tensors]


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    """A context with autocast off. An exported graph can't hold the switch, and doesn't need it.

    Args:
        x: A tensor on the device in question.
    """
    return nullcontext() if is_exporting() else torch.autocast(x.device.type, enabled=False)


def run_reference[Result](reference: Callable[..., Result], x: Tensor, *args: Any) -> Result:
    """Call `reference(x, *args)` out of autocast's reach.

    Args:
        reference: An op in plain PyTorch.
        x: Its first argument, whose device counts.
        *args: Its other arguments.
    """
    with without_autocast(x):
        return reference(x, *args)


def run_kernel(
    op: str, backend: str, inputs: Inputs, options: Sequence[int] = (), results: int = 1
) -> tuple[Tensor, ...]:
    """Run the fused kernel of an op, and return its differentiable outputs.

    Args:
        op: The op's name, which is that of its package without the underscore.
        backend: "numba" or "triton", from `resolve`.
        inputs: The op's tensors. Results take the device of the first.
        options: The op's integer options.
        results: How many of the kernel's outputs are results.
    """
    module = f"koss_plugins.ops._{op}.{_KERNEL_FILES[backend]}"
    like: Any = inputs[0]
    if backend == "numba" and not like.is_cpu:
        inputs = [x if x is None else x.cpu() for x in inputs]
    elif backend == "triton" and like.dtype == torch.float64:
        inputs = [x.float() if x is not None and x.is_floating_point() else x for x in inputs]
    else:
        return _apply(module, inputs, options, results)
    return tuple(y.to(like) for y in _apply(module, inputs, options, results))


def _apply(module: str, inputs: Inputs, options: Sequence[int], results: int) -> tuple[Tensor, ...]:
    """`autograd.Function` takes longer than a small kernel, so only calls that need it pay."""
    if torch.compiler.is_compiling() or _is_differentiated(inputs):
        return _Fused.apply(module, tuple(options), results, *inputs)
    return tuple(_load(module).forward(inputs, options)[:results])


def _is_differentiated(inputs: Inputs) -> bool:
    if torch.is_grad_enabled():
        for x in inputs:
            if x is not None and x.requires_grad:
                return True
    # `_Fused` refuses a tangent, which would else be lost. Should torch rename its private count of
    # forward-mode levels, every call goes there, which is only slower.
    return getattr(forward_ad, "_current_level", 0) >= 0


@functools.cache
def _load(module: str) -> ModuleType:
    """Numba and Triton are slow to import, so each waits until it is needed."""
    return importlib.import_module(module)


def _forward(module: str, inputs: Sequence[Tensor | None], options: Sequence[int]) -> list[Tensor]:
    return _load(module).forward(inputs, options)


def _backward(
    module: str,
    inputs: Sequence[Tensor | None],
    outputs: Sequence[Tensor],
    grads: Sequence[Tensor],
    wanted: Sequence[bool],
    options: Sequence[int],
) -> list[Tensor]:
    found = _load(module).backward(inputs, outputs, grads, wanted, options)
    return [grad for grad, want in zip(found, wanted, strict=True) if want]


_forward_op = torch.library.custom_op("koss_plugins::forward", _forward, mutates_args=())


@_forward_op.register_fake
def _(module: str, inputs: Inputs, options: Sequence[int]) -> list[Tensor]:
    return _load(module).allocate(inputs, options)


@torch.library.custom_op("koss_plugins::backward", mutates_args=())
def _backward_op(
    module: str,
    inputs: Sequence[Tensor | None],
    outputs: Sequence[Tensor],
    grads: Sequence[Tensor],
    wanted: Sequence[bool],
    options: Sequence[int],
) -> list[Tensor]:
    found = _backward(module, inputs, outputs, grads, wanted, options)
    sources = (x for x, want in zip(inputs, wanted, strict=True) if want and x is not None)
    # A custom op's results may not share memory, and must be what its fake promises.
    return [
        grad.to(x.dtype, copy=grad._is_view()).contiguous()
        for grad, x in zip(found, sources, strict=True)
    ]


@_backward_op.register_fake
def _(module: str, inputs: Inputs, outputs: Any, grads: Any, wanted: Any, options: Any) -> Any:
    pairs = zip(inputs, wanted, strict=True)
    return [x.new_empty(x.shape) for x, want in pairs if want and x is not None]


class _Fused(torch.autograd.Function):
    """Eager calls skip the custom ops, whose dispatch takes longer than a small kernel."""

    @staticmethod
    def forward(
        ctx: Any, module: str, options: tuple[int, ...], results: int, *inputs: Tensor | None
    ) -> tuple[Tensor, ...]:
        run = _forward_op if torch.compiler.is_compiling() else _forward
        outputs = run(module, inputs, options)
        ctx.module, ctx.options, ctx.input_count = module, options, len(inputs)
        ctx.wanted = [x is not None and x.requires_grad for x in inputs]
        ctx.save_for_backward(*inputs, *outputs)
        return tuple(outputs[:results])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("second derivatives need backend='reference'")
        run = _backward_op if torch.compiler.is_compiling() else _backward
        saved, count = ctx.saved_tensors, ctx.input_count
        found = iter(run(ctx.module, saved[:count], saved[count:], grads, ctx.wanted, ctx.options))
        return None, None, None, *[next(found) if want else None for want in ctx.wanted]
