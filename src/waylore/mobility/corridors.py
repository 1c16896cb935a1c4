"""Travel time and reliability along a named street.

A corridor is a chain of segments along the street in one direction. A run is one trip's unbroken
stretch on it. Reliability comes from whole runs, since segments' percentiles do not add up.
"""

import difflib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.sparse import csgraph, csr_array

from waylore._core import ragged
from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.display import counted, log
from waylore._core.geometry import bearing_rad, distance_m
from waylore.city import City
from waylore.city.model import ROAD_CLASSES, Access, piece_lines
from waylore.errors import InputError
from waylore.matching import MatchedTrips
from waylore.mobility.periods import Grouping
from waylore.mobility.speeds import Cells, free_flow_speeds, road_names, segment_lines
from waylore.mobility.traversals import traversal_columns

WIDE_COLUMNS = ("travel_time_s", "travel_time_s_p95", "trips")
_NAME_COLUMNS = ("name", "name_en", "ref")
_BRIDGE_M = 250.0
"""A run goes on across a roundabout, square or bridge of another name up to this length."""
_CROSSING_M = 100.0
"""A cross street may stop short of a corridor: at the other carriageway, or at a slip road."""
_LEAST_SHARE = 0.2
"""Of the longest corridor's span. Shorter chains are slip roads and turning lanes."""
_THROUGH_SHARE, _THROUGH_TRIPS = 0.6, 10
"""Percentiles need so many runs that each cover this share of the corridor's usual time."""
_COMPASS = ("north", "northeast", "east", "southeast", "south", "southwest", "west", "northwest")


class Corridors(NamedTuple):
    """The chains along a street, and the trips' runs on them."""

    table: pl.DataFrame
    """A row for each corridor: its name, direction, ends, length, free-flow time and line."""
    runs: pl.DataFrame
    """Like traversals, with the corridor's row as `segment`. `share` is how much a run covered of
    the corridor's usual time, and `metres` the same share of its length."""


def named_segments(city: City, name: str, keyword: str = "street") -> Bools:
    """The segments with this name or route number, whatever its case, accents and spaces."""
    labels = pl.concat(
        city.pieces.select(label=pl.col(column).str.split(";")).with_row_index("piece")
        for column in _NAME_COLUMNS
    )
    labels = labels.drop_nulls().explode("label").with_columns(plain=_plain(pl.col("label")))
    wanted = pl.select(_plain(pl.lit(str(name)))).item()
    pieces = np.zeros(len(city.pieces), bool)
    pieces[labels.filter(plain=wanted)["piece"].to_numpy()] = True
    if not pieces.any():
        known = dict(labels.select("plain", "label").rows())
        close = sorted((one for one in known if wanted in one), key=len)[:3]
        close = close or difflib.get_close_matches(wanted, known)
        hint = f" Did you mean {' or '.join(repr(known[one]) for one in close)}?" if close else ""
        hint = hint if known else " Its roads have no names."
        raise InputError(f"The map has no street {name!r} near the trips, for `{keyword}=`.{hint}")
    return np.repeat(pieces, 2)


def note_missing_percentiles(table: pl.DataFrame) -> None:
    """Say why rows have no reliability, and how to get it."""
    if missing := table["travel_time_s_p95"].null_count():
        log.warning(
            "No percentiles or reliability in %s of %s: they need %s trips that drove %.0f%% of "
            "the stretch. Choose a shorter one with `between=`, or group less.",
            missing,
            counted(len(table), "row"),
            _THROUGH_TRIPS,
            100 * _THROUGH_SHARE,
        )


def _plain(text: pl.Expr) -> pl.Expr:
    unaccented = text.str.normalize("NFKD").str.replace_all("[\u0300-\u036f]", "")
    return unaccented.str.to_lowercase().str.replace_all(r"[\s\p{P}]", "")


def street_traversals(matched: MatchedTrips, on_street: Bools, first_trip: int) -> pl.DataFrame:
    """The used traversals of a street and of short links in it, with a number for each `run`."""
    routes = matched.routes
    rows = np.flatnonzero(on_street[routes.segment])
    along_mm = ragged.offsets_from((1000 * routes.metres).astype(np.int64))
    part = np.cumsum(routes.part_starts)[rows]
    joined = (np.diff(part) == 0) & (
        along_mm[rows[1:]] - along_mm[rows[:-1] + 1] < 1000 * _BRIDGE_M
    )
    first, last = (
        rows[np.append(True, ~joined)[: len(rows)]],
        rows[np.append(~joined, True)[: len(rows)]],
    )
    offsets, members = ragged.spans(first, last - first + 1)
    run = (first_trip << 32) + ragged.owners(offsets)
    return traversal_columns(matched)[members].with_columns(run=run).filter("used").drop("used")


def find_corridors(
    traversals: pl.DataFrame, city: City, street: str, between: Sequence[str], least: int
) -> Corridors:
    """Chain the segments that have at least so many of `street_traversals`."""
    network, on_street = city.network, named_segments(city, street)
    passes = np.bincount(traversals["segment"].to_numpy(), minlength=len(city))
    driven = np.flatnonzero((passes >= least) & (network.access != Access.WRONG_WAY))
    chains = _chains(city, driven, on_street)
    if not chains:
        raise InputError(f"No stretch of {street!r} was driven {least} times (`min_traversals=`).")
    if between:
        chains = _cut(city, chains, street, between)
    counts, segment = np.array([*map(len, chains)]), np.concatenate(chains)
    corridor = np.repeat(np.arange(len(chains)), counts)
    members = pl.DataFrame(
        {"segment": segment, "corridor": corridor, "whole_m": network.length_m[segment]}
    ).join(free_flow_speeds(traversals, city), "segment", maintain_order="left")
    sizes = members.group_by("corridor", maintain_order=True).agg(
        length_m=pl.sum("whole_m"),
        free_flow_s=(3.6 * pl.col("whole_m") / pl.col("free_flow_kmh")).sum(),
    )
    table = _described(city, chains, on_street).hstack(sizes.drop("corridor"))
    table = table.with_columns(segment_lines(city, segment, counts))
    return Corridors(table, _runs(traversals, members))


def _runs(traversals: pl.DataFrame, members: pl.DataFrame) -> pl.DataFrame:
    """Sum each run's traversals. `members` lists the segments of each `corridor`, in order."""
    corridor, place, whole_m = pl.col("corridor"), pl.col("place"), pl.col("whole_m")
    members = members.with_row_index("place").with_columns(
        is_first=corridor.is_first_distinct(), is_last=corridor.is_last_distinct()
    )
    # A vehicle slows to turn onto the street or off it, as through traffic does not.
    joins = (place == place.min().over("corridor", "run")) & ~pl.col("is_first")
    leaves = (place == place.max().over("corridor", "run")) & ~pl.col("is_last")
    passes = (
        traversals.cast({"segment": pl.Int64, "metres": pl.Float64, "seconds": pl.Float64})
        .join(members, "segment", maintain_order="left")
        .with_columns(turns=joins | leaves)
    )
    timed = ~pl.col("turns") | pl.all("turns")
    paces = passes.group_by("place", "corridor", "whole_m").agg(
        pace=pl.col("seconds").filter(timed).sum() / pl.col("metres").filter(timed).sum()
    )
    paces = paces.sort("place").select(
        "place",
        length_m=whole_m.sum().over("corridor"),
        share_per_m=pl.col("pace") / (whole_m * pl.col("pace")).sum().over("corridor"),
    )
    share = (pl.col("metres") * pl.col("share_per_m")).sum()
    return (
        passes.filter(turns=False)
        .join(paces, "place", maintain_order="left")
        .group_by(corridor.alias("segment"), "run", maintain_order=True)
        .agg(
            pl.min("minute"),
            pl.first("driver"),
            pl.sum("seconds"),
            share=share,
            metres=share * pl.first("length_m"),
        )
    )


def reliability(
    runs: pl.DataFrame, grouping: Grouping, corridors: pl.DataFrame, least: int
) -> pl.DataFrame:
    """A row for each corridor (`segment`) and group. A run is scaled up to the whole corridor."""
    group = grouping.groups(runs["minute"].to_numpy())
    keys = runs["segment"].to_numpy() * grouping.count + group
    keys, seconds, share = (
        np.asarray(column)[group >= 0] for column in (keys, runs["seconds"], runs["share"])
    )
    every, is_through = Cells.of(keys, share), share >= _THROUGH_SHARE
    through = Cells.of(keys[is_through], (seconds / share)[is_through])

    def spread(values: Floats | Ints, fewest: int = _THROUGH_TRIPS) -> Floats:
        found = np.full(len(every.keys), np.nan)
        found[np.searchsorted(every.keys, through.keys)] = np.where(
            through.counts >= fewest, values, np.nan
        )
        return found

    corridor, group = np.divmod(every.keys, grouping.count)
    length_m, free_flow_s = corridors.select("length_m", "free_flow_s").to_numpy()[corridor].T
    mean_s, p95_s = every.sums(seconds) / every.sums(share), spread(through.percentile(95))
    figures = {
        "travel_time_s": mean_s,
        "speed_kmh": 3.6 * length_m / mean_s,
        "delay_s": np.maximum(mean_s - free_flow_s, 0),
        **{f"travel_time_s_p{p}": spread(through.percentile(p)) for p in (50, 80, 95)},
        "travel_time_index": mean_s / free_flow_s,
        "planning_time_index": p95_s / free_flow_s,
        "buffer_index": np.maximum(p95_s / mean_s - 1, 0),
    }
    columns = [
        pl.Series("segment", corridor),
        *grouping.columns(group),
        pl.Series("trips", every.counts),
        pl.Series("through_trips", np.nan_to_num(spread(through.counts, 1)).astype(np.int64)),
        *(pl.Series(name, values, nan_to_null=True) for name, values in figures.items()),
    ]
    # Many trips that each drive one block say little: together they must drive it all that often.
    return pl.DataFrame(columns).filter(every.sums(share) > least - 0.5)


def _chains(city: City, segments: Ints, on_street: Bools) -> list[Ints]:
    """Take out the path between the two junctions farthest apart, for as long as one is left."""
    chains: list[Ints] = []
    least_m = 0.0
    while on_street[segments].any():
        chain, span_m = _widest_path(city, segments, on_street)
        if span_m <= least_m:
            break
        chains.append(chain)
        segments, least_m = np.setdiff1d(segments, chain), max(least_m, _LEAST_SHARE * span_m)
    return chains


def _widest_path(city: City, segments: Ints, on_street: Bools) -> tuple[Ints, float]:
    network = city.network
    cost = network.length_m[segments] * np.where(on_street[segments], 1, 2)
    junctions, ends = np.unique(
        [network.source[segments], network.target[segments]], return_inverse=True
    )
    count, (source, target) = len(junctions), ends.reshape(2, -1)
    order = np.argsort(cost, kind="stable")
    edges, cheapest = np.unique((source * count + target)[order], return_index=True)
    kept = order[cheapest]  # of segments that join the same two junctions
    graph = csr_array((cost[kept], (source[kept], target[kept])), (count, count))
    lon, lat = np.zeros((2, count))
    for side, vertex in zip((source, target), city.end_vertices, strict=True):
        lon[side], lat[side] = network.lon[vertex[segments]], network.lat[vertex[segments]]

    named = on_street[segments]
    starts, stops = np.unique(source[named]), np.unique(target[named])
    # The farthest pair begins where the street does, or at an extreme of some part of it.
    part = csgraph.connected_components(graph, connection="strong")[1]
    heads = np.setdiff1d(starts, target[named & (np.bincount(part)[part[target]] == 1)])
    best: tuple[float, int, int, Ints] = (0.0, 0, 0, starts)
    for head in _extremes(heads, part, lon, lat):
        costs, previous = csgraph.dijkstra(graph, indices=head, return_predecessors=True)
        span_m = distance_m(lon[head], lat[head], lon[stops], lat[stops])
        span_m[np.isinf(costs[stops])] = 0
        if span_m.max() > best[0]:
            best = (float(span_m.max()), head, stops[span_m.argmax()], previous)
    widest_m, head, junction, previous = best
    path = []
    while junction != head:
        path.append(int(previous[junction]) * count + int(junction))
        junction = previous[junction]
    return segments[kept[np.searchsorted(edges, path[::-1])]], widest_m


def _extremes(junctions: Ints, part: Ints, lon: Floats, lat: Floats) -> list[int]:
    """Of these junctions, the outermost of each part in eight directions."""
    found: set[int] = set()
    for angle in np.arange(8) * np.pi / 4:
        order = junctions[
            np.argsort(lon[junctions] * np.cos(angle) + lat[junctions] * np.sin(angle))
        ]
        found.update(order[np.unique(part[order], return_index=True)[1]].tolist())
    return sorted(found)


def _cut(city: City, chains: list[Ints], street: str, between: Sequence[str]) -> list[Ints]:
    """The stretch of each chain that runs between two cross streets."""
    network, stretches = city.network, []
    crossings = [
        piece_lines(city, np.flatnonzero(named_segments(city, name, "between")[::2]))
        for name in between
    ]
    for chain in chains:
        ends = np.append(city.end_vertices[0][chain], city.end_vertices[1][chain[-1]])
        lon, lat = network.lon[ends, None], network.lat[ends, None]
        away_m = np.array([distance_m(lon, lat, one.lon, one.lat).min(axis=1) for one in crossings])
        first, last = sorted(away_m.argmin(axis=1))
        if first < last and away_m.min(axis=1).max() <= _CROSSING_M:
            stretches.append(chain[first:last])
    if not stretches:
        meets = np.isin(network.source, network.source[chains[0]]) & ~named_segments(city, street)
        names = road_names(city).gather(np.flatnonzero(meets) >> 1).drop_nulls().unique().sort()
        raise InputError(
            f"No driven stretch of {street!r} meets both {between[0]!r} and {between[1]!r}, for "
            f"`between=`. The longest meets {', '.join(names.head(40)) or 'no named street'}."
        )
    return stretches


def _described(city: City, chains: list[Ints], on_street: Bools) -> pl.DataFrame:
    network, names = city.network, road_names(city)
    first, last = (np.array([chain[end] for chain in chains]) for end in (0, -1))
    start, end = city.end_vertices[0][first], city.end_vertices[1][last]
    bearing = bearing_rad(
        network.lon[start], network.lat[start], network.lon[end], network.lat[end]
    )

    def commonest(segments: Bools) -> str | None:
        found = names.gather(np.flatnonzero(segments) >> 1).drop_nulls().mode().sort()
        return found[0] if len(found) else None

    ends = {"from_street": network.source[first], "to_street": network.target[last]}
    return pl.DataFrame(
        {
            "name": [commonest(on_street)] * len(chains),
            "road_class": [
                ROAD_CLASSES[np.bincount(network.road_class[one], network.length_m[one]).argmax()]
                for one in chains
            ],
            "direction": [_COMPASS[round(4 * angle / np.pi) % 8] for angle in bearing],
            **{
                column: [commonest((network.source == at) & ~on_street) for at in junctions]
                for column, junctions in ends.items()
            },
        }
    ).cast(pl.String)
