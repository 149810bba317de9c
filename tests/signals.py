"""What the made-up data of both hosts' tests has in common."""

import numpy as np

H, INPUT_SIZE, PERIOD = 6, 36, 12
LONG_INPUT_SIZE = 10 * PERIOD  # the season comes from the window, so errors are then the noise
NOISE_FLOOR = 0.1 * np.sqrt(2 / np.pi)  # the MAE of a perfect forecast under noise of 0.1
SHIFTS, SCALES = np.array([[1000.0], [0.0], [-5e4]]), np.array([[1.0], [1e-3], [300.0]])
# For `rectified`: the bound on the MAE, and a short fit that gets well below it. The window map
# would learn the rule too, whatever became of the host's gradients.
LEARNED = 0.5
LEARNING_INPUT_SIZE = 8
LEARNING_FIT = {"max_steps": 70, "learning_rate": 0.012, "window_map": False}


def season(steps, phase=0):
    return np.sin(2 * np.pi * (np.arange(steps) + phase) / PERIOD)


def mixed_scales(steps=6000):
    """(series, time), with noise of one unit of each series' scale."""
    return SHIFTS + SCALES * (3 * season(steps) + np.random.default_rng(0).normal(size=(3, steps)))


def rectified(series=3, steps=300):
    """y and x, each (series, time): y is 1 where x has just changed and -1 elsewhere, plus noise.

    Only training can find this rule. Neither the past of y nor any function of one x says anything
    about y, and nor does a linear map of several, so all of those have an MAE of 1.
    """
    random = np.random.default_rng(0)
    x = random.choice([-1.0, 1.0], (series, steps))
    return np.abs(np.diff(x, prepend=1)) - 1 + 0.1 * random.normal(size=x.shape), x


def unusual_settings(cls):
    """A value other than the default for each argument that both hosts' classes have."""
    shared = {
        "periods": [3, 12],
        "bounds": [-50, 50],
        "window_map": False,
        "hidden_size": 6,
        "state_size": 3,
        "n_layers": 2,
        "head_size": 7,
        "patch_length": 4,
        "dropout": 0.25,
        "spectral_loss": 0.2,
        "backend": "numba",
        "learning_rate": 0.004,
        "weight_decay": 0.3,
        "max_steps": 6,
    }
    if cls.config_class.multivariate:
        return shared | {
            "lags": [2, 12],
            "rank": 3,
            "mixing_dropout": 0.2,
            "series_per_step": 2,
            "fusion": "concat",
            "variable_branch": False,
            "instance_norm": False,
            "differencing": True,
            "gradient_checkpointing": True,
        }
    return shared | {
        "omega_cutoff": 0.7,
        "derivative": "wavelet",
        "segment_length": 3,
        "gain_hidden_size": 5,
        "gain_warmup_steps": 2,
        "gain_l2": 0.001,
        "gain_bounds": ["x", 0.9],
        "dt_column": "dt",
    }
