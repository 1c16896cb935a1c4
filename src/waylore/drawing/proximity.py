"""What lies within a distance of a line."""

from typing import Any, NamedTuple

import numpy as np
import shapely

from waylore import ragged
from waylore.arrays import Ints
from waylore.city.model import City
from waylore.drawing.overlay import Line
from waylore.geometry import mercator


class Nearby(NamedTuple):
    """Rows of `city.pois`, `city.signals` and `city.pieces`, in the order the line passes them."""

    pois: Ints
    signals: Ints
    pieces: Ints


def nearby(city: City, line: Line, theta_m: float) -> Nearby:
    """Everything of which some part is within `theta_m` of the line."""
    points = np.column_stack(mercator(line.lon, line.lat))
    ends = np.stack([points, np.append(points[1:], points[-1:], axis=0)], axis=1)
    known = np.isfinite(ends).all(axis=(1, 2))
    edges, reach = shapely.linestrings(ends[known]), theta_m / np.cos(np.radians(line.lat[known]))
    found = []
    for tree in city.derived(_trees):
        edge, row = tree.query(edges, "dwithin", reach)
        row = row[np.lexsort((row, edge))]
        found.append(row[np.sort(np.unique(row, return_index=True)[1])])
    return Nearby(*found)


def _trees(city: City) -> list[Any]:
    network = city.network
    shapes = [
        shapely.points(*mercator(table["lon"].to_numpy(), table["lat"].to_numpy()))
        for table in (city.pois, city.signals)
    ]
    owner = ragged.owners(network.vertex_offsets)
    shapes.append(shapely.linestrings(*mercator(network.lon, network.lat), indices=owner))
    return [shapely.STRtree(column) for column in shapes]
