"""Whether a fix lies where vehicles go: on a road of the map, or where the fleet has been."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Array, Floats, Ints
from waylore._core.geometry import METRES_PER_DEGREE
from waylore.city.spatial_index import nearest_roads
from waylore.matching import MatchedTrips
from waylore.routing.router import SNAP_M
from waylore.trips import Trips

_FINE_M = 25
"""The height of a cell. It spans as many degrees each way, so is narrower far from the equator."""
_RATIO = 16
"""Fine cells along a side of a coarse one."""
_ROW = 1 << 32
_ROAD_M = 12.0
"""How far a good fix strays from its road."""
_ROAD_SHARE = 0.3
"""Of a town's area, within that distance."""
_ROAD_TRIPS = 0.5
"""The trips that a mapped road is worth."""
_ANYWHERE = 0.02
"""The trips that any cell is worth."""
_FLEET_SHARE = 0.03
"""Of the traffic nearby, what turns up in odd places."""


@dataclass(frozen=True, eq=False)
class Tally:
    """Trips by cell of a grid that is the same on every map."""

    cells: Ints
    """Sorted."""
    trips: Floats

    def at(self, cells: Ints) -> Floats:
        if not len(self.cells):
            return np.zeros(len(cells))
        rows = np.searchsorted(self.cells[:-1], cells)
        return np.where(self.cells[rows] == cells, self.trips[rows], 0)


@dataclass(frozen=True, eq=False)
class Ground:
    """Where a fleet's fixes lie, in small cells and as a mean over the neighbourhood."""

    fine: Tally
    coarse: Tally

    @classmethod
    def of(cls, trips: Trips) -> Self:
        cells = _cells(trips)
        owner = ragged.owners(trips.offsets)
        order = np.argsort(cells, kind="stable")
        cells, owner = cells[order], owner[order]
        new = (np.diff(cells, prepend=-1) != 0) | (np.diff(owner, prepend=-1) != 0)
        cells, counts = np.unique(cells[new], return_counts=True)
        # One trip is not counted, so that a trip does not vouch for itself.
        cells, others = cells[counts > 1], counts[counts > 1] - 1.0
        return cls(_blurred(cells, others), _blurred(_coarser(cells), others / _RATIO**2))

    @classmethod
    def unknown(cls) -> Self:
        nothing = Tally(np.empty(0, np.int64), np.empty(0, np.float32))
        return cls(nothing, nothing)

    @classmethod
    def from_arrays(cls, arrays: dict[str, Array]) -> Self:
        return cls(*(Tally(arrays[f"{n}_cells"], arrays[f"{n}_trips"]) for n in ("fine", "coarse")))

    def arrays(self) -> dict[str, Array]:
        return {
            f"{name}_{column}": array
            for name, tally in vars(self).items()
            for column, array in vars(tally).items()
        }

    def doubt(self, matched: MatchedTrips) -> Floats:
        """For each fix, the log odds that it fell there by chance and was not driven to."""
        trips, away_m = matched.trips, matched.fixes.distance_m.astype(np.float64)
        unplaced = np.flatnonzero(np.isnan(away_m))
        if len(unplaced):
            lon, lat = trips.lon[unplaced], trips.lat[unplaced]
            away_m[unplaced] = nearest_roads(matched.city, lon, lat, SNAP_M).distance_m
        cells = _cells(trips)
        # Far from every road the map has ended, and says nothing.
        by_chance = self.coarse.at(_coarser(cells)) + _ROAD_TRIPS * _ROAD_SHARE * (away_m < SNAP_M)
        driven = self.fine.at(cells) + _ROAD_TRIPS / (1 + (away_m / _ROAD_M) ** 2) ** 1.5
        return np.log((by_chance + _ANYWHERE) / (driven + _FLEET_SHARE * by_chance + _ANYWHERE))


def _cells(trips: Trips) -> Ints:
    per_degree = METRES_PER_DEGREE / _FINE_M
    row = ((trips.lat + 90) * per_degree).astype(np.int64)
    return row * _ROW + ((trips.lon + 180) * per_degree).astype(np.int64)


def _coarser(cells: Ints) -> Ints:
    return cells // _ROW // _RATIO * _ROW + cells % _ROW // _RATIO


def _blurred(cells: Ints, counts: Floats) -> Tally:
    """Share each count with the eight cells around."""
    side, share = np.arange(-1, 2), np.array([0.2, 0.6, 0.2])
    near = cells[:, None] + np.add.outer(side * _ROW, side).ravel()
    distinct, where = np.unique(near.ravel(), return_inverse=True)
    spread = np.outer(counts, np.outer(share, share)).ravel()
    return Tally(distinct, np.bincount(where, spread).astype(np.float32))
