"""GPX tracks, or the routes of a file that has no track points."""

import gzip
from pathlib import Path
from xml.parsers import expat

import numpy as np
import polars as pl

from waylore import ragged
from waylore.errors import InputError
from waylore.trips.options import Options
from waylore.trips.positions import Placer, read_coordinates
from waylore.trips.rows import Rows
from waylore.trips.times import read_times


class _Lines:
    """The tracks, or the routes, of a file. Each starts with a row that is no point."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.starts: list[int] = []
        self.lon: list[str | None] = []
        self.lat: list[str | None] = []
        self.time: list[str | None] = []

    @property
    def points(self) -> int:
        return len(self.lon) - len(self.starts)

    def begin(self) -> None:
        self.names.append("")
        self.starts.append(len(self.lon))
        self.add({})

    def add(self, attributes: dict[str, str]) -> None:
        self.lon.append(attributes.get("lon"))
        self.lat.append(attributes.get("lat"))
        self.time.append(None)


class _Content:
    """Collects what the parser meets. Prefixes are ignored: apps often forget to declare them."""

    def __init__(self) -> None:
        self.lines = {"trk": _Lines(), "rte": _Lines()}
        self.waypoints = 0
        self._open = [""]
        self._text = ""

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        tag = tag.rpartition(":")[2]
        if tag in self.lines and self._open[-1] == "gpx":
            self.lines[tag].begin()
        elif tag in ("trkpt", "rtept") and self.lines[tag[:3]].names:
            self.lines[tag[:3]].add(attributes)
        self.waypoints += tag == "wpt"
        self._open.append(tag)
        self._text = ""

    def text(self, text: str) -> None:
        self._text += text

    def end(self, _: str) -> None:
        tag, parent = self._open.pop(), self._open[-1]
        lines = self.lines.get(parent[:3])
        if lines and lines.names:
            if tag == "time" and parent in ("trkpt", "rtept"):
                lines.time[-1] = self._text.strip() or None
            elif tag == "name" and parent in self.lines:
                lines.names[-1] = self._text.strip()
        self._text = ""


def read_gpx(path: Path, file: str, options: Options, rows: Rows) -> None:
    """Add each track as one recording, whatever its segments: they only mark lost reception."""
    content = _parse(path, file)
    tracks, routes = content.lines["trk"], content.lines["rte"]
    rows.account.tally("not fixes", "GPX waypoints", content.waypoints)
    rows.account.tally(
        "not fixes", "GPX route points beside tracks", tracks.points and routes.points
    )
    lines = tracks if tracks.points or not routes.points else routes
    if not lines.names:
        return
    is_point = np.ones(len(lines.lon), np.bool_)
    is_point[lines.starts] = False
    x = read_coordinates(pl.Series(lines.lon, dtype=pl.String), "lon")
    y = read_coordinates(pl.Series(lines.lat, dtype=pl.String), "lat")
    placer = Placer(file, options.crs, options.datum, rows.account)
    lon, lat = placer.place(x, y, is_point)
    placer.check()
    # A route point's time is when it was drawn.
    cells = pl.Series(lines.time if lines is tracks else [None] * len(x), dtype=pl.String)
    times = read_times(cells, "instant")
    if options.timezone is None:
        times = times.with_columns(naive=False)  # GPX times are UTC by definition
    part = ragged.owners(np.array([*lines.starts, len(x)]))
    labels = times.drop("time").with_columns(log=pl.Series(lines.names)[part], part=part)
    rows.add(lon, lat, times["time"].to_numpy(), labels, file=file, recorded=True)


def _parse(path: Path, file: str) -> _Content:
    content = _Content()
    parser = expat.ParserCreate()
    parser.buffer_text = True
    parser.StartElementHandler = content.start
    parser.EndElementHandler = content.end
    parser.CharacterDataHandler = content.text
    data = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
    try:
        parser.Parse(data.lstrip(), True)
    except (expat.ExpatError, ValueError, LookupError) as error:
        raise InputError(f"{file} is not whole GPX in UTF-8: {error}.") from error
    return content
