"""Training windows that are checked only once they are drawn, so that peers run at their best.

At every step NeuralForecast adds up the mask of each window of each series in the batch, and then
keeps a few. On long series that, and shuffling their numbers, takes longer than a small network.
"""

from typing import Any

import torch
from torch import Tensor

from koss_plugins._shapes import Float, Int

_MANY = 32  # times the windows of a step; with fewer, listing them all costs little


class _PerWindow:
    """Indexed by the host's window numbers."""

    def __init__(self, view: Tensor, by_series: bool) -> None:
        self.view, self.by_series, self.device = view, by_series, view.device

    def __len__(self) -> int:
        return self.view.shape[1] * (len(self.view) if self.by_series else 1)

    def __getitem__(self, index: Int[Tensor, " drawn"]) -> Tensor:
        if not self.by_series:
            return self.view.movedim(0, -1)[index]
        per_series = self.view.shape[1]
        return self.view[index // per_series, index % per_series]


class _MeanPerWindow(_PerWindow):
    def __getitem__(self, index: Int[Tensor, " drawn"]) -> Tensor:
        return super().__getitem__(index).mean(1, keepdim=True)


class LazyWindows:
    """A mixin for a NeuralForecast `BaseModel`. It overrides a private method of the host."""

    def _create_windows(self: Any, batch: dict[str, Any], step: str) -> tuple[Any, ...]:
        if step != "train":
            return super()._create_windows(batch, step)  # type: ignore[misc]
        processes = self.trainer.world_size if self._trainer else 1
        return self.training_windows(batch, (self.windows_batch_size or 0) * processes)

    def training_windows(self: Any, batch: dict[str, Any], enough: int = 0) -> tuple[Any, ...]:
        """The host's result. Of very many windows it lists a random few, if `enough` is given."""
        temporal, columns = batch["temporal"], batch["temporal_cols"]
        held_out, span = self.val_size + self.test_size, self.input_size + self.h
        temporal = self.padder_train(temporal[..., :-held_out] if held_out else temporal)
        if temporal.shape[-1] < span:
            raise ValueError(
                "Time series is too short for training, consider setting a smaller input size or "
                "set start_padding_enabled=True"
            )
        by_series = not self.MULTIVARIATE

        def windows_of(x: Float[Tensor, "series *columns time"]) -> Tensor:
            """A view: (series, window, step, *columns), and a last axis of 1 if univariate."""
            view = x.unfold(-1, span, self.step_size).movedim((-2, -1), (1, 2))
            return view[..., None] if by_series else view

        weights = None
        if "sample_weight" in columns:
            at = columns.get_loc("sample_weight")
            weights = _MeanPerWindow(
                windows_of(temporal[:, at])[:, :, self.input_size :], by_series
            )
            temporal = torch.cat([temporal[:, :at], temporal[:, at + 1 :]], dim=1)
            columns = columns.delete(at)

        mask = temporal[:, columns.get_loc("available_mask")]
        together = 1 if by_series else len(mask)
        least_in = max(1, int(self.input_size * self.min_insample_fraction * together))
        least_out = max(1, int(self.h * self.min_outsample_fraction * together))
        masks = _PerWindow(windows_of(mask), by_series)
        usable = mask.new_empty(0, dtype=torch.int64)
        if 0 < _MANY * enough < len(masks):
            drawn = torch.randint(len(masks), (2 * enough,), device=mask.device)
            before, after = (
                x.sum((1, 2)) for x in masks[drawn].split([self.input_size, self.h], 1)
            )
            usable = drawn[(before >= least_in) & (after >= least_out)]
        if len(usable) < max(1, enough):
            seen = (mask if by_series else mask.sum(0, keepdim=True)).cumsum(-1, dtype=torch.int64)
            seen = torch.nn.functional.pad(seen, (1, 0)).unfold(-1, span + 1, self.step_size)
            start, cutoff, end = seen[..., 0], seen[..., self.input_size], seen[..., span]
            is_usable = (cutoff - start >= least_in) & (end - cutoff >= least_out)
            usable = is_usable.flatten().nonzero()[:, 0]
        if not len(usable):
            raise ValueError("No windows available for training")

        windows = windows_of(temporal) if by_series else windows_of(temporal).movedim(0, -1)
        return windows, batch.get("static"), batch.get("static_cols"), usable, weights, columns
