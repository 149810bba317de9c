"""KOSS's forecaster with one part taken out or swapped."""

from collections.abc import Callable
from typing import Any

from mambapy.mamba import MambaBlock, MambaConfig
from torch import Tensor, nn

from koss_plugins.layers.time_axis import Trail


class Mamba(nn.Module):
    """mambapy's block with a residual. Without expansion it has as many weights as a KOSS block."""

    def __init__(self, size: int, state_size: int) -> None:
        super().__init__()
        self.block = MambaBlock(MambaConfig(size, 1, d_state=state_size, expand_factor=1))

    def forward(self, tokens: Tensor, *_: Any) -> Tensor:
        return tokens + self.block(tokens)


def _without_blocks(forecaster: Any) -> None:
    forecaster.blocks = nn.ModuleList()


def _constant_gains(forecaster: Any) -> None:
    _without_blocks(forecaster)
    forecaster.filters.register_forward_pre_hook(lambda _, x: (0 * x[0], *x[1:]))


def _mamba(forecaster: Any) -> None:
    forecaster.blocks = nn.ModuleList(Mamba(*block.readout.shape) for block in forecaster.blocks)


def _finite_differences(forecaster: Any) -> None:
    forecaster.filters.derivative.pole = 0.0  # the blocks share this module


def _no_slopes(forecaster: Any) -> None:
    forecaster.filters.register_forward_hook(
        lambda *call: call[2]._replace(slopes=Trail(0 * call[2].slopes.now))
    )


def _no_anomalies(forecaster: Any) -> None:
    def clear(_: Any, __: Any, filtered: Any) -> None:
        for season in filtered.bank.seasons:
            season.anomaly = Trail(0 * season.anomaly.now)

    forecaster.filters.register_forward_hook(clear)


def _no_phase_errors(forecaster: Any) -> None:
    def clear(_: Any, inputs: Any) -> Any:
        state, filtered, evidence, *rest = inputs
        return (
            state,
            filtered,
            evidence._replace(at_phase=[0 * x for x in evidence.at_phase]),
            *rest,
        )

    forecaster.decoder.register_forward_pre_hook(clear)


VARIANTS: dict[str, Callable[[Any], None]] = {
    "whole": lambda forecaster: None,
    "constant gains": _constant_gains,
    "no block": _without_blocks,
    "Mamba": _mamba,
    "finite differences": _finite_differences,
    "no slopes": _no_slopes,
    "no anomalies": _no_anomalies,
    "no errors by phase": _no_phase_errors,
}
