"""What a source held, as plain values and in words. Neither copies a whole column of fixes."""

from datetime import UTC, datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Floats
from waylore._core.display import Facts, as_distance, as_duration, by_kind, counted
from waylore.plots.axes import sample
from waylore.trips.model import Trips

_SAMPLE_TRIPS = 5_000
_SAMPLE_FIXES = 500_000
_NAMED_MODES = 6


def summarise(trips: Trips) -> dict[str, Any]:
    """What was read, kept, dropped and inferred, ready for JSON."""
    period = _period(trips)
    return {
        "rows_read": trips.reading.rows_read,
        "rows_kept": len(trips.lon),
        "dropped": trips.reading.dropped,
        "trips": len(trips),
        "start": period and period[0].isoformat(),
        "end": period and period[1].isoformat(),
        "bbox": list(trips.box) if len(trips.lon) else None,
        "timezone": trips.timezone,
        "inferred": trips.reading.inferred,
    }


def describe(trips: Trips) -> tuple[str, Facts]:
    """A heading and facts, in readable units."""
    facts = [("period", _period_in_words(trips))]
    if len(trips.lon):
        facts += [("area", str(trips.box)), *_typical(trips)]
    table = trips.table
    if "driver" in table.columns:
        facts.append(("drivers", f"{table['driver'].drop_nulls().n_unique():,}"))
    if "mode" in table.columns and len(modes := table["mode"].drop_nulls().value_counts()):
        modes = modes.sort("count", "mode", descending=[True, False])
        more = f", and {len(modes) - _NAMED_MODES:,} more" if len(modes) > _NAMED_MODES else ""
        facts.append(("modes", by_kind(modes.head(_NAMED_MODES).rows()) + more))
    if dropped := by_kind(trips.reading.dropped.items()):
        facts.append(("dropped", f"{dropped}; of {counted(trips.reading.rows_read, 'row')}"))
    return f"{count_of(trips)}, {counted(len(trips.lon), 'fix')}", facts


def count_of(trips: Trips) -> str:
    """Such as "200 simulated trips"."""
    return counted(len(trips), "simulated trip" if trips.simulated else "trip")


def sampled(trips: Trips) -> Trips:
    """All the trips, or as many at random as can be measured or drawn in a moment."""
    most = min(_SAMPLE_TRIPS, max(len(trips) * _SAMPLE_FIXES // max(len(trips.lon), 1), 1))
    return trips if len(trips) <= most else trips.take(sample(len(trips), most))


def _period(trips: Trips) -> tuple[datetime, datetime] | None:
    instants = np.append(trips.departure, trips.at_end(trips.time))
    instants = instants[np.isfinite(instants)]
    if not len(instants):
        return None
    start, end = (
        datetime.fromtimestamp(0, UTC) + timedelta(seconds=round(float(instant), 3))
        for instant in (instants.min(), instants.max())
    )
    return start, end


def _period_in_words(trips: Trips) -> str:
    if (period := _period(trips)) is None:
        return "no times"
    start, end = (f"{one.astimezone(ZoneInfo(trips.timezone)):%Y-%m-%d %H:%M}" for one in period)
    return f"{start} to {end} ({trips.timezone})"


def _typical(trips: Trips) -> Facts:
    some = sampled(trips)
    moving, step_s = some.fix_counts > 1, np.diff(some.time)
    owner = ragged.owners(some.offsets)
    measures = (
        (ragged.sums(some.step_m(), some.offsets)[moving], as_distance, "{}"),
        (some.duration_s[moving], as_duration, "{}"),
        (step_s[owner[1:] == owner[:-1]], as_duration, "a fix every {}"),
    )
    found = [
        form.format(unit(median))
        for values, unit, form in measures
        if (median := _median(values)) is not None
    ]
    basis = "" if some is trips else f" (of a random {counted(len(some), 'trip')})"
    return [("median", ", ".join(found) + basis)] if found else []


def _median(values: Floats) -> float | None:
    known = values[np.isfinite(values)]
    return float(np.median(known)) if len(known) else None
