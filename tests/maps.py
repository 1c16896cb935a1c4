"""Small OpenStreetMap files for tests, laid out in metres east and north of an origin."""

import numpy as np
import osmium
import polars as pl
from polars.testing import assert_frame_equal

from waylore._core import ragged
from waylore._core.geometry import LocalProjection
from waylore.trips import Trips

ORIGIN = LocalProjection(10.0, 50.0)


def degrees(east_m, north_m):
    """The longitude and latitude of a place, or of arrays of places, on these maps."""
    return ORIGIN.to_degrees(np.asarray(east_m, float), np.asarray(north_m, float))


class Map:
    """A map under construction. Ways through the same point share a node there."""

    def __init__(self):
        self.nodes = {}  # id: (east_m, north_m, tags)
        self.ways = {}  # id: (node ids, tags)
        self.relations = {}  # id: (members, tags)
        self._node_at = {}

    def node(self, point, tags=None, *, apart=False, **more):
        """The id of the node at a point, with these tags added; a new node if `apart`."""
        if apart or tuple(point) not in self._node_at:
            node = next(reversed(self.nodes), 0) + 1
            self.nodes[node] = (*point, {})
            self._node_at.setdefault(tuple(point), node)
        else:
            node = self._node_at[tuple(point)]
        self.nodes[node][2].update(tags or {}, **more)
        return node

    def way(self, points, tags=None, **more):
        """Add a way through points (or node ids) and return its id."""
        nodes = [point if isinstance(point, int) else self.node(point) for point in points]
        way = next(reversed(self.ways), 0) + 1
        self.ways[way] = (nodes, {**(tags or {}), **more})
        return way

    def road(self, points, tags=None, **more):
        """Add a way that is a residential street unless its tags say otherwise."""
        return self.way(points, {"highway": "residential", **(tags or {}), **more})

    def relation(self, members, tags=None, **more):
        """Add a relation of (type, id, role) members, the type being "n" or "w"."""
        self.relations[len(self.relations) + 1] = (members, {**(tags or {}), **more})

    def restriction(self, from_way, via_point, to_way, tags=None, **more):
        """Add a turn restriction, such as `restriction="no_left_turn"`."""
        members = [("w", from_way, "from"), ("n", self.node(via_point), "via"), ("w", to_way, "to")]
        self.relation(members, {"type": "restriction", **(tags or {}), **more})

    def path_restriction(self, from_way, via_ways, to_way, tags=None, **more):
        """Add a turn restriction through one or more ways."""
        members = [("w", from_way, "from"), *(("w", way, "via") for way in via_ways)]
        self.relation(
            [*members, ("w", to_way, "to")], {"type": "restriction", **(tags or {}), **more}
        )

    def elements(self, sign=1):
        """osmium's objects, nodes first. A `sign` of -1 gives the negative ids of an editor."""
        mutable = osmium.osm.mutable
        for node, (east_m, north_m, tags) in self.nodes.items():
            location = tuple(map(float, degrees(east_m, north_m)))
            yield mutable.Node(id=sign * node, location=location, tags=tags)
        for way, (nodes, tags) in self.ways.items():
            yield mutable.Way(id=sign * way, nodes=[sign * node for node in nodes], tags=tags)
        for relation, (members, tags) in self.relations.items():
            members = [(kind, sign * ref, role) for kind, ref, role in members]
            yield mutable.Relation(id=sign * relation, members=members, tags=tags)

    def write(self, path):
        """Write the map in the format that the file's name gives, and return the path."""
        return write_elements(path, self.elements())


def write_elements(path, elements, options=""):
    with osmium.SimpleWriter(osmium.io.File(str(path), options), overwrite=True) as writer:
        for element in elements:
            writer.add(element)
    return path


def grid(columns=5, rows=5, block_m=100, *, one_way=False, main_every=0, signals=False, pois=False):
    """A street grid whose south-west corner is the origin.

    Ways 1 to `rows` run east ("Street 0" is the southernmost), the rest north ("Avenue 0" is the
    westernmost). With `one_way`, inner streets alternate in direction, the odd ones running west or
    south. Every `main_every`-th street is a primary road with a limit of 60; with `signals` there
    is a signal wherever two of those cross, or at every junction if there are none. With `pois`
    a cafe stands in the middle of every block.
    """
    town = Map()
    east, north = range(0, columns * block_m, block_m), range(0, rows * block_m, block_m)
    streets = [[(x, y) for x in east] for y in north]
    avenues = [[(x, y) for y in north] for x in east]
    for label, lines in (("Street", streets), ("Avenue", avenues)):
        for number, points in enumerate(lines):
            tags = {"name": f"{label} {number}"}
            if main_every and number % main_every == 0:
                tags |= {"highway": "primary", "maxspeed": "60"}
            if one_way and 0 < number < len(lines) - 1:
                tags["oneway"] = "-1" if number % 2 else "yes"
            town.road(points, tags)
    if signals:
        for x in east[:: main_every or 1]:
            for y in north[:: main_every or 1]:
                town.node((x, y), highway="traffic_signals")
    if pois:
        for x in east[:-1]:
            for y in north[:-1]:
                town.node((x + block_m / 2, y + block_m / 2), amenity="cafe", name=f"Cafe {x} {y}")
    return town


def write_grid(path, *args, **options):
    """Write a `grid` and return the path."""
    return grid(*args, **options).write(path)


def trips_through(*routes, step_s=60.0):
    """Trips through lists of points, a fix every `step_s`; planned routes if that is None."""
    offsets = ragged.offsets_from([len(route) for route in routes])
    lon, lat = degrees(*np.concatenate(routes).T)
    time = np.arange(len(lon)) * (step_s or np.nan)
    departure = np.nan_to_num(time[offsets[:-1]])
    return Trips(pl.DataFrame({"trip_id": range(len(routes))}), offsets, lon, lat, time, departure)


def assert_same_city(city, other):
    for name, column in city.network._asdict().items():
        np.testing.assert_array_equal(column, getattr(other.network, name), name, strict=True)
    for name in ("pieces", "pois", "signals", "stops", "rail", "land"):
        assert_frame_equal(getattr(city, name), getattr(other, name))
