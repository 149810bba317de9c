"""Optional dependencies."""

import importlib.util


def require(package: str, extra: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise ModuleNotFoundError(
            f'this needs {package}; install it with: pip install "koss-plugins[{extra}]"',
            name=package,
        )
