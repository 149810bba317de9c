"""The Lightning module through which Darts drives a `Network`."""

import copy
import dataclasses
import math
from functools import partial
from typing import Any

import torch
from darts.models.forecasting.pl_forecasting_module import PLForecastingModule
from darts.utils.data.torch_datasets.utils import (
    ModuleStage,
    PLModuleInput,
    PLModuleOutput,
    TorchInferenceBatch,
)
from darts.utils.torch import MonteCarloDropout
from torch import Tensor, nn
from torch.nn.functional import pad

from koss_plugins._saved.koss import network_for
from koss_plugins.adapters.darts.data_checks import Names
from koss_plugins.adapters.darts.likelihoods import (
    for_any_scale,
    has_units,
    is_joint,
    to_prediction,
)
from koss_plugins.adapters.limits import check_finite
from koss_plugins.networks import Forecast, NetworkConfig, Shapes, Window
from koss_plugins.networks.migration import migrate_optimizer
from koss_plugins.networks.monitor import FitMonitor
from koss_plugins.networks.objective import objective, spectral_term
from koss_plugins.networks.recipe import can_fuse, schedule


def _allow_monte_carlo(module: nn.Module) -> None:
    for name, child in module.named_children():
        if type(child) is nn.Dropout:
            setattr(module, name, MonteCarloDropout(child.p).train(child.training))
        _allow_monte_carlo(child)


class DartsModule(PLForecastingModule):
    """Tensors from Darts are (batch, time, components), with NaN where a value is missing.

    The network also forecasts the steps that `output_chunk_shift` skips, so that its lags and
    periods keep their meaning. Nothing is known about those steps, and no loss sees them.
    """

    network: Any
    likelihood: Any
    optimizer_cls: Any

    def __init__(
        self,
        config_class: type[NetworkConfig],
        settings: dict[str, Any],
        recipe: dict[str, Any],
        own_optimizer: bool,
        **host_arguments: Any,
    ) -> None:
        super().__init__(**host_arguments)
        self.likelihood = for_any_scale(self.likelihood)
        self.recipe = dataclasses.replace(config_class.recipe, **recipe)
        self.own_optimizer = own_optimizer
        self.names: Names = {}
        self.monitor = FitMonitor()
        self.stops_on_divergence = False  # a learning-rate finder is meant to diverge
        widths = {k: shape[1] if shape else 0 for k, shape in self.train_sample_shape.items()}
        shapes = Shapes(
            self.input_chunk_length,
            self.output_chunk_shift + self.output_chunk_length,
            widths["past_covariates"],
            widths["future_covariates"],
            widths["static_covariates"],
            extras=0 if self.likelihood is None else self.likelihood.num_parameters,
            series=self.n_targets,
            quantiles=tuple(getattr(self.likelihood, "quantiles", ())),
        )
        self.network = config_class(**settings).build(shapes)
        _allow_monte_carlo(self.network)

    def get_extra_state(self) -> Names:
        return self.names

    def set_extra_state(self, state: Names) -> None:
        self.names = state

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        self.network = network_for(state_dict, f"{prefix}network.", self.network)
        _allow_monte_carlo(self.network)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Darts restores the loss, but not the two copies of it that a later fit uses."""
        super().on_load_checkpoint(checkpoint)
        if self._trainer is None:
            self.train_criterion = copy.deepcopy(self.criterion)
            self.val_criterion = copy.deepcopy(self.criterion)

    def with_skipped_steps(self, x: Tensor) -> Tensor:
        return pad(x, (self.output_chunk_shift, 0), value=torch.nan)

    def window_of(
        self, values: Tensor, past: Tensor | None, future: Tensor | None, static: Tensor | None
    ) -> Window:
        """From tensors in a window's layout. Covariates may have one row for all series."""
        if future is not None:
            known, ahead = future.tensor_split([values.shape[-1]], -1)
            future = torch.cat([known, self.with_skipped_steps(ahead)], -1)
        return self.series_of(values, past, future, static)

    def series_of(
        self, values: Tensor, past: Tensor | None, future: Tensor | None, static: Tensor | None
    ) -> Window:
        """As `window_of`, from covariates that skip no step."""
        batch, series = values.shape[:2]
        covariates = (
            x if x is None else x.expand(batch, series, *x.shape[2:])
            for x in (past, future, static)
        )
        window = Window(values, ~values.isnan(), *covariates)
        names = (self.names.get(f"{kind}_covariates", ()) for kind in ("past", "future"))
        return window.with_controls(self.network.config.control_columns, *names)

    def to_window(self, x: Any) -> Window:
        """`x` is a `PLModuleInput`, or a batch with the same fields."""
        past, future = x.past_covariates, x.future_covariates
        if future is not None:
            future = torch.cat([x.historic_future_covariates, future], dim=1).mT[:, None]
        past = None if past is None else past.mT[:, None]
        return self.window_of(x.past_target.mT, past, future, x.static_covariates)

    def calibrate(self, batch: Any, available: int) -> None:
        target = self.with_skipped_steps(batch.future_target.mT)
        self.network.calibrate(self.to_window(batch), target, ~target.isnan(), available)

    def prediction(self, forecast: Forecast) -> Tensor:
        prediction = to_prediction(forecast, self.likelihood)
        return prediction[:, :, self.output_chunk_shift :].transpose(1, 2)

    def forward(self, x_in: PLModuleInput) -> PLModuleOutput:
        prediction = self.prediction(self.network(self.to_window(x_in)))
        return PLModuleOutput(prediction=prediction.to(x_in.past_target.dtype))

    def for_export(self) -> "DartsModule":
        """A copy whose network any runtime can run."""
        module = copy.copy(self)  # Lightning leaves the trainer out
        module._modules = self._modules | {"network": self.network.for_export()}
        return module

    def _onnx_wrapper(self, input_sample: PLModuleInput) -> Any:
        return PLForecastingModule._onnx_wrapper(self.for_export(), input_sample)

    def _train_val_step(
        self, batch: Any, stage: ModuleStage, criterion: Any, metrics: Any
    ) -> Tensor:
        window = self.to_window(batch)
        forecast = self.network(window)
        if self.training and self.stops_on_divergence:
            self.monitor.check_step(forecast)
        target, weight = batch.future_target, batch.sample_weight
        prediction = self.prediction(forecast).to(target.dtype)
        # No loss should hold a series to a forecast from a history that is wholly missing.
        known = ~target.isnan() & window.mask.any(-1)[:, None]
        self._update_metrics_where(known, prediction, target, metrics)

        zoom = getattr(batch, "zoom", None)
        if zoom is not None and has_units(self.likelihood):
            prediction, target = prediction * zoom[..., None], target * zoom
        loss = self._loss_where(known, prediction, target, weight, criterion)
        share = int(known.sum()) * len(target) / known.numel()
        penalty, spectral = forecast.penalty, self.network.config.spectral_loss
        if self.training:
            self.monitor.losses.append(loss.item())
            if spectral and self.likelihood is None and isinstance(criterion, nn.L1Loss):
                errors = torch.where(known, prediction[..., 0] - target, 0)
                errors = errors if weight is None else errors * torch.where(known, weight, 0)
                penalty = penalty + spectral * spectral_term(errors)
        self.log(f"{stage.value}_loss", loss, batch_size=share, prog_bar=True, sync_dist=True)
        return objective(loss, penalty, has_units(self.likelihood))

    def on_train_start(self) -> None:
        self.monitor = FitMonitor()
        # A checkpoint brings its loss only after the network is built.
        self.network.head.median = bool(self.likelihood) or isinstance(self.criterion, nn.L1Loss)

    def on_train_end(self) -> None:
        if self.stops_on_divergence and self.trainer.datamodule.shuffle:
            self.monitor.check_end(has_units(self.likelihood))

    def _update_metrics_where(
        self, known: Tensor, prediction: Tensor, target: Tensor, metrics: Any
    ) -> None:
        if len(metrics) and (rows := known.all(-1)).any():
            self._update_metrics(PLModuleOutput(prediction[rows][None]), target[rows], metrics)

    def has_plain_loss(self) -> bool:
        """Whether nothing knows a component or a step by its position."""
        is_stock = type(self.criterion).__module__.startswith(("torch.", "darts."))
        return is_stock and not is_joint(self.likelihood) and not len(self.train_metrics)

    def _loss_where(
        self, known: Tensor, prediction: Tensor, target: Tensor, weight: Any, criterion: Any
    ) -> Tensor:
        """Unknown targets are taken out. A weight of 0 would not do, as 0 * NaN is NaN."""
        if not known.all():
            kept = known.all(-1) if is_joint(self.likelihood) else known
            if not kept.any():
                return 0 * prediction.nan_to_num().sum()
            shape = (1, int(kept.sum()), -1)
            weight = None if weight is None else weight.expand_as(target)[kept].view(shape)
            prediction = prediction[kept].view(*shape, prediction.shape[-1])
            target = target[kept].view(shape)
        return self._compute_loss(PLModuleOutput(prediction), target, criterion, weight)

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        """Lightning would search each window's schema for tensors, which outlasts a forecast."""
        if not isinstance(batch, TorchInferenceBatch):
            return super().transfer_batch_to_device(batch, device, dataloader_idx)
        tensors = batch.replace(series_schema=None, pred_time=None)
        moved = super().transfer_batch_to_device(tensors, device, dataloader_idx)
        return moved.replace(series_schema=batch.series_schema, pred_time=batch.pred_time)

    def _produce_predict_output(self, x: PLModuleInput) -> PLModuleOutput:
        """A guard for the routes that pass no series: custom datasets, and SHAP."""
        if x.past_target.isnan().all(1).any():
            raise ValueError("a window has a component with no observation to forecast from")
        output = super()._produce_predict_output(x)
        check_finite(output.prediction)
        return output

    def configure_optimizers(self) -> Any:
        """The recipe, but for the parts that the user asked the host for."""
        asked = self.optimizer_cls
        if self.own_optimizer:
            fused = can_fuse(self.trainer.precision, self.device)
            self.optimizer_cls = lambda params, **kw: self.recipe.optimizer(self, fused, **kw)
        try:
            chosen = super().configure_optimizers()
        finally:
            self.optimizer_cls = asked
        optimizer = chosen if self.lr_scheduler_cls is None else chosen[0][0]
        optimizer.register_load_state_dict_pre_hook(partial(migrate_optimizer, self.network))
        steps = self.trainer.estimated_stepping_batches
        if self.lr_scheduler_cls is not None or not 0 < steps < math.inf:
            return chosen
        return [chosen], {"scheduler": schedule(chosen, int(steps)), "interval": "step"}

    def configure_gradient_clipping(
        self,
        optimizer: Any,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        limit = self.recipe.gradient_clip if gradient_clip_val is None else gradient_clip_val
        self.clip_gradients(optimizer, limit, gradient_clip_algorithm)
