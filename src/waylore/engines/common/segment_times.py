"""How long each segment usually takes, learnt from traversals."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore.city import ROAD_CLASSES, City
from waylore.city.routes import Routes
from waylore.engines.common.state import KnownSegments
from waylore.matching import MatchedTrips
from waylore.routing.router import Router, build_router

_FOLDS = 5
_PRIOR_S = 60.0
"""The weight of a segment's class against its own traversals, in seconds of free-flow driving."""
_PARKED_S = 180.0
"""Delay past this on one segment is a stop, not traffic."""


class Observed(NamedTuple):
    """Traversals."""

    segment: Ints
    free_flow_s: Floats
    seconds: Floats

    @classmethod
    def of(cls, matched: MatchedTrips) -> "Observed":
        routes = matched.routes
        free_flow_s = routes.metres / matched.city.network.speed_mps[routes.segment]
        seconds = np.minimum(matched.exit - matched.enter, free_flow_s + _PARKED_S)
        return cls(routes.segment, free_flow_s, seconds.astype(np.float32))

    def where(self, chosen: Bools) -> "Observed":
        return Observed._make(column[chosen] for column in self)


def shrunk_ratio(
    keys: Ints, actual: Floats, expected: Floats, prior: Floats, weight: float
) -> Floats:
    """For each key, actual over expected, pulled towards its prior where there is little data."""
    total, base = np.bincount(keys, actual, len(prior)), np.bincount(keys, expected, len(prior))
    return np.asarray((total + weight * prior) / (base + weight))


@dataclass(frozen=True, eq=False)
class SegmentTimes:
    """Usual time over free-flow time: by segment where one was driven, and else by road class."""

    known: KnownSegments
    by_segment: Floats
    by_class: Floats

    @classmethod
    def learn(cls, city: City, known: KnownSegments, observed: Observed) -> "SegmentTimes":
        segment, free_flow_s, seconds = observed
        classes, rows = city.network.road_class, known.rows(city)
        overall = np.full(
            len(ROAD_CLASSES), seconds.sum(dtype=float) / free_flow_s.sum(dtype=float)
        )
        by_class = shrunk_ratio(classes[segment], seconds, free_flow_s, overall, 10 * _PRIOR_S)
        by_segment = np.ones(len(known) + 1)
        by_segment[rows] = shrunk_ratio(segment, seconds, free_flow_s, by_class[classes], _PRIOR_S)
        return cls(known, by_segment, by_class)

    def pace(self, city: City) -> Floats:
        """Seconds per metre on each of a city's segments; call it through `city.derived`."""
        rows, network = self.known.rows(city), city.network
        by_class = self.by_class[network.road_class]
        ratio = np.where(rows < len(self.known), self.by_segment[rows], by_class)
        return np.asarray(ratio / network.speed_mps, np.float32)

    def seconds(self, city: City, routes: Routes) -> Floats:
        """The usual time for each row of some routes."""
        return np.asarray(city.derived(self.pace)[routes.segment] * routes.metres)

    def router(self, city: City) -> Router:
        return build_router(city, city.derived(self.pace) * city.network.length_m)

    def arrays(self) -> dict[str, Array]:
        return {"known": self.known.ids, "by_segment": self.by_segment, "by_class": self.by_class}

    @classmethod
    def from_arrays(cls, arrays: dict[str, Array]) -> "SegmentTimes":
        return cls(KnownSegments(arrays["known"]), arrays["by_segment"], arrays["by_class"])


def folds(matched: MatchedTrips) -> Iterator[tuple[Bools, Bools]]:
    """Held-out trips, and the traversals of all others.

    A model stacked on learnt times must be trained on times that never saw the trip. Whole days are
    held out if there are enough, since a new trip's day will not have been seen either.
    """
    _, day = np.unique(matched.trips.departure // 86_400, return_inverse=True)
    fold = (day if day.max() >= 2 * _FOLDS else np.arange(len(day))) % _FOLDS
    owner_fold = fold.astype(np.int8)[ragged.owners(matched.routes.offsets)]
    for number in range(_FOLDS):
        yield fold == number, owner_fold != number
