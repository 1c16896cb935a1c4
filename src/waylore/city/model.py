"""A road network and its surroundings, as flat columns.

A piece is a stretch of one way between junctions. Piece p gives two segments: 2p runs the way's own
direction and 2p + 1 against it, so `segment ^ 1` is the reverse and `segment >> 1` the piece. Both
exist even on a one-way street, where `access` tells them apart: tracks do break the map's rules.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np
import polars as pl

from waylore._core.arrays import Floats, Ints
from waylore._core.geometry import Box, bearing_rad
from waylore._core.summaries import Facts, Summarised, as_distance, by_kind, counted
from waylore._io.tables import ATTRIBUTION

if TYPE_CHECKING:
    from matplotlib.axes import Axes

T = TypeVar("T")

Profile: TypeAlias = Literal["car", "bike", "foot"]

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
"""What `Network.road_class` counts in. Trunk roads are `motorway`; links go with their class."""


class Access(IntEnum):
    """Whether the city's profile may use a segment. Routing keeps to OPEN; matching does not."""

    OPEN = 0
    RESTRICTED = 1
    """Private, for buses or deliveries, a pedestrian street for a car, and the like."""
    WRONG_WAY = 2


class Network(NamedTuple):
    """The roads, in a form that compiled code can take."""

    # Per piece, into the vertex columns.
    vertex_offsets: Ints  # int64
    # Per vertex, in the way's direction. No two neighbours coincide.
    lon: Floats  # float64
    lat: Floats  # float64
    along_m: Floats  # float64, from the start of the piece
    # Per segment.
    segment_id: Ints  # int64, positive; from the way, end nodes and direction alone
    source: Ints  # int32 junction number
    target: Ints  # int32 junction number
    length_m: Floats  # float64
    speed_mps: Floats  # float32, free flow: the limit, or else usual for the class and profile
    road_class: Ints  # uint8, into ROAD_CLASSES
    access: Ints  # uint8 Access
    signals: Ints  # uint8, traffic signals along the segment or at its end
    # Per forbidden turn.
    banned_turns: Ints  # int32 [turns, 2]: from segment, to segment


@dataclass(frozen=True, repr=False, eq=False)
class City(Summarised):
    """The part of a map that one profile travels on, and what stands around it."""

    profile: Profile
    network: Network
    pieces: pl.DataFrame
    """A row per piece: `way_id`, `highway`, `name`, `maxspeed_kmh`, `lanes`, `oneway` and more."""
    pois: pl.DataFrame
    """`lon`, `lat`, `name`, `name_en`, `category`, `address`. An area stands at a point in it."""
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
    """Whether results owe OpenStreetMap its credit: not if they come from a layer of one's own."""
    _derived: dict[tuple[Any, ...], Any] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        """The number of segments."""
        return len(self.network.length_m)

    def derived(self, build: Callable[..., T], *arguments: Any) -> T:
        """`build(self, *arguments)`, worked out once: for the indexes kept on a city."""
        key = (build, *arguments)
        if key not in self._derived:
            self._derived[key] = build(self, *arguments)
        return cast(T, self._derived[key])

    @property
    def credit(self) -> str:
        """What a picture or a table of these roads must say; nothing for one's own layer."""
        return ATTRIBUTION if self.from_osm else ""

    @cached_property
    def box(self) -> Box:
        return Box.of(self.network.lon, self.network.lat)

    @cached_property
    def way_ids(self) -> Ints:
        """The way of each segment."""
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
        """Draw the roads in grey, as a ground for other plots, and return the axes."""
        from waylore.city.plot import plot_city

        return plot_city(self, ax, style)

    def _summary(self) -> tuple[str, Facts]:
        length_m, classes = self.network.length_m[::2], self.network.road_class[::2]
        by_class = zip(ROAD_CLASSES, np.bincount(classes, length_m), strict=False)
        places = {"POIs": self.pois, "signals": self.signals, "stops": self.stops}
        return f"City for {self.profile}: {as_distance(length_m.sum())} of road", [
            ("area", str(self.box)),
            ("network", f"{counted(len(length_m), 'piece')}, {counted(len(self), 'segment')}"),
            ("classes", ", ".join(f"{name} {as_distance(m)}" for name, m in by_class if m)),
            ("places", by_kind((name, len(rows)) for name, rows in places.items()) or "none"),
        ]
