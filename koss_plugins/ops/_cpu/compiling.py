"""Compiling a function on first use."""

from collections.abc import Callable
from typing import Any

import numba


def cached(**options: Any) -> Callable[[Any], Any]:
    """`numba.njit`, which keeps its code on disk if it can write anywhere.

    Args:
        **options: Those of `numba.njit`.
    """

    def compiled(function: Any) -> Any:
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # a read-only install, and no home: each process compiles again
            return numba.njit(**options)(function)

    return compiled
