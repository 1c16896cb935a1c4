"""Speeds on a grid of streets 200 m apart, whose mapped speed is 30 km/h."""

from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import polars as pl
import pyogrio
import pytest
from polars.testing import assert_frame_equal

import waylore as wl
from tests.drives import drive, read_town
from tests.journeys import START, as_trips
from tests.maps import Map, grid
from waylore._io import spill
from waylore.batch import partitions
from waylore.cli import main
from waylore.mobility import traversals
from waylore.mobility.periods import Grouping, Period
from waylore.mobility.speed_changes import compare
from waylore.mobility.speeds import Cells

MONDAY = datetime(2024, 3, 4, tzinfo=UTC).timestamp() - START


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    return read_town(tmp_path_factory.mktemp("town"), grid(9, 3, 200))


def east(kmh=36, day=0, hour=8, every_s=5, ends=(50, 1550)):
    """Along Street 1. By default the six middle blocks are driven whole."""
    start_s = MONDAY + 3600 * (24 * day + hour)
    return drive(*((x, 200) for x in ends), speed_mps=kmh / 3.6, every_s=every_s, start_s=start_s)


def halting(track, seconds, at_m=700, silent=False):
    at = np.searchsorted(track[:, 0], at_m)
    waits = np.array([seconds]) if silent else np.arange(5, seconds + 1, 5)
    wait, step = track[at] + np.outer(waits, [0, 0, 1]), [0, 0, seconds]
    return np.vstack([track[: at + 1], wait[: 0 if silent else None], track[at + 1 :] + step])


def test_a_row_has_the_road_its_speeds_and_its_delay(town):
    trips = as_trips([east(36, hour=3)] * 10 + [east(18), east(18), east(9), east(36, hour=9)])
    table = wl.speeds(trips, town, min_traversals=3)
    assert table["hour"].to_list() == [3, 8] * 6
    assert table.select("name", "road_class").unique().rows() == [("Street 1", "local")]
    expected = {"length_m": 200, "traversals": 3, "speed_kmh": 13.5, "speed_kmh_p15": 11.7}
    expected |= {"speed_kmh_p85": 18, "free_flow_kmh": 36, "travel_time_s": 53.3, "delay_s": 33.3}
    for row in table.filter(hour=8).select(*expected).to_dicts():
        assert row == pytest.approx(expected, rel=0.01)
    every = wl.match(trips, town).speed_table()
    assert_frame_equal(every.filter(pl.col("hour") < 9), table)
    assert every.filter(hour=9)["traversals"].to_list() == [1] * 6


def test_a_fleets_row_needs_three_passes(town):
    trips = as_trips([east(every_s=30)] * 98 + [east(hour=9)] * 2)
    assert set(wl.speeds(trips, town)["hour"]) == {8}


def test_a_road_with_few_passes_has_the_maps_free_flow_speed(town):
    table = wl.speeds(as_trips([east(18)] * 3), town)
    assert table.select("free_flow_kmh", "free_flow_observed").unique().rows() == [(30, False)]


@pytest.mark.parametrize(
    "odd",
    [
        east(170),
        halting(east(), 600),
        halting(east(), 600, silent=True),
        halting(east(), 90),
        halting(east(ends=(190, 1550)), 40, at_m=0),
    ],
    ids=["impossible", "parked", "switched off", "at the kerb", "boarding"],
)
def test_what_is_not_traffic_changes_no_speed(odd, town):
    table = wl.speeds(as_trips([east()] * 3 + [odd]), town)
    assert table["speed_kmh"].to_list() == pytest.approx([36] * 6, rel=0.01)
    assert table["traversals"].min() == 3


def test_a_queue_and_a_crawl_are_traffic(town):
    queue = wl.speeds(as_trips([east(), halting(east(), 30), halting(east(), 90)]), town)
    assert queue["travel_time_s"].max() == pytest.approx(60, rel=0.01)
    crawl = wl.speeds(as_trips([east(3, every_s=20)] * 3), town, by="all")
    assert crawl["speed_kmh"].to_list() == pytest.approx([3] * 6, rel=0.01)


def test_an_unsure_traversal_is_left_out(town):
    matched = wl.match(as_trips([east(), east(18)]), town)
    unsure = replace(matched, traversal_confidence=np.repeat([0.9, 0.5], matched.routes.counts))
    assert unsure.speed_table()["speed_kmh"].to_list() == pytest.approx([36] * 6, rel=0.01)


def test_the_maps_limits_make_no_speed_that_the_fixes_do_not_show(tmp_path):
    road = Map()
    for start, limit in zip(range(0, 2000, 400), [50, 50, 120, 50, 50], strict=True):
        road.road([(start, 200), (start + 400, 200)], highway="primary", maxspeed=str(limit))
    trips = as_trips([east(90, every_s=40, ends=(50, 1950))] * 3)
    assert wl.speeds(trips, read_town(tmp_path, road))["speed_kmh"].max() == pytest.approx(120)


@pytest.mark.parametrize("seed", range(5))
def test_erratic_clocks_give_possible_speeds_whatever_the_other_trips(seed, town):
    random, tracks = np.random.default_rng(seed), [east() for _ in range(20)]
    for track in tracks:
        track[:, 2] = np.cumsum(random.lognormal(1.3, 1.3, len(track)).round())
    matched = wl.match(as_trips(tracks), town)
    assert 0 < matched.speed_table()["speed_kmh_p85"].max() <= 1.2 * 30 + 50.01
    alone = [traversals.traversal_columns(matched.take([trip])) for trip in range(20)]
    assert_frame_equal(pl.concat(alone), traversals.traversal_columns(matched), check_exact=True)


def test_percentiles_are_numpys():
    random = np.random.default_rng(0)
    keys, values = random.integers(0, 40, 300) << 30, random.uniform(0.1, 190, 300)
    expected = [np.percentile(values[keys == key], 85) for key in np.unique(keys)]
    assert Cells.of(keys, values).percentile(85) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("text", "held"),
    [
        ("mon-fri 07:00-09:30", [0]),
        ("Weekends", [2, 3]),
        ("Sunday to Monday", [0, 1, 3]),
        ("23-1", [2, 3]),
        ("weekdays am_peak", [0, 1]),
        ("2024-02..2024-03 night", [2, 3]),
        ("2024-02,2024-04", []),
        ("7 \u2013 8, 9:30-24", [0, 1, 2]),
        ("2024-03-05..2024-03-09", [2]),
        ("2024-03-04,2024-03-10 0-9", [0, 3]),
    ],
)
def test_periods_are_read_as_typed(text, held):
    moments = ["2024-03-04T07:00", "2024-03-04T09:30", "2024-03-09T23:59", "2024-03-10T00:00"]
    minute = np.array(moments, "datetime64[m]").astype(int)
    assert np.flatnonzero(Period.parse(text, "when").holds(minute)).tolist() == held


def test_groups_are_local_and_a_layer_has_one_row_for_each_line(town, tmp_path):
    # In Tokyo, these are Monday at 08:00 and Saturday at 05:00.
    tracks = [east(18, hour=-1), east(36, day=4, hour=20)] * 3
    matched = wl.match(replace(as_trips(tracks), timezone="Asia/Tokyo"), town)

    def groups(*columns, **options):
        return wl.speeds(matched, **options).select(columns).unique(maintain_order=True).rows()

    assert groups("day_type", "hour", by="day-type,hour") == [("weekday", 8), ("weekend", 5)]
    assert groups("weekday", "period", by=["weekday", "period"])[0] == ("mon", "am_peak")
    assert groups("period", period={"rush": "7-9", "rest": "0-24"}) == [("rush",), ("rest",)]
    assert groups("traversals", by="all", when="sat") == [(3,)]
    wl.speeds(matched, output=tmp_path / "speeds.gpkg")
    layer = pyogrio.read_dataframe(tmp_path / "speeds.gpkg")
    assert len(layer) == layer["segment_id"].nunique() == 6
    speeds = layer[["speed_kmh", "speed_kmh_05", "speed_kmh_08"]].to_numpy()
    np.testing.assert_allclose(speeds, [[24, 36, 18]] * 6, rtol=0.01)
    assert "hour" in wl.speeds(matched, output=tmp_path / "long.gpkg", wide=False)


def test_each_trip_keeps_its_own_clock_through_a_change_of_clocks(town):
    # Lisbon's clocks went forward at 01:00 UTC on 31 March, as both trips were halfway.
    tracks = [east(day=27, hour=1 - 70 / 3600)] * 2
    trips = replace(as_trips(tracks), zones=pl.Series(["Europe/Lisbon", "Pacific/Honolulu"]))
    table = wl.speeds(trips, town, by="weekday,hour").select("weekday", "hour").unique()
    assert sorted(table.rows()) == [("sat", 14), ("sat", 15), ("sun", 0), ("sun", 2)]


WEEKS = {"before": "2024-03-04..2024-03-10", "after": "2024-03-11..2024-03-17"}


@pytest.fixture(scope="module")
def fortnight(town):
    """A quarter slower in the second week."""
    random, days = np.random.default_rng(0), np.repeat(np.arange(14), 4)
    tracks = [east(random.normal(36 - 9 * (day > 6), 1), day) for day in days]
    return wl.match(as_trips(tracks, driver=list("abcd") * 14), town)


def test_a_change_is_found_with_its_interval(fortnight):
    for table in (wl.speeds(fortnight, **WEEKS), wl.speeds(fortnight, street="street 1", **WEEKS)):
        assert set(table["change"]) == {"slower"}
        assert table["change_pct_low"].max() < -25 < table["change_pct_high"].min() < -20
        assert (table["p_value"] <= table["q_value"]).all()
    one_day = wl.speeds(fortnight, before="2024-03-04", after="2024-03-11")
    assert one_day.select("change", "p_value").unique().rows() == [("untested", None)]


@pytest.mark.parametrize(("drivers", "change"), [("aa", "slower"), ("ab", "untested")])
def test_a_change_of_the_only_driver_is_no_change_of_the_road(drivers, change, fortnight):
    table = fortnight.trips.table.with_columns(driver=np.repeat(list(drivers), 28))
    matched = replace(fortnight, trips=replace(fortnight.trips, table=table))
    assert set(wl.speeds(matched, **WEEKS)["change"]) == {change}


@pytest.mark.parametrize("shared", ["day", "driver", None])
def test_days_and_drivers_alone_make_few_changes(shared):
    random, roads, passes = np.random.default_rng(0), 600, 80
    road = np.repeat(np.arange(roads), passes)
    day = random.integers(0, 12, len(road))
    driver = random.integers(0, 6, len(road)) + 6 * (day % 2)
    cluster = {"day": day, "driver": driver, None: 0}[shared]
    effect = random.normal(0, 0.2, (roads, 12))[road, cluster] + random.normal(0, 0.1, len(road))
    columns = {"segment": road, "minute": 1440 * day, "driver": driver, "metres": 100.0}
    batch = pl.DataFrame(columns | {"seconds": 10 * np.exp(effect)})
    periods = [Period([(day, day) for day in range(odd, 12, 2)], [], []) for odd in (0, 1)]
    changes = compare(batch, Grouping([], {}, None), periods, 3)["change"]
    assert 0.005 < changes.is_in(["faster", "slower"]).mean() < 0.07


def test_a_street_has_a_time_and_a_spread_in_each_direction(town):
    tracks = [east(36)] * 16 + [east(18)] * 4 + [east(36, ends=(1550, 50))] * 3
    matched = wl.match(as_trips(tracks), town)
    table = wl.speeds(matched, street="STREET 1").sort("direction")
    assert table.select("direction", "from_street", "to_street", "trips").rows() == [
        ("east", "Avenue 1", "Avenue 7", 20),
        ("west", "Avenue 7", "Avenue 1", 3),
    ]
    expected = {"length_m": 1200, "free_flow_s": 120, "travel_time_s": 144}
    expected |= {"travel_time_s_p50": 120, "travel_time_s_p95": 240, "planning_time_index": 2}
    assert table.select(*expected).row(0, named=True) == pytest.approx(expected, rel=0.01)
    assert table["travel_time_s_p95"][1] is None
    part = wl.speeds(matched, street="Street 1", between=["avenue 4", "Avenue 2"])
    assert part["length_m"].to_list() == pytest.approx([400, 400], rel=0.01)


def test_turning_off_a_street_does_not_slow_it(town):
    turning = drive((50, 200), (800, 200), (800, 390), every_s=5)
    turning[:, 2] += 30 * (turning[:, 0] > 760)
    table = wl.speeds(as_trips([east(), turning, turning]), town, street="Street 1")
    assert table.select("trips", "through_trips").rows() == [(3, 1)]
    assert table["travel_time_s"][0] == pytest.approx(120, rel=0.01)


def test_a_street_goes_on_across_a_square_of_another_name(tmp_path):
    road = Map()
    stretches = [(0, "Ramp"), (100, "Rua São João"), (700, "Square"), (800, "Rua São João")]
    for (start, name), end in zip(stretches, [100, 700, 800, 1500], strict=True):
        road.road([(start, 200), (end, 200)], name=name)
    road.road([(1500, 200), (1600, 200)])
    table = wl.speeds(as_trips([east()] * 3), read_town(tmp_path, road), street="rua sao joao")
    assert table["travel_time_s"].to_list() == pytest.approx([140], rel=0.01)


def test_osrm_gets_each_pair_of_nodes_in_the_direction_driven(tmp_path):
    road = Map()
    for points in ([0, 100], [100, 500, 900, 1500], [1500, 1600]):
        road.road([(x, 200) for x in points])
    road.road([(1500, 200), (1500, 400)], oneway="yes", maxspeed="50")
    road.road([(1500, 9000), (1600, 9000)])
    trips = as_trips([east(18, ends=(1550, 50))] * 3)
    table = wl.speeds(trips, read_town(tmp_path, road), osrm=True, output=tmp_path / "osrm.csv")
    observed = table.filter("observed").select("from_node", "to_node", "speed_kmh")
    assert observed.rows() == [(3, 2, 18), (4, 3, 18), (5, 4, 18)]
    lines = (tmp_path / "osrm.csv").read_text().splitlines()
    assert (lines[0], len(lines)) == ("1,2,18.0", 11)
    assert [line for line in lines if "7" in line] == ["5,7,30.0"]  # slowed as its class is


def test_predicted_speeds_can_be_put_on_a_map(town, tmp_path, capsys):
    fixes = wl.match(as_trips([east()] * 3), town).fix_table()
    fixes.select("trip_id", "time", "lon", "lat").write_csv(tmp_path / "trips.csv")
    words = ["speeds", tmp_path / "trips.csv", "--map", town.source.path, "--osrm"]
    with pytest.raises(SystemExit, match="0"):
        main([*map(str, words), "-o", str(tmp_path / "out.gpkg")])
    assert capsys.readouterr().out.startswith("84 rows (78 predicted, 93%)")
    layer = pyogrio.read_dataframe(tmp_path / "out.gpkg")
    assert set(layer[layer["observed"]]["name"]) == {"Street 1"}
    assert {"Street 0", "Avenue 4"} <= set(layer[~layer["observed"]]["name"])
    starts = {(row.from_node, row.geometry.coords[0]) for row in layer.itertuples()}
    assert starts == {(row.to_node, row.geometry.coords[-1]) for row in layer.itertuples()}
    assert len(starts) == 27
    assert all(line.coords[0] < line.coords[-1] for line in layer[layer["observed"]].geometry)


@pytest.mark.parametrize("options", [{"wide": True}, WEEKS, {"street": "Street 1"}, {"osrm": True}])
def test_partitions_and_spilling_change_nothing(options, fortnight, tmp_path, monkeypatch):
    whole = wl.speeds(fortnight, **options)
    monkeypatch.setattr(partitions, "PARTITION_FIXES", 500)
    monkeypatch.setattr(traversals, "_BATCH_TRAVERSALS", 100)
    monkeypatch.setattr(spill, "MAX_IN_MEMORY", 150)
    parts = wl.speeds(fortnight.trips, fortnight.city, output=tmp_path / "out.csv", **options)
    assert len(whole)
    assert_frame_equal(parts, whole)


@pytest.mark.parametrize("options", [{}, {"wide": True}, WEEKS, {"osrm": True}])
def test_too_few_passes_give_an_empty_table_and_the_reason(options, fortnight, caplog):
    assert wl.speeds(fortnight, min_traversals=99, **options).is_empty()
    assert "min_traversals" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "month"}, "not 'month'"),
        ({"when": "4/3/2024"}, "Cannot read '4/3/2024'"),
        ({"when": "2024-13"}, "Cannot read '2024-13'"),
        ({"when": "evening", "period": "evening=17-20"}, "Cannot read 'evening'"),
        ({"when": "7-25"}, "Cannot read '7-25'"),
        ({"when": "2024-03-09..2024-03-01"}, "Cannot read"),
        ({"before": "mon"}, "needs both"),
        ({"before": "2023-03-04", "after": "mon"}, "from 2024-03-04 to 2024-03-17"),
        ({"before": "mon", "after": "weekdays"}, "nothing to compare"),
        ({"street": "Stret 1"}, "Did you mean 'Street 1'"),
        ({"street": "Street 2"}, "No stretch"),
        ({"street": "Street 1", "between": "Avenue 1"}, "two cross streets"),
        ({"osrm": True, "by": "hour"}, "one speed for each road"),
        ({"cluster": "tcp://127.0.0.1:1"}, "needs an `output=`"),
    ],
)
def test_a_mistake_is_named(options, message, fortnight):
    with pytest.raises(wl.InputError, match=message):
        wl.speeds(fortnight, **options)


def test_the_command_takes_the_same_options(fortnight, tmp_path):
    fortnight.fix_table().select("trip_id", "time", "lon", "lat").write_csv(tmp_path / "trips.csv")
    words = ["speeds", tmp_path / "trips.csv", "--map", fortnight.city.source.path]
    words += ["--street", "Street 1", "--period", "work=mon-fri", "--period", "rest=weekend"]
    with pytest.raises(SystemExit, match="0"):
        main([*map(str, words), "--no-wide", "-o", str(tmp_path / "out.geojson")])
    layer = pyogrio.read_dataframe(tmp_path / "out.geojson")
    assert dict(zip(layer["period"], layer["trips"], strict=True)) == {"work": 40, "rest": 16}


@pytest.mark.parametrize("shape", [{}, {"by": "hour", "wide": True}])
def test_notes_count_the_changes_and_explain_missing_percentiles(shape, fortnight, caplog):
    caplog.set_level("INFO", "waylore")
    wl.speeds(fortnight, **WEEKS, **shape)
    assert "6 rows tested: 6 slower and 0 faster" in caplog.text
    wl.speeds(fortnight, street="Street 1", **shape)
    assert "No percentiles" not in caplog.text
    wl.speeds(fortnight, street="Street 1", when="mon", **shape)
    assert "No percentiles or reliability in 1 of 1 row" in caplog.text
