"""Prepares a map from an OpenStreetMap file: its roads, turn restrictions and surroundings."""

import ctypes
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from waylore._core.arrays import Ints
from waylore._io import limits
from waylore._io.files import temporary_file
from waylore.city.area import Area
from waylore.city.model import Access, Profile
from waylore.city.osm import road_tags
from waylore.city.osm.extract import OsmElements, OsmExtract, TagFilter, read_extract
from waylore.city.osm.pbf import NODE, WAY, OsmFormatError
from waylore.city.osm.surroundings import DETAIL_KEYS, MAIN_KEYS, find_surroundings
from waylore.city.preparation import PreparedMap, RoadPieces, RoadWays, flatten_lists, split_ways
from waylore.errors import InputError

_XML_FORMATS = {".gz": "osm.gz", ".bz2": "osm.bz2"}
_SIGNAL_DIRECTION = "traffic_signals:direction"
_RESTRICTION_KEYS = (
    "restriction",
    *dict.fromkeys(f"restriction:{mode}" for modes in road_tags.MODES.values() for mode in modes),
)
_TAG_FILTER = TagFilter(
    ("highway", *_RESTRICTION_KEYS, *MAIN_KEYS),
    (*road_tags.ROAD_KEYS, *DETAIL_KEYS, _SIGNAL_DIRECTION, "except"),
)


def prepare_osm(path: Path, area: Area, profile: Profile) -> PreparedMap:
    """Prepare everything in the file that reaches into the area."""
    try:
        extract = _read(path, area)
    except OsmFormatError as error:
        raise InputError(
            f"Cannot read {path} as an OpenStreetMap extract: {error}. Download or export it again."
        ) from error
    pieces = split_ways(_roads(extract, profile))
    network = pieces.network._replace(
        banned_turns=_banned_turns(extract.relations, pieces, profile)
    )
    tables = {"pieces": pieces.table, **find_surroundings(extract, area)}
    return PreparedMap(network, tables, extract.box)


def _read(path: Path, area: Area) -> OsmExtract:
    """Read the area's elements. XML is first converted to a temporary PBF file."""
    if path.suffix.lower() == ".pbf":
        return read_extract(path, area, _TAG_FILTER)
    import osmium

    _check_xml(path)
    with temporary_file("map.osm.pbf") as converted:
        source = osmium.io.File(str(path.absolute()), _XML_FORMATS.get(path.suffix.lower(), "osm"))
        target = osmium.io.File(str(converted), "pbf,pbf_compression=none,add_metadata=false")
        try:
            with _closing(osmium.SimpleWriter(target)) as writer:
                osmium.apply(osmium.io.Reader(source), writer)
        except (RuntimeError, ValueError, osmium.InvalidLocationError) as error:
            raise OsmFormatError(str(error)) from error
        return read_extract(converted, area, _TAG_FILTER)


@contextmanager
def _closing(writer: Any) -> Iterator[Any]:
    """Close an osmium writer. After a full disk it is leaked, because freeing it aborts Python."""
    try:
        yield writer
        writer.close()
    except BaseException:
        try:
            writer.close()
        except RuntimeError:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(writer))
        raise


def _check_xml(path: Path) -> None:
    """Check the unpacked size and the length of tags. osmium refuses entities, but not these."""
    with path.open("rb") as file:
        content, given, unclosed = limits.unpacked(file, path.suffix, path), 0, 0
        try:
            while data := content.read(1 << 20):
                given += len(data)
                # Bytes are weighted as for PBF, so that one limit serves both formats.
                limits.check_expansion(given * limits.NUMBER_BYTES, file.tell(), path)
                unclosed = 0 if b"<" in data else unclosed + len(data)
                limits.LINE.check(unclosed, path)
        except (OSError, EOFError, zlib.error) as error:
            raise OsmFormatError(str(error)) from error


def _roads(extract: OsmExtract, profile: Profile) -> RoadWays:
    table, neighbours = (
        road_tags.road_table(ways.with_tags(["highway"], road_tags.ROAD_KEYS), profile)
        for ways in (extract.ways, extract.neighbours)
    )
    offsets, node = flatten_lists(table["nodes"])
    signals = extract.nodes.with_tags(["highway"], [_SIGNAL_DIRECTION]).filter(
        highway="traffic_signals"
    )
    facing = [
        np.isin(node, signals.filter(pl.col(_SIGNAL_DIRECTION).ne_missing(other))["id"].to_numpy())
        for other in ("backward", "forward")
    ]
    return RoadWays(
        table.drop("nodes").rename({"id": "way_id"}),
        offsets,
        node,
        *extract.locate(node),
        signal=np.column_stack(facing),
        outside_nodes=flatten_lists(neighbours["nodes"])[1],
    )


def _banned_turns(relations: OsmElements, pieces: RoadPieces, profile: Profile) -> Ints:
    """The forbidden turns through a node, as sorted (from, to) pairs of segments."""
    members = (
        relations.with_tags(_RESTRICTION_KEYS, ["type", "except"])
        .select("id", "members", rule=_restriction_rule(profile))
        .filter(pl.col("rule").str.contains("^(no|only)_"))
        .explode("members")
        .unnest("members")
    )
    via = members.filter(role="via", type=NODE).select("id", "rule", node="ref")
    network = pieces.network
    segments = pl.DataFrame(
        {
            "segment": np.arange(len(network.source)),
            "ref": np.repeat(pieces.table["way_id"].to_numpy(), 2),
            "start": pieces.end_nodes.ravel(),
            "end": pieces.end_nodes[:, ::-1].ravel(),
            "source": network.source,
            "target": network.target,
            "legal": network.access != Access.WRONG_WAY.value,
        }
    )
    before = _segments_at(members, via, segments, "from", "end").select(
        "id", "rule", "target", before="segment"
    )
    after = _segments_at(members, via, segments, "to", "start").select("id", after="segment")
    turns = before.join(after, on="id")
    only = pl.col("rule").str.starts_with("only_")
    others = (
        turns.filter(only)
        .select("before", source="target")
        .join(segments.select("source", after="segment"), on="source")
        .join(turns.filter(only), on=["before", "after"], how="anti")
    )
    banned = pl.concat(part.select("before", "after") for part in (turns.filter(~only), others))
    return np.ascontiguousarray(banned.unique().sort("before", "after").to_numpy(), np.int32)


def _restriction_rule(profile: Profile) -> pl.Expr:
    """The restriction, such as `no_left_turn`; null where it does not apply to this profile."""
    modes = road_tags.MODES[profile]
    any_mode = "|".join(modes)
    # A plain restriction applies to every vehicle, but not to pedestrians.
    applies = pl.col("type").str.contains(f"^restriction:({any_mode})$")
    applies |= (pl.col("type") == "restriction") & (profile != "foot")
    exempt = pl.col("except").str.contains(rf"\b({any_mode})\b").fill_null(False)
    general = pl.when(applies & ~exempt).then("restriction")
    return pl.coalesce(*(f"restriction:{mode}" for mode in modes), general)


def _segments_at(
    members: pl.DataFrame, via: pl.DataFrame, segments: pl.DataFrame, role: str, end: str
) -> pl.DataFrame:
    """For the ways in a role, the segment whose `end` column is the restriction's via node."""
    ways = members.filter(role=role, type=WAY).select("id", "ref").unique().join(via, on="id")
    found = ways.join(segments.filter("legal"), left_on=["ref", "node"], right_on=["ref", end])
    # A two-way road that continues through the node makes the turn ambiguous.
    return found.filter(pl.len().over("id", "ref") == 1)
