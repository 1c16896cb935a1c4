"""The nodes, ways and relations of an .osm.pbf file that bear on an area.

The file is read in passes, a block at a time, and only what lies in the area is kept, so memory
does not grow with the file. Nothing is assumed about the order of its elements.
"""

import os
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import polars as pl
import shapely

from waylore._core import ragged
from waylore._core.arrays import Array, Floats, Ints
from waylore._core.geometry import Box
from waylore._core.progress import progress
from waylore._io import limits
from waylore.city.area import Area
from waylore.city.pbf import NODE, RELATION, WAY, Block, Place, find_blocks
from waylore.city.prepared import UNITS_PER_DEGREE
from waylore.city.sieve import IdSet, Part, Sieve, find

T = TypeVar("T")


class Elements(NamedTuple):
    """Nodes, ways or relations."""

    table: pl.DataFrame
    """In order of `id`: `lon` and `lat` of a node, `nodes` of a way, `members` of a relation."""
    tags: pl.DataFrame
    """`id`, `key`, `value`."""

    def having(self, main_keys: Collection[str], keys: Collection[str]) -> pl.DataFrame:
        """Those with any of the main keys, with a text column for each key of either kind."""
        ids = self.tags.filter(pl.col("key").is_in(list(main_keys)))["id"]
        table = self.table.filter(pl.col("id").is_in(ids.implode()))
        names = list(dict.fromkeys([*main_keys, *keys]))
        tags = self.tags.filter(
            pl.col("key").is_in(names), pl.col("id").is_in(table["id"].implode())
        )
        columns = {name: pl.repeat(None, len(table), dtype=pl.String, eager=True) for name in names}
        for (key,), part in tags.partition_by("key", as_dict=True).items():
            rows = np.searchsorted(table["id"].to_numpy(), part["id"].to_numpy())
            columns[key] = columns[key].scatter(rows, part["value"])
        return table.with_columns(**columns)


class Extract(NamedTuple):
    """Every wanted element with a node in the area, whole."""

    nodes: Elements
    ways: Elements
    relations: Elements
    neighbours: Elements
    """Ways outside the area that meet a highway of `ways`: they decide where its junctions are."""
    box: Box | None
    """Of all the nodes in the file."""

    def locate(self, node_ids: Ints) -> tuple[Floats, Floats]:
        """Longitudes and latitudes; NaN for nodes that were clipped from the file."""
        table = self.nodes.table
        rows, found = find(table["id"].to_numpy(), node_ids)
        lon, lat = np.full((2, len(node_ids)), np.nan)
        lon[found] = table["lon"].to_numpy()[rows[found]] / UNITS_PER_DEGREE
        lat[found] = table["lat"].to_numpy()[rows[found]] / UNITS_PER_DEGREE
        return lon, lat

    def lines(self, nodes: pl.Series) -> Array:
        """A line through the known nodes of each way; None where there are fewer than two."""
        offsets, node = flattened(nodes)
        lon, lat = self.locate(node)
        way, known = ragged.owners(offsets), np.isfinite(lon)
        known &= (ragged.sums(known, offsets) >= 2)[way]
        lines = np.full(len(nodes), None)
        if known.any():
            shapely.linestrings(lon[known], lat[known], indices=way[known], out=lines)
        return lines


def flattened(lists: pl.Series) -> tuple[Ints, Ints]:
    """A list column as offsets and items."""
    counts = lists.list.len().to_numpy()
    return ragged.offsets_from(counts), lists.filter(counts > 0).explode().to_numpy()


def read_extract(path: Path, area: Area, sieve: Sieve) -> Extract:
    """Read what lies in an area, and the rest of each way or outline that reaches into it."""
    places = find_blocks(path)
    surveys = _each(path, "nodes", places, partial(sieve.survey, area))
    blocks = list(zip(places, surveys, strict=True))
    node_parts = [survey.nodes for survey in surveys]
    inside = IdSet(*(part["id"] for part in node_parts if part))

    way_places = [place for place, survey in blocks if survey.has_ways]
    touching = _each(path, "ways", way_places, partial(sieve.ways_touching, inside))
    way_parts, near = [part for part, _ in touching], IdSet(*(ids for _, ids in touching))
    ways = _joined(WAY, way_parts, sieve)

    places = [place for place, survey in blocks if survey.has_relations]
    parts = _each(path, "relations", places, partial(sieve.relations_with, near))
    relations = _joined(RELATION, parts, sieve)

    known = IdSet(ways.table["id"].to_numpy())
    members = relations.table["members"].explode().struct.unnest().filter(type=WAY)
    outlines = IdSet(members["ref"].to_numpy()).without(known)
    fringe = IdSet(flattened(ways.having(["highway"], [])["nodes"])[1]).without(inside)
    places = way_places if outlines or fringe else []
    rest = _each(path, "outlines", places, partial(sieve.ways_beyond, outlines, fringe, known))
    ways = _joined(WAY, [*way_parts, *(part for part, _ in rest)], sieve)
    neighbours = _joined(WAY, [part for _, part in rest], sieve)

    outside = IdSet(flattened(ways.table["nodes"])[1]).without(inside)
    places = [place for place, survey in blocks if outside.any_in(survey.node_ids)]
    node_parts += _each(path, "borders", places, partial(sieve.nodes_among, outside))

    corners = np.array([survey.box for survey in surveys if survey.box]).reshape(-1, 2)
    box = Box.of(corners[:, 0], corners[:, 1]) if len(corners) else None
    return Extract(_joined(NODE, node_parts, sieve), ways, relations, neighbours, box)


def _each(path: Path, what: str, places: list[Place], work: Callable[[Block], T]) -> list[T]:
    def read(place: Place) -> tuple[int, T]:
        return len(block := Block(path, place)), work(block)

    results, unpacked, size = [], 0, path.stat().st_size
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 4))
    try:
        with progress(f"Reading the map's {what}", len(places)) as advance:
            for length, result in pool.map(read, places):
                unpacked += length * limits.NUMBER_BYTES  # each byte may be a number
                limits.check_expansion(unpacked, size, path)
                results.append(result)
                advance(1)
    finally:
        pool.shutdown(cancel_futures=True)
    return results


def _joined(kind: int, found: Sequence[Part | None], sieve: Sieve) -> Elements:
    """The parts as one table in order of id. Files that were merged may hold an element twice."""
    parts = [part for part in found if part]

    def column(name: str, dtype: type[pl.DataType] = pl.Int64) -> pl.Series:
        values = np.concatenate([part[name] for part in parts] or [np.zeros(0)])
        return pl.Series(name, values.tolist() if dtype == pl.String else values).cast(dtype)

    table = column("id").to_frame()
    if kind == NODE:
        table = table.with_columns(column("lon", pl.Int32), column("lat", pl.Int32))
    else:
        if kind == WAY:
            items = column("nodes")
        else:
            members = [column("type"), column("ref"), column("role", pl.String)]
            items = pl.DataFrame(members).to_struct("members")
        rows = pl.Series("row", ragged.owners(ragged.offsets_from(column("count").to_numpy())))
        lists = pl.DataFrame([rows, items]).group_by("row", maintain_order=True).agg(items.name)
        table = table[lists["row"]].with_columns(lists[items.name])
    if not (np.diff(table["id"].to_numpy()) > 0).all():
        table = table.sort("id", maintain_order=True).filter(
            pl.col("id").ne_missing(pl.col("id").shift(-1))
        )
    keys = pl.Series(sieve.keys, dtype=pl.Enum(sieve.keys)).gather(column("key"))
    tags = pl.DataFrame({"id": column("tagged"), "key": keys, "value": column("value", pl.String)})
    return Elements(table, tags)
