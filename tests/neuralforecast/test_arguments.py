import subprocess
import sys

import numpy as np
import pytest

from koss_plugins import KOSS


@pytest.mark.parametrize(
    ("name", "value", "allowed"),
    [
        ("h", 0, "at least 1"),
        ("input_size", 2.5, "at least 1"),
        ("hidden_size", 0, "from 1 to 4096"),
        ("state_size", 129, "from 1 to 128"),
        ("n_layers", True, "from 1 to 64"),
        ("head_size", "64", "from 1 to 8192"),
        ("patch_length", 0, "from 1 to 1024"),
        ("dropout", 1.0, "[0, 1)"),
        ("omega_cutoff", 0, "(0, 3.15]"),
        ("omega_cutoff", float("nan"), "(0, 3.15]"),
        ("derivative", "fft", "('spectral', 'wavelet')"),
        ("segment_length", 0, "at least 1"),
        ("gain_hidden_size", 1, "from 2 to 128"),
        ("gain_warmup_steps", -1, "at least 0"),
        ("gain_l2", -0.1, "[0, inf)"),
        ("gain_bounds", 0.5, "a pair (lower, upper)"),
        ("gain_bounds", (-0.1, 1), "[0, 1]"),
        ("gain_bounds", (0.8, 0.2), "[0.8, 1]"),
        ("dt_column", 3, "a column's name"),
        ("backend", "cuda", "('auto', 'fastest', 'reference', 'numba', 'triton')"),
        ("learning_rate", 0, "(0, inf)"),
        ("weight_decay", -1, "[0, inf)"),
        ("max_steps", -1, "at least 0"),
        ("windows_batch_size", 0, "at least 1"),
        ("batch_size", 0, "at least 1"),
        ("scaler_type", "zscore", "'standard'"),
        ("exclude_insample_y", True, "False"),
        ("futr_exog_list", "price", "a list of column names"),
    ],
)
def test_a_bad_argument_is_refused_with_its_name_and_range(name, value, allowed):
    with pytest.raises(ValueError, match=f"^{name}") as error:
        KOSS(**{"h": 4, "input_size": 8, name: value})
    assert allowed in str(error.value)


def test_a_misspelt_argument_is_refused_at_once():
    with pytest.raises(
        TypeError, match="KOSS has no argument 'hiden_size'; did you mean 'hidden_size'"
    ):
        KOSS(h=4, input_size=8, hiden_size=4)


def test_numpy_numbers_and_the_hosts_automatic_input_size():
    with pytest.warns(UserWarning, match="3 \\* horizon"):
        model = KOSS(h=np.int64(4), input_size=-1, state_size=np.int32(3), dropout=np.float32(0.5))
    assert model.network.shapes.input_size == 12
    assert model.network.forecaster.blocks[0].readout.shape[1] == 3


def test_models_dont_share_a_loss():
    assert KOSS(h=4, input_size=8).loss is not KOSS(h=4, input_size=8).loss


def test_the_core_imports_no_host_and_no_kernel_compiler():
    program = "import sys, koss_plugins.networks; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "koss_plugins.ops" in loaded
    assert not loaded & {"neuralforecast", "pytorch_lightning", "darts", "ray", "numba"}
