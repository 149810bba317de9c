"""The override of the host's private `_create_windows` must equal the stock method."""

import pandas as pd
import pytest
import torch
from neuralforecast.models import MLP, MLPMultivariate

from benchmarks.lazy_windows import LazyWindows


@pytest.mark.parametrize("stock", [MLP, MLPMultivariate])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"step_size": 3},
        {"start_padding_enabled": True},
        {"training_data_availability_threshold": [0.6, 0.5]},
    ],
    ids=str,
)
@pytest.mark.parametrize(("val_size", "test_size"), [(0, 0), (5, 7)])
def test_lazy_windows_equal_the_stock_ones(stock, weighted, settings, val_size, test_size):
    torch.manual_seed(0)
    columns = pd.Index(["y", "sample_weight" if weighted else "z", "x", "available_mask"])
    temporal = torch.rand(3, 4, 60)
    temporal[:, 3] = temporal[:, 3] > 0.4
    temporal[0, 3, :25] = 0
    batch = {"temporal": temporal, "temporal_cols": columns}
    batch |= {"static": torch.rand(3, 2), "static_cols": pd.Index(["s", "t"])}

    samples = []
    for cls in (stock, type("Lazy", (LazyWindows, stock), {})):
        size = {"n_series": 3} if stock.MULTIVARIATE else {}
        model = cls(h=4, input_size=9, hidden_size=2, **size, **settings)
        model.val_size, model.test_size = val_size, test_size
        windows, static, static_cols, usable, weights, kept = model._create_windows(batch, "train")
        every = torch.arange(len(usable))
        sample = model._sample_windows(windows, static, static_cols, kept, every, usable, weights)
        names = [list(sample.pop(key)) for key in ("temporal_cols", "static_cols")]
        samples.append((sample | {"usable": usable}, names))
    torch.testing.assert_close(samples[1][0], samples[0][0])
    assert samples[1][1] == samples[0][1]


@pytest.mark.parametrize("stock", [MLP, MLPMultivariate])
@pytest.mark.parametrize("observed", [2000, 1500, 30], ids=["all", "most", "hardly any"])
def test_of_many_windows_a_step_lists_a_fair_sample_of_the_usable(stock, observed):
    torch.manual_seed(0)
    temporal = torch.ones(2, 2, 2000)
    temporal[:, 1, observed:] = 0
    batch = {"temporal": temporal, "temporal_cols": pd.Index(["y", "available_mask"])}
    size = {"n_series": 2} if stock.MULTIVARIATE else {}
    model = type("Lazy", (LazyWindows, stock), {})(4, 9, windows_batch_size=16, **size)
    model.val_size = model.test_size = 0
    every = stock._create_windows(model, batch, "train")[3]
    listed = [model._create_windows(batch, "train")[3] for _ in range(100)]
    assert all(16 <= len(one) <= 64 for one in listed)
    drawn = torch.cat(listed)
    assert torch.isin(drawn, every).all()
    assert (drawn < every.median()).float().mean() == pytest.approx(0.5, abs=0.05)
