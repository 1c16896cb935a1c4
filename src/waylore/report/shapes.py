"""Coordinates as a page holds them: whole web-Mercator pixels, each counted from the one before."""

from typing import TypeAlias

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore._core.geometry import EARTH_RADIUS_M, mercator

ZOOM = 18
"""The zoom at which a pixel is one unit: 0.6 m at the equator, and less elsewhere."""

Packed: TypeAlias = dict[str, list[int]]


def pixels(lon: Floats, lat: Floats) -> Ints:
    """[points, 2], from the world's north-west corner."""
    east, north = mercator(lon, lat)
    turns = np.column_stack([east, -north]) / (2 * np.pi * EARTH_RADIUS_M)
    return np.asarray(np.rint((turns + 0.5) * 256 * 2**ZOOM), np.int64)


def point(lon: float, lat: float) -> list[int]:
    """One place."""
    return [int(value) for value in pixels(np.array([lon]), np.array([lat]))[0]]


def pack(points: Ints, offsets: Ints) -> Packed:
    """Lines, as `Lines` in data.js reads them."""
    steps = np.diff(points, axis=0, prepend=np.zeros((1, 2), np.int64))
    return {"counts": np.diff(offsets).tolist(), "steps": steps.ravel().tolist()}


def simplified(points: Ints, offsets: Ints, most: int) -> tuple[Ints, Ints]:
    """Lines of two points or more, straightened as little as leaves about `most` points."""
    if len(points) <= most:
        return points, offsets
    import shapely

    lines = shapely.linestrings(points, indices=ragged.owners(offsets))
    for tolerance in 2.0 ** np.arange(1, 14):
        lines = shapely.simplify(lines, tolerance, preserve_topology=False)
        if (counts := shapely.get_num_coordinates(lines)).sum() <= max(most, 3 * len(lines)):
            break
    return shapely.get_coordinates(lines).astype(np.int64), ragged.offsets_from(counts)


def evenly(count: int, most: int) -> Ints:
    """Up to `most` positions among `count`, with the first and the last."""
    return np.asarray(np.rint(np.linspace(0, count - 1, min(count, most))), np.int64)
