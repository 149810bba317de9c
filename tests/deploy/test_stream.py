import numpy as np
import pandas as pd
import pytest
from neuralforecast import NeuralForecast

from koss_plugins import KOSS, TimePro
from koss_plugins.deploy import Stream
from tests.deploy import cases
from tests.deploy.cases import case
from tests.neuralforecast.helpers import QUIET, fit, long_frame, panel
from tests.signals import H, season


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


def covariates(name, steps):
    columns = {"dt": cases.DT, "known": cases.KNOWN, "day": cases.DAY}
    return {k: x[steps] for k, x in columns.items() if k != "day" or "Model" not in name}


def coming(name):
    return {k: x for k, x in covariates(name, slice(300, None)).items() if k != "dt"}


@pytest.mark.parametrize("name", ["KOSS", "KOSSModel"])
def test_a_forecast_on_request_is_the_hosts(name):
    fitted, _, expected = case(name)
    stream = Stream(fitted, series=1, static={"size": 5})
    steps = range(300)[cases.PAST]
    found = [stream.update(cases.Y[1, t], covariates=covariates(name, t)) for t in steps]
    np.testing.assert_allclose(stream.forecast(coming(name)), expected[1], atol=1e-4)
    batch = stream.filter(cases.Y[1, steps], covariates=covariates(name, steps))
    np.testing.assert_allclose(found, batch, atol=1e-5)


@pytest.mark.parametrize("name", ["KOSS", "TimePro", "KOSSModel", "TimeProModel"])
def test_a_stream_of_many_series_is_the_hosts(name):
    fitted, _, expected = case(name)
    stream, early = Stream(fitted, series=[0, 1, 2], static={"size": cases.SIZE}), slice(264, 288)
    stream.extend(cases.Y[:, early], covariates=covariates(name, early))
    for t in range(288, 300):
        stream.update(cases.Y[:, t], covariates=covariates(name, t))
    found = stream.forecast(coming(name))
    assert found.index.tolist() == [(k, step) for k in range(3) for step in range(1, H + 1)]
    np.testing.assert_allclose(found.to_numpy().reshape(expected.shape), expected, atol=1e-4)


@pytest.mark.parametrize("cls", [KOSS, TimePro])
def test_without_a_lookback_it_equals_the_host_after_any_number_of_values(cls):
    y = np.stack([signal(5000, seed) for seed in range(2)])
    forecaster = NeuralForecast([cls(h=H, max_steps=0, alias="forecast", **QUIET)], freq=1)
    forecaster.fit(long_frame(y=y))
    stream = Stream(forecaster, series=[0, 1])
    stream.extend(y[:, :-3])
    for values in y[:, -3:].T:
        stream.update(values)
    found = stream.forecast()["forecast"]
    np.testing.assert_allclose(found, forecaster.predict()["forecast"], atol=1e-4)


def test_a_wide_stream_equals_its_series_alone_and_goes_by_their_labels(forecaster):
    ids = [f"shop {number}" for number in range(2000)]
    values = pd.DataFrame({name: signal(30, seed) for seed, name in enumerate(ids)})
    values.iloc[:10, 1] = values.iloc[:, 2] = np.nan
    stream = Stream(forecaster, series=ids)
    stream.extend(values[:29].iloc[:, ::-1])
    found = stream.update(values.iloc[29].drop("shop 3").sort_values())
    values.iloc[29, 3] = np.nan
    forecast = stream.forecast()
    assert forecast.loc["shop 2"].isna().all(axis=None)
    for at in (0, 1, 3, 1999):
        alone = Stream(forecaster)
        np.testing.assert_allclose(
            run(alone, values[ids[at]]).iloc[-1], np.array(found)[:, at], atol=1e-4
        )
        np.testing.assert_allclose(alone.forecast(), forecast.loc[ids[at]], atol=1e-4)
    with pytest.raises(ValueError, match=r"labelled with the stream's series.*'shop x'"):
        stream.update(pd.Series({"shop x": 1.0}))
    with pytest.raises(ValueError, match="values for each of the 2,000 series"):
        stream.update(1.0)
    assert stream.forecast().equals(forecast)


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
    with pytest.raises(ValueError, match="pass a list as series="):
        Stream(case("TimePro").model)
    with pytest.raises(ValueError, match="pass series="):
        Stream(case("KOSS").model)


def test_the_state_of_another_series_is_refused(tmp_path):
    forecaster, path = fit(panel(), max_steps=0), tmp_path / "state.npz"
    Stream(forecaster, series="north").save(path)
    Stream(forecaster, series="north").restore(path)
    with pytest.raises(ValueError, match=r"another series: .*north.*south"):
        Stream(forecaster, series="south").restore(path)
