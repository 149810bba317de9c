"""`linear_scan` in Numba. It is bound by memory, so it streams whole rows of channels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from koss_plugins.ops._cpu.threads import run_in_parallel
from koss_plugins.ops._cpu.tiles import Array, as_array, kernel

_STRIP = 1024  # channels that one thread walks together; their state stays in the L1 cache
_NARROW = 4  # with fewer channels than this, the batch supplies the SIMD lanes


@kernel
def _forward(start: int, stop: int, a: Array, b: Array, h0: Array, h: Array) -> None:
    _, steps, channels = b.shape
    strips = -(-channels // _STRIP)
    for item in range(start, stop):
        row, first = item // strips, item % strips * _STRIP
        strip = slice(first, min(first + _STRIP, channels))
        state = h0[row, strip].copy()
        offset = np.uintp(first)  # unsigned indices let the inner loop vectorise
        for t in range(steps):
            for i in range(np.uintp(len(state))):
                state[i] = a[row, t, offset + i] * state[i] + b[row, t, offset + i]
                h[row, t, offset + i] = state[i]


@kernel
def _backward(
    start: int, stop: int, a: Array, h0: Array, h: Array, dh: Array, da: Array, db: Array
) -> None:
    _, steps, channels = h.shape
    strips = -(-channels // _STRIP)
    for item in range(start, stop):
        row, first = item // strips, item % strips * _STRIP
        carried = np.zeros(min(_STRIP, channels - first), h.dtype)
        offset = np.uintp(first)
        for t in range(steps - 1, -1, -1):
            before = h[row, t - 1] if t else h0[row]
            for i in range(np.uintp(len(carried))):
                grad = carried[i] + dh[row, t, offset + i]
                db[row, t, offset + i] = grad
                da[row, t, offset + i] = grad * before[offset + i]
                carried[i] = grad * a[row, t, offset + i]


def _is_narrow(x: Tensor) -> bool:
    return x[0, 0].numel() < min(_NARROW, len(x))


def _as_rows(x: Tensor) -> Array:
    """(batch, time, channels), with a narrow layer's batch moved in among its channels."""
    rows = x.transpose(0, 1).reshape(1, x.shape[1], -1) if _is_narrow(x) else x
    return as_array(rows.reshape(*rows.shape[:2], -1), x, 3)


def _run(scan: Any, sources: Sequence[Array], count: int, like: Tensor) -> list[Tensor]:
    """Call `scan` on `sources` and on `count` new arrays, and return those shaped as `like`."""
    batch, _, channels = shape = sources[0].shape
    results = [like.new_empty(like.shape) for _ in range(count)]
    arrays = [result.numpy().reshape(shape) for result in results]
    run_in_parallel(scan, batch * -(-channels // _STRIP), 4 * like.numel(), *sources, *arrays)
    if _is_narrow(like):
        time_major = (like.shape[1], like.shape[0], *like.shape[2:])
        return [result.view(time_major).transpose(0, 1).contiguous() for result in results]
    return results


def _initial_state(h0: Tensor | None, rows: Array, like: Tensor) -> Array:
    shape = rows[:, 0].shape
    return np.zeros(shape, rows.dtype) if h0 is None else as_array(h0.reshape(shape), like, 2)


def allocate(inputs: Sequence[Any], options: Sequence[int]) -> list[Tensor]:
    return [inputs[1].new_empty(inputs[1].shape)]


def forward(inputs: Sequence[Any], options: Sequence[int]) -> list[Tensor]:
    a, b, h0 = inputs
    rows = _as_rows(a)
    return _run(_forward, (rows, _as_rows(b), _initial_state(h0, rows, b)), 1, b)


def backward(
    inputs: Sequence[Any],
    outputs: Sequence[Tensor],
    grads: Sequence[Tensor],
    wanted: Sequence[bool],
    options: Sequence[int],
) -> list[Tensor | None]:
    a, b, h0 = inputs
    rows = _as_rows(a)
    sources = rows, _initial_state(h0, rows, b), _as_rows(outputs[0]), _as_rows(grads[0])
    da, db = _run(_backward, sources, 2, b)
    return [da, db, a[:, 0] * db[:, 0] if wanted[2] else None]
