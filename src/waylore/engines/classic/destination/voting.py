"""Counting the votes of past trips for kerbs."""

from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Floats, Ints
from waylore._core.jit import lean_kernel
from waylore.engines.classic.destination.kerbs import CLOSE_ZONES, Kerbs
from waylore.engines.classic.destination.likeness import closeness
from waylore.engines.classic.destination.passing import Passing
from waylore.engines.common.spatial import BLOCK_SIZE

WIDE, NARROW, ENDING, ONWARD = range(4)
"""The electorates: neighbours weighted leniently, the same strictly, and the two of `Passing`."""
CANDIDATES = 40

_LENIENCE = 0.3
"""What squared distances are multiplied by for the wide vote."""
_FEW_PASSERS = 30.0


class Voters(NamedTuple):
    """The past trips, laid out like the blocks of their prefixes."""

    kerb: Ints  # uint32 [blocks, SIZE]
    end: Floats  # float32 [blocks, 2, SIZE]
    guess: Floats  # float32 [blocks, 2, SIZE], the trees'


class Nearby(NamedTuple):
    """A row for each question."""

    blocks: Ints
    squares: Floats
    """[questions, blocks, SIZE], of the distance between keys."""
    segment: Ints
    """The known segment that it is on."""
    guess: Floats  # float32 [questions, 2]


class Count(NamedTuple):
    """Each question's own segment, then the kerbs with the most votes."""

    kerb: Ints
    """[questions, CANDIDATES]; -1 in spare places."""
    votes: Floats
    """[questions, CANDIDATES, 3, electorates]: for the kerb, its close zones, and all around."""
    totals: Floats
    """[questions, electorates]"""


class _Tally(NamedTuple):
    kerbs: Floats  # [kerbs, electorates]
    zones: Floats  # [zones, electorates]
    named: Ints  # the kerbs with any vote
    best: Floats  # the votes of the candidates so far
    block: Floats  # [2, SIZE], the wide and narrow votes of one block


def count_votes(
    kerbs: Kerbs, voters: Voters, passing: tuple[Passing, Passing], nearby: Nearby
) -> Count:
    """Find each question's candidates, and their support."""
    shape = (len(nearby.segment), CANDIDATES)
    totals = np.zeros((len(nearby.segment), 4), np.float32)
    for electorate, passers in zip((ENDING, ONWARD), passing, strict=True):
        totals[:, electorate] = passers.totals[nearby.segment]
    count = Count(np.full(shape, -1, np.int32), np.zeros((*shape, 3, 4), np.float32), totals)
    count.kerb[:, 0] = nearby.segment
    tally = _Tally(
        np.zeros((len(kerbs.trips), 4), np.float32),
        np.zeros((kerbs.zone[-1] + 1, 4), np.float32),
        np.empty(len(kerbs.trips) + 1, np.uint32),
        np.empty(CANDIDATES, np.float32),
        np.empty((2, BLOCK_SIZE), np.float32),
    )
    _count_all((kerbs.zone, kerbs.zones), voters, passing, nearby, tally, count)
    return count


@lean_kernel
def _count_all(
    zoning: tuple[Ints, Ints],
    voters: Voters,
    passing: tuple[Passing, Passing],
    nearby: Nearby,
    tally: _Tally,
    count: Count,
) -> None:
    zone, zones = zoning
    for question in range(len(nearby.segment)):
        totals, segment = count.totals[question], nearby.segment[question]
        named = _cast_neighbours(voters, nearby, question, tally, totals)
        for index in range(2):
            named = _cast_passing(passing[index], segment, ENDING + index, tally, named)
        _nominate(zone, tally, named, totals, count.kerb[question])
        _record(zones, tally, count.kerb[question], count.votes[question])
        for index in range(named):
            kerb = tally.named[index]
            for electorate in range(4):
                tally.kerbs[kerb, electorate] = tally.zones[zone[kerb], electorate] = 0


@lean_kernel
def _cast_neighbours(
    voters: Voters, nearby: Nearby, question: int, tally: _Tally, totals: Floats
) -> int:
    wide, narrow, votes, names = tally.block[0], tally.block[1], tally.kerbs, tally.named
    named, all_wide, all_narrow = np.uint64(0), np.float32(0), np.float32(0)
    for slot in range(nearby.blocks.shape[1]):
        squares, kerbs = nearby.squares[question, slot], voters.kerb[nearby.blocks[question, slot]]
        for index in range(len(squares)):
            wide[index] = closeness(squares[index] * np.float32(_LENIENCE))
            narrow[index] = closeness(squares[index])
        for index in range(len(squares)):
            kerb = kerbs[index]
            names[named] = kerb
            named += np.uint64(votes[kerb, WIDE] == 0)
            votes[kerb, WIDE] += wide[index]
            votes[kerb, NARROW] += narrow[index]
            all_wide += wide[index]
            all_narrow += narrow[index]
    totals[WIDE], totals[NARROW] = all_wide, all_narrow
    return int(np.int64(named))


@lean_kernel
def _cast_passing(
    passing: Passing, segment: int, electorate: int, tally: _Tally, named: int
) -> int:
    first, end = passing.offsets[segment], passing.offsets[segment + 1]
    kerbs, votes = passing.kerb[first:end], passing.votes[first:end]
    for index in range(len(kerbs)):
        kerb = kerbs[index]
        tally.named[named] = kerb
        named += tally.kerbs[kerb, WIDE] + tally.kerbs[kerb, ENDING] == 0
        tally.kerbs[kerb, electorate] = votes[index]
    return named


@lean_kernel
def _nominate(zone: Ints, tally: _Tally, named: int, totals: Floats, candidates: Ints) -> None:
    """Add each kerb's votes to its zone, and list the kerbs with most."""
    best, votes, last = tally.best, tally.kerbs, CANDIDATES - 1
    best[:] = 0
    wide = np.float32(1 / totals[WIDE])
    ending = np.float32(0.5 / (totals[ENDING] + _FEW_PASSERS))
    onward = np.float32(0.1 / (totals[ONWARD] + 1))
    for index in range(named):
        kerb, slot = tally.named[index], last
        for electorate in range(4):
            tally.zones[zone[kerb], electorate] += votes[kerb, electorate]
        score = wide * votes[kerb, WIDE] + ending * votes[kerb, ENDING]
        score += onward * votes[kerb, ONWARD]
        if score > best[last] and kerb != candidates[0] and kerb != len(votes) - 1:
            while slot > 1 and best[slot - 1] < score:
                best[slot], candidates[slot] = best[slot - 1], candidates[slot - 1]
                slot -= 1
            best[slot], candidates[slot] = score, kerb


@lean_kernel
def _record(zones: Ints, tally: _Tally, candidates: Ints, votes: Floats) -> None:
    for slot in range(CANDIDATES):
        kerb = candidates[slot]
        if 0 <= kerb < len(zones) - 1:
            for electorate in range(4):
                votes[slot, 0, electorate] = tally.kerbs[kerb, electorate]
            _add_zones(tally.zones, zones[kerb, :CLOSE_ZONES], votes[slot, 1])
            _add_zones(tally.zones, zones[kerb, 0:], votes[slot, 2])


@lean_kernel
def _add_zones(votes: Floats, zones: Ints, sums: Floats) -> None:
    wide = narrow = ending = onward = np.float32(0)
    for zone in zones:
        wide += votes[zone, WIDE]
        narrow += votes[zone, NARROW]
        ending += votes[zone, ENDING]
        onward += votes[zone, ONWARD]
    sums[WIDE], sums[NARROW], sums[ENDING], sums[ONWARD] = wide, narrow, ending, onward
