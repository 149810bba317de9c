"""Driving a `training.Fit` from the host's trainer."""

import sys
from typing import Any

import torch
from neuralforecast.tsdataset import TimeSeriesLoader
from torch import Tensor
from torch.utils.data import Subset

from koss_plugins.adapters.limits import SAMPLE_POINTS
from koss_plugins.adapters.neuralforecast.histories import HistoryAdapter
from koss_plugins.adapters.neuralforecast.outputs import criterion, needs_whole_horizon
from koss_plugins.networks.filtering import FilterNetwork
from koss_plugins.training import Fit, Panel, Sampler


def training_values(dataset: Any, held_out: int) -> int:
    """A dataset of files knows only its longest series. One on Spark counts as large."""
    if not hasattr(dataset, "__len__"):
        return sys.maxsize
    rows = dataset.indptr[-1] if hasattr(dataset, "indptr") else len(dataset) * dataset.max_size
    return max(0, int(rows) - len(dataset) * held_out)


class TrainingAdapter(HistoryAdapter):
    val_check_steps: int
    _run: Fit | None = None

    def fit(
        self, dataset: Any, val_size: int = 0, test_size: int = 0, *args: Any, **kwargs: Any
    ) -> Any:
        self._take_width(dataset)
        if self.recipe.max_steps is None:
            steps = self.recipe.steps_for(training_values(dataset, val_size + test_size))
            self.max_steps = self.trainer_kwargs["max_steps"] = steps
            if self.num_lr_decays > 0:
                self.lr_decay_steps = max(steps // self.num_lr_decays, 1)
        self.val_check_steps = min(self.val_check_steps or 100, self.max_steps)
        if self.trainer_kwargs["max_steps"] and not isinstance(self.network, FilterNetwork):
            self._use(self.network_config.build(self.network.shapes))
        try:
            with self._bounded_batches(dataset, val_size, self.step_size):
                return super().fit(dataset, val_size, test_size, *args, **kwargs)
        finally:
            self._run = None

    def on_fit_start(self) -> None:
        """A fit of no steps leaves a trained network as it is."""
        super().on_fit_start()
        self.train()
        network, steps = self.network, self.trainer.max_steps
        if not isinstance(network, FilterNetwork) or (network.steps_trained and not steps):
            return
        width = self.network_config.series_in_step(self.n_series)
        sampler = Sampler(
            horizon=self.h,
            lookback=self.input_size,
            origins=self.windows_batch_size * width,
            width=width,
            whole_horizon=needs_whole_horizon(self.loss),
            stride=self.step_size,
            least_observed=(self.min_insample_fraction, self.min_outsample_fraction),
        )
        self._run = Fit(self, network, self._sample(), sampler, criterion(self.loss))
        self._run.begin(steps, self.random_seed + self.global_rank)

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        assert self._run is not None
        step = self._run.take_step(self._panel(batch))
        loss = step.loss.item()
        self.log("train_loss", loss, batch_size=len(step.draw.target), prog_bar=True, on_epoch=True)
        self.train_trajectories.append((self.global_step, loss))
        return step.loss

    def on_train_batch_end(self, *_: Any) -> None:
        assert self._run is not None
        self._run.after_update(self.global_step)
        if self._run.share == 0 and self.recipe.max_steps is None:
            self.trainer.should_stop = True

    def _sample(self) -> Panel:
        dataset = self.trainer.datamodule.dataset
        most = max(1, SAMPLE_POINTS // (len(dataset.temporal_cols) * dataset.max_size))
        chosen = (
            torch.linspace(0, len(dataset) - 1, min(most, len(dataset))).round().long().tolist()
        )
        (batch,) = TimeSeriesLoader(Subset(dataset, chosen), batch_size=len(chosen))
        batch = self.trainer.strategy.broadcast(batch)  # on Spark each process has other series
        return self._panel(self.transfer_batch_to_device(batch, self.device, 0))

    def _panel(self, batch: dict[str, Any]) -> Panel:
        """The training part of a batch of series."""
        columns, held_out = batch["temporal_cols"], self.val_size + self.test_size
        temporal = batch["temporal"][..., : -held_out or None]
        is_seen = temporal[:, [columns.get_loc("available_mask")]] > 0
        weight = None
        if "sample_weight" in columns:
            weight = torch.where(is_seen, temporal[:, [columns.get_loc("sample_weight")]], 0)
        # A masked row may be the host's padding, so its covariates say nothing.
        panel = Panel(self.whole_series(batch, torch.where(is_seen, temporal, torch.nan)), weight)
        return panel.together() if self.MULTIVARIATE else panel
