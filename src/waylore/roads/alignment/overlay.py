"""Which line of an agency's layer each of our pieces is, by distance and direction."""

from typing import NamedTuple

import numpy as np
import shapely
from scipy.spatial import KDTree

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.geometry import Box, LocalProjection
from waylore.city import Access, City

REACH_M = 20.0
"""Two surveys of a street differ by a few metres, a carriageway and its road's centre by more."""
_MAX_TURN_RAD = np.radians(30)
_STEP_M = 6.0
_MAX_STRAIGHT_M = 50_000
"""A longer step between two vertices leads to a stray one, such as 0, 0."""
_TIE_M = 2.0
_MIN_SHARE = 0.5


class _Stations(NamedTuple):
    """Points at even steps along some lines."""

    line: Ints
    place: Floats  # [stations, 2], metres east and north
    heading: Floats  # [stations, 2], of length 1
    length_m: Floats  # that each stands for

    def take(self, rows: Array) -> "_Stations":
        return _Stations(self.line[rows], self.place[rows], self.heading[rows], self.length_m[rows])

    def keys(self) -> Floats:
        """Coordinates in which a crossing line is out of reach, whichever way either is drawn."""
        east, north = self.heading.T
        doubled_angle = np.column_stack([east**2 - north**2, 2 * east * north])
        return np.hstack([self.place, doubled_angle * REACH_M * 0.75])


def overlay(city: City, lines: Array, classes: Ints) -> Ints:
    """The class of the lines that run along more than half of each piece, or -1.

    A line whose own class is -1 still takes part, so that its street gets no neighbour's class.
    """
    network, frame, box = (
        city.network,
        LocalProjection.around(city.network.lon, city.network.lat),
        city.box,
    )
    ours = _stations(network.lon, network.lat, ragged.owners(network.vertex_offsets), frame, box)
    parts, feature = shapely.get_parts(lines, return_index=True)
    points, part = shapely.get_coordinates(parts, return_index=True)
    theirs = _stations(points[:, 0], points[:, 1], part, frame, box.grown(REACH_M))
    found = np.full(len(city.pieces), -1)
    if not len(theirs.line):
        return found

    near, partner = _nearest(ours, theirs)
    ours, theirs = ours.take(near), theirs.take(partner)
    kept = _has_best_claim(city, ours, theirs) & (classes[feature[theirs.line]] >= 0)
    width = max(classes.max() + 1, 1)
    pairs, pair = np.unique(
        ours.line[kept] * width + classes[feature[theirs.line[kept]]], return_inverse=True
    )
    piece, shared_m = pairs // width, np.bincount(pair, ours.length_m[kept])
    most = shared_m > _MIN_SHARE * network.length_m[2 * piece]
    found[piece[most]] = pairs[most] % width
    return found


def _stations(lon: Floats, lat: Floats, line: Ints, frame: LocalProjection, box: Box) -> _Stations:
    """Stations on those straight stretches of the lines that come near a box."""
    near = (np.maximum(lon[:-1], lon[1:]) >= box.west) & (np.minimum(lon[:-1], lon[1:]) <= box.east)
    near &= np.maximum(lat[:-1], lat[1:]) >= box.south
    near &= np.minimum(lat[:-1], lat[1:]) <= box.north
    start = np.flatnonzero(near & (line[:-1] == line[1:]))
    vertices = np.column_stack(frame.to_metres(lon, lat))
    step = vertices[start + 1] - vertices[start]
    length_m = np.hypot(*step.T)
    counts = np.ceil(length_m / _STEP_M).astype(np.int64) * (length_m <= _MAX_STRAIGHT_M)
    stretch = np.repeat(np.arange(len(start)), counts)
    share = (np.arange(len(stretch)) - ragged.offsets_from(counts)[stretch] + 0.5) / counts[stretch]
    return _Stations(
        line[start][stretch],
        vertices[start][stretch] + step[stretch] * share[:, None],
        step[stretch] / length_m[stretch, None],
        length_m[stretch] / counts[stretch],
    )


def _nearest(stations: _Stations, others: _Stations) -> tuple[Ints, Ints]:
    """The stations that have another abreast of them and parallel, and the nearest such."""
    _, other = KDTree(others.keys()).query(stations.keys(), distance_upper_bound=1.3 * REACH_M)
    rows = np.flatnonzero(other < len(others.line))
    stations, others = stations.take(rows), others.take(other[rows])
    parallel = np.abs(np.vecdot(stations.heading, others.heading)) >= np.cos(_MAX_TURN_RAD)
    abreast = np.abs(np.vecdot(stations.place - others.place, others.heading)) <= _STEP_M
    kept = rows[parallel & abreast & (np.abs(_offset_m(stations, others)) <= REACH_M)]
    return kept, other[kept]


def _offset_m(stations: _Stations, others: _Stations) -> Floats:
    """How far each station lies to the right of the other's line."""
    east, north = (stations.place - others.place).T
    return np.asarray(east * others.heading[:, 1] - north * others.heading[:, 0])


def _has_best_claim(city: City, ours: _Stations, theirs: _Stations) -> Bools:
    """Whether no other piece is nearer to the line, unless it is the opposite carriageway.

    Otherwise a side road or alley that the agency does not list takes the main road's class.
    """
    rival = np.arange(len(ours.line))
    if len(rival):
        rows, nearest = _nearest(theirs, ours)
        rival[rows] = nearest
    rivals = ours.take(rival)
    as_near = np.abs(_offset_m(ours, theirs)) <= np.abs(_offset_m(rivals, theirs)) + _TIE_M
    wrong_way = (city.network.access == Access.WRONG_WAY).reshape(-1, 2)
    flow = wrong_way[:, 1].astype(int) - wrong_way[:, 0]
    opposed = flow[ours.line] * flow[rivals.line] * np.vecdot(ours.heading, rivals.heading) < 0
    road_class = city.network.road_class[::2]
    return np.asarray(as_near | (opposed & (road_class[ours.line] == road_class[rivals.line])))
