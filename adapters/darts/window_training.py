"""Training a `WindowNetwork` on Darts' own samples, with one origin to each window."""

from typing import Any

from koss_plugins.adapters.darts.base import DartsAdapter
from koss_plugins.adapters.darts.sampling import WindowFeed, calibration_batch


class WindowTraining(DartsAdapter):
    def _prepare(self, module: Any, stock: Any, batch_size: int | None, by_steps: bool) -> Any:
        """Calibrate on the training part, once. A later `fit` carries on from the weights."""
        shapes, dataset = module.network.shapes, stock.train_dataset
        if not module.network.calibrated:
            available = len(dataset) * getattr(dataset, "stride", 1) * shapes.series
            module.calibrate(calibration_batch(dataset, shapes), available)
        drawn = self.network_config.series_in_step(module.n_targets)
        width = drawn if drawn < module.n_targets and module.has_plain_loss() else None
        batch_size = batch_size or self.recipe.windows_per_step(shapes.series)
        steps = self._steps_per_epoch(len(dataset)) if by_steps else None
        return WindowFeed(stock, batch_size, steps, width)
