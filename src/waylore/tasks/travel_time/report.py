"""Travel time's part of a report: the delays, and each trip's time beside the expected one."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from waylore._core.display import as_duration
from waylore.tasks.cards import CardPart, Comparison, TripDetails, TripList

_LISTED = 200
_TITLE = "Pace, for the route that was driven"


def delays(table: pl.DataFrame) -> TripList:
    """The trips that overran their expected range, by the time lost."""
    late = table.filter(pl.col("duration_s") > pl.col("expected_s_p90"))
    late = late.sort(pl.col("expected_s") - pl.col("duration_s"), "row")
    note = "No timed trip took longer than its expected range."
    if len(late):
        note = (
            "Trips that took longer than is usual for the route that they drove, the most "
            "time lost first. About one trip in ten is expected to."
        )

    def line(trip: dict[str, Any]) -> str:
        return f"took {as_duration(trip['duration_s'])}, usually {as_duration(trip['expected_s'])}"

    return TripList.of(("delays", "Delays", note), late, _LISTED, line)


def bias_and_coverage(metrics: Mapping[str, float]) -> str:
    """Which way the answers lean, and how often their ranges hold."""
    bias_s = round(metrics["median_error_s"])
    lean = f"{abs(bias_s):,} s too {'long' if bias_s > 0 else 'short'}"
    text = f"The typical answer is {lean if bias_s else 'neither too long nor too short'}"
    if (inside := metrics.get("inside_p10_p90_pct")) is not None:
        text += f", and {inside:.0f}% of trips fell in the range meant to hold 80%"
    return text + "."


def add_times(details: TripDetails, basis: Mapping[int, str] | None) -> None:
    """`basis` says for each trip whether the model had seen it."""
    unfitted = "No model could be fitted: this is from speed limits and general rules."
    for row, trip in details.trips():
        details.parts[row].append(_time_part(trip, unfitted if basis is None else basis[row]))


def _time_part(trip: dict[str, Any], basis: str) -> CardPart:
    actual, expected = trip["duration_s"], trip["expected_s"]
    low, high = trip["expected_s_p10"], trip["expected_s_p90"]
    if expected is None:
        why = "has no departure time" if trip["departure"] is None else "has gaps in its route"
        return CardPart(_TITLE, note=f"No time is expected, since the trip {why}.")
    usual = None if low is None or high is None else (round(low), round(high))
    facts = [("8 in 10 take", " to ".join(map(as_duration, usual)))] if usual else []
    if actual is None:
        return CardPart(_TITLE, facts=[("Usual time", as_duration(expected)), *facts], note=basis)
    took, usually = ((round(seconds), as_duration(seconds)) for seconds in (actual, expected))
    comparison = Comparison("Time", took, "Usual", usually, usual)
    return CardPart(_TITLE, comparisons=[comparison], facts=facts, note=basis)
