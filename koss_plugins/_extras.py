"""Optional dependencies."""

import importlib.util
from typing import Any


def require(package: str, extra: str) -> Any:
    if importlib.util.find_spec(package) is None:
        raise ModuleNotFoundError(
            f'this needs {package}; in a clone of the project, run: pip install ".[{extra}]"',
            name=package,
        )
    return importlib.import_module(package)
