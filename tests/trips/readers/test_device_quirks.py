"""Times and names as spreadsheets, APIs and converters write them."""

import json
import zipfile
from datetime import UTC, datetime
from io import BytesIO

import numpy as np
import pytest
import xlsxwriter

from tests.trips.exports import workbook
from waylore import InputError, read_trips

START = 1_721_026_800  # 07:00 UTC on a day when Porto is an hour ahead
TIMES = [START + 15 * n for n in range(4)]
FIXES = [(datetime.fromtimestamp(t, UTC), -8.61 + n / 1000, 41.15) for n, t in enumerate(TIMES)]
CSV = "time,lon,lat\n" + "".join(f"{t:%F %T},{x},{y}\n" for t, x, y in FIXES)


def zipped(members):
    with zipfile.ZipFile(content := BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return content.getvalue()


def kml(extended):
    marks = (
        f"<Placemark><ExtendedData>{extended(t)}</ExtendedData>"
        f"<Point><coordinates>{x},{y}</coordinates></Point></Placemark>"
        for t, x, y in FIXES
    )
    return f"<kml><Document>{''.join(marks)}</Document></kml>"


@pytest.mark.parametrize(("date_1904", "merged"), [(True, False), (False, True)])
def test_a_workbook_with_dates_beside_times(save, date_1904, merged):
    options = {"date_1904": date_1904, "default_date_format": "yyyy-mm-dd hh:mm:ss"}
    with xlsxwriter.Workbook(content := BytesIO(), options) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["Date", "Time", "lon", "lat"])
        for row, (t, x, y) in enumerate(FIXES, 1):
            sheet.write_row(row, 0, [None if merged and row > 1 else t.date(), t.time(), x, y])
    assert read_trips(save(content.getvalue(), "a.xlsx"), timezone="UTC").time.tolist() == TIMES


@pytest.mark.parametrize(
    ("title", "hours"),
    [
        ("Time zone:,UTC,", 0),
        ("Report (all times are in UTC)", 0),
        ("Timezone: GMT+2", 2),
        ("Time zone,Europe/Berlin", 2),
        ("Time zone: (GMT+00:00) Lisbon", 1),
        ("Time zone: GMT Standard Time", 1),
    ],
)
def test_a_zone_above_the_header(save, title, hours):
    text = f"{title}\n{CSV}"
    book = workbook({"a": [line.split(",") for line in text.splitlines()]})
    for path in (save(text), save(book, "a.xlsx")):
        assert (read_trips(path).time + hours * 3600).tolist() == TIMES
        assert read_trips(path, timezone="UTC").time.tolist() == TIMES


def test_a_zone_above_the_header_of_many_small_files(save):
    paths = [save(f"Time zone: UTC\n{CSV}", f"{n}.csv") for n in range(9)]
    assert read_trips(paths).departure.tolist() == [START] * 9


def test_an_offset_that_names_utc_needs_no_telling_name(save):
    text = CSV.replace("\n", ",UTC+0200\n").replace("UTC+0200", "time_offset", 1)
    assert (read_trips(save(text)).time + 7200).tolist() == TIMES


def test_an_unclear_offset_is_called_one(save):
    text = CSV.replace("\n", ",120\n").replace("120", "tz_offset", 1)
    with pytest.raises(InputError, match="unclear sign or unit"):
        read_trips(save(text))


def test_a_start_on_the_hour_is_not_a_date(save):
    ride = {"start_date": "2024-07-15T07:00:00Z", "start_date_local": "2024-07-15T08:00:00Z"}
    ride["map"] = {"summary_polyline": "_p~iF~ps|U_ulLnnqC"}
    assert read_trips(save(json.dumps([ride]), "a.json")).departure.tolist() == [START]


@pytest.mark.parametrize(
    "written",
    [
        lambda t: {"_seconds": t, "_nanoseconds": 0},
        lambda t: {"seconds": str(t), "nanos": 0},
        lambda t: f"/Date({t}000+0100)/",
    ],
)
def test_instants_of_firestore_and_dotnet(save, written):
    rows = [{"timestamp": written(int(t.timestamp())), "lon": x, "lat": y} for t, x, y in FIXES]
    assert read_trips(save(json.dumps(rows), "a.json")).time.tolist() == TIMES


def test_a_bar_does_not_split_a_bare_polyline(save):
    trips = read_trips(save("_p~iF~ps|U_ulLnnqC\n", "a.txt"), columns={"geometry": "1"})
    np.testing.assert_allclose(trips.lat, [38.5, 40.7])


def test_times_and_ids_in_extended_data(save):
    text = kml(
        lambda t: (
            f'<SchemaData><SimpleData name="timestamp">{t:%Y/%m/%d %T}+00</SimpleData></SchemaData>'
            '<Data name="Badge"><value>007</value></Data>'
        )
    )
    trips = read_trips(save(text, "a.kml"), columns={"driver": "Badge"})
    assert trips.time.tolist() == TIMES
    assert trips.table["driver"].to_list() == ["007"]


def test_a_kmz_keeps_its_name_in_a_zip(save):
    kmz = zipped({"doc.kml": kml(lambda t: "")})
    path = save(zipped({"van1.kmz": kmz, "van2.kmz": kmz}), "a.zip")
    trips = read_trips(path, columns={"vehicle": "@file"})
    assert trips.table["driver"].to_list() == ["van1", "van2"]


def test_the_widest_sheet_is_listed_if_none_has_positions(save):
    book = workbook({"Summary": [["Van", "km"]], "Van": [["Time", "Coordinates", "Speed"]]})
    with pytest.raises(InputError, match="Coordinates"):
        read_trips(save(book, "a.xlsx"))


def test_a_log_with_no_fix_is_not_said_to_lack_dates(save, caplog):
    with pytest.raises(InputError, match="no fix"):
        read_trips(save("$GPRMC,070000,V,4109.117,N,00834.481,W,0,0,150724,,\n", "a.nmea"))
    assert "no dates" not in caplog.text
