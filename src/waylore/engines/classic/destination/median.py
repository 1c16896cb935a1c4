"""The place with the least expected distance to where past trips ended."""

import math

import numpy as np

from waylore._core.arrays import Array, Floats
from waylore._core.jit import lean_kernel
from waylore.engines.classic.destination.likeness import closeness
from waylore.engines.classic.destination.passing import Passing
from waylore.engines.classic.destination.voting import Nearby, Voters
from waylore.engines.common.blocks import SIZE

_BLOCKS = 16
_PASSING_BLOCKS = 48
_STEPS = 5
_SMOOTH_M = 20.0
_EAST, _NORTH, _VOTE = range(3)


def median_places(
    places: Floats, voters: Voters, passing: Passing, nearby: Nearby, reach: float, heed: float
) -> Array:
    """As complex metres. Each passing trip has `heed` times the votes of all neighbours together.

    A neighbour's end is moved by the difference between its guess and the question's: half of it
    at a squared distance of `reach`, and nearly all of it where the history has nothing alike.
    """
    found = np.empty((len(nearby.guess), 2))
    cloud = np.empty((_BLOCKS + _PASSING_BLOCKS + 1, 3, SIZE), np.float32)
    _find_all(places, voters, passing, nearby, (reach, heed), cloud, found)
    return np.asarray(found[:, 0] + 1j * found[:, 1])


@lean_kernel
def _find_all(
    places: Floats,
    voters: Voters,
    passing: Passing,
    nearby: Nearby,
    settings: tuple[float, float],
    cloud: Floats,
    found: Floats,
) -> None:
    (reach, heed), lanes = settings, cloud[-1]
    for question in range(len(found)):
        size = min(_BLOCKS, nearby.blocks.shape[1])
        for slot in range(size):
            _add_neighbours(voters, nearby, question, slot, reach, cloud[slot])
        if heed > 0:
            vote = heed * _mean(cloud[:size], lanes, 0.0, 0.0, False)[_VOTE]
            size += _add_passers(places, passing, nearby.segment[question], vote, cloud[size:])
        east = north = 0.0
        for step in range(_STEPS + 1):  # Weiszfeld's method, from the mean
            east, north, _ = _mean(cloud[:size], lanes, east, north, step > 0)
        found[question, 0], found[question, 1] = east, north


@lean_kernel
def _add_neighbours(
    voters: Voters, nearby: Nearby, question: int, slot: int, reach: float, points: Floats
) -> None:
    block, squares = nearby.blocks[question, slot], nearby.squares[question, slot]
    for axis in range(2):
        own, ends, guesses = nearby.guess[question, axis], voters.end[block], voters.guess[block]
        for index in range(len(squares)):
            moved = squares[index] / (squares[index] + np.float32(reach))
            points[axis, index] = ends[axis, index] + moved * (own - guesses[axis, index])
    for index in range(len(squares)):
        points[_VOTE, index] = closeness(squares[index])


@lean_kernel
def _add_passers(places: Floats, passing: Passing, segment: int, vote: float, cloud: Floats) -> int:
    """Says how many blocks were filled."""
    first = passing.offsets[segment]
    count = min(passing.offsets[segment + 1] - first, _PASSING_BLOCKS * SIZE)
    blocks = (count + SIZE - 1) // SIZE
    for index in range(blocks * SIZE):
        entry, block, lane = first + min(index, count - 1), index // SIZE, index % SIZE
        for axis in range(2):
            cloud[block, axis, lane] = places[passing.kerb[entry], axis]
        cloud[block, _VOTE, lane] = passing.votes[entry] * vote * (index < count)
    return int(blocks)


@lean_kernel
def _mean(
    cloud: Floats, lanes: Floats, east: float, north: float, by_nearness: bool
) -> tuple[float, float, float]:
    """A weighted mean and its weight, summed lane by lane so that it compiles to vector code."""
    lanes[:] = 0
    nearness = np.float32(by_nearness)
    for block in range(len(cloud)):
        points = cloud[block]
        for lane in range(lanes.shape[1]):
            x, y = points[_EAST, lane], points[_NORTH, lane]
            dx, dy = x - np.float32(east), y - np.float32(north)
            square = nearness * (dx * dx + dy * dy) + np.float32(_SMOOTH_M**2)
            weight = points[_VOTE, lane] / np.float32(math.sqrt(square))
            lanes[_EAST, lane] += weight * x
            lanes[_NORTH, lane] += weight * y
            lanes[_VOTE, lane] += weight
    east = north = total = 0.0
    for lane in range(lanes.shape[1]):
        east += lanes[_EAST, lane]
        north += lanes[_NORTH, lane]
        total += lanes[_VOTE, lane]
    return east / total, north / total, total * _SMOOTH_M
