"""The lists of trips beside the report's map, and the card that each trip opens."""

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
from waylore.report.base_map import Packed, pack, pixels, segment_numbers
from waylore.report.page import percent
from waylore.tasks.base import TripDetails
from waylore.tasks.top_k import TOP_K

MAX_DRAWN_FIXES = 1_500
_MAX_ROUTE_POINTS = 2_000
_MAX_SIMILAR_POINTS = 300
_ATTENTION_POINTS, _TOP_WORDS = 6, 3
_MIN_PROBABILITY = 0.001
"""Less likely roads are not listed as destinations, as when a trip has left the map."""
_SIZES = {
    "detour": "{} longer than need be",
    "round trip": "{} longer than need be",
    "GPS fault: displaced stretch": "{} aside",
    "GPS fault: jump": "{} long",
    "GPS fault: wild fix": "{} out",
}
"""What an anomaly's `size_m` measures, by its reason."""


class TripList(NamedTuple):
    """Trips under one heading, by their positions among all."""

    kind: str
    """odd, worst, late or sample."""
    title: str
    note: str
    rows: Ints


@dataclass(frozen=True, eq=False)
class ListedTrips:
    """The lists, and what models say of their trips. Each dict is by a trip's position."""

    lists: Sequence[TripList]
    details: TripDetails
    attention: dict[int, pl.DataFrame]
    """A neural model's attention to its anchor words."""
    attention_note: str
    chat_answers: dict[int, list[tuple[str, str]]]
    """A chat model's answers, each with its reasoning."""


def trips_data(matched: MatchedTrips, table: pl.DataFrame, listed: ListedTrips) -> dict[str, Any]:
    """The data for trips_page.js, with figures formatted as text."""
    rows = listed.details.rows.tolist()
    local = pl.col("departure").dt.convert_time_zone(matched.trips.timezone)
    table = table.with_columns(local.dt.strftime("%a %-d %b %Y, %H:%M"))
    lists = []
    for kind, title, note, members in listed.lists:
        items = [
            {"trip": rows.index(row), "line": _summary(kind, table.row(row, named=True))}
            for row in members.tolist()
        ]
        lists.append({"title": title, "note": note, "items": items})
    cards = [_card(matched, table, listed, row) for row in rows]
    return {"lists": lists, "trips": cards, "attentionNote": listed.attention_note}


def _summary(kind: str, trip: dict[str, Any]) -> str:
    """Why a trip is in a list of this kind."""
    if kind == "odd":
        reason, size_m = trip["anomaly_reason"], trip["anomaly_size_m"]
        size = "" if size_m is None else ", " + _SIZES[reason].format(as_distance(size_m))
        return f"{reason}{size} · score {trip['anomaly_score']:.2f}"
    if kind == "worst":
        return f"{trip['status']} · confidence {trip['confidence']:.2f}"
    duration = None if trip["duration_s"] is None else as_duration(trip["duration_s"])
    if kind == "late":
        return f"took {duration} · expected {as_duration(trip['expected_s'])}"
    route = as_distance(trip["length_m"]) if trip["parts"] else "no route"
    return f"{route} in {duration}" if duration else route


def _card(
    matched: MatchedTrips, table: pl.DataFrame, listed: ListedTrips, row: int
) -> dict[str, Any]:
    trip, one = table.row(row, named=True), matched.take(np.array([row]))
    details, fixes = listed.details, pixels(one.trips.lon, one.trips.lat)
    destination = details.destinations.get(row)
    return {
        "id": str(trip["trip_id"]),
        "facts": _facts(trip, one),
        "fixes": _track(fixes),
        "unmatched": np.flatnonzero(one.fixes.status[_evenly_spaced(len(fixes))]).tolist(),
        "route": _route(one, _MAX_ROUTE_POINTS),
        "anomaly": _anomaly(trip, fixes),
        "time": _travel_time(trip, details.time_basis[row]),
        "destination": _destination(one, destination, details.destination_basis[row]),
        "similar": [
            {
                "name": str(other["trip_id"]),
                "line": f"{_summary('sample', other)} · similarity {score:.2f}",
                "route": _route(matched.take(np.array([match])), _MAX_SIMILAR_POINTS),
            }
            for match, score in details.similar.get(row, ())
            for other in [table.row(match, named=True)]
        ],
        "attention": _top_words(listed.attention[row]) if row in listed.attention else [],
        "chatAnswers": listed.chat_answers.get(row, []),
    }


def _facts(trip: dict[str, Any], one: MatchedTrips) -> list[tuple[str, str]]:
    fixes, unmatched = f"{trip['fixes']:,}", int(np.count_nonzero(one.fixes.status))
    fixes += f", of which {unmatched:,} not matched" if unmatched else ""
    fixes += f" ({MAX_DRAWN_FIXES:,} are drawn)" if trip["fixes"] > MAX_DRAWN_FIXES else ""
    route = "none"
    if trip["parts"]:
        parts = f" in {trip['parts']} parts" if trip["parts"] > 1 else ""
        share = percent(trip["matched_share"])
        route = f"{as_distance(trip['length_m'])}{parts}, {share} of the track"
    facts = {
        "Left": trip["departure"],
        "Driver": trip.get("driver"),
        "Mode": trip.get("mode"),
        "Fixes": fixes,
        "Route": route,
        "Confidence": f"{trip['confidence']:.2f} of 1",
    }
    return [(name, str(value)) for name, value in facts.items() if value is not None]


def _evenly_spaced(count: int, limit: int = MAX_DRAWN_FIXES) -> Ints:
    """Up to `limit` positions among `count`, with the first and the last."""
    return np.asarray(np.rint(np.linspace(0, count - 1, min(count, limit))), np.int64)


def _track(fixes: Ints) -> Packed:
    drawn = fixes[_evenly_spaced(len(fixes))]
    return pack(drawn, np.array([0, len(drawn)]), MAX_DRAWN_FIXES)


def _route(one: MatchedTrips, max_points: int) -> Packed:
    points, offsets = route_points(one.city, one.routes)
    return pack(pixels(points[:, 0], points[:, 1]), offsets, max_points)


def _anomaly(trip: dict[str, Any], fixes: Ints) -> dict[str, Any] | None:
    if trip["anomaly_reason"] in (None, "ordinary"):
        return None
    first, last, text = trip["anomaly_first_fix"], trip["anomaly_last_fix"], _summary("odd", trip)
    if first is None:
        return {"text": text, "fixes": _track(fixes[:0])}
    single = int(first == last)  # a single outlier is shown with the steps to it and back
    text += f" · fix {first + 1}" if single else f" · fixes {first + 1} to {last + 1}"
    return {"text": text, "fixes": _track(fixes[max(first - single, 0) : last + 1 + single])}


def _travel_time(trip: dict[str, Any], basis: str) -> dict[str, Any]:
    actual, expected = trip["duration_s"], trip["expected_s"]
    low, high = trip["expected_s_p10"], trip["expected_s_p90"]
    facts = [("Actual", "the fixes have no times" if actual is None else as_duration(actual))]
    if expected is None:
        why = "it has no departure time" if trip["departure"] is None else "not wholly matched"
        return {"facts": [*facts, ("Expected", f"none: {why}")], "basis": "", "bar": None}
    facts.append(("Expected", as_duration(expected)))
    if low is None or high is None:  # the engine gives no range
        return {"facts": facts, "basis": basis, "bar": None}
    facts.append(("8 in 10 take", f"{as_duration(low)} to {as_duration(high)}"))
    bar = {"actual": actual, "expected": expected, "low": low, "high": high}
    return {"facts": facts, "basis": basis, "bar": bar}


def _destination(one: MatchedTrips, answer: dict[str, Any] | None, basis: str) -> dict[str, Any]:
    if answer is None:
        return {"text": basis, "places": []}
    trips, city, shown = one.trips, one.city, answer["shown"]
    chance = {n: answer[f"probability_{n}"] or 0 for n in range(1, TOP_K + 1)}
    ranks = [n for n in chance if chance[n] >= _MIN_PROBABILITY]
    segment = segment_numbers(city, np.array([answer[f"segment_id_{n}"] for n in ranks], np.int64))
    lon, lat = locate(city, segment, city.network.length_m[segment] / 2)
    off_m = distance_m(lon, lat, trips.lon[-1], trips.lat[-1])
    places = [
        {
            "name": city.pieces["name"][int(segment[at]) >> 1]
            or f"Unnamed road, way {city.way_ids[segment[at]]}",
            "line": f"{percent(chance[n])} likely · {as_distance(off_m[at])} from the true end",
            "at": pixels(lon, lat)[at].tolist(),
        }
        for at, n in enumerate(ranks)
        if segment[at] >= 0
    ]
    first = f"{shown:,} of {counted(len(trips.lon), 'fix')}"
    error_m = float(distance_m(answer["lon"], answer["lat"], trips.lon[-1], trips.lat[-1]))
    return {
        "text": f"Asked with only the first {first}. "
        f"The best guess lay {as_distance(error_m)} from the true end. {basis}",
        "askedAt": pixels(trips.lon, trips.lat)[shown - 1].tolist(),
        "guess": pixels(answer["lon"], answer["lat"])[0].tolist(),
        "places": places,
    }


def _top_words(attention: pl.DataFrame) -> list[dict[str, Any]]:
    """At a few points along the trip, the anchor words with the most attention."""
    words, points = attention.drop("trained anchors", strict=False), []
    for shares in words[_evenly_spaced(len(words), _ATTENTION_POINTS)].iter_rows(named=True):
        place = pixels(shares.pop("lon"), shares.pop("lat"))[0].tolist()
        top = sorted(shares, key=shares.__getitem__, reverse=True)[:_TOP_WORDS]
        text = ", ".join(f"{word} {percent(shares[word])}" for word in top)
        points.append({"at": place, "text": text})
    return points
