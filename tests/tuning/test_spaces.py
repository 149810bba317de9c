"""The spaces, resources and journal of a search, which need no cluster."""

import itertools
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest
import torch
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray.core.generated.autoscaler_pb2 import ClusterConfig
from ray.tune import RunConfig

from koss_plugins import KOSS, TimePro
from koss_plugins.networks import Shapes, Window
from koss_plugins.tuning import search_space
from koss_plugins.tuning.fingerprint import fingerprint
from koss_plugins.tuning.journal import Journal
from koss_plugins.tuning.resources import cluster_nodes, share_of
from koss_plugins.tuning.spaces import LAST_STAGES, stages
from tests.darts.helpers import waves

EVERY_STAGE = {KOSS: ["segment_length", "gain_l2", "lookback"], TimePro: ["lookback"]}


def test_each_host_gets_its_own_names_in_the_documented_order():
    order = ["omega_cutoff", "gain_hidden_size", "learning_rate", "windows_batch_size"]
    assert list(search_space("KOSS")) == order
    last = ["input_size", "max_steps", "dropout"]
    assert stages(KOSS, reversed(order + last)) == order + last
    space = search_space("TimeProModel", 48, n_series=60, optional=["lookback"])
    assert list(space) == [
        "lags",
        "state_size",
        "rank",
        "learning_rate",
        "batch_size",
        "input_chunk_length",
    ]
    assert "rank" not in search_space(TimePro, 48, n_series=7)
    with pytest.raises(ValueError, match="an optional stage must be one of"):
        search_space(TimePro, 48, optional=["gain_l2"])


def test_lag_candidates_hold_a_planted_delay():
    random, y = np.random.default_rng(0), np.zeros(3000)
    for t in range(23, 3000):
        y[t] = 0.8 * y[t - 23] + random.normal()
    y[::10] = np.nan
    candidates = search_space(TimePro, 48, history=[y, y[:20]])["lags"].categories
    assert [lags[0] for lags in candidates[2:5]] == [23, 23, 23]


def peak_megabytes(work):
    """Of tensors. A process's resident size also depends on what its heap held before."""
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        work()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    return np.cumsum([event.self_cpu_memory_usage for event in events]).max() / 1e6


@pytest.mark.parametrize("cls", [KOSS, TimePro])
@pytest.mark.parametrize(("input_size", "length", "series"), [(2, 9, 1), (48, 400, 51)])
def test_every_corner_trains_in_bounded_memory(cls, input_size, length, series):
    series = series if cls.MULTIVARIATE else 1
    history = np.random.default_rng(0).normal(size=(series, length))
    space = search_space(
        cls, input_size, n_series=series, history=history, optional=EVERY_STAGE[cls]
    )
    ends = {
        name: sampler.categories
        if name == "lags"
        else [sampler.categories[i] for i in (0, -1)]
        if hasattr(sampler, "categories")
        else [sampler.lower, sampler.upper]
        for name, sampler in space.items()
    }
    del ends["learning_rate"]
    most_windows = max(ends.pop("windows_batch_size"))

    def step(corner, windows):
        size = corner.pop("input_size")
        network = cls.config_class(**corner).build(Shapes(size, 2, series=series))
        width = network.config.series_in_step(series)
        windows = min(windows, max(6, 16 * windows // size))  # an origin may scan 16 values
        values = torch.randn(windows, width, size)
        forecast = network(Window(values, values < 9))
        forecast.location.sum().backward()
        assert all(p.grad is None or p.grad.isfinite().all() for p in network.parameters())

    for corner in itertools.product(*ends.values()):
        step(dict(zip(ends, corner, strict=True)), 1)
    largest = {name: values[-2 if name == "lags" else -1] for name, values in ends.items()}
    megabytes = peak_megabytes(lambda: step(largest.copy(), most_windows))
    assert megabytes < (200 if cls.MULTIVARIATE else 50)


def test_the_last_stages_suit_the_data():
    def choices(*lengths):
        space = search_space(KOSS, history=list(map(np.ones, lengths)), optional=LAST_STAGES)
        return space["input_size"].categories, space["max_steps"].categories

    assert choices(20, 100, 280) == ([25, 50, None], [0, None, 195])
    assert choices(10_000)[0] == [512, 1024, None]
    assert choices(12)[0] == [None]


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ([{"CPU": 2}], {"cpu": 1, "gpu": 0}),
        ([{"CPU": 64}], {"cpu": 4, "gpu": 0}),
        ([{}, {"CPU": 2}, {"CPU": 32}], {"cpu": 2, "gpu": 0}),
        ([{"CPU": 16, "GPU": 1}], {"cpu": 4, "gpu": 0.25}),
        ([{"CPU": 4, "GPU": 1}, {"CPU": 64}], {"cpu": 1, "gpu": 0.25}),
        ([{"CPU": 8, "GPU": 1, "accelerator_type:M2": 1}], {"cpu": 1, "gpu": 0}),
        ([{"CPU": 8, "GPU": 1, "accelerator_type:M60": 1}], {"cpu": 2, "gpu": 0.25}),
        ([{"CPU": 16, "GPU": 4}] * 2, {"cpu": 4, "gpu": 1}),
    ],
)
def test_six_trials_share_a_cluster(nodes, expected):
    assert share_of(nodes, 6)._asdict() == expected


def test_a_gpu_that_would_hold_most_trials_up_is_left_alone():
    nodes = [{"CPU": 4, "GPU": 1}, {"CPU": 64}]
    assert [share_of(nodes, trials).at_once(nodes) for trials in (6, 16)] == [4, 17]


def test_an_autoscaling_head_asks_for_the_gpus_of_workers_yet_to_start(monkeypatch):
    config = ClusterConfig()
    config.node_group_configs.add(resources={}, max_count=1)
    config.node_group_configs.add(resources={"CPU": 8, "GPU": 1}, max_count=-1)
    monkeypatch.setattr("ray._private.state.state.get_cluster_config", lambda: config)
    monkeypatch.setattr("ray.is_initialized", lambda: True)
    monkeypatch.setattr("ray.nodes", lambda: [{"Alive": True, "Resources": {"memory": 1e9}}])
    assert share_of(cluster_nodes(6), 6) == (4, 1)


def test_a_journal_opens_where_an_empty_folder_doesnt_exist():
    class ObjectStore(FSSpecHandler):
        def create_dir(self, path, recursive):
            pass

    files = PyFileSystem(ObjectStore(fsspec.filesystem("memory")))
    journal = Journal(RunConfig("search", "/bucket", files), ["x"])
    assert journal.read() == {}
    trial = SimpleNamespace(trial_id="a", config={"x": 1})
    journal.on_trial_result(0, [], trial, {"loss": 2.0})
    journal.on_trial_complete(0, [], trial)
    assert list(journal.read().values()) == [[{"loss": 2.0}]]


def test_only_the_same_data_and_space_resume_a_search():
    same = [fingerprint([waves(), search_space(KOSS)]) for _ in range(2)]
    others = [waves(seed=1), search_space(KOSS)], [waves(), search_space(KOSS, optional="gain_l2")]
    assert len({*same, *map(fingerprint, others)}) == 3
