"""Moving `LANES` series at a time between a tensor and a time-major scratch tile.

Series are numbered through `(batch, channels)` in order, so a narrow layer fills its vectors from
several batch rows. Lanes past the last series are read as 0 and never written back.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from koss_plugins.ops._cpu.compiling import cached
from koss_plugins.ops._cpu.simd import LANES

type Array = Any
_PRECISIONS = {torch.float32: np.float32, torch.float64: np.float64}

# Compiled on first use for each precision.
kernel = cached(nogil=True, error_model="numpy")
# Part of a kernel. It needs no entry point of its own, which shortens the first call.
helper = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


def count_tiles(series: int) -> int:
    """How many tiles hold all series.

    Args:
        series: Their number.
    """
    return -(-series // LANES)


def as_array(tensor: Tensor | None, like: Tensor, ndim: int) -> Array:
    """A C-contiguous array, which shares the tensor's memory if it can.

    Args:
        tensor: None gives an empty array, so that optional arguments need no kernel of their own.
        like: A tensor of the precision to give it.
        ndim: Trailing axes are added up to this many.
    """
    if tensor is None:
        return np.empty((0,) * ndim, _PRECISIONS[like.dtype])
    array = np.ascontiguousarray(tensor.numpy(force=True), _PRECISIONS[like.dtype])
    return array.reshape(array.shape + (1,) * (ndim - array.ndim))


@helper
def _copy(tensor: Array, index: int, tile: Array, into_tile: bool) -> None:
    batch, steps, channels = tensor.shape
    lane, (row, channel) = 0, divmod(index * LANES, channels)
    while lane < LANES and row < batch:
        width = min(LANES - lane, channels - channel)
        # Unsigned offsets spare the test for negative indices, so that the copies vectorise.
        here, there = numba.uintp(lane), numba.uintp(channel)
        if width == 1 and into_tile:
            for t in range(steps):
                tile[t, here] = tensor[row, t, there]
        elif width == 1:
            for t in range(steps):
                tensor[row, t, there] = tile[t, here]
        elif into_tile:
            for t in range(steps):
                for i in range(numba.uintp(width)):
                    tile[t, here + i] = tensor[row, t, there + i]
        else:
            for t in range(steps):
                for i in range(numba.uintp(width)):
                    tensor[row, t, there + i] = tile[t, here + i]
        lane, row, channel = lane + width, row + 1, 0
    if into_tile:
        for t in range(steps):
            for unused in range(lane, LANES):
                tile[t, unused] = 0


@helper
def gather(tensor: Array, index: int, tile: Array) -> None:
    """Copy a tile's series out of a tensor.

    Args:
        tensor: (batch, time, channels). An empty one leaves the tile as it is.
        index: The tile's number.
        tile: (time, LANES), which is filled.
    """
    if tensor.size:
        _copy(tensor, index, tile, numba.boolean(True))


@helper
def scatter(tile: Array, index: int, tensor: Array) -> None:
    """The reverse of `gather`.

    Args:
        tile: (time, LANES).
        index: The tile's number.
        tensor: (batch, time, channels), which is written to. An empty one takes nothing.
    """
    if tensor.size:
        _copy(tensor, index, tile, numba.boolean(False))
