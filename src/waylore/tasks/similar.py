"""Similarity search: which other trips are most like this one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore._core.display import counted
from waylore._core.geometry import LocalProjection
from waylore._core.jit import lean_kernel
from waylore._core.options import option
from waylore._core.threads import JOBS, thread_map
from waylore.city.routes import route_points
from waylore.tasks.base import (
    OK,
    Exclusions,
    Protocol,
    QuestionSet,
    ReportText,
    Task,
    TaskOptions,
    TrainingData,
    statuses,
)
from waylore.tasks.cards import CardPart, Entry, Overlay, ReportModel, TripDetails
from waylore.tasks.dataset import Dataset
from waylore.tasks.tracks import (
    along_tracks,
    anonymous_matches,
    endpoints_m,
    undated,
    undated_matches,
)
from waylore.trips import Trips

_MOST_FIXES = 32
"""SSPD thins longer tracks to this, since its cost grows with the product of two lengths."""
_BATCH = 50

_Line = tuple[Floats, Floats]
_Lines = tuple[Ints, Floats, Floats]
"""Offsets, and the metres east and north of each fix."""

_QUERIES = 1_000
_OTHERS = 5_000
_NEAREST = 10
_OUTLINE_POINTS = 16
_REPORT_MATCHES = 3
_REPORT_SEARCH_FAST, _REPORT_SEARCH_SLOW = 300_000, 3_000
"""The most trips that a report searches, with a fast model and with a neural one."""


@dataclass(frozen=True, eq=False)
class SimilarQuestions:
    """Whole trips with no id, driver, date or clock time: each one's first fix is at second 0."""

    queries: Dataset
    among: Dataset
    """The trips to search. Repeated searches get the same object, so an index can be cached."""
    top: int
    """Matches wanted for each query."""
    first: int | None = None
    """If the queries are a run of `among`, the position there of the first."""

    def __len__(self) -> int:
        return len(self.queries)

    @property
    def own(self) -> bool:
        """Whether the queries are among those searched, so that none may match itself."""
        return self.first is not None or self.queries is self.among

    @property
    def rows(self) -> Ints:
        """The position of each query: in `among` if they are its own, and else in `queries`."""
        return (self.first or 0) + np.arange(len(self))


class SimilarTargets(NamedTuple):
    """Positions in `SimilarQuestions.among`."""

    target: Ints
    """The other half of each query."""
    ignored: Ints
    """[queries, n]: trips that do not count against a query; -1 fills a row."""


def _undated(data: Dataset) -> Dataset:
    """On a map, the trips are matched first, so that other tasks can share the matches."""
    if data.map is None:
        return data.with_trips(undated(data.trips))
    return Dataset(undated_matches(data.matched), jobs=data.jobs)


def alternate_fixes(data: Dataset, rows: Ints, first: int | Ints) -> Dataset:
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


def nearest_ends(questions: SimilarQuestions) -> pl.DataFrame:
    """A baseline that ranks by the distance between the starts plus that between the ends."""
    from scipy.spatial.distance import cdist

    frame = LocalProjection.around(questions.among.trips.lon, questions.among.trips.lat)
    ours, theirs = (endpoints_m(data.trips, frame) for data in (questions.queries, questions.among))
    apart_m = cdist(ours[:, :2], theirs[:, :2]).astype(np.float32)
    apart_m += cdist(ours[:, 2:], theirs[:, 2:])
    return _rank(questions, apart_m)


def sspd(questions: SimilarQuestions) -> pl.DataFrame:
    """Symmetric segment-path distance: the mean from each track's fixes to the other's line."""
    frame = LocalProjection.around(questions.among.trips.lon, questions.among.trips.lat)
    queries, among = (_thinned(data.trips, frame) for data in (questions.queries, questions.among))
    apart_m = np.empty((len(questions), len(questions.among)), np.float32)

    def measure(start: int) -> None:
        batch = (queries[0][start : start + _BATCH + 1], *queries[1:])
        _sspd_into(batch, among, np.empty(_MOST_FIXES), apart_m[start : start + _BATCH])

    thread_map(measure, range(0, len(questions), _BATCH), JOBS.get())
    return _rank(questions, apart_m)


def _rank(questions: SimilarQuestions, apart_m: Floats) -> pl.DataFrame:
    if questions.own:
        np.fill_diagonal(apart_m, np.inf)
    count = min(questions.top, len(questions.among) - questions.own)
    order = np.argsort(apart_m, axis=1)[:, :count]
    return rankings(order, -np.take_along_axis(apart_m, order, axis=1))


def _thinned(trips: Trips, frame: LocalProjection) -> _Lines:
    counts = np.minimum(trips.fix_counts, _MOST_FIXES)
    offsets, step = ragged.spans(np.zeros_like(counts), counts)
    trip = ragged.owners(offsets)
    kept = trips.offsets[trip] + step * (trips.fix_counts - 1)[trip] // (counts - 1).clip(1)[trip]
    return offsets, *frame.to_metres(trips.lon[kept], trips.lat[kept])


@lean_kernel
def _sspd_into(queries: _Lines, among: _Lines, best: Floats, apart_m: Floats) -> None:
    for query in range(apart_m.shape[0]):
        ours = _line(queries, query)
        for other in range(apart_m.shape[1]):
            theirs = _line(among, other)
            both_ways = _mean_distance(ours, theirs, best) + _mean_distance(theirs, ours, best)
            apart_m[query, other] = both_ways / 2


@lean_kernel
def _line(lines: _Lines, row: int) -> _Line:
    offsets, east, north = lines
    return east[offsets[row] : offsets[row + 1]], north[offsets[row] : offsets[row + 1]]


@lean_kernel
def _mean_distance(points: _Line, line: _Line, best: Floats) -> float:
    east, north = points
    for point in range(len(east)):
        best[point] = np.inf
    for end in range(len(line[0])):
        start_x, start_y = line[0][max(end - 1, 0)], line[1][max(end - 1, 0)]
        dx, dy = line[0][end] - start_x, line[1][end] - start_y
        for point in range(len(east)):  # innermost, so that it is vectorised
            x, y = east[point] - start_x, north[point] - start_y
            share = min(max((x * dx + y * dy) / (dx * dx + dy * dy + 1e-9), 0.0), 1.0)
            best[point] = min(best[point], (x - share * dx) ** 2 + (y - share * dy) ** 2)
    total = 0.0
    for point in range(len(east)):
        total += math.sqrt(best[point])
    return total / len(east)


@dataclass(frozen=True)
class SimilarOptions(TaskOptions):
    """What to search, and for how many matches."""

    among: Dataset | None = option(None, "Search these trips.", metavar="TRIPS", trips=True)
    top: int = option(10, "Matches for each trip.", minimum=1)
    first: int | None = None
    """If the trips asked about are a run of `among`, the position there of the first."""

    def for_input(self, data: Dataset) -> Self:
        return self if self.among is not None else replace(self, among=data, first=0)

    def for_partition(self, first: int) -> Self:
        return self if self.first is None else replace(self, first=first)


class Similar(Task[SimilarQuestions, SimilarTargets]):
    """Predictions have two lists, best first: `matches` (positions in `among`) and `scores`."""

    name = "similar"
    headline = "acc1_pct"
    higher_is_better = True
    protocol_names = ("alternate fixes", "ten nearest removed")
    needs_map = False
    columns = ("matches", "scores")
    options = SimilarOptions
    report_text = ReportText(
        "Similar trips",
        "Searches with the right trip first",
        "A search with half of a trip's fixes finds that same trip first {} of the time.",
        "{:.1f}%",
        "Nearest ends compares starts and ends. SSPD is the mean distance between two tracks.",
    )

    def exclusions(self, data: Dataset) -> Exclusions:
        return {"fewer than four fixes": data.trips.fix_counts < 4}

    def ask(self, data: Dataset, options: SimilarOptions) -> QuestionSet[SimilarQuestions]:
        own = options.among is None or options.among is data or options.first is not None
        among, _ = _searchable(data, options)
        alone = np.full(len(data), len(among) <= own)
        exclusions = {"no fixes": data.trips.fix_counts == 0, "no other trip to search": alone}
        table, rows = statuses(data, exclusions)
        if not own or not len(rows):
            return QuestionSet(
                table, SimilarQuestions(_undated(data.take(rows)), among, options.top)
            )
        first = np.count_nonzero((options.among or data).trips.fix_counts[: options.first or 0])
        queries = among.take(first + np.arange(len(rows)))
        return QuestionSet(table, SimilarQuestions(queries, among, options.top, int(first)))

    def protocol(
        self, data: Dataset, seed: int, name: str | None = None
    ) -> Protocol[SimilarQuestions, SimilarTargets]:
        """A trip's odd fixes are the query, and its even ones the target among others like it."""
        random = np.random.default_rng(seed)
        among = random.permutation(len(data))[: _QUERIES + _OTHERS]
        target = random.permutation(len(among))[:_QUERIES]
        rows, place = among[target], np.full(len(data), -1)
        place[among] = np.arange(len(among))
        ignored = np.empty((len(rows), 0), int)
        if name == self.protocol_names[1]:
            ignored = place[_nearest(data.trips, rows)]
        questions = SimilarQuestions(
            alternate_fixes(data, rows, 0), alternate_fixes(data, among, 1), len(among)
        )
        return Protocol(
            name or self.protocol_names[0], questions, SimilarTargets(target, ignored), rows
        )

    def errors(
        self, protocol: Protocol[SimilarQuestions, SimilarTargets], predictions: pl.DataFrame
    ) -> pl.DataFrame:
        """A target ranks behind all that it ties with, and last if it was not listed."""
        target, ignored = protocol.answers
        query = np.arange(len(target))
        scores = np.full((len(target), len(protocol.questions.among) + 1), -np.inf, np.float32)
        listed = predictions["matches"].list.len().to_numpy()
        match, score = (predictions[name].explode().drop_nulls() for name in ("matches", "scores"))
        scores[np.repeat(query, listed), match.to_numpy()] = score.fill_nan(-np.inf).to_numpy()
        ahead = scores >= scores[query, target][:, None]
        ahead[query[:, None], ignored] = False
        return pl.DataFrame({"rank": ahead[:, :-1].sum(axis=1)})

    def metrics(self, errors: pl.DataFrame) -> dict[str, float]:
        rank = errors["rank"].to_numpy()
        return {
            "acc1_pct": 100 * float(np.mean(rank <= 1)),
            "acc5_pct": 100 * float(np.mean(rank <= 5)),
            "mean_rank": float(rank.mean()),
        }

    def baselines(
        self, training: TrainingData[SimilarQuestions, SimilarTargets]
    ) -> dict[str, Callable[[SimilarQuestions], pl.DataFrame]]:
        return {"nearest ends": nearest_ends, "SSPD": sspd}

    def present(self, table: pl.DataFrame, options: SimilarOptions, data: Dataset) -> pl.DataFrame:
        """A row for each match, and one for a trip that has none."""
        _, ids = _searchable(data, options)
        rank = pl.when(pl.col("status") == OK).then(
            pl.int_ranges(1, pl.col("scores").list.len() + 1)
        )
        rows = table.with_columns(rank=rank).explode("rank", "matches", "scores")
        return rows.select(
            "trip_id", "rank", match_id=ids.gather(rows["matches"]), score="scores", status="status"
        )

    def standalone_options(self, data: Dataset) -> SimilarOptions:
        any_one = data.trips.take(np.flatnonzero(data.trips.fix_counts)[:1])
        return SimilarOptions(data.with_trips(any_one))

    def add_details(self, details: TripDetails, models: Sequence[ReportModel]) -> None:
        model = next((one for one in models if one.is_fast), models[0])
        data = Dataset(anonymous_matches(details.data.matched), jobs=details.data.jobs)
        most = _REPORT_SEARCH_FAST if model.is_fast else _REPORT_SEARCH_SLOW
        among = np.sort(np.random.default_rng(details.seed).permutation(len(data))[:most])
        scope = "all" if len(among) == len(data) else "a random"
        details.notes.append(
            f"Similar trips were sought among {scope} {counted(len(among), 'trip')}, "
            f"by {model.engine}."
        )
        # The ids are positions now. One match more is asked for, as a trip may find itself.
        options = SimilarOptions(data.take(among), _REPORT_MATCHES + 1)
        found = model.predict(data.take(details.featured), options).filter(status=OK)
        found = found.filter(pl.col("trip_id") != pl.col("match_id"))
        for (row,), matches in found.group_by("trip_id"):
            rows = matches["match_id"].head(_REPORT_MATCHES).to_numpy().astype(np.int64)
            items = [
                Entry(str(name), f"similarity {score:.2f}", is_trip=True)
                for name, score in zip(details.data.trips.ids[rows], matches["score"], strict=False)
            ]
            points, offsets = route_points(data.city, data.matched.routes.take(rows))
            layer = Overlay("others", "Similar trips", np.split(points, offsets[1:-1]))
            details.parts[row].append(CardPart("Similar trips", items=items, layers=[layer]))


def _searchable(data: Dataset, options: SimilarOptions) -> tuple[Dataset, pl.Series]:
    """The trips to search and their ids, made once so that an engine can keep its index."""
    return (data if options.among is None else options.among).derived(_undated_with_ids)


def _undated_with_ids(source: Dataset) -> tuple[Dataset, pl.Series]:
    usable = source.take(np.flatnonzero(source.trips.fix_counts))
    return _undated(usable), usable.trips.ids


def _nearest(trips: Trips, rows: Ints) -> Ints:
    """The closest other trips, by mean square error once all have the same number of points."""
    from scipy.spatial import KDTree

    trip = np.repeat(np.arange(len(trips)), _OUTLINE_POINTS)
    lon, lat = along_tracks(trips, trip, np.tile(np.linspace(0, 1, _OUTLINE_POINTS), len(trips)))
    east, north = LocalProjection.around(lon, lat).to_metres(lon, lat)
    outlines = np.column_stack([east, north]).reshape(len(trips), -1)
    count = min(_NEAREST, len(trips) // 10)  # or a small test set would have few trips left
    found = KDTree(outlines).query(outlines[rows], range(1, count + 2))[1]
    # Among copies of one trip, the trip itself need not come first.
    others = np.argsort(found == rows[:, None], axis=1, kind="stable")[:, :count]
    return np.asarray(np.take_along_axis(found, others, axis=1))


TASK = Similar()
