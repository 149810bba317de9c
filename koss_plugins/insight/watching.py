"""Running a network on windows of a history, and seeing what its layers are given."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from koss_plugins.adapters.limits import inference_windows
from koss_plugins.adapters.standalone import History


def spaced(first: int, last: int, most: int) -> Tensor:
    """Up to `most` whole numbers from `first` to `last`, with `last` among them."""
    return torch.linspace(last, first, max(0, min(most, last - first + 1))).round().long().flip(0)


def batches(history: History, ends: Tensor) -> Sequence[Tensor]:
    return ends.split(inference_windows(len(history.names)))


@contextmanager
def inputs_of(modules: Sequence[nn.Module]) -> Iterator[list[tuple[Any, ...]]]:
    """Collects the arguments of each call to one of `modules`."""
    seen: list[tuple[Any, ...]] = []
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(lambda _, args: seen.append(args)))
        yield seen
