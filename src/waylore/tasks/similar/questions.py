"""What a search is given, and the form of its answer."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore.tasks.dataset import Dataset
from waylore.tasks.tracks import anonymous
from waylore.trips import Trips


@dataclass(frozen=True, eq=False)
class Questions:
    """Whole trips with no id, driver, date or clock time: each one's first fix is at second 0."""

    queries: Dataset
    among: Dataset
    """The trips to search. The same object comes again while the user searches the same trips."""
    top: int
    """Matches wanted for each query."""
    first: int | None = None
    """If the queries are a run of `among`, the position there of the first."""

    def __len__(self) -> int:
        return len(self.queries)

    @property
    def own(self) -> bool:
        """Whether the queries are among those searched, so that each must pass over itself."""
        return self.first is not None or self.queries is self.among

    @property
    def rows(self) -> Ints:
        """The position of each query: in `among` if they are its own, and else in `queries`."""
        return (self.first or 0) + np.arange(len(self))


class Targets(NamedTuple):
    """Positions in `Questions.among`."""

    target: Ints
    """The other half of each query."""
    ignored: Ints
    """[queries, n]: trips that do not count against a query; -1 fills a row."""


def undated(trips: Trips) -> Trips:
    """Trips as a question holds them."""
    start = np.repeat(trips.at_start(trips.time), trips.fix_counts)
    return replace(anonymous(trips), time=trips.time - start, departure=np.full(len(trips), np.nan))


def undated_matches(data: Dataset) -> Dataset:
    """The same for a dataset, whose matches are kept so that other tasks can share them."""
    if data.map is None:
        return data.with_trips(undated(data.trips))
    matched = data.matched
    start = np.repeat(data.trips.at_start(data.trips.time), matched.routes.counts)
    enter, exit_ = matched.enter - start, matched.exit - start
    hidden = replace(matched, trips=undated(data.trips), enter=enter, exit=exit_)
    return Dataset(hidden, jobs=data.jobs)


def half(data: Dataset, rows: Ints, first: int | Ints) -> Dataset:
    """Every other fix of these trips, to be matched without the rest."""
    trips = data.trips
    counts = (trips.fix_counts[rows] + 1 - first) // 2
    some = trips.select(rows, *ragged.spans(trips.offsets[rows] + first, counts, 2))
    return data.with_trips(undated(some))


def rankings(matches: Ints, scores: Floats) -> pl.DataFrame:
    """Predictions from two [queries, n] arrays that have the best match first."""
    if not matches.size:
        schema = {"matches": pl.List(pl.Int32), "scores": pl.List(pl.Float32)}
        return pl.DataFrame(dict.fromkeys(schema, [[]] * len(matches)), schema)
    columns = {"matches": matches.astype(np.int32), "scores": scores.astype(np.float32)}
    return pl.DataFrame({name: pl.Series(rows).arr.to_list() for name, rows in columns.items()})
