"""A travel-time model's tables and isochrones, on arrays."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from waylore._core.arrays import Array, Floats, Ints
from waylore.city import City
from waylore.engines.common.journeys import JourneyEstimator
from waylore.engines.common.matrices import MatrixModel, ProbedMatrix
from waylore.errors import ModelError
from waylore.model.coverage import OUT_OF_AREA
from waylore.model.pipeline import Pipeline
from waylore.routing.isochrones import Isochrone, isochrones
from waylore.routing.snapping import Places
from waylore.tasks import OK
from waylore.tasks.travel_time import TASK
from waylore.tasks.travel_time.questions import NO_ROUTE, OFF_MAP, RecentTrips, RoadPoints
from waylore.trips.clock import LocalTime, local_time, utc_offsets_s

TABLE_STATUSES = (OK, OFF_MAP, NO_ROUTE, OUT_OF_AREA)


class TravelTable(NamedTuple):
    """Arrays of [origins, destinations], which are NaN where there is no answer."""

    seconds: Floats
    metres: Floats
    status: Array
    """Positions in `TABLE_STATUSES`."""
    origins: Places
    destinations: Places


@dataclass(frozen=True, eq=False)
class PairTimes:
    """A model as it times many pairs at once, with any recent trips to adjust for."""

    pipeline: Pipeline
    model: MatrixModel
    recent: RecentTrips | None = None

    @classmethod
    def of(cls, pipeline: Pipeline) -> Self:
        """By the first of its engines that has a way of its own, or else by `ProbedMatrix`."""
        able = (one.estimator for one in pipeline.members if isinstance(one.estimator, MatrixModel))
        model: MatrixModel | None = next(able, None)
        area = pipeline.coverage
        if model is None and area is not None and pipeline.chat is None:
            model = ProbedMatrix(pipeline.estimator, area.box)
        if model is None or pipeline.task is not TASK:
            raise ModelError(
                f"This needs a {TASK.name} model that asks no chat model; not one for "
                f"{pipeline.task.name} by {pipeline.name}."
            )
        return cls(pipeline, model)

    def table(
        self, city: City, origins: RoadPoints, destinations: RoadPoints, departure_s: Floats
    ) -> TravelTable:
        """`departure_s` has a time for each origin."""
        shape = len(origins.lon), len(destinations.lon)
        seconds, metres = np.empty((2, *shape), np.float32)
        for rows, clock in _clocks(origins, departure_s):
            seconds[rows], metres[rows] = self.model.matrix(
                city, origins.take(rows), destinations, clock
            )
        if self.recent is not None and seconds.size:
            for points, axis in ((origins, 1), (destinations, 0)):
                factor = self._recent_factor(city, points, departure_s.min())
                seconds *= np.expand_dims(np.sqrt(factor), axis)
        status = np.uint8(2) * ~np.isfinite(seconds)
        status[~origins.places.on_map] = status[:, ~destinations.places.on_map] = 1
        if (area := self.pipeline.coverage) is not None:
            status[np.ix_(*(~area.holds(*points[:2]) for points in (origins, destinations)))] = 3
        seconds[metres == 0] = 0
        seconds[status > 0] = metres[status > 0] = np.nan
        ends = (points.places.nearest(city) for points in (origins, destinations))
        return TravelTable(seconds, metres, status, *ends)

    def isochrones(
        self, city: City, start: RoadPoints, departure_s: Floats, limits_s: Floats
    ) -> tuple[str, list[Isochrone]]:
        """For one point: a status and, if that is OK, an area for each limit."""
        if not start.places.on_map[0]:
            return OFF_MAP, []
        if (area := self.pipeline.coverage) is not None and not area.holds(*start[:2])[0]:
            return OUT_OF_AREA, []
        [(_, clock)] = _clocks(start, departure_s)
        usual_s = limits_s / self._recent_factor(city, start, departure_s[0])
        by_router = self.model.router_limits(city, start, clock, usual_s)
        areas = isochrones(self.model.router(city, clock), start.places, by_router)
        return OK, [
            one._replace(limit_s=limit_s)
            for one, limit_s in zip(areas, limits_s.tolist(), strict=True)
        ]

    def _recent_factor(self, city: City, points: RoadPoints, asked_at: float) -> Floats:
        """How much longer than usual it takes to drive around each point."""
        estimator = self.pipeline.members[0].estimator
        if self.recent is None or not isinstance(estimator, JourneyEstimator):
            return np.ones(len(points.lon))
        (journeys, legs), segments = estimator.journey_parts(), points.places.places["segment"]
        traffic = journeys.recent_traffic(legs, self.recent)
        ratios = traffic.log_ratios_around(city, segments[:, 0], asked_at)
        return np.asarray(np.exp(ratios @ journeys.recent_weights))


def _clocks(origins: RoadPoints, departure_s: Floats) -> Iterator[tuple[Ints, LocalTime]]:
    """The origins that share each local time."""
    wall = departure_s + np.nan_to_num(utc_offsets_s(origins.lon, origins.lat, departure_s))
    for one in np.unique(wall):
        yield np.flatnonzero(wall == one), local_time(np.array([one]), "UTC")
