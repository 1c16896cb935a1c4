from datetime import timedelta

import numpy as np
import polars as pl
import pytest

import waylore as wl
from tests.drives import read_town
from tests.mobility.logs import go, log, round_trip, wait
from waylore._core.geometry import distance_m

TIMES = [f"{state}_s" for state in ("driving", "idle", "vacant", "parked", "unrecorded")]


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    return read_town(tmp_path_factory.mktemp("town"))


def shift():
    """A fare of 2 km with a wait of 3 minutes, 1 km vacant, an hour parked, and a fare of 1 km."""
    fare = go(0, (0, 0), (1000, 0)), wait((1000, 0), 100, 280), go(280, (1000, 0), (2000, 0))
    vacant = go(400, (2200, 0), (3000, 0)), wait((3000, 0), 480, 4080)
    return [log(*fare), log(*vacant), log(go(4080, (3000, 0), (3000, 1000)))]


@pytest.mark.parametrize(
    "marks", [{"occupied": [1, 0, 1]}, {"trip_id": ["a", None, "b"]}], ids=["meter", "ids"]
)
def test_vacant_fixes_count(marks, town):
    [(name, values)] = marks.items()
    frame = pl.concat(
        (
            part.with_columns(cab=7, **{name: pl.lit(one)})
            for part, one in zip(shift(), values, strict=True)
        ),
        how="vertical_relaxed",
    )
    for city in (None, town):
        [day] = wl.summary(wl.read_trips(frame), city).to_dicts()
        assert (day["driver"], str(day["day"]), day["trips"]) == (7, "2026-03-02", 2)
        assert [day[name] for name in TIMES] == [300, 180, 100, 3600, 0]
        metres = [day[name] for name in ("distance_m", "trip_m", "vacant_m")]
        assert metres == pytest.approx([4000, 3000, 1000], rel=0.01)


def test_distance_follows_roads_and_goes_on_off_the_map(town):
    corner = go(0, (0, 0), (1000, 0), (1000, 1000), every_s=200)
    frame = log(corner, go(300, (1000, 2000), (1000, 6000)))
    assert wl.summary(frame)["distance_m"].item() == pytest.approx(6414, rel=0.01)
    assert wl.summary(frame, town)["distance_m"].item() == pytest.approx(7000, rel=0.01)


@pytest.mark.parametrize("seed", range(5))
def test_distance_is_never_below_the_straight_lines(seed, town):
    random = np.random.default_rng(seed)
    rows = go(0, *random.uniform(-500, 3000, (6, 2)), every_s=random.choice([1, 10, 60]))
    rows[:, :2] += random.normal(0, 4, (len(rows), 2))
    frame = log(rows)
    lon, lat = frame["lon"].to_numpy(), frame["lat"].to_numpy()
    straight_m = distance_m(lon[:-1], lat[:-1], lon[1:], lat[1:]).sum()
    assert wl.summary(frame, town)["distance_m"].item() >= straight_m - 1e-6


def test_outliers_and_parked_drift_are_not_distance():
    frame = round_trip(van="a")
    noise = np.random.default_rng(0).normal(0, 1e-4, len(frame))
    frame = frame.with_columns(pl.col("lat") + noise)
    frame[185, "lat"] += 0.5
    [day] = wl.summary(frame).to_dicts()
    assert 4000 < day["distance_m"] < 4300
    assert day["drift_m"] > 3000
    [parked] = wl.summary(frame.head(170)).to_dicts()
    assert (parked["parked_s"], parked["idle_s"]) == (3380, 0)


def test_days_are_local_and_add_up_when_the_clocks_change():
    first = round_trip(van="a").with_columns(pl.col("time") + 26 * 86_400)  # Saturday 28 March
    days = [first.with_columns(pl.col("time") + n * 86_400) for n in range(3)]
    table = wl.summary(pl.concat(days))
    assert table["trips"].to_list() == [2, 2, 2]
    assert table.select(pl.sum_horizontal(TIMES)).to_series()[:2].to_list() == [57_600, 82_800]
    weeks = wl.summary(pl.concat(days), by="week").select(pl.col("week").cast(str), "trips")
    assert weeks.rows() == [("2026-03-23", 4), ("2026-03-30", 2)]
    whole = wl.summary(pl.concat(days), by=())
    assert whole["distance_m"].item() == pytest.approx(table["distance_m"].sum())


def test_each_driver_has_the_days_of_their_own_zone():
    abroad = round_trip(van="b").with_columns(pl.col("lon") - 130)
    fleet = pl.concat([round_trip(van="a"), abroad]).with_columns(pl.col("time") - 3600)
    days = ["2026-03-02", "2026-03-01"]
    assert wl.summary(fleet).filter(pl.col("trips") > 0)["day"].cast(str).to_list() == days
    assert wl.flows(fleet, by="driver,day").sort("driver")["day"].cast(str)[::2].to_list() == days


@pytest.mark.parametrize("ids", [{}, {"trip_id": 1}])
def test_a_long_silence_that_ends_elsewhere_is_unrecorded(ids):
    table = wl.summary(log(go(0, (0, 0), (1000, 0)), go(7300, (4000, 0), (5000, 0)), **ids))
    assert table.select("unrecorded_s", pl.col("unrecorded_m").round()).row(0) == (7200, 3000)


def test_an_unknown_group_is_named():
    with pytest.raises(wl.InputError, match="driver, day, week, month; not 'van'"):
        wl.summary(round_trip(), by="van,day")


def test_a_day_sheet_has_the_local_clock():
    frame = pl.concat(part.with_columns(trip_id=n) for n, part in enumerate(shift()))
    frame = frame.with_columns(
        pl.col("lon") - frame["lon"][0] + 139.7, pl.col("lat") - frame["lat"][0] + 35.7
    )
    [day] = wl.summary(frame).to_dicts()
    for name in ("first_departure", "last_arrival"):
        assert day[f"local_{name}"] == f"{day[name] + timedelta(hours=9):%F %T}"


def test_a_summary_by_vehicle_is_pointed_to_driver():
    with pytest.raises(wl.InputError, match="A vehicle is the driver"):
        wl.summary(shift()[0], by="vehicle,day")


def test_a_day_without_a_trip_has_no_clock_times():
    frame = log(go(0, (0, 0), (2000, 0)), wait((2000, 0), 200, 90_000), cab=1)
    table = wl.summary(frame)
    assert table["trips"].to_list() == [1, 0]
    assert table["local_last_arrival"].is_null().to_list() == [False, True]
