"""The trips that a reader can choose, each with all that is known of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from waylore._core.arrays import Ints
from waylore._core.display import as_distance, as_duration, counted
from waylore._core.geometry import distance_m
from waylore.city.routes import locate, route_points
from waylore.matching import MatchedTrips
from waylore.report.shapes import Packed, evenly, pack, pixels, point, simplified
from waylore.report.traffic import segment_numbers
from waylore.report.wording import percent
from waylore.tasks.base import TripDetails
from waylore.tasks.top_k import TOP_K

MOST_FIXES = 1_500
_MOST_ROUTE_POINTS = 2_000
_MOST_SIMILAR_POINTS = 300
_WORDED_POINTS, _WORDS = 6, 3
_LEAST_LIKELY = 0.001
"""A road with less is no likely destination, as when a trip has left the map."""
_SIZES = {
    "detour": "{} longer than need be",
    "round trip": "{} longer than need be",
    "GPS fault: displaced stretch": "{} aside",
    "GPS fault: jump": "{} long",
    "GPS fault: wild fix": "{} out",
}
"""What an oddity's `size_m` measures."""


class Listing(NamedTuple):
    """Some trips under one heading, by their positions among all."""

    kind: str
    """odd, worst, late or sample."""
    title: str
    note: str
    rows: Ints


class Remark(NamedTuple):
    """What a vision-language model said of a trip."""

    answer: str
    reasoning: str


@dataclass(frozen=True, eq=False)
class Showcase:
    """What the models say of the listed trips. Each dict is by a trip's position among all."""

    listings: Sequence[Listing]
    details: TripDetails
    words: dict[int, pl.DataFrame]
    """A neural model's attention to its anchor words."""
    words_note: str
    remarks: dict[int, list[Remark]]


def listed_rows(listings: Sequence[Listing]) -> Ints:
    """Every trip that is in any of them, in order."""
    return np.unique(np.concatenate([listing.rows for listing in listings])).astype(np.int64)


def trips_data(matched: MatchedTrips, table: pl.DataFrame, shown: Showcase) -> dict[str, Any]:
    """For trip.js. Figures come as text, ready to read."""
    rows = listed_rows(shown.listings).tolist()
    local = pl.col("departure").dt.convert_time_zone(matched.trips.timezone)
    table = table.with_columns(local.dt.strftime("%a %-d %b %Y, %H:%M"))
    lists = [
        {
            "title": listing.title,
            "note": listing.note,
            "items": [
                {"trip": rows.index(row), "line": summary(listing.kind, table.row(row, named=True))}
                for row in listing.rows.tolist()
            ],
        }
        for listing in shown.listings
    ]
    return {
        "lists": lists,
        "trips": [_case(matched, table, shown, row) for row in rows],
        "wordsNote": shown.words_note,
    }


def summary(kind: str, trip: dict[str, Any]) -> str:
    """Why a trip is in a listing of this kind."""
    if kind == "odd":
        reason, size_m = trip["anomaly_reason"], trip["anomaly_size_m"]
        size = "" if size_m is None else ", " + _SIZES[reason].format(as_distance(size_m))
        return f"{reason}{size} · score {trip['anomaly_score']:.2f}"
    if kind == "worst":
        return f"{trip['status']} · quality {trip['quality']:.2f}"
    if kind == "late":
        return (
            f"took {as_duration(trip['duration_s'])} · expected {as_duration(trip['expected_s'])}"
        )
    took = "" if trip["duration_s"] is None else f" in {as_duration(trip['duration_s'])}"
    return (as_distance(trip["length_m"]) if trip["parts"] else "no route") + took


def _case(matched: MatchedTrips, table: pl.DataFrame, shown: Showcase, row: int) -> dict[str, Any]:
    trip, one = table.row(row, named=True), matched.take(np.array([row]))
    details, fixes = shown.details, pixels(one.trips.lon, one.trips.lat)
    drawn = evenly(len(fixes), MOST_FIXES)
    return {
        "id": str(trip["trip_id"]),
        "facts": _facts(trip, one),
        "fixes": pack(fixes[drawn], np.array([0, len(drawn)])),
        "strays": np.flatnonzero(one.fixes.status[drawn]).tolist(),
        "route": _route(one, _MOST_ROUTE_POINTS),
        "odd": _oddity(trip, fixes),
        "time": _time(trip, details.time_basis[row]),
        "destination": _destination(
            one, details.destinations.get(row), details.destination_basis[row]
        ),
        "similar": [
            {
                "id": str(other["trip_id"]),
                "line": f"{summary('sample', other)} · similarity {score:.2f}",
                "route": _route(matched.take(np.array([match])), _MOST_SIMILAR_POINTS),
            }
            for match, score in details.similar.get(row, ())
            for other in [table.row(match, named=True)]
        ],
        "words": _words(shown.words[row]) if row in shown.words else [],
        "remarks": [remark._asdict() for remark in shown.remarks.get(row, ())],
    }


def _facts(trip: dict[str, Any], one: MatchedTrips) -> list[tuple[str, str]]:
    fixes, strays = f"{trip['fixes']:,}", int(np.count_nonzero(one.fixes.status))
    fixes += f", of which {strays:,} not matched" if strays else ""
    fixes += f" ({MOST_FIXES:,} are drawn)" if trip["fixes"] > MOST_FIXES else ""
    route = as_distance(trip["length_m"]) + (
        f" in {trip['parts']} parts" if trip["parts"] > 1 else ""
    )
    facts = {
        "Left": trip["departure"],
        "Driver": trip.get("driver"),
        "Mode": trip.get("mode"),
        "Fixes": fixes,
        "Route": f"{route}, {percent(trip['matched_share'])} of the track"
        if trip["parts"]
        else "none",
        "Quality": f"{trip['quality']:.2f} of 1",
    }
    return [(name, str(value)) for name, value in facts.items() if value is not None]


def _route(one: MatchedTrips, most: int) -> Packed:
    points, offsets = route_points(one.city, one.routes)
    return pack(*simplified(pixels(points[:, 0], points[:, 1]), offsets, most))


def _oddity(trip: dict[str, Any], fixes: Ints) -> dict[str, Any] | None:
    if trip["anomaly_reason"] in (None, "ordinary"):
        return None
    first, last, text = trip["anomaly_first_fix"], trip["anomaly_last_fix"], summary("odd", trip)
    stretch = fixes[:0]
    if first is not None:
        alone = int(first == last)  # one wild fix is shown with the steps to it and back
        stretch = fixes[max(first - alone, 0) : last + 1 + alone]
        text += f" · fix {first + 1}" if alone else f" · fixes {first + 1} to {last + 1}"
    drawn = evenly(len(stretch), MOST_FIXES)
    return {"text": text, "stretch": pack(stretch[drawn], np.array([0, len(drawn)]))}


def _time(trip: dict[str, Any], basis: str) -> dict[str, Any]:
    actual, expected = trip["duration_s"], trip["expected_s"]
    low, high = trip["expected_s_p10"], trip["expected_s_p90"]
    facts = [("Actual", "the fixes have no times" if actual is None else as_duration(actual))]
    if expected is None:
        why = "it has no departure time" if trip["departure"] is None else "not wholly matched"
        return {"facts": [*facts, ("Expected", f"none: {why}")], "basis": "", "bar": None}
    facts += [
        ("Expected", as_duration(expected)),
        ("8 in 10 take", f"{as_duration(low)} to {as_duration(high)}"),
    ]
    bar = {"actual": actual, "expected": expected, "low": low, "high": high}
    return {"facts": facts, "basis": basis, "bar": bar}


def _destination(one: MatchedTrips, answer: dict[str, Any] | None, basis: str) -> dict[str, Any]:
    if answer is None:
        return {"text": basis, "places": []}
    trips, city, shown = one.trips, one.city, answer["shown"]
    ranks = [n for n in range(1, TOP_K + 1) if (answer[f"probability_{n}"] or 0) >= _LEAST_LIKELY]
    segment = segment_numbers(city, np.array([answer[f"segment_id_{n}"] for n in ranks], np.int64))
    lon, lat = locate(city, segment, city.network.length_m[segment] / 2)
    off_m = distance_m(lon, lat, trips.lon[-1], trips.lat[-1])
    places = [
        {
            "name": city.pieces["name"][int(segment[at]) >> 1]
            or f"Unnamed road, way {city.way_ids[segment[at]]}",
            "line": f"{percent(answer[f'probability_{n}'])} likely · "
            f"{as_distance(off_m[at])} from the true end",
            "at": point(lon[at], lat[at]),
        }
        for at, n in enumerate(ranks)
        if segment[at] >= 0
    ]
    first = f"{shown:,} of {counted(len(trips.lon), 'fix')}"
    error_m = float(distance_m(answer["lon"], answer["lat"], trips.lon[-1], trips.lat[-1]))
    return {
        "text": f"Asked with only the first {first}. "
        f"The best guess lay {as_distance(error_m)} from the true end. {basis}",
        "askedAt": point(trips.lon[shown - 1], trips.lat[shown - 1]),
        "guess": point(answer["lon"], answer["lat"]),
        "places": places,
    }


def _words(words: pl.DataFrame) -> list[dict[str, Any]]:
    """At a few points along the trip, the anchor words with the most attention."""
    some = words.drop("trained anchors", strict=False)[evenly(len(words), _WORDED_POINTS)]
    return [
        {
            "at": place,
            "text": ", ".join(
                f"{word} {percent(shares[word])}"
                for word in sorted(shares, key=shares.__getitem__, reverse=True)[:_WORDS]
            ),
        }
        for shares in some.iter_rows(named=True)
        for place in [point(shares.pop("lon"), shares.pop("lat"))]
    ]
