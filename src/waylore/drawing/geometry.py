"""The geometry of a picture: its viewport, the caller's lines and markers, and the map's shapes."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore._core.geometry import EARTH_RADIUS_M, METRES_PER_DEGREE, mercator
from waylore._core.jit import kernel
from waylore.city.model import City
from waylore.errors import InputError

_MIN_SIZE_PX, _MAX_SIZE_PX = 128, 4096

Role: TypeAlias = Literal["expected", "rest", "trip", "suspect", "fixes"]
MarkKind: TypeAlias = Literal["start", "end", "now", "point", "halt"]


class View(NamedTuple):
    """The square that a picture shows, north up. `west`, `north` and `pixel` are Mercator units."""

    west: float
    north: float
    pixel: float
    size_px: int

    @classmethod
    def around(
        cls,
        lon: Floats,
        lat: Floats,
        *,
        margin: float = 0.1,
        least_width_m: float = 400,
        size_px: int = 768,
    ) -> "View":
        """Centred on the points' bounding box, with a share `margin` left free on each side."""
        if not _MIN_SIZE_PX <= size_px <= _MAX_SIZE_PX:
            raise InputError(
                f"A picture is {_MIN_SIZE_PX} to {_MAX_SIZE_PX} pixels wide, not {size_px}."
            )
        known = np.isfinite(lon) & np.isfinite(lat)
        if not known.any():
            raise InputError("A picture needs at least one position to show.")
        x, y = mercator(lon[known], lat[known])
        middle_x, middle_y = (x.min() + x.max()) / 2, (y.min() + y.max()) / 2
        least = max(least_width_m, 10) * np.cosh(middle_y / EARTH_RADIUS_M)
        width = max(max(np.ptp(x), np.ptp(y)) / (1 - 2 * margin), least)
        west, north = middle_x - width / 2, middle_y + width / 2
        return cls(float(west), float(north), float(width / size_px), size_px)

    @property
    def pixel_m(self) -> float:
        """The ground resolution at the centre, in metres per pixel."""
        middle_y = self.north - self.pixel * self.size_px / 2
        return float(self.pixel / np.cosh(middle_y / EARTH_RADIUS_M))

    @property
    def width_m(self) -> float:
        return self.pixel_m * self.size_px

    def pixels(self, lon: Floats, lat: Floats) -> tuple[Floats, Floats]:
        """Pixel coordinates: x from the left edge, and y from the top."""
        return self.project(*mercator(lon, lat))

    def degrees(self, right_px: Floats, down_px: Floats) -> tuple[Floats, Floats]:
        """The inverse of `pixels`."""
        y = (self.north - down_px * self.pixel) / EARTH_RADIUS_M
        lon = (self.west + right_px * self.pixel) / METRES_PER_DEGREE
        return lon, np.degrees(np.arctan(np.sinh(y)))

    def project(self, x: Floats, y: Floats) -> tuple[Floats, Floats]:
        """Like `pixels`, for Mercator coordinates."""
        return (x - self.west) / self.pixel, (self.north - y) / self.pixel


class Line(NamedTuple):
    """Positions in the order of travel. A NaN between two of them breaks the line."""

    lon: Floats
    lat: Floats
    role: Role = "trip"
    """`trip` is blue, its `rest` pale blue, `suspect` red, `expected` green; `fixes` are dots."""


class Mark(NamedTuple):
    """A marker. A `point` or `halt` is tagged with its short label, the others with their kind."""

    lon: float
    lat: float
    kind: MarkKind = "point"
    label: str = ""


def end_marks(line: Line, last: Literal["end", "now"] | None = "end") -> list[Mark]:
    """Markers for a line's first position and, unless `last` is None, for its last."""
    marks = [Mark(float(line.lon[0]), float(line.lat[0]), "start")]
    if last:
        marks.append(Mark(float(line.lon[-1]), float(line.lat[-1]), last))
    return marks


def segment_marks(city: City, segments: Ints, labels: Sequence[str]) -> list[Mark]:
    """A labelled point half-way along each segment."""
    network, marks = city.network, []
    for segment, label in zip(segments, labels, strict=True):
        vertices = slice(*network.vertex_offsets[segment >> 1 :][:2])
        along_m = network.along_m[vertices]
        lon, lat = (
            float(np.interp(along_m[-1] / 2, along_m, column[vertices]))
            for column in (network.lon, network.lat)
        )
        marks.append(Mark(lon, lat, "point", label))
    return marks


class MapShapes(NamedTuple):
    """Points, lines or rings as ragged arrays of vertices. Each has at least one vertex."""

    offsets: Ints
    points: Floats  # [vertices, 2]
    boxes: Floats  # [shapes, 4]: west, south, east, north

    @classmethod
    def of(cls, offsets: Ints, lon: Floats, lat: Floats) -> "MapShapes":
        points = np.column_stack(mercator(lon, lat))
        corners = [extreme.reduceat(points, offsets[:-1]) for extreme in (np.minimum, np.maximum)]
        return cls(np.array(offsets, np.int64), points, np.hstack(corners))

    def take(self, rows: Ints) -> "MapShapes":
        offsets, vertices = ragged.take(self.offsets, rows)
        return MapShapes(offsets, self.points[vertices], self.boxes[rows])


def piece_shapes(city: City) -> MapShapes:
    """The centre line of each road piece. Cache it with `city.derived`."""
    return MapShapes.of(city.network.vertex_offsets, city.network.lon, city.network.lat)


def point_shapes(city: City, layer: Literal["pois", "signals"]) -> MapShapes:
    """The points of a layer. Cache them with `city.derived`."""
    table = getattr(city, layer)
    return MapShapes.of(np.arange(len(table) + 1), table["lon"].to_numpy(), table["lat"].to_numpy())


@kernel
def query_boxes(boxes: Floats, west: float, south: float, east: float, north: float) -> Ints:
    """The rows of the bounding boxes that overlap the given one."""
    rows, count = np.empty(len(boxes) + 1, np.int64), 0
    for row in range(len(boxes)):
        rows[count] = row
        across = (boxes[row, 0] < east) & (boxes[row, 2] > west)
        count += across & (boxes[row, 1] < north) & (boxes[row, 3] > south)
    return rows[:count]
