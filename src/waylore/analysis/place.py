"""The place that a model belongs to."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Bools
from waylore._core.display import log
from waylore._core.geometry import Box
from waylore._io import spill
from waylore.city import Profile
from waylore.engines.common.state import KnownSegments
from waylore.errors import ModelError
from waylore.tasks import Dataset

_MARGIN_M = 5_000


@dataclass(frozen=True, eq=False)
class Place:
    """The area and the segments that a model's history covered."""

    box: Box
    known: KnownSegments
    profile: Profile
    timezone: str

    @classmethod
    def of(cls, history: Dataset) -> "Place":
        city, trips = history.map, history.trips
        if city is None:
            return cls(trips.box, KnownSegments(np.empty(0, np.int64)), "car", trips.timezone)
        matched = history.matched
        on_road = matched.fixes.row >= 0
        box = Box.of(trips.lon[on_road], trips.lat[on_road]) if on_road.any() else city.box
        known = KnownSegments.among(city, matched.routes.segment)
        return cls(box, known, city.profile, trips.timezone)

    def on_own_clock(self, data: Dataset) -> Dataset:
        """Count hours in this place's zone, not in that of most of the trips asked about.

        Times that stated no zone were read in the latter, so only it gives their hours back.
        """
        trips = data.trips
        if trips.timezone == self.timezone or "time zone" in trips.reading.inferred:
            return data
        return data.with_trips(replace(trips, timezone=self.timezone))

    def check(self, data: Dataset) -> None:
        """Refuse a map of another profile, and trips that were all made somewhere else."""
        trips, near = data.trips, self.box.grown(_MARGIN_M)
        if data.map is not None and len(self.known) and data.map.profile != self.profile:
            raise ModelError(
                f"The model is for the {self.profile} profile, not for {data.city.profile}."
            )
        if len(trips.lon) and not any(
            near.holds(trips.lon[fixes], trips.lat[fixes]).any()
            for fixes in spill.stretches(len(trips.lon))
        ):
            raise ModelError(
                f"The model belongs to another place.\n  model: {self.box}\n  trips: {trips.box}\n"
                "Fit a model on trips from this one."
            )

    def strangers(self, data: Dataset) -> Bools:
        """Which trips were made somewhere else."""
        trips = data.trips
        inside = self.box.grown(_MARGIN_M).holds(trips.lon, trips.lat)
        return np.asarray((ragged.sums(inside, trips.offsets) == 0) & (trips.fix_counts > 0))


def known_metres(place: Place | None, data: Dataset) -> pl.DataFrame:
    """One row: the length of the routes, and how much of it a model of this place has `seen`."""
    if place is None or data.map is None or not len(place.known):
        return pl.DataFrame({"seen": 0.0, "all": 0.0})
    routes = data.matched.routes
    seen = place.known.rows(data.city)[routes.segment] < len(place.known)
    metres = routes.metres.astype(float)
    return pl.DataFrame({"seen": metres[seen].sum(), "all": metres.sum()})


def report_known_share(metres: Iterable[pl.DataFrame]) -> None:
    """Say how much of the routes the model has seen, unless all; a warning under half."""
    seen_m, all_m = pl.concat(metres).sum().row(0)
    share = seen_m / all_m if all_m else 1.0
    if round(share, 3) < 1:
        (log.info if share >= 0.5 else log.warning)(
            "The model knows %.1f%% of these routes by length; the rest is new to it.", 100 * share
        )
