"""The matcher's model and working memory, and the candidates of a fix with their emission costs."""

import math
from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Array, Floats, Ints
from waylore._core.jit import lean_kernel
from waylore.city.spatial_index import HIT, RoadGrid, bucket_of, find_near_pieces, point_at
from waylore.matching.costs import (
    BIAS_M,
    SPARSE_M,
    WAYPOINT_SIGMA_M,
    CostParameters,
    covered_nats,
    emission_nats,
    gps_sigma_m,
    heading_nats,
    speeding_nats,
)
from waylore.matching.ferries import find_near_ferries, straying_nats
from waylore.matching.key_fixes import KEY, is_call
from waylore.matching.prefetch import prefetch
from waylore.matching.preprocessing import GpsTrack, gap_m
from waylore.matching.search import GOAL, START, SearchGraph, SearchMemory, new_search

FORWARD, U_TURN, BREAK = 0, 1, 2
_STATE = np.dtype(
    [
        ("key", "i4"),
        ("segment", "i4"),
        ("offset_m", "f4"),
        ("bias", "f4"),  # the part of the emission cost that a lasting offset could explain
        ("u_turn_m", "f4"),  # the cost of turning back here
        ("previous", "i4"),  # the back pointer
        ("arrival", "i4"),  # the kind of transition: FORWARD, U_TURN on the spot, or BREAK
        ("step", "i4"),  # the last step of the path to its segment; -1 if there was none
        ("cost", "f4"),  # comparable among the states of one key fix
        ("leaving", "f4"),  # at the segment's end, comparable with the steps of its search tree
        ("start_cost", "f4"),  # as a start of the latest search
    ]
)
_ACTIVE = np.dtype([("state", "i4"), ("cost", "f4"), ("skipped", "i4"), ("skipped_m", "f4")])
_MAX_PIECES = 12  # the most pieces near a fix; each gives two candidates
MAX_ACTIVE = 6 * _MAX_PIECES
REJOINED = -1
"""A candidate's `step` after a break. It is -2 - n if it stayed on the segment of start n."""

_PREFETCH_KEYS = 16
_HEADING_MPS = 2.0  # a slower receiver's heading is noise
_ACCURACY_SIGMAS = 1.5  # the radius that holds 68% of fixes


class Matcher(NamedTuple):
    """The model for one city, shared by all trips and threads."""

    graphs: tuple[SearchGraph, SearchGraph, SearchGraph]  # from `matching_graphs`
    segments: Array  # from `describe_segments`
    grid: RoadGrid
    ferries: Array  # from `list_ferries`
    heuristic_per_m: float
    costs: CostParameters


class Trellis(NamedTuple):
    """Working memory for one trip."""

    keys: Array
    hits: Array  # [keys, _MAX_PIECES]: the pieces near each key fix
    states: Array
    chain: Ints  # the states of the best path
    # For the current key fix:
    goals: Array  # its candidates
    starts: Array  # two for each active state: forward, and after a U-turn
    active: Array
    added: Array  # its states, before they become active
    search: SearchMemory


class TrackNoise(NamedTuple):
    """The estimated GPS noise of a track, and what its fixes can show."""

    sigma_m: float
    sparse: bool
    has_headings: bool


class Observation(NamedTuple):
    """A key fix, the pieces near it, and the parameters of its emission cost."""

    key: int
    fix: int
    hits: Array
    sigma_m: float
    nat_m: float
    beam_m: float
    heading_rad: float  # NaN if it is unknown
    speed_mps: float
    has_readings: bool


def new_trellis(segments: int, fixes: int, capacity: int) -> Trellis:
    """Allocate a trellis for a trip of this many fixes, with about `capacity` states for each."""
    return Trellis(
        np.empty(fixes, KEY),
        np.empty((fixes, _MAX_PIECES), HIT),
        np.empty(capacity * (fixes + 1000), _STATE),
        np.empty(fixes, np.int64),
        np.empty(2 * _MAX_PIECES, GOAL),
        np.empty(2 * MAX_ACTIVE, START),
        np.empty(MAX_ACTIVE, _ACTIVE),
        np.empty(2 * _MAX_PIECES, _ACTIVE),
        new_search(segments, capacity * (2 * fixes + 20_000)),
    )


@lean_kernel
def survey(grid: RoadGrid, ferries: Array, hits: Array, track: GpsTrack, keys: Array) -> TrackNoise:
    """Find the pieces near each key fix, and estimate the noise from the nearest ones."""
    total_m, seen, length_m = 0.0, 0, 0.0
    for index, key in enumerate(keys):
        if index % _PREFETCH_KEYS == 0:
            _prefetch_edges(grid, track.points, keys[index : index + _PREFETCH_KEYS])
        key.hits = find_near_pieces(grid, point_at(track.points, key.fix), hits[index])
        length_m += key.step_m
        if key.hits:
            total_m, seen = total_m + min(hits[index, 0].distance_m, 25.0), seen + 1
        else:
            key.hits = find_near_ferries(
                grid, ferries, point_at(track.points, key.fix), hits[index]
            )
    sparse = length_m > SPARSE_M * (len(keys) - 1)
    by_hand = sparse and math.isnan(track.time[0])
    sigma_m = WAYPOINT_SIGMA_M if by_hand else gps_sigma_m(total_m, seen)
    return TrackNoise(sigma_m, sparse, _has_headings(track, keys))


@lean_kernel
def _prefetch_edges(grid: RoadGrid, points: Floats, keys: Array) -> None:
    """Follow the index's three levels for several fixes, one level at a time."""
    for level in range(3):
        for key in keys:
            x, y = points[key.fix, 0] / grid.cell, points[key.fix, 1] / grid.cell
            bucket = bucket_of(grid, math.floor(x), math.floor(y))
            if level == 0:
                prefetch(grid.buckets, bucket)
            elif level == 1:
                prefetch(grid.members, grid.buckets[bucket])
                prefetch(grid.members, grid.buckets[bucket + 1] - 1)
            else:
                for edge in grid.members[grid.buckets[bucket] : grid.buckets[bucket + 1]]:
                    prefetch(grid.edges, edge)


@lean_kernel
def prefetch_candidates(segments: Array, nodes: Array, labels: Array, hits: Array) -> None:
    """Start loading what the next key fix's candidates need."""
    for hit in hits:
        prefetch(labels, 2 * hit.piece)
        for segment in (2 * hit.piece, 2 * hit.piece + 1):
            prefetch(segments, segment)
            prefetch(nodes, segment)


@lean_kernel
def _has_headings(track: GpsTrack, keys: Array) -> bool:
    """Whether the headings agree with the track. Some files hold zeros, or a compass's reading."""
    agreement, count, all_zero = 0.0, 0, True
    for index, key in enumerate(keys):
        heading_deg = track.readings[key.fix].heading_deg
        if not math.isnan(heading_deg):
            start = track.points[keys[max(index - 1, 0)].fix]
            end = track.points[keys[min(index + 1, len(keys) - 1)].fix]
            bearing_rad = math.atan2(end[0] - start[0], end[1] - start[1])
            agreement += math.cos(math.radians(heading_deg) - bearing_rad)
            count, all_zero = count + 1, all_zero and heading_deg == 0
    # A few fixes cannot show that their headings are wrong.
    return not all_zero and agreement + 4 > 0.5 * (count + 4) - 1e-6


@lean_kernel
def observe(
    track: GpsTrack,
    keys: Array,
    hits: Array,
    index: int,
    noise: TrackNoise,
    scales: tuple[float, float],
) -> Observation:
    """The observation at a key fix. `scales` are the metres per nat and the beam."""
    fix = keys[index].fix
    reading, sigma_m, heading_rad = track.readings[fix], noise.sigma_m, np.nan
    if reading.accuracy_m > _ACCURACY_SIGMAS * sigma_m:
        sigma_m = reading.accuracy_m / _ACCURACY_SIGMAS
    if noise.has_headings and not _is_slow(track, fix):
        heading_rad = math.radians(reading.heading_deg)
    near = hits[index, : keys[index].hits]
    (nat_m, beam_m), speed_mps = scales, reading.speed_mps
    known = not (math.isnan(heading_rad) and math.isnan(speed_mps))
    return Observation(index, fix, near, sigma_m, nat_m, beam_m, heading_rad, speed_mps, known)


@lean_kernel
def _is_slow(track: GpsTrack, fix: int) -> bool:
    if not math.isnan(track.readings[fix].speed_mps):
        return bool(track.readings[fix].speed_mps < _HEADING_MPS)
    first, last = max(fix - 1, 0), min(fix + 1, len(track.time) - 1)
    return bool(gap_m(track, first, last) < _HEADING_MPS * (track.time[last] - track.time[first]))


@lean_kernel
def emission_cost(observation: Observation, distance_m: float) -> float:
    """The cost of the distance between the fix and a candidate."""
    return observation.nat_m * emission_nats(distance_m / observation.sigma_m)


@lean_kernel
def list_candidates(
    segments: Array,
    grid: RoadGrid,
    goals: Array,
    observation: Observation,
    rejoin_cost: float,
    spread: float,
) -> int:
    """List the fix's candidates, each at the cost of rejoining the network; return the count.

    Candidates 2n and 2n + 1 are the two directions of hit n. Their costs lie within `spread`.
    """
    count, nearest_cost = 0, np.inf
    for hit in observation.hits:
        cost, road = emission_cost(observation, hit.distance_m), segments[2 * hit.piece]
        if road.ferry and segments[2 * observation.hits[0].piece].ferry:
            cost = min(cost, observation.nat_m * straying_nats(hit.distance_m))
        nearest_cost = min(nearest_cost, cost)
        if cost > nearest_cost + spread:
            break
        along_m, cosine = min(hit.along_m, road.length_m), np.nan
        if road.covered:
            cost += observation.nat_m * covered_nats(min(along_m, road.length_m - along_m))
        if not math.isnan(observation.heading_rad):
            cosine = math.cos(observation.heading_rad - _bearing_rad(grid, hit.piece, along_m))
        for backward in range(2):
            goal, segment = goals[count], 2 * hit.piece + backward
            nats = speeding_nats(observation.speed_mps, segments[segment].free_flow_mps)
            if not math.isnan(cosine):
                nats += heading_nats(-cosine if backward else cosine)
            goal.segment, goal.step = segment, REJOINED
            goal.offset_m = road.length_m - along_m if backward else along_m
            goal.penalty = cost + observation.nat_m * nats
            goal.cost = rejoin_cost + goal.penalty + segments[segment].entry_cost
            count += 1
    return count


@lean_kernel
def _bearing_rad(grid: RoadGrid, piece: int, along_m: float) -> float:
    index = grid.first_edge[piece]
    while index + 1 < grid.first_edge[piece + 1] and grid.edges[index + 1].along_m < along_m:
        index += 1
    return math.atan2(grid.edges[index].dx, grid.edges[index].dy)


@lean_kernel
def is_dead_end_call(
    segments: Array, costs: CostParameters, track: GpsTrack, observation: Observation
) -> bool:
    """Whether the vehicle stopped in a dead end, too far from a through road to have drifted."""
    for hit in observation.hits:
        if hit.distance_m > BIAS_M:
            break
        if not segments[2 * hit.piece].dead_end:
            return False
    return len(observation.hits) > 0 and is_call(track, costs, observation.fix)
