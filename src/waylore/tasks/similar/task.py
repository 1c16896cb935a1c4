"""Searching trips, and the exam in which alternate fixes of a trip must find the rest of it."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import numpy as np
import polars as pl

from waylore._core.arrays import Ints
from waylore._core.geometry import LocalProjection
from waylore.tasks.base import OK, Asked, Faults, Protocol, Request, Task, TrainingData, sift
from waylore.tasks.dataset import Dataset
from waylore.tasks.similar.baselines import nearest_ends, sspd
from waylore.tasks.similar.questions import Questions, Targets, half, undated_matches
from waylore.tasks.tracks import along_tracks
from waylore.trips import Trips

_QUERIES = 1_000
_OTHERS = 5_000
_NEAREST = 10
_OUTLINE_POINTS = 16

_searched: WeakKeyDictionary[Dataset, tuple[Dataset, pl.Series]] = WeakKeyDictionary()


class Similar(Task[Questions, Targets]):
    """Predictions have two lists, best first: `matches` (positions in `among`) and `scores`."""

    name = "similar"
    headline = "acc1_pct"
    higher_is_better = True
    protocol_names = ("alternate fixes", "ten nearest removed")
    needs_map = False
    options = ("among", "top")

    def faults(self, data: Dataset) -> Faults:
        return {"fewer than four fixes": data.trips.fix_counts < 4}

    def ask(self, data: Dataset, request: Request) -> Asked[Questions]:
        own = request.among is None or request.among is data or request.first is not None
        among, _ = _searchable(data, request)
        alone = np.full(len(data), len(among) <= own)
        faults = {"no fixes": data.trips.fix_counts == 0, "no other trip to search": alone}
        table, rows = sift(data, faults)
        if not own or not len(rows):
            return Asked(table, Questions(undated_matches(data.take(rows)), among, request.top))
        first = np.count_nonzero((request.among or data).trips.fix_counts[: request.first or 0])
        queries = among.take(first + np.arange(len(rows)))
        return Asked(table, Questions(queries, among, request.top, int(first)))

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

    def errors(self, exam: Protocol[Questions, Targets], predictions: pl.DataFrame) -> pl.DataFrame:
        """A target ranks behind all that it ties with, and last if it was not listed."""
        target, ignored = exam.answers
        query = np.arange(len(target))
        scores = np.full((len(target), len(exam.questions.among) + 1), -np.inf, np.float32)
        listed = predictions["matches"].list.len().to_numpy()
        match, score = (predictions[name].explode().drop_nulls() for name in ("matches", "scores"))
        scores[np.repeat(query, listed), match.to_numpy()] = score.fill_nan(-np.inf).to_numpy()
        ahead = scores >= scores[query, target][:, None]
        ahead[query[:, None], ignored] = False
        return pl.DataFrame({"rank": ahead[:, :-1].sum(axis=1)})

    def metrics(self, marks: pl.DataFrame) -> dict[str, float]:
        rank = marks["rank"].to_numpy()
        return {
            "acc1_pct": 100 * float(np.mean(rank <= 1)),
            "acc5_pct": 100 * float(np.mean(rank <= 5)),
            "mean_rank": float(rank.mean()),
        }

    def baselines(
        self, history: TrainingData[Questions, Targets]
    ) -> dict[str, Callable[[Questions], pl.DataFrame]]:
        return {"nearest ends": nearest_ends, "SSPD": sspd}

    def present(self, table: pl.DataFrame, request: Request, data: Dataset) -> pl.DataFrame:
        """A row for each match, and one for a trip that has none."""
        _, ids = _searchable(data, request)
        rank = pl.when(pl.col("status") == OK).then(
            pl.int_ranges(1, pl.col("scores").list.len() + 1)
        )
        rows = table.with_columns(rank=rank).explode("rank", "matches", "scores")
        return rows.select(
            "trip_id", "rank", match_id=ids.gather(rows["matches"]), score="scores", status="status"
        )


def _searchable(data: Dataset, request: Request) -> tuple[Dataset, pl.Series]:
    """The trips to search and their ids, made once so that an engine can keep its index."""
    source = data if request.among is None else request.among
    if source not in _searched:
        usable = source.take(np.flatnonzero(source.trips.fix_counts))
        _searched[source] = undated_matches(usable), usable.trips.ids
    return _searched[source]


def _nearest(trips: Trips, rows: Ints) -> Ints:
    """The closest other trips, by mean square error once all have the same number of points."""
    from scipy.spatial import KDTree

    trip = np.repeat(np.arange(len(trips)), _OUTLINE_POINTS)
    lon, lat = along_tracks(trips, trip, np.tile(np.linspace(0, 1, _OUTLINE_POINTS), len(trips)))
    outlines = np.column_stack(LocalProjection.around(lon, lat).to_metres(lon, lat)).reshape(
        len(trips), -1
    )
    count = min(_NEAREST, len(trips) // 10)  # or a small exam would have no rivals left
    found = KDTree(outlines).query(outlines[rows], range(1, count + 2))[1]
    # Among copies of one trip, the trip itself need not come first.
    others = np.argsort(found == rows[:, None], axis=1, kind="stable")[:, :count]
    return np.asarray(np.take_along_axis(found, others, axis=1))
