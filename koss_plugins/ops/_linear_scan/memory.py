"""Handing tensors to a Numba kernel by address.

Making NumPy arrays of them takes longer than a small scan, and arrays are slow to compile.
"""

import ctypes
import mmap

import torch
from torch import Tensor

_LARGE = 2**22  # bytes
_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", None)  # Linux has it
_madvise = None if _HUGE_PAGES is None else ctypes.CDLL(None).madvise


def plain(x: Tensor) -> Tensor:
    """A tensor whose memory holds just its values, in order.

    Args:
        x: A tensor, which is copied only if it has to be.
    """
    return (x.resolve_neg() if x.is_neg() else x).contiguous()


def addresses(*tensors: Tensor | None) -> list[int]:
    """Where each tensor's first element lies.

    Args:
        *tensors: CPU tensors, which the caller keeps alive meanwhile. None gives 0.
    """
    found = []
    for x in tensors:
        address = 0 if x is None else x.data_ptr()
        if not address and x is not None:  # such as a fake tensor
            raise ValueError("backend 'numba' needs tensors that hold data; use 'reference'")
        found.append(address)
    return found


def empty_like(x: Tensor) -> Tensor:
    """`torch.empty_like`, on huge pages if it is large, as NumPy's arrays are.

    Touching fresh memory 4 kB at a time takes longer than the scan that fills it.

    Args:
        x: A contiguous CPU tensor.
    """
    empty = torch.empty_like(x)
    if x.nbytes >= _LARGE and _madvise is not None:
        (address,) = addresses(empty)
        skipped = -address % mmap.PAGESIZE
        start, size = ctypes.c_void_p(address + skipped), ctypes.c_size_t(x.nbytes - skipped)
        _madvise(start, size, _HUGE_PAGES)  # only advice, so a refusal does no harm
    return empty
