"""Water whose outline an extract has clipped: the sea, and wide rivers and lakes.

Closing an outline is a guess, and a wrong one puts a town under water. So the streets check every
guess, and water that is in doubt is left out.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
import shapely

from waylore._core.arrays import Array, Floats, Ints
from waylore._core.geometry import Box
from waylore.city.area import CELLS_PER_DEGREE, ROUNDING_CELLS, Area, cells_at
from waylore.city.extract import Extract
from waylore.city.prepared import UNITS_PER_DEGREE
from waylore.city.rules import HIGHWAYS, OPEN

_TILE = ROUNDING_CELLS / CELLS_PER_DEGREE
"""The sea is kept in the squares that a map is prepared in, so that each is the same in any run."""
_OFFSHORE_TILES = 4
_STRAY_SHARE = 0.02
"""Of streets in the water, or of a coast drawn backwards: maps have their slips."""
_VILLAGE_STREETS = 5
_LONGEST_CHORDS = 0.5
"""As a share of the banks that they join."""
_STREETS = [
    name for name, way in HIGHWAYS.items() if way.car == OPEN and way.road_class != "service"
]


class Streets:
    """The public roads that must stand on dry land."""

    def __init__(self, extract: Extract) -> None:
        self._extract = extract

    @cached_property
    def _lines(self) -> Any:
        ways = self._extract.ways.having(["highway"], ["bridge", "tunnel"]).filter(
            pl.col("highway").is_in(_STREETS), pl.col("bridge", "tunnel").fill_null("no") == "no"
        )
        return shapely.STRtree(self._extract.lines(ways["nodes"]))

    @cached_property
    def _middles(self) -> Any:
        lines = self._lines.geometries
        return shapely.STRtree(shapely.line_interpolate_point(lines, 0.5, normalized=True))

    def __len__(self) -> int:
        return len(self._lines)

    def inside(self, areas: Array) -> Ints:
        return _counts(self._middles, areas, "contains")

    def crossing(self, lines: Array) -> Ints:
        return _counts(self._lines, lines, "intersects")


def clipped_water(outline: Any, streets: Streets) -> Any:
    """The water between banks whose loose ends face each other; None if that is in doubt."""
    ends = shapely.get_coordinates(outline.boundary)
    gaps = np.linalg.norm(ends[:, None] - ends, axis=2)
    np.fill_diagonal(gaps, np.inf)
    partner = gaps.argmin(axis=1)
    if (partner[partner] != np.arange(len(ends))).any():
        return None
    chords = shapely.linestrings(np.stack([ends, ends[partner]], axis=1))
    chords = chords[partner > np.arange(len(ends))]
    if shapely.length(chords).sum() > _LONGEST_CHORDS * outline.length:
        return None
    water = shapely.build_area(shapely.union_all([outline, *chords]))
    return None if streets.inside(np.array([water]))[0] else water


def find_sea(coast: Array, box: Box, area: Area, streets: Streets) -> tuple[Array, Ints]:
    """The sea in square tiles, and the cells of each. A coastline has the land on its left."""
    tiles = _tiles_near(coast, area)
    frame = shapely.union_all(shapely.box(*(tiles * _TILE).T, *((tiles + 1) * _TILE).T))
    coast = shapely.get_parts(shapely.line_merge(shapely.multilinestrings(coast), directed=True))
    loose = coast[~shapely.is_closed(coast)]
    tails, heads = (
        shapely.get_coordinates(ends[shapely.intersects(frame, ends)])
        for ends in (shapely.get_point(loose, -1), shapely.get_point(loose, 0))
    )
    links = list(_links(tails, heads, coast, box, streets))
    if len(tails) or len(heads):  # the coast goes on where the file stops, and nobody knows how
        frame = frame.intersection(shapely.box(*box))
    if not frame.area:
        return coast[:0], tiles[:0]
    edges = shapely.union_all([*coast, *links, *shapely.boundary(shapely.get_parts(frame))])
    faces = shapely.get_parts(shapely.polygonize([edges]))
    faces = faces[shapely.contains(frame, shapely.point_on_surface(faces))]
    left, right = (_counts(probes, faces, "contains") for probes in _beside(coast))
    wet = (left < _STRAY_SHARE * right) & (streets.inside(faces) <= _STRAY_SHARE * len(streets))
    parts = np.array(list(_cut(shapely.union_all(faces[wet]), tiles)))
    # An island whose own coast is missing keeps its tile dry.
    kept = (shapely.area(parts) > 0) & (streets.inside(parts) < _VILLAGE_STREETS)
    within = (np.indices((ROUNDING_CELLS,) * 2).reshape(2, 1, -1) + 0.5) / CELLS_PER_DEGREE
    return parts[kept], cells_at(*(tiles[kept].T[:, :, None] * _TILE + within))


def _counts(tree: Any, shapes: Array, predicate: str) -> Ints:
    return np.bincount(tree.query(shapes, predicate)[0], minlength=len(shapes))


def _tiles_near(coast: Array, area: Area) -> Ints:
    """Columns and rows, in order."""
    touched = np.unique(np.floor(shapely.get_coordinates(coast) / _TILE).astype(int), axis=0)
    steps = np.indices((2 * _OFFSHORE_TILES + 1,) * 2).reshape(2, -1).T - _OFFSHORE_TILES
    tiles = np.unique((touched[:, None] + steps).reshape(-1, 2), axis=0)
    tiles = tiles[(np.abs((tiles + 0.5) * _TILE) < [180, 90]).all(axis=1)]
    return np.asarray(tiles[area.holds(cells_at(*((tiles + 0.5) * _TILE).T))])


def _links(tails: Floats, heads: Floats, coast: Array, box: Box, streets: Streets) -> Iterator[Any]:
    """From each loose end across a gap, or to the file's edge: the shortest that cuts nothing."""
    ends = np.concatenate([tails, heads])
    is_tail = np.arange(len(ends)) < len(tails)
    loose, tree = np.ones(len(ends), bool), shapely.STRtree(coast)
    west, south, east, north = box.grown(1)
    for end, (lon, lat) in enumerate(ends):
        if not loose[end]:
            continue
        others = np.flatnonzero(loose & (is_tail != is_tail[end]))
        others = others[np.argsort(np.linalg.norm(ends[others] - ends[end], axis=1))[:1]]
        goals = [*ends[others], (west, lat), (east, lat), (lon, south), (lon, north)]
        links = shapely.linestrings([[(lon, lat), goal] for goal in goals])
        clear = _counts(tree, links, "crosses") + streets.crossing(links) == 0
        if clear.any():
            best = np.where(clear, shapely.length(links), np.inf).argmin()
            loose[[end, *others[best:]]] = False
            yield links[best]


def _beside(coast: Array) -> list[Any]:
    """Points just left of every edge of the coast, and just right."""
    points, line = shapely.get_coordinates(coast, return_index=True)
    start = np.flatnonzero(line[1:] == line[:-1])
    step = points[start + 1] - points[start]
    left = step[:, ::-1] * [-1, 1] / np.linalg.norm(step, axis=1)[:, None] / UNITS_PER_DEGREE
    middle = points[start] + step / 2
    return [shapely.STRtree(shapely.points(middle + side * left)) for side in (1, -1)]


def _cut(sea: Any, tiles: Ints) -> Iterator[Any]:
    """The sea's part in each tile. Halving keeps a long coast from being read for every one."""
    bounds = shapely.box(*tiles.min(axis=0) * _TILE, *(tiles.max(axis=0) + 1) * _TILE)
    parts = shapely.get_parts(sea.intersection(bounds))
    sea = shapely.multipolygons(parts[shapely.area(parts) > 0])
    if len(tiles) == 1:
        yield shapely.normalize(shapely.set_precision(sea, 1 / UNITS_PER_DEGREE))
    else:
        for half in np.array_split(tiles, 2):
            yield from _cut(sea, half)
