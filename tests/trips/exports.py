"""A frame of `time`, `lon` and `lat`, written as devices and apps write it."""

import json
import struct
from datetime import UTC, datetime
from functools import reduce
from io import BytesIO
from operator import xor

import xlsxwriter
from fitdecode.utils import compute_crc


def utc(seconds, form="%Y-%m-%dT%H:%M:%SZ"):
    return datetime.fromtimestamp(seconds, UTC).strftime(form)


def each(fixes, text):
    return "".join(text(*fix) for fix in fixes.select("time", "lon", "lat").iter_rows())


def gpx(fixes):
    point = '<trkpt lon="{1}" lat="{2}"><time>{0}</time></trkpt>\n'
    points = each(fixes, lambda time, *place: point.format(utc(time), *place))
    return f"<gpx><trk><trkseg>{points}</trkseg></trk></gpx>"


def tcx(fixes):
    point = (
        "<Trackpoint><Time>{0}</Time><Position><LatitudeDegrees>{2}</LatitudeDegrees>"
        "<LongitudeDegrees>{1}</LongitudeDegrees></Position></Trackpoint>\n"
    )
    lap = each(fixes, lambda time, *place: point.format(utc(time), *place))
    activity = f"<Activity><Lap><Track>{lap}</Track></Lap></Activity>"
    return f"  <TrainingCenterDatabase><Activities>{activity}</Activities></TrainingCenterDatabase>"


def kml(fixes):
    whens = each(fixes, lambda time, *_: f"<when>{utc(time)}</when>\n")
    coords = each(fixes, lambda _, lon, lat: f"<gx:coord>{lon} {lat} 0</gx:coord>\n")
    return f"<kml><Placemark><gx:Track>{whens}{coords}</gx:Track></Placemark></kml>"


def sentence(body):
    return f"${body}*{reduce(xor, body.encode()):02X}\r\n"


def nmea(fixes):
    def angle(degrees, digits, letters):
        whole, part = divmod(abs(degrees), 1)
        return f"{whole:0{digits}.0f}{part * 60:09.6f},{letters[degrees < 0]}"

    def instant(time, lon, lat):
        clock, place = utc(time, "%H%M%S.00"), f"{angle(lat, 2, 'NS')},{angle(lon, 3, 'EW')}"
        gga = sentence(f"GNGGA,{clock},{place},1,08,1.0,50.0,M,48.0,M,,")
        return gga + sentence(f"GNRMC,{clock},A,{place},21.6,0.0,{utc(time, '%d%m%y')},,,A")

    return each(fixes, instant)


def ozi(fixes):
    head = "OziExplorer Track Point File Version 2.1\nWGS 84\nAltitude is in Feet\n\n0,2,255,é\n0\n"
    rows = each(
        fixes, lambda time, lon, lat: f" {lat}, {lon},0,-777,{time / 86400 + 25569:.7f},,\n"
    )
    return (head + rows).encode("cp1252")


def fit(fixes):
    """A definition of the record message with its time, position and speed, and then records."""
    fields = bytes([253, 4, 0x86, 0, 4, 0x85, 1, 4, 0x85, 6, 2, 0x84])
    records = (
        struct.pack("<BIiiH", 0, time - 631_065_600, *(round(a * 2**31 / 180) for a in at), 11_100)
        for time, *at in fixes.select("time", "lat", "lon").iter_rows()
    )
    body = struct.pack("<BBBHB", 0x40, 0, 0, 20, 4) + fields + b"".join(records)
    content = struct.pack("<BBHI4s", 12, 16, 2100, len(body), b".FIT") + body
    return content + struct.pack("<H", compute_crc(content))


def google_records(fixes):
    records = [
        {"latitudeE7": round(lat * 1e7), "longitudeE7": round(lon * 1e7), "timestamp": utc(time)}
        for time, lon, lat in fixes.select("time", "lon", "lat").iter_rows()
    ]
    return json.dumps({"locations": records}, indent=1)


def google_timeline(fixes):
    path = [
        {"point": f"{lat}°, {lon}°", "time": utc(time)}
        for time, lon, lat in fixes.select("time", "lon", "lat").iter_rows()
    ]
    segments = [{"timelinePath": path[at : at + 100]} for at in range(0, len(path), 100)]
    return json.dumps({"semanticSegments": segments}, ensure_ascii=False)


def workbook(sheets):
    """From the rows of each sheet, by its name."""
    formats = {"default_date_format": "yyyy-mm-dd hh:mm:ss", "remove_timezone": True}
    with xlsxwriter.Workbook(content := BytesIO(), {"in_memory": True, **formats}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
    return content.getvalue()


def sheet(fixes):
    rows = fixes.select("time", "lon", "lat").iter_rows()
    cells = [(datetime.fromtimestamp(time, UTC), *place) for time, *place in rows]
    return [["Route report"], [], ["Time (UTC)", "Longitude", "Latitude"], *cells]


WRITERS = {
    "a.xlsx": lambda fixes: workbook({"Report": sheet(fixes), "Notes": [["No", "fixes"]]}),
    "array.json": lambda fixes: fixes.write_json(),
    "a.jsonl": lambda fixes: fixes.write_ndjson(),
    "Records.json": google_records,
    "Timeline.json": google_timeline,
    "a.kml": kml,
    "a.tcx": tcx,
    "a.fit": fit,
    "a.nmea": nmea,
    "a.plt": ozi,
}
