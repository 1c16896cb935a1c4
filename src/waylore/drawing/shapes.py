"""Points, lines and rings in Mercator units, with their boxes."""

from typing import Literal, NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore._core.geometry import mercator
from waylore.city.model import City


class Shapes(NamedTuple):
    """Runs of vertices, none of them empty."""

    offsets: Ints
    points: Floats  # [vertices, 2]
    boxes: Floats  # [shapes, 4]: west, south, east, north

    @classmethod
    def of(cls, offsets: Ints, lon: Floats, lat: Floats) -> "Shapes":
        points = np.column_stack(mercator(lon, lat))
        corners = [extreme.reduceat(points, offsets[:-1]) for extreme in (np.minimum, np.maximum)]
        return cls(np.array(offsets, np.int64), points, np.hstack(corners))

    def take(self, rows: Ints) -> "Shapes":
        offsets, vertices = ragged.take(self.offsets, rows)
        return Shapes(offsets, self.points[vertices], self.boxes[rows])


def piece_shapes(city: City) -> Shapes:
    """Call it through `city.derived`."""
    return Shapes.of(city.network.vertex_offsets, city.network.lon, city.network.lat)


def point_shapes(city: City, layer: Literal["pois", "signals"]) -> Shapes:
    """Call it through `city.derived`."""
    table = getattr(city, layer)
    return Shapes.of(np.arange(len(table) + 1), table["lon"].to_numpy(), table["lat"].to_numpy())
