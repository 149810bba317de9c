import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from koss_plugins import prepare_frame


def frame(times, y, ids="a", **others):
    return pd.DataFrame({"unique_id": ids, "ds": times, "y": y, **others})


def as_pandas(result):
    return result.to_pandas() if isinstance(result, pl.DataFrame) else result


@pytest.fixture(params=["pandas", "polars"])
def prepare(request):
    def run(df, freq=1, **options):
        given = df.copy() if request.param == "pandas" else pl.from_pandas(df)
        result = prepare_frame(given, freq, **options)
        assert type(result) is type(given)
        assert given.equals(df if request.param == "pandas" else pl.from_pandas(df))
        return as_pandas(result)

    return run


MESSY = frame(
    [4, 1, 2, 3, 0],
    [40.0, np.nan, 2.0, 3.0, 5.0],
    ["b", "b", "007", "b", "007"],
    price=[np.nan, 1.5, np.nan, 2.5, 9.0],
    weather=["NA", None, "sun", "rain", "fog"],
)


def test_a_messy_frame_is_put_right(prepare):
    assert prepare(MESSY).fillna(-1).to_dict("list") == {
        "unique_id": ["007"] * 5 + ["b"] * 4,
        "ds": [0, 1, 2, 3, 4, 1, 2, 3, 4],
        "y": [5, -1, 2, -1, -1, -1, -1, 3, 40],
        "price": [9, 9, 9, 9, 9, 1.5, 1.5, 2.5, 2.5],
        "weather": ["fog", "fog", "sun", "sun", "sun", "", "", "rain", "NA"],
        "available_mask": [1, 0, 1, 0, 0, 0, 0, 1, 1],
        "price_missing": [0, 1, 1, 1, 1, 0, 1, 0, 1],
        "weather_missing": [0, 1, 0, 1, 1, 1, 1, 0, 0],
    }


def test_preparing_twice_changes_nothing(prepare):
    once = prepare(MESSY)
    pd.testing.assert_frame_equal(prepare(once), once)


def test_ends_can_be_left_apart(prepare):
    assert prepare(MESSY, align_ends=False).groupby("unique_id")["ds"].max().tolist() == [2, 4]


def test_an_existing_mask_and_weights_are_kept(prepare):
    df = frame([0, 1, 3], [1.0, np.inf, 3.0], available_mask=[1, 0, 1], sample_weight=[2, 3, 4])
    result = prepare(df)
    assert result["available_mask"].tolist() == [1, 0, 0, 1]
    assert result["sample_weight"].tolist() == [2, 3, 0, 4]
    assert result["y"].fillna(-1).tolist() == [1, -1, -1, 3]


def test_a_future_frame_gets_the_marks_but_no_mask(prepare):
    result = prepare(MESSY.drop(columns=["y", "weather"]))
    assert list(result) == ["unique_id", "ds", "price", "price_missing"]


def test_other_column_names_and_numbers_as_text(prepare):
    df = pd.DataFrame({"shop": 7, "day": [1, 2, 4], "sales": ["1.5", " ", " 3"]})
    result = prepare(df, id_col="shop", time_col="day", target_col="sales")
    assert result["sales"].fillna(-1).tolist() == [1.5, -1, -1, 3]
    assert result["available_mask"].tolist() == [1, 0, 0, 1]


@pytest.mark.parametrize(
    ("start", "zone", "freq", "polars_freq"),
    [
        ("2024-03-01 09:00", None, "D", "1d"),
        ("2024-03-01 00:30", None, "h", "1h"),
        ("2024-03-01 00:05", "Asia/Kolkata", "15min", "15m"),
        ("2024-03-20", "Europe/Berlin", "D", "1d"),
        ("2024-10-26 20:00", "Europe/Berlin", "h", "1h"),
        ("2023-04-30", None, "ME", "1mo"),
        ("2023-02-01", None, "MS", "1mo"),
        ("2023-01-03", None, "2W-TUE", "2w"),
        ("2023-03-31", None, "QE", "1q"),
        ("2020-06-30", None, "QE", "1q"),
        ("2023-02-28", "Europe/Berlin", "YE-FEB", "1y"),
        ("2023-02-13 02:30", "Europe/Berlin", "D", "1d"),
        ("2023-01-06", None, "B", None),
        ("2024-01-05 14:00", "America/New_York", "bh", None),
        ("2024-01-15", None, "SMS", None),
        ("2024-01-10", None, pd.offsets.CDay(holidays=["2024-01-15"], weekmask="Mon Wed"), None),
    ],
)
def test_every_calendar_keeps_every_value(start, zone, freq, polars_freq):
    whole = frame(pd.date_range(start, periods=40, freq=freq, tz=zone), np.arange(40.0))
    gappy = whole.drop(index=[3, 4, 20])
    results = [prepare_frame(gappy, freq)]
    if polars_freq:
        results.append(prepare_frame(pl.from_pandas(gappy), polars_freq).to_pandas())
    for result in results:
        assert result["ds"].tolist() == whole["ds"].tolist()
        assert result.query("available_mask == 1")["y"].tolist() == gappy["y"].tolist()


@pytest.mark.parametrize(
    "times",
    [
        ["2024-02-01", "2024-02-03"],
        ["2024/2/1 0:00", "2024/2/3 0:00"],
        [pd.Timestamp("2024-02-01").date(), pd.Timestamp("2024-02-03").date()],
    ],
)
def test_times_as_people_save_them(times):
    expected = pd.date_range("2024-02-01", periods=3).tolist()
    assert prepare_frame(frame(times, [1, 2]), "D")["ds"].tolist() == expected
    polars = pl.DataFrame({"unique_id": "a", "ds": times, "y": [1, 2]})
    assert prepare_frame(polars, "1d").to_pandas()["ds"].tolist() == expected


def test_an_index_and_nullable_and_categorical_columns():
    df = MESSY.astype({"unique_id": "category", "y": "Int64", "price": "Float64"})
    result = prepare_frame(df.astype({"weather": "category"}).set_index(["unique_id", "ds"]), 1)
    assert result.fillna({"y": -1}).to_dict("list") == prepare_frame(MESSY, 1).fillna(-1).to_dict(
        "list"
    )


def test_series_on_different_grids(prepare):
    df = frame([0, 14, 3, 10], [1, 2, 3, 4], ["a", "a", "b", "b"])
    assert prepare(df, 7, align_ends=False)["ds"].tolist() == [0, 7, 14, 3, 10]
    with pytest.raises(ValueError, match=r"series 'b' at 3: .*align_ends=False"):
        prepare(df, 7)


@pytest.mark.parametrize(
    ("df", "freq", "message"),
    [
        (frame([1, 2, 2], 1.0, "a$b"), 1, r"series 'a\$b' at 2: the time is repeated"),
        (frame([1, 2], [1, -np.inf], 5), 1, "series 5 at 2: 'y' holds inf"),
        (frame([0, 2, 5], 1.0), 2, "series 'a' at 5: the time is not on the grid"),
        (frame([1, 2], ["1", "1,5"]), 1, "series 'a' at 2: 'y' holds '1,5', not a number"),
        (frame(["01/02/2024"], 1.0), "1d", "at 01/02/2024: .* could be misread"),
        (frame([1, 2], 1.0, ["a", None]), 1, "at 2: 'unique_id' is missing"),
        (frame([1, 2], 1.0, available_mask=[1, 2]), 1, "at 2: 'available_mask' must be 0 or 1"),
        (frame([1, 2, 10**10], 1.0), 1, "at 10000000000: filling up to here takes"),
        (frame([1, 2], np.nan), 1, "column 'y' holds no value"),
        (frame([1], 1.0).drop(columns="ds"), 1, r"lacks \['ds'\]"),
        (frame([1], 1.0)[:0], 1, "no rows"),
        (frame([1], 1.0), "D", "integer"),
    ],
)
def test_what_cant_be_put_right_is_named(prepare, df, freq, message):
    with pytest.raises(ValueError, match=message):
        prepare(df, freq)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(-9, 9)), min_size=1, unique=True))
def test_the_observed_rows_are_the_given_ones(keys):
    df = frame([3 * t for _, t in keys], np.arange(len(keys), dtype=float), [i for i, _ in keys])
    result = prepare_frame(df, 3)
    observed = result.query("available_mask == 1")[list(df)]
    assert sorted(observed.to_numpy().tolist()) == sorted(df.to_numpy().tolist())
    assert (result.groupby("unique_id")["ds"].diff().dropna() == 3).all()
    assert result.groupby("unique_id")["ds"].max().nunique() == 1


def test_a_target_can_be_filled_for_models_that_cant_take_nan(prepare):
    df = frame([0, 1, 3, 4], [np.nan, 1.0, 3.0, 4.0], available_mask=[1, 1, 1, 0])
    repeated, zeros = (prepare(df, fill={"y": rule}) for rule in ("previous", 0))
    assert repeated["y"].tolist() == [1, 1, 1, 3, 3]
    assert repeated["available_mask"].tolist() == [0, 1, 0, 1, 0]
    assert zeros["y"].tolist() == [0, 1, 0, 3, 0]
    assert zeros["available_mask"].tolist() == [1, 1, 1, 1, 0]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([None, 1, None, None], [0, 1, 0, 0]),
        ([0, 1, None, 1], [0, 1, 0, 1]),
        ([None, True, None, None], [0, 1, 0, 0]),
        (["", "TRUE", "false", " "], [0, 1, 0, 0]),
        ([None, "Easter", None, None], ["", "Easter", "", ""]),
        (["sun", "rain", None, "sun"], ["sun", "rain", "rain", "sun"]),
        ([None, None, 5.0, 6.0], [0, 0, 5, 6]),
        ([" 1.5", "", "2.5", "N/A"], [1.5, 1.5, 2.5, 2.5]),
        (["007", "12", "12", "007"], ["007", "12", "12", "007"]),
        (["1", "2", "x", "2"], ["1", "2", "x", "2"]),
        ([None] * 4, [0] * 4),
    ],
    ids=str,
)
def test_blanks_are_read_as_they_were_meant(prepare, given, expected):
    assert prepare(frame(range(4), 1.0, x=given))["x"].tolist() == expected


def test_no_value_comes_from_another_series(prepare):
    df = frame([0, 1] * 3, 1.0, list("aabbcc"), price=[9, 9, None, None, None, 2])
    result = prepare(df)
    assert result["price"].tolist() == [9, 9, 0, 0, 0, 2]
    assert result["price_missing"].tolist() == [0, 0, 1, 1, 1, 0]


def test_an_ambiguous_column_is_named_and_then_filled_as_told(prepare):
    df = frame(range(5), 1.0, rebate=[None, 0.2, None, None, None])
    with pytest.raises(ValueError, match=r"'rebate' is mostly blank.* fill=\{'rebate': 0\}"):
        prepare(df)
    assert prepare(df, fill={"rebate": 0})["rebate"].tolist() == [0, 0.2, 0, 0, 0]
    assert prepare(df, fill={"rebate": "previous"})["rebate"].tolist() == [0, 0.2, 0.2, 0.2, 0.2]
    with pytest.raises(ValueError, match=r"fill names \['rebates'\]"):
        prepare(df, fill={"rebates": 0})


def test_columns_that_no_model_reads_stop_nothing(prepare):
    seen = pd.to_datetime([None, "2024-01-01", "2024-01-02"])
    result = prepare(frame([0, 1, 3], 1.0, seen=seen, ratio=[1, np.inf, 2], tags=[[1], [], [2]]))
    assert result["seen"].isna().tolist() == [True, False, False, False]
    assert result["ratio"].tolist() == [1, np.inf, np.inf, 2]


def test_a_nullable_mask_is_0_where_it_is_blank(prepare):
    df = frame(range(3), 1.0, available_mask=pd.array([True, None, True]))
    assert prepare(df)["available_mask"].tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("start", "zone", "freq", "polars_freq"),
    [
        ("2024-10-26", "Europe/Berlin", "h", "1h"),
        ("2024-03-25", "Europe/Berlin", "D", "1d"),
        ("2024-01-01", "Asia/Tokyo", "D", "1d"),
        ("2020-01-01", "America/New_York", "MS", "1mo"),
    ],
)
def test_text_with_offsets_keeps_instants_or_else_local_dates(start, zone, freq, polars_freq):
    times = pd.date_range(start, periods=72, freq=freq, tz=zone)
    expected = times if freq == "h" else times.tz_localize(None)
    df = frame(times.astype(str), 1.0).drop(index=5)
    for result in (prepare_frame(df, freq), prepare_frame(pl.from_pandas(df), polars_freq)):
        assert as_pandas(result)["ds"].tolist() == expected.tolist()


def test_a_time_of_day_that_a_clock_change_skips_is_moved_on():
    clock = pd.date_range("2023-03-24 02:30", periods=5)
    times = clock.tz_localize("Europe/Berlin", nonexistent=pd.Timedelta("1h"))
    for kept in (times, times.delete(2)):
        assert prepare_frame(frame(kept, 1.0), "D")["ds"].tolist() == times.tolist()


@pytest.mark.parametrize("typed", ["2204-01-06", "2042-01-06", "2004-01-06"])
def test_a_mistyped_year_is_refused(typed):
    df = pd.concat([frame(pd.date_range("2024", periods=365), 1.0, name) for name in "ab"])
    df.iloc[370, 1] = pd.Timestamp(typed)
    for typo, freq in ((df, "D"), (pl.from_pandas(df), "1d")):
        with pytest.raises(ValueError, match=f"series 'b' at {typed}.* as if mistyped"):
            prepare_frame(typo, freq)


def test_a_long_pause_in_all_series_is_no_mistake():
    times = pd.date_range("2010", periods=60).append(pd.date_range("2024", periods=60))
    assert prepare_frame(frame(times, 1.0), "D")["available_mask"].sum() == 120
