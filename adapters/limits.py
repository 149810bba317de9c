"""What the models accept, and how much they take in at once, in every host."""

from collections.abc import Callable, Iterator

from torch import Tensor

from koss_plugins.networks import NetworkConfig

LARGEST_VALUE = 1e16  # a window's sum of squares must fit float32
SIZE_RULE = f"values must be finite and at most {LARGEST_VALUE:g} in size"

# Bounds on the look at the training data that comes before the first step.
SAMPLE_POINTS = 2**24
_SAMPLE_WINDOWS = 16384
_SERIES_PER_INFERENCE = 1024
SERIES_PER_BATCH = 128
"""Of a larger training part, a step draws from so many."""


def calibration_windows(points: int, series: int) -> int:
    """How many windows of `series` series, with so many `points` each, calibrate a network."""
    return max(1, min(_SAMPLE_WINDOWS, SAMPLE_POINTS // points) // series)


def inference_windows(series: int) -> int:
    return max(1, _SERIES_PER_INFERENCE // series)


def control_faults(
    config: NetworkConfig, column: Callable[[str], Tensor]
) -> Iterator[tuple[str, Tensor, str]]:
    """For each control column: its name, where it is out of range, and the rule."""
    controls = {field: column(name) for field, name in config.control_columns.items()}
    ranges = config.control_ranges(controls)
    for field, values in controls.items():
        low, high = ranges[field]
        rule = (
            "a time step can't be negative"
            if field == "dt"
            else "gain bounds must keep 0 <= lower <= upper <= 1"
        )
        yield config.control_columns[field], (values < low) | (values > high), rule


def check_finite(forecast: Tensor) -> None:
    """The last guard: the checks on the data should leave only broken weights as a cause."""
    if not forecast.isfinite().all():
        raise ValueError(
            "a forecast is not finite. Either the input holds inf, or the fit diverged and needs "
            "a lower learning_rate"
        )
