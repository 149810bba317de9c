"""How a network is trained, whatever the host."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from koss_plugins.networks.validation import check_integer, check_number

_WARMUP_SHARE = 0.1
_FORECASTS_PER_STEP = 640
_FEWEST_STEPS, _STEPS_PER_ROOT, _MOST_STEPS = 60, 0.25, 400


class DivergenceError(RuntimeError):
    """Training has gone wrong, and its weights are of no use."""

    def __str__(self) -> str:
        return (
            f"training diverged: {self.args[0]}. Lower learning_rate tenfold, keep gradient "
            "clipping on, and prefer 32-bit or bfloat16 precision to float16"
        )


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """AdamW, with a linear warm-up and a cosine decay."""

    learning_rate: float
    max_steps: int | None
    """None suits the steps to the data."""
    windows_batch_size: int | None
    weight_decay: float
    gradient_clip: float = 1.0

    def __post_init__(self) -> None:
        check_number("learning_rate", self.learning_rate, 0, math.inf, "()")
        if self.max_steps is not None:
            check_integer("max_steps", self.max_steps, 0)
        if self.windows_batch_size is not None:
            check_integer("windows_batch_size", self.windows_batch_size, 1)
        check_number("weight_decay", self.weight_decay, 0, math.inf, "[)")

    def windows_per_step(self, series: int) -> int:
        """The origins of a step that draws so many series at each."""
        return self.windows_batch_size or max(8, min(256, _FORECASTS_PER_STEP // series))

    def steps_for(self, values: int) -> int:
        """The length of a fit on so many values."""
        if self.max_steps is not None:
            return self.max_steps
        return min(round(_FEWEST_STEPS + _STEPS_PER_ROOT * math.sqrt(values)), _MOST_STEPS)

    def optimizer(
        self, model: nn.Module, fused: bool = False, **options: Any
    ) -> torch.optim.Optimizer:
        """Only the weights of linear layers decay: state parameters, gains and biases don't.

        A module's `lr_scale` multiplies the rate of its weights, unless a module within has one.
        """
        options = {"lr": self.learning_rate, "fused": fused or None} | options
        decay = options.pop("weight_decay", self.weight_decay)
        decayed = {id(layer.weight) for layer in model.modules() if isinstance(layer, nn.Linear)}
        scales = {id(weight): 1.0 for weight in model.parameters()}
        for module in model.modules():
            if (scale := getattr(module, "lr_scale", None)) is not None:
                scales |= dict.fromkeys(map(id, module.parameters()), scale)
        groups = [
            {
                "params": [
                    weight
                    for weight in model.parameters()
                    if (scales[id(weight)], id(weight) in decayed) == (scale, decays)
                ],
                "lr": options["lr"] * scale,
                "weight_decay": decay * decays,
            }
            for scale in sorted(set(scales.values()), reverse=True)
            for decays in (True, False)
        ]
        return torch.optim.AdamW(groups, **options)


def schedule(optimizer: torch.optim.Optimizer, steps: int) -> torch.optim.lr_scheduler.LRScheduler:
    return torch.optim.lr_scheduler.LambdaLR(optimizer, partial(_rate, steps=steps))


def can_fuse(precision: str, device: torch.device) -> bool:
    """Lightning can't clip the scaled gradients of a fused optimizer."""
    return precision in ("32-true", "64-true") and device.type in ("cpu", "cuda")


def _rate(step: int, steps: int) -> float:
    warmup = (step + 1) / (_WARMUP_SHARE * steps + 1)
    return min(warmup, (1 + math.cos(math.pi * step / max(steps, 1))) / 2)
