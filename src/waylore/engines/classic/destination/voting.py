"""Weighted nearest-neighbour voting: the metric, the predicted place and the segments' ranking.

Votes come from the ends of the nearest training prefixes, and from the question's `Transitions`.
"""

from itertools import chain
from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Array, Floats, Ints
from waylore._core.jit import lean_kernel
from waylore.engines.classic.destination.features import (
    CLOSE_ZONES,
    DIMENSION_GROUPS,
    CandidateSegments,
    Prefixes,
    Transitions,
    direction,
)
from waylore.engines.classic.logit import ChoiceSets
from waylore.engines.common.spatial import (
    BLOCK_SIZE,
    BlockIndex,
    block_order,
    weighted_mean,
    weiszfeld,
)

_PRIOR_LOG_WEIGHTS = np.log([15, 15, 0.2, 0.2, 0.4, 0.07, 0.3, 0.1, 0.1])
"""For each group of dimensions, in units of its variance."""
_METRIC_QUERIES = 3_000
_METRIC_BLOCKS = 24

_MEDIAN_BLOCKS = 16
_TRANSITION_BLOCKS = 48
_MEDIAN_STEPS = 5
_SMOOTH_M = 20.0
_VOTE = 2  # the row of a block that follows east and north

WIDE, NARROW, ENDING, ONWARD = range(4)
"""The sources of votes: neighbours under a wide and a narrow kernel, and the two `Transitions`."""
SHORTLIST_SIZE = 40

_WIDE_FACTOR = 0.3
"""Squared distances are multiplied by this for the wide kernel."""
_ENDING_PRIOR_TRIPS = 30.0

_PRIOR_WEIGHTS = {
    # Three weights are for a segment's own votes, those of its close zones, and those of all zones.
    "wide": (0, 0, 0),
    "narrow": (0.1, 0.1, 1),
    "ending": (0.6, 0, -0.2),
    "onward": (0.2, 0.1, 0),
    "time of day": (0.6, 0),
    "popular": (0, 0, 0),
    "long prefix": (0, 0),
    "distance": (0.1, -0.25, 0),
    "alignment": (0, 0, 0),
    "stays": (1, -0.4, 0),
    "comes back": (1, 0.8, 0.3),
    "elsewhere": (0.6, 0),
}
PRIOR_WEIGHTS = np.concatenate(list(_PRIOR_WEIGHTS.values()))
"""Of the conditional logit, typical of a taxi fleet. A fit on few trips stays close to them."""

_BLOCK_M = 100.0
_MIN_SHARE = 1e-4
_LIFT_PRIOR_TRIPS = 200.0
"""The weight of the wide vote as the prior for transitions, in trips."""


class TrainingEnds(NamedTuple):
    """Where the training trips ended, in the order of the index of their prefixes."""

    candidate: Ints  # uint32 [blocks, BLOCK_SIZE]
    end: Floats  # float32 [blocks, 2, BLOCK_SIZE]
    estimate: Floats  # float32 [blocks, 2, BLOCK_SIZE], by the trees


class PrefixNeighbours(NamedTuple):
    """The nearest training prefixes of each question."""

    blocks: Ints
    squares: Floats
    """[questions, blocks, BLOCK_SIZE]: squared distances under the learnt metric."""
    segment: Ints
    """The known segment that the question's last fix is on."""
    estimate: Floats  # float32 [questions, 2]
    ends: TrainingEnds


@lean_kernel
def _kernel_weight(square: np.float32) -> np.float32:
    """A neighbour's vote, from its squared distance. The heavy tail covers sparse regions."""
    root = np.float32(1) / (np.float32(1) + square)
    return (root * root) * (root * root)


@lean_kernel
def _kernel_weights(squares: Floats, votes: Floats) -> None:
    for index in range(len(squares)):
        votes[index] = _kernel_weight(min(squares[index], np.float32(1e6)))


def learn_metric(
    train: tuple[Floats, Array], validation: tuple[Floats, Array], near_m: float
) -> Floats:
    """A scale for each dimension, by neighbourhood components analysis with a diagonal metric.

    Both arguments hold vectors and trip ends. Two ends within about `near_m` count as a match.
    """
    from scipy.optimize import minimize

    spread = np.sqrt(np.bincount(DIMENSION_GROUPS, train[0].var(axis=0)))[DIMENSION_GROUPS]
    unit = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 1e-6)
    differences, similarity = _neighbour_pairs(train, validation, unit, near_m)

    def loss(logs: Floats) -> tuple[float, Floats]:
        weights = np.exp(logs)[DIMENSION_GROUPS].astype(np.float32)
        squares = differences @ weights
        votes = np.empty_like(squares)
        _kernel_weights(squares.ravel(), votes.ravel())
        votes /= votes.sum(axis=1, keepdims=True)
        found = (votes * similarity).sum(axis=1, keepdims=True)
        by_square = 4 * votes * (similarity / found - 1) / (1 + squares)
        by_dimension = by_square.ravel() @ differences.reshape(-1, len(unit)) * weights
        gradient = np.bincount(DIMENSION_GROUPS, by_dimension)
        change = logs - _PRIOR_LOG_WEIGHTS
        return 0.25 * change @ change - np.log(found).sum(dtype=float), 0.5 * change + gradient

    limits = [(prior - 6, prior + 6) for prior in _PRIOR_LOG_WEIGHTS]
    best = minimize(loss, _PRIOR_LOG_WEIGHTS, jac=True, bounds=limits, options={"maxfun": 20}).x
    return np.asarray(np.exp(best / 2)[DIMENSION_GROUPS] * unit)


def _neighbour_pairs(
    train: tuple[Floats, Array], validation: tuple[Floats, Array], unit: Floats, near_m: float
) -> tuple[Floats, Floats]:
    """For some queries and their neighbours: squared differences, and similarity of the ends."""
    some = slice(None, None, len(validation[0]) // _METRIC_QUERIES + 1)
    vectors = (train[0] * unit).astype(np.float32)
    queries = (validation[0][some] * unit).astype(np.float32)
    scales = np.exp(_PRIOR_LOG_WEIGHTS / 2)[DIMENSION_GROUPS].astype(np.float32)
    order = block_order(vectors * scales)
    near = BlockIndex.of(vectors[order] * scales).nearest_blocks(queries * scales, _METRIC_BLOCKS)
    members = (near[:, :, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)).reshape(len(near), -1)
    neighbours = order[members % len(vectors)]  # the last block is padded from the first
    differences = vectors[neighbours]
    differences -= queries[:, None]
    apart = np.abs(train[1][neighbours] - validation[1][some, None]) / near_m
    similarity = (1 / (1 + apart**2) ** 2 + 1e-9).astype(np.float32)
    return np.square(differences, out=differences), similarity


def median_places(
    near: PrefixNeighbours, places: Floats, ending: Transitions, half_shift: float, weight: float
) -> Array:
    """The weighted geometric median of neighbours' ends and transitions, as complex metres.

    Each transition has `weight` times the votes of all neighbours together. A neighbour's end is
    shifted by the difference between the question's estimate and its own: by half of it at a
    squared distance of `half_shift`, and by nearly all of it if the neighbour is far away.
    """
    cloud = np.empty((_MEDIAN_BLOCKS + _TRANSITION_BLOCKS + 1, 3, BLOCK_SIZE), np.float32)
    found = np.empty(len(near.estimate), complex)
    _medians(near, places, ending, (half_shift, weight), cloud, found)
    return found


@lean_kernel
def _medians(
    near: PrefixNeighbours,
    places: Floats,
    ending: Transitions,
    settings: tuple[float, float],
    cloud: Floats,
    found: Array,
) -> None:
    (half_shift, weight), scratch = settings, cloud[-1]
    for question in range(len(found)):
        size = min(_MEDIAN_BLOCKS, near.blocks.shape[1])
        for slot in range(size):
            _add_neighbours(near, question, slot, half_shift, cloud[slot])
        if weight > 0:
            _, _, total = weighted_mean(cloud[:size], scratch, 0.0, 0.0, _SMOOTH_M, False)
            segment = near.segment[question]
            size += _add_transitions(places, ending, segment, weight * total, cloud[size:])
        found[question] = complex(*weiszfeld(cloud[:size], scratch, _MEDIAN_STEPS, _SMOOTH_M))


@lean_kernel
def _add_neighbours(
    near: PrefixNeighbours, question: int, slot: int, half_shift: float, points: Floats
) -> None:
    block, squares = near.blocks[question, slot], near.squares[question, slot]
    ends, estimates = near.ends.end[block], near.ends.estimate[block]
    for axis in range(2):
        own = near.estimate[question, axis]
        for index in range(len(squares)):
            shift = squares[index] / (squares[index] + np.float32(half_shift))
            points[axis, index] = ends[axis, index] + shift * (own - estimates[axis, index])
    for index in range(len(squares)):
        points[_VOTE, index] = _kernel_weight(squares[index])


@lean_kernel
def _add_transitions(
    places: Floats, transitions: Transitions, segment: int, vote: float, cloud: Floats
) -> int:
    """Returns the number of blocks filled."""
    first = transitions.offsets[segment]
    count = min(transitions.offsets[segment + 1] - first, _TRANSITION_BLOCKS * BLOCK_SIZE)
    blocks = (count + BLOCK_SIZE - 1) // BLOCK_SIZE
    for index in range(blocks * BLOCK_SIZE):
        entry, block, lane = first + min(index, count - 1), index // BLOCK_SIZE, index % BLOCK_SIZE
        for axis in range(2):
            cloud[block, axis, lane] = places[transitions.candidate[entry], axis]
        cloud[block, _VOTE, lane] = transitions.votes[entry] * vote * (index < count)
    return int(blocks)


class VoteCounts(NamedTuple):
    """Each question's shortlist: its own segment, then the candidates with the most votes."""

    candidate: Ints
    """[questions, SHORTLIST_SIZE], padded with -1."""
    votes: Floats
    """[questions, SHORTLIST_SIZE, 3, sources]: for the segment, its close zones, and all zones."""
    totals: Floats
    """[questions, sources]"""


class _VoteBuffers(NamedTuple):
    candidates: Floats  # [candidates, sources]
    zones: Floats  # [zones, sources]
    voted: Ints  # the candidates with any vote
    best: Floats  # the scores of the shortlist so far
    block: Floats  # [2, BLOCK_SIZE], the wide and narrow votes of one block


def count_votes(
    near: PrefixNeighbours,
    candidates: CandidateSegments,
    transitions: tuple[Transitions, Transitions],
) -> VoteCounts:
    """Shortlist candidates for each question, and count their votes."""
    shape = (len(near.segment), SHORTLIST_SIZE)
    totals = np.zeros((len(near.segment), 4), np.float32)
    for source, table in zip((ENDING, ONWARD), transitions, strict=True):
        totals[:, source] = table.totals[near.segment]
    counts = VoteCounts(np.full(shape, -1, np.int32), np.zeros((*shape, 3, 4), np.float32), totals)
    counts.candidate[:, 0] = near.segment
    buffers = _VoteBuffers(
        np.zeros((len(candidates.trips), 4), np.float32),
        np.zeros((candidates.zone[-1] + 1, 4), np.float32),
        np.empty(len(candidates.trips) + 1, np.uint32),
        np.empty(SHORTLIST_SIZE, np.float32),
        np.empty((2, BLOCK_SIZE), np.float32),
    )
    _count_all((candidates.zone, candidates.zones), transitions, near, buffers, counts)
    return counts


@lean_kernel
def _count_all(
    zoning: tuple[Ints, Ints],
    transitions: tuple[Transitions, Transitions],
    near: PrefixNeighbours,
    buffers: _VoteBuffers,
    counts: VoteCounts,
) -> None:
    zone, zones = zoning
    for question in range(len(near.segment)):
        totals, segment = counts.totals[question], near.segment[question]
        voted = _add_neighbour_votes(near, question, buffers, totals)
        voted = _add_transition_votes(transitions[0], segment, ENDING, buffers, voted)
        voted = _add_transition_votes(transitions[1], segment, ONWARD, buffers, voted)
        _select_shortlist(zone, buffers, voted, totals, counts.candidate[question])
        _record(zones, buffers, counts.candidate[question], counts.votes[question])
        for index in range(voted):
            candidate = buffers.voted[index]
            for source in range(4):
                buffers.candidates[candidate, source] = buffers.zones[zone[candidate], source] = 0


@lean_kernel
def _add_neighbour_votes(
    near: PrefixNeighbours, question: int, buffers: _VoteBuffers, totals: Floats
) -> int:
    wide, narrow = buffers.block[0], buffers.block[1]
    votes, listed = buffers.candidates, buffers.voted
    voted, all_wide, all_narrow = np.uint64(0), np.float32(0), np.float32(0)
    for slot in range(near.blocks.shape[1]):
        squares = near.squares[question, slot]
        candidates = near.ends.candidate[near.blocks[question, slot]]
        for index in range(len(squares)):
            wide[index] = _kernel_weight(squares[index] * np.float32(_WIDE_FACTOR))
            narrow[index] = _kernel_weight(squares[index])
        for index in range(len(squares)):
            candidate = candidates[index]
            listed[voted] = candidate
            voted += np.uint64(votes[candidate, WIDE] == 0)
            votes[candidate, WIDE] += wide[index]
            votes[candidate, NARROW] += narrow[index]
            all_wide += wide[index]
            all_narrow += narrow[index]
    totals[WIDE], totals[NARROW] = all_wide, all_narrow
    return int(np.int64(voted))


@lean_kernel
def _add_transition_votes(
    transitions: Transitions, segment: int, source: int, buffers: _VoteBuffers, voted: int
) -> int:
    first, end = transitions.offsets[segment], transitions.offsets[segment + 1]
    candidates, votes = transitions.candidate[first:end], transitions.votes[first:end]
    for index in range(len(candidates)):
        candidate = candidates[index]
        buffers.voted[voted] = candidate
        voted += buffers.candidates[candidate, WIDE] + buffers.candidates[candidate, ENDING] == 0
        buffers.candidates[candidate, source] = votes[index]
    return voted


@lean_kernel
def _select_shortlist(
    zone: Ints, buffers: _VoteBuffers, voted: int, totals: Floats, shortlist: Ints
) -> None:
    """Add each candidate's votes to its zone, and shortlist those with the most."""
    best, votes, last = buffers.best, buffers.candidates, SHORTLIST_SIZE - 1
    best[:] = 0
    wide = np.float32(1 / totals[WIDE])
    ending = np.float32(0.5 / (totals[ENDING] + _ENDING_PRIOR_TRIPS))
    onward = np.float32(0.1 / (totals[ONWARD] + 1))
    for index in range(voted):
        candidate, slot = buffers.voted[index], last
        for source in range(4):
            buffers.zones[zone[candidate], source] += votes[candidate, source]
        score = wide * votes[candidate, WIDE] + ending * votes[candidate, ENDING]
        score += onward * votes[candidate, ONWARD]
        if score > best[last] and candidate != shortlist[0] and candidate != len(votes) - 1:
            while slot > 1 and best[slot - 1] < score:
                best[slot], shortlist[slot] = best[slot - 1], shortlist[slot - 1]
                slot -= 1
            best[slot], shortlist[slot] = score, candidate


@lean_kernel
def _record(zones: Ints, buffers: _VoteBuffers, shortlist: Ints, votes: Floats) -> None:
    for slot in range(SHORTLIST_SIZE):
        candidate = shortlist[slot]
        if 0 <= candidate < len(zones) - 1:
            for source in range(4):
                votes[slot, 0, source] = buffers.candidates[candidate, source]
            _add_zones(buffers.zones, zones[candidate, :CLOSE_ZONES], votes[slot, 1])
            _add_zones(buffers.zones, zones[candidate, 0:], votes[slot, 2])


@lean_kernel
def _add_zones(votes: Floats, zones: Ints, sums: Floats) -> None:
    wide = narrow = ending = onward = np.float32(0)
    for zone in zones:
        wide += votes[zone, WIDE]
        narrow += votes[zone, NARROW]
        ending += votes[zone, ENDING]
        onward += votes[zone, ONWARD]
    sums[WIDE], sums[NARROW], sums[ENDING], sums[ONWARD] = wide, narrow, ending, onward


def choice_sets(
    candidates: CandidateSegments, counts: VoteCounts, prefixes: Prefixes, predicted: Array
) -> ChoiceSets:
    """An alternative for each shortlisted segment, and a last one for anywhere else."""
    candidate, votes = counts.candidate, np.ascontiguousarray(counts.votes.transpose(3, 2, 0, 1))
    totals = counts.totals.T[:, None, :, None]
    trips = candidates.trips[candidate] + 0.5
    # A zone's votes are shared among its segments in proportion to the trips that ended there.
    votes[:, 1:] *= trips / (np.moveaxis(candidates.trips_around[candidate], 2, 0) + 1)
    wide = votes[WIDE] / totals[WIDE] + _MIN_SHARE
    share = wide.mean(axis=0)

    def lift(source: int) -> Floats:
        """The log ratio of a source's votes to those that the wide vote predicts."""
        ratio = (votes[source] / share + _LIFT_PRIOR_TRIPS) / (totals[source] + _LIFT_PRIOR_TRIPS)
        return np.asarray(np.log(ratio))

    place = candidates.place.view(np.complex64)[candidate, 0]
    heading = candidates.heading.view(np.complex64)[candidate, 0]
    points = np.array([prefixes.here, prefixes.start, predicted], np.complex64)[:, :, None]
    here, start, _ = points
    place[:, :1] = here
    to_here, to_start, to_target = np.abs(place - points) / _BLOCK_M
    way, so_far = direction(place - here, 50), direction(here - start, 200)
    stays = np.zeros_like(share)
    stays[:, 0] = 1

    popular, time_lift = np.log(trips), candidates.time_lift[candidate, prefixes.slot[:, None]]
    narrow, ending = np.log(votes[NARROW] / totals[NARROW] / wide + 0.3), lift(ENDING)
    off_target, seen = np.log1p(to_target), np.log(np.minimum(prefixes.fixes, 20)[:, None] / 4)
    features = {
        "wide": np.log(wide),
        "narrow": narrow,
        "ending": ending,
        "onward": lift(ONWARD),
        "time of day": [time_lift, time_lift * popular],
        "popular": [popular, popular * np.log(wide[0]), popular * ending[0]],
        "long prefix": [seen * narrow[2], seen * ending[0]],
        "distance": [np.log1p(to_here), off_target, off_target**2],
        "alignment": [_dot(way, heading), _dot(way, so_far), _dot(heading, so_far)],
        # Some trips are over before their last fixes, and some come back to where they began.
        "stays": [stays, stays * off_target, stays * (prefixes.fixes[:, None] == 1)],
        "comes back": np.exp([-3 * to_here, -to_here, -to_start]),
    }
    ruled_out = candidate < 0
    ruled_out[:, 0] = prefixes.segment_id < 0
    shape = (len(candidate), candidate.shape[1] + 1)
    offset = np.zeros(shape, np.float32)
    stacked = np.zeros((len(PRIOR_WEIGHTS), *shape), np.float32)
    offset[:, :-1] = np.where(ruled_out, -np.inf, np.log(share))
    for row, feature in enumerate(chain(*features.values())):
        stacked[row, :, :-1] = feature
    stacked[-2, :, -1] = np.log(1.05 - wide[0].sum(axis=1))
    stacked[-1, :, -1] = 1
    return ChoiceSets(offset, stacked)


def _dot(first: Array, second: Array) -> Floats:
    return np.asarray(first.real * second.real + first.imag * second.imag)
