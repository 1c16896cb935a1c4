"""The matcher's test for outliers, on its own: it needs no map."""

import numpy as np

from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.jit import lean_kernel
from waylore.city import Profile
from waylore.city.spatial_index import mercator_points
from waylore.matching.costs import COSTS, CostParameters
from waylore.matching.preprocessing import OUTLIER, READING, GpsTrack, mark_outliers


def find_outliers(offsets: Ints, lon: Floats, lat: Floats, time: Floats, profile: Profile) -> Bools:
    """Which fixes of these tracks are spikes, frozen or displaced, judging by positions alone."""
    readings, status = np.full(len(lon), np.nan, READING), np.zeros(len(lon), np.int8)
    _mark_all(offsets, GpsTrack(mercator_points(lon, lat), time, readings, status), COSTS[profile])
    return np.asarray(status == OUTLIER)


@lean_kernel
def _mark_all(offsets: Ints, whole: GpsTrack, costs: CostParameters) -> None:
    for track in range(len(offsets) - 1):
        fixes = slice(offsets[track], offsets[track + 1])
        part = GpsTrack(
            whole.points[fixes], whole.time[fixes], whole.readings[fixes], whole.status[fixes]
        )
        mark_outliers(part, costs)
