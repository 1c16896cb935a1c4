"""The segments on which a trip might end: where they are, and when they are busy.

The model carries them itself, since the map at hand may reach no farther than the prefixes.
"""

from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Array, Floats, Ints
from waylore._core.geometry import LocalProjection
from waylore.engines.classic.destination.prefixes import SLOTS, headings, pairs, slots, to_plane
from waylore.engines.common.spatial import block_means, block_order
from waylore.engines.common.state import KnownSegments
from waylore.matching import MatchedTrips
from waylore.trips.clock import local_time

CLOSE_ZONES = 6
_ZONES_AROUND = 24
_ZONE_TRIPS = 64
_USUAL_TRIPS = 20.0
"""A kerb's own hours count as much as the town's once it has had this many trips."""


class Kerbs(NamedTuple):
    """A row for each known segment, and a last one for anywhere else."""

    place: Floats  # float32 [kerbs, 2]
    facing: Floats  # float32 [kerbs, 2]
    trips: Floats
    """How many ended there."""
    busy: Floats
    """[kerbs, slots + 1]: the logarithm of its share of arrivals in a slot over its usual share."""
    zone: Ints
    """Zones are small where many trips end. The last row has the last zone to itself."""
    zones: Ints
    """[kerbs, zones around], nearest first."""
    trips_around: Floats
    """[kerbs, 2]: how many ended in the close zones, and in all the zones around."""


class Arrivals(NamedTuple):
    """A row for each past trip."""

    place: Array
    kerb: Ints


def survey(
    matched: MatchedTrips, known: KnownSegments, frame: LocalProjection
) -> tuple[Kerbs, Arrivals]:
    """Sum up where and when trips ended."""
    from scipy.spatial import KDTree

    trips, city, last = matched.trips, matched.city, matched.trips.offsets[1:] - 1
    end, rows = to_plane(frame, trips.lon[last], trips.lat[last]), known.rows(city)
    kerb = np.append(rows, len(known))[matched.fix_segments[last]]
    ended = np.bincount(kerb, minlength=len(known) + 1)

    # A kerb lies where its trips ended; one that has had none, midway along its segment.
    vertex, place = (
        to_plane(frame, city.network.lon, city.network.lat),
        np.zeros(len(ended), complex),
    )
    place[rows] = (vertex[city.end_vertices[0]] + vertex[city.end_vertices[1]]) / 2
    place[kerb] = 0
    np.add.at(place, kerb, end / ended[kerb])
    facing = np.zeros(len(ended), complex)
    facing[rows] = headings(city, np.arange(len(city)))
    ended[-1] = facing[-1] = 0

    size = int(np.clip(np.sqrt(len(end)) / 6, 1, _ZONE_TRIPS))
    centres = block_means(pairs(end)[block_order(pairs(end), size)], size)
    around = list(range(1, min(_ZONES_AROUND, len(centres)) + 1))
    zones = KDTree(centres).query(pairs(place), around)[1]
    in_zones = np.bincount(zones[:, 0], ended, len(centres))[zones]
    trips_around = np.column_stack([in_zones[:, :CLOSE_ZONES].sum(axis=1), in_zones.sum(axis=1)])

    busy = _busy(kerb, slots(local_time(trips.time[last], trips.timezone)), len(ended))
    kerbs = Kerbs(
        pairs(place),
        pairs(facing),
        ended.astype(np.float32),
        busy.astype(np.float16),
        np.append(zones[:-1, 0], len(centres)).astype(np.uint32),
        zones.astype(np.uint32),
        trips_around.astype(np.float32),
    )
    return kerbs, Arrivals(end, kerb.astype(np.uint32))


def _busy(kerb: Ints, slot: Ints, kerbs: int) -> Floats:
    counts = np.bincount(kerb * (SLOTS + 1) + slot, minlength=kerbs * (SLOTS + 1))
    days = counts.reshape(kerbs, -1)[:, :SLOTS].reshape(kerbs, 2, 24)
    days = 0.5 * days + 0.25 * (np.roll(days, 1, axis=2) + np.roll(days, -1, axis=2))
    smooth = (0.85 * days + 0.15 * days[:, ::-1]).reshape(kerbs, SLOTS)
    town = (smooth.sum(axis=0) + 1) / (smooth.sum() + SLOTS)
    own = (smooth + _USUAL_TRIPS * town) / (smooth.sum(axis=1, keepdims=True) + _USUAL_TRIPS)
    return np.pad(np.log(own / town), ((0, 0), (0, 1)))
