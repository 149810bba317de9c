"""Noticing that a fit has diverged."""

import math

from koss_plugins.networks.window import Forecast

# Corrections to the linear map, as `Forecast.stray`: of one deviation of a window, and of thirty.
_FAR, _ABSURD = math.log(2), math.log(31)
_LAST_STEPS = 40


class DivergenceError(RuntimeError):
    """Training has gone wrong, and its weights are of no use."""

    def __str__(self) -> str:
        return (
            f"training diverged: {self.args[0]}. Lower learning_rate tenfold, keep gradient "
            "clipping on, and prefer 32-bit or bfloat16 precision to float16"
        )


class FitMonitor:
    """Follows one fit. An adapter shows it each forecast, and appends each loss."""

    def __init__(self) -> None:
        self.losses: list[float] = []
        self.farthest = 0.0

    def check_step(self, forecast: Forecast) -> None:
        stray = float(forecast.stray + 0 * forecast.extras.detach().sum())
        if not stray < _ABSURD:
            step = len(self.losses)
            raise DivergenceError(f"at step {step} the forecasts are NaN, or far outside the data")
        self.farthest = max(self.farthest, stray)

    def check_end(self, has_units: bool) -> None:
        """Refuse a fit that went far astray, and ends far worse than it began.

        Each of many late batches must be well above the first, so that a spread of scales among
        random batches hardly passes for it.
        """
        if self.farthest < _FAR or len(self.losses) <= _LAST_STEPS:
            return
        first, last = self.losses[0], min(self.losses[-_LAST_STEPS:])
        if last > (2 * first if has_units else first + math.log(2)):
            raise DivergenceError(f"the loss rose from {first:.3g} to {last:.3g}, and stayed there")
