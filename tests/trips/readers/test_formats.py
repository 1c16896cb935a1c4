import gzip
import json
import zipfile
from contextlib import suppress
from datetime import datetime, time
from io import BytesIO
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st
from pypolyline.cutil import encode_coordinates

from tests.trips import exports
from tests.trips.exports import WRITERS, sentence, utc
from tests.trips.samples import START, assert_accounted, assert_same, drive
from waylore import InputError, read_trips
from waylore._io import limits
from waylore.trips.readers import json_records, small_files, tcx

FIXES = drive(6)
RECORDS = FIXES.to_dicts()


def assert_fixes(trips, fixes=FIXES):
    for name in ("time", "lon", "lat"):
        np.testing.assert_allclose(getattr(trips, name), fixes[name], 0, 1e-6)
    assert_accounted(trips)


def as_bytes(content):
    return content if isinstance(content, bytes) else content.encode()


def zipped(members):
    with zipfile.ZipFile(content := BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_plain_and_packed(save, name):
    content = as_bytes(WRITERS[name](FIXES))
    packs = {"": content, ".gz": gzip.compress(content), ".zip": zipped({f"in/{name}": content})}
    for suffix, packed in packs.items():
        trips = read_trips(save(packed, name + suffix))
        assert_fixes(trips)
        assert len(trips) == 1


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=4, deadline=None, derandomize=True)
@given(st.integers(-179, 179), st.integers(-80, 80), st.integers(-(10**8), 10**7))
def test_any_place_and_time_is_read_back(tmp_path_factory, name, east, north, start_s):
    fixes = drive(4, start_s).with_columns(pl.col("lat") - 41 + north, lon=east + 0.123456)
    (path := tmp_path_factory.mktemp("any") / name).write_bytes(as_bytes(WRITERS[name](fixes)))
    assert_fixes(read_trips(path), fixes)


@pytest.mark.parametrize("name", WRITERS)
def test_a_damaged_file_is_read_or_refused(save, name):
    content, random = as_bytes(WRITERS[name](FIXES)), np.random.default_rng(0)
    for at in random.integers(len(content), size=8):
        for damaged in (content[:at], content[:at] + random.bytes(1) + content[at + 1 :]):
            with suppress(InputError):
                assert_accounted(read_trips(save(damaged, name)))


NESTED = [
    {"at": {"$date": utc(r["time"])}, "gps": {"lat": r["lat"], "lon": r["lon"]}} for r in RECORDS
]
JSON_FORMS = {
    "nested": NESTED,
    "wrapped": {"timestamp": 1_800_000_000, "errors": [{"a": 1}], "result": {"data": RECORDS}},
    "lists in records": [
        {"device": 1, "points": RECORDS[:2]},
        {"device": 1, "points": RECORDS[2:]},
    ],
    "by vehicle": {"a": RECORDS[:3], "b": RECORDS[3:]},
    "under a header": [FIXES.columns, *FIXES.rows()],
    "by key": {f"k{n}": record for n, record in enumerate(RECORDS)},
    "columns": FIXES.to_dict(as_series=False),
    "pandas": json.loads(FIXES.to_pandas().to_json()),
    "pandas split": json.loads(FIXES.to_pandas().to_json(orient="split")),
    "mixed types": [{**RECORDS[0], "lat": "41.1", "x": float("nan")}, *RECORDS[1:]],
    "features": {
        "locations": [
            {
                "type": "Feature",
                "geometry": {"type": "Point", "coordinates": [r["lon"], r["lat"], 9]},
                "properties": {"timestamp": r["time"]},
            }
            for r in RECORDS
        ]
    },
    "owntracks": [
        {"_type": "waypoint", "lat": 1, "lon": 1, "tst": 1_700_000_000},
        *(
            {"_type": "location", "tst": r["time"], "lat": r["lat"], "lon": r["lon"]}
            for r in RECORDS
        ),
    ],
}


@pytest.mark.parametrize("form", JSON_FORMS)
def test_records_are_found_in_json(save, form):
    assert_fixes(read_trips(save(json.dumps(JSON_FORMS[form], indent=1), "a.json")))


def test_named_lists_are_trips(save):
    text = json.dumps({"tracks": [{"name": name, "points": RECORDS} for name in "ab"]})
    assert read_trips(save(text, "a.json")).ids.to_list() == ["a", "b"]


def test_a_gtfs_realtime_feed_on_each_line(save):
    def feed(fix):
        position = {"latitude": fix["lat"], "longitude": fix["lon"]}
        bus = {"trip": {"tripId": "007"}, "vehicle": {"id": "bus"}, "position": position}
        entity = {"id": "e", "vehicle": bus | {"timestamp": str(fix["time"])}}
        return json.dumps({"header": {"timestamp": fix["time"] + 5}, "entity": [entity]})

    trips = read_trips(save("\n".join(map(feed, RECORDS)), "a.ndjson"))
    assert_fixes(trips)
    assert trips.table.rows() == [("007", "bus")]


def test_json_is_the_same_in_blocks_and_batches(save, monkeypatch):
    monkeypatch.setattr(json_records, "_BLOCK_CHARACTERS", 37)
    monkeypatch.setattr(json_records, "_BATCH_RECORDS", 4)
    lines = FIXES.write_ndjson()
    for text in (FIXES.write_json(), f"// a remark\n{lines}", exports.google_records(FIXES)):
        assert_fixes(read_trips(save(text, "a.json")))
    trips = read_trips(save(lines + '{"time": 17', "a.jsonl"))
    assert trips.reading.dropped == {"last line cut off": 1}
    with pytest.raises(InputError, match=r"not valid JSON.*line 7"):
        read_trips(save(f"{lines}oops\n{lines}", "a.jsonl"))
    with pytest.raises(InputError, match="not valid JSON"):
        read_trips(save(FIXES.write_json()[:-1], "a.json"))


def test_googles_other_exports(save):
    fixes = drive(3, step_s=120)
    (start, _, end), places = fixes["time"], [f"geo:{lat},{lon}" for _, lon, lat in fixes.rows()]
    period = {"startTime": utc(start), "endTime": utc(end)}
    activity = period | {"activity": {"start": places[0], "end": places[2]}}
    path = [
        {"point": place, "durationMinutesOffsetFromStartTime": str(2 * n)}
        for n, place in enumerate(places)
    ]
    iphone = [period | {"visit": {}}, activity, period | {"timelinePath": path}]
    assert_fixes(read_trips(save(json.dumps(iphone), "a.json")), fixes)
    assert_fixes(read_trips(save(json.dumps([activity]), "a.json")), fixes[::2])
    e7 = [
        {"latitudeE7": round(r[2] * 1e7), "longitudeE7": 2**32 - 86_100_000} for r in fixes.rows()
    ]
    segment = {
        "startLocation": e7[0],
        "endLocation": e7[2],
        "duration": {"startTimestampMs": str(start * 1000), "endTimestamp": utc(end)},
        "simplifiedRawPath": {"points": [e7[1] | {"timestamp": utc(start + 120)}]},
    }
    monthly = {"timelineObjects": [{"placeVisit": {}}, {"activitySegment": segment}]}
    assert_fixes(read_trips(save(json.dumps(monthly), "a.json")), fixes)
    signals = [{"point": at, "timestamp": utc(t)} for at, t in zip(e7, fixes["time"], strict=True)]
    edits = [{"rawSignal": {"signal": {"position": signal}}} for signal in signals]
    assert_fixes(read_trips(save(json.dumps({"timelineEdits": edits}), "a.json")), fixes)
    old = [place | {"timestampMs": f"{t}000"} for place, t in zip(e7, fixes["time"], strict=True)]
    assert_fixes(read_trips(save(json.dumps({"locations": old}), "a.json")), fixes)


def test_a_measured_position_replaces_its_rounded_copy_in_a_path(save):
    export = json.loads(exports.google_timeline(drive(3, step_s=120)))
    position = {"LatLng": "41.101°, -8.61°", "timestamp": utc(START + 140), "accuracyMeters": 9}
    export["rawSignals"] = [{"wifiScan": {}}, {"position": position}]
    trips = read_trips(save(json.dumps(export), "a.json"))
    assert (trips.time - START).tolist() == [0, 140, 240]
    assert trips.fix_value("accuracy_m")[1] == 9


def test_kml_gives_one_form_of_a_recording(save):
    places = exports.each(FIXES, lambda _, lon, lat: f"{lon}, {lat},0\n")
    line = f"<LineString><coordinates>{places}</coordinates></LineString>"
    line = f"<Placemark><name>Way</name>{line}</Placemark>"
    point = "<Point><coordinates>{},{}</coordinates></Point>"
    point = "<Placemark><TimeStamp><when>{}</when></TimeStamp>" + point + "</Placemark>"
    points = exports.each(FIXES, lambda time, *place: point.format(utc(time), *place))
    assert_fixes(read_trips(save(zipped({"doc.kml": f"<kml>{points}{line}</kml>"}), "a.kmz")))
    trips = read_trips(save(f"<kml>{point.format(utc(START), 1, 1)}{line}</kml>", "a.kml"))
    assert (trips.ids.to_list(), trips.lat.tolist()) == (["Way"], FIXES["lat"].to_list())
    with pytest.raises(InputError, match="7 times for 6 positions"):
        read_trips(save(exports.kml(FIXES).replace("<when>", "<when/><when>", 1), "a.kml"))


def test_tcx_activities_are_trips_in_any_batches(save, monkeypatch):
    monkeypatch.setattr(tcx, "_BATCH_POINTS", 4)
    text = exports.tcx(FIXES)
    text = text.replace(
        "</Activities>", text[text.index("<Activity>") : text.index("</Activities>") + 13]
    )
    text = text.replace("<Track>", "<Track><Trackpoint><Time>2024</Time></Trackpoint>")
    trips = read_trips(save(text, "a.tcx"))
    assert (trips.fix_counts.tolist(), trips.reading.dropped) == ([6, 6], {})


def test_fit_has_speeds_and_a_checksum(save):
    content = exports.fit(FIXES)
    assert read_trips(save(content, "a.fit")).fix_value("speed_mps").tolist() == [11.1] * 6
    assert_fixes(read_trips(save(content + bytes(30), "a.fit")))
    assert_fixes(read_trips(save(content[:-9], "a.fit")), FIXES[:5])
    with pytest.raises(InputError, match="damaged"):
        read_trips(save(content[:-9] + b"\1" + content[-8:], "a.fit"))


def test_nmea_dates_void_fixes_and_damage(save):
    fixes = drive(6, 16 * 3600 - 25)
    lines = exports.nmea(fixes).splitlines(keepends=True)
    void = sentence("GPRMC,235900.00,V,4100.0,N,00800.0,W,,,060180,,,N")
    damaged = lines[0].replace("41", "42", 1)
    one_date = [void, damaged, "\xb5b\x01", *lines[:6:2], *lines[6:9], lines[10]]
    trips = read_trips(save("".join(one_date).encode("latin-1"), "gps.log"))
    assert_fixes(trips, fixes)
    assert trips.reading.dropped == {"damaged sentence": 1, "the receiver had no fix": 1}
    assert trips.fix_value("speed_mps")[3] == pytest.approx(11.1, abs=0.1)
    assert read_trips(save("".join(lines[::2]), "a.nmea")).duration_s.tolist() == [50]


@pytest.mark.parametrize("decimals", [5, 6])
def test_encoded_polylines(decimals):
    text = encode_coordinates(FIXES.select("lon", "lat").rows(), decimals).decode()
    trips = read_trips(pl.DataFrame({"polyline": [text, None, text[:-1]], "timestamp": START}))
    assert trips.fix_counts.tolist() == [6, 0, 5]
    np.testing.assert_allclose(trips.lat[:6], FIXES["lat"])
    assert not trips.timed.any()


def test_sheets_are_vehicles_unless_they_are_pages(save):
    first, second = exports.sheet(FIXES[:3]), exports.sheet(FIXES[3:])
    path = save(exports.workbook({"Van 1": first, "Van 2": second}), "a.xlsx")
    assert read_trips(path).table["driver"].to_list() == ["Van 1", "Van 2"]
    assert_fixes(read_trips(path, layer="Van 2"), FIXES[3:])
    for names in (("Sheet1", "Sheet2"), ("Mon", "Tue"), ("2024-01-15", "2024-01-16")):
        path = save(exports.workbook(dict(zip(names, (first, second), strict=True))), "a.xlsx")
        assert read_trips(path).table.columns == ["trip_id"]


def test_the_old_format_of_workbooks(save):
    content = gzip.decompress(Path(__file__).with_name("drive.xls.gz").read_bytes())
    assert_fixes(read_trips(save(content, "a.xls")))
    with pytest.raises(InputError, match="damaged"):
        read_trips(save(content[:1000], "a.xls"))


def test_typed_cells_of_a_workbook(save):
    day = datetime.fromisoformat("2024-01-15")
    rows = [["007", day, time(8, 0, 10 * n), r["lon"], r["lat"]] for n, r in enumerate(RECORDS)]
    head = ["Trip", "Date", "Time", "Lon", "Lat"]
    trips = read_trips(save(exports.workbook({"a": [head, *rows, ["Total"]]}), "a.xlsx"))
    assert_fixes(trips)
    assert trips.ids.to_list() == ["007"]
    merged = [[None if n % 3 else f"T{n}", *row[1:]] for n, row in enumerate(rows)]
    trips = read_trips(save(exports.workbook({"a": [head, *merged]}), "a.xlsx"))
    assert (trips.ids.to_list(), trips.fix_counts.tolist()) == (["T0", "T3"], [3, 3])
    with pytest.raises(InputError, match="rounded"):
        read_trips(
            save(exports.workbook({"a": [head, [1372636853620000380, *rows[0][1:]]]}), "a.xlsx")
        )


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_an_encoding_is_named_and_never_guessed(save, name, encoding):
    frame = drive(vehicle="Kühl")
    path = save(
        (frame.write_csv() if name == "a.csv" else frame.write_ndjson()).encode(encoding), name
    )
    assert read_trips(path, encoding=encoding).table["driver"].to_list() == ["Kühl"]
    with pytest.raises(InputError, match=f"{name} is not UTF-8.*`encoding=`"):
        read_trips(path)
    with pytest.raises(InputError, match="`encoding=` takes"):
        read_trips(path, encoding="zip")


def test_a_comma_file_with_spaces_in_its_header(save):
    rows = exports.each(FIXES, lambda time, lon, lat: f"{time},{lat}N,{-lon}W\n")
    assert_fixes(read_trips(save("TIME,LATITUDE N/S,LONGITUDE E/W\n" + rows)))


def test_a_folder_or_zip_file_of_mixed_formats(save, tmp_path):
    days = [drive(6, 86_400 * n) for n in range(4)]
    members = {
        "activities.csv": "Activity ID,Name\n1,Ride\n",
        "settings.json": '{"units": "km"}',
        "rides/a.gpx": exports.gpx(days[0]),
        "rides/a.tcx": exports.tcx(days[0]),
        "rides/b.fit.gz": gzip.compress(exports.fit(days[1])),
        "rides/c.txt": exports.nmea(days[2]),
        "rides/d.zip": zipped({"../../d.csv": days[3].write_csv()}),
    }
    for name, content in members.items():
        save(content, f"export/{name}")
    for source in (tmp_path / "export", save(zipped(members), "export.zip")):
        trips = read_trips(source)
        assert_fixes(trips, pl.concat(days))
        assert trips.ids.str.head(7).to_list() == [f"rides/{name}" for name in "abcd"]
        assert trips.reading.dropped == {"copy of a file in another format": 6}


def test_a_csv_file_without_positions_among_its_like_is_refused(save, tmp_path):
    save(FIXES.write_csv(), "a.csv")
    save("breite,laenge\n1,2\n", "b.csv")
    with pytest.raises(InputError, match=r"b\.csv needs"):
        read_trips(tmp_path)


def test_a_files_or_folders_name_can_be_the_vehicle(save, tmp_path):
    save(FIXES.write_csv(), "north/van 1.csv")
    save(exports.gpx(drive(6, 60)), "south/van 2.gpx")
    for name, owners in (("@file", ["van 1", "van 2"]), ("@folder", ["north", "south"])):
        assert read_trips(tmp_path, columns={"vehicle": name}).table["driver"].to_list() == owners


ODD_FILES = {
    "none": lambda frame: frame,
    "other times": lambda frame: frame.with_columns(pl.from_epoch("time")),
    "other columns": lambda frame: frame.rename({"lon": "x", "lat": "y"}),
    "no rows": lambda frame: frame.clear(),
    "a quote": lambda frame: frame.with_columns(note=pl.lit('a\n"b')),
}


@pytest.mark.parametrize("odd", ODD_FILES)
def test_small_files_are_read_together_as_they_are_alone(save, tmp_path, monkeypatch, odd):
    for n in range(5):
        frame = drive(start_s=n, north=100 * n, note="-").with_row_index("id")
        save(f"Van {n}\n" + (ODD_FILES[odd](frame) if n == 2 else frame).write_csv(), f"{n}.csv")
    alone = read_trips(tmp_path)
    monkeypatch.setattr(small_files, "_FEWEST_FILES", 2)
    if odd == "none":
        monkeypatch.delattr("waylore.trips.formats.read_delimited")
    assert_same(together := read_trips(tmp_path), alone)
    assert together.reading.rows_read == alone.reading.rows_read


def sparse_workbook():
    with xlsxwriter.Workbook(content := BytesIO()) as book:
        book.add_worksheet().write_row("A1", ["lon", "lat"])
        book.worksheets()[0].write("XFD1000000", 1)
    return content.getvalue()


BOMBS = {
    "a.zip": lambda: zipped({"a.csv": "lon,lat\n" + "1,1\n" * 500_000}),
    "nested.zip": lambda: zipped({f"{n}.zip": zipped({"a.csv": " " * 900_000}) for n in range(9)}),
    "gz.zip": lambda: zipped({f"{n}.csv.gz": gzip.compress(b" " * 900_000) for n in range(9)}),
    "sparse.xlsx": sparse_workbook,
    "shared.xlsx": lambda: exports.workbook({"a": [["x" * 32_000]] * 500}),
    "keys.json": lambda: json.dumps([{f"k{n % 4000}": 1} for n in range(8000)]),
}


@pytest.mark.parametrize("name", BOMBS)
def test_expansion_is_limited(save, monkeypatch, name):
    monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", limits.MB)
    with pytest.raises(InputError, match="500 times"):
        read_trips(save(BOMBS[name](), name))


@pytest.mark.parametrize(("name", "text"), [("a.json", "["), ("a.kml", "<a>"), ("a.tcx", "<a>")])
def test_nesting_is_limited(save, name, text):
    with pytest.raises(InputError, match="100 levels"):
        read_trips(save(text * 5000, name))


def test_cells_padded_with_nul_and_speeds_with_their_unit(save):
    row = "{}\0\0,{}N\0,{}W,40 km/h\0\n"
    rows = exports.each(FIXES, lambda time, lon, lat: row.format(time, lat, -lon))
    trips = read_trips(save("TIME,LATITUDE N/S,LONGITUDE E/W,SPEED\0\n" + rows))
    assert_fixes(trips)
    assert trips.fix_value("speed_mps")[0] == pytest.approx(11.1, abs=0.1)
