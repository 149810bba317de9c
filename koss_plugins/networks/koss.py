"""KOSS: a bank of filters whose gains a Kalman state-space block sets, and a decoder."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, get_args

import torch
from torch import Tensor

from koss_plugins.layers.derivative import Derivative, DerivativeKind
from koss_plugins.layers.koss_block import KOSSBlock
from koss_plugins.networks.base import NetworkConfig
from koss_plugins.networks.filtering import FilterNetwork
from koss_plugins.networks.forecaster import Forecaster
from koss_plugins.networks.recipe import Recipe
from koss_plugins.networks.validation import check_choice, check_integer, check_number
from koss_plugins.networks.window import Shapes


@dataclass(frozen=True, kw_only=True)
class KOSSConfig(NetworkConfig):
    """KOSS's hyperparameters. adapters/docstrings.py describes them."""

    name: ClassVar[str] = "KOSS"
    recipe: ClassVar[Recipe] = Recipe(
        learning_rate=8e-3, max_steps=None, windows_batch_size=256, weight_decay=0.01
    )

    omega_cutoff: float = 1.5
    derivative: DerivativeKind = "spectral"
    segment_length: int = 16
    gain_hidden_size: int = 8
    gain_warmup_steps: int = 50
    gain_l2: float = 0.0
    gain_bounds: Sequence[float | str] = (0.0, 1.0)
    dt_column: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        # Just over pi, so that 3.142 and 3.15 pass for it.
        check_number("omega_cutoff", self.omega_cutoff, 0, 3.15, "(]")
        check_choice("derivative", self.derivative, get_args(DerivativeKind.__value__))
        check_integer("segment_length", self.segment_length, 1)
        check_integer("gain_hidden_size", self.gain_hidden_size, 2, 128)
        check_integer("gain_warmup_steps", self.gain_warmup_steps, 0)
        check_number("gain_l2", self.gain_l2, 0, math.inf, "[)")
        if not isinstance(self.dt_column, str | None):
            raise ValueError(f"dt_column must be a column's name or None, got {self.dt_column!r}")
        if not isinstance(self.gain_bounds, tuple | list) or len(self.gain_bounds) != 2:
            raise ValueError(
                "gain_bounds must be a pair (lower, upper), each a number in [0, 1] or a "
                f"column's name, got {self.gain_bounds!r}"
            )
        lower, upper = self.gain_bounds
        if not isinstance(lower, str):
            check_number("gain_bounds[0]", lower, 0, 1)
        if not isinstance(upper, str):
            check_number("gain_bounds[1]", upper, 0 if isinstance(lower, str) else lower, 1)

    @property
    def control_columns(self) -> dict[str, str]:
        lower, upper = self.gain_bounds
        sources = {"dt": self.dt_column, "gain_lower": lower, "gain_upper": upper}
        return {field: source for field, source in sources.items() if isinstance(source, str)}

    def control_ranges(self, controls: dict[str, Tensor]) -> dict[str, tuple[Tensor | float, ...]]:
        lower, upper = (
            controls[field] if isinstance(bound, str) else bound
            for field, bound in zip(("gain_lower", "gain_upper"), self.gain_bounds, strict=True)
        )
        most = 1.0 if isinstance(upper, Tensor) else upper
        return {"dt": (0.0, math.inf), "gain_lower": (0.0, most), "gain_upper": (lower, 1.0)}

    def forecaster(self, **changes: Any) -> Forecaster:
        """With random weights."""
        c = replace(self, **changes)
        derivative = Derivative(c.derivative, c.omega_cutoff)
        sizes = c.hidden_size, c.state_size, c.gain_hidden_size, c.segment_length
        blocks = [KOSSBlock(*sizes, derivative) for _ in range(c.n_layers)]
        return Forecaster(blocks, derivative, c.hidden_size, c.head_size, c.dropout)

    def build(self, shapes: Shapes) -> "KOSSNetwork":
        return KOSSNetwork(self, shapes)


class KOSSNetwork(FilterNetwork):
    """Forecasts each series on its own, with weights shared by all."""

    config: KOSSConfig

    def __init__(self, config: KOSSConfig, shapes: Shapes) -> None:
        is_irregular = config.dt_column is not None
        super().__init__(config, shapes, config.forecaster(), config.gain_bounds, is_irregular)

    def _blocks(self) -> list[KOSSBlock]:
        return [block for block in self.forecaster.blocks if isinstance(block, KOSSBlock)]

    def penalty(self) -> Tensor:
        sizes = [block.w1.square().sum() + block.w2.square().sum() for block in self._blocks()]
        return self.config.gain_l2 * torch.stack(sizes).sum()

    def count_step(self) -> None:
        """Only the first block has a pretrained gain. The others start at 0.5, and warm up."""
        super().count_step()
        for block in self._blocks()[1:]:
            block.holds_gain = bool(self.steps_trained <= self.config.gain_warmup_steps)
