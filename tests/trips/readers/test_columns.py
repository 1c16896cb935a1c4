import polars as pl
import pytest

from tests.trips.samples import START, assert_same, drive
from waylore.errors import InputError
from waylore.trips import read_trips

ONE = drive(30, trip_id=1)
PLANS = read_trips(
    pl.DataFrame(
        {
            "trip_id": [1, 1, 2, 2],
            "lon": [-8.61, -8.6, -8.62, -8.63],
            "lat": [41.1, 41.11, 41.12, 41.13],
            "departure": "2024-01-15 08:00",
        }
    )
)


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("lat, lon", pl.format("{}, {}", "lat", "lon")),
        ("LatLng", pl.format("({},{})", "lat", "lon")),
        ("Location (lon, lat)", pl.format("{} {}", "lon", "lat")),
        ("lat_lon", pl.format("{}; {}", "lat", "lon").str.replace_all(r"\.", ",")),
    ],
)
def test_both_coordinates_in_one_cell(save, name, cell):
    table = ONE.select("trip_id", "time", cell.alias(name))
    assert_same(read_trips(save(table.write_csv())), read_trips(ONE))


def test_a_cell_of_unknown_order_is_refused_with_the_fix(save):
    with pytest.raises(InputError, match="the same for lon_lat"):
        read_trips(save(f'time,location\n{START},"41.1, -8.61"\n'))


@pytest.mark.parametrize(
    "header",
    [
        "origin_lon,origin_lat,destination_lon,destination_lat,departure",
        "From Longitude,From Latitude,Dest Longitude,Dest Latitude,Time",
        "pickup_lng,pickup_lat,dropoff_lng,dropoff_lat,pickup_datetime",
        "lon_start,lat_start,lon_end,lat_end,start_time",
    ],
)
def test_a_row_for_each_origin_and_destination(save, header):
    rows = "-8.61,41.1,-8.6,41.11,2024-01-15 08:00\n-8.62,41.12,-8.63,41.13,2024-01-15 08:00\n"
    assert_same(read_trips(save(f"{header}\n{rows}")), PLANS)


def test_a_typed_route_keeps_its_id_and_may_have_a_cell_for_each_end(save):
    text = "id;origin (lat, lon);destination (lat, lon);date;departure\n"
    trips = read_trips(save(text + "007;41.1, -8.61;41.11, -8.6;2024-01-15;08:00\n"))
    assert (trips.ids.to_list(), trips.departure.tolist()) == (["007"], [START])
    assert (trips.lon.tolist(), trips.lat.tolist()) == ([-8.61, -8.6], [41.1, 41.11])


def test_a_trips_ends_beside_its_fixes_are_ignored():
    table = ONE.with_columns(start_lon=1.0, start_lat=1.0, end_lon=2.0, end_lat=2.0)
    assert_same(read_trips(table), read_trips(ONE))


@pytest.mark.parametrize(
    "times",
    [
        "dropoff_time,pickup_time",
        "tpep_dropoff_datetime,tpep_pickup_datetime",
        "Trip End Timestamp,Trip Start Timestamp",
    ],
)
def test_the_pickup_time_is_the_departure(save, times):
    when = "2024-01-15 08:20,2024-01-15 08:00"
    rows = f"-8.61,41.1,-8.6,41.11,{when}\n-8.62,41.12,-8.63,41.13,{when}\n"
    header = f"pickup_lon,pickup_lat,dropoff_lon,dropoff_lat,{times}"
    assert_same(read_trips(save(f"{header}\n{rows}")), PLANS)


@pytest.mark.parametrize(
    "units", ["deg,deg,deg,deg,local", "[°],[°],[°],[°],", "degrees_east,degrees_north,,,"]
)
def test_a_row_of_units_is_no_trip(save, units):
    rows = "-8.61,41.1,-8.6,41.11,2024-01-15 08:00\n-8.62,41.12,-8.63,41.13,2024-01-15 08:00\n"
    header = "from_lon,from_lat,to_lon,to_lat,departure"
    assert_same(read_trips(save(f"{header}\n{units}\n{rows}")), PLANS)
