"""Searching trips, and the protocol in which alternate fixes of a trip must find the rest of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from waylore._core.arrays import Ints
from waylore._core.display import counted
from waylore._core.geometry import LocalProjection
from waylore._core.options import option
from waylore.tasks.base import (
    OK,
    Exclusions,
    Protocol,
    QuestionSet,
    ReportModel,
    ReportText,
    Task,
    TaskOptions,
    TrainingData,
    TripDetails,
    statuses,
)
from waylore.tasks.dataset import Dataset
from waylore.tasks.similar.baselines import nearest_ends, sspd
from waylore.tasks.similar.questions import Questions, Targets, half, undated_matches
from waylore.tasks.tracks import along_tracks, anonymous_matches
from waylore.trips import Trips

_QUERIES = 1_000
_OTHERS = 5_000
_NEAREST = 10
_OUTLINE_POINTS = 16
_REPORT_MATCHES = 3
_REPORT_SEARCH_FAST, _REPORT_SEARCH_SLOW = 300_000, 3_000
"""The most trips that a report searches, with a fast model and with a neural one."""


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


class Similar(Task[Questions, Targets]):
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

    def ask(self, data: Dataset, options: SimilarOptions) -> QuestionSet[Questions]:
        own = options.among is None or options.among is data or options.first is not None
        among, _ = _searchable(data, options)
        alone = np.full(len(data), len(among) <= own)
        exclusions = {"no fixes": data.trips.fix_counts == 0, "no other trip to search": alone}
        table, rows = statuses(data, exclusions)
        if not own or not len(rows):
            return QuestionSet(
                table, Questions(undated_matches(data.take(rows)), among, options.top)
            )
        first = np.count_nonzero((options.among or data).trips.fix_counts[: options.first or 0])
        queries = among.take(first + np.arange(len(rows)))
        return QuestionSet(table, Questions(queries, among, options.top, int(first)))

    def protocol(
        self, data: Dataset, seed: int, name: str | None = None
    ) -> Protocol[Questions, Targets]:
        """Odd fixes search for even ones. The other trips keep their even fixes too."""
        random = np.random.default_rng(seed)
        among = random.permutation(len(data))[: _QUERIES + _OTHERS]
        target = random.permutation(len(among))[:_QUERIES]
        rows, place = among[target], np.full(len(data), -1)
        place[among] = np.arange(len(among))
        ignored = np.empty((len(rows), 0), int)
        if name == self.protocol_names[1]:
            ignored = place[_nearest(data.trips, rows)]
        questions = Questions(half(data, rows, 0), half(data, among, 1), len(among))
        return Protocol(name or self.protocol_names[0], questions, Targets(target, ignored), rows)

    def errors(
        self, protocol: Protocol[Questions, Targets], predictions: pl.DataFrame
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
        self, training: TrainingData[Questions, Targets]
    ) -> dict[str, Callable[[Questions], pl.DataFrame]]:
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
        found = model.predict(data.take(details.rows), options).filter(status=OK)
        for row, match, score in found.select("trip_id", "match_id", "score").rows():
            matches = details.similar.setdefault(row, [])
            if match != row and len(matches) < _REPORT_MATCHES:
                matches.append((match, score))


def _searchable(data: Dataset, options: SimilarOptions) -> tuple[Dataset, pl.Series]:
    """The trips to search and their ids, made once so that an engine can keep its index."""
    return (data if options.among is None else options.among).derived(_undated_with_ids)


def _undated_with_ids(source: Dataset) -> tuple[Dataset, pl.Series]:
    usable = source.take(np.flatnonzero(source.trips.fix_counts))
    return undated_matches(usable), usable.trips.ids


def _nearest(trips: Trips, rows: Ints) -> Ints:
    """The closest other trips, by mean square error once all have the same number of points."""
    from scipy.spatial import KDTree

    trip = np.repeat(np.arange(len(trips)), _OUTLINE_POINTS)
    lon, lat = along_tracks(trips, trip, np.tile(np.linspace(0, 1, _OUTLINE_POINTS), len(trips)))
    outlines = np.column_stack(LocalProjection.around(lon, lat).to_metres(lon, lat)).reshape(
        len(trips), -1
    )
    count = min(_NEAREST, len(trips) // 10)  # or a small protocol would have no rivals left
    found = KDTree(outlines).query(outlines[rows], range(1, count + 2))[1]
    # Among copies of one trip, the trip itself need not come first.
    others = np.argsort(found == rows[:, None], axis=1, kind="stable")[:, :count]
    return np.asarray(np.take_along_axis(found, others, axis=1))
