"""What the encoder of routes knows of its city: each segment's keys, usual time and use."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from waylore._core.arrays import Array, Floats, Ints
from waylore._core.geometry import LocalProjection
from waylore.city import City
from waylore.engines.common.state import KnownSegments
from waylore.engines.common.trip_statistics import ObservedTimes, SegmentTimes
from waylore.engines.trajcogn.compact.delays import (
    Delays,
    delay_keys,
    hour_keys,
    occasions,
)
from waylore.engines.trajcogn.compact.inputs import (
    Kind,
    Roads,
    Vocabulary,
    cell_keys,
    keys_of,
    to_plane,
)
from waylore.matching import MatchedTrips
from waylore.tasks.travel_time.questions import driven_questions

NO_HOURS = np.zeros(24, np.float32)
_FOLDS = 5
_SHIFT_H, _MOST_FOLD_SHARE = 12, 0.35
"""A fold holds whole shifts, whose trips share their traffic and drivers, unless it would then hold
more than this share of the trips."""
_DISTRICT = 1
"""The column of `segment_keys`."""


class Traffic(NamedTuple):
    """Each segment's usual time and use, from all training trips and then without each fold.

    A training trip is shown those without its own fold, or they would hold its answer.
    """

    times: list[SegmentTimes]
    traversals: Floats  # [folds + 1, known + 1]
    latest: float
    """The last departure. A later one is taken to meet the traffic of the days before this."""
    fold_h: int
    """Trips that leave within one period of so many hours are in the same fold."""
    delays: Delays
    prior_hours: Floats
    """The log delay in each of 24 hours that `delays` start from, as another model found them."""

    @classmethod
    def of(
        cls, matched: MatchedTrips, frame: LocalProjection, prior_hours: Floats = NO_HOURS
    ) -> Self:
        city, routes, observed = matched.city, matched.routes, ObservedTimes.of(matched)
        known = KnownSegments.among(city, routes.segment)
        occasion = occasions(driven_questions(matched))
        largest = np.bincount(folds_of(occasion, _SHIFT_H)).max()
        fold_h = _SHIFT_H if largest <= _MOST_FOLD_SHARE * len(occasion) else 1
        fold, timed = folds_of(occasion, fold_h), np.isfinite(observed.seconds)
        times, traversals = [], []
        for number in range(_FOLDS + 1):
            used = observed.where(timed & np.repeat(fold != number, routes.counts))
            used = used if len(used.segment) else observed._replace(seconds=observed.free_flow_s)
            times.append(SegmentTimes.learn(city, known, used))
            traversals.append(np.bincount(known.rows(city)[used.segment], minlength=len(known) + 1))
        keys = delay_keys(city, routes, occasion, segment_keys(city, frame)[0][:, _DISTRICT])
        prior = np.repeat(np.exp(prior_hours[occasion[:, 0] % 24]), routes.counts)
        usual_s = (one.seconds(city, routes) * prior for one in times)
        delays = Delays.learn(keys, routes.offsets, fold, observed.seconds, usual_s)
        latest = float(np.nan_to_num(matched.trips.departure).max())
        return cls(times, np.array(traversals, np.float32), latest, fold_h, delays, prior_hours)

    @property
    def hours(self) -> Floats:
        """The log delay in each hour of the day."""
        own = self.delays.of(np.zeros(24, int), hour_keys(np.arange(24)))[0].sum(axis=1)
        return np.asarray(self.prior_hours + own)


def folds_of(occasion: Ints, fold_h: int) -> Ints:
    """From 1 to `_FOLDS`."""
    return (occasion[:, 0] // fold_h % _FOLDS).astype(np.int8) + 1


@dataclass(frozen=True, eq=False)
class RouteSpace:
    """What a model knows of its city."""

    vocabulary: Vocabulary
    traffic: Traffic

    def tables(self, city: City) -> "SegmentTables":
        """Call it through `city.derived`."""
        frame, known = self.vocabulary.frame, self.traffic.times[0].known
        assert frame is not None
        keys, place = segment_keys(city, frame)
        counts = self.traffic.traversals[:, known.rows(city)]
        # By folds, a fifth of the trips is left out.
        counts = counts * np.where(np.arange(len(counts)), _FOLDS / (_FOLDS - 1), 1)[:, None]
        return SegmentTables(
            self.vocabulary.rows(keys),
            keys[:, _DISTRICT].copy(),
            place,
            np.array([times.pace(city) for times in self.traffic.times]),
            (np.log1p(counts) / 3 - 1).astype(np.float32),
        )


class SegmentTables(NamedTuple):
    """For each segment of one map."""

    keys: Ints
    district: Ints
    place: Array
    """Of its end."""
    pace: Floats  # [folds + 1, segments]
    use: Floats


def segment_keys(city: City, frame: LocalProjection) -> tuple[Ints, Array]:
    """[segments, K] keys, and the place where each segment ends."""
    end, heading = city.end_vertices[1], city.derived(Roads.of).leaving
    place = to_plane(frame, city.network.lon[end], city.network.lat[end])
    own = keys_of(Kind.SEGMENT, city.network.segment_id)
    return np.column_stack([own, cell_keys(place, 400, heading), cell_keys(place, 1_000)]), place
