"""From votes to what speaks for each candidate kerb."""

import numpy as np

from waylore.arrays import Array, Floats
from waylore.engines.classic.choice import Options
from waylore.engines.classic.destination.kerbs import Kerbs
from waylore.engines.classic.destination.prefixes import Prefixes, pairs
from waylore.engines.classic.destination.voting import ENDING, NARROW, ONWARD, WIDE, Count

_USUAL = {
    # Three weights are for a kerb's own votes, those of its close zones, and those of all around.
    "wide": (0, 0, 0),
    "narrow": (0.1, 0.1, 1),
    "ending": (0.6, 0, -0.2),
    "onward": (0.2, 0.1, 0),
    "popular": (0,),
    "busy": (0.6,),
    "far": (0.1, -0.25),
    "stays": (1, -0.4),
    "comes back": (1, 0.8, 0.3),
    "elsewhere": (0.6, 0),
}
USUAL_WEIGHTS = np.concatenate(list(_USUAL.values()))
"""Typical of a taxi fleet. A short history stays close to them."""

_BLOCK_M = 100.0
_RARE = 1e-4
_DOUBT = 200.0
"""The passing trips that count as much as the wide vote."""


def weigh_kerbs(kerbs: Kerbs, count: Count, prefixes: Prefixes, aim: Array) -> Options:
    """An option for each candidate, and a last one for anywhere else."""
    kerb, votes = count.kerb, np.ascontiguousarray(count.votes.transpose(3, 2, 0, 1))
    totals = count.totals.T[:, None, :, None]
    trips = kerbs.trips[kerb] + 0.5
    # A zone's votes go to its kerbs as its trips did.
    votes[:, 1:] *= trips / (np.moveaxis(kerbs.trips_around[kerb], 2, 0) + 1)
    wide = votes[WIDE] / totals[WIDE] + _RARE
    usual = wide.mean(axis=0)

    def lift(electorate: int) -> Floats:
        """How much more an electorate gave than the wide vote would have it."""
        ratio = (votes[electorate] / usual + _DOUBT) / (totals[electorate] + _DOUBT)
        return np.asarray(np.log(ratio))

    place = kerbs.place[kerb]
    place[:, 0] = pairs(prefixes.here)
    to_here, to_start, to_aim = (
        _blocks_apart(place, point) for point in (prefixes.here, prefixes.start, aim)
    )
    stays = np.zeros_like(usual)
    stays[:, 0] = 1
    clues = {
        "wide": np.log(wide),
        "narrow": np.log(votes[NARROW] / totals[NARROW] / wide + 0.3),
        "ending": lift(ENDING),
        "onward": lift(ONWARD),
        "popular": [np.log(trips)],
        "busy": [kerbs.busy[kerb, prefixes.slot[:, None]]],
        "far": np.log1p([to_here, to_aim]),
        # Some trips are over before their last fixes, and some come back to where they began.
        "stays": [stays, stays * np.log1p(to_aim)],
        "comes back": np.exp([-3 * to_here, -to_here, -to_start]),
    }
    ruled_out = kerb < 0
    ruled_out[:, 0] = prefixes.segment_id < 0
    shape = (len(kerb), kerb.shape[1] + 1)
    options = Options(
        np.zeros(shape, np.float32), np.zeros((len(USUAL_WEIGHTS), *shape), np.float32)
    )
    options.base[:, :-1] = np.where(ruled_out, -np.inf, np.log(usual))
    options.clues[:-2, :, :-1] = np.concatenate(list(clues.values()))
    options.clues[-2, :, -1] = np.log(1.05 - wide[0].sum(axis=1))
    options.clues[-1, :, -1] = 1
    return options


def _blocks_apart(places: Floats, point: Array) -> Floats:
    east, north = (places[:, :, axis] - pairs(point)[:, axis, None] for axis in range(2))
    return np.asarray(np.sqrt(east * east + north * north) / _BLOCK_M)
