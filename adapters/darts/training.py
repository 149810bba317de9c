"""Driving a `training.Fit` from Darts' trainer."""

import math
from typing import Any

import pytorch_lightning as pl
import torch
from darts.utils.data.torch_datasets.utils import ModuleStage
from torch import Tensor, nn

from koss_plugins.adapters.darts.base import DartsAdapter
from koss_plugins.adapters.darts.data_checks import check_dataset, covariate_names
from koss_plugins.adapters.darts.histories import PredictingModule
from koss_plugins.adapters.darts.likelihoods import has_units, to_prediction
from koss_plugins.adapters.darts.panels import PanelFeed, batch_panel, has_whole_series
from koss_plugins.adapters.darts.sampling import WindowFeed, calibration_batch
from koss_plugins.networks import Forecast
from koss_plugins.networks.filtering import FilterNetwork
from koss_plugins.training import Criterion, Fit, Panel, Sampler, Scored

_STEPS_OF_AN_ENDLESS_FIT = 10_000  # it checks itself and sizes its spread as if it had so many


class TrainingModule(PredictingModule):
    run: Fit | None = None
    is_checked = False
    """A learning-rate finder is meant to diverge, so its steps go unchecked."""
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
        self.train_losses.append(loss.item())
        self.log("train_loss", loss, batch_size=len(target), prog_bar=True, sync_dist=True)
        return loss

    def on_train_start(self) -> None:
        self.train_losses, self._first_step = [], self.global_step
        if self.run is not None and self.is_checked:
            steps = self.trainer.estimated_stepping_batches - self.global_step
            steps = steps if 0 <= steps < math.inf else _STEPS_OF_AN_ENDLESS_FIT
            self.run.begin(int(steps), int(torch.randint(2**31, ())) + self.global_rank)

    def on_train_batch_end(self, *_: Any) -> None:
        assert self.run is not None
        self.run.after_update(self.global_step - self._first_step)
        if self.run.share == 0 and self.stops_when_idle:
            self.trainer.should_stop = True


class TrainingAdapter(DartsAdapter):
    module_class = TrainingModule

    def _setup_for_train(
        self, train_dataset: Any, val_dataset: Any = None, **options: Any
    ) -> dict[str, Any]:
        """A network of an earlier format doesn't train. A new one takes its place."""
        if self.model is not None and not isinstance(self.model.network, FilterNetwork):
            self.model = self.trainer = self.train_sample = self.load_ckpt_path = None
        names = (self.model is not None and self.model.names) or covariate_names(train_dataset)
        for dataset in (train_dataset, val_dataset):
            check_dataset(dataset, names, self.network_config)
        parts = super()._setup_for_train(train_dataset, val_dataset, **options)
        module, stock = parts["model"], parts["datamodule"]
        module.names = names
        by_steps = self.counts_steps and not options.get("epochs") and not options.get("trainer")
        given = self.has_batch_size or "batch_size" in (options.get("dataloader_kwargs") or {})
        batch_size = stock.batch_size if given or not by_steps else None
        parts["datamodule"] = self._prepare(module, stock, batch_size, by_steps)
        return parts

    def _train(self, trainer: pl.Trainer, model: TrainingModule, **options: Any) -> None:
        model.is_checked = True
        try:
            super()._train(trainer, model, **options)
        except KeyboardInterrupt, SystemExit:  # Lightning turns the first into the second
            self.model = model  # as far as it has come
            raise
        finally:
            self._fit_called = self.model is not None
            model.is_checked, model.run = False, None

    def _prepare(self, module: Any, stock: Any, batch_size: int | None, by_steps: bool) -> Any:
        """Calibrate `module`, and return the data module to train it from in place of `stock`.

        A `batch_size` of None is the recipe's.
        """
        shapes, dataset = module.network.shapes, stock.train_dataset
        is_plain = module.has_plain_loss()
        width = self.network_config.series_in_step(shapes.series) if is_plain else shapes.series
        windows = batch_size or self.recipe.windows_per_step(width)
        if by_steps:
            total = self.recipe.steps_for(len(dataset) * shapes.series)
            steps, origins = math.ceil(total / max(1, self.n_epochs)), windows * width
        else:
            steps = math.ceil(len(dataset) / windows)
            origins = windows * (width if self.config_class.multivariate else shapes.series)
        limits = {}
        if has_whole_series(stock):
            feed: Any = PanelFeed(stock, module, steps)
            sample = feed.sample
            limits = {"stride": dataset.stride, "most_origins": dataset.max_samples_per_ts}
        else:
            feed = WindowFeed(stock, batch_size or stock.batch_size, steps if by_steps else None)
            sample = batch_panel(module, calibration_batch(dataset, shapes))
        if steps or not module.network.steps_trained:
            sampler = Sampler(
                horizon=shapes.horizon,
                lookback=shapes.input_size,
                origins=origins,
                width=width,
                shift=self.output_chunk_shift,
                whole_horizon=not is_plain,
                **limits,
            )
            module.stops_when_idle = by_steps and self.recipe.max_steps is None
            module.run = Fit(module, module.network, sample, sampler, module.as_criterion())
            if not steps:
                module.run.begin(0, seed=0)
                module.run = None
        return feed
