"""`City`: a road network and its surroundings, as flat columns.

A piece is a stretch of one way between junctions. Piece p gives two segments: 2p runs in the way's
direction and 2p + 1 against it, so `segment ^ 1` is the reverse and `segment >> 1` the piece. Both
exist even on a one-way street, where `access` tells them apart, because vehicles do break rules.

The roads come first. After them come the auxiliary pieces: ferries, building sites, squares and the
connectors that reach them. Routes may use these, but they are not roads to be listed or drawn.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from types import MethodType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np
import polars as pl

from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.display import Facts, Summarised, as_distance, by_kind, counted
from waylore._core.geometry import Box, bearing_rad
from waylore._io.tables import ATTRIBUTION
from waylore.city.area import Area
from waylore.plots.axes import MOST_LINES, Lines, MapPlot

if TYPE_CHECKING:
    from matplotlib.axes import Axes

T = TypeVar("T")

Profile: TypeAlias = Literal["car", "bus", "bike", "foot"]

ROAD_CLASSES = (
    "motorway",
    "primary",
    "secondary",
    "tertiary",
    "local",
    "service",
    "path",
    "unknown",
)
"""The values of `Network.road_class`. Trunk roads are `motorway`; links take their road's class."""

_ROAD_STYLES = {
    "motorway": (1.5, 0.5),
    "primary": (1.2, 0.56),
    "secondary": (0.9, 0.62),
    "tertiary": (0.7, 0.68),
    "local": (0.5, 0.76),
    "service": (0.35, 0.84),
    "path": (0.35, 0.84),
    "unknown": (0.5, 0.76),
}
"""Each class's line width in points, and its grey level. Colour is left for the data on top."""


class Access(IntEnum):
    """Whether the city's profile may use a segment. Routing uses only OPEN; matching uses all."""

    OPEN = 0
    RESTRICTED = 1
    """Private, for buses or deliveries, under construction, blocked by a barrier, and the like."""
    WRONG_WAY = 2


class SegmentFlag(IntEnum):
    """The bits of `Network.flags`. They describe a segment; `access` says who may use it."""

    COVERED = 1
    """In a tunnel, under a roof or indoors, where a receiver loses the satellites."""
    FERRY = 2
    """A ferry route. Its speed gives the tagged duration of the crossing, if there is one."""
    BUS_ONLY = 4
    """Tagged for buses in this direction, and closed to cars. Set for those two profiles."""
    SERVICE = 8
    """`highway=service`. The road class of that name also holds tracks and busways."""
    CONSTRUCTION = 16
    """Under construction, and so RESTRICTED. Its class and speed are the finished road's."""
    SQUARE = 32
    """Along the edge of a pedestrian square, or straight across it."""
    BARRIER = 64
    """Blocked between its ends, and so not OPEN. A barrier at a junction bans the turns there."""
    CONNECTOR = 128
    """A copy of part of a road, up to a node where an auxiliary way joins it between junctions.

    The road stays whole, and so keeps its id. Driving all its connectors in a row is banned. Where
    a point is equally near to both, prefer the road.
    """
    AUXILIARY = 256
    """Not a road: a ferry, building site, square or connector, or a guideway for buses."""


class Network(NamedTuple):
    """The road graph, as arrays that numba kernels can take."""

    # Per piece: offsets into the vertex columns.
    vertex_offsets: Ints  # int64
    # Per vertex, in the way's direction. Consecutive vertices differ.
    lon: Floats  # float64
    lat: Floats  # float64
    along_m: Floats  # float64, from the start of the piece
    # Per segment.
    segment_id: Ints  # int64, positive; from the way, end nodes and direction alone
    source: Ints  # int32 junction number
    target: Ints  # int32 junction number
    length_m: Floats  # float64
    speed_mps: Floats  # float32, free flow: the limit, or the default for the class and profile
    road_class: Ints  # uint8, into ROAD_CLASSES
    access: Ints  # uint8 Access
    signals: Ints  # uint8, traffic signals along the segment or at its end
    flags: Ints  # uint16, bits of SegmentFlag
    # Per forbidden turn.
    banned_turns: Ints  # int32 [turns, 2]: from segment, to segment
    # Per forbidden path: three or more consecutive segments that may not be driven in that order.
    # Any shorter part of a path is allowed. Paths may overlap, and may share their beginnings.
    banned_path_offsets: Ints  # int64 [paths + 1], into banned_path_segments
    banned_path_segments: Ints  # int32
    # Per vertex. A layer of lines has no nodes, and leaves it empty.
    node_id: Ints = np.zeros(0, np.int64)  # OpenStreetMap's


class MapOutline(NamedTuple):
    """What a map file holds, in or beyond the area that was read."""

    box: Box | None
    """That of all its roads. None for a file that is too large to be read whole."""
    rail: frozenset[str]
    """The kinds of rail and, below, of stop. A large file is taken to have all."""
    stops: frozenset[str]


class MapSource(NamedTuple):
    """The files that a city was read from, and how much of them it holds."""

    path: Path
    """Absolute, like `pois`."""
    pois: Path | None
    digests: tuple[str, ...]
    """The SHA-256 of each file that was read, sidecar files included."""
    area: Area | None
    """The city holds every piece that passes through this area. None for the whole file."""
    outline: MapOutline | None = None
    """None where the city is the whole file, and so shows this itself."""

    def covers(self, box: Box | None) -> bool:
        """Whether the city is complete for a box, or for the whole file if that is None."""
        return self.area is None or (box is not None and self.area.covers(Area.of_box(box)))


@dataclass(frozen=True, repr=False, eq=False)
class City(Summarised):
    """The roads of a map that one profile can use, with its POIs, signals, stops, rail and land."""

    profile: Profile
    network: Network
    pieces: pl.DataFrame
    """A row per piece: `way_id`, `highway`, `name`, `maxspeed_kmh`, `lanes`, `oneway` and more."""
    pois: pl.DataFrame
    """`lon`, `lat`, `name`, `name_en`, `category`, `address`. An area is a point inside it."""
    signals: pl.DataFrame
    """`lon`, `lat`."""
    stops: pl.DataFrame
    """Public transport: `lon`, `lat`, `name`, `name_en`, `kind` (bus or rail)."""
    rail: pl.DataFrame
    """`kind`, `geometry` (WKB lines)."""
    land: pl.DataFrame
    """Land use, parks and water: `kind`, `name`, `geometry` (WKB areas). The sea is in tiles."""
    fingerprint: str
    """The SHA-256 of the source file, whatever part of it was read."""
    from_osm: bool = True
    """Whether results must credit OpenStreetMap. False for a layer of the user's own."""
    source: MapSource | None = None
    """Where `covering` finds more of the map. None for a city that was built in memory."""
    _derived: dict[object, Any] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        """The number of segments."""
        return len(self.network.length_m)

    def derived(self, build: Callable[..., T], *arguments: Any) -> T:
        """Memoise `build(self, *arguments)` on this city, as for a spatial index or a graph.

        The result of a method is kept only as long as its object, if it does not refer to that.
        """
        kept, key = self._derived, (build, *arguments)
        if isinstance(build, MethodType):
            kept, key = self._kept_for(build.__self__), (build.__func__, *arguments)
        if key not in kept:
            kept[key] = build(self, *arguments)
        return cast(T, kept[key])

    def _kept_for(self, owner: object) -> dict[object, Any]:
        derived, key = self._derived, id(owner)
        if key not in derived:
            if not isinstance(owner, tuple):  # which cannot be referred to weakly
                owner = weakref.ref(owner, lambda _: derived.pop(key, None))
            derived.setdefault(key, {"owner": owner})
        return cast(dict[object, Any], derived[key])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_derived": {}}

    def flagged(self, flags: int) -> Bools:
        """Which segments have any of these bits of `SegmentFlag`."""
        return np.asarray(self.network.flags & int(flags) != 0)

    @property
    def credit(self) -> str:
        """The attribution for a picture or table of these roads; empty for a user's layer."""
        return ATTRIBUTION if self.from_osm else ""

    @cached_property
    def road_count(self) -> int:
        """The number of pieces that are roads. The auxiliary pieces follow them."""
        return int(np.count_nonzero(~self.flagged(SegmentFlag.AUXILIARY))) // 2

    @cached_property
    def box(self) -> Box:
        """The bounding box of the roads. A ferry may go far beyond it."""
        vertices = slice(self.network.vertex_offsets[self.road_count] or None)
        return Box.of(self.network.lon[vertices], self.network.lat[vertices])

    @cached_property
    def way_ids(self) -> Ints:
        """The way id of each segment."""
        return np.repeat(self.pieces["way_id"].to_numpy(), 2)

    @cached_property
    def end_vertices(self) -> tuple[Ints, Ints]:
        """The vertex at which each segment starts, and the one at which it ends."""
        first, last = self.network.vertex_offsets[:-1], self.network.vertex_offsets[1:] - 1
        return np.column_stack([first, last]).ravel(), np.column_stack([last, first]).ravel()

    @cached_property
    def bearings_rad(self) -> tuple[Floats, Floats]:
        """The direction of travel at the start of each segment, and at its end."""
        lon, lat = self.network.lon, self.network.lat
        start, end = self.end_vertices
        step = np.tile([1, -1], len(self) // 2)
        return (
            bearing_rad(lon[start], lat[start], lon[start + step], lat[start + step]),
            bearing_rad(lon[end - step], lat[end - step], lon[end], lat[end]),
        )

    def plot(self, ax: "Axes | None" = None, **style: Any) -> "Axes":
        """Draw the roads in grey, as a base map for other plots, and return the axes."""
        chart = MapPlot(ax)
        draw_roads(chart, self, None, style)
        return chart.finish(f"roads for {self.profile}", self.box, backdrop=True)

    def _summary(self) -> tuple[str, Facts]:
        roads = slice(0, 2 * self.road_count, 2)
        length_m, classes = self.network.length_m[roads], self.network.road_class[roads]
        by_class = zip(ROAD_CLASSES, np.bincount(classes, length_m), strict=False)
        places = {"POIs": self.pois, "signals": self.signals, "stops": self.stops}
        return f"City for {self.profile}: {as_distance(length_m.sum())} of road", [
            ("area", str(self.box)),
            (
                "network",
                f"{counted(len(length_m), 'piece')}, {counted(2 * len(length_m), 'segment')}",
            ),
            ("classes", ", ".join(f"{name} {as_distance(m)}" for name, m in by_class if m)),
            ("places", by_kind((name, len(rows)) for name, rows in places.items()) or "none"),
        ]


def segment_numbers(city: City, ids: Ints) -> Ints:
    """The number of the segment with each id; -1 where the city has none."""
    known, order = city.network.segment_id, city.derived(_id_order)
    found = order[np.searchsorted(known, ids, sorter=order).clip(max=len(order) - 1)]
    return np.where(known[found] == ids, found, -1)


def _id_order(city: City) -> Ints:
    return np.argsort(city.network.segment_id)


def draw_roads(chart: MapPlot, city: City, box: Box | None, style: dict[str, Any]) -> None:
    """Draw the roads near a box as the bottom layer. If there are too many, omit minor ones."""
    width, lightness = np.array([_ROAD_STYLES[name] for name in ROAD_CLASSES]).T
    pieces = np.arange(len(city.pieces)) if box is None else _pieces_near(city, box)
    pieces = pieces[pieces < city.road_count]
    classes = city.network.road_class[2 * pieces]
    if len(pieces) > MOST_LINES:
        chart.note(f"the {MOST_LINES:,} most important of {len(pieces):,} pieces of road")
    # Ties are broken at random, because the map's order would favour some districts.
    shuffled = np.random.default_rng(0).permutation(len(pieces))
    order = shuffled[np.argsort(lightness[classes[shuffled]], kind="stable")][:MOST_LINES][::-1]
    classes = classes[order]
    defaults = {"linewidth": width[classes], "color": lightness[classes, None].repeat(3, axis=1)}
    chart.lines(piece_lines(city, pieces[order]), style, zorder=0.5, **defaults)
    chart.credit(city.credit)


def piece_lines(city: City, pieces: Ints) -> Lines:
    """The geometry of these pieces."""
    return Lines(city.network.lon, city.network.lat, city.network.vertex_offsets).take(pieces)


def _pieces_near(city: City, box: Box) -> Ints:
    network, near = city.network, np.ones(len(city.pieces), bool)
    for axis, low, high in ((network.lon, box.west, box.east), (network.lat, box.south, box.north)):
        near &= np.maximum.reduceat(axis, network.vertex_offsets[:-1]) >= low
        near &= np.minimum.reduceat(axis, network.vertex_offsets[:-1]) <= high
    return np.flatnonzero(near)


def forget_methods(city: City) -> None:
    """Drop what bound methods have derived from a city, such as a router for each period."""
    for key in [key for key in list(city._derived) if isinstance(key, int)]:
        city._derived.pop(key, None)
