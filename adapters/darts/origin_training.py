"""Driving a `training.Fit` from Darts' trainer."""

import math
from typing import Any

import torch
from darts.utils.data.torch_datasets.utils import ModuleStage
from torch import Tensor, nn

from koss_plugins.adapters.darts.base import DartsAdapter
from koss_plugins.adapters.darts.likelihoods import has_units, to_prediction
from koss_plugins.adapters.darts.module import DartsModule
from koss_plugins.adapters.darts.panels import PanelFeed, batch_panel, has_whole_series
from koss_plugins.adapters.darts.sampling import WindowFeed, calibration_batch
from koss_plugins.networks import Forecast
from koss_plugins.networks.filtering import LONGEST_HISTORY, FilterNetwork
from koss_plugins.networks.monitor import FitMonitor
from koss_plugins.training import Criterion, Fit, Panel, Sampler, Scored


class OriginModule(DartsModule):
    run: Fit | None = None
    stops_when_idle = False
    """Whether a fit whose check keeps nothing ends there."""

    def as_criterion(self) -> Criterion:
        is_point, has_quantiles = self.likelihood is None, bool(self.network.shapes.quantiles)
        wants_mean = isinstance(self.criterion, nn.MSELoss) if is_point else not has_quantiles
        is_absolute = is_point and isinstance(self.criterion, nn.L1Loss)
        aim = None if wants_mean else 0.5
        return Criterion(self._score, has_units(self.likelihood), aim, is_absolute)

    def _steps_first(self, forecast: Forecast) -> Tensor:
        return to_prediction(forecast, self.likelihood).transpose(1, 2)

    def _score(self, found: Scored) -> Tensor:
        target, weight = found.target.mT, found.weight.mT
        prediction = self._steps_first(found.forecast).to(target.dtype)
        # Darts has switched off the loss's own reduction if, and only if, there are weights.
        weighs = self.run is not None and self.run.sample.weight is not None
        given = weight if weighs else None
        return self._loss_where(weight > 0, prediction, target, given, self.train_criterion)

    def _train_val_step(
        self, batch: Any, stage: ModuleStage, criterion: Any, metrics: Any
    ) -> Tensor:
        if not self.training:
            return super()._train_val_step(batch, stage, criterion, metrics)
        assert self.run is not None
        panel = batch if isinstance(batch, Panel) else batch_panel(self, batch)
        loss, forecast, draw = self.run.take_step(panel)
        known, target = draw.weight.mT > 0, draw.target.mT
        self._update_metrics_where(known, self._steps_first(forecast), target, metrics)
        self.monitor.losses.append(loss.item())
        self.log("train_loss", loss, batch_size=len(target), prog_bar=True, sync_dist=True)
        return loss

    def on_train_start(self) -> None:
        self.monitor, self._first_step = FitMonitor(), self.global_step
        if self.run is not None and self.stops_on_divergence:
            steps = min(self.trainer.estimated_stepping_batches - self.global_step, 10_000)
            self.run.begin(int(steps), int(torch.randint(2**31, ())) + self.global_rank)

    def on_train_batch_end(self, *_: Any) -> None:
        assert self.run is not None
        self.run.after_update(self.global_step - self._first_step)
        if self.run.share == 0 and self.stops_when_idle:
            self.trainer.should_stop = True

    def on_train_end(self) -> None:
        self.run = None


class OriginTraining(DartsAdapter):
    module_class = OriginModule

    def __init__(self, input_chunk_length: int | None, **arguments: Any) -> None:
        lookback = LONGEST_HISTORY if input_chunk_length is None else input_chunk_length
        super().__init__(input_chunk_length=lookback, **arguments)

    @property
    def min_input_chunk_length(self) -> int:
        is_given = self.model_params.get("input_chunk_length") is not None
        return self.input_chunk_length if is_given else 1

    def _longest_padded(self, histories: list[int]) -> int:
        return self.input_chunk_length

    def _setup_for_train(self, *args: Any, **options: Any) -> dict[str, Any]:
        """A network of an earlier format doesn't train. A new one takes its place."""
        if self.model is not None and not isinstance(self.model.network, FilterNetwork):
            self.model = self.trainer = self.train_sample = self.load_ckpt_path = None
        return super()._setup_for_train(*args, **options)

    def _prepare(self, module: Any, stock: Any, batch_size: int | None, by_steps: bool) -> Any:
        shapes, dataset = module.network.shapes, stock.train_dataset
        origins = batch_size or self.recipe.windows_per_step(shapes.series)
        steps = self._steps_per_epoch(len(dataset) * shapes.series)
        if not by_steps:
            steps, origins = math.ceil(len(dataset) / origins), origins * shapes.series
        limits = {}
        if has_whole_series(stock):
            feed: Any = PanelFeed(stock, module, steps)
            sample = feed.sample
            limits = {"stride": dataset.stride, "most_origins": dataset.max_samples_per_ts}
        else:
            feed = WindowFeed(
                stock, batch_size or stock.batch_size, steps if by_steps else None, None
            )
            sample = batch_panel(module, calibration_batch(dataset, shapes))
        if steps or not module.network.steps_trained:
            sampler = Sampler(
                horizon=shapes.horizon,
                lookback=shapes.input_size,
                origins=origins,
                shift=self.output_chunk_shift,
                whole_horizon=not module.has_plain_loss(),
                **limits,
            )
            module.stops_when_idle = by_steps and self.recipe.max_steps is None
            module.run = Fit(module, module.network, sample, sampler, module.as_criterion())
            if not steps:
                module.run.begin(0, seed=0)
                module.run = None
        return feed
