"""A few things gone wrong, for the demo's report to find."""

import numpy as np

from waylore.city import City
from waylore.tasks import Dataset
from waylore.tasks.anomaly.generators import drive, shift
from waylore.trips import Trips

_TRIED = 15
_FEWEST_FIXES = 15


def with_mishaps(trips: Trips, city: City, seed: int) -> Trips:
    """The same trips, of which a dozen or so now take a detour and as many have a GPS fault."""
    random = np.random.default_rng(seed)
    chosen = random.permutation(np.flatnonzero(trips.fix_counts >= _FEWEST_FIXES))
    astray, faulty = chosen[:_TRIED], chosen[_TRIED : 2 * _TRIED]
    detours = drive(Dataset(trips.take(astray), city), random)
    faults = shift(Dataset(trips.take(faulty), city), random, share=0.15, sideways_m=250)
    order, altered = np.arange(len(trips)), np.append(astray[detours.rows], faulty[faults.rows])
    order[altered] = len(trips) + np.arange(len(altered))
    return Trips.join([trips, detours.trips, faults.trips]).take(order)
