"""The format in which a network's weights are saved."""

from typing import Any

FORMAT_VERSION = 4


def saved_format(saved: dict[str, Any], prefix: str) -> int:
    """The format of the network whose weights in `saved` start with `prefix`."""
    version = int(saved.get(f"{prefix}_extra_state", FORMAT_VERSION))
    if version < 1:
        raise ValueError("the weights name no format that exists, so the file is damaged")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"this model was saved in format {version}, and this release of koss_plugins reads up "
            f"to format {FORMAT_VERSION}; upgrade the package"
        )
    return version
