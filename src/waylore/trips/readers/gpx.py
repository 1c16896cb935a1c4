"""GPX tracks, or the routes of a file that has no track points."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal
from xml.parsers import expat

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._io import limits
from waylore.errors import InputError
from waylore.trips.options import ReadOptions
from waylore.trips.readers.coordinates import PositionConverter, read_coordinates
from waylore.trips.readers.measures import read_sensor
from waylore.trips.readers.times import read_times
from waylore.trips.rows import RowBuffer

_BATCH_POINTS = 200_000
_READ_BYTES = 1 << 20
_SENSOR_TAGS = {
    **dict.fromkeys(("course", "bearing", "heading"), "heading_deg"),
    "speed": "speed_mps",
    **dict.fromkeys(("accuracy", "hacc", "hAcc"), "accuracy_m"),
}
"""GPX 1.0's elements, and the usual extensions of 1.1. Their speeds are in m/s."""


class _GpxLines:
    """A batch of tracks or routes. Each starts with a placeholder row, unless it is continued."""

    def __init__(self, first: int = 0, carried: str | None = None) -> None:
        self.first = first
        """The first line's number in the file."""
        self.names = [] if carried is None else [carried]
        self.starts: list[int] = []
        self.lon: list[str | None] = []
        self.lat: list[str | None] = []
        self.time: list[str | None] = []
        self.sensors: dict[str, dict[int, str]] = {}
        """By role, the text of each row that has one."""

    def begin(self) -> None:
        self.names.append("")
        self.starts.append(len(self.lon))
        self.add({})

    def add(self, attributes: dict[str, str]) -> None:
        self.lon.append(attributes.get("lon"))
        self.lat.append(attributes.get("lat"))
        self.time.append(None)


class _GpxHandler:
    """Expat's handlers. Namespace prefixes are ignored: apps often forget to declare them."""

    def __init__(self, kind: Literal["trk", "rte"], file: str, give: Callable[[_GpxLines], None]):
        self.lines = _GpxLines()
        self.counts = {"wpt": 0, "trkpt": 0, "rtept": 0}
        self._line, self._point, self._file, self._give = kind, f"{kind}pt", file, give
        self._open = [""]
        self._text: list[str] = []
        self._characters = 0

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        tag = tag.rpartition(":")[2]
        if tag == self._line and self._open[-1] == "gpx":
            self._with_room().begin()
        elif tag == self._point and self.lines.names:
            self._with_room().add(attributes)
        if tag in self.counts:
            self.counts[tag] += 1
        if len(self._open) > limits.NESTING.most:
            raise limits.NESTING.error(self._file)
        self._open.append(tag)
        self._text, self._characters = [], 0

    def text(self, text: str) -> None:
        self._text.append(text)
        self._characters += len(text)
        if self._characters > limits.LINE.most:
            raise limits.LINE.error(self._file)

    def end(self, _: str) -> None:
        tag, parent, lines = self._open.pop(), self._open[-1], self.lines
        if tag == "time" and parent == self._point and lines.names:
            lines.time[-1] = "".join(self._text).strip() or None
        # A line that continues from an earlier batch keeps the name that it had there.
        elif tag == "name" and parent == self._line and lines.starts:
            lines.names[-1] = "".join(self._text).strip()
        elif tag in _SENSOR_TAGS and self._point in self._open and lines.names:
            lines.sensors.setdefault(_SENSOR_TAGS[tag], {})[len(lines.lon) - 1] = "".join(
                self._text
            )
        self._text, self._characters = [], 0

    def _with_room(self) -> _GpxLines:
        if len((full := self.lines).lon) >= _BATCH_POINTS:
            self._give(full)
            self.lines = _GpxLines(full.first + len(full.names) - 1, full.names[-1])
        return self.lines


def read_gpx(path: Path, file: str, options: ReadOptions, rows: RowBuffer) -> None:
    """Append each track as one recording. Its segments only mark lost reception, and are joined."""
    converter = PositionConverter(file, options.crs, options.datum, rows.report)

    def add(lines: _GpxLines, timed: bool = True) -> None:
        is_point = np.ones(len(lines.lon), np.bool_)
        is_point[lines.starts] = False
        # GPX allows decimal degrees only.
        x, y = (
            read_coordinates(pl.Series(v, dtype=pl.String), None) for v in (lines.lon, lines.lat)
        )
        lon, lat = converter.convert(x, y, is_point)
        cells = pl.Series(lines.time if timed else [None] * len(x), dtype=pl.String)
        times = read_times(cells, "instant")
        if options.timezone is None:
            times = times.with_columns(naive=False)  # GPX times are UTC by definition
        carried = [0] * (len(lines.names) - len(lines.starts))
        line = ragged.owners(np.array([*carried, *lines.starts, len(x)]))
        names = pl.Series(lines.names)[line]
        attrs = times.drop("time").with_columns(log=names, part=line + lines.first)
        values = {
            role: read_sensor(role, pl.Series(list(map(text.get, range(len(x)))), dtype=pl.String))
            for role, text in lines.sensors.items()
            if timed and options.columns.get(role, role)
        }
        time = times["time"].to_numpy()
        rows.add(lon, lat, time, attrs, values, file=file, recorded=True, speed_unit=1.0)

    content = _parse(path, file, _GpxHandler("trk", file, add))
    waypoints, track_points, route_points = content.counts.values()
    rows.report.tally("not fixes", "GPX waypoints", waypoints)
    rows.report.tally("not fixes", "GPX route points beside tracks", track_points and route_points)
    timed = bool(track_points or not route_points)  # a route point's time is when it was drawn
    if not timed:
        content = _parse(path, file, _GpxHandler("rte", file, partial(add, timed=False)))
    if content.lines.lon:
        add(content.lines, timed)
        converter.check()


def _parse(path: Path, file: str, content: _GpxHandler) -> _GpxHandler:
    def check_doctype(*declaration: object) -> None:
        if declaration[-1]:
            raise InputError(
                f"{file} declares XML entities or defaults, which GPX does not use and Waylore "
                "does not expand. Remove its <!DOCTYPE ...>."
            )

    parser = expat.ParserCreate()
    parser.buffer_text = True
    parser.StartDoctypeDeclHandler = check_doctype
    parser.StartElementHandler = content.start
    parser.EndElementHandler = content.end
    parser.CharacterDataHandler = content.text
    with path.open("rb") as raw:
        stream, fed = limits.unpacked(raw, path.suffix, file), 0
        try:
            # Expat rescans an unfinished tag at each read, so reads grow with the tag.
            while data := stream.read(max(_READ_BYTES, fed - parser.CurrentByteIndex)):
                parser.Parse(data := data if fed else data.lstrip())
                fed += len(data)
                limits.LINE.check(fed - parser.CurrentByteIndex, file)
            parser.Parse(b"", True)
        except InputError:
            raise
        except (expat.ExpatError, ValueError, LookupError) as error:
            raise InputError(f"{file} is not valid GPX in UTF-8: {error}.") from error
    return content
