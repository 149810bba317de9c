"""What the models' arguments mean. A class's docstring takes those of its signature from here."""

import inspect
import re
from collections.abc import Callable

BOTH_MODELS = """
periods: Up to two seasonal periods in time steps, such as `[24, 168]` for hourly data. Each is
    from 2 to the lookback, or to 2,048 without one. None finds them in the data, and `[]` means
    that there is no season.
bounds: What forecasts stay within. "auto" keeps a series that was never negative at 0 or above,
    and keeps one that never fell from falling. Otherwise give `(lower, upper)`, each a number or
    None; "increasing"; or None for no bounds.
hidden_size: Width of a state block, which is the layer that decides how far to believe each
    value. From 1 to 4,096.
state_size: How many numbers each state of a block holds, from 1 to 128. KOSS has a state for each
    of its `hidden_size` channels, and TimePro has two for each series.
n_layers: Number of state blocks, from 1 to 64.
head_size: Width of the decoder, which weighs the filters' forecasts. From 1 to 8,192.
patch_length: Time steps per token, from 1 to 1,024. Only a model that was saved in formats 1 to 3
    reads it.
dropout: Share of the blocks' output that is hidden from the decoder in training. From 0 to
    below 1.
spectral_loss: Share of the absolute error that training takes on the Fourier transform of a
    forecast's errors, from 0 to 1. It has no effect on other losses.
window_map: Whether a fit may blend in a second, small network, which it trains from nothing on
    the latest values before each forecast.
backend: What runs the recurrences: "numba" on a CPU, "triton" on a CUDA GPU, or "reference" for
    plain PyTorch. "auto" and "fastest" choose on each call, so a model that was trained on a GPU
    also runs on a CPU.
learning_rate: Peak rate of the optimizer, AdamW. New weights train at this rate, pretrained ones
    at 0.15 of it, and those of TimePro's block at 0.4 of it.
weight_decay: AdamW's weight decay, from 0. It acts on the weights of linear layers only.
max_steps: Training steps. None takes 60 to 400, by the amount of data, and stops halfway if
    training doesn't help. 0 forecasts with the pretrained weights.
"""

KOSS_ONLY = """
omega_cutoff: The highest frequency that the estimate of a series' rate of change follows, in
    radians per step. It is above 0 and at most pi, and a lower one smooths more.
derivative: How the rate of change is estimated. "spectral" smooths it as `omega_cutoff` says.
    "wavelet" is the mean of the last two changes, and has no cutoff.
segment_length: The block's gain network takes a new look at the block's state once in so many
    steps. 1 is the method's exact form, and is slower.
gain_hidden_size: Width of each block's gain network, which decides how much of its input the
    block's state takes in. From 2 to 128.
gain_warmup_steps: Training steps for which a gain network that isn't pretrained is held at 0.5.
    That is every block's but the first, so it matters only with `n_layers` above 1.
gain_l2: Weight of a penalty on the squared weights of the gain networks, from 0.
gain_bounds: The least and the greatest gain that an observation gets, where 0 ignores it and 1
    believes it fully. Each is a number, or the name of a column that has one for each step. In
    Darts a column is a component of the past or future covariates.
dt_column: For irregular time steps, the name of the column that holds the time since the previous
    row, in any unit.
"""

TIMEPRO_ONLY = """
lags: The delays, in time steps, at which a series reads its own past and that of the others.
    "auto" finds 16 in the training data. Otherwise give a list, or a number for every delay up to
    it. There may be 1,024, each at most the lookback, or 2,048 without one.
rank: Width of the two factors through which series are compared, from 1 to 1,024.
mixing_dropout: Share of the series that don't hear from the others in a training step. From 0 to
    below 1.
series_per_step: The most series that are read together in training, from 2. None is all of them.
    Forecasts always read all.
fusion: How the state over series and the state over lags are joined: "outer" multiplies each
    number of one with each of the other, and "concat" puts them side by side.
variable_branch: Whether to keep the state over series. False forecasts each series by itself.
time_branch: Whether to keep the state over lags. It and `variable_branch` can't both be False.
instance_norm: True shows the block each series relative to its own history only. False also shows
    it each value on the scale of the whole training data.
differencing: Whether to forecast changes, and add them up from the last value.
gradient_checkpointing: Whether to save memory in training by computing each block a second time
    for its gradients.
"""

NEURALFORECAST = """
h: The horizon: how many steps to forecast, up to 131,072.
input_size: The lookback: the most steps of history that a forecast reads, up to 131,072. None
    reads all of it, and lets a backtest read each series only once.
n_series: If given, data with another number of series is refused.
loss: Any NeuralForecast loss. None is `MAE()`, which forecasts the median. `MSE()` forecasts the
    mean, and `MQLoss(level=[80])` the median with an 80% interval.
windows_batch_size: How many points in time a training step forecasts from. TimePro forecasts up to
    `series_per_step` series from each. None makes about 640 forecasts in all, from 8 to 256 points.
**host_arguments: What every NeuralForecast model takes, such as `futr_exog_list`, `random_seed`
    and the arguments of Lightning's `Trainer`.
"""

DARTS = """
input_chunk_length: The lookback: the most steps of history that a forecast reads, up to 131,072.
    None reads all of it, and lets a backtest read each series only once.
output_chunk_length: The horizon: how many steps to forecast at once, up to 131,072. It must be
    given.
output_chunk_shift: Steps to skip between the end of the history and the first forecast.
use_static_covariates: Whether to read the static covariates of the series.
**host_arguments: What every Darts torch model takes, such as `likelihood`, `add_encoders` and
    `pl_trainer_kwargs`. The loss is the absolute error unless you give `loss_fn` or `likelihood`.
    `n_epochs` trains for whole passes over the data, in place of `max_steps`.
"""


def with_arguments[Model: type](*glossaries: str) -> Callable[[Model], Model]:
    """End a class's docstring with an `Args:` section, in the order of its signature."""
    entries = re.findall(r"^(\**(\w+): .*(?:\n    .*)*)", "".join(glossaries), re.MULTILINE)
    meanings = {name: entry.replace("\n", "\n    ") for entry, name in entries}

    def document(cls: Model) -> Model:
        _, *names = inspect.signature(vars(cls)["__init__"]).parameters
        lines = (f"    {meanings[name]}" for name in names)
        cls.__doc__ = "\n".join([inspect.cleandoc(cls.__doc__ or ""), "", "Args:", *lines])
        return cls

    return document
