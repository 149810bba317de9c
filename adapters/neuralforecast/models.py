"""The public NeuralForecast classes."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from koss_plugins.adapters.neuralforecast.training import TrainingAdapter
from koss_plugins.adapters.signatures import named_arguments
from koss_plugins.layers.derivative import DerivativeKind
from koss_plugins.layers.hyper_state_block import FusionKind
from koss_plugins.layers.lags import Lags
from koss_plugins.networks import KOSSConfig, TimeProConfig
from koss_plugins.networks.bounds import BoundsSetting
from koss_plugins.ops import Backend


class KOSS(TrainingAdapter):
    """A pretrained state-space forecaster whose selection is a Kalman gain.

    The block that sets the gains is that of Wang et al., arXiv 2512.16723.

    Args:
        h: Steps to forecast.
        input_size: The most steps of history that a forecast reads. None is 2,048.
        periods: Up to two seasonal periods, in steps. None finds them in the data.
        bounds: What forecasts stay within. "auto" keeps a series that was never negative at 0 or
            above, and one that never fell from falling. Otherwise (lower, upper), each a number or
            None; "increasing"; or None for no bounds.
        hidden_size: Channels of a block.
        state_size: States per channel.
        n_layers: Number of blocks.
        head_size: Width of the decoder.
        patch_length: Time steps per token of a model that was saved in formats 1 to 3.
        dropout: Share of the block's state that the decoder goes without in training.
        spectral_loss: Share of the MAE that training takes on the spectrum of the errors.
        window_map: Whether a fit may add the opinion of a small network made for the dataset.
        omega_cutoff: Where the derivative's pass band ends, in radians per step.
        derivative: "spectral", or the lighter "wavelet".
        segment_length: Steps for which the block's gain sees one state. 1 is the exact closed loop.
        gain_hidden_size: Width of the blocks' gain networks.
        gain_warmup_steps: Training steps for which a gain that isn't pretrained is held at 0.5.
        gain_l2: Weight of the penalty on the gain networks.
        gain_bounds: Least and greatest gain that an observation gets, each a number or the name
            of a column.
        dt_column: The column that holds the time since the previous row, if that varies.
        backend: "auto", "reference", "numba" or "triton".
        loss: Any NeuralForecast loss. None is MAE.
        learning_rate: Peak rate of AdamW.
        weight_decay: AdamW's decay, on linear layers only.
        max_steps: Training steps. None suits them to the data, and 0 forecasts without training.
        windows_batch_size: Forecast origins per training step.
        **host_arguments: What every NeuralForecast model takes, such as `futr_exog_list`,
            `scaler_type` and the arguments of Lightning's `Trainer`.
    """

    config_class = KOSSConfig

    def __init__(
        self,
        h: int,
        input_size: int | None = None,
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
        loss: nn.Module | None = None,
        learning_rate: float = KOSSConfig.recipe.learning_rate,
        weight_decay: float = KOSSConfig.recipe.weight_decay,
        max_steps: int | None = KOSSConfig.recipe.max_steps,
        windows_batch_size: int | None = KOSSConfig.recipe.windows_batch_size,
        **host_arguments: Any,
    ) -> None:
        super().__init__(**named_arguments(locals()), **host_arguments)


class TimePro(TrainingAdapter):
    """The forecaster of `KOSS`, with a state through which related series inform each other.

    That state has one part over series and one over lags. It is a variant of the model of Ma et al.
    (arXiv 2505.20774); docs/timepro.md says how they differ. Arguments that are not listed here
    mean what they do for `KOSS`.

    Args:
        n_series: Number of series in the data. None takes any number.
        state_size: Size of each of the two states, per series.
        lags: Delays in raw time steps: the longest, a list, or "auto" to find 16 in the
            training part.
        rank: Width of the two factors of the variable correlation.
        mixing_dropout: Share of series that train on a window without hearing from the others.
        series_per_step: The most series that share a scan in training. None is all of them.
        fusion: "outer" for the product of the two states, or "concat".
        variable_branch: Whether series inform each other.
        time_branch: Whether to keep the state over lags.
        instance_norm: False also shows the block each value on the scale of the training part.
        differencing: Whether to forecast changes and add them up.
        gradient_checkpointing: Whether to recompute each block in the backward pass.
        windows_batch_size: Forecast origins per training step, each with the series of its scan.
            None makes that 640 forecasts in all.
    """

    MULTIVARIATE = True
    config_class = TimeProConfig

    def __init__(
        self,
        h: int,
        input_size: int | None = None,
        n_series: int | None = None,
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
        loss: nn.Module | None = None,
        learning_rate: float = TimeProConfig.recipe.learning_rate,
        weight_decay: float = TimeProConfig.recipe.weight_decay,
        max_steps: int | None = TimeProConfig.recipe.max_steps,
        windows_batch_size: int | None = TimeProConfig.recipe.windows_batch_size,
        **host_arguments: Any,
    ) -> None:
        super().__init__(**named_arguments(locals()), **host_arguments)
