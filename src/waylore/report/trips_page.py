"""The page that `analyze` writes: its tiles and findings, and the traffic on its map."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore._core.display import as_distance, as_duration, counted, percent
from waylore.matching import FIX_STATUSES, MatchedTrips
from waylore.report.base_map import BaseMap
from waylore.report.charts import Chart, by_hour
from waylore.report.page import Tile, render_with_map
from waylore.report.scores import ScoreSection
from waylore.report.trip_cards import FEATURED, MAX_DRAWN_FIXES, ListedTrips, trips_data
from waylore.tasks import Task
from waylore.tasks.cards import Finding
from waylore.trips import Trips
from waylore.trips.clock import as_datetimes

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
    speeds: pl.DataFrame,
    listed: ListedTrips,
    sections: Sequence[ScoreSection],
    skipped: dict[Task[Any, Any], str],
) -> str:
    """The report on matched trips, from their speeds by hour, lists and scores."""
    trips, routes, hours = matched.trips, matched.routes, HourlyStats.of(matched)
    table = listed.details.table
    passes = np.bincount(routes.segment[routes.metres > 0], minlength=len(matched.city))
    volume = passes.reshape(-1, 2).sum(axis=1)
    base = BaseMap.of(matched.city, volume.astype(float))
    on_road = matched.fixes.row >= 0
    in_view = on_road if on_road.any() else ~on_road
    notes = [*_contents(listed), *listed.details.notes, base.note("the most driven")]
    data = trips_data(matched, listed)
    data["map"] = base.data(trips.lon[in_view], trips.lat[in_view])
    data["traffic"] = _traffic_data(passes, speeds, base, notes)
    data["traffic"]["minPasses"] = 1 if len(trips) < _SMALL_FLEET else _MIN_PASSES
    listings = [one.finding for one in listed.lists]
    findings = [
        _poor_match(matched, table),
        *listings[:1],
        listed.rates and listed.rates.finding,
        *listings[1:],
        hours.finding(),
        _road_use(matched, volume),
        *(section.summary for section in sections),
    ]
    return render_with_map(
        "trips.html",
        matched.city.credit,
        ["traffic", "trips", "trip_lists", "trips_page"],
        data,
        title=counted(len(table), "simulated trip" if trips.simulated else "trip"),
        subtitle=_period(trips),
        simulated=trips.simulated,
        tiles=_tiles(matched, table),
        findings=filter(None, findings),
        charts=list(hours.charts()),
        sections=sections,
        skipped=skipped,
        inferred=trips.reading.inferred | {"matching": _matching(matched)},
        lists=[
            (one.title, list(zip(trips.ids[one.rows[:FEATURED]], one.lines, strict=False)))
            for one in listed.lists
        ],
        notes=notes,
    )


def _contents(listed: ListedTrips) -> Iterator[str]:
    """Which trips are in the file."""
    total, drawn, indexed = len(listed.details.table), len(listed.details.rows), listed.indexed
    yield "Counts, speeds, volumes and rates are worked out from every trip."
    some = "all" if len(indexed) == total else f"{len(indexed):,} of"
    yield (
        f"This file holds the id, driver, departure and length of {some} {counted(total, 'trip')}, "
        f"and the tracks of {drawn:,}, each with up to {MAX_DRAWN_FIXES:,} positions: mind whom "
        "you send it to."
    )
    if drawn < np.count_nonzero(listed.details.data.trips.fix_counts):
        yield f"To see any other trip, run this in the folder of results: `{listed.command}ID`"
    yield f"Destinations and similar trips are given for the first {FEATURED} trips of each list."


def _traffic_data(
    passes: Ints, speeds: pl.DataFrame, base: BaseMap, notes: list[str]
) -> dict[str, Any]:
    """The data for traffic.js, from each segment's passes. Adds a note if any is left out."""
    segment = speeds["segment"].to_numpy().astype(np.int64)
    key = 24 * (2 * base.numbers[segment >> 1] + (segment & 1)) + speeds["hour"].to_numpy()
    cells = speeds.with_columns(key=key, passes=passes[segment]).filter(key >= 0).sort("key")
    if len(cells) > _MAX_CELLS:
        least = cells["passes"].sort(descending=True)[_MAX_CELLS]
        cells = cells.filter(pl.col("passes") > least)
        notes.append(f"Speeds are shown only for roads driven more than {least:,} times each way.")
    free_flow_kmh = np.zeros(len(passes), int)
    free_flow_kmh[segment] = speeds["free_flow_kmh"].round().to_numpy()
    length_m = base.city.network.length_m
    driven = passes.reshape(-1, 2)[base.pieces].any(axis=1)
    covered = cells["metres"] / cells["traversals"] / length_m[cells["segment"].to_numpy()]
    tenths_kmh = 36 * cells["metres"] / cells["seconds"]
    return {
        "passes": passes.reshape(-1, 2)[base.pieces].ravel().tolist(),
        "freeFlowKmh": free_flow_kmh.reshape(-1, 2)[base.pieces].ravel().tolist(),
        "lengthM": (driven * np.rint(length_m[2 * base.pieces]).clip(1)).astype(int).tolist(),
        "cellSteps": np.diff(cells["key"].to_numpy(), prepend=0).tolist(),
        "cellPasses": cells["traversals"].to_list(),
        "cellTenthsKmh": tenths_kmh.round().clip(1).cast(int).to_list(),
        # Speeds add up by time, which follows from this; and this is nearly always 100.
        "cellCoveredPct": (100 * covered).round().clip(1).cast(int).to_list(),
    }


def _period(trips: Trips) -> str:
    """The first and last local dates."""
    instants = np.append(trips.departure, trips.at_end(trips.time))
    if np.isnan(instants).all():
        return "The trips have no times"
    ends = as_datetimes(np.array([np.nanmin(instants), np.nanmax(instants)]))
    first, last = ends.dt.convert_time_zone(trips.timezone).dt.strftime("%-d %B %Y")
    days = first if first == last else f"{first} to {last}"
    zone = trips.timezone if trips.zones is None else "each trip's own time zone"
    return f"{days} · hours are those of {zone}"


def _tiles(matched: MatchedTrips, table: pl.DataFrame) -> Iterator[Tile]:
    """The distance, the median trip, how many trips the map holds, and the rows dropped."""
    trips, distance_m = matched.trips, table["distance_m"].to_numpy()
    lines = [f"from {counted(len(trips.lon), 'GPS position')}"]
    if "driver" in table.columns:
        lines.insert(0, f"by {counted(table['driver'].drop_nulls().n_unique(), 'driver')}")
    if untimed := int(np.sum(~trips.timed & (trips.fix_counts > 0))):
        lines.append(f"{counted(untimed, 'trip')} without times")
    yield Tile("Distance covered", as_distance(distance_m.sum()), lines)

    if (moved := distance_m > 0).any():
        lines = ["Half of the trips are shorter"]
        if (timed := moved & trips.timed).any():
            lines.insert(0, f"in {as_duration(float(np.median(trips.duration_s[timed])))}")
        yield Tile("A typical trip", as_distance(float(np.median(distance_m[moved]))), lines)

    whole, left = int(matched.whole.sum()), int(table["left_map"].sum())
    lines = [
        f"{left:,} left the map ({percent(left, len(trips))})" if left else "No trip left the map"
    ]
    if others := len(trips) - whole - left:
        lines.append(f"{others:,} had other gaps ({percent(others, len(trips))})")
    alarming = _poor_match(matched, table) is not None
    yield Tile("Trips traced end to end", percent(whole, len(trips)), lines, alarming)

    if dropped := sum(trips.reading.dropped.values()):
        read = len(trips.lon) + dropped
        lines = [f"{percent(dropped, read)} of {read:,} read", *_ranked(trips.reading.dropped)]
        yield Tile(
            "Input left out", counted(dropped, "row"), lines, dropped > _ALARMING_SHARE * read
        )
    else:
        yield Tile("Input left out", "Nothing", ["Every row was used"])


def _matching(matched: MatchedTrips) -> str:
    """How the fixes matched, in a sentence."""
    counts = np.bincount(matched.fixes.status, minlength=len(FIX_STATUSES)).tolist()
    text = f"Positions: {', '.join(_ranked(dict(zip(FIX_STATUSES, counts, strict=True))))}."
    if counts[0]:
        gap_m = float(np.nanmedian(matched.fixes.distance_m))
        text += f" Half lie within {as_distance(gap_m)} of their road."
    return text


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
    timed: Floats
    """The number of trips in that mean."""

    @classmethod
    def of(cls, matched: MatchedTrips) -> "HourlyStats":
        hour = matched.trips.local_time(matched.trips.departure).hour
        timed = matched.whole & (matched.duration_s > 0)
        kmh = 3.6 * matched.routes.length_m[timed] / matched.duration_s[timed]
        count, total, squares = (np.bincount(hour[timed].astype(int), kmh**n, 24) for n in range(3))
        count = np.where(count >= _MIN_TRIPS, count, np.nan)
        variance = (squares / count - (total / count) ** 2).clip(0)
        trips = np.bincount(hour[np.isfinite(hour)].astype(int), minlength=24).astype(float)
        return cls(trips, total / count, np.sqrt(variance / (count - 1)), count.astype(float))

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
        # By the ends of their intervals, or an hour with a dozen trips would be named by chance.
        slow = int(np.nanargmin(self.speed_kmh + 2 * self.error_kmh))
        fast = int(np.nanargmax(self.speed_kmh - 2 * self.error_kmh))
        low, high = self.speed_kmh[[slow, fast]]
        if high - low <= _MIN_STANDARD_ERRORS * np.hypot(*self.error_kmh[[slow, fast]]):
            low, high = np.nanmin(self.speed_kmh), np.nanmax(self.speed_kmh)
            return Finding(
                "No hour is clearly slower than another.",
                f"Over {np.nansum(self.timed):,.0f} trips, mean speeds by hour run from {low:.0f} "
                f"to {high:.0f} km/h, which chance can explain.",
            )
        detail = (
            f"The {self.timed[slow]:,.0f} trips then average {low:.1f} km/h, against {high:.1f} "
            f"km/h for the {self.timed[fast]:,.0f} from {_hour_span(fast)}."
        )
        tied = self.speed_kmh - low <= 2 * np.hypot(self.error_kmh, self.error_kmh[slow])
        others = [f"{hour:02}:00" for hour in np.flatnonzero(tied) if hour != slow]
        if len(others) > _MAX_NAMED_HOURS:
            detail += f" {len(others)} other hours may be just as slow."
        elif others:
            detail += f" It may be just as slow from {' or '.join(others)}."
        return Finding(f"Trips are slowest from {_hour_span(slow)}.", detail, f"speeds&hour={slow}")


def _poor_match(matched: MatchedTrips, table: pl.DataFrame) -> Finding | None:
    poor, left = int(np.sum(~matched.whole)), int(table["left_map"].sum())
    if poor <= _ALARMING_SHARE * len(matched):
        return None
    detail = f"They may use ways that the map lacks, or bars to the {matched.city.profile} profile."
    if 2 * left >= poor:
        detail = f"{left:,} of them left the map: a map of a wider area would hold them."
    claim = (
        f"{poor:,} of {counted(len(matched), 'trip')} could not be traced on roads from end to end."
    )
    return Finding(claim, detail, "matches")


def _road_use(matched: MatchedTrips, volume: Ints) -> Finding | None:
    """How concentrated traffic is, and the busiest street. `volume` is each piece's passes."""
    if len(matched) < _MIN_TRIPS or not volume.any():
        return None
    names, routes = matched.city.pieces["name"], matched.routes
    busiest = np.argsort(-volume)[: np.count_nonzero(volume)]
    driven_m = np.bincount(routes.segment >> 1, routes.metres)[busiest].cumsum()
    road_m = matched.city.network.length_m[2 * busiest].cumsum()
    half_m = road_m[np.searchsorted(driven_m, driven_m[-1] / 2)]
    detail = (
        f"That is {percent(half_m, road_m[-1])} of the {as_distance(road_m[-1])} that "
        f"{counted(int(np.count_nonzero(routes.counts)), 'trip')} used."
    )
    trips_on = {}
    for name in names[busiest].drop_nulls().unique(maintain_order=True).head(5):
        on_street = np.repeat(names.eq_missing(name).to_numpy(), 2)[routes.segment]
        trips_on[name] = int(np.count_nonzero(ragged.sums(on_street, routes.offsets)))
    if trips_on:
        name, count = max(trips_on.items(), key=lambda pair: pair[1])
        detail += f" {count:,} of them took {name}."
    claim = f"Half of all the distance is covered on {as_distance(half_m)} of road."
    return Finding(claim, detail, "volume")
