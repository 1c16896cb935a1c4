"""What a caller puts on the map."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from waylore._core.arrays import Floats, Ints
from waylore.city.model import City

Role: TypeAlias = Literal["rest", "trip", "suspect", "fixes"]
MarkKind: TypeAlias = Literal["start", "end", "now", "point"]


class Line(NamedTuple):
    """Positions in the order of travel. A NaN between two of them breaks the line."""

    lon: Floats
    lat: Floats
    role: Role = "trip"
    """`trip` is in focus, the `rest` is paler, `suspect` stands out, and `fixes` are dots."""


class Mark(NamedTuple):
    """A place to point out. A `point` shows its short label; the others show their kind."""

    lon: float
    lat: float
    kind: MarkKind = "point"
    label: str = ""


def end_marks(line: Line, last: Literal["end", "now"] | None = "end") -> list[Mark]:
    """The start of a line, and its last position as the end, as now, or not at all."""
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
