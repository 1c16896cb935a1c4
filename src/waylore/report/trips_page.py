"""The page that `analyze` writes: its tiles and findings, and the traffic on its map."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore._core.display import as_distance, as_duration, counted
from waylore.matching import FIX_STATUSES, MatchedTrips
from waylore.report.base_map import BaseMap
from waylore.report.charts import Chart, by_hour
from waylore.report.page import Finding, Tile, percent, render_with_map
from waylore.report.scores import ScoreSection
from waylore.report.trip_cards import MAX_DRAWN_FIXES, ListedTrips, trips_data
from waylore.tasks import Task
from waylore.trips import Trips
from waylore.trips.clock import as_datetimes, local_time

_MIN_TRIPS = 10
"""No hour, and no road, is described from fewer."""
_MIN_STANDARD_ERRORS = 4
"""Between the slowest and fastest hours. The extremes of 24 lie nearly three apart by chance."""
_MAX_NAMED_HOURS = 3
_ALARMING_SHARE = 0.15
"""Of rows dropped, or of trips not wholly matched."""
_CHART_HEIGHT = 150
_MAX_CELLS = 1_200_000
"""A cell is the speed of one segment in one hour."""
_MIN_PASSES = 3
_SMALL_FLEET = 100
"""With fewer trips, most roads have a single pass, so one is enough to show a speed."""


def render_report(
    matched: MatchedTrips,
    table: pl.DataFrame,
    speed_sums: pl.DataFrame,
    listed: ListedTrips,
    sections: Sequence[ScoreSection],
    skipped: dict[Task[Any, Any], str],
) -> str:
    """The report on matched trips, from their tables of results and the scores of each task."""
    trips, routes, hours = matched.trips, matched.routes, HourlyStats.of(matched)
    passes = np.bincount(routes.segment[routes.metres > 0], minlength=len(matched.city))
    volume = passes.reshape(-1, 2).sum(axis=1)
    base = BaseMap.of(matched.city, volume.astype(float))
    on_road = matched.fixes.row >= 0
    in_view = on_road if on_road.any() else ~on_road
    notes = [
        "Counts, speeds and volumes are worked out from every trip.",
        f"{len(listed.details.rows):,} of {counted(len(table), 'trip')} can be opened on "
        f"the map, each with up to {MAX_DRAWN_FIXES:,} fixes. Their tracks, ids and drivers, and "
        "the routes of trips like them, are in this file: mind whom you send it to.",
        *listed.details.notes,
        base.note("the most driven"),
    ]
    data = trips_data(matched, table, listed)
    data["map"] = base.data(trips.lon[in_view], trips.lat[in_view])
    data["traffic"] = _traffic_data(passes, speed_sums, base, notes)
    data["traffic"]["minPasses"] = 1 if len(trips) < _SMALL_FLEET else _MIN_PASSES
    findings = [
        _poor_match(matched),
        hours.finding(),
        *_road_use(matched, volume),
        _anomalies(table),
    ]
    findings += [
        s.finding for s in sections if s.task.report_text.on_first_screen and not s.sampled
    ]
    return render_with_map(
        "trips.html",
        matched.city.credit,
        ["traffic", "trips_page"],
        data,
        title=counted(len(table), "simulated trip" if trips.simulated else "trip"),
        subtitle=_period(trips),
        simulated=trips.simulated,
        tiles=_tiles(matched, table),
        findings=filter(None, findings),
        charts=list(hours.charts()),
        sections=sections,
        skipped=skipped,
        inferred=trips.reading.inferred,
        lists=[
            (one["title"], [(data["trips"][it["trip"]]["id"], it["line"]) for it in one["items"]])
            for one in data["lists"]
        ],
        notes=notes,
    )


def _traffic_data(
    passes: Ints, speed_sums: pl.DataFrame, base: BaseMap, notes: list[str]
) -> dict[str, Any]:
    """The data for traffic.js, from each segment's passes. Adds a note if any is left out."""
    segment, hour = np.divmod(speed_sums["key"].to_numpy(), 24)
    key = 24 * (2 * base.numbers[segment >> 1] + (segment & 1)) + hour
    cells = speed_sums.with_columns(key=key, passes=passes[segment]).filter(key >= 0).sort("key")
    if len(cells) > _MAX_CELLS:
        least = cells["passes"].sort(descending=True)[_MAX_CELLS]
        cells = cells.filter(pl.col("passes") > least)
        notes.append(f"Speeds are shown only for roads driven more than {least:,} times each way.")
    return {
        "passes": passes.reshape(-1, 2)[base.pieces].ravel().tolist(),
        "cellSteps": np.diff(cells["key"].to_numpy(), prepend=0).tolist(),
        "cellPasses": cells["traversals"].to_list(),
        "cellTenthsKmh": (36 * cells["metres"] / cells["seconds"]).round().cast(int).to_list(),
        # Speeds add up by time, not by passes: a trip may cover only a few metres of a road.
        "cellSeconds": [float(f"{seconds:.3g}") for seconds in cells["seconds"]],
    }


def _period(trips: Trips) -> str:
    """The first and last local dates."""
    instants = np.append(trips.departure, trips.at_end(trips.time))
    if np.isnan(instants).all():
        return "The trips have no times"
    ends = as_datetimes(np.array([np.nanmin(instants), np.nanmax(instants)]))
    first, last = ends.dt.convert_time_zone(trips.timezone).dt.strftime("%-d %B %Y")
    days = first if first == last else f"{first} to {last}"
    return f"{days} · hours are those of {trips.timezone}"


def _tiles(matched: MatchedTrips, table: pl.DataFrame) -> Iterator[Tile]:
    """The data, the rows dropped, the matching, and the median trip."""
    trips, routes = matched.trips, matched.routes
    lines = [f"{as_distance(routes.length_m.sum())} on roads"]
    if "driver" in table.columns:
        lines.append(counted(table["driver"].drop_nulls().n_unique(), "driver"))
    if untimed := int(np.sum(~trips.timed & (trips.fix_counts > 0))):
        lines.append(f"{counted(untimed, 'trip')} with no time on each fix")
    yield Tile("In the data", counted(len(trips.lon), "fix"), lines)

    if dropped := sum(trips.reading.dropped.values()):
        read = len(trips.lon) + dropped
        lines = [f"{percent(dropped, read)} of {read:,} read", *_ranked(trips.reading.dropped)]
        alarming = dropped > _ALARMING_SHARE * read
        yield Tile("Dropped on reading", counted(dropped, "row"), lines, alarming)
    else:
        yield Tile("Dropped on reading", "Nothing", ["Every row was kept"])

    counts = np.bincount(matched.fixes.status, minlength=len(FIX_STATUSES)).tolist()
    statuses = table["status"].filter(table["status"] != "matched")
    failures = {
        "Trips": _ranked(dict(statuses.value_counts().rows())),
        "Fixes": _ranked(dict(zip(FIX_STATUSES[1:], counts[1:], strict=True))),
    }
    lines = [f"{kind}: {', '.join(reasons)}" for kind, reasons in failures.items() if reasons]
    if counts[0]:
        gap_m = float(np.nanmedian(matched.fixes.distance_m))
        lines.append(f"Median gap to the road: {as_distance(gap_m)}")
    share = percent(int(matched.whole.sum()), len(trips))
    yield Tile("Trips wholly matched", share, lines, _poor_match(matched) is not None)

    if (routed := routes.counts > 0).any():
        lines = [counted(round(float(np.median(trips.fix_counts[routed]))), "fix")]
        if (timed := routed & trips.timed).any():
            lines.insert(0, as_duration(float(np.median(trips.duration_s[timed]))))
        yield Tile("The median trip", as_distance(float(np.median(routes.length_m[routed]))), lines)


def _ranked(counts: dict[str, int]) -> list[str]:
    """Counts by reason, the commonest first."""
    ranked = sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))
    return [f"{count:,} {reason}" for reason, count in ranked if count]


def _hour_span(hour: int) -> str:
    return f"{hour:02}:00 to {hour + 1:02}:00"


class HourlyStats(NamedTuple):
    """Trips and their speeds, by the local hour of departure."""

    trips: Floats
    speed_kmh: Floats
    """The mean over wholly matched trips; NaN in an hour with few."""
    error_kmh: Floats
    """The standard error of that mean."""

    @classmethod
    def of(cls, matched: MatchedTrips) -> "HourlyStats":
        hour = local_time(matched.trips.departure, matched.trips.timezone).hour
        timed = matched.whole & (matched.duration_s > 0)
        kmh = 3.6 * matched.routes.length_m[timed] / matched.duration_s[timed]
        count, total, squares = (np.bincount(hour[timed].astype(int), kmh**n, 24) for n in range(3))
        count = np.where(count >= _MIN_TRIPS, count, np.nan)
        variance = (squares / count - (total / count) ** 2).clip(0)
        trips = np.bincount(hour[np.isfinite(hour)].astype(int), minlength=24).astype(float)
        return cls(trips, total / count, np.sqrt(variance / (count - 1)))

    def charts(self) -> Iterator[Chart]:
        if self.trips.sum() >= _MIN_TRIPS:
            note = f"Peak: {_hour_span(int(self.trips.argmax()))}."
            yield by_hour("Trips by hour", note, "Trips", self.trips, _CHART_HEIGHT)
        if np.isfinite(self.speed_kmh).sum() > 1:
            note = "Stops included."
            yield by_hour("Mean trip speed", note, "km/h", self.speed_kmh, _CHART_HEIGHT)

    def finding(self) -> Finding | None:
        if np.isfinite(self.speed_kmh).sum() < 2:
            return None
        slow, fast = int(np.nanargmin(self.speed_kmh)), int(np.nanargmax(self.speed_kmh))
        low, high = self.speed_kmh[[slow, fast]]
        if high - low <= _MIN_STANDARD_ERRORS * np.hypot(*self.error_kmh[[slow, fast]]):
            return Finding(
                "No hour is clearly slower than another.",
                f"Mean speeds run from {low:.0f} to {high:.0f} km/h, which chance can explain.",
            )
        detail = f"They average {low:.1f} km/h, against {high:.1f} km/h from {_hour_span(fast)}."
        tied = self.speed_kmh - low <= 2 * np.hypot(self.error_kmh, self.error_kmh[slow])
        others = [f"{hour:02}:00" for hour in np.flatnonzero(tied) if hour != slow]
        if len(others) > _MAX_NAMED_HOURS:
            detail += f" {len(others)} other hours may be just as slow."
        elif others:
            detail += f" It may be just as slow from {' or '.join(others)}."
        return Finding(f"Trips are slowest from {_hour_span(slow)}.", detail)


def _poor_match(matched: MatchedTrips) -> Finding | None:
    poor = int(np.sum(~matched.whole))
    if poor <= _ALARMING_SHARE * len(matched):
        return None
    return Finding(
        f"{poor:,} of {counted(len(matched), 'trip')} did not match wholly.",
        "Look at the worst matches: trips may leave the map, or use ways that the "
        f"{matched.city.profile} profile may not.",
    )


def _road_use(matched: MatchedTrips, volume: Ints) -> Iterator[Finding]:
    """The busiest street, and how concentrated traffic is. `volume` is each piece's passes."""
    if len(matched) < _MIN_TRIPS or not volume.any():
        return
    names, routes = matched.city.pieces["name"], matched.routes
    driven = pl.DataFrame({"name": names, "volume": volume}).filter(volume > 0).drop_nulls()
    driven, trips_on = driven.sort("volume", "name", descending=True), {}
    for name in driven["name"].unique(maintain_order=True).head(5):
        on_street = np.repeat(names.eq_missing(name).to_numpy(), 2)[routes.segment]
        trips_on[name] = int(np.count_nonzero(ragged.sums(on_street, routes.offsets)))
    if trips_on:
        name, count = max(trips_on.items(), key=lambda pair: pair[1])
        detail = f"{counted(count, 'trip')} ({percent(count, len(matched))}) use some part of it."
        yield Finding(f"{name} is one of the busiest streets.", detail)

    busiest = np.argsort(-volume)[: np.count_nonzero(volume)]
    driven_m = np.bincount(routes.segment >> 1, routes.metres)[busiest].cumsum()
    road_m = matched.city.network.length_m[2 * busiest].cumsum()
    half_m = road_m[np.searchsorted(driven_m, driven_m[-1] / 2)]
    yield Finding(
        f"Half of all the distance is covered on {as_distance(half_m)} of road.",
        f"That is {percent(half_m, road_m[-1])} of the {as_distance(road_m[-1])} "
        "that any trip used.",
    )


def _anomalies(table: pl.DataFrame) -> Finding | None:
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
        f"By reason: {', '.join(_ranked(kinds))}. These are leads to check, not verdicts: "
        "in any data some trips stand out from the rest.",
    )
