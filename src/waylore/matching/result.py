"""Trips on roads."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.geometry import distance_m
from waylore._core.summaries import Facts, Summarised, as_distance, by_kind, counted
from waylore._io import spill
from waylore.city import City
from waylore.city.routes import Routes
from waylore.matching import frames
from waylore.matching.costs import COSTS
from waylore.matching.track import COARSEST_TICK_S, FIX_STATUSES, MATCHED, OUTLIER
from waylore.plots.maps import sample
from waylore.trips import Trips
from waylore.trips.summary import count_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_WHOLE_SHARE = 0.95
_NOISE_M = 30.0
_BATCH_FIXES = 250_000


class Fixes(NamedTuple):
    """Where each fix lies. One that is not matched has row -1 and NaN for the rest."""

    status: Ints
    """Into FIX_STATUSES."""
    row: Ints
    """Counted from the first row of its own trip's route."""
    offset_m: Floats
    """From the start of its segment."""
    distance_m: Floats
    """From the fix to that place."""
    along_m: Floats
    """From the start of the route."""


class _Steps(NamedTuple):
    """From each fix to the next of its trip, passing over outliers."""

    trip: Ints
    straight_m: Floats
    on_route: Bools
    plausible: Bools


@dataclass(frozen=True, repr=False, eq=False)
class MatchedTrips(Summarised):
    """Trips, their routes on a city, and when each row of a route was entered and left."""

    trips: Trips
    city: City
    fixes: Fixes
    routes: Routes
    enter: Floats
    exit: Floats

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
    def _steps(self) -> _Steps:
        trips, kept = self.trips, np.flatnonzero(self.fixes.status != OUTLIER)
        owner = ragged.owners(trips.offsets)[kept]
        same = owner[1:] == owner[:-1]
        start, end = kept[:-1][same], kept[1:][same]
        part = np.append(self.routes.part, -1)[self.fix_rows]
        driven_m = self.fixes.along_m[end] - self.fixes.along_m[start]
        seconds = trips.time[end] - trips.time[start]
        seconds[seconds == 0] = COARSEST_TICK_S
        reach_m = COSTS[self.city.profile].top_speed_mps * seconds
        return _Steps(
            owner[1:][same],
            distance_m(trips.lon[start], trips.lat[start], trips.lon[end], trips.lat[end]),
            (part[start] >= 0) & (part[start] == part[end]),
            ~(driven_m > reach_m + _NOISE_M),
        )

    def _share(self, chosen: Bools) -> Floats:
        """The chosen steps' share of each trip's straight length."""
        steps = self._steps
        total = np.bincount(steps.trip, steps.straight_m, len(self))
        part = np.bincount(steps.trip, steps.straight_m * chosen, len(self))
        return np.where(total > 0, part / np.maximum(total, 1e-9), self.routes.counts > 0)

    @cached_property
    def matched_share(self) -> Floats:
        """How much of each trip's length its route accounts for, from 0 to 1."""
        return self._share(self._steps.on_route)

    @cached_property
    def duration_s(self) -> Floats:
        """The time on each route, without stray first and last fixes; NaN if untimed."""
        return ragged.sums(self.exit - self.enter, self.routes.offsets)

    @property
    def whole(self) -> Bools:
        """Which trips have one unbroken route that accounts for nearly all of them."""
        return np.asarray((self.routes.parts == 1) & (self.matched_share >= _WHOLE_SHARE))

    @cached_property
    def quality(self) -> Floats:
        """From 0 to 1: the share matched at a possible speed, times how close the fixes lie."""
        closeness = 1 / (1 + (self.fixes.distance_m / _NOISE_M) ** 2)
        closeness = np.where(self.fixes.status == MATCHED, closeness, 0)
        counted = ragged.sums(self.fixes.status <= OUTLIER, self.trips.offsets)
        mean = ragged.sums(closeness, self.trips.offsets) / np.maximum(counted, 1)
        return np.asarray(self._share(self._steps.on_route & self._steps.plausible) * mean)

    def fix_table(self) -> pl.DataFrame:
        """A row for each fix: its status, its segment and where on it."""
        return frames.fixes_frame(self)

    def traversal_table(self) -> pl.DataFrame:
        """A row for each segment of each route, with when it was entered and left."""
        return frames.traversals_frame(self)

    def route_table(self) -> pl.DataFrame:
        """A row for each trip: how well it matched, and its route as WKB."""
        return frames.routes_frame(self)

    def speed_table(self) -> pl.DataFrame:
        """The observed speed on each segment in each local hour."""
        return frames.speeds_frame(frames.speed_sums(self), self.city, self.trips.simulated)

    def take(self, trips: Ints) -> "MatchedTrips":
        """The trips at these positions, in this order."""
        _, fixes = ragged.take(self.trips.offsets, trips)
        _, rows = ragged.take(self.routes.offsets, trips)
        return MatchedTrips(
            self.trips.take(trips),
            self.city,
            Fixes._make(column[fixes] for column in self.fixes),
            self.routes.take(trips),
            self.enter[rows],
            self.exit[rows],
        )

    def plot(self, ax: "Axes | None" = None, *, trip: object = None, **style: Any) -> "Axes":
        """Draw the traffic on each road, or a few routes beside their fixes; return the axes.

        `trip` is an id, or a list of them. `style` is matplotlib's, such as `color` or `cmap`.
        """
        from waylore.matching.plot import plot_matched

        return plot_matched(self, ax, trip, style)

    def _summary(self) -> tuple[str, Facts]:
        return self._description

    @cached_property
    def _description(self) -> tuple[str, Facts]:
        """Counted a batch at a time, since the fixes may not fit in memory twice."""
        whole, routed, length_m, statuses = 0, 0, 0.0, np.zeros(len(FIX_STATUSES), np.int64)
        for first, last in spill.paced(ragged.batches(self.trips.offsets, _BATCH_FIXES)):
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
