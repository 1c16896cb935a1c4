"""Trips with their map, matched only if someone asks."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar, cast

import numpy as np

from waylore._core.arrays import Ints
from waylore.city import City
from waylore.errors import InputError
from waylore.matching import MatchedTrips, match_trips
from waylore.trips import Trips

T = TypeVar("T")


class Dataset:
    """What a task makes its questions from, and what an engine learns from."""

    def __init__(
        self, trips: Trips | MatchedTrips, city: City | None = None, jobs: int | None = None
    ) -> None:
        self._matched: MatchedTrips | None = None
        if isinstance(trips, MatchedTrips):
            city = trips.city if city is None else city
            self._matched = trips if city is trips.city else None
            trips = trips.trips
        self.trips, self.map, self.jobs = trips, city, jobs
        self._derived: dict[object, object] = {}

    def __len__(self) -> int:
        return len(self.trips)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle leaves out all that can be computed again."""
        return Dataset, (self.trips, None if self.map is None else replace(self.map))

    def derived(self, compute: Callable[["Dataset"], T]) -> T:
        """The result of a function of this dataset, computed once."""
        if compute not in self._derived:
            self._derived[compute] = compute(self)
        return cast(T, self._derived[compute])

    @property
    def city(self) -> City:
        """The map, for work that cannot do without one; `map` is the same, or None."""
        if self.map is None:
            raise InputError("This needs a map: pass `city=`.")
        return self.map

    @property
    def matched(self) -> MatchedTrips:
        if self._matched is None:
            self._matched = match_trips(self.trips, self.city, jobs=self.jobs)
        return self._matched

    def take(self, rows: Ints) -> "Dataset":
        """The trips at these positions, with their matches if those have been made."""
        if np.array_equal(rows, np.arange(len(self))):
            return self
        source = self.trips if self._matched is None else self._matched
        return Dataset(source.take(rows), self.map, self.jobs)

    def with_trips(self, trips: Trips) -> "Dataset":
        """Other trips on the same map, to be matched afresh."""
        return Dataset(trips, self.map, self.jobs)
