import numpy as np
import polars as pl
import pytest

from waylore import InputError, read_trips
from waylore._core import ragged


@pytest.fixture(scope="module")
def log(simulation):
    """A small fleet, few of whose trips are under way at once."""
    trips = simulation.trips
    rows = trips.table[ragged.owners(trips.offsets)].select(Badge="driver")
    speed = np.random.default_rng(0).integers(50, size=len(rows))
    return rows.with_columns(speed=speed, time=trips.time, lon=trips.lon, lat=trips.lat).sort(
        "time"
    )


@pytest.mark.parametrize("order", ["time", "Badge"])
def test_a_fleet_under_an_unknown_header_is_not_read_as_one_vehicle(log, order):
    with pytest.raises(InputError, match='--column "driver=Badge"'):
        read_trips(log.sort(order, "time"))
    apart = read_trips(log, columns={"driver": "Badge"})
    assert len(apart) > 1.5 * len(read_trips(log, columns={"vehicle": ""}))


@pytest.mark.parametrize("wild", ["scattered", "at a mast"])
def test_one_vehicle_with_flagged_wild_fixes_is_read(log, wild):
    one, random = log.filter(Badge=log["Badge"][0]).drop("Badge"), np.random.default_rng(1)
    bad = random.random(len(one)) < 0.08
    lon = 25.0 + (wild == "scattered") * random.normal(0, 0.1, len(one))
    one = one.with_columns(
        lon=np.where(bad, lon, one["lon"]),
        lat=np.where(bad, 60.2, one["lat"]),
        source=pl.Series(np.where(bad, "network", "gps")),
    )
    assert len(read_trips(one)) > 20


def test_days_in_a_column_of_their_own_are_not_vehicles(log):
    one = log.filter(Badge=log["Badge"][0]).drop("Badge")
    when = pl.from_epoch(pl.col("time").cast(int)).dt
    days = one.with_columns(date=when.strftime("%F"), time=when.strftime("%T"), shift=when.day())
    assert len(read_trips(days)) == len(read_trips(one))
