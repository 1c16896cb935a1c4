"""A `City` as a part of a prepared map: what lies in an area, or the roads alone."""

from dataclasses import replace

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Bools
from waylore.city.area import Area, cells_at, cells_between, corners
from waylore.city.model import City, MapSource, Network, Profile, SegmentFlag
from waylore.city.preparation import SURROUNDINGS, PreparedMap, flatten_lists, number_junctions
from waylore.errors import InputError

_NEAR_ANTIMERIDIAN = 179
"""A map with roads beyond this longitude both east and west crosses the 180th meridian."""


class AntimeridianError(InputError):
    """The part of a map that was asked for has roads on both sides of the 180th meridian."""


def crop(prepared: PreparedMap, profile: Profile, source: MapSource) -> City:
    """The city of the pieces that pass through the source's area, whole and in the same order."""
    network, area = prepared.network, source.area or Area.everywhere()
    kept = _on_one_side(network, area, source) & _passing_through(network, area)
    return City(
        profile,
        network if kept.all() else _subnetwork(network, kept),
        prepared.tables["pieces"].filter(kept),
        **{name: _rows_within(prepared.tables[name], area) for name in SURROUNDINGS},
        fingerprint=source.digests[0],
        from_osm=prepared.from_osm,
        source=source,
    )


def roads_only(city: City) -> City:
    """The city without its auxiliary pieces. Each road keeps its piece and segment indexes."""
    return city if city.road_count == len(city.pieces) else city.derived(_without_auxiliary)


def _without_auxiliary(city: City) -> City:
    kept = np.arange(len(city.pieces)) < city.road_count
    return replace(city, network=_subnetwork(city.network, kept), pieces=city.pieces.filter(kept))


def _on_one_side(network: Network, area: Area, source: MapSource) -> Bools:
    """Which pieces do not cross the 180th meridian. Refuse an area with roads on both sides."""
    lon, offsets = network.lon, network.vertex_offsets
    if not len(lon) or np.ptp(lon) <= 180:
        return np.ones(len(offsets) - 1, bool)
    jumps = np.append(np.abs(np.diff(lon)) > 180, False)
    jumps[offsets[1:] - 1] = False
    is_road = np.repeat(network.flags[::2] & SegmentFlag.AUXILIARY.value == 0, np.diff(offsets))
    inside = is_road & area.holds(cells_at(lon, network.lat))
    both_sides = all((inside & (sign * lon > _NEAR_ANTIMERIDIAN)).any() for sign in (1, -1))
    if both_sides or (jumps[:-1] & inside[:-1] & inside[1:]).any():
        raise AntimeridianError(
            f"The roads of {source.path.name} cross the 180th meridian, which is not supported. "
            "Read one side of it at a time: give `around=` a box, or trips over 4 km from it."
        )
    return np.asarray(ragged.sums(jumps, offsets) == 0)


def _rows_within(table: pl.DataFrame, area: Area) -> pl.DataFrame:
    """By bounding box, since an outline may surround the area and have no vertex in it."""
    offsets, cells = flatten_lists(table["cells"])
    return table.drop("cells").filter(area.meets(*corners(cells, offsets[:-1])))


def _passing_through(network: Network, area: Area) -> Bools:
    cells = cells_at(network.lon, network.lat)
    inside = area.holds(cells)
    # A long straight road may cross the area between two vertices.
    crossing = np.append(~inside[:-1] & (cells[:-1] != cells[1:]), False)
    crossing[network.vertex_offsets[1:] - 1] = False
    start = np.flatnonzero(crossing)
    offsets, between = cells_between(cells[start], cells[start + 1])
    inside[start] = ragged.sums(area.holds(between), offsets) > 0
    return ragged.sums(inside, network.vertex_offsets) > 0


def _subnetwork(network: Network, kept: Bools) -> Network:
    """The network of the kept pieces, with junctions and segments renumbered."""
    offsets, vertices = ragged.take(network.vertex_offsets, np.flatnonzero(kept))
    segments = np.repeat(kept, 2)
    source, target = number_junctions(network.source[segments])
    turns = network.banned_turns[segments[network.banned_turns].all(axis=1)]
    missing = ragged.sums(~segments[network.banned_path_segments], network.banned_path_offsets)
    path_offsets, steps = ragged.take(network.banned_path_offsets, np.flatnonzero(missing == 0))
    renumbered = (np.cumsum(segments) - 1).astype(np.int32)
    per_segment = (
        "segment_id",
        "length_m",
        "speed_mps",
        "road_class",
        "access",
        "signals",
        "flags",
    )
    return Network(
        vertex_offsets=offsets,
        source=source,
        target=target,
        banned_turns=renumbered[turns],
        banned_path_offsets=path_offsets,
        banned_path_segments=renumbered[network.banned_path_segments[steps]],
        node_id=network.node_id[vertices] if len(network.node_id) else network.node_id,
        **{name: getattr(network, name)[vertices] for name in ("lon", "lat", "along_m")},
        **{name: getattr(network, name)[segments] for name in per_segment},
    )
