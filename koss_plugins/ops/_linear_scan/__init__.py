"""`linear_scan`: checks its arguments and picks a back end."""

import torch
from torch import Tensor

from koss_plugins._shapes import Float
from koss_plugins.ops._backend import Backend, cast, resolve, run_kernel, state_dtype
from koss_plugins.ops._checks import check_sequence, check_tensor
from koss_plugins.ops._linear_scan import reference


def linear_scan(
    a: Float[Tensor, "batch time *channels"],
    b: Float[Tensor, "batch time *channels"],
    h0: Float[Tensor, " batch *channels"] | None = None,
    *,
    backend: Backend = "auto",
) -> Float[Tensor, "batch time *channels"]:
    """Every `h[t] = a[t] * h[t-1] + b[t]`, starting from `h0` or from zero.

    `a` may be any tensor that broadcasts to the shape of `b`. The result has the wider of their
    two precisions, and the running state is at least float32.
    """
    check_sequence("b", b, "batch, time, ...", b.ndim >= 2)
    # Ranks first: comparing unlike axes would tie an exported graph to its batch size.
    if a.ndim < b.ndim or (a.ndim == b.ndim and a.shape != b.shape):
        sizes = zip(reversed(a.shape), reversed(b.shape), strict=False)
        a = a.expand_as(b) if all(size in (1, full) for size, full in sizes) else a
    check_tensor("a", a, b.shape, b)
    if h0 is not None:
        check_tensor("h0", h0, (b.shape[0], *b.shape[2:]), b)

    chosen = resolve(backend, b)
    if chosen == "triton":
        return run_kernel("linear_scan", chosen, (a, b, h0))[0]
    dtype = torch.promote_types(a.dtype, b.dtype)
    inputs = cast([a, b, h0], state_dtype(dtype))
    if chosen == "reference":
        scan = reference.linear_scan if backend == "reference" else reference.by_doubling
        return scan(*inputs).to(dtype)
    return run_kernel("linear_scan", chosen, inputs)[0].to(dtype)
