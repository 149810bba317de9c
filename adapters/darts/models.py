"""The public Darts classes."""

from collections.abc import Sequence
from typing import Any

from koss_plugins.adapters.darts.training import TrainingAdapter
from koss_plugins.adapters.docstrings import (
    BOTH_MODELS,
    DARTS,
    KOSS_ONLY,
    TIMEPRO_ONLY,
    with_arguments,
)
from koss_plugins.adapters.signatures import named_arguments
from koss_plugins.layers.derivative import DerivativeKind
from koss_plugins.layers.hyper_state_block import FusionKind
from koss_plugins.layers.lags import Lags
from koss_plugins.networks import KOSSConfig, TimeProConfig
from koss_plugins.networks.bounds import BoundsSetting
from koss_plugins.ops import Backend


@with_arguments(DARTS, BOTH_MODELS, KOSS_ONLY)
class KOSSModel(TrainingAdapter):
    """A pretrained state-space forecaster for Darts, which takes each component on its own.

    It is the model of `koss_plugins.KOSS`, and reads NaN as missing.
    `KOSSModel(output_chunk_length=12)` is enough, and docs/koss.md says how it works.
    """

    config_class = KOSSConfig

    def __init__(
        self,
        input_chunk_length: int | None = None,
        output_chunk_length: int | None = None,
        output_chunk_shift: int = 0,
        *,
        periods: Sequence[int] | None = KOSSConfig.periods,
        bounds: BoundsSetting = KOSSConfig.bounds,
        hidden_size: int = KOSSConfig.hidden_size,
        state_size: int = KOSSConfig.state_size,
        n_layers: int = KOSSConfig.n_layers,
        head_size: int = KOSSConfig.head_size,
        patch_length: int | None = KOSSConfig.patch_length,
        dropout: float = KOSSConfig.dropout,
        spectral_loss: float = KOSSConfig.spectral_loss,
        window_map: bool = KOSSConfig.window_map,
        omega_cutoff: float = KOSSConfig.omega_cutoff,
        derivative: DerivativeKind = KOSSConfig.derivative,
        segment_length: int = KOSSConfig.segment_length,
        gain_hidden_size: int = KOSSConfig.gain_hidden_size,
        gain_warmup_steps: int = KOSSConfig.gain_warmup_steps,
        gain_l2: float = KOSSConfig.gain_l2,
        gain_bounds: Sequence[float | str] = KOSSConfig.gain_bounds,
        dt_column: str | None = KOSSConfig.dt_column,
        backend: Backend = KOSSConfig.backend,
        learning_rate: float = KOSSConfig.recipe.learning_rate,
        weight_decay: float = KOSSConfig.recipe.weight_decay,
        max_steps: int | None = KOSSConfig.recipe.max_steps,
        use_static_covariates: bool = True,
        **host_arguments: Any,
    ) -> None:
        super().__init__(**named_arguments(locals()), **host_arguments)


@with_arguments(DARTS, BOTH_MODELS, TIMEPRO_ONLY)
class TimeProModel(TrainingAdapter):
    """The forecaster of `KOSSModel`, in which the components of a series inform each other.

    It is the model of `koss_plugins.TimePro`, and reads NaN as missing. What the arguments and
    docs/timepro.md call a series is a component in Darts.
    """

    config_class = TimeProConfig

    def __init__(
        self,
        input_chunk_length: int | None = None,
        output_chunk_length: int | None = None,
        output_chunk_shift: int = 0,
        *,
        periods: Sequence[int] | None = TimeProConfig.periods,
        bounds: BoundsSetting = TimeProConfig.bounds,
        hidden_size: int = TimeProConfig.hidden_size,
        state_size: int = TimeProConfig.state_size,
        n_layers: int = TimeProConfig.n_layers,
        head_size: int = TimeProConfig.head_size,
        patch_length: int | None = TimeProConfig.patch_length,
        dropout: float = TimeProConfig.dropout,
        spectral_loss: float = TimeProConfig.spectral_loss,
        window_map: bool = TimeProConfig.window_map,
        lags: Lags = TimeProConfig.lags,
        rank: int = TimeProConfig.rank,
        mixing_dropout: float = TimeProConfig.mixing_dropout,
        series_per_step: int | None = TimeProConfig.series_per_step,
        fusion: FusionKind = TimeProConfig.fusion,
        variable_branch: bool = TimeProConfig.variable_branch,
        time_branch: bool = TimeProConfig.time_branch,
        instance_norm: bool = TimeProConfig.instance_norm,
        differencing: bool = TimeProConfig.differencing,
        gradient_checkpointing: bool = TimeProConfig.gradient_checkpointing,
        backend: Backend = TimeProConfig.backend,
        learning_rate: float = TimeProConfig.recipe.learning_rate,
        weight_decay: float = TimeProConfig.recipe.weight_decay,
        max_steps: int | None = TimeProConfig.recipe.max_steps,
        use_static_covariates: bool = True,
        **host_arguments: Any,
    ) -> None:
        super().__init__(**named_arguments(locals()), **host_arguments)
