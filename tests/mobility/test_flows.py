import numpy as np
import polars as pl
import pytest
import shapely

import waylore as wl
from tests.maps import degrees
from tests.mobility.logs import go, log

A, B, FAR = (500, 500), (1500, 500), (5000, 500)
TRIPS = pl.concat(
    log(go(1800 * number, start, end), trip_id=number)
    for number, (start, end) in enumerate(
        [(A, B), (A, B), (A, B), (B, A), (A, (700, 500)), (B, FAR)]
    )
)


def square(west, east):
    return shapely.box(*degrees(west, 0), *degrees(east, 1000)).wkb


@pytest.fixture
def zones(tmp_path):
    shapes = [square(0, 1000), square(1000, 2000), square(2000, 3000)]
    table = pl.DataFrame({"side": ["in", "in", "out"], "ward": ["a", "b", "c"], "geometry": shapes})
    wl.write_table(table, tmp_path / "zones.gpkg")
    return tmp_path / "zones.gpkg"


def test_every_trip_is_counted_once(zones):
    table = wl.flows(TRIPS, zones)
    assert table.select("origin", "destination", "trips", "median_duration_s").rows() == [
        ("a", "b", 3, 100),
        ("a", "a", 1, 20),
        ("b", "a", 1, 100),
        ("b", None, 1, 350),
    ]
    line = shapely.get_coordinates(shapely.from_wkb(table["geometry"][0]))
    np.testing.assert_allclose(line.T, degrees([500, 1500], [500, 500]))


def test_totals_list_every_zone(zones):
    table = wl.flows(TRIPS, zones, totals=True).drop("geometry")
    assert table.rows() == [("a", 4, 2, 1), ("b", 2, 3, 0), ("c", 0, 0, 0)]
    joined = wl.flows(TRIPS, zones, zone_column="Side", totals=True).drop("geometry")
    assert joined.rows() == [("in", 6, 5, 5), ("out", 0, 0, 0)]


def test_groups_are_in_local_time(zones):
    table = wl.flows(TRIPS, zones, by="hour, day-type").filter(origin="a", destination="b")
    assert table.select("hour", "day_type", "trips").rows() == [
        (8, "weekday", 2),
        (9, "weekday", 1),
    ]


def test_the_smaller_of_two_zones_wins():
    zones = pl.DataFrame({"name": ["town", "a"], "geometry": [square(0, 9000), square(0, 1000)]})
    assert wl.flows(TRIPS, zones).row(0)[:3] == ("a", "town", 3)


def test_a_grid_cell_holds_its_points_and_keeps_its_name():
    cells = wl.flows(TRIPS, cell_m=100, totals=True)
    busiest = cells.sort("departures").row(-1, named=True)
    assert shapely.from_wkb(busiest["geometry"]).contains(shapely.Point(degrees(*A)))
    assert wl.flows(TRIPS.filter(trip_id=0), cell_m=100)["origin"].item() == busiest["zone"]


def test_mistakes_are_named(zones):
    for options, message in [
        ({"zone_column": "name"}, "no column 'name'; they have .*side, ward"),
        ({"cell_m": 100}, "not both"),
        ({"by": "driver"}, "these trips have none"),
    ]:
        with pytest.raises(wl.InputError, match=message):
            wl.flows(TRIPS, zones, **options)
    with pytest.raises(wl.InputError, match="No trip starts or ends in a zone"):
        wl.flows(TRIPS.with_columns(pl.col("lat") + 1), zones)


def test_flows_by_period_and_the_trips_outside_the_zones(zones, caplog):
    hours = 3 * 3600 * pl.col("trip_id")
    table = wl.flows(TRIPS.with_columns(pl.col("time") + hours), zones, by="hour,period")
    names = ["night"] * 7 + ["am_peak"] * 3 + ["midday"] * 6 + ["pm_peak"] * 3 + ["evening"] * 4
    assert table["period"].to_list() == [[*names, "night"][hour] for hour in table["hour"]]
    assert table["period"].n_unique() > 2
    assert "outside every zone in 1 of 6 trips" in caplog.text
