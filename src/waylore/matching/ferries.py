"""Ferries as candidates for a fix on open water: a boat does not keep to the line on the map."""

import numpy as np

from waylore._core.arrays import Array
from waylore._core.geometry import mercator
from waylore._core.jit import lean_kernel
from waylore.city.model import City, SegmentFlag
from waylore.city.spatial_index import MercatorPoint, RoadGrid, project_on_piece

FERRY_RADIUS_M = 500.0
"""How far a boat may stray from its line."""

_FERRY = np.dtype(
    [
        ("piece", "i4"),
        ("length_m", "f4"),
        ("x", "f8"),  # the centre of a square that holds it, in Mercator units
        ("y", "f8"),
        ("half_side", "f8"),
    ]
)


def list_ferries(city: City) -> Array:
    """The city's ferry pieces, as `_FERRY` records."""
    network = city.network
    pieces = np.unique(np.flatnonzero(city.flagged(SegmentFlag.FERRY)) >> 1)
    ferries = np.empty(len(pieces), _FERRY)
    for index, piece in enumerate(pieces):
        line = slice(*network.vertex_offsets[piece : piece + 2])
        x, y = mercator(network.lon[line], network.lat[line])
        centre = (x.min() + x.max()) / 2, (y.min() + y.max()) / 2
        ferries[index] = piece, network.length_m[2 * piece], *centre, max(np.ptp(x), np.ptp(y)) / 2
    return ferries


@lean_kernel
def find_near_ferries(grid: RoadGrid, ferries: Array, point: MercatorPoint, hits: Array) -> int:
    """Write the ferries that pass a point within `FERRY_RADIUS_M` to `hits`, nearest first."""
    count, reach = 0, FERRY_RADIUS_M / point.scale
    for ferry in ferries:
        if max(abs(point.x - ferry.x), abs(point.y - ferry.y)) > ferry.half_side + reach:
            continue
        distance_m, along_m = project_on_piece(grid, ferry.piece, 0.0, ferry.length_m, point)
        if distance_m > FERRY_RADIUS_M or not 1 < along_m < ferry.length_m - 1:
            continue  # a point behind the quay is on land
        slot = count
        while slot > 0 and hits[slot - 1].distance_m > distance_m:
            if slot < len(hits):
                hits[slot] = hits[slot - 1]
            slot -= 1
        if slot < len(hits):
            hit = hits[slot]
            hit.piece, hit.along_m, hit.distance_m = ferry.piece, along_m, distance_m
        count = min(count + 1, len(hits))
    return count


@lean_kernel
def straying_nats(distance_m: float) -> float:
    """The most that a fix this far from a ferry's line costs. It is less than an outlier."""
    return 3.0 + distance_m / FERRY_RADIUS_M
