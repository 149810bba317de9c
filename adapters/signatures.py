"""The public classes spell out their arguments, and pass them all on."""

from typing import Any


def named_arguments(scope: dict[str, Any]) -> dict[str, Any]:
    """A constructor's own arguments, from its `locals()`."""
    return {k: v for k, v in scope.items() if k not in ("self", "__class__", "host_arguments")}
