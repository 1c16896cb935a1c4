"""The short way from a frame to one trip gives what the reader gives, or leaves it to that."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from waylore.trips import read_trips
from waylore.trips.clock import local_time, utc_offsets_s
from waylore.trips.plain import plain_trip

PORTO, SPRING_S = (-8.61, 41.15), 1_711_846_800  # the clocks go forward then


def as_text(form, zone):
    return lambda seconds: [f"{datetime.fromtimestamp(one, zone):{form}}" for one in seconds]


def as_datetimes(unit, zone):
    return lambda seconds: (
        pl.Series([round(1000 * one) for one in seconds])
        .cast(pl.Datetime("ms", zone))
        .dt.cast_time_unit(unit)
    )


TIMES = [
    list,
    as_text("%Y-%m-%dT%H:%M:%SZ", UTC),
    as_text("%Y-%m-%d %H:%M:%S", UTC),
    as_text("%Y-%m-%dT%H:%M", UTC),
    as_text("%Y-%m-%dT%H:%M:%S-03:30", UTC),
    as_datetimes("us", None),
    as_datetimes("ns", "Asia/Tokyo"),
]


def table(layout, seconds, write=list, step=0.001, **ids):
    lon, lat = np.add(PORTO, step * np.arange(len(seconds))[:, None]).T
    goal = {"destination_lon": -8.5, "destination_lat": 41.2}
    columns = {
        "fixes": {"lon": lon, "lat": lat, "time": write(seconds)},
        "under way": {"lon": lon, "lat": lat, "time": write(seconds), **goal},
        "stops": {"lon": lon, "lat": lat, "departure": write(seconds[:1] * len(lon))},
        "waits": {"lon": lon, "lat": lat, "departure": write(seconds[:1] * len(lon)), "wait_s": 30},
        "pair": {
            "origin_lon": lon[:1],
            "origin_lat": lat[:1],
            "departure": write(seconds[:1]),
            **goal,
        },
    }
    return pl.DataFrame(columns[layout] | {n: one for n, one in ids.items() if one is not None})


def assert_as_read(frame):
    found, read = plain_trip(frame), read_trips(frame)
    assert_frame_equal(found.table, read.table)
    for name in ("offsets", "lon", "lat", "time", "departure"):
        np.testing.assert_allclose(getattr(found, name), getattr(read, name), rtol=0, atol=1e-6)
    np.testing.assert_equal(found.fix_values, read.fix_values)
    assert (found.timezone, read.zones, read.reading.dropped) == (read.timezone, None, {})


@pytest.mark.parametrize("layout", ["fixes", "under way", "stops", "waits", "pair"])
def test_usual_frames_take_the_short_way(layout):
    seconds = [1_720_000_020 + 60 * number for number in range(5)]
    for write in TIMES:
        assert_as_read(table(layout, seconds, write, trip_id="a 1", driver=7))
    assert_as_read(table(layout, seconds, trip_id=3).to_pandas())


@settings(max_examples=120)
@given(
    st.sampled_from(["fixes", "under way", "stops", "waits", "pair"]),
    st.sampled_from([SPRING_S - 90, SPRING_S + 86_400, 1_720_051_200, 1_720_000_020.25, 500]),
    st.lists(st.sampled_from([60, 60, 60, 1, 0, -5, 50_000]), max_size=4),
    st.sampled_from(TIMES),
    st.sampled_from([0.001, 0.001, 0, 3]),
    st.sampled_from([None, 0, -1, "a", "12.0", " a", "NA", 1.5]),
    st.sampled_from([None, 5, "Ann Lee", "", "null"]),
)
def test_it_never_differs_from_the_reader(layout, start, steps, write, step, trip_id, driver):
    seconds = np.cumsum([start, *steps]).tolist()
    frame = table(layout, seconds, write, step, trip_id=trip_id, driver=driver)
    if plain_trip(frame) is not None:
        assert_as_read(frame)


def test_a_few_places_have_the_offsets_of_many():
    seconds = SPRING_S + 1_800.0 * np.arange(-60, 60)
    lon, lat = np.tile([PORTO, (77.2, 28.6), (np.nan, 0)], (40, 1)).T
    together = utc_offsets_s(lon, lat, seconds)
    apart = [utc_offsets_s(*one[:, None]) for one in np.column_stack([lon, lat, seconds])]
    np.testing.assert_equal(np.concatenate(apart), together)
    assert set(together[::3]) == {0, 3_600}
    for one in seconds[::7]:
        local = datetime.fromtimestamp(one, ZoneInfo("Europe/Lisbon"))
        expected = [local.hour + local.minute / 60], [local.weekday()]
        np.testing.assert_allclose(local_time(np.array([one]), "Europe/Lisbon"), expected)
