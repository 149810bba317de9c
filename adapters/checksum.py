"""Noticing that saved weights have been damaged. Neither host's file format does."""

import zlib
from typing import Any

import torch
from torch import Tensor

_KEY = "checksum"


def _checksum(state: dict[str, Any], prefix: str) -> int:
    """Equal tensors count once, as a host may save tied ones once."""
    tensors = (x for name, x in state.items() if name.startswith(prefix) and isinstance(x, Tensor))
    contents = (x.detach().cpu().flatten().view(torch.uint8).numpy().data for x in tensors)
    return sum(set(map(zlib.crc32, contents)))


class Checksummed:
    """A module's mixin. A `state_dict` with no checksum, as in earlier formats, loads unchecked."""

    def state_dict(self, *args: Any, prefix: str = "", **kwargs: Any) -> Any:
        state = super().state_dict(*args, prefix=prefix, **kwargs)  # type: ignore[misc]
        state[prefix + _KEY] = torch.tensor(_checksum(state, prefix))
        return state

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        saved = state_dict.pop(prefix + _KEY, None)
        if saved is not None and int(saved) != _checksum(state_dict, prefix):
            raise ValueError(
                "the weights are not those that were saved, so the file is damaged. If you changed "
                f"them on purpose, delete the entry {prefix + _KEY!r} first"
            )
        super()._load_from_state_dict(state_dict, prefix, *args)  # type: ignore[misc]
