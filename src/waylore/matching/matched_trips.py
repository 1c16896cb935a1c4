"""`MatchedTrips`: the result of matching, with its tables, summary and plot."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.display import Facts, Summarised, as_distance, by_kind, counted
from waylore._core.geometry import Box
from waylore._io import spill
from waylore.city import City
from waylore.city.model import draw_roads, piece_lines
from waylore.city.routes import Routes, locate, route_points, route_wkb
from waylore.matching.costs import COSTS
from waylore.matching.lengths import NOISE_M, PlacedFixes, TripLengths, measure_trips
from waylore.matching.preprocessing import FIX_STATUSES, MATCHED, OUTLIER
from waylore.plots.axes import BLUE, MOST_LINES, RED, Lines, MapPlot, padded, sample
from waylore.trips import Trips
from waylore.trips.clock import as_datetimes
from waylore.trips.model import FEW_TRIPS, as_positions, count_of, mark_ends, title_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_WHOLE_SHARE = 0.95
_BATCH_FIXES = 250_000

_FIX_STYLES: dict[str, dict[str, Any]] = {
    "matched": {"color": "black", "s": 8},
    "outlier": {"color": RED, "marker": "x", "linewidths": 1.2, "s": 30},
    "off-road": {"color": "#e69f00", "marker": "^", "s": 26},
}


class MatchedFixes(NamedTuple):
    """Each fix's position on its route. An unmatched fix has row -1 and NaN for the rest."""

    status: Ints
    """An index into FIX_STATUSES."""
    row: Ints
    """Counted from the first row of its own trip's route."""
    offset_m: Floats
    """From the start of its segment."""
    distance_m: Floats
    """From the fix to its matched position."""
    along_m: Floats
    """From the start of the route."""


@dataclass(frozen=True, repr=False, eq=False)
class MatchedTrips(Summarised):
    """Trips, their routes on a city, and when each row of a route was entered and left."""

    trips: Trips
    city: City
    fixes: MatchedFixes
    routes: Routes
    enter: Floats
    exit: Floats
    traversal_confidence: Floats
    """The chance that each row of the routes was driven."""

    def __len__(self) -> int:
        return len(self.trips)

    @cached_property
    def fix_rows(self) -> Ints:
        """Each fix's row among all of `routes`; -1 if it is not matched."""
        first = np.repeat(self.routes.offsets[:-1], self.trips.fix_counts)
        return np.where(self.fixes.row >= 0, first + self.fixes.row, -1)

    @property
    def fix_segments(self) -> Ints:
        """Each fix's segment; -1 if it is not matched."""
        return np.asarray(np.append(self.routes.segment, -1)[self.fix_rows])

    @cached_property
    def _lengths(self) -> TripLengths:
        trips, fixes = self.trips, self.fixes
        part = np.append(self.routes.part, np.int32(-1))[self.fix_rows]
        placed = PlacedFixes(
            trips.offsets, trips.lon, trips.lat, trips.time, fixes.status, part, fixes.along_m
        )
        return measure_trips(placed, self.routes.counts > 0, COSTS[self.city.profile].top_speed_mps)

    @property
    def matched_share(self) -> Floats:
        """How much of each trip's length its route accounts for, from 0 to 1."""
        return self._lengths.matched_share

    @property
    def distance_m(self) -> Floats:
        """Each trip's whole distance: its route, and straight lines where it is off the map."""
        return self.routes.length_m + self._lengths.off_map_m

    @cached_property
    def duration_s(self) -> Floats:
        """The time on each route, without unmatched first and last fixes; NaN if untimed."""
        return ragged.sums(self.exit - self.enter, self.routes.offsets)

    @property
    def whole(self) -> Bools:
        """Which trips have one unbroken route that accounts for nearly all of them."""
        return np.asarray((self.routes.parts == 1) & (self.matched_share >= _WHOLE_SHARE))

    @cached_property
    def quality(self) -> Floats:
        """From 0 to 1: the share matched at a possible speed, times the fixes' closeness."""
        closeness = 1 / (1 + (self.fixes.distance_m / NOISE_M) ** 2)
        closeness = np.where(self.fixes.status == MATCHED, closeness, 0)
        counted = ragged.sums(self.fixes.status <= OUTLIER, self.trips.offsets)
        mean = ragged.sums(closeness, self.trips.offsets) / np.maximum(counted, 1)
        return np.asarray(self._lengths.plausible_share * mean)

    @cached_property
    def confidence(self) -> Floats:
        """The expected share of each route that is right; 0 where there is no route."""
        offsets, metres = self.routes.offsets, self.routes.metres + 1e-3  # a route may be a point
        right_m = ragged.sums(self.traversal_confidence * metres, offsets)
        return np.asarray(right_m / np.maximum(ragged.sums(metres, offsets), 1e-9))

    def fix_table(self) -> pl.DataFrame:
        """A row for each fix: its status, its segment and where on it."""
        trips, fixes, segment = self.trips, self.fixes, self.fix_segments
        lon, lat = locate(self.city, segment, fixes.offset_m)
        known = pl.Series(segment).set(pl.Series(segment < 0), None)
        return pl.DataFrame(
            {
                **_trip_columns(trips, ragged.owners(trips.offsets)),
                "time": as_datetimes(trips.time),
                "lon": trips.lon,
                "lat": trips.lat,
                "status": pl.Series(FIX_STATUSES).gather(fixes.status),
                "segment_id": pl.Series(self.city.network.segment_id).gather(known),
                "way_id": pl.Series(self.city.way_ids).gather(known),
                "offset_m": _nullable(fixes.offset_m),
                "distance_m": _nullable(fixes.distance_m),
                "matched_lon": _nullable(lon),
                "matched_lat": _nullable(lat),
            }
        )

    def traversal_table(self) -> pl.DataFrame:
        """A row for each segment of each route, with when it was entered and left."""
        routes = self.routes
        return pl.DataFrame(
            {
                **_trip_columns(self.trips, ragged.owners(routes.offsets)),
                "part": routes.part,
                "segment_id": self.city.network.segment_id[routes.segment],
                "way_id": self.city.way_ids[routes.segment],
                "enter": as_datetimes(self.enter),
                "exit": as_datetimes(self.exit),
                "length_m": routes.metres,
                "confidence": self.traversal_confidence,
            }
        )

    def route_table(self) -> pl.DataFrame:
        """A row for each trip: how well it matched, and its route as WKB."""
        distance_m = pl.Series("distance_m", self.distance_m)
        return summary_frame(self).with_columns(distance_m, route_wkb(self.city, self.routes))

    def speed_table(self) -> pl.DataFrame:
        """The observed speed on each segment in each local hour: `waylore.speeds` as it comes."""
        from waylore.mobility.speeds import speed_table

        return speed_table(self)

    def take(self, trips: Sequence[int] | Ints | pl.Series) -> "MatchedTrips":
        """The trips at these positions, in this order."""
        trips = as_positions(self.trips, trips)
        _, fixes = ragged.take(self.trips.offsets, trips)
        _, rows = ragged.take(self.routes.offsets, trips)
        return MatchedTrips(
            self.trips.take(trips),
            self.city,
            MatchedFixes._make(column[fixes] for column in self.fixes),
            self.routes.take(trips),
            self.enter[rows],
            self.exit[rows],
            self.traversal_confidence[rows],
        )

    def plot(self, ax: "Axes | None" = None, *, trip: object = None, **style: Any) -> "Axes":
        """Draw the traffic on each road, or a few routes beside their fixes; return the axes.

        `trip` is an id, or a list of them. `style` is matplotlib's, such as `color` or `cmap`.
        """
        shown = self if trip is None else self.take(self.trips.find(trip))
        chart, few = MapPlot(ax), len(shown) <= FEW_TRIPS
        box = _draw_routes(chart, shown, style) if few else _draw_traffic(chart, shown, style)
        if chart.first and few and box is not None:
            draw_roads(chart, self.city, padded(box), {})
        if lost := int((shown.routes.counts == 0).sum()):
            chart.note(f"{counted(lost, 'trip')} without a route")
        chart.credit(self.city.credit)
        return chart.finish(title_of(shown.trips), box)

    def _summary(self) -> tuple[str, Facts]:
        return self._description

    @cached_property
    def _description(self) -> tuple[str, Facts]:
        """The summary, counted in batches, since a copy of the fixes may not fit in memory."""
        whole, routed, length_m, statuses = 0, 0, 0.0, np.zeros(len(FIX_STATUSES), np.int64)
        for first, last in spill.releasing(ragged.batches(self.trips.offsets, _BATCH_FIXES)):
            part = self.take(np.arange(first, last))
            whole += int(part.whole.sum())
            routed += int(np.count_nonzero(part.routes.counts))
            length_m += part.routes.length_m.sum()
            statuses += np.bincount(part.fixes.status, minlength=len(statuses))
        trips = {"matched": whole, "partly matched": routed - whole}
        facts = [
            ("trips", by_kind([*trips.items(), ("not matched", len(self) - routed)]) or "none"),
            ("fixes", by_kind(zip(FIX_STATUSES, statuses, strict=True)) or "none"),
        ]
        some = sample(fixes := len(self.trips.lon), _BATCH_FIXES)
        away_m = self.fixes.distance_m[some][self.fixes.status[some] == MATCHED]
        if len(away_m):
            median, most = map(as_distance, np.quantile(away_m, [0.5, 0.95]))
            basis = f" (of a random {counted(len(some), 'fix')})" if len(some) < fixes else ""
            facts.append(("fix to road", f"median {median}, 95% within {most}{basis}"))
        return f"{count_of(self.trips)} on {as_distance(length_m)} of route", facts


def summary_frame(matched: MatchedTrips) -> pl.DataFrame:
    """A row for each trip with how well it matched: `route_table` without the geometry."""
    trips, routes = matched.trips, matched.routes
    cases = [trips.fix_counts == 0, routes.counts == 0, ~matched.whole]
    statuses = pl.Series(["no fixes", "not matched", "partly matched", "matched"])
    return pl.DataFrame(
        {
            **_trip_columns(trips, np.arange(len(trips))),
            "status": statuses.gather(np.select(cases, [0, 1, 2], 3)),
            "parts": routes.parts,
            "length_m": routes.length_m,
            "matched_share": matched.matched_share,
            "quality": matched.quality,
            "confidence": matched.confidence,
        }
    )


def _trip_columns(trips: Trips, rows: Ints) -> dict[str, pl.Series]:
    labels = {"trip_id": trips.ids.gather(rows)}
    if trips.simulated:
        labels["simulated"] = pl.repeat(True, len(rows), eager=True)
    return labels


def _nullable(values: Floats) -> pl.Series:
    return pl.Series(np.ascontiguousarray(values), nan_to_null=True)


def _draw_routes(chart: MapPlot, matched: MatchedTrips, style: dict[str, Any]) -> Box | None:
    trips, (points, offsets) = matched.trips, route_points(matched.city, matched.routes)
    route = Lines(points[:, 0], points[:, 1], offsets)
    chart.legend({"route": chart.lines(route, style, color=BLUE, linewidth=2.5, zorder=3)})
    for status, name in enumerate(FIX_STATUSES):
        if (fixes := matched.fixes.status == status).any():
            dots = chart.points(trips.lon[fixes], trips.lat[fixes], {}, **_FIX_STYLES[name])
            chart.legend({f"{name} fix": dots})
    mark_ends(chart, trips)
    return chart.view(np.append(trips.lon, route.lon), np.append(trips.lat, route.lat))


def _draw_traffic(chart: MapPlot, matched: MatchedTrips, style: dict[str, Any]) -> Box | None:
    """Draw the traversals per piece. No trips are sampled: the work grows with the roads."""
    from matplotlib.colors import LogNorm

    counts = spill.bincount(matched.routes.segment, len(matched.city)).reshape(-1, 2).sum(axis=1)
    if not (used := int(np.count_nonzero(counts))):
        return None
    if used > MOST_LINES:
        chart.note(f"the {MOST_LINES:,} busiest of {used:,} pieces of road")
    pieces = np.argsort(counts, kind="stable")[-min(used, MOST_LINES) :]
    lines, counts = piece_lines(matched.city, pieces), counts[pieces]
    defaults: dict[str, Any] = {"linewidth": 0.5 + 2.5 * np.sqrt(counts / counts[-1]), "zorder": 2}
    if "color" not in style:
        defaults |= {"array": counts, "cmap": "viridis_r", "norm": LogNorm(1, max(counts[-1], 10))}
    drawn = chart.lines(lines, style, **defaults)
    if "color" not in style:
        chart.scale(drawn, "traversals, both ways", format="{x:,.0f}")
    return chart.view(lines.lon, lines.lat)
