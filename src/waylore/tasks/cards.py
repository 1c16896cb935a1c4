"""What a task puts in a report: lists of trips and drivers, and its part of each trip's card.

All text is shown as text. A report knows these types, and none of a task's columns.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import polars as pl

from waylore._core.arrays import Floats, Ints
from waylore._core.display import Facts
from waylore.city.routes import Routes, route_points
from waylore.tasks.dataset import Dataset


class Finding(NamedTuple):
    """A short claim, and the sentences that back it, with the number of trips that it rests on."""

    claim: str
    detail: str
    view: str = ""
    """The name of the list or view that shows more, with any further part of its link."""


class TripList(NamedTuple):
    """Trips under one heading, by their positions among all, the most notable first."""

    name: str
    """Its name in links."""
    title: str
    note: str
    rows: Ints
    lines: Sequence[str]
    """Why each is listed."""
    kinds: Sequence[str] = ()
    """The kind of each, to filter by."""
    total: int = 0
    """How many trips qualified, if that is more than are listed."""
    finding: Finding | None = None
    is_flagged: bool = False
    """Whether its trips call for a look. Such a list comes first, and leads a driver's trips."""

    @classmethod
    def of(
        cls,
        heading: tuple[str, str, str],
        ranked: pl.DataFrame,
        limit: int,
        line: Callable[[dict[str, Any]], str],
    ) -> "TripList":
        """The first rows of a frame with `row` and perhaps `kind`, under a name, title and note."""
        first = ranked.head(limit)
        lines = [line(trip) for trip in first.iter_rows(named=True)]
        kinds = first["kind"].to_list() if "kind" in first else []
        return cls(*heading, first["row"].to_numpy().astype(np.int64), lines, kinds, len(ranked))


class DriverRates(NamedTuple):
    """How often something happens to each driver's trips."""

    noun: str
    """What is counted, in the singular."""
    table: pl.DataFrame
    """In order: `driver`, `trips`, `count`, the `low` and `high` ends of the rate's 95% interval,
    and whether it is clearly `above` the fleet's."""
    finding: Finding


class Pin(NamedTuple):
    """A label on the map."""

    lon: float
    lat: float
    text: str


class Overlay(NamedTuple):
    """Something to draw with a trip. Guesses and other trips are drawn only on request."""

    style: Literal["stretch", "fault", "expected", "halts", "guesses", "others"]
    label: str
    lines: Sequence[Floats] = ()
    """Each is [points, 2], in longitude and latitude."""
    pins: Sequence[Pin] = ()


class Entry(NamedTuple):
    """An entry of a numbered list on a card."""

    name: str
    line: str
    is_trip: bool = False
    """Whether the name is a trip's id, to link to."""


class Comparison(NamedTuple):
    """What happened beside what was expected, each as a number and as text."""

    label: str
    actual: tuple[float, str]
    expected_label: str
    expected: tuple[float, str]
    usual: tuple[float, float] | None = None
    """The range around what was expected."""


class CardPart(NamedTuple):
    """One section of a trip's card. One with an `alert` comes before the trip's own facts."""

    title: str
    alert: str = ""
    text: str = ""
    quote: str = ""
    comparisons: Sequence[Comparison] = ()
    facts: Facts | tuple[()] = ()
    items: Sequence[Entry] = ()
    note: str = ""
    layers: Sequence[Overlay] = ()


class ReportModel(NamedTuple):
    """A model, as a task uses it to fill in `TripDetails`."""

    engine: str
    predict: Callable[[Dataset, Any], pl.DataFrame]
    """From trips and the task's options to the table that `Model.predict` gives."""
    is_fast: bool
    basis: dict[int, str] | None
    """Whether it was fitted on each drawn trip, in a sentence; None if it was not fitted."""


@dataclass(eq=False)
class TripDetails:
    """The cards of a report, as the tasks fill them in. Trips go by position in `data`."""

    data: Dataset
    table: pl.DataFrame
    """The table of trips, with the tasks' `trip_columns`."""
    rows: Ints
    """The trips that are drawn: up to thousands."""
    featured: Ints
    """Those at the head of a list: few enough to ask a model about."""
    seed: int
    parts: defaultdict[int, list[CardPart]] = field(default_factory=lambda: defaultdict(list))
    notes: list[str] = field(default_factory=list)

    def trips(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each drawn trip's position, and its row of the table."""
        return zip(self.rows.tolist(), self.table[self.rows].iter_rows(named=True), strict=True)

    def route(self, row: int, first_fix: int, last_fix: int) -> list[Floats]:
        """The parts of a trip's route from one of its fixes to another."""
        matched = self.data.matched
        fixes = matched.trips.offsets[row] + np.arange(first_fix, last_fix + 1)
        fixes = fixes[matched.fixes.row[fixes] >= 0]
        if len(fixes) < 2:
            return []
        ends, routes = fixes[[0, -1]], matched.routes
        first, last = routes.offsets[row] + matched.fixes.row[ends]
        rows = slice(first, last + 1)
        from_m, to_m = routes.from_m[rows].copy(), routes.to_m[rows].copy()
        from_m[0], to_m[-1] = matched.fixes.offset_m[ends]
        whole = np.array([0, len(from_m)])
        stretch = Routes(whole, routes.segment[rows], from_m, to_m, routes.part[rows])
        points, offsets = route_points(matched.city, stretch)
        return list(np.split(points, offsets[1:-1]))

    def track(self, row: int) -> Floats:
        """A trip's fixes, as a line for a `Overlay`."""
        trips = self.data.trips
        fixes = slice(*trips.offsets[row : row + 2])
        return np.column_stack([trips.lon[fixes], trips.lat[fixes]])
