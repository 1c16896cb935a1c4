from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.trips.samples import START, drive
from waylore.errors import InputError
from waylore.trips import read_trips


def times_of(cells, **options):
    return read_trips(drive(len(cells)).with_columns(time=pl.Series(cells)), **options).time


@pytest.mark.parametrize(
    "cell",
    [
        "2024-01-15T08:00:00Z",
        "2024-01-15 08:00:00.000000",
        "2024-01-15T13:30:00+05:30",
        "2024-01-15 03:00:00 -0500",
        "2024-01-15 09:00:00+01",
        "2024-01-15 08:00:00 UTC",
        "2024-01-15T09:00:00+01:00[Europe/Paris]",
        "2024/1/15 8:00",
        "2024:01:15 08:00:00",
        "15.01.2024 08:00:00,0",
        "15.1.2024 8.00.00",
        "15.01.24 08:00",
        "1/15/24 8:00 AM",
        "15-Jan-24 08:00",
        "January 15, 2024 at 8:00 a.m.",
        "Mon Jan 15 09:00:00 CET 2024",
        "Mon Jan 15 2024 09:00:00 GMT+0100 (Central European Standard Time)",
        "2024年1月15日 08:00",
        "20240115T080000Z",
        20240115080000,
        "1705305600",
        "1,705,305,600",
        1705305600000,
        1705305600.0e6,
        1705305600000000000,
        "45306.3333333333",
    ],
)
def test_one_instant_in_many_spellings(cell):
    assert times_of([cell]).tolist() == [START]


@given(
    st.datetimes(datetime(1995, 1, 1), datetime(2060, 1, 1), timezones=st.just(UTC)),  # noqa: DTZ001
    st.sampled_from(["%m/%d/%Y %I:%M:%S %p", "%d %b %Y %H:%M:%S", "%Y-%m-%dT%H:%M:%S%z"]),
)
def test_written_times_come_back(instant, form):
    instants = [instant.replace(microsecond=0) + timedelta(seconds=s) for s in (0, 10)]
    found = times_of([i.strftime(form) for i in instants], timezone="UTC", date_order="mdy")
    assert found.tolist() == [i.timestamp() for i in instants]


def test_spellings_may_be_mixed():
    cells = ["2024-01-15T08:00:00Z", "2024-01-15T08:00:00.5Z", "2024-01-15 09:00:01+01:00"]
    assert (times_of(cells) - START).tolist() == [0, 0.5, 1]
    assert np.diff(times_of(["2024-01-14 23:59:50", "2024-01-15"])).tolist() == [10]


@pytest.mark.parametrize(
    ("date", "clocks"),
    [
        ("15/01/2024", ["8:00:00", "8:00:10"]),
        ("2024-01-15 00:00:00", ["08:00:00 AM", "08:00:10 AM"]),
        (20240115, [80000, 80010]),
        (45306, ["08:00:00", "08:00:10"]),
    ],
)
def test_date_and_time_in_two_columns(date, clocks):
    trips = read_trips(drive(2, Date=date).with_columns(time=pl.Series(clocks)))
    assert (trips.time - START).tolist() == [0, 10]


def test_day_or_month_first_is_never_guessed():
    with pytest.raises(InputError, match=r"01/02/2024 is ambiguous.*`date_order='dmy'`"):
        times_of(["01/02/2024 08:00"])
    assert times_of(["01/02/2024 08:00"], date_order="dmy")[0] == START + 17 * 86400
    assert times_of(["01/02/2024 08:00"], date_order="mdy")[0] == START - 13 * 86400
    assert times_of(["01/02/2024 08:00", "01/15/2024 08:00"])[0] == START - 13 * 86400
    with pytest.raises(InputError, match="mix orders"):
        times_of(["15/01/2024 08:00", "01/15/2024 08:00"])
    with pytest.raises(InputError, match="does not fit"):
        times_of(["15/01/2024 08:00"], date_order="mdy")


@pytest.mark.parametrize(
    ("cell", "message"),
    [("08:00:00", "has no date"), ("soon", "not a time"), ("1.71E+12", "spreadsheet")],
)
def test_an_unusable_time_column_is_refused(cell, message):
    with pytest.raises(InputError, match=message):
        times_of([cell, cell])
    assert np.isnan(times_of([cell, cell], columns={"time": None})).all()


def test_two_unknown_time_columns_need_a_choice():
    frame = drive().select("lon", "lat", sent_at="time", received_at=pl.col("time") + 5)
    with pytest.raises(InputError, match=r'`columns={"time": NAME}`'):
        read_trips(frame)
    assert read_trips(frame, columns={"time": "Sent At"}).departure[0] == START


def test_seconds_from_zero_keep_their_durations():
    assert times_of([0, 10, 20]).tolist() == [0, 10, 20]
