"""From votes to what speaks for each candidate kerb."""

from itertools import chain

import numpy as np

from waylore._core.arrays import Array, Floats
from waylore.engines.classic.choice import Options
from waylore.engines.classic.destination.kerbs import Kerbs
from waylore.engines.classic.destination.prefixes import Prefixes, direction
from waylore.engines.classic.destination.voting import ENDING, NARROW, ONWARD, WIDE, Count

_USUAL = {
    # Three weights are for a kerb's own votes, those of its close zones, and those of all around.
    "wide": (0, 0, 0),
    "narrow": (0.1, 0.1, 1),
    "ending": (0.6, 0, -0.2),
    "onward": (0.2, 0.1, 0),
    "busy": (0.6, 0),
    "popular": (0, 0, 0),
    "long prefix": (0, 0),
    "far": (0.1, -0.25, 0),
    "in line": (0, 0, 0),
    "stays": (1, -0.4, 0),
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

    place, facing = (column.view(np.complex64)[kerb, 0] for column in (kerbs.place, kerbs.facing))
    here, start, aimed = (
        point.astype(np.complex64)[:, None] for point in (prefixes.here, prefixes.start, aim)
    )
    place[:, :1] = here
    to_here, to_start, to_aim = (np.abs(place - point) / _BLOCK_M for point in (here, start, aimed))
    way, so_far = direction(place - here, 50), direction(here - start, 200)
    stays = np.zeros_like(usual)
    stays[:, 0] = 1

    popular, busy = np.log(trips), kerbs.busy[kerb, prefixes.slot[:, None]]
    narrow, ending = np.log(votes[NARROW] / totals[NARROW] / wide + 0.3), lift(ENDING)
    off_aim, seen = np.log1p(to_aim), np.log(np.minimum(prefixes.fixes, 20)[:, None] / 4)
    clues = {
        "wide": np.log(wide),
        "narrow": narrow,
        "ending": ending,
        "onward": lift(ONWARD),
        "busy": [busy, busy * popular],
        "popular": [popular, popular * np.log(wide[0]), popular * ending[0]],
        "long prefix": [seen * narrow[2], seen * ending[0]],
        "far": [np.log1p(to_here), off_aim, off_aim**2],
        "in line": [_dot(way, facing), _dot(way, so_far), _dot(facing, so_far)],
        # Some trips are over before their last fixes, and some come back to where they began.
        "stays": [stays, stays * off_aim, stays * (prefixes.fixes[:, None] == 1)],
        "comes back": np.exp([-3 * to_here, -to_here, -to_start]),
    }
    ruled_out = kerb < 0
    ruled_out[:, 0] = prefixes.segment_id < 0
    shape = (len(kerb), kerb.shape[1] + 1)
    options = Options(
        np.zeros(shape, np.float32), np.zeros((len(USUAL_WEIGHTS), *shape), np.float32)
    )
    options.base[:, :-1] = np.where(ruled_out, -np.inf, np.log(usual))
    for row, clue in enumerate(chain(*clues.values())):
        options.clues[row, :, :-1] = clue
    options.clues[-2, :, -1] = np.log(1.05 - wide[0].sum(axis=1))
    options.clues[-1, :, -1] = 1
    return options


def _dot(first: Array, second: Array) -> Floats:
    return np.asarray(first.real * second.real + first.imag * second.imag)
