"""What the engines' recovery shares: a fleet's likeliest routes, and positions along them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore.engines.common.paces import (
    Paces,
    RouteClocks,
    learn_paces,
    route_clocks,
    segment_paces,
)
from waylore.engines.common.preferences import LearntCosts, learn_costs, match_with
from waylore.engines.common.state import KnownSegments, flatten, unflatten
from waylore.matching import MatchedTrips
from waylore.tasks import Dataset
from waylore.tasks.gaps import Instants, RoutedGaps
from waylore.tasks.recovery import position_lists

MOST_TRIPS = 60_000
"""To learn from."""
_BATCH_M = 5_000_000
"""The length of route that is cut into cells at a time."""
_SHORTEST_GAP_S = 20.0
"""Shorter gaps are divided by the paces alone: a model has seen few, and would change little."""


@dataclass(frozen=True, eq=False)
class FleetRoutes:
    """A fleet's preferences among roads and turns, and its paces."""

    known: KnownSegments
    costs: LearntCosts
    paces: Paces

    @classmethod
    def learn(cls, data: Dataset, random: np.random.Generator) -> Self:
        known = KnownSegments.among(data.city, data.matched.routes.segment)
        return cls(known, learn_costs(data, random), learn_paces(data.matched, known))

    def paced_by(self, matched: MatchedTrips) -> Self:
        """With the paces of only some of its trips, so that a model can learn on the others how
        far to trust them."""
        return type(self)(self.known, self.costs, learn_paces(matched, self.known))

    def match(self, data: Dataset) -> MatchedTrips:
        usual, _ = segment_paces(data.city, self.known, self.paces)
        return match_with(data, self.costs, 1 / usual)

    def clocks(self, routed: RoutedGaps) -> RouteClocks:
        return route_clocks(routed, self.known, self.paces)

    def arrays(self) -> dict[str, Array]:
        return flatten({"costs": self.costs, "paces": self.paces}) | {"segment_id": self.known.ids}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        costs, paces = unflatten(arrays, "costs", LearntCosts), unflatten(arrays, "paces", Paces)
        return cls(KnownSegments(arrays["segment_id"]), costs, paces)


def is_corrected(routed: RoutedGaps, gap: Ints) -> Bools:
    """Whether a model corrects the paces in each of these gaps."""
    moved = routed.to_mm[gap] > routed.from_mm[gap]
    return np.asarray(moved & (routed.gaps.seconds[gap] >= _SHORTEST_GAP_S))


def route_batches(matched: MatchedTrips) -> list[Ints]:
    """One or more runs of trips, whose routes have a bounded length."""
    spans = ragged.batches(ragged.offsets_from(matched.routes.length_m.astype(int)), _BATCH_M)
    return [np.arange(*span) for span in spans or [(0, 0)]]


def place(
    matched: MatchedTrips,
    instants: Instants,
    reached_mm: Callable[[RoutedGaps, Ints, Floats], Ints],
) -> pl.DataFrame:
    """The task's predictions, given the distance reached at a share of each gap's time."""

    def answer(rows: Ints) -> pl.DataFrame:
        offsets, items = ragged.take(instants.offsets, rows)
        wanted, routed = Instants(offsets, instants.time[items]), RoutedGaps(matched.take(rows))
        gap, elapsed = routed.gaps.find(wanted)
        found = routed.positions(gap, elapsed, reached_mm(routed, gap, elapsed))
        return position_lists(matched.city, wanted, found)

    return pl.concat(map(answer, route_batches(matched)))
