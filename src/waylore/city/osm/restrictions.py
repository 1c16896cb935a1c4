"""Turn restrictions, through a node or through ways, as banned sequences of segments."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core.arrays import Ints
from waylore.city.bans import SegmentPath
from waylore.city.model import Access, Profile, SegmentFlag
from waylore.city.osm.access import MODES
from waylore.city.osm.extract import OsmElements
from waylore.city.osm.pbf import NODE, WAY
from waylore.city.preparation import RoadPieces

RESTRICTION_KEYS = (
    "restriction",
    *dict.fromkeys(f"restriction:{mode}" for modes in MODES.values() for mode in modes),
)


class _MemberSegment(NamedTuple):
    """A segment of a way that has a role in a restriction."""

    role: str
    way: int
    segment: int
    source: int
    target: int


def find_restrictions(
    relations: OsmElements, pieces: RoadPieces, profile: Profile
) -> tuple[Ints, set[SegmentPath]]:
    """The turns that restrictions through a node ban, and the paths that those through ways do."""
    members = (
        relations.with_tags(RESTRICTION_KEYS, ["type", "except"])
        .select("id", "members", rule=_restriction_rule(profile))
        .filter(pl.col("rule").str.contains("^(no|only)_"))
        .select("id", "members", only=pl.col("rule").str.starts_with("only_"))
        .explode("members")
        .unnest("members")
    )
    if members.is_empty():
        return np.zeros((0, 2), np.int64), set()
    segments = _segment_table(pieces)
    ways = members.filter(type=WAY).select("id", "only", "role", "ref").unique()
    # To obey an order to turn into a building site would leave no way on.
    into_site = pl.col("only") & (pl.col("role") == "to") & pl.col("construction")
    legal = ways.join(segments.filter("legal"), on="ref").filter(~into_site)
    via_nodes = members.filter(role="via", type=NODE).select("id", node="ref")
    via_ways = legal.join(ways.filter(role="via"), on="id", how="semi")
    via_counts = dict(ways.filter(role="via").group_by("id").len().iter_rows())
    return (
        _banned_turns(legal.join(via_nodes, on="id"), segments),
        _banned_paths(via_ways, via_counts, segments),
    )


def _restriction_rule(profile: Profile) -> pl.Expr:
    """The restriction, such as `no_left_turn`; null where it does not apply to this profile."""
    modes = MODES[profile]
    any_mode = "|".join(modes)
    # A plain restriction applies to every vehicle, but not to pedestrians.
    applies = pl.col("type").str.contains(f"^restriction:({any_mode})$")
    applies |= (pl.col("type") == "restriction") & (profile != "foot")
    exempt = pl.col("except").str.contains(rf"\b({any_mode})\b").fill_null(False)
    general = pl.when(applies & ~exempt).then("restriction")
    return pl.coalesce(*(f"restriction:{mode}" for mode in modes), general)


def _segment_table(pieces: RoadPieces) -> pl.DataFrame:
    network = pieces.network
    bus_only = network.flags & SegmentFlag.BUS_ONLY.value != 0
    return pl.DataFrame(
        {
            "segment": np.arange(len(network.source)),
            "ref": np.repeat(pieces.table["way_id"].to_numpy(), 2),
            "start": pieces.end_nodes.ravel(),
            "end": pieces.end_nodes[:, ::-1].ravel(),
            "source": network.source,
            "target": network.target,
            "legal": network.access != Access.WRONG_WAY.value,
            "bus_lane": bus_only & (network.access != Access.OPEN.value),
            "construction": network.flags & SegmentFlag.CONSTRUCTION.value != 0,
        }
    ).filter(network.flags & SegmentFlag.CONNECTOR.value == 0)


def _banned_turns(members: pl.DataFrame, segments: pl.DataFrame) -> Ints:
    """The (from, to) pairs of segments that restrictions through a node forbid."""
    before = _segments_at(members, "from", "end").select("id", "only", "target", before="segment")
    turns = before.join(_segments_at(members, "to", "start").select("id", after="segment"), on="id")
    others = (
        turns.filter("only")
        .select("before", source="target")
        .join(segments.select("source", after="segment"), on="source")
        .join(turns.filter("only"), on=["before", "after"], how="anti")
    )
    banned = (turns.filter(only=False), others)
    return pl.concat(part.select("before", "after") for part in banned).to_numpy()


def _segments_at(members: pl.DataFrame, role: str, end: str) -> pl.DataFrame:
    """For the ways in a role, the segment whose `end` column is the restriction's via node."""
    found = members.filter(pl.col(end) == pl.col("node"), role=role)
    # A two-way road that continues through the node makes the turn ambiguous. A bus lane does not.
    found = found.filter(~pl.col("bus_lane") | pl.col("bus_lane").all().over("id", "ref"))
    return found.filter(pl.len().over("id", "ref") == 1)


def _banned_paths(
    members: pl.DataFrame, via_counts: dict[int, int], segments: pl.DataFrame
) -> set[SegmentPath]:
    """The paths that restrictions through ways forbid. An `only_*` bans every way off its path."""
    relations = defaultdict(list)
    rows = members.sort("segment").select(
        "id", "only", "role", "ref", "segment", "source", "target"
    )
    for relation, only, *row in rows.iter_rows():
        relations[relation, only].append(_MemberSegment(*row))
    banned: set[SegmentPath] = set()
    required: set[SegmentPath] = set()
    for (relation, only), parts in relations.items():
        (required if only else banned).update(_paths_of(parts, via_counts[relation]))
    if not required:
        return banned
    prefixes = {path[:end] for path in required for end in range(1, len(path))}
    allowed = prefixes | required
    exits = dict(
        segments.filter(pl.col("segment").is_in([prefix[-1] for prefix in prefixes]))
        .select("segment", source="target")
        .join(segments.select("source", after="segment"), on="source")
        .group_by("segment")
        .agg("after")
        .iter_rows()
    )
    deviations = {(*prefix, after) for prefix in prefixes for after in exits.get(prefix[-1], ())}
    return banned | (deviations - allowed)


def _paths_of(members: list[_MemberSegment], via_count: int) -> list[SegmentPath]:
    """The path from each `from` way along all the `via` ways to each `to` way, if it has one."""
    leaving = defaultdict(list)
    for member in members:
        leaving[member.role, member.source].append(member)
    found = defaultdict(list)
    for start in members:
        if start.role == "from":
            for path in _walk(start, leaving, via_count):
                found[start.way, path[-1].way].append(tuple(step.segment for step in path))
    return [paths[0] for paths in found.values() if len(paths) == 1]


def _walk(
    start: _MemberSegment, leaving: dict[tuple[str, int], list[_MemberSegment]], via_count: int
) -> Iterator[tuple[_MemberSegment, ...]]:
    """Follow the `via` ways from a segment, in whatever order they connect, to a `to` way."""
    stack: list[tuple[_MemberSegment, ...]] = [(start,)]
    seen = {start.segment >> 1}
    while stack:
        path = stack.pop()
        exits = leaving.get(("to", path[-1].target))
        if exits and len({step.way for step in path[1:]}) == via_count:
            yield from ((*path, last) for last in exits)
            continue
        for step in leaving.get(("via", path[-1].target), ()):
            if step.segment >> 1 not in seen:
                seen.add(step.segment >> 1)
                stack.append((*path, step))
