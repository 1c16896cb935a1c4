import gzip

import pytest

from tests.trips.samples import START, assert_same
from waylore.errors import InputError
from waylore.trips import read_trips
from waylore.trips.readers import delimited

HEADER = "trip_id,time,lon,lat\n"
BODY = (
    "007,2024-01-15T08:00:00Z,-8.61,41.1\n"
    "007,2024-01-15T08:00:10Z,-8.611,41.101\n"
    "1372636853620000380,2024-01-15T09:00:00Z,-8.62,41.2\n"
    "1372636853620000380,2024-01-15T09:00:10Z,-8.621,41.201\n"
)
CLEAN = HEADER + BODY

RESAVED = {
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", "  "),
    "padding": CLEAN.replace(",", " , "),
    "quotes after spaces": "".join('"' + '", "'.join(x.split(",")) + '"\n' for x in CLEAN.split()),
    "byte-order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "title": 'Fleet lat lon export, "January\nsep=,\n\n' + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "total": CLEAN + "Total,,-34.462,164.602\nExported by hand\n",
    "header again": CLEAN.replace("1372", HEADER + "1372", 1),
    "trailing separator": HEADER + BODY.replace("\n", ",\n"),
    "other names": "Trip ID,Timestamp (UTC),GPS Longitude [deg],gpsLatitude\n" + BODY,
    "unknown time name": "JOURNEY,when,X,Y\n" + BODY,
    "notes over lines": "trip_id,time,lon,lat,note\n" + BODY.replace("\n", ',"a,\n""b"""\n'),
    "inches at the end": "trip_id,time,lon,lat,note\n" + BODY.replace("\n", ',5"\n'),
    "inches": "trip_id,time,lon,lat,note\n" + BODY.replace("\n", ',a 5" nail\n', 3),
}


@pytest.mark.parametrize("form", RESAVED)
def test_a_resaved_file_reads_like_the_clean_one(save, form):
    trips = read_trips(save(RESAVED[form]))
    assert_same(trips, read_trips(save(CLEAN)))
    assert trips.reading.rows_read == 4


def test_ids_stay_as_typed(save):
    trips = read_trips(save(gzip.compress(CLEAN.encode()), "TRIPS.CSV.GZ"))
    assert trips.ids.to_list() == ["007", "1372636853620000380"]
    assert (trips.time - START).tolist() == [0, 10, 3600, 3610]
    assert trips.timezone == "Europe/Lisbon"


def test_blocks_end_between_rows(save, monkeypatch):
    text = "trip_id,time,lon,lat,note\n" + BODY.replace("\n", ',"a\nb"\n') * 30
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 333)
    trips = read_trips(save(text))
    assert_same(trips, read_trips(save(CLEAN)))
    assert trips.reading.dropped == {"repeated fix": 116}


def test_a_file_without_a_header_takes_column_numbers(save):
    columns = {"trip_id": "1", "time": "2", "lon": "3", "lat": "4"}
    assert_same(read_trips(save(BODY), columns=columns), read_trips(save(CLEAN)))


def test_a_row_with_shifted_cells_is_dropped(save):
    trips = read_trips(save(CLEAN + "007,2024-01-15T08:00:20Z,-8,612,41,102\n"))
    assert trips.reading.dropped == {"more cells than the header": 1}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "No trips"),
        (HEADER, "No trips"),
        (HEADER + "1,2024-01-15T08:00:00Z,here,there\n", "'lon': 'here'"),
        ("a,b,c\n1,2,3\n", "Found: 'a', 'b', 'c'.*`columns={\"lon\": NAME}`"),
        ("pickup_lon,pickup_lat,depot_lon,depot_lat\n1,2,3,4\n", "`columns="),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.replace("007", "é").encode("cp1252"), "not UTF-8"),
        (CLEAN.replace(".", ","), "more cells"),
        (CLEAN.replace("1372636853620000380", "1.37264E+18"), "1.37264E\\+18.*spreadsheet"),
        (CLEAN.replace("007", '"007', 1), "quote"),
    ],
)
def test_an_unusable_file_is_refused_with_its_cause(save, content, message):
    with pytest.raises(InputError, match=message):
        read_trips(save(content))
