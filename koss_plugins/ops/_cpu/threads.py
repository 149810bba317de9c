"""Running a kernel on as many threads as `torch.get_num_threads()` allows.

The threads come from Numba's `prange`, which on Linux shares torch's OpenMP pool. A pool of our
own gains nothing, because torch's idle threads spin on the same cores.
"""

import ctypes
import os
import threading
from collections.abc import Callable
from typing import Any

import numba
import torch

from koss_plugins.ops._cpu.compiling import cached

# Below this many multiply-adds, waking other threads costs more than it saves.
_MIN_PARALLEL_WORK = 200_000

_Share = ctypes.CFUNCTYPE(None, ctypes.c_int64)
_pool_lock = threading.Lock()  # one of Numba's threading layers aborts on concurrent use
_pool_owner = os.getpid()  # and OpenMP's threads don't survive a fork


@cached(parallel=True, nogil=True)
def _call_on_threads(share: Any, count: int) -> None:
    """The only parallel function, as each one adds seconds to the first call."""
    for index in numba.prange(count):
        share(index)


def run_in_parallel(kernel: Callable[..., None], items: int, work: int, *args: Any) -> None:
    """Split `range(items)` over threads, calling `kernel(start, stop, *args)` on each part.

    Args:
        kernel: A function that releases the GIL.
        items: How many independent pieces the work has.
        work: About how many multiply-adds they hold in all. Little work stays on one thread.
        *args: The kernel's other arguments.
    """
    if work >= _MIN_PARALLEL_WORK and items > 1 and os.getpid() == _pool_owner:
        threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
        if threads > 1 and _pool_lock.acquire(blocking=False):
            try:
                return _share_out(kernel, items, threads, args)
            finally:
                _pool_lock.release()
    return kernel(0, items, *args)


def _share_out(kernel: Callable[..., None], items: int, threads: int, args: Any) -> None:
    count = min(threads, items)
    finished: list[int] = []
    errors: list[BaseException] = []

    def share(index: int) -> None:
        try:
            kernel(items * index // count, items * (index + 1) // count, *args)
            finished.append(index)
        except BaseException as error:  # ctypes would swallow it
            errors.append(error)

    kernel(0, 0, *args)  # compile here: a pool thread's stack can be too small for LLVM
    torch_threads = torch.get_num_threads()
    numba.set_num_threads(threads)
    torch.set_num_threads(torch_threads)  # starting Numba's pool resets OpenMP's count
    _call_on_threads(_Share(share), count)
    if len(finished) < count:
        # Only a signal can stop a share outside its `try`.
        raise errors[0] if errors else KeyboardInterrupt
