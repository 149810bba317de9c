"""What holds for any weights. Examples are seeded."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from koss_plugins.ops import linear_scan
from tests.ops.cases import (
    assert_all_close,
    convert,
    filter_case,
    kalman_case,
    linear_case,
    values_and_grads,
)

seeded = settings(derandomize=True, deadline=None, max_examples=25, database=None)
seeds = st.integers(0, 2**31)
scales = st.sampled_from([0.1, 1.0, 10.0, 100.0])
segments = st.integers(1, 32)


@seeded
@given(seeds, scales, segments, st.booleans())
def test_kalman_scan_stays_finite_over_10000_steps(seed, scale, segment, dt):
    run, tensors = kalman_case(1, 10_000, 32, segment=segment, dt=dt, scale=scale, seed=seed)
    assert run("auto", **convert(tensors, torch.float32))[0].isfinite().all()


@seeded
@given(seeds, scales, segments)
def test_steady_state_gain_is_under_10(seed, scale, segment):
    run, t = kalman_case(1, 3000, 32, state=1, segment=segment, scale=scale, seed=seed)
    t |= {"x": t["x"].sign(), "dx": 0 * t["dx"], "readout": t["C"] ** 0, "skip": 0 * t["skip"]}
    assert run("auto", **t)[0].abs().max() <= 10


@seeded
@given(seeds, scales, st.booleans(), st.lists(st.integers(1, 200), max_size=4))
def test_filter_stays_finite_over_10000_steps(seed, scale, controls, periods):
    run, tensors = filter_case(8, 10_000, tuple(periods), controls=controls, scale=scale, seed=seed)
    result = run("auto", **convert(tensors, torch.float32))
    assert all(series.isfinite().all() for series in result)
    assert ((result.gain >= 0) & (result.gain <= 1)).all()


@seeded
@given(seeds, segments)
def test_state_carries_across_segments(seed, segment):
    """With a constant gain, cutting time into segments must change nothing."""
    run, tensors = kalman_case(2, 70, 3, seed=seed)
    tensors["w2"] *= 0
    whole = run("reference", **tensors, segment=70)
    torch.testing.assert_close(run("auto", **tensors, segment=segment), whole)


@seeded
@given(seeds, st.integers(1, 29))
def test_linear_scan_resumes_from_h0(seed, cut):
    _, t = linear_case(2, 30, 5, seed=seed)
    whole = linear_scan(**t)
    rest = linear_scan(t["a"][:, cut:], t["b"][:, cut:], whole[:, cut - 1])
    torch.testing.assert_close(rest, whole[:, cut:])


@st.composite
def strided(draw, x, broadcasts=False):
    """Those values in memory with shuffled axes, holes and an offset, or a part that broadcasts."""
    for axis in range(x.ndim if broadcasts else 0):
        x = x.narrow(axis, 0, 1) if draw(st.booleans()) else x
    order, gap = draw(st.permutations(range(x.ndim))), draw(st.integers(1, 2))
    room = x.new_full([*(x.shape[axis] for axis in order), gap], torch.nan)[..., -1]
    return room.permute([order.index(axis) for axis in range(x.ndim)]).copy_(x)


@settings(seeded, max_examples=100)
@given(
    st.lists(st.sampled_from([1, 2, 3, 5, 17]), min_size=2, max_size=5), st.booleans(), st.data()
)
def test_linear_scan_reads_any_strides(shape, h0, data):
    run, tensors = linear_case(*shape, h0=h0)
    tensors = {name: data.draw(strided(x, broadcasts=name == "a")) for name, x in tensors.items()}
    expected = values_and_grads(run, "reference", tensors)
    assert_all_close(values_and_grads(run, "numba", tensors), expected, 1e-12)


@seeded
@given(seeds, st.integers(1, 39))
def test_later_values_change_no_earlier_result(seed, cut):
    for run, tensors in (kalman_case(2, 40, 3, seed=seed), filter_case(2, 40, seed=seed)):
        before = run("auto", **tensors)[0]
        tensors["x"][:, cut:] += 1
        after = run("auto", **tensors)[0]
        assert torch.equal(before[:, :cut], after[:, :cut])
        assert not torch.equal(before[:, cut:], after[:, cut:])


def threaded_cases(seed):
    return [
        linear_case(9, 50, 200, seed=seed),
        kalman_case(9, 50, 40, seed=seed),
        filter_case(100, 50, seed=seed),
    ]


@settings(seeded, max_examples=5)
@given(seeds)
def test_same_seed_gives_the_same_bits(seed):
    for (run, first), (_, second) in zip(threaded_cases(seed), threaded_cases(seed), strict=True):
        expected = values_and_grads(run, "auto", convert(first, torch.float32))
        assert_all_close(values_and_grads(run, "auto", convert(second, torch.float32)), expected, 0)


@pytest.mark.parametrize(
    "case",
    # A scan is only shared out from 200,000 elements on.
    [*threaded_cases(0), linear_case(9, 12, 2100), linear_case(67, 1000, 3)],
    ids=["linear", "kalman", "filter", "wide linear", "narrow linear"],
)
def test_thread_count_changes_no_bit(case, torch_threads):
    results = []
    for threads in (1, 2):
        torch_threads(threads)
        results.append(values_and_grads(case[0], "auto", case[1]))
        assert torch.get_num_threads() == threads
    assert_all_close(*results, 0)


def test_concurrent_callers_agree(torch_threads):
    torch_threads(2)
    run, tensors = kalman_case(9, 50, 40)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: run("auto", **tensors)[0], range(16)))
    assert all(torch.equal(result, results[0]) for result in results)


def run_in_a_forked_data_loader():
    torch.set_num_threads(2)
    run, tensors = kalman_case(9, 50, 40)
    expected = run("auto", **tensors)[0]
    loader = torch.utils.data.DataLoader(
        [0],
        collate_fn=lambda _: run("auto", **tensors)[0],
        num_workers=1,
        multiprocessing_context="fork",
        timeout=60,
    )
    assert torch.equal(next(iter(loader)), expected)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_kernels_run_in_a_forked_data_loader():
    """From a fresh process: where other tests have run Ray, its library can crash in a fork."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        fresh.submit(run_in_a_forked_data_loader).result()
