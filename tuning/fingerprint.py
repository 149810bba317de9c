"""A short name for the content of data and settings, which is the same in every process."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

_DEEPEST = 8


def _parts(value: Any, depth: int) -> Iterator[bytes]:
    if isinstance(value, Tensor):
        value = value.detach().cpu().numpy()
    if isinstance(value, pd.Index | pd.Series | pd.DataFrame):
        value = pd.util.hash_pandas_object(value).to_numpy()
    if isinstance(value, np.ndarray) and value.dtype != object:
        yield np.ascontiguousarray(value).tobytes()
    elif isinstance(value, str | int | float | np.generic | None):
        yield repr(value).encode()
    elif hasattr(value, "__qualname__"):  # a class or a function
        yield value.__qualname__.encode()
    elif depth < _DEEPEST:
        yield type(value).__name__.encode()
        if not isinstance(value, list | tuple):
            named = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
            value = [part for key in sorted(named, key=str) for part in (key, named[key])]
        for item in value:
            yield from _parts(item, depth + 1)


def fingerprint(value: Any) -> str:
    """Ten hexadecimal digits.

    Args:
        value: Arrays, frames, plain values, and objects or containers of them.
    """
    digest = hashlib.sha256()
    for part in _parts(value, 0):
        digest.update(part)
    return digest.hexdigest()[:10]
