"""The features by which the conditional logit ranks candidate segments."""

from itertools import chain

import numpy as np

from waylore._core.arrays import Array, Floats
from waylore.engines.classic.destination.features import CandidateSegments, Prefixes, direction
from waylore.engines.classic.destination.voting import ENDING, NARROW, ONWARD, WIDE, VoteCounts
from waylore.engines.classic.logit import ChoiceSets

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
"""Typical of a taxi fleet. A fit on few trips stays close to them."""

_BLOCK_M = 100.0
_MIN_SHARE = 1e-4
_LIFT_PRIOR_TRIPS = 200.0
"""The weight of the wide vote as the prior for transitions, in trips."""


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
