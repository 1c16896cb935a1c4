"""A map as it is cached, and the `City` that is cropped from it."""

from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Bools, Floats
from waylore._core.geometry import Box
from waylore.city.area import Area, cells_at, cells_between
from waylore.city.model import City, Network, Profile
from waylore.city.pieces import number_junctions

UNITS_PER_DEGREE = 10_000_000
"""Coordinates are whole numbers of these, about a centimetre, as in OpenStreetMap."""

_POINT = {"lon": pl.Float64(), "lat": pl.Float64()}
_CELLS = {"cells": pl.List(pl.Int32)}
SURROUNDINGS = {
    "pois": pl.Schema(
        _POINT | dict.fromkeys(["name", "name_en", "category", "address"], pl.String()) | _CELLS
    ),
    "signals": pl.Schema(_POINT | _CELLS),
    "stops": pl.Schema(_POINT | dict.fromkeys(["name", "name_en", "kind"], pl.String()) | _CELLS),
    "rail": pl.Schema({"kind": pl.String(), "geometry": pl.Binary()} | _CELLS),
    "land": pl.Schema({"kind": pl.String(), "name": pl.String(), "geometry": pl.Binary()} | _CELLS),
}
"""A `City`'s tables other than `pieces`, each with the grid cells in which a row has a vertex."""


class Prepared(NamedTuple):
    """At least everything in some area."""

    network: Network
    tables: dict[str, pl.DataFrame]
    """`pieces` and the `SURROUNDINGS`."""
    box: Box | None
    """Of the whole source, if it holds anything."""
    from_osm: bool = True

    def crop(self, area: Area, profile: Profile, fingerprint: str) -> City:
        """The pieces that pass through an area, whole and in the same order, and what is in it."""
        kept = _passing_through(self.network, area)
        tables = {name: _within(self.tables[name], area) for name in SURROUNDINGS}
        network = self.network if kept.all() else _only(self.network, kept)
        pieces = self.tables["pieces"].filter(kept)
        return City(
            profile, network, pieces, fingerprint=fingerprint, from_osm=self.from_osm, **tables
        )


def point_columns(lon: Floats, lat: Floats) -> pl.DataFrame:
    """`lon`, `lat` and `cells`."""
    points = pl.DataFrame({"lon": lon, "lat": lat, "cells": cells_at(lon, lat)})
    return points.with_columns(pl.concat_list("cells"))


def address(street: pl.Expr, number: pl.Expr) -> pl.Expr:
    """A street with its house number, if it has one."""
    both = pl.concat_str(street, number, separator=" ", ignore_nulls=True)
    return pl.when(street.is_not_null()).then(both)


def _within(table: pl.DataFrame, area: Area) -> pl.DataFrame:
    cells = table["cells"]
    inside = area.holds(cells.explode().drop_nulls().to_numpy())
    kept = ragged.sums(inside, ragged.offsets_from(cells.list.len().to_numpy())) > 0
    return table.drop("cells").filter(kept)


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


def _only(network: Network, kept: Bools) -> Network:
    offsets, vertices = ragged.take(network.vertex_offsets, np.flatnonzero(kept))
    segments = np.repeat(kept, 2)
    source, target = number_junctions(network.source[segments])
    turns = network.banned_turns[segments[network.banned_turns].all(axis=1)]
    return Network(
        vertex_offsets=offsets,
        lon=network.lon[vertices],
        lat=network.lat[vertices],
        along_m=network.along_m[vertices],
        segment_id=network.segment_id[segments],
        source=source,
        target=target,
        length_m=network.length_m[segments],
        speed_mps=network.speed_mps[segments],
        road_class=network.road_class[segments],
        access=network.access[segments],
        signals=network.signals[segments],
        banned_turns=(np.cumsum(segments) - 1)[turns].astype(np.int32),
    )
