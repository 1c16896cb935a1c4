"""A batch of legs and all that is known of them, each part worked out when it is first needed."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Bools, Floats
from waylore.city import City
from waylore.city.area import cells_at
from waylore.engines.classic.mode.features import FeatureColumns, LegMotion, motion_features, ratio
from waylore.engines.classic.mode.map_features import (
    road_features,
    transit_features,
    transit_layers,
)
from waylore.engines.classic.mode.measures import Measures, measure, reliable_legs
from waylore.engines.classic.mode.priors import motion_log_odds
from waylore.trips import Trips

_BATCH_FIXES = 100_000
_MARGIN_M = 500


@dataclass(frozen=True, eq=False)
class LegBatch:
    """Legs, and the map if there is one."""

    legs: Trips
    city: City | None
    filtered: bool
    """False for trees that learnt from every fix, and without the measures and the roads."""

    @cached_property
    def reliable(self) -> Trips:
        return reliable_legs(self.legs) if self.filtered else self.legs

    @cached_property
    def measures(self) -> Measures:
        return measure(self.legs, self.reliable)

    @cached_property
    def mapped(self) -> Bools:
        """The legs that lie mostly within a map that shows public transport."""
        legs = self.reliable
        if self.city is None or not transit_layers(self.city):
            return np.zeros(len(legs), bool)
        source = self.city.source
        box = (source and source.outline and source.outline.box) or self.city.box
        inside = box.grown(_MARGIN_M).holds(legs.lon, legs.lat)
        if source is not None and source.area is not None:
            inside &= source.area.holds(cells_at(legs.lon, legs.lat))
        return np.asarray(ragged.sums(inside, legs.offsets) >= 0.8 * legs.fix_counts)

    @cached_property
    def transit(self) -> FeatureColumns:
        return {} if self.city is None else transit_features(self._motion, self.city)

    @cached_property
    def motion_matrix(self) -> Floats:
        """[legs, features]. The sampling rate is not among them, since it identifies a user."""
        columns = list(motion_features(self._motion).values())
        if self.filtered:
            leg, odds = self.measures, motion_log_odds(self.measures)
            columns += [leg.km, leg.journey_mps, leg.top_mps, leg.circuity, leg.unseen_share]
            columns += [ratio(leg.stops, leg.stops_km), ratio(leg.corners, leg.corners_km)]
            columns += [leg.corners, *(odds.T - np.logaddexp.reduce(odds, axis=1))]
        return np.array(columns, np.float32).T

    def map_matrix(self) -> Floats:
        """[mapped legs, features]: the motion's and then the map's."""
        columns = self.transit
        if self.filtered and self.city is not None:
            columns = columns | road_features(self.reliable, self.city)
        added = np.array(list(columns.values()), np.float32).T
        return np.asarray(np.hstack([self.motion_matrix, added])[self.mapped])

    @cached_property
    def _motion(self) -> LegMotion:
        return LegMotion.of(self.reliable)


def leg_batches(legs: Trips, city: City | None, filtered: bool = True) -> Iterator[LegBatch]:
    """A batch at a time, so that memory does not grow with the number of legs."""
    for first, last in ragged.batches(legs.offsets, _BATCH_FIXES):
        some = legs if last - first == len(legs) else legs.take(np.arange(first, last))
        yield LegBatch(some, city, filtered)
