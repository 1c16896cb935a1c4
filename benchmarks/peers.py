"""Other map matchers, on the same network as Waylore. Needs benchmarks/requirements.txt."""

import tempfile

import numpy as np

from waylore._core.geometry import LocalProjection
from waylore.city import Access


def _open_segments(city, frame):
    """Each legal segment with its vertices in metres."""
    network = city.network
    points = np.column_stack(frame.to_metres(network.lon, network.lat))
    for segment in np.flatnonzero(network.access != Access.WRONG_WAY).tolist():
        start, end = network.vertex_offsets[segment >> 1 : (segment >> 1) + 2]
        yield segment, list(map(tuple, points[start:end][:: -1 if segment & 1 else 1].tolist()))


def _tracks(trips, frame):
    points = np.column_stack([*frame.to_metres(trips.lon, trips.lat), trips.time])
    tracks = np.split(points, trips.offsets[1:-1])
    return [list(map(tuple, track.tolist())) for track in tracks if len(track) > 1]


class FastMM:
    """fastmm with 8 candidates, a radius of 50 m, and 20 m of GPS error and reverse tolerance."""

    def __init__(self, city, table_m):
        import fastmm

        self.fastmm, self.frame = fastmm, LocalProjection.around(city.network.lon, city.network.lat)
        self.network = fastmm.Network()
        for segment, line in _open_segments(city, self.frame):
            source, target = int(city.network.source[segment]), int(city.network.target[segment])
            self.network.add_edge(segment, source=source, target=target, geom=line)
        self.network.finalize()
        with tempfile.TemporaryDirectory() as folder:
            self.matcher = fastmm.FastMapMatch(
                self.network, fastmm.TransitionMode.SHORTEST, table_m, cache_dir=folder
            )

    def prepare(self, trips):
        return [self.fastmm.Trajectory.from_xyt_tuples(t) for t in _tracks(trips, self.frame)]

    def match(self, track):
        return self.matcher.match(
            track, max_candidates=8, candidate_search_radius=50, gps_error=20, reverse_tolerance=20
        )

    def segments(self, track):
        parts = self.match(track).subtrajectories
        return [edge.edge_id for part in parts for step in part.segments for edge in step.edges]


class Leuven:
    """The Leuven distance matcher, with an R-tree and non-emitting states."""

    def __init__(self, city):
        from leuvenmapmatching.map.inmem import InMemMap

        self.frame, nodes, graph = (
            LocalProjection.around(city.network.lon, city.network.lat),
            {},
            {},
        )
        for _, line in _open_segments(city, self.frame):
            numbers = [nodes.setdefault((y, x), len(nodes)) for x, y in line]
            for number, (x, y), after in zip(numbers, line, [*numbers[1:], None], strict=True):
                neighbours = graph.setdefault(number, ((y, x), []))[1]
                if after is not None:
                    neighbours.append(after)
        self.map = InMemMap("city", use_latlon=False, use_rtree=True, index_edges=True, graph=graph)

    def prepare(self, trips):
        return [[(y, x) for x, y, _ in track] for track in _tracks(trips, self.frame)]

    def match(self, track):
        """Returns how many fixes it got through: it stops at the first that it cannot reach."""
        from leuvenmapmatching.matcher.distance import DistanceMatcher

        matcher = DistanceMatcher(
            self.map,
            max_dist=200,
            max_dist_init=50,
            obs_noise=20,
            obs_noise_ne=50,
            dist_noise=50,
            max_lattice_width=8,
            non_emitting_states=True,
        )
        return matcher.match(track)[1] + 1
