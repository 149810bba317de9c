"""`linear_scan`: checks its arguments and picks a back end."""

import torch
from torch import Tensor

from koss_plugins._shapes import Float
from koss_plugins.ops._backend import Backend, cast, resolve, run_kernel, state_dtype
from koss_plugins.ops._checks import check_sequence, check_tensor
from koss_plugins.ops._linear_scan import reference


def linear_scan(
    a: Float[Tensor, "#batch #time *#channels"],
    b: Float[Tensor, "batch time *channels"],
    h0: Float[Tensor, " batch *channels"] | None = None,
    *,
    backend: Backend = "auto",
) -> Float[Tensor, "batch time *channels"]:
    """Every `h[t] = a[t] * h[t-1] + b[t]`, starting from `h0` or from zero.

    The result has the wider of the precisions of `a` and `b`, and the running state is at least
    float32.

    Args:
        a: The decays: any tensor that broadcasts to the shape of `b`. The kernels read it where it
            lies, so there is no need to expand it.
        b: The inputs.
        h0: The state before the first step.
        backend: What runs the scan. docs/ops.md describes the choices.
    """
    shape, dtype = b.shape, b.dtype  # read once, as a small scan takes less time than its checks
    check_sequence("b", b, "batch, time, ...", len(shape) >= 2)
    fits = _broadcasts(a.shape, shape)
    if not fits or a.device != b.device:
        check_tensor("a", a.expand_as(b) if fits else a, shape, b)
    if h0 is not None:
        check_tensor("h0", h0, (shape[0], *shape[2:]), b)

    chosen = resolve(backend, b)
    is_ready = dtype == a.dtype == state_dtype(dtype) and (h0 is None or h0.dtype == dtype)
    if chosen == "triton" or (chosen == "numba" and is_ready):
        return run_kernel("linear_scan", chosen, (a, b, h0))[0]
    dtype = torch.promote_types(a.dtype, dtype)
    a, b, h0 = cast((a, b, h0), state_dtype(dtype))
    if chosen == "numba":
        return run_kernel("linear_scan", chosen, (a, b, h0))[0].to(dtype)
    scan = reference.linear_scan if backend == "reference" else reference.by_doubling
    return scan(a if a.ndim == b.ndim and a.shape == shape else a.expand_as(b), b, h0).to(dtype)


def _broadcasts(shape: torch.Size, whole: torch.Size) -> bool:
    # Ranks first: comparing unlike axes would tie an exported graph to its batch size.
    extra = len(whole) - len(shape)
    if extra or shape != whole:
        for axis, size in enumerate(shape, extra):
            if axis < 0 or size not in (1, whole[axis]):
                return False
    return True
