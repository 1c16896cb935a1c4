"""The trips in a report: an index of all, the lists, the drivers, and a card for each drawn one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore._core.display import as_distance, percent
from waylore.city.routes import route_points
from waylore.matching import MatchedTrips
from waylore.report.base_map import Packed, dictionary_encoded, pack, pixels
from waylore.tasks.cards import CardPart, DriverRates, Overlay, TripDetails, TripList
from waylore.trips import Trips
from waylore.trips.clock import local_time

MAX_DRAWN_FIXES = 1_500
FEATURED = 30
"""The trips at the head of each list, which are always drawn."""
_MAX_DRAWN_TRIPS = 4_000
_MAX_DRAWN_POINTS = 300_000
"""Fixes and segments of route together."""
_FIRST_LIST_TURNS = 4
"""The first list gets so many trips drawn for each one of another list."""
_MAX_LINE_POINTS = 400_000
_MAX_INDEXED = 500_000
_ENDS = {"From": "start_street", "To": "end_street"}
_EXACT_IN_JAVASCRIPT = 2**52


@dataclass(frozen=True, eq=False)
class ListedTrips:
    """The lists, and what models say of the drawn trips."""

    lists: Sequence[TripList]
    details: TripDetails
    rates: DriverRates | None
    command: str
    """What opens a trip that is not drawn, if its id is added."""

    @property
    def indexed(self) -> Ints:
        """The trips that can be found by id: all, up to a limit, and else those in a list."""
        if (count := len(self.details.table)) <= _MAX_INDEXED:
            return np.arange(count)
        return np.unique(np.concatenate([self.details.rows, *(one.rows for one in self.lists)]))


def drawn_trips(matched: MatchedTrips, lists: Sequence[TripList]) -> tuple[Ints, Ints]:
    """The trips to draw, and the featured ones among them.

    A small fleet is drawn whole. Of a large one, the lists' trips are taken in turn, up to a limit.
    """
    trips = matched.trips
    rank = np.concatenate([np.arange(len(one.rows)) for one in lists])
    listed = np.concatenate([one.rows for one in lists])
    featured = np.unique(listed[rank < FEATURED])
    points = trips.fix_counts.clip(max=MAX_DRAWN_FIXES) + matched.routes.counts
    if len(trips) <= _MAX_DRAWN_TRIPS and points.sum() <= _MAX_DRAWN_POINTS:
        return np.flatnonzero(trips.fix_counts), featured
    rank[: len(lists[0].rows)] //= _FIRST_LIST_TURNS
    in_turn = pl.Series(listed[np.argsort(rank, kind="stable")]).unique(maintain_order=True)
    first = in_turn.head(_MAX_DRAWN_TRIPS).to_numpy()
    return np.union1d(featured, first[points[first].cumsum() <= _MAX_DRAWN_POINTS]), featured


def trips_data(matched: MatchedTrips, listed: ListedTrips) -> dict[str, Any]:
    """The data for trips.js, which numbers trips by their positions in the index."""
    details, indexed, lines = listed.details, listed.indexed, _Lines()
    drawn = matched.take(details.rows)
    points, offsets = route_points(drawn.city, drawn.routes)
    fixes, unmatched = _tracks(drawn)
    cards = [
        {
            "facts": _facts(trip, int(np.count_nonzero(statuses))),
            "ends": [(name, trip[it]) for name, it in _ENDS.items() if trip[it] is not None],
            "parts": [lines.part_data(part) for part in details.parts.get(row, ())],
        }
        for (row, trip), statuses in zip(
            details.trips(), np.split(drawn.fixes.status, drawn.trips.offsets[1:-1]), strict=False
        )
    ]
    return {
        "index": _index(details.table[indexed], _local_minutes(matched.trips)[indexed]),
        "unindexed": len(matched) - len(indexed),
        "drawn": np.searchsorted(indexed, details.rows).tolist(),
        "cards": cards,
        "fixes": fixes,
        "unmatched": unmatched,
        "routes": pack(pixels(*points.T), offsets, _MAX_LINE_POINTS, always_simplify=True),
        "routeOffsets": ragged.offsets_from(drawn.routes.parts).tolist(),
        "lines": lines.packed(),
        "lists": [
            {name: getattr(one, name) for name in ("name", "title", "note", "lines", "kinds")}
            | {"trips": np.searchsorted(indexed, one.rows).tolist(), "total": one.total}
            | {"isFlagged": one.is_flagged}
            for one in listed.lists
        ],
        "drivers": _drivers(details.table, listed.rates),
        "command": listed.command,
    }


def _local_minutes(trips: Trips) -> pl.Series:
    """Each departure by its trip's own clock, in minutes since 1970."""
    local, utc = trips.local_time(trips.departure), local_time(trips.departure, "UTC")
    ahead_h = 24 * ((local.weekday - utc.weekday + 1) % 7 - 1) + local.hour - utc.hour
    return pl.Series(trips.departure // 60 + np.rint(60 * ahead_h), nan_to_null=True)


def _index(table: pl.DataFrame, minutes: pl.Series) -> dict[str, Any]:
    """Each trip's id, driver, departure, distance and duration, rounded so as to compress well."""
    ids = table["trip_id"]
    is_exact = ids.dtype.is_integer() and (ids.cast(float).abs() < _EXACT_IN_JAVASCRIPT).all()
    drivers = table.get_column("driver", default=pl.Series([None] * len(table), dtype=pl.String))
    return {
        **({"idSteps": _steps(ids)} if is_exact else {"ids": ids.cast(pl.String).to_list()}),
        "driver": dictionary_encoded(drivers),
        "minuteSteps": _steps(minutes),
        "hectometres": (table["distance_m"] / 100).round().cast(int).to_list(),
        "minutes": (table["duration_s"] / 60).round().cast(int).to_list(),
    }


def _steps(numbers: pl.Series) -> list[int | None]:
    """Each number's difference from the last that is not null."""
    numbers = numbers.cast(pl.Int64)
    return (numbers - numbers.forward_fill().shift().fill_null(0)).to_list()


def _drivers(table: pl.DataFrame, rates: DriverRates | None) -> dict[str, Any]:
    """Each driver's totals, in the order of `rates` or else of the distance driven."""
    if "driver" not in table:
        return {"rows": []}
    name = pl.col("driver").cast(pl.String)
    totals = table.drop_nulls("driver").group_by(name)
    rows = totals.agg(all=pl.len(), metres=pl.sum("distance_m").round())
    rows = rows.sort("metres", "driver", descending=[True, False])
    if rates is None:
        return {"rows": rows.to_dicts()}
    ranked = rates.table.with_columns(name, pl.col("low", "high").round(5)).with_row_index("rank")
    rows = rows.join(ranked, "driver", "left", maintain_order="left")
    rows = rows.sort("rank", nulls_last=True, maintain_order=True).drop("rank")
    fleet = int(ranked["count"].sum()) / max(int(ranked["trips"].sum()), 1)
    return {"rows": rows.to_dicts(), "noun": rates.noun, "fleetRate": fleet}


def _facts(trip: dict[str, Any], unmatched: int) -> list[tuple[str, str]]:
    """Those that the index does not hold."""
    fixes = f"{trip['fixes']:,}" + (f", {unmatched:,} not on the route" if unmatched else "")
    fixes += f" ({MAX_DRAWN_FIXES:,} are drawn)" if trip["fixes"] > MAX_DRAWN_FIXES else ""
    facts: dict[str, Any] = {"Mode": trip.get("mode"), "GPS positions": fixes, "Route": "none"}
    if trip["parts"]:
        facts["Route"] = as_distance(trip["length_m"])
        facts["Route"] += f" in {trip['parts']} parts" if trip["parts"] > 1 else ""
        if trip["matched_share"] < 1:
            facts["Route"] += f", {percent(trip['matched_share'])} of the track"
        facts["Likely right"] = f"{percent(trip['confidence'])} of the route"
    return [(name, str(value)) for name, value in facts.items() if value is not None]


def _tracks(drawn: MatchedTrips) -> tuple[Packed, list[int]]:
    """A line of fixes for each trip, and which of all those fixes are not matched."""
    trips = drawn.trips
    counts = trips.fix_counts.clip(max=MAX_DRAWN_FIXES)
    offsets, step = ragged.spans(np.zeros_like(counts), counts)
    trip, stride = ragged.owners(offsets), (trips.fix_counts - 1) / (counts - 1).clip(1)
    fixes = trips.offsets[trip] + np.rint(step * stride[trip]).astype(np.int64)
    packed = pack(pixels(trips.lon[fixes], trips.lat[fixes]), offsets, len(fixes))
    return packed, np.flatnonzero(drawn.fixes.status[fixes]).tolist()


@dataclass
class _Lines:
    """The lines of all the cards' layers, which refer to them by number."""

    lines: list[Floats] = field(default_factory=list)

    def part_data(self, part: CardPart) -> dict[str, Any]:
        layers = [layer for one in part.layers if (layer := self._layer_data(one))]
        given = part._asdict() | {"layers": layers}
        return {name: value for name, value in given.items() if value}

    def _layer_data(self, layer: Overlay) -> dict[str, Any] | None:
        first = len(self.lines)
        self.lines += [line for line in layer.lines if len(line) > 1]
        lines = list(range(first, len(self.lines)))
        pins = [(_place(pin.lon, pin.lat), pin.text) for pin in layer.pins]
        return layer._asdict() | {"lines": lines, "pins": pins} if lines or pins else None

    def packed(self) -> Packed:
        points = np.concatenate([np.empty((0, 2)), *self.lines])
        offsets = ragged.offsets_from(np.array([len(line) for line in self.lines], np.int64))
        return pack(pixels(*points.T), offsets, _MAX_LINE_POINTS, always_simplify=True)


def _place(lon: float, lat: float) -> list[int]:
    return list(pixels(np.array([lon]), np.array([lat]))[0].tolist())
