"""The place with the least expected distance to where past trips ended."""

import numpy as np

from waylore._core.arrays import Array, Floats
from waylore._core.jit import lean_kernel
from waylore.engines.classic.destination.likeness import closeness
from waylore.engines.classic.destination.passing import Passing
from waylore.engines.classic.destination.voting import Nearby, Voters
from waylore.engines.common.spatial import BLOCK_SIZE, weighted_mean, weiszfeld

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
    cloud = np.empty((_BLOCKS + _PASSING_BLOCKS + 1, 3, BLOCK_SIZE), np.float32)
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
            vote = heed * weighted_mean(cloud[:size], lanes, 0.0, 0.0, _SMOOTH_M, False)[_VOTE]
            size += _add_passers(places, passing, nearby.segment[question], vote, cloud[size:])
        east, north = weiszfeld(cloud[:size], lanes, _STEPS, _SMOOTH_M)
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
    count = min(passing.offsets[segment + 1] - first, _PASSING_BLOCKS * BLOCK_SIZE)
    blocks = (count + BLOCK_SIZE - 1) // BLOCK_SIZE
    for index in range(blocks * BLOCK_SIZE):
        entry, block, lane = first + min(index, count - 1), index // BLOCK_SIZE, index % BLOCK_SIZE
        for axis in range(2):
            cloud[block, axis, lane] = places[passing.kerb[entry], axis]
        cloud[block, _VOTE, lane] = passing.votes[entry] * vote * (index < count)
    return int(blocks)
