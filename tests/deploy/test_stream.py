import numpy as np
import pandas as pd
import pytest

from koss_plugins.deploy import Stream
from tests.deploy import cases
from tests.deploy.cases import case
from tests.neuralforecast.helpers import fit, panel
from tests.signals import season


@pytest.fixture(scope="module")
def forecaster():
    return fit(panel(steps=600), max_steps=200)


def signal(steps=400, seed=3):
    return 50 + season(steps) + 0.1 * np.random.default_rng(seed).normal(size=steps)


def run(stream, values, dt=None):
    intervals = [None] * len(values) if dt is None else dt
    return pd.DataFrame([stream.update(*pair) for pair in zip(values, intervals, strict=True)])


@pytest.mark.parametrize(("shift", "scale"), [(0, 1), (-100, 3), (0, 1e-9)])
def test_a_stream_equals_the_batch_form(forecaster, shift, scale):
    random, values = np.random.default_rng(0), shift + scale * signal()
    values[[0, 1, 50, *range(200, 230)]] = np.nan
    dt = random.choice([0.0, 0.4, 1, 1, 1, 1.3, 3, 40], len(values))
    stream = Stream(forecaster)
    found, batch = run(stream, values, dt), stream.filter(values, dt)
    units = [scale, 1, scale]
    np.testing.assert_allclose(found / units, batch / units, rtol=1e-6, atol=2e-5)
    assert found["value"][:2].isna().all()
    assert found["value"][~np.isnan(values)].notna().all()
    assert (found["gain"][np.isnan(values)] == 0).all()


def test_later_values_change_no_estimate(forecaster):
    stream, values = Stream(forecaster), signal()
    changed = np.append(values[:300], np.full(100, 1e6))
    assert stream.filter(values)[:300].equals(stream.filter(changed)[:300])


def test_a_stream_coasts_over_a_gap_rejects_a_spike_and_follows_a_shift(forecaster):
    truth = 50 + season(400) + 6 * (np.arange(400) >= 300)
    values = signal() + truth - 50 - season(400)
    values[100:106], values[200] = np.nan, 500
    found = run(Stream(forecaster), values)
    error = (found["value"] - truth).abs()
    assert error[100:106].max() < 0.4
    assert found["gain"][200] < 0.2 < found["gain"][150:200].min()
    assert error[200:215].max() < 0.5
    assert error[304:].max() < 1


def test_skipped_steps_are_missing_steps(forecaster):
    values = signal(100)
    gappy, skipping = Stream(forecaster), Stream(forecaster)
    run(gappy, [*values[:90], None, np.nan])
    run(skipping, values[:90])
    assert skipping.update(values[92], dt=3) == gappy.update(values[92])
    assert skipping.forecast().equals(gappy.forecast())


@pytest.mark.parametrize("name", ["KOSS", "KOSSModel"])
def test_a_forecast_on_request_is_the_hosts(name):
    fitted, _, expected = case(name)
    stream = Stream(fitted, series=1, static={"size": 5})
    columns = {"dt": cases.DT, "known": cases.KNOWN} | (
        {"day": cases.DAY} if name == "KOSS" else {}
    )
    found = [
        stream.update(cases.Y[1, t], covariates={k: x[t] for k, x in columns.items()})
        for t in range(300)
    ]
    forecast = stream.forecast({k: x[300:] for k, x in columns.items() if k != "dt"})
    np.testing.assert_allclose(forecast, expected[1], atol=1e-4)
    batch = stream.filter(cases.Y[1, :300], covariates={k: x[:300] for k, x in columns.items()})
    np.testing.assert_allclose(found, batch, atol=1e-5)


def test_a_restored_stream_carries_on_and_its_state_doesnt_grow(forecaster, tmp_path):
    first, second, values = Stream(forecaster), Stream(forecaster), signal(200)
    run(first, values[:50])
    first.save(tmp_path / "early")
    run(first, values[50:150])
    first.save(tmp_path / "late")
    assert len({path.stat().st_size for path in tmp_path.iterdir()}) == 1
    second.restore(tmp_path / "late")
    assert run(second, values[150:160]).equals(run(first, values[150:160]))
    assert second.forecast().equals(first.forecast())
    with pytest.raises(ValueError, match="not the state of a stream of this model"):
        Stream(fit(panel(), max_steps=2)).restore(tmp_path / "late")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.inf,), "the value is inf"),
        ((1.0, -1), "dt must be from 0"),
        ((1.0, np.nan), "dt must be from 0"),
        ((1.0, 1e12), "dt must be from 0 to 1,000,000"),
        ((1.0, 1, {"price": 2}), r"expected the covariates \[\], got \['price'\]"),
    ],
)
def test_a_refused_update_leaves_no_trace(forecaster, arguments, message):
    stream = Stream(forecaster)
    run(stream, signal(40))
    with pytest.raises(ValueError, match=message):
        stream.update(*arguments)
    np.testing.assert_allclose(
        stream.update(50), stream.filter([*signal(40), 50]).iloc[-1], atol=1e-5
    )


def test_what_cant_stream_is_named(forecaster):
    with pytest.raises(ValueError, match="hold no observation"):
        Stream(forecaster).forecast()
    with pytest.raises(ValueError, match="only KOSS"):
        Stream(case("TimePro").model)
    with pytest.raises(ValueError, match="pass series="):
        Stream(case("KOSS").model)


def test_the_state_of_another_series_is_refused(tmp_path):
    forecaster, path = fit(panel(), max_steps=0), tmp_path / "state.npz"
    Stream(forecaster, series="north").save(path)
    Stream(forecaster, series="north").restore(path)
    with pytest.raises(ValueError, match=r"another series: .*north.*south"):
        Stream(forecaster, series="south").restore(path)
