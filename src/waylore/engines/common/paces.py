"""How long a fleet takes on each part of each road, in seconds per metre.

A segment is cut into cells of about 20 m. The fixes of a trip are a sample of where it spent its
time, so the cells show where vehicles queue, even if the fixes are minutes apart.
"""

from typing import NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore.city import ROAD_CLASSES, City
from waylore.engines.common.state import KnownSegments
from waylore.matching import MatchedTrips
from waylore.tasks.gaps import RoutedGaps, thousandths

_CELL_M = 20.0
_PRIOR_TRAVERSALS = 3.0
_PRIOR_FIXES = 4.0
_SLOWEST_MPS = 0.3
_LONGEST_STEP_S = 300.0


class Paces(NamedTuple):
    """What was learnt, for the known segments."""

    class_ratio: Floats
    """[2, road classes]: `usual` and `moving` over the free-flow pace, for the other segments."""
    usual: Floats
    """Total time over total distance, waits included."""
    moving: Floats
    """One over the mean speed by distance, which waits hardly change."""
    cell_offsets: Ints
    cell_ratio: Floats
    """Each cell's pace over its segment's `usual`."""


class RouteClocks(NamedTuple):
    """The running time along routes at the edges of their cells, by three kinds of pace."""

    edge_mm: Ints
    usual_ms: Ints
    moving_ms: Ints
    cell_ms: Ints


def learn_paces(matched: MatchedTrips, known: KnownSegments) -> Paces:
    """Each pace is shrunk towards a coarser one: a cell's to its segment's, that to its class's."""
    city, routes, network = matched.city, matched.routes, matched.city.network
    metres, free_flow = routes.metres.astype(float), 1 / network.speed_mps.astype(float)
    seconds = np.minimum(matched.exit - matched.enter, metres / _SLOWEST_MPS)
    speed_mps = np.minimum(metres / np.maximum(seconds, 1e-3), 2 / free_flow[routes.segment])
    driven_m = np.bincount(routes.segment, metres, len(city))
    prior_m = _PRIOR_TRAVERSALS * network.length_m

    def shrunk(per_row: Floats, prior: Floats) -> tuple[Floats, Floats]:
        total = np.bincount(routes.segment, per_row, len(city))
        found, expected = (
            np.bincount(network.road_class, one, len(ROAD_CLASSES))
            for one in (total, driven_m * prior)
        )
        ratio = (found + 0.01 * found.sum() + 1) / (expected + 0.01 * expected.sum() + 1)
        return ratio, (total + prior_m * prior * ratio[network.road_class]) / (driven_m + prior_m)

    usual_ratio, usual = shrunk(seconds, free_flow)
    speed_ratio, speed = shrunk(metres * speed_mps, 1 / free_flow)
    segments = known_segments(city, known)
    return Paces(
        np.stack([usual_ratio, 1 / speed_ratio]),
        usual[segments].astype(np.float32),
        (1 / speed[segments]).astype(np.float32),
        *_learn_cells(matched, known, usual[segments]),
    )


def known_segments(city: City, known: KnownSegments) -> Ints:
    """The city's number for each known segment. The city must be the one that they came from."""
    return np.argsort(known.rows(city), kind="stable")[: len(known)]


def _learn_cells(matched: MatchedTrips, known: KnownSegments, usual: Floats) -> tuple[Ints, Floats]:
    city, routes, trips = matched.city, matched.routes, matched.trips
    length_m = city.network.length_m[known_segments(city, known)]
    counts = np.ceil(length_m / _CELL_M).astype(np.int64)
    offsets, cell_m = ragged.offsets_from(counts), length_m / counts

    def cells(segment: Ints, offset_m: Floats) -> Ints:
        row = known.rows(city)[segment]
        return np.asarray(
            offsets[row] + (offset_m / cell_m[row]).astype(int).clip(0, counts[row] - 1)
        )

    size = offsets[-1] + 1
    entered = np.bincount(cells(routes.segment, routes.from_m), minlength=size)
    left = np.bincount(cells(routes.segment, routes.to_m) + 1, minlength=size)
    usual_s = np.repeat(usual * cell_m, counts)
    expected_s = np.cumsum(entered - left)[:-1] * usual_s
    # A trip's ends show where trips end, not where they spend their time.
    inner = matched.fixes.row >= 0
    inner[trips.offsets[:-1]] = inner[trips.offsets[1:] - 1] = False
    fixes = np.flatnonzero(inner)
    if not len(fixes):
        return offsets, np.ones(offsets[-1], np.float32)
    weight_s = np.clip((trips.time[fixes + 1] - trips.time[fixes - 1]) / 2, 1e-3, _LONGEST_STEP_S)
    where = cells(matched.fix_segments[fixes], matched.fixes.offset_m[fixes])
    spent_s = np.bincount(where, weight_s, size)[:-1]
    expected_s *= spent_s.sum() / expected_s.sum()
    prior_s = _PRIOR_FIXES * np.average(weight_s, weights=weight_s)
    return offsets, ((spent_s + prior_s) / (expected_s + prior_s)).astype(np.float32)


def segment_paces(city: City, known: KnownSegments, paces: Paces) -> tuple[Floats, Floats]:
    """The usual and the moving pace of each of a city's segments."""
    rows, network = known.rows(city), city.network
    usual, moving = (
        np.where(
            rows < len(known),
            np.append(own, 0)[rows],
            ratio[network.road_class] / network.speed_mps,
        )
        for own, ratio in zip((paces.usual, paces.moving), paces.class_ratio, strict=True)
    )
    return usual, moving


def route_clocks(routed: RoutedGaps, known: KnownSegments, paces: Paces) -> RouteClocks:
    """Cut the routes into cells, and add up the time that each kind of pace gives them."""
    city, routes = routed.matched.city, routed.matched.routes
    rows = known.rows(city)[routes.segment]
    counts = np.append(np.diff(paces.cell_offsets), 1)[rows]  # an unknown segment is one cell
    cell_mm = thousandths(city.network.length_m[routes.segment]) // counts + 1
    from_mm, to_mm = thousandths(routes.from_m), thousandths(routes.to_m)
    first, last = (np.minimum(one // cell_mm, counts - 1) for one in (from_mm, to_mm))
    offsets, cell = ragged.spans(first, last - first + 1)
    row = ragged.owners(offsets)
    start_mm = routed.row_mm[row] + np.maximum(cell * cell_mm[row] - from_mm[row], 0)
    edge_mm = np.append(start_mm, routed.row_mm[-1])
    usual, moving = (pace[routes.segment[row]] for pace in segment_paces(city, known, paces))
    ratio = np.append(paces.cell_ratio, 1)[paces.cell_offsets[rows[row]] + cell]
    clocks = (
        ragged.offsets_from(np.ceil(np.diff(edge_mm) * pace).astype(np.int64))
        for pace in (usual, moving, usual * ratio)
    )
    return RouteClocks(edge_mm, *clocks)
