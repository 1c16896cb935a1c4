"""OpenStreetMap's turn restrictions, as pairs of segments."""

import numpy as np
import polars as pl

from waylore._core.arrays import Ints
from waylore.city.extract import Elements
from waylore.city.model import Access, Profile
from waylore.city.pbf import NODE, WAY
from waylore.city.pieces import Pieces
from waylore.city.rules import MODES

RESTRICTION_KEYS = (
    "restriction",
    *dict.fromkeys(f"restriction:{mode}" for modes in MODES.values() for mode in modes),
)


def banned_turns(relations: Elements, pieces: Pieces, profile: Profile) -> Ints:
    """[turns, 2]: the turns at a node that the profile may not make, in order."""
    members = (
        relations.having(RESTRICTION_KEYS, ["type", "except"])
        .select("id", "members", rule=_rule(profile))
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


def _rule(profile: Profile) -> pl.Expr:
    """Such as `no_left_turn`; null where a restriction is not for this profile."""
    modes = MODES[profile]
    any_mode = "|".join(modes)
    # A plain restriction binds every vehicle, but no one on foot.
    binds = pl.col("type").str.contains(f"^restriction:({any_mode})$")
    binds |= (pl.col("type") == "restriction") & (profile != "foot")
    exempt = pl.col("except").str.contains(rf"\b({any_mode})\b").fill_null(False)
    general = pl.when(binds & ~exempt).then("restriction")
    return pl.coalesce(*(f"restriction:{mode}" for mode in modes), general)


def _segments_at(
    members: pl.DataFrame, via: pl.DataFrame, segments: pl.DataFrame, role: str, end: str
) -> pl.DataFrame:
    """The segment of each way in a role that has its given end at the restriction's node."""
    ways = members.filter(role=role, type=WAY).select("id", "ref").unique().join(via, on="id")
    found = ways.join(segments.filter("legal"), left_on=["ref", "node"], right_on=["ref", end])
    # A two-way road that runs through the node, not just to it, leaves the turn unknown.
    return found.filter(pl.len().over("id", "ref") == 1)
