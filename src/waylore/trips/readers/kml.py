"""KML's tracks; or else its points with time stamps, its lines, or its plain points.

Converters write one recording in several of these forms at once, so only one form is read. GDAL's
KML drivers do not give the times of a track.
"""

import re
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

import polars as pl

from waylore.errors import InputError
from waylore.trips.options import ANY_ID, ReadOptions
from waylore.trips.readers.columns import named_for
from waylore.trips.readers.frames import NoPositionsError, TableBatches, as_recordings
from waylore.trips.readers.table import read_fixes, read_table
from waylore.trips.readers.times import time_kind
from waylore.trips.readers.xml_events import XmlHandler
from waylore.trips.rows import RowBuffer

_FIXES = {"place": pl.String, "time": pl.String, "name": pl.String, "part": pl.Int32}
_Fix = tuple[str, str | None, str, int]


@dataclass
class _Placemark:
    name: str = ""
    stamp: str | None = None
    begin: str | None = None
    whens: list[str | None] = field(default_factory=list)
    coords: list[str] = field(default_factory=list)
    line: list[str] = field(default_factory=list)
    points: list[str] = field(default_factory=list)
    data: dict[str, str | None] = field(default_factory=dict)


class _KmlHandler(XmlHandler):
    def __init__(self, file: str) -> None:
        super().__init__(file)
        self.tracks: list[_Fix] = []
        self.stamped: list[_Fix] = []
        self.lines: list[tuple[str | None, str | None, str]] = []
        self.points: list[tuple[str, str]] = []
        self.point_data: list[dict[str, str | None]] = []
        self.vertices = 0
        self._key = ""
        self._mark, self._folders, self._count = _Placemark(), [0], 0

    def opened(self, tag: str, attributes: dict[str, str]) -> None:
        if tag == "Placemark":
            self._mark, self._count = _Placemark(), self._count + 1
        elif tag in ("Data", "SimpleData"):
            self._key = attributes.get("name", "")
        elif tag == "Folder":
            self._count += 1
            self._folders.append(self._count)

    def closed(self, tag: str, text: str) -> None:
        mark, parent = self._mark, self.open[-1]
        if parent == "Track" and tag == "when":
            mark.whens.append(text or None)
        elif parent == "Track" and tag == "coord":
            mark.coords.append(text)
        elif tag == "coordinates" and parent in ("LineString", "Point"):
            places = re.sub(r", +| +,", ",", text).split()
            (mark.points if parent == "Point" else mark.line).extend(places)
        elif tag == "name" and parent == "Placemark":
            mark.name = text
        elif tag in ("when", "begin") and self.open[-2:-1] == ["Placemark"]:
            setattr(mark, "stamp" if tag == "when" else "begin", text or None)
        elif tag == "SimpleData" or (tag == "value" and parent == "Data"):
            mark.data[self._key] = text or None
        elif tag == "Track":
            self._end_track(mark)
        elif tag == "Placemark":
            self._end_placemark(mark)
        elif tag == "Folder":
            self._folders.pop()

    def _end_track(self, mark: _Placemark) -> None:
        whens = mark.whens or [None] * len(mark.coords)
        if len(whens) != len(mark.coords):
            raise InputError(
                f"A track of {self.file} has {len(whens):,} times for {len(mark.coords):,} "
                "positions, so they cannot be paired. Export it again."
            )
        pairs = zip(mark.coords, whens, strict=True)
        self.tracks += ((place, when, mark.name, self._count) for place, when in pairs)
        mark.whens, mark.coords = [], []

    def _end_placemark(self, mark: _Placemark) -> None:
        if mark.line:
            pairs = "[[" + "],[".join(",".join(p.split(",")[:2]) for p in mark.line) + "]]"
            self.lines.append((mark.name or None, mark.begin or mark.stamp, pairs))
            self.vertices += len(mark.line)
        elif len(mark.points) == 1 and (time := mark.stamp or mark.begin):
            self.stamped.append((mark.points[0], time, "", self._folders[-1]))
        else:
            self.points += ((place, mark.name) for place in mark.points)
            self.point_data += [mark.data] * len(mark.points)


def read_kml(path: Path, file: str, options: ReadOptions, rows: RowBuffer) -> None:
    """Append the fixes or lines of a file."""
    content = _KmlHandler(file)
    content.parse(path, "KML")
    # A few photographs or visits along a line are not its fixes.
    stamped = content.stamped if len(content.stamped) > content.vertices / 2 else []
    markers, note = len(content.points) + len(content.stamped), rows.report.tally
    if fixes := content.tracks or stamped:
        frame = pl.DataFrame(fixes, _FIXES, orient="row")
        placed = frame.filter(pl.col("place") != "")
        note("not fixes", "records without a position", len(frame) - len(placed))
        note("not fixes", "KML lines beside timed fixes", len(content.lines))
        note("not fixes", "KML markers", markers if content.tracks else len(content.points))
        read_fixes([as_recordings(_with_axes(placed))], file, options, rows)
        return
    if content.lines:
        note("not fixes", "KML markers", markers)
        names = dict.fromkeys(("name", "departure", "geometry"), pl.String)
        frame = pl.DataFrame(content.lines, names, orient="row")
        frame = frame if frame["departure"].count() else frame.drop("departure")
    elif content.points:
        frame = _with_axes(pl.DataFrame(content.points, ["place", "name"], orient="row"))
        is_plan = options.columns.get("trip_id") == ANY_ID
        if not is_plan and (fields := _point_fields(content.point_data, options)):
            frame = frame.with_columns(fields.values())
            roles = {r: n for r, n in options.columns.items() if not n} | {
                "lon": "lon",
                "lat": "lat",
            }
            roles |= {
                role: cells.name for role, cells in fields.items() if options.columns.get(role)
            }
            read_table(TableBatches([frame]), file, replace(options, columns=roles), rows)
            return
    else:
        raise NoPositionsError(f"{file} has no tracks, lines or points. Links are not followed.")
    # The names in `columns=` are those of other files.
    roles = {role: name for role, name in options.columns.items() if not name or name == ANY_ID}
    read_table(TableBatches([frame]), file, replace(options, columns=roles), rows)


def _point_fields(data: list[dict[str, str | None]], options: ReadOptions) -> dict[str, pl.Series]:
    """The times and ids that a GIS wrote as `ExtendedData`, by role; nothing if it has no times."""
    keys = [k for k in dict.fromkeys(chain.from_iterable(data)) if k not in ("lon", "lat")]
    found = {
        role: pl.Series(key, [point.get(key) for point in data], pl.String)
        for role in ("time", "date", "zone", "trip_id", "driver", "vehicle", "mode")
        for key in named_for(role, keys, options.columns)[:1]
    }
    kinds = {time_kind(found[role]) for role in ("time", "date") if role in found}
    return found if kinds & {"instant", "epoch"} or kinds == {"date", "clock"} else {}


def _with_axes(frame: pl.DataFrame) -> pl.DataFrame:
    numbers = frame["place"].str.extract_groups(r"^([^\s,]+)[\s,]+([^\s,]+)").struct
    return frame.drop("place").with_columns(lon=numbers[0], lat=numbers[1])
