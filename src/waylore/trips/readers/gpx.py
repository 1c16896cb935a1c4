"""GPX tracks, or the routes of a file that has no track points."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore.trips.options import ReadOptions
from waylore.trips.readers.coordinates import PositionConverter, read_coordinates
from waylore.trips.readers.measures import read_sensor
from waylore.trips.readers.times import read_times
from waylore.trips.readers.xml_events import XmlHandler
from waylore.trips.rows import RowBuffer

_BATCH_POINTS = 200_000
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


class _GpxHandler(XmlHandler):
    def __init__(self, kind: Literal["trk", "rte"], file: str, give: Callable[[_GpxLines], None]):
        super().__init__(file)
        self.lines = _GpxLines()
        self.counts = {"wpt": 0, "trkpt": 0, "rtept": 0}
        self._line, self._point, self._give = kind, f"{kind}pt", give

    def opened(self, tag: str, attributes: dict[str, str]) -> None:
        if tag == self._line and self.open[-1] == "gpx":
            self._with_room().begin()
        elif tag == self._point and self.lines.names:
            self._with_room().add(attributes)
        if tag in self.counts:
            self.counts[tag] += 1

    def closed(self, tag: str, text: str) -> None:
        parent, lines = self.open[-1], self.lines
        if tag == "time" and parent == self._point and lines.names:
            lines.time[-1] = text or None
        # A line that continues from an earlier batch keeps the name that it had there.
        elif tag == "name" and parent == self._line and lines.starts:
            lines.names[-1] = text
        elif tag in _SENSOR_TAGS and self._point in self.open and lines.names:
            lines.sensors.setdefault(_SENSOR_TAGS[tag], {})[len(lines.lon) - 1] = text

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

    content = _GpxHandler("trk", file, add)
    content.parse(path, "GPX")
    waypoints, track_points, route_points = content.counts.values()
    rows.report.tally("not fixes", "GPX waypoints", waypoints)
    rows.report.tally("not fixes", "GPX route points beside tracks", track_points and route_points)
    timed = bool(track_points or not route_points)  # a route point's time is when it was drawn
    if not timed:
        content = _GpxHandler("rte", file, partial(add, timed=False))
        content.parse(path, "GPX")
    if content.lines.lon:
        add(content.lines, timed)
        converter.check()
