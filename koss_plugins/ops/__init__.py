"""The shared core: tensors in, tensors out. Each recurrence has a reference and fused kernels."""

from koss_plugins.ops._backend import Backend, is_exporting
from koss_plugins.ops._derivative import spectral_derivative, wavelet_derivative
from koss_plugins.ops._devices import prefers_cpu
from koss_plugins.ops._kalman_scan import kalman_resume, kalman_scan
from koss_plugins.ops._linear_scan import linear_scan
from koss_plugins.ops._observation_filter import observation_filter
from koss_plugins.ops._weights import FilterDynamics, Filtered, GainNetwork, StateSpace

__all__ = [
    "Backend",
    "FilterDynamics",
    "Filtered",
    "GainNetwork",
    "StateSpace",
    "is_exporting",
    "kalman_resume",
    "kalman_scan",
    "linear_scan",
    "observation_filter",
    "prefers_cpu",
    "spectral_derivative",
    "wavelet_derivative",
]
