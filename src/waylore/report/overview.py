"""The first screen: what the data holds, what was dropped, how it matched, and what stands out."""

from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core.arrays import Floats
from waylore._core.display import as_distance, as_duration, counted
from waylore.matching import FIX_STATUSES, MatchedTrips
from waylore.report.charts import Chart, by_hour
from waylore.report.traffic import busiest_street, passes
from waylore.report.wording import Finding, Tile, hour_span, percent, tally
from waylore.trips import Trips
from waylore.trips.clock import as_datetimes, local_time

_FEWEST_IN_AN_HOUR = 10
_CLEAR_ERRORS = 4
"""Standard errors between two hours. The extremes of 24 lie nearly three apart by chance."""
_NAMED_HOURS = 3
_POOR_SHARE = 0.85
_CHART_HEIGHT = 150


def period(trips: Trips) -> str:
    """From the first instant to the last, on the place's clock."""
    instants = np.append(trips.departure, trips.at_end(trips.time))
    if np.isnan(instants).all():
        return "The trips have no times"
    ends = as_datetimes(np.array([np.nanmin(instants), np.nanmax(instants)]))
    first, last = ends.dt.convert_time_zone(trips.timezone).dt.strftime("%-d %B %Y")
    days = first if first == last else f"{first} to {last}"
    return f"{days} · hours are those of {trips.timezone}"


def tiles(matched: MatchedTrips, table: pl.DataFrame) -> list[Tile]:
    """The data, the rows dropped, the matching, and a usual trip."""
    trips, dropped = matched.trips, sum(matched.trips.reading.dropped.values())
    read = len(trips.lon) + dropped
    held = [f"{as_distance(matched.routes.length_m.sum())} on roads"]
    if "driver" in table.columns:
        held.append(counted(table["driver"].drop_nulls().n_unique(), "driver"))
    if untimed := int(np.sum(~trips.timed & (trips.fix_counts > 0))):
        held.append(f"{counted(untimed, 'trip')} with no time on each fix")
    whole, statuses = int(matched.whole.sum()), dict(table["status"].value_counts().rows())
    statuses.pop("matched", None)
    counts = np.bincount(matched.fixes.status, minlength=len(FIX_STATUSES)).tolist()
    stray = dict(zip(FIX_STATUSES[1:], counts[1:], strict=True))
    fit = [
        f"{kind}: {', '.join(rest)}"
        for kind, rest in (("Trips", tally(statuses)), ("Fixes", tally(stray)))
        if rest
    ]
    if counts[0]:
        off_m = float(np.nanmedian(matched.fixes.distance_m))
        fit.append(f"Median gap to the road: {as_distance(off_m)}")
    return [
        Tile("In the data", counted(len(trips.lon), "fix"), held),
        Tile(
            "Dropped on reading",
            counted(dropped, "row") if dropped else "Nothing",
            [f"{percent(dropped, read)} of {read:,} read", *tally(trips.reading.dropped)]
            if dropped
            else ["Every row was kept"],
            alarming=dropped > (1 - _POOR_SHARE) * read,
        ),
        Tile(
            "Trips wholly matched",
            percent(whole, len(trips)),
            fit,
            whole < _POOR_SHARE * len(trips),
        ),
        *_usual_trip(matched),
    ]


def _usual_trip(matched: MatchedTrips) -> list[Tile]:
    trips, routed = matched.trips, matched.routes.counts > 0
    if not routed.any():
        return []
    lines = [counted(round(float(np.median(trips.fix_counts[routed]))), "fix")]
    if (timed := routed & trips.timed).any():
        lines.insert(0, as_duration(float(np.median(trips.duration_s[timed]))))
    return [
        Tile(
            "The median trip", as_distance(float(np.median(matched.routes.length_m[routed]))), lines
        )
    ]


class Hours(NamedTuple):
    """By the local hour of departure."""

    trips: Floats
    speed_kmh: Floats
    """The mean over wholly matched trips; NaN in an hour with few."""
    error_kmh: Floats

    @classmethod
    def of(cls, matched: MatchedTrips) -> "Hours":
        hour = local_time(matched.trips.departure, matched.trips.timezone).hour
        timed = matched.whole & (matched.duration_s > 0)
        kmh = 3.6 * matched.routes.length_m[timed] / matched.duration_s[timed]
        count, total, squares = (np.bincount(hour[timed].astype(int), kmh**n, 24) for n in range(3))
        count = np.where(count >= _FEWEST_IN_AN_HOUR, count, np.nan)
        variance = (squares / count - (total / count) ** 2).clip(0)
        trips = np.bincount(hour[np.isfinite(hour)].astype(int), minlength=24).astype(float)
        return cls(trips, total / count, np.sqrt(variance / (count - 1)))

    def charts(self) -> list[Chart]:
        charts = []
        if self.trips.sum() >= _FEWEST_IN_AN_HOUR:
            note = f"Peak: {hour_span(int(self.trips.argmax()))}."
            charts.append(by_hour("Trips by hour", note, "Trips", self.trips, _CHART_HEIGHT))
        if np.isfinite(self.speed_kmh).sum() > 1:
            note = "Stops included."
            charts.append(by_hour("Mean trip speed", note, "km/h", self.speed_kmh, _CHART_HEIGHT))
        return charts

    def finding(self) -> Finding | None:
        if np.isfinite(self.speed_kmh).sum() < 2:
            return None
        slow, fast = int(np.nanargmin(self.speed_kmh)), int(np.nanargmax(self.speed_kmh))
        low, high = self.speed_kmh[[slow, fast]]
        if high - low <= _CLEAR_ERRORS * np.hypot(*self.error_kmh[[slow, fast]]):
            return Finding(
                "No hour is clearly slower than another.",
                f"Mean speeds run from {low:.0f} to {high:.0f} km/h, which chance can explain.",
            )
        return Finding(
            f"Trips are slowest from {hour_span(slow)}.",
            f"They average {low:.1f} km/h, against {high:.1f} km/h from {hour_span(fast)}."
            + self._as_slow(slow),
        )

    def _as_slow(self, slow: int) -> str:
        """The hours that chance alone may have put behind the slowest."""
        doubt_kmh = 2 * np.hypot(self.error_kmh, self.error_kmh[slow])
        close = np.flatnonzero(self.speed_kmh - self.speed_kmh[slow] <= doubt_kmh)
        others = [f"{hour:02}:00" for hour in close if hour != slow]
        if len(others) > _NAMED_HOURS:
            return f" {len(others)} other hours may be just as slow."
        return f" It may be just as slow from {' or '.join(others)}." if others else ""


def data_findings(matched: MatchedTrips, table: pl.DataFrame, hours: Hours) -> list[Finding]:
    """What the trips themselves show."""
    found = [
        _poor_match(matched),
        hours.finding(),
        _busiest(matched),
        _concentration(matched),
        _odd(table),
    ]
    return [finding for finding in found if finding]


def _poor_match(matched: MatchedTrips) -> Finding | None:
    poor = int(np.sum(~matched.whole))
    if poor <= (1 - _POOR_SHARE) * len(matched):
        return None
    return Finding(
        f"{poor:,} of {counted(len(matched), 'trip')} did not match wholly.",
        "Look at the worst matches: trips may leave the map, or use ways that the "
        f"{matched.city.profile} profile may not.",
    )


def _busiest(matched: MatchedTrips) -> Finding | None:
    if len(matched) < _FEWEST_IN_AN_HOUR or (street := busiest_street(matched)) is None:
        return None
    name, trips = street
    return Finding(
        f"{name} is one of the busiest streets.",
        f"{counted(trips, 'trip')} ({percent(trips, len(matched))}) use some part of it.",
    )


def _concentration(matched: MatchedTrips) -> Finding | None:
    counts = passes(matched).reshape(-1, 2).sum(axis=1)
    if len(matched) < _FEWEST_IN_AN_HOUR or not counts.any():
        return None
    busiest = np.argsort(-counts)[: np.count_nonzero(counts)]
    driven_m = np.bincount(matched.routes.segment >> 1, matched.routes.metres)[busiest].cumsum()
    road_m = matched.city.network.length_m[2 * busiest].cumsum()
    half_m = road_m[np.searchsorted(driven_m, driven_m[-1] / 2)]
    return Finding(
        f"Half of all the distance is covered on {as_distance(half_m)} of road.",
        f"That is {percent(half_m, road_m[-1])} of the {as_distance(road_m[-1])} "
        "that any trip used.",
    )


def _odd(table: pl.DataFrame) -> Finding | None:
    reasons = table["anomaly_reason"].drop_nulls()
    if not len(reasons):
        return None
    odd = reasons.filter(reasons != "ordinary")
    if not len(odd):
        return Finding("No trip looks odd.", f"{counted(len(reasons), 'trip')} examined.")
    kinds = dict(odd.str.split(":").list.first().value_counts().rows())
    return Finding(
        f"{counted(len(odd), 'trip')} ({percent(len(odd), len(reasons))}) "
        f"{'looks' if len(odd) == 1 else 'look'} odd.",
        f"By reason: {', '.join(tally(kinds))}. These are leads to check, not verdicts: "
        "in any data some trips stand out from the rest.",
    )
