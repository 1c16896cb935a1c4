"""Anomaly's part of a report: detours, GPS faults and rates by driver, and a trip's card."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
import shapely

from waylore._core.arrays import Floats
from waylore._core.display import as_distance, as_duration, counted, percent
from waylore.tasks.anomaly.rates import detour_rates
from waylore.tasks.cards import (
    CardPart,
    Comparison,
    DriverRates,
    Finding,
    Overlay,
    Pin,
    TripDetails,
    TripList,
)

_LISTED = 5_000
_MAX_HALTS = 5
_DOUBTED = 0.5
"""From this score, a chat model's review holds that a trip was padded."""
_FAULT = "GPS fault: "
_FAULT_SIZES = {"displaced stretch": "{} aside", "jump": "{} long", "wild fix": "{} out"}
"""What a fault's size measures."""
_MEANINGS = {
    "detour": "No halt accounts for the extra distance.",
    "errand": "The extra distance leads to a halt, as when someone is fetched or waited for.",
    "round trip": "The trip ends about where it began.",
}

_IS_DETOUR = pl.col("detour_reason") == "detour"


def trip_lists(table: pl.DataFrame) -> Iterator[TripList]:
    """Detours and faults; and the rest, from an engine that does not tell those apart."""
    table = table.filter(pl.col("anomaly_score").is_not_null())
    if _has_kinds(table):
        yield _detours(table)
        yield _faults(table)
    elif len(table):
        odd = table.filter(pl.col("anomaly_score") >= 1)
        odd = odd.with_columns(kind=pl.col("anomaly_reason").cast(pl.String).fill_null("odd"))
        heading = "detours", "Odd trips", "The highest scores first. A score of 1 or more is odd."
        found = TripList.of(heading, odd.sort(-pl.col("anomaly_score"), "row"), _LISTED, _odd_line)
        claim = f"{counted(len(odd), 'trip looks', 'trips look')} odd."
        yield found._replace(finding=Finding(claim, f"{_among(odd, table)}.", "detours"))


def _has_kinds(table: pl.DataFrame) -> bool:
    return table["detour_score"].is_not_null().any()


def _detours(table: pl.DataFrame) -> TripList:
    """Detours by score, and then errands and round trips by distance.

    Those that a chat model doubts too go first, and those that it clears follow the unreviewed.
    """
    found = table.drop_nulls("detour_reason").with_columns(kind="detour_reason")
    review = found.get_column(
        "review_score", default=pl.Series([None] * len(found), dtype=pl.Float64)
    )
    size = pl.when(_IS_DETOUR).then("detour_score").otherwise("extra_m")
    doubt = pl.when(review >= _DOUBTED).then(review).otherwise(0)
    found = found.sort(-doubt, ~_IS_DETOUR, -review.fill_null(_DOUBTED), -size, "row")
    detours = found.filter(_IS_DETOUR)
    note, detail = "No trip went clearly further than expected.", f"{_among(detours, table)}"
    if len(found):
        note = (
            "Trips that went clearly further than expected between their ends, the most unusual "
            "first. Errands and round trips follow the detours."
        )
    if len(detours):
        detail += f", {as_distance(float(detours['extra_m'].sum()))} further than expected in all"
    detail += "."
    if others := len(found) - len(detours):
        detail += f" {others:,} more went far for an errand or a round trip."
    if len(detours):
        detail += " These are leads, not verdicts: any fleet has its most unusual trips."
    if reviewed := review.count():
        doubted = int((review >= _DOUBTED).sum())
        detail += f" A chat model reviewed the first {reviewed:,}, and suspects {doubted:,}."
        note += " Those that a chat model suspects too lead; those that it clears come later."
    claim = f"{counted(len(detours), 'trip')} took a detour that no halt explains."
    claim = claim if len(detours) else "No trip took a clear detour."
    listed = TripList.of(("detours", "Detours", note), found, _LISTED, _detour_line)
    return listed._replace(finding=Finding(claim, detail, "detours" if len(found) else ""))


def _faults(table: pl.DataFrame) -> TripList:
    found = table.drop_nulls("fault_reason").sort(-pl.col("fault_score"), "row")
    found = found.with_columns(kind=pl.col("fault_reason").str.strip_prefix(_FAULT))
    heading = "faults", "GPS faults"
    if not len(found):
        return TripList.of((*heading, "No trip has a clear GPS fault."), found, 0, _fault_line)
    note = "Positions where the vehicle cannot have been, the most unusual first."
    finding = Finding(
        f"{counted(len(found), 'trip has', 'trips have')} a GPS fault.",
        f"{_among(found, table)}. The receiver is at fault there, not the driver.",
        "faults",
    )
    return TripList.of((*heading, note), found, _LISTED, _fault_line)._replace(finding=finding)


def _among(some: pl.DataFrame, table: pl.DataFrame) -> str:
    checked = f"{counted(len(table), 'trip')} checked"
    return f"That is {percent(len(some), len(table))} of {checked}" if len(some) else checked


def _odd_line(trip: dict[str, Any]) -> str:
    return f"{trip['anomaly_reason'] or 'odd'} · score {trip['anomaly_score']:.2f}"


def _detour_line(trip: dict[str, Any]) -> str:
    line = f"{trip['detour_reason']}, {as_distance(max(trip['extra_m'], 0))} further"
    if (trip["extra_s"] or 0) >= 60:
        line += f" and {as_duration(trip['extra_s'])} longer"
    if trip.get("review_verdict") is not None:
        line += f" · review: {trip['review_verdict']}"
    return line


def _fault_line(trip: dict[str, Any]) -> str:
    kind = trip["fault_reason"].removeprefix(_FAULT)
    if trip["fault_size_m"] is None:
        return str(kind)
    return f"{kind}, {_FAULT_SIZES.get(kind, '{}').format(as_distance(trip['fault_size_m']))}"


def driver_rates(table: pl.DataFrame) -> DriverRates | None:
    """Each driver's share of detours, and whether any stands out from the fleet."""
    if "driver" not in table or not _has_kinds(table):
        return None
    rates = detour_rates(table.drop_nulls("driver"))
    if len(rates) < 2:
        return None
    above = rates.filter("above_fleet")
    fleet = f"{counted(len(rates), 'driver')} and {counted(int(rates['trips'].sum()), 'trip')}"
    claim, detail = "No driver clearly takes more detours than the rest.", f"From {fleet}."
    if len(above):
        top, usual = (
            above.row(0, named=True),
            int(rates["detours"].sum()) / int(rates["trips"].sum()),
        )
        claim = f"{counted(len(above), 'driver takes', 'drivers take')} more detours than the rest."
        detail += (
            f" The clearest is {top['driver']}, with {top['detours']:,} in "
            f"{counted(top['trips'], 'trip')} ({percent(top['rate'])}) against the fleet's "
            f"{percent(usual)}."
        )
    shown = rates.select(
        "driver", "trips", count="detours", low="rate_low", high="rate_high", above="above_fleet"
    )
    return DriverRates("detour", shown, Finding(claim, detail, "drivers"))


def add_anomalies(details: TripDetails) -> None:
    """Add what is odd about it to the card of each trip that was scored."""
    for row, trip in details.trips():
        if trip["anomaly_score"] is not None:
            details.parts[row] += _card_parts(details, row, trip)


def _card_parts(details: TripDetails, row: int, trip: dict[str, Any]) -> Iterator[CardPart]:
    if trip["detour_score"] is None:
        if trip["anomaly_score"] >= 1:
            layer = Overlay("stretch", "Odd stretch", _fixes(details.track(row), trip, "anomaly"))
            yield CardPart("", _odd_line(trip), layers=[layer])
        return
    yield _route_part(details, row, trip)
    if trip.get("review_verdict") is not None:
        alert = f"A chat model's review: {trip['review_verdict']}"
        note = "A model's opinion, which may be wrong."
        yield CardPart("", alert, quote=trip["review_reason"] or "", note=note)
    if trip["fault_reason"] is not None:
        layer = Overlay("fault", "GPS fault", _fixes(details.track(row), trip, "fault"))
        facts = [("Fault score", f"{trip['fault_score']:.2f}; flagged from 1")]
        yield CardPart("", _FAULT + _fault_line(trip), facts=facts, layers=[layer])


def _route_part(details: TripDetails, row: int, trip: dict[str, Any]) -> CardPart:
    """The trip beside what was expected between its ends."""
    halts = _halts(details, row, trip["halts"])
    facts = [("Detour score", f"{trip['detour_score']:.2f}; flagged from 1")]
    if halts:
        halted = f"{as_duration(trip['halted_s'])} in {counted(len(halts), 'halt')}"
        longest = [f"{pin.text}: {as_duration(seconds)}" for pin, seconds in halts[:_MAX_HALTS]]
        facts.insert(0, ("Halted", "\n".join([halted, *(longest if len(halts) > 1 else ())])))
    comparisons = [
        Comparison(label, (round(own), text(own)), "Expected", (round(expected), text(expected)))
        for label, own, extra, text in (
            ("Distance", trip["distance_m"], trip["extra_m"], as_distance),
            ("Time", trip["duration_s"], trip["extra_s"], as_duration),
        )
        if own is not None and extra is not None and (expected := own - extra) >= 0
    ]
    layers = [Overlay("halts", "Halts", pins=[pin for pin, _ in halts[:_MAX_HALTS]])]
    part = CardPart(
        "Beside the expected route", comparisons=comparisons, facts=facts, layers=layers
    )
    if trip["status"] != "matched":
        part = part._replace(note="What could not be traced on roads counts as expected.")
    if (reason := trip["detour_reason"]) is None:
        return part
    first, last = trip["detour_first_fix"], trip["detour_last_fix"]
    parts = shapely.get_parts(shapely.from_wkt(trip["expected_route"]))
    if instead := list(map(shapely.get_coordinates, parts)):
        # With the rest of the trip: in place of a loop, only a few metres are expected.
        instead += details.route(row, 0, first) + details.route(row, last, trip["fixes"] - 1)
    layers += [
        Overlay("stretch", reason.capitalize(), details.route(row, first, last)),
        Overlay("expected", "Expected route", instead),
    ]
    alert = f"{reason.capitalize()}: {as_distance(max(trip['extra_m'], 0))} further than expected"
    return part._replace(title="", alert=alert, text=_MEANINGS.get(reason, ""), layers=layers)


def _halts(details: TripDetails, row: int, halts: str | None) -> list[tuple[Pin, float]]:
    """The label and seconds of each, the longest first."""
    if halts is None:
        return []
    trips = details.data.trips
    first, last = trips.offsets[row] + np.array(json.loads(halts)).T
    seconds = trips.time[last] - trips.time[first]
    return [
        (Pin(trips.lon[first[at]], trips.lat[first[at]], f"H{number}"), seconds[at])
        for number, at in enumerate(np.argsort(-seconds), 1)
    ]


def _fixes(track: Floats, trip: dict[str, Any], prefix: str) -> list[Floats]:
    first, last = trip[f"{prefix}_first_fix"], trip[f"{prefix}_last_fix"]
    if first is None:
        return []
    single = int(first == last)  # a single outlier is shown with the steps to it and back
    return [track[max(first - single, 0) : last + 1 + single]]
