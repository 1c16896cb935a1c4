"""The place that a model belongs to."""

from dataclasses import dataclass, replace

import numpy as np

from waylore import ragged
from waylore.arrays import Bools
from waylore.city import Profile
from waylore.engines.state import KnownSegments
from waylore.errors import ModelError
from waylore.geometry import Box
from waylore.progress import log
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

    def strangers(self, data: Dataset) -> Bools:
        """Which trips were made somewhere else; an error if all were."""
        trips = data.trips
        if data.map is not None and len(self.known) and data.map.profile != self.profile:
            raise ModelError(
                f"The model is for the {self.profile} profile, not for {data.city.profile}."
            )
        inside = self.box.grown(_MARGIN_M).holds(trips.lon, trips.lat)
        if len(inside) and not inside.any():
            raise ModelError(
                f"The model belongs to another place.\n  model: {self.box}\n  trips: {trips.box}\n"
                "Fit a model on trips from this one."
            )
        return np.asarray((ragged.sums(inside, trips.offsets) == 0) & (trips.fix_counts > 0))

    def report_known_share(self, data: Dataset) -> None:
        """Say how much of the routes the model has seen, unless all; a warning under half."""
        if data.map is None or not len(self.known):
            return
        routes = data.matched.routes
        seen = self.known.rows(data.city)[routes.segment] < len(self.known)
        total_m = routes.metres.sum(dtype=float)
        share = float(np.sum(routes.metres[seen], dtype=float) / total_m) if total_m else 1.0
        if round(share, 3) < 1:
            (log.info if share >= 0.5 else log.warning)(
                "The model knows %.1f%% of these routes by length; the rest is new to it.",
                100 * share,
            )
