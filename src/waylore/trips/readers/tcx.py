"""Garmin's Training Center XML: each activity or course is a recording, with its laps joined."""

from pathlib import Path

import polars as pl

from waylore.trips.options import ReadOptions
from waylore.trips.readers.frames import as_recordings
from waylore.trips.readers.table import read_fixes
from waylore.trips.readers.xml_events import XmlHandler
from waylore.trips.rows import RowBuffer

_BATCH_POINTS = 200_000
_RECORDINGS = ("Activity", "Course")
_COLUMNS = {
    "LongitudeDegrees": "lon",
    "LatitudeDegrees": "lat",
    "Time": "time_utc",
    "Speed": "speed_mps",
}
_SCHEMA = {**dict.fromkeys(_COLUMNS.values(), pl.String), "name": pl.String, "part": pl.Int32}


class _TcxHandler(XmlHandler):
    def __init__(self, file: str, options: ReadOptions, rows: RowBuffer) -> None:
        super().__init__(file)
        self._options, self._rows = options, rows
        self._points: list[tuple[str | int | None, ...]] = []
        self._point: dict[str, str] = {}
        self._name, self._part = "", 0

    def opened(self, tag: str, attributes: dict[str, str]) -> None:
        if tag == "Trackpoint":
            self._point = {}
        elif tag in _RECORDINGS:
            self._name, self._part = "", self._part + 1

    def closed(self, tag: str, text: str) -> None:
        if tag in _COLUMNS:
            self._point[tag] = text
        elif tag == "Name" and self.open[-1] == "Course":
            self._name = text
        elif tag == "Trackpoint" and "LatitudeDegrees" not in self._point:
            self._rows.report.tally("not fixes", "records without a position", 1)
        elif tag == "Trackpoint":
            self._points.append((*map(self._point.get, _COLUMNS), self._name, self._part))
            if len(self._points) == _BATCH_POINTS:
                self.flush()

    def flush(self) -> None:
        points, self._points = pl.DataFrame(self._points, _SCHEMA, orient="row"), []
        read_fixes([as_recordings(points)], self.file, self._options, self._rows)


def read_tcx(path: Path, file: str, options: ReadOptions, rows: RowBuffer) -> None:
    """Append the trackpoints that have a position."""
    handler = _TcxHandler(file, options, rows)
    handler.parse(path, "TCX")
    handler.flush()
