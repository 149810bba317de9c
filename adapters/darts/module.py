"""The Lightning module through which Darts drives a `Network`."""

import copy
import dataclasses
import math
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

from koss_plugins._saved.loading import network_for
from koss_plugins.adapters.checksum import Checksummed
from koss_plugins.adapters.darts.data_checks import Names
from koss_plugins.adapters.darts.likelihoods import (
    for_any_scale,
    is_joint,
    to_prediction,
)
from koss_plugins.adapters.limits import check_finite
from koss_plugins.networks import Forecast, NetworkConfig, Shapes, Window
from koss_plugins.networks.bounds import Limits
from koss_plugins.networks.recipe import can_fuse, schedule


def _allow_monte_carlo(module: nn.Module) -> None:
    for name, child in module.named_children():
        if type(child) is nn.Dropout:
            setattr(module, name, MonteCarloDropout(child.p).train(child.training))
        _allow_monte_carlo(child)


class DartsModule(Checksummed, PLForecastingModule):
    """Tensors from Darts are (batch, time, components), with NaN where a value is missing.

    The network also forecasts the steps that `output_chunk_shift` skips, so that its lags and
    periods keep their meaning. Nothing is known about those steps, and no loss sees them.
    """

    network: Any
    likelihood: Any
    optimizer_cls: Any
    _limits: Limits | None = None
    """Darts draws its samples after `forward`, so their bounds wait here."""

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
        self.train_losses: list[float] = []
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

    def prediction(self, forecast: Forecast) -> Tensor:
        prediction = to_prediction(forecast, self.likelihood)
        return prediction[:, :, self.output_chunk_shift :].transpose(1, 2)

    def check_window(self, x: PLModuleInput) -> None:
        """A guard for the routes that pass no series: custom datasets, and SHAP."""
        if x.past_target.isnan().all(1).any():
            raise ValueError("a window has a component with no observation to forecast from")

    def forecast(self, x_in: PLModuleInput) -> Forecast:
        return self.network(self.to_window(x_in))

    def forward(self, x_in: PLModuleInput) -> PLModuleOutput:
        forecast = self.forecast(x_in)
        if self._trainer is not None and self.trainer.predicting:
            self._limits = forecast.limits
        return PLModuleOutput(prediction=self.prediction(forecast).to(x_in.past_target.dtype))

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
        """The loss of Darts' own samples, in the data's units, as validation wants it."""
        window, target = self.to_window(batch), batch.future_target
        prediction = self.prediction(self.network(window)).to(target.dtype)
        # No loss should hold a series to a forecast from a history that is wholly missing.
        known = ~target.isnan() & window.mask.any(-1)[:, None]
        self._update_metrics_where(known, prediction, target, metrics)
        loss = self._loss_where(known, prediction, target, batch.sample_weight, criterion)
        share = int(known.sum()) * len(target) / known.numel()
        self.log(f"{stage.value}_loss", loss, batch_size=share, prog_bar=True, sync_dist=True)
        return loss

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
        self.check_window(x)
        output = super()._produce_predict_output(x)
        check_finite(output.prediction)
        limits, self._limits = self._limits, None
        if limits is None or self.predict_likelihood_parameters:
            return output
        return output.replace(prediction=limits.clip(output.prediction.mT[..., None])[..., 0].mT)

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
