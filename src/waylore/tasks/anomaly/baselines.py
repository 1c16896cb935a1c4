"""Simple ways to score a trip, which an engine has to beat."""

from functools import cached_property

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Ints
from waylore._core.geometry import LocalProjection, distance_m
from waylore.city import City
from waylore.city.spatial_index import nearest_roads
from waylore.routing.router import Router, build_router, fastest_routes
from waylore.routing.snapping import SNAP_M
from waylore.tasks.dataset import Dataset
from waylore.tasks.tracks import along_tracks, endpoints, endpoints_m, track_length_m
from waylore.trips import Trips

# For iBAT:
_CELL_M = 250
_PEERS = 64  # one bit each
_ISOLATION_ROUNDS = 50
_MOST_KNOWN = 50_000
_MOST_POINTS = 2_000


def distance_to_road(data: Dataset) -> pl.DataFrame:
    """The greatest distance from a fix to a road."""
    trips = data.trips
    away_m = nearest_roads(data.city, trips.lon, trips.lat, SNAP_M).distance_m.clip(max=SNAP_M)
    return pl.DataFrame({"score": np.maximum.reduceat(away_m, trips.offsets[:-1])})


def straight_line_ratio(data: Dataset) -> pl.DataFrame:
    """The length of the track, over the straight line between its ends."""
    direct_m = distance_m(*endpoints(data.trips).T)
    return pl.DataFrame({"score": track_length_m(data.trips) / direct_m.clip(1)})


class LengthRatio:
    """The length driven, over that of the shortest route between the trip's ends."""

    def __init__(self) -> None:
        self.shortest_m: dict[bytes, float] = {}
        """A cache by endpoints, since most trips are in every protocol."""

    def __call__(self, data: Dataset) -> pl.DataFrame:
        trips = data.trips
        ends = endpoints(trips).T
        keys = [each.tobytes() for each in ends.T]
        new = {key: row for row, key in enumerate(keys) if key not in self.shortest_m}
        lon, lat, to_lon, to_lat = ends[:, list(new.values())]
        routes = fastest_routes(
            data.city.derived(_shortest_path_router), (lon, lat), (to_lon, to_lat)
        )
        self.shortest_m.update(zip(new, routes.length_m, strict=True))
        # Off the map, straight lines stand in for both.
        driven_m = np.maximum(data.matched.routes.length_m, track_length_m(trips))
        least_m = np.maximum([self.shortest_m[key] for key in keys], distance_m(*ends))
        return pl.DataFrame({"score": driven_m / least_m.clip(1)})


def _shortest_path_router(city: City) -> Router:
    return build_router(city, city.network.length_m / 3)  # at 3 m/s, turns count for little


class IBAT:
    """iBAT (Zhang and others, 2011): how few of a trip's grid cells isolate it from its peers.

    Its peers are the training trips with the nearest endpoints. The paper takes trips between the
    same two cells, which leaves most trips with none.
    """

    def __init__(self, known: Trips) -> None:
        self.known = known.take(np.arange(len(known))[-_MOST_KNOWN:])
        self.frame = LocalProjection.around(self.known.lon, self.known.lat)

    def __call__(self, data: Dataset) -> pl.DataFrame:
        from scipy.spatial import KDTree

        count = min(_PEERS, len(self.known))
        tree = KDTree(endpoints_m(self.known, self.frame))
        peers = tree.query(endpoints_m(data.trips, self.frame), range(1, count + 1))[1]
        visits, known = self._visits(data.trips), self._known_visits
        trip, peer_bits = visits >> 32, np.zeros(len(visits), np.uint64)
        for bit, peer in enumerate(peers.T):
            wanted = peer[trip] << 32 | visits & 0xFFFFFFFF
            shared = known[np.searchsorted(known[:-1], wanted)] == wanted
            peer_bits |= shared.astype(np.uint64) << np.uint64(bit)
        each = np.split(peer_bits, np.flatnonzero(np.diff(trip)) + 1)
        draws = np.array([_draws_to_isolate(cells) for cells in each])
        return pl.DataFrame({"score": 2 ** (-draws / (2 * np.log(count + 1)))})

    @cached_property
    def _known_visits(self) -> Ints:
        return self._visits(self.known)

    def _visits(self, trips: Trips) -> Ints:
        """Trip << 32 | cell for each cell passed through, gaps between fixes filled in; sorted."""
        counts = (track_length_m(trips) * 2 // _CELL_M).astype(int).clip(max=_MOST_POINTS) + 2
        offsets, step = ragged.spans(np.zeros_like(counts), counts)
        trip = ragged.owners(offsets)
        points = self.frame.to_metres(*along_tracks(trips, trip, step / (counts - 1)[trip]))
        column, row = ((axis // _CELL_M).astype(np.int64) & 0xFFFF for axis in points)
        visits = np.sort(trip << 32 | column << 16 | row)  # `np.unique` takes ten times as long
        return visits[np.diff(visits, prepend=-1) > 0]


def _draws_to_isolate(peer_bits: Ints) -> float:
    """The mean over rounds. Peers that share every cell add an isolation tree's expected depth."""
    drawn = np.random.default_rng(0).permuted(np.tile(peer_bits, (_ISOLATION_ROUNDS, 1)), axis=1)
    left = np.bitwise_and.accumulate(drawn, axis=1)
    inseparable = int(left[0, -1]).bit_count()
    return float(1 + np.count_nonzero(left) / _ISOLATION_ROUNDS + 2 * np.log1p(inseparable))
